"""Reads the images and options of a request, in any of its three forms."""

import re
from typing import Any

from pydantic import ValidationError

from dfbnet.engines.validation import first_problem
from dfbnet.server.core.errors import BadRequestError
from dfbnet.server.core.inputs import Image
from dfbnet.server.http.admitted_request import AdmittedRequest
from dfbnet.server.http.forms import read_form
from dfbnet.server.http.json_body import parse_json
from dfbnet.server.http.schemas import BatchBody, ImageBody, Options

# Besides the images, a body holds only a few options.
_MAX_OTHER_VALUES = 256
_DEFAULT_OPTIONS = Options()
_JSON_OBJECT = re.compile(rb'(\xef\xbb\xbf)?\s{0,99}\{\s{0,99}"')


async def read_upload(admitted: AdmittedRequest, batch: bool) -> tuple[list[Image], Options]:
    request = admitted.request
    media_type = admitted.headers.get(b"content-type", b"").partition(b";")[0].strip().lower()
    images: list[Image]
    fields: dict[str, Any] = {}
    try:
        if media_type == b"multipart/form-data":
            images, fields = await read_form(admitted)
        elif media_type == b"application/json":
            images, fields = await _read_json(admitted, BatchBody if batch else ImageBody)
        else:
            images = [_raw_image(await admitted.body(), batch)]
        if request.scope["query_string"]:
            fields = {**request.query_params, **fields}
        options = Options.model_validate(fields) if fields else _DEFAULT_OPTIONS
    except ValidationError as error:
        raise BadRequestError(_explain(error)) from error

    if len(images) > 1 and not batch:
        raise BadRequestError("/classify takes one image; send several to /classify/batch")
    return images, options


def _raw_image(body: bytes, batch: bool) -> bytes:
    if _JSON_OBJECT.match(body):
        raise BadRequestError("the body is JSON, so send `Content-Type: application/json` with it")
    if batch:
        raise BadRequestError('send repeated multipart `file` fields, or JSON {"images": [...]}')
    return body


async def _read_json(
    admitted: AdmittedRequest, schema: type[ImageBody | BatchBody]
) -> tuple[list[Image], dict[str, Any]]:
    limits = admitted.limits
    # An image counts as a string, a comma, and the comma of a `data:` prefix.
    max_values = 3 * limits.max_images + _MAX_OTHER_VALUES
    advice = f"a request takes at most {limits.max_images} images"
    body = await parse_json(await admitted.body(), schema, limits, max_values, advice)
    given = body.model_fields_set.intersection(Options.model_fields)
    fields = {name: value for name in given if (value := getattr(body, name)) is not None}
    return [body.image] if isinstance(body, ImageBody) else [*body.images], fields


def _explain(error: ValidationError) -> str:
    problem = error.errors(include_input=False)[0]
    if problem["type"] == "extra_forbidden":
        name = str(problem["loc"][0])[:40]
        return f"{name!r} is not a field here; the options are {', '.join(Options.model_fields)}"
    if problem["loc"][:1] == ("thresholds",):
        return "thresholds must be a list with one number per exit, such as [0.99, 0.99, 0.75]"
    return first_problem(error)
