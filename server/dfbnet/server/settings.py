"""How a server is set up. docs/serving.md explains each setting."""

from pathlib import Path
from typing import Any

from pydantic import Field, PositiveInt, SecretStr

from dfbnet.engines.backends.selection import DeviceChoice
from dfbnet.engines.images.pixels import MAX_PIXELS
from dfbnet.engines.validation import Fraction, Frozen

MIB = 2**20


class Limits(Frozen):
    max_body_mib: float = Field(default=32, gt=0, allow_inf_nan=False)
    # Past the upper end, Pillow itself takes an image for a decompression bomb.
    max_pixels: int = Field(default=MAX_PIXELS, gt=0, le=178_000_000)
    max_images: PositiveInt = 256
    # Past the upper end, the JSON parser itself refuses.
    max_json_depth: int = Field(default=16, ge=2, le=200)
    max_queue: PositiveInt = 1024
    max_queue_mib: float = Field(default=512, gt=0, allow_inf_nan=False)
    deadline: float = Field(default=30, gt=0, allow_inf_nan=False)
    upload_timeout: float = Field(default=30, gt=0, allow_inf_nan=False)


class Settings(Limits):
    bundles: tuple[Path, ...] = Field(min_length=1)
    thresholds: str | None = None
    main_only: bool = False
    audit_rate: Fraction = 0
    backend: str = "auto"
    device: DeviceChoice = None
    threads: PositiveInt | None = None
    decoders: PositiveInt | None = None
    api_key: SecretStr | None = Field(default=None, min_length=1)
    log_json: bool = False

    @property
    def model_options(self) -> dict[str, Any]:
        """For `Model.load`."""
        return self.model_dump(include={"backend", "device", "threads", "thresholds", "main_only"})
