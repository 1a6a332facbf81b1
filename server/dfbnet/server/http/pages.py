"""The pages: the operator's, and two views of the OpenAPI document. All work offline."""

from functools import cache
from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse, HTMLResponse, Response

FOLDER = Path(__file__).parent.with_name("page")

router = APIRouter(include_in_schema=False)


@router.get("/")
async def index(request: Request) -> HTMLResponse:
    # A proxy that strips the prefix sends `/vision` and `/vision/` here alike.
    prefix = request.scope.get("root_path")
    base = f'\n  <base href="{prefix}/">' if prefix else ""
    return HTMLResponse(
        (FOLDER / "index.html").read_text("utf-8").replace("<head>", f"<head>{base}")
    )


@router.get("/docs")
async def swagger_ui() -> FileResponse:
    return FileResponse(FOLDER / "docs.html")


@router.get("/redoc")
async def redoc() -> FileResponse:
    return FileResponse(FOLDER / "redoc.html")


@router.get("/page/redoc.js")
async def redoc_script() -> Response:
    return Response(_redoc_without_logo(), media_type="text/javascript")


@cache
def _redoc_without_logo() -> bytes:
    """ReDoc fetches its logo from a CDN, and has no option to prevent that."""
    script = (files("fastapi_offline") / "static" / "redoc.standalone.js").read_bytes()
    return script.replace(b"https://cdn.redoc.ly/redoc/logo-mini.svg", b"data:,")
