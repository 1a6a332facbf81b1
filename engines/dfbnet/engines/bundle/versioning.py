"""Reading the versioned JSON that describes a bundle or a checkpoint."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from dfbnet.engines.errors import BundleError
from dfbnet.engines.validation import first_problem

Document = TypeVar("Document", bound=BaseModel)


class NewerFormatError(BundleError):
    """The file is not damaged, and so must not be written over."""


def parse_stored(text: str | bytes, kind: type[Document], source: Path) -> Document:
    try:
        fields = json.loads(text)
    except ValueError as error:
        raise BundleError(f"{source} is damaged: {error}") from error
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if not isinstance(version, int):
        raise BundleError(f"{source} was not written by dfbnet: it has no integer format_version")
    newest = kind.model_fields["format_version"].default
    if version > newest:
        raise NewerFormatError(
            f"{source} has format version {version}, and this release reads up to {newest}; "
            "upgrade dfbnet"
        )
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise BundleError(f"{source} is not valid: {first_problem(error)}") from error
