"""Reads a user's weights, as training scripts save them."""

import logging
import pickle
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from dfbnet.engines.errors import DfbnetError, first_line

log = logging.getLogger(__name__)

_WRAPPERS = ("state_dict", "model_state_dict", "model", "net", "model_state", "weights")
EMA = re.compile(r"(?<![a-z])ema(?![a-z])", re.IGNORECASE)
_NOT_PLAIN = (
    "{} is not a plain state dict, and other objects could run code as they load; "
    "save the weights with torch.save(model.state_dict(), path)"
)


class MisfitError(DfbnetError):
    """The weights were read, but are not this network's."""


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, Tensor]
    # The tensors may still hold both EMA and plain weights, under two prefixes.
    prefer_ema: bool


def read_weights(path: Path, prefer_ema: bool = True) -> Weights:
    if not path.is_file():
        raise DfbnetError(f"there is no weights file at {path}")
    try:
        is_safetensors = path.suffix.lower() == ".safetensors"
        saved = safetensors.torch.load_file(path) if is_safetensors else _unpickle(path)
    except pickle.UnpicklingError as error:
        raise DfbnetError(_NOT_PLAIN.format(path)) from error
    except DfbnetError:
        raise
    except Exception as error:  # A damaged archive fails in many ways.
        raise DfbnetError(f"{path} is damaged, or holds no weights: {first_line(error)}") from error
    if isinstance(saved, _Inert):
        raise DfbnetError(_NOT_PLAIN.format(path))

    saved = saved if isinstance(saved, Mapping) else {}
    averaged = [key for key in saved if prefer_ema and EMA.search(str(key))]
    for key in (*averaged, *_WRAPPERS):
        if tensors := _tensors_in(saved.get(key)):
            kind = "EMA weights (--no-ema takes the others)" if key in averaged else "weights"
            log.info("Using the %s under %r in %s", kind, key, path)
            return Weights(tensors, prefer_ema)
    if tensors := _tensors_in(saved):
        return Weights(tensors, prefer_ema)
    if any(isinstance(saved.get(key), _Inert) for key in _WRAPPERS):
        raise DfbnetError(_NOT_PLAIN.format(path))
    raise DfbnetError(f"{path} has no state dict, at the top or under {', '.join(_WRAPPERS)}")


class _Inert:
    """Stands in for each class and function that a pickle names, so that none of them runs."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def _unpickle(path: Path) -> Any:
    """Extras, such as a NumPy metric, a `Path` or the script's arguments, are ignored."""
    # The format before PyTorch 1.6 cannot be asked what it names.
    names = ["argparse.Namespace"]
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = {Path(member).name for member in archive.namelist()}
        if members & {"constants.pkl", "archive_format"}:
            raise DfbnetError(f"{path} is a whole model; name it as MODEL, without --weights")
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(_Inert, name) for name in names]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _tensors_in(saved: object) -> dict[str, Tensor]:
    if not isinstance(saved, Mapping):
        return {}
    return {str(name): value for name, value in saved.items() if isinstance(value, Tensor)}
