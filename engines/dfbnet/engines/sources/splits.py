"""Telling a data set's training split from those that it holds out, by their names."""

import json
import re
from collections.abc import Iterable

from dfbnet.engines.images.source_file import SourceFile

# In the name of a folder or a shard, such as `seg_test` or `train-00000-of-00002.parquet`.
_SPLIT = re.compile(
    r"(?<![a-z])(?:(train|training)|test|testing|val|valid|validation|dev|eval|holdout)(?![a-z])"
)


def is_not_held_out(file: SourceFile) -> bool:
    """Going by a table's `split` column."""
    split = _SPLIT.fullmatch(str(json.loads(file.extra or "{}").get("split")).lower())
    return not split or bool(split[1])


def training_parts(names: Iterable[str]) -> set[str]:
    """The names with `train` in which another differs only by having such as `test` there."""
    training, held_out = dict[str, str](), set[str]()
    for name in {*names}:
        if split := _SPLIT.search(lower := name.lower()):
            # The rest of a file's name may be a hash.
            end = "" if "." in lower else re.sub(r"\d", "", lower[split.end() :])
            rest = f"{lower[: split.start()]}*{end}"
            if split[1]:
                training[name] = rest
            else:
                held_out.add(rest)
    return {name for name, rest in training.items() if rest in held_out}
