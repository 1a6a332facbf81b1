"""How a server is set up. Each field is a flag of `dfbnet serve`, and an environment variable."""

from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, SecretStr, field_validator, model_validator

from dfbnet.engines.backends.selection import DeviceChoice
from dfbnet.engines.budget.policy import default_goal, goal_of
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.cli.options import (
    BACKEND_HELP,
    DECODE_ON_HELP,
    DEVICE_HELP,
    FIXED_THRESHOLDS_HELP,
    MIN_RECALL_HELP,
    THREADS_HELP,
    THRESHOLDS_HELP,
    decode_on_with,
    require_one_kind,
)
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.decoding import MAX_PIXELS
from dfbnet.engines.images.jpeg import DecodeOn
from dfbnet.engines.triton.original_signature import TritonOutput
from dfbnet.engines.validation import Frozen

MIB = 2**20
DAY = 24 * 3600
_PORT = 8000
_STEP_SECONDS = 120
_BUSY_TIMEOUTS = 6
_FixedPort = Annotated[int, Field(ge=1, le=65535)]


def _positive(default: Any, description: str) -> Any:
    return Field(default, gt=0, allow_inf_nan=False, description=description)


def _unless_a_service(default: int | None) -> BeforeValidator:
    """Kubernetes sets DFBNET_PORT=tcp://... in every pod, if a Service is named dfbnet."""
    return BeforeValidator(lambda value: default if str(value).startswith("tcp://") else value)


def _by_commas(value: object) -> object:
    return value.split(",") if isinstance(value, str) else value


class Address(Frozen):
    """Where the server listens, and with how many processes."""

    host: str = Field(default="127.0.0.1", description="The address to listen on.")
    port: Annotated[int, _unless_a_service(_PORT)] = Field(
        default=_PORT, ge=0, le=65535, description="0 takes any free port."
    )
    grpc_port: Annotated[_FixedPort | None, _unless_a_service(None)] = Field(
        default=None, description="Serve the Open Inference Protocol on gRPC too."
    )
    workers: int | None = Field(
        default=None,
        ge=1,
        le=256,
        description="Processes that read requests. By default 1, or with a GPU a core each, to 8.",
    )
    keep_alive: int = _positive(75, "Seconds that an idle connection stays open.")

    @property
    def is_loopback(self) -> bool:
        try:
            return ip_address(self.host).is_loopback
        except ValueError:
            # Any other name may resolve to any address, and an empty one is all of them.
            return self.host.lower() == "localhost"


class Limits(Frozen):
    max_body_mib: float = _positive(32, "Per request.")
    # Past the upper end, Pillow itself takes an image for a decompression bomb.
    max_pixels: int = Field(default=MAX_PIXELS, gt=0, le=178_000_000, description="Per image.")
    max_images: int = _positive(256, "Per request.")
    # Past the upper end, the JSON parser itself refuses.
    max_json_depth: int = Field(default=16, ge=2, le=200, description="Nesting.")
    max_queue: int = _positive(1024, "Images accepted and not yet answered.")
    max_queue_mib: float = _positive(512, "The size of their requests.")
    max_connections: int = _positive(4096, "On each port, for each worker.")
    max_calls: int = _positive(1024, "Open gRPC calls of each method, for each worker.")
    deadline: float = _positive(30, "Seconds from the end of an upload to its answer.")
    upload_timeout: float = _positive(30, "Seconds to send headers, or a body, or to read a reply.")


class Settings(Limits):
    bundles: tuple[Path, ...] = Field(min_length=1)
    thresholds: str | None = Field(default=None, description=THRESHOLDS_HELP)
    fixed_thresholds: bool = Field(default=False, description=FIXED_THRESHOLDS_HELP)
    main_only: bool = Field(default=False, description="Serve the full model alone.")
    max_disagreement: float | None = Field(
        default=None, gt=0, lt=1, description="The bound to hold. By default the certificate's."
    )
    min_recall: float | None = Field(default=None, gt=0, lt=1, description=MIN_RECALL_HELP)
    audit_rate: float = Field(
        default=0, ge=0, le=1, description="The least chance that an answer is audited."
    )
    allow_uncertified: bool = Field(
        default=False, description="Let a reload put a new export's exits live uncertified."
    )
    sample_folder: Path | None = Field(
        default=None, description="Keep a sample of the images here, for the next optimize."
    )
    learn: Path | None = Field(
        default=None, description="Keep the sample here instead, and learn exits from it."
    )
    external_learner: bool = Field(
        default=False, description="With --learn, leave it to a `dfbnet learn` that runs elsewhere."
    )
    shadow: bool = Field(
        default=False, description="Give the model's own answers, and measure what exits would do."
    )
    sample_rate: float = Field(
        default=0.01, gt=0, le=1, description="The share to keep. With --learn, the least."
    )
    sample_mib: float = _positive(1024, "The size of the sample.")
    sample_days: float = _positive(30, "Days after which a sampled photo is deleted.")
    backend: str = Field(default="auto", description=BACKEND_HELP)
    device: DeviceChoice | tuple[DeviceChoice, ...] = Field(
        default=None, description=f"{DEVICE_HELP} 0,1 takes two, and 0,0 runs two chains on one."
    )
    step_timeout: float | None = _positive(
        None, "Seconds that a batch may run before health fails: 120, or a longer --deadline."
    )
    worker_timeout: float = _positive(5, "Seconds after which a worker that hangs is replaced.")
    threads: int | None = _positive(None, THREADS_HELP)
    decoders: int | None = _positive(None, "Each worker's threads for images. One per core, to 8.")
    decode_on: DecodeOn = Field(default="auto", description=DECODE_ON_HELP)
    exact_resize: bool = Field(
        default=False, description="Resize with Pillow, to the last bit, whatever was certified."
    )
    triton_config: str | None = Field(
        default=None, description="Also serve as this config.pbtxt says. One per bundle, by commas."
    )
    triton_output: Annotated[tuple[TritonOutput, ...] | None, BeforeValidator(_by_commas)] = Field(
        default=None,
        description="What each file's output holds: logits or probabilities. By default, what "
        "the bundle's ONNX file gave.",
    )
    api_key: SecretStr | None = Field(
        default=None, min_length=1, description="What clients must send."
    )
    allow_unauthenticated: bool = Field(
        default=False, description="Serve with no --api-key on an address other than loopback."
    )
    path_prefix: str = Field(
        default="",
        pattern=r"^[\w/.~-]*$",
        description="Serve under this path too, such as /vision.",
    )
    cors_origins: str | None = Field(
        default=None, description="Sites whose pages may call it, with commas between, or *."
    )
    log_json: bool = Field(default=False, description="Log in JSON, with a line per request.")

    @field_validator("api_key", mode="before")
    @classmethod
    def _as_a_header_carries_it(cls, key: object) -> object:
        """A key that was read from a file often ends in a newline."""
        return key.strip() if isinstance(key, str) else key

    @field_validator("path_prefix")
    @classmethod
    def _with_one_slash(cls, prefix: str) -> str:
        return f"/{prefix.strip('/')}".rstrip("/")

    @model_validator(mode="after")
    def _one_source_of_thresholds(self) -> Self:
        steering = {
            "--max-disagreement": self.max_disagreement,
            "--min-recall": self.min_recall,
            "--learn": self.learn,
        }
        flag = next((flag for flag, value in steering.items() if value), None)
        if flag and self._opts_out:
            raise DfbnetError(
                f"{flag} sets the thresholds itself, so it takes no --thresholds, "
                "--fixed-thresholds or --main-only"
            )
        if self.shadow and self.main_only:
            raise DfbnetError("--shadow runs the exits to measure them, so it takes no --main-only")
        return self

    @model_validator(mode="after")
    def _one_sample(self) -> Self:
        if self.learn and self.sample_folder not in (None, self.learn):
            raise DfbnetError(
                "--learn keeps the sample in its own folder; leave out --sample-folder"
            )
        if self.external_learner and not self.learn:
            raise DfbnetError("--external-learner needs --learn, the folder to share with it")
        return self

    @model_validator(mode="after")
    def _one_kind_of_device(self) -> Self:
        require_one_kind(self.devices)
        return self

    def goal_for(self, bundle: Bundle) -> Goal | None:
        """What its error budget holds, if it has one."""
        has_tags = bundle.manifest.task.has_tags
        if self.max_disagreement or self.learn or (self.min_recall and has_tags):
            return goal_of(bundle, self.max_disagreement, self.min_recall)
        return None if self._opts_out else default_goal(bundle)

    @property
    def _opts_out(self) -> bool:
        return bool(self.thresholds or self.fixed_thresholds or self.main_only)

    @property
    def longest_step(self) -> float:
        return self.step_timeout or max(_STEP_SECONDS, self.deadline)

    @property
    def busy_timeout(self) -> float:
        """For a worker that runs and gets nowhere. A slow image's request has expired by then."""
        return self.deadline + _BUSY_TIMEOUTS * self.worker_timeout

    @property
    def key_bytes(self) -> bytes | None:
        return self.api_key.get_secret_value().encode() if self.api_key else None

    @property
    def devices(self) -> tuple[DeviceChoice, ...]:
        return self.device if isinstance(self.device, tuple) else (self.device,)

    @property
    def triton_configs(self) -> list[Path]:
        return [Path(item) for item in (self.triton_config or "").split(",") if item]

    @property
    def model_options(self) -> dict[str, Any]:
        """For `Model.load`."""
        options = self.model_dump(include={"backend", "threads", "thresholds", "main_only"})
        decode_on = decode_on_with(self.exact_resize, self.decode_on)
        if decode_on == "auto" and (self.learn or self.shadow):
            # Each takes an answer's scores for the full model's own, on the CPU's pixels.
            decode_on = "cpu"
        return options | {"device": self.devices[0], "decode_on": decode_on}
