"""The columns that a table or a shard gives its images, as they go into the output."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias, get_args

import msgspec

# Arrow's names.
ColumnType: TypeAlias = Literal["bool", "int64", "uint64", "float64", "string"]

PREFIX = "source_"
# Whatever the task and the format, so that a column has the same name in every output.
_OWN = """
    file label class_id confidence exit fused top tags accepted band kept outputs version error
    note thresholds model outside_bound
"""
_NARROWEST_FIRST: tuple[ColumnType, ...] = get_args(ColumnType)
_INTEGERS: dict[ColumnType, range] = {
    "int64": range(-(2**63), 2**63),
    "uint64": range(2**64),
    "float64": range(-(2**53), 2**53),
}
_decode = msgspec.json.Decoder(dict[str, Any]).decode


@dataclass(frozen=True)
class ExtraColumns:
    # Each one's name in the output, by its name in the source.
    names: dict[str, str] = field(default_factory=dict)
    # By its name in the output.
    types: dict[str, ColumnType] = field(default_factory=dict)
    mean_bytes: int = 0

    @classmethod
    def named(cls, names: Iterable[str]) -> Self:
        """Case is ignored in a clash, as it is in SQL."""
        own, renamed = {*_OWN.split()}, dict.fromkeys(names, "")
        taken = own | {name.casefold() for name in renamed}
        for name in renamed:
            new = name
            while new.casefold() in (own if new == name else taken):
                new = PREFIX + new
            renamed[name] = new
            taken.add(new.casefold())
        return cls(renamed)

    @classmethod
    def of(cls, rows: Iterable[bytes]) -> Self:
        """From each image's `SourceFile.extra`."""
        # None until a column has had a value.
        fitting: dict[str, set[ColumnType] | None] = {}
        size = count = 0
        for row in rows:
            size, count = size + len(row), count + 1
            for name, value in _decode(row).items():
                so_far = fitting.setdefault(name, None)
                if value is not None and so_far != {"string"}:
                    fitting[name] = _types_of(value) & (so_far or {*_NARROWEST_FIRST})
        names = cls.named(fitting).names
        types: dict[str, ColumnType] = {
            names[name]: min(found or {"string"}, key=_NARROWEST_FIRST.index)
            for name, found in fitting.items()
        }
        return cls(names, types, size // (count or 1))

    def cells(self, extra: bytes | None) -> dict[str, Any]:
        row = _decode(extra) if extra else {}
        return {new: row.get(name) for name, new in self.names.items()}


def _types_of(value: object) -> set[ColumnType]:
    """The types that hold a value exactly."""
    if type(value) is int:
        return {"string", *(name for name, held in _INTEGERS.items() if value in held)}
    if type(value) is bool:
        return {"string", "bool"}
    return {"string", "float64"} if type(value) is float else {"string"}
