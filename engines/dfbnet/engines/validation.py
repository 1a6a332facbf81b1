"""Pydantic helpers that settings and stored documents share."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

Fraction = Annotated[float, Field(ge=0, le=1)]


class Frozen(BaseModel):
    """Validated once, at the edge. An unknown field is an error, never dropped."""

    model_config = ConfigDict(frozen=True, extra="forbid")


def written_unless(default: object) -> Any:
    """A field that is omitted at its default, so files of older formats are rewritten unchanged."""
    return Field(default, exclude_if=lambda value: value == default)


def first_problem(error: ValidationError) -> str:
    """One line for a person, in place of pydantic's report."""
    problem = error.errors()[0]
    field = ".".join(map(str, problem["loc"]))
    return f"{field}: {problem['msg']}" if field else problem["msg"]
