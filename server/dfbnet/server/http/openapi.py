"""The OpenAPI description of the request bodies, which FastAPI cannot infer."""

import base64
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from dfbnet.server.http.schemas import BatchBody, Failure, ImageBody, Options

_BINARY = {"type": "string", "format": "binary"}
# A grey pixel, so that the example can be sent as it stands.
_DOT = base64.b64encode(b"P5 1 1 255 \x80").decode()

FAILURES: dict[int | str, dict[str, Any]] = {
    status: {"model": Failure, "description": description}
    for status, description in {
        400: "A bad image, threshold or body.",
        401: "The API key is missing or wrong.",
        404: "No model has that name.",
        408: "The upload stalled.",
        413: "The body, the batch or the image is past its limit.",
        422: "The image's scores are not finite.",
        503: "Overload or a missed deadline, with Retry-After; or the back end has failed.",
    }.items()
}


def describe_upload(batch: bool) -> dict[str, Any]:
    as_text: dict[str, dict[str, Any]] = {
        "thresholds": {"type": "string", "description": "One per exit, such as 0.99,0.99,0.75."},
        "top_k": Options.model_json_schema()["properties"]["top_k"],
        "trial": Options.model_json_schema()["properties"]["trial"],
        "model": {"type": "string", "description": Options.model_fields["model"].description},
    }
    file = {"type": "array", "items": _BINARY} if batch else _BINARY
    schemas = {
        "multipart/form-data": {
            "type": "object",
            "properties": {"file": file},
            "required": ["file"],
        },
        "application/json": (BatchBody if batch else ImageBody).model_json_schema(),
    }
    content: dict[str, Any] = {kind: {"schema": schema} for kind, schema in schemas.items()}
    content["application/json"]["example"] = {"images": [_DOT]} if batch else {"image": _DOT}
    if not batch:
        content["application/octet-stream"] = {"schema": _BINARY}
    return {
        "parameters": [
            {"name": name, "in": "query", "schema": schema} for name, schema in as_text.items()
        ],
        "requestBody": {"required": True, "content": content},
    }


def describe_key(app: FastAPI) -> None:
    """Gives /docs a box for the key. The middleware is what checks it."""
    document = app.openapi()
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"key": []}]


def inlined_schema(model: type[BaseModel]) -> Any:
    """Without `$defs`, which would be looked for at the root of the OpenAPI document."""
    schema = model.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inline(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(inline, part))
        if not isinstance(part, dict):
            return part
        if "$ref" in part:
            return inline(definitions[part["$ref"].rpartition("/")[2]])
        return {key: inline(value) for key, value in part.items()}

    return inline(schema)
