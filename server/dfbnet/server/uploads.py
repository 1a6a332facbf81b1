"""A request in any of its three forms, to images and options."""

import binascii
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

from fastapi import Request
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.formparsers import MultiPartException, MultiPartParser

from dfbnet.engines.errors import ImageError, first_problem
from dfbnet.server.errors import BadRequestError, TooLargeError
from dfbnet.server.schemas import MAX_BATCH_IMAGES, MAX_BODY_BYTES, BatchBody, ImageBody, Options

# Up to this size, parsing JSON takes less time than handing it to a thread.
_SMALL_BODY_BYTES = 2**16


@dataclass(frozen=True)
class Upload:
    # Text is base64. It is decoded with the image, so that a fault stays that image's own.
    images: list[bytes | str]
    options: Options


async def read_upload(request: Request, batch: bool) -> Upload:
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    images: list[bytes | str]
    fields: dict[str, Any] = {}
    try:
        if media_type == "multipart/form-data":
            images, fields = await _read_form(request)
        elif media_type == "application/json":
            images, fields = await _read_json(request, BatchBody if batch else ImageBody)
        elif batch:
            raise BadRequestError(
                'send repeated multipart `file` fields, or JSON {"images": [...]}'
            )
        else:
            images = [await _read_body(request)]
        options = Options.model_validate({**request.query_params, **fields})
    except ValidationError as error:
        raise BadRequestError(_explain(error)) from error

    if len(images) > 1 and not batch:
        raise BadRequestError("/classify takes one image; send several to /classify/batch")
    if len(images) > MAX_BATCH_IMAGES:
        raise _too_many_images()
    return Upload(images, options)


def decode_base64(text: str) -> bytes:
    """Takes line breaks and a `data:` prefix, as tools and browsers write them."""
    if text.startswith("data:"):
        text = text.partition(",")[2]
    try:
        encoded = text.encode("ascii").translate(None, delete=b" \t\r\n")
        return binascii.a2b_base64(encoded, strict_mode=True)
    except ValueError as error:
        raise ImageError(f"the image is not valid base64: {error}") from error


async def _read_form(request: Request) -> tuple[list[bytes | str], dict[str, Any]]:
    parser = MultiPartParser(
        request.headers, _chunks(request), max_files=MAX_BATCH_IMAGES, max_fields=MAX_BATCH_IMAGES
    )
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        if "Too many files" in str(error):
            raise _too_many_images() from error
        raise BadRequestError(f"the multipart body is malformed: {error}") from error
    try:
        files = form.getlist("file")
        images: list[bytes | str] = [await f.read() for f in files if not isinstance(f, str)]
        if not images or len(images) < len(files):
            raise BadRequestError(
                "attach each image as a file in the field `file`, as in curl -F file=@cat.png"
            )
        # A form sends the boxes that were left blank, too.
        return images, {name: value for name, value in form.items() if name != "file" and value}
    finally:
        await form.close()


async def _read_json(
    request: Request, schema: type[ImageBody | BatchBody]
) -> tuple[list[bytes | str], dict[str, Any]]:
    # Windows PowerShell writes a byte-order mark.
    text = (await _read_body(request)).removeprefix(b"\xef\xbb\xbf")
    if len(text) <= _SMALL_BODY_BYTES:
        body = schema.model_validate_json(text)
    else:
        body = await run_in_threadpool(schema.model_validate_json, text)
    given = body.model_fields_set.intersection(Options.model_fields)
    fields = {name: value for name in given if (value := getattr(body, name)) is not None}
    return [body.image] if isinstance(body, ImageBody) else [*body.images], fields


async def _read_body(request: Request) -> bytes:
    return b"".join([chunk async for chunk in _chunks(request)])


async def _chunks(request: Request) -> AsyncGenerator[bytes, None]:
    """The body, refused as soon as it is known to be too large."""
    declared = int(request.headers.get("content-length", 0))
    received = 0
    if declared <= MAX_BODY_BYTES:
        async for chunk in request.stream():
            received += len(chunk)
            if received > MAX_BODY_BYTES:
                break
            yield chunk
        else:
            return
    raise TooLargeError(f"the body is over {MAX_BODY_BYTES // 2**20} MiB; send smaller images")


def _too_many_images() -> TooLargeError:
    return TooLargeError(f"a request takes at most {MAX_BATCH_IMAGES} images; split it up")


def _explain(error: ValidationError) -> str:
    problem = error.errors(include_input=False)[0]
    if problem["type"] == "extra_forbidden":
        name = str(problem["loc"][0])[:40]
        return f"{name!r} is not a field here; the options are {', '.join(Options.model_fields)}"
    if problem["loc"][:1] == ("thresholds",):
        return "thresholds must be a list with one number per exit, such as [0.99, 0.99, 0.75]"
    return first_problem(error)
