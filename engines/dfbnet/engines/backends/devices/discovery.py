"""Finding the driver and a GPU, or the reason why there is none."""

from contextlib import suppress
from pathlib import Path

from dfbnet.engines.backends.devices.bindings_driver import BindingsDriver
from dfbnet.engines.backends.devices.driver import Driver, GpuProperties
from dfbnet.engines.backends.devices.pycuda_driver import PycudaDriver
from dfbnet.engines.errors import BackendError

_OLDEST_CUDA = 12
UPDATE_DRIVER = "update the NVIDIA driver to 580 or later"


def open_driver() -> Driver:
    """An initialised driver that owns nothing yet."""
    driver = _load_driver()
    # Checked first, since a driver that is too old may still start, and fail obscurely later.
    if (cuda := _cuda_of(driver))[0] < _OLDEST_CUDA:
        raise BackendError("the driver runs CUDA only up to {}.{}; {}".format(*cuda, UPDATE_DRIVER))
    try:
        driver.init()
    except driver.error as error:
        raise BackendError(
            f"the NVIDIA driver found no GPU ({error}); check nvidia-smi and CUDA_VISIBLE_DEVICES"
        ) from error
    return driver


def find_gpu(driver: Driver, index: int) -> GpuProperties:
    if index >= (count := driver.gpu_count()):
        raise BackendError(f"there is no GPU {index}: this machine has {count}, from 0")
    try:
        driver.push_context(index)
    except driver.error as error:
        raise BackendError(
            f"GPU {index} takes no more work ({error}); see with nvidia-smi what holds it"
        ) from error
    driver.pop_context()
    return GpuProperties(
        index, driver.gpu_name(index), driver.compute_capability(index), _cuda_of(driver)
    )


def has_a_driver() -> bool:
    """Whether this machine is meant to use a GPU, working or not."""
    try:
        _cuda_of(_load_driver())
    except BackendError:
        return Path("/dev/nvidiactl").exists()
    return True


def _load_driver() -> Driver:
    # Whatever keeps pycuda from loading, cuda-bindings either works or names the cause.
    with suppress(ImportError):
        return PycudaDriver()
    try:
        return BindingsDriver()
    except ImportError as error:
        raise BackendError("cuda-bindings is not installed; `pip install cuda-bindings`") from error


def _cuda_of(driver: Driver) -> tuple[int, int]:
    try:
        version = driver.version()
    except (RuntimeError, driver.error) as error:
        raise BackendError(
            "there is no NVIDIA driver; install one, or start a container with --gpus"
        ) from error
    return version // 1000, version % 1000 // 10
