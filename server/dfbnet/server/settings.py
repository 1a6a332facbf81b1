"""The server's settings. Each field is an option of `dfbnet serve`, with its docstring as help."""

from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Self, TypeAlias

from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    SecretStr,
    field_validator,
    model_validator,
)
from typer import Option

from dfbnet.engines.backends.selection import DeviceChoice
from dfbnet.engines.budget.policy import default_goal, goal_of
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.cli import options
from dfbnet.engines.cli.panels import Panel
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.decoding import MAX_PIXELS
from dfbnet.engines.triton.original_signature import TritonOutput
from dfbnet.engines.validation import Frozen

MIB = 2**20
DAY = 24 * 3600
_PORT = 8000
_STEP_SECONDS = 120
_BUSY_TIMEOUTS = 6

_Positive: TypeAlias = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_PORT_OPTION = Option(parser=str, metavar="PORT")


def _unless_a_service(default: int | None) -> BeforeValidator:
    """Kubernetes sets DFBNET_PORT=tcp://... in every pod, if a Service is named dfbnet."""
    return options.if_text(lambda text: default if text.startswith("tcp://") else text)


class Address(Frozen, use_attribute_docstrings=True):
    """Where the server listens, and with how many processes."""

    host: str = "127.0.0.1"
    """The address to listen on, such as 0.0.0.0. Any but loopback needs --api-key."""
    port: Annotated[int, Field(ge=0, le=65535), _unless_a_service(_PORT), _PORT_OPTION] = _PORT
    """The HTTP port. 0 takes any free port."""
    grpc_port: Annotated[
        int | None, Field(ge=1, le=65535), _unless_a_service(None), _PORT_OPTION, Panel.NETWORK
    ] = None
    """Also serve the Open Inference Protocol (KServe, Triton) over gRPC, on this port. It needs
    the grpc extra."""
    keep_alive: Annotated[PositiveInt, Panel.NETWORK] = 75
    """Seconds that an idle connection stays open. Keep it above your load balancer's timeout."""
    workers: Annotated[int | None, Field(ge=1, le=256), Panel.HARDWARE] = None
    """Processes that read requests and decode images; more than 1 needs Linux. By default 1 on a
    CPU, and with a GPU the number of cores minus 1, up to 8."""

    @property
    def is_loopback(self) -> bool:
        try:
            return ip_address(self.host).is_loopback
        except ValueError:
            # Any other name may resolve to any address, and an empty name means all of them.
            return self.host.lower() == "localhost"


class Limits(Frozen, use_attribute_docstrings=True):
    max_body_mib: Annotated[_Positive, Panel.LIMITS] = 32
    """The largest request body, in MiB. A larger one gets 413."""
    # Above this range, Pillow itself refuses an image as a decompression bomb.
    max_pixels: Annotated[int, Field(gt=0, le=178_000_000), Panel.LIMITS] = MAX_PIXELS
    """The most pixels in one image, up to 178 million. A larger image gets 413."""
    max_images: Annotated[PositiveInt, Panel.LIMITS] = 256
    """The most images in one request. A request with more gets 413."""
    # Above this range, the JSON parser itself refuses.
    max_json_depth: Annotated[int, Field(ge=2, le=200), Panel.LIMITS] = 16
    """The deepest nesting in a JSON body, from 2 to 200. A deeper one gets 400."""
    max_queue: Annotated[PositiveInt, Panel.LIMITS] = 1024
    """The most images that are accepted and not yet answered. Further requests get 503."""
    max_queue_mib: Annotated[_Positive, Panel.LIMITS] = 512
    """The most MiB of requests that are accepted and not yet answered. Further ones get 503."""
    max_connections: Annotated[PositiveInt, Panel.LIMITS] = 4096
    """The most open connections on each port, for each worker. Further ones get 503."""
    max_calls: Annotated[PositiveInt, Panel.LIMITS] = 1024
    """The most open gRPC calls of each method, for each worker. Further ones get UNAVAILABLE."""
    deadline: Annotated[_Positive, Panel.LIMITS] = 30
    """Seconds from the end of an upload to its answer. A request that takes longer gets 503."""
    upload_timeout: Annotated[_Positive, Panel.LIMITS] = 30
    """Seconds that a client has to send its headers, to send its body, or to read a stalled reply.
    A slower client gets 408, or is disconnected."""


class Settings(Limits):
    bundles: tuple[Path, ...] = Field(min_length=1)
    api_key: Annotated[
        SecretStr | None,
        Field(min_length=1),
        # A key that was read from a file often ends in a newline.
        options.if_text(str.strip),
        Option(parser=str, metavar="KEY"),
    ] = None
    """The key that clients must send, as `Authorization: Bearer KEY` or `X-API-Key: KEY`. Prefer
    the environment variable, since other users can see a command line."""
    max_disagreement: Annotated[float | None, Field(gt=0, lt=1)] = None
    """The largest share of answers that may differ from the full model's (0.01 is 1%). By default,
    the bound that the bundle was certified for."""
    learn: Annotated[Path | None, Option(metavar="DIR")] = None
    """Keep a sample of the traffic in this folder, and learn early exits from it while serving."""

    thresholds: options.ThresholdsOption = None
    fixed_thresholds: options.FixedThresholdsOption = False
    main_only: options.MainOnlyOption = False
    min_recall: Annotated[options.MinRecallOption, Field(gt=0, lt=1)] = None
    audit_rate: Annotated[float, Field(ge=0, le=1), Panel.BOUND] = 0
    """The least share of early answers that are also run through the full model, to compare the
    two. An error budget audits more when it needs to."""
    shadow: Annotated[bool, Panel.BOUND] = False
    """Always give the full model's answer, and only measure what the early exits would save and
    change. No answer changes, so it suits a trial."""
    allow_uncertified: Annotated[bool, Panel.BOUND] = False
    """Let a reload replace a certified bundle with an uncertified one, early exits included. By
    default those exits stay closed, unless an error budget applies."""

    sample_folder: Annotated[Path | None, Option(metavar="DIR"), Panel.LEARNING] = None
    """Keep a random sample of the traffic in this folder, for `dfbnet optimize --data`. --learn
    does this too."""
    sample_rate: Annotated[float, Field(gt=0, le=1), Panel.LEARNING] = 0.01
    """The share of images to keep in the sample. With --learn this is the minimum, and every image
    is kept until the sample is full."""
    sample_mib: Annotated[_Positive, Panel.LEARNING] = 1024
    """The largest size of the sample, in MiB. Beyond it, the oldest images are deleted."""
    sample_days: Annotated[_Positive, Panel.LEARNING] = 30
    """Days after which an image is deleted from the sample."""
    external_learner: Annotated[bool, Panel.LEARNING] = False
    """With --learn, start no learner here. Run `dfbnet learn` elsewhere, on the same bundle and
    sample folders."""

    triton_config: Annotated[str | None, Option(metavar="FILES"), Panel.TRITON] = None
    """Your Triton model's config.pbtxt. The bundle is also served under its name and tensors, so
    your clients need no change. Give one per bundle, separated by commas."""
    triton_output: Annotated[
        tuple[TritonOutput, ...] | None,
        options.if_text(lambda text: text.split(",")),
        Option(parser=str, metavar="KINDS"),
        Panel.TRITON,
    ] = None
    """What the output in each --triton-config holds: logits or probabilities, separated by commas.
    By default, the same as in the ONNX file that the bundle was made from."""

    allow_unauthenticated: Annotated[bool, Panel.NETWORK] = False
    """Serve on an address other than loopback with no --api-key. Use it only if something else,
    such as a proxy, controls access."""
    path_prefix: Annotated[str, Field(pattern=r"^[\w/.~-]*$"), Panel.NETWORK] = ""
    """Also serve every route under this path, such as /vision, for a proxy that keeps it."""
    cors_origins: Annotated[str | None, Panel.NETWORK] = None
    """The origins whose web pages may call the server, separated by commas, or * for all. By
    default, none."""
    log_json: Annotated[bool, Panel.OUTPUT] = False
    """Write logs as JSON lines, and add a line for each request."""

    backend: options.BackendOption = "auto"
    device: Annotated[
        DeviceChoice | tuple[DeviceChoice, ...],
        options.if_text(options.parse_devices),
        Option(parser=str, metavar="N,...|cpu"),
        Panel.HARDWARE,
    ] = None
    """A GPU's number, or cpu. 0,1 uses two GPUs, and 0,0 runs two copies of the model on one. By
    default GPU 0 if there is one, or else the CPU."""
    threads: Annotated[options.ThreadsOption, Field(gt=0)] = None
    decoders: Annotated[int | None, Field(gt=0), Panel.HARDWARE] = None
    """Threads that decode images, in each worker. By default the workers divide the cores, with up
    to 8 each."""
    decode_on: options.DecodeOnOption = "auto"
    exact_resize: Annotated[bool, Panel.IMAGES] = False
    """Resize with Pillow, however the bundle was certified. The default resizing is faster, but
    rounds a few pixels differently."""

    step_timeout: Annotated[float | None, Field(gt=0, allow_inf_nan=False), Panel.LIMITS] = None
    """Seconds that one batch may run before the health checks fail. By default 120, or --deadline
    if that is longer."""
    worker_timeout: Annotated[_Positive, Panel.LIMITS] = 5
    """Seconds after which a worker that neither responds nor runs is replaced."""

    @field_validator("path_prefix")
    @classmethod
    def _with_one_slash(cls, prefix: str) -> str:
        return f"/{prefix.strip('/')}".rstrip("/")

    @model_validator(mode="after")
    def _one_source_of_thresholds(self) -> Self:
        adaptive = {
            "--max-disagreement": self.max_disagreement,
            "--min-recall": self.min_recall,
            "--learn": self.learn,
        }
        option = next((name for name, value in adaptive.items() if value), None)
        if option and self._opts_out:
            raise DfbnetError(
                f"{option} sets the thresholds itself, so it takes no --thresholds, "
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
        options.require_one_kind(self.devices)
        return self

    def goal_for(self, bundle: Bundle) -> Goal | None:
        """What the bundle's error budget holds, or None if it runs without one."""
        has_recall = bundle.manifest.task.has_recall
        if self.max_disagreement or self.learn or (self.min_recall and has_recall):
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
        """For a worker that runs but makes no progress. It outlasts any request's deadline."""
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
        given = self.model_dump(include={"backend", "threads", "thresholds", "main_only"})
        decode_on = options.decode_on_with(self.exact_resize, self.decode_on)
        if decode_on == "auto" and (self.learn or self.shadow):
            # Both use an answer's scores as the full model's, which needs the CPU's pixels.
            decode_on = "cpu"
        return given | {"device": self.devices[0], "decode_on": decode_on}
