"""Parses a multipart body into images and options."""

from typing import Any

from python_multipart import MultipartParser
from python_multipart.multipart import parse_options_header

from dfbnet.server.core.errors import BadRequestError
from dfbnet.server.core.inputs import Image, check_image_count
from dfbnet.server.http.admitted_request import AdmittedRequest

# The names that clients of other servers use.
_IMAGE_FIELDS = (b"file", b"files", b"image", b"images", b"data")
_MAX_FIELDS = 256
_MAX_FIELD_BYTES = 4096
_ADVICE = "attach each image as a file in the field `file`, as in curl -F file=@cat.png"


async def read_form(admitted: AdmittedRequest) -> tuple[list[Image], dict[str, Any]]:
    """Not Starlette's reader, which spools to disk, reads a part with no filename as text, and
    accepts a truncated body."""
    _, options = parse_options_header(admitted.request.headers["content-type"])
    if not (boundary := options.get(b"boundary")):
        raise BadRequestError("the multipart body is malformed: its content type has no boundary")
    form = _Form(admitted)
    try:
        await admitted.read(MultipartParser(boundary, form.callbacks()).write)
    except ValueError as error:
        raise BadRequestError(f"the multipart body is malformed: {error}") from error
    if not form.ended:
        raise BadRequestError("the multipart body is malformed: it has no closing boundary")
    if not form.images:
        raise BadRequestError(_ADVICE)
    return form.images, form.fields


class _Form:
    def __init__(self, admitted: AdmittedRequest) -> None:
        self.images: list[Image] = []
        self.fields: dict[str, Any] = {}
        self.ended = False
        self._limits = admitted.limits
        self._parts = 0
        self._name, self._value, self._content = bytearray(), bytearray(), bytearray()
        self._disposition: dict[bytes, bytes] = {}

    def callbacks(self) -> Any:
        def into(buffer: bytearray) -> Any:
            return lambda data, start, end: buffer.extend(memoryview(data)[start:end])

        return {
            "on_header_field": into(self._name),
            "on_header_value": into(self._value),
            "on_header_end": self._end_header,
            "on_part_data": into(self._content),
            "on_part_end": self._end_part,
            "on_end": lambda: setattr(self, "ended", True),
        }

    def _end_header(self) -> None:
        if self._name.lower() == b"content-disposition":
            self._disposition = parse_options_header(bytes(self._value))[1]
        self._name.clear()
        self._value.clear()

    def _end_part(self) -> None:
        disposition, self._disposition, content = self._disposition, {}, bytes(self._content)
        self._content.clear()
        name = disposition.get(b"name", b"")
        is_text = b"filename" not in disposition and len(content) <= _MAX_FIELD_BYTES
        text = content.decode(errors="replace") if is_text else None
        self._parts += 1
        if self._parts > len(self.images) + _MAX_FIELDS:
            raise BadRequestError(f"the form has over {_MAX_FIELDS} fields")
        # A short line of text there is a file's name, sent in the place of the file.
        if name in _IMAGE_FIELDS and not (text is not None and text.isprintable()):
            self.images.append(content)
            check_image_count(len(self.images), self._limits)
        elif name in _IMAGE_FIELDS or text is None:
            raise BadRequestError(_ADVICE)
        elif text:
            # A form sends the fields that were left blank, too.
            self.fields[name.decode(errors="replace")] = text
