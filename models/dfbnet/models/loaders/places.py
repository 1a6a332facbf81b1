"""A model's files, in a folder or on the Hugging Face hub."""

import difflib
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError

from dfbnet.engines.errors import DfbnetError


def find_file(place: str, name: str, is_optional: bool = False) -> Path | None:
    """None if the place is there, and the file is not. Offline, an optional one must be cached."""
    if Path(place).is_dir():
        return Path(place, name) if Path(place, name).is_file() else None
    if place.startswith((".", "/", "~")) or place.count("/") != 1:
        raise DfbnetError(no_such_path(place))
    try:
        return Path(hf_hub_download(place, name))
    except (HfHubHTTPError, LocalEntryNotFoundError, ValueError) as error:
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        if reason := hub_failure(error):
            raise DfbnetError(f"{place} is no folder here, and {reason}") from error
        if is_optional and isinstance(error, LocalEntryNotFoundError):
            return None
        has_answered = isinstance(error.__cause__ or error, HfHubHTTPError)
        hub = "the hub has no such model, or none that you are logged in for"
        if isinstance(error, LocalEntryNotFoundError) and not has_answered:
            hub = "the hub cannot be reached to look for a model of that name"
        raise DfbnetError(f"{no_such_path(place)}; and {hub}") from error


def hub_failure(error: BaseException | None) -> str:
    """A message, if the hub was too busy or broken to say whether it has a model."""
    while error and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    status = error.response.status_code if isinstance(error, HfHubHTTPError) else 0
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return "the hub limits the rate of your requests (HTTP 429); try later, or set HF_TOKEN"
    return f"the hub has failed (HTTP {status}); try later" if status >= 500 else ""


def no_such_path(name: str) -> str:
    """A message, which suggests the most similar path that exists."""
    nearest = Path()
    for part in Path(name).parts:
        if not (nearest / part).exists():
            names = [item.name for item in nearest.iterdir()] if nearest.is_dir() else []
            if not (near := difflib.get_close_matches(part, names, n=1)):
                return f"there is no model file or folder at {name}"
            (part,) = near
        nearest /= part
    return f"there is no model file or folder at {name} (did you mean {nearest}?)"
