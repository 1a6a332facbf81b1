"""A request in any of its three forms, to images and options."""

from typing import Any

from pydantic import ValidationError
from starlette.formparsers import MultiPartException, MultiPartParser

from dfbnet.engines.validation import first_problem
from dfbnet.server.core.errors import BadRequestError
from dfbnet.server.core.inputs import Image, check_image_count
from dfbnet.server.http.exchange import Exchange
from dfbnet.server.http.json_body import parse_json
from dfbnet.server.http.schemas import BatchBody, ImageBody, Options

# Besides the images, a body holds only a few options.
_MAX_OTHER_VALUES = 256
_DEFAULT_OPTIONS = Options()


async def read_upload(exchange: Exchange, batch: bool) -> tuple[list[Image], Options]:
    request = exchange.request
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    images: list[Image]
    fields: dict[str, Any] = {}
    try:
        if media_type == "multipart/form-data":
            images, fields = await _read_form(exchange)
        elif media_type == "application/json":
            images, fields = await _read_json(exchange, BatchBody if batch else ImageBody)
        elif batch:
            raise BadRequestError(
                'send repeated multipart `file` fields, or JSON {"images": [...]}'
            )
        else:
            images = [await exchange.body()]
        if request.scope["query_string"]:
            fields = {**request.query_params, **fields}
        options = Options.model_validate(fields) if fields else _DEFAULT_OPTIONS
    except ValidationError as error:
        raise BadRequestError(_explain(error)) from error

    if len(images) > 1 and not batch:
        raise BadRequestError("/classify takes one image; send several to /classify/batch")
    return images, options


class _WholeFormParser(MultiPartParser):
    """Starlette's own drops a last part that was cut short, and says nothing."""

    ended = False

    def on_end(self) -> None:
        self.ended = True


async def _read_form(exchange: Exchange) -> tuple[list[Image], dict[str, Any]]:
    limits = exchange.limits
    parser = _WholeFormParser(
        exchange.request.headers,
        exchange.chunks(),
        max_files=limits.max_images,
        max_fields=_MAX_OTHER_VALUES,
    )
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError, LookupError) as error:
        if "Too many files" in str(error):
            check_image_count(limits.max_images + 1, limits)
        raise BadRequestError(f"the multipart body is malformed: {error}") from error
    try:
        if not parser.ended:
            raise BadRequestError("the multipart body is malformed: it has no closing boundary")
        files = form.getlist("file")
        images: list[Image] = [await f.read() for f in files if not isinstance(f, str)]
        if not images or len(images) < len(files):
            raise BadRequestError(
                "attach each image as a file in the field `file`, as in curl -F file=@cat.png"
            )
        # A form sends the boxes that were left blank, too.
        return images, {name: value for name, value in form.items() if name != "file" and value}
    finally:
        await form.close()


async def _read_json(
    exchange: Exchange, schema: type[ImageBody | BatchBody]
) -> tuple[list[Image], dict[str, Any]]:
    limits = exchange.limits
    # An image counts as a string, a comma, and the comma of a `data:` prefix.
    max_values = 3 * limits.max_images + _MAX_OTHER_VALUES
    advice = f"a request takes at most {limits.max_images} images"
    body = await parse_json(await exchange.body(), schema, limits, max_values, advice)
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
