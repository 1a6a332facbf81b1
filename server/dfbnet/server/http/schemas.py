"""What goes over the wire."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, WithJsonSchema

from dfbnet.engines.validation import Frozen

_THRESHOLDS_SCHEMA = {
    "anyOf": [
        {"type": "array", "items": {"type": ["number", "null"], "minimum": 0, "maximum": 1}},
        {"type": "string", "examples": ["0.99,0.99,0.75"]},
    ]
}


class Options(Frozen):
    """In the query, in form fields or in the JSON. The body wins over the query."""

    # The items are left to the model, which knows its exits and words its own errors.
    thresholds: Annotated[str | list[Any] | None, WithJsonSchema(_THRESHOLDS_SCHEMA)] = Field(
        default=None, description="One per exit, from 0 to 1. null keeps that exit's default."
    )
    top_k: int = Field(default=5, ge=1, description="How many classes to list.")
    model: str | None = Field(default=None, description="By default, the first bundle.")
    trial: bool = Field(
        default=False, description="Leave it out of the counts and the sample. Give all thresholds."
    )


class ImageBody(Options):
    image: str = Field(description="The image file, in base64.")


class BatchBody(Options):
    images: list[str] = Field(description="The image files, in base64.", fail_fast=True)


class RankedClass(BaseModel):
    label: str
    class_id: int
    probability: float


class Answer(BaseModel):
    label: str
    class_id: int
    confidence: float
    exit: int = Field(description="The last exit that ran, from 1.")
    fused: bool = Field(description="No exit was sure, so this is the mean of them all.")
    top: list[RankedClass]
    thresholds: list[float]
    model: str
    outside_bound: bool = Field(
        default=False, description="Present if its own thresholds took it out of the error budget."
    )
    tags: list[RankedClass] = Field(
        default=[], description="Those that are raised. Only a model with flags or tags has it."
    )


class Problem(BaseModel):
    code: str
    message: str


class Failure(BaseModel):
    error: Problem


class BatchAnswer(BaseModel):
    results: list[Answer | Failure]


class Health(BaseModel):
    status: str
