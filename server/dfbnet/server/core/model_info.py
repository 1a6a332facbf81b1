"""What is being served, as `/model` reports it."""

from pydantic import BaseModel, Field

from dfbnet.engines.budget.info import AuditInfo, BudgetInfo
from dfbnet.engines.bundle.certificate import Certificate
from dfbnet.engines.bundle.task_spec import TaskSpec
from dfbnet.engines.images.jpeg import DecodeOn
from dfbnet.server.core.shadow import ShadowInfo
from dfbnet.server.learning.coordinator import LearningInfo


class FlagInfo(BaseModel):
    label: str
    above: float | None
    raised: int = Field(description="Answers that raised the flag, since the start.")
    found_lost: int | None = Field(description="Audits that found the flag lost, since the load.")


class SteeringInfo(BudgetInfo):
    bypassing: bool = Field(description="Requests now go straight to the full model.")
    outside_bound: int = Field(description="Answers at a request's thresholds, since the start.")
    compute_saved: float | None = Field(description="Under --shadow, what would have been saved.")


class ModelInfo(BaseModel):
    name: str
    version: str = Field(description="Answers carry it in the header X-Model-Version.")
    labels: list[str]
    task: TaskSpec
    flags: list[FlagInfo]
    exits: int
    thresholds: list[float]
    certificate: Certificate | None
    exits_held: bool = Field(description="A reload lost the certificate, so the exits are closed.")
    audit: AuditInfo | None = Field(description="Under a budget, or --audit-rate.")
    steering: SteeringInfo | None = Field(description="The error budget, if one holds a bound.")
    shadow: ShadowInfo | None = Field(description="Under --shadow.")
    learning: LearningInfo | None = Field(description="Under --learn.")
    answers: list[int] = Field(description="How many each exit gave, with fusion last.")
    compute_saved: float | None = Field(description="In time, net of branches and audits.")
    step_seconds: float = Field(description="How long the batch that is running has taken so far.")
    backend: str
    device: str
    decode_on: DecodeOn = Field(description="cpu also if the GPU's decoder cannot be used.")
    precision: str
    main_only: bool
    max_batch: int
    image_size: int
    models: list[str] = Field(description="The names of all models on this server.")
