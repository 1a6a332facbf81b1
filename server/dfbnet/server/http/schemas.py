"""The JSON of requests and replies."""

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

    # The items are left to the model, which knows its exits and gives better errors.
    thresholds: Annotated[str | list[Any] | None, WithJsonSchema(_THRESHOLDS_SCHEMA)] = Field(
        default=None, description="One per exit, from 0 to 1. null keeps that exit's default."
    )
    top_k: int = Field(default=5, ge=1, description="How many classes to list.")
    model: str | None = Field(default=None, description="By default, the first bundle.")
    trial: bool = Field(
        default=False, description="Exclude from the counts and the sample. Needs all thresholds."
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
    fused: bool = Field(description="No exit passed its threshold, so all were averaged.")
    top: list[RankedClass]
    thresholds: list[float]
    model: str
    outside_bound: bool = Field(
        default=False, description="Present if the request set thresholds, so no bound applies."
    )
    tags: list[RankedClass] = Field(
        default=[], description="The raised flags or tags. Only for a model that has them."
    )
    accepted: bool = Field(default=False, description="With a confidence cut: it is above that.")
    band: int = Field(default=0, description="With several cuts: how many it is above.")
    kept: bool = Field(default=False, description="For a filter: all its rules hold.")
    outputs: dict[str, float | list[float]] | None = Field(
        default=None, description="For a filter: the model's own, or null if the image left early."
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
