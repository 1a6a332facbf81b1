"""What is being served, as `/model` tells it."""

from pydantic import BaseModel, Field

from dfbnet.engines.bundle.certificate import Certificate
from dfbnet.server.audit.auditor import AuditInfo
from dfbnet.server.audit.steering import SteeringInfo
from dfbnet.server.core.host import ModelHost


class ModelInfo(BaseModel):
    name: str
    version: str = Field(description="Answers carry it in the header X-Model-Version.")
    labels: list[str]
    exits: int
    thresholds: list[float]
    certificate: Certificate | None
    exits_held: bool = Field(description="A reload lost the certificate, so the exits are closed.")
    audit: AuditInfo | None
    steering: SteeringInfo | None = Field(description="Under --max-disagreement.")
    answers: list[int] = Field(description="How many each exit gave, with fusion last.")
    compute_saved: float | None = Field(description="In time, net of branches and audits.")
    backend: str
    device: str
    precision: str
    main_only: bool
    max_batch: int
    image_size: int
    models: list[str] = Field(description="The names of all that this server has.")


def describe(host: ModelHost, name: str | None) -> ModelInfo:
    deployment = host.registry.find(name)
    model, manifest, answers = deployment.model, deployment.manifest, host.answers.by_exit
    return ModelInfo(
        name=manifest.name,
        version=deployment.version,
        labels=list(manifest.labels),
        exits=manifest.exits,
        thresholds=list(deployment.thresholds),
        certificate=model.certificate,
        exits_held=deployment.exits_held,
        audit=deployment.auditor.info() if deployment.auditor else None,
        steering=deployment.steering_info(),
        answers=[answers[manifest.name, str(n)] for n in (*range(1, manifest.exits + 1), "fused")],
        compute_saved=deployment.compute_saved(),
        backend=model.backend,
        device=", ".join(workspace.device.name for workspace in deployment.workspaces),
        precision=manifest.precision,
        main_only=model.main_only,
        max_batch=manifest.max_batch,
        image_size=manifest.preprocessing.size,
        models=list(host.registry.deployments),
    )
