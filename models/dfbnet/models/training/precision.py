"""Mixed precision, for `train` and for the optimiser's branches."""

import torch


class MixedPrecision:
    def __init__(self, device: torch.device, enabled: bool | None = None) -> None:
        """By default it is for a GPU alone: most CPUs emulate half precision."""
        on_gpu = device.type == "cuda"
        self.enabled = on_gpu if enabled is None else enabled
        # Before Ampere there is only fp16, whose small gradients need scaling.
        is_fp16 = on_gpu and torch.cuda.get_device_capability(device) < (8, 0)
        self._device, self._dtype = device, torch.float16 if is_fp16 else torch.bfloat16
        self.scaler = torch.GradScaler(device.type, enabled=self.enabled and is_fp16)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, self._dtype, self.enabled)
