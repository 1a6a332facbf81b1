"""Turns NumPy code into ONNX nodes by running it.

The gates and the decision rule are written once, on arrays. Given a `Traced` instead of an
array, that same code writes the graph. A call that has no translation here raises `TypeError`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partialmethod
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

_OPERATORS: dict[np.ufunc, str] = {
    np.add: "Add",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.divide: "Div",
    np.matmul: "MatMul",
    np.negative: "Neg",
    np.absolute: "Abs",
    np.exp: "Exp",
    np.log: "Log",
    np.sqrt: "Sqrt",
    np.rint: "Round",
    np.maximum: "Max",
    np.minimum: "Min",
    np.greater: "Greater",
    np.greater_equal: "GreaterOrEqual",
    np.less: "Less",
    np.equal: "Equal",
    np.bitwise_and: "And",
    np.bitwise_or: "Or",
    np.invert: "Not",
}


class Tracer:
    def __init__(self, graph: ir.Graph, prefix: str) -> None:
        """Every generated name begins with `prefix`."""
        self._graph = graph
        self._names = (f"{prefix}{number}" for number in count())

    @contextmanager
    def inside(self, graph: ir.Graph) -> Iterator[None]:
        """Within the block, nodes go into this subgraph."""
        outer, self._graph = self._graph, graph
        yield
        self._graph = outer

    def op(self, operator: str, dtype: DTypeLike, *inputs: Any, **attributes: Any) -> Any:
        """A node with one output, of `dtype`. An input that is not traced is a constant."""
        return self.ops(operator, [dtype], *inputs, **attributes)[0]

    def ops(
        self, operator: str, dtypes: Sequence[DTypeLike], *inputs: Any, **attributes: Any
    ) -> list[Any]:
        values = [self.as_type(item).value for item in inputs]
        node = ir.node(operator, values, attributes, num_outputs=len(dtypes))
        node.name = next(self._names)
        for output, dtype in zip(node.outputs, dtypes, strict=True):
            output.name, output.dtype = next(self._names), onnx_type(dtype)
        self._graph.append(node)
        return [Traced(self, output) for output in node.outputs]

    def as_type(self, item: Any, dtype: DTypeLike | None = None) -> Any:
        if not isinstance(item, Traced):
            array = np.asarray(item, dtype)
            return self.op("Constant", array.dtype, value=ir.tensor(array))
        if dtype is None or item.dtype == dtype:
            return item
        return self.op("Cast", dtype, item, to=onnx_type(dtype))


@dataclass(frozen=True, eq=False)
class Traced(NDArrayOperatorsMixin):
    """An array of which only the type is known. Types are promoted as NumPy promotes them."""

    tracer: Tracer
    value: ir.Value

    @property
    def dtype(self) -> np.dtype[Any]:
        assert self.value.dtype is not None
        return self.value.dtype.numpy()

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a traced array has no values")

    __bool__ = __iter__ = __array__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if (ufunc, method) == (np.maximum, "reduce"):
            return self.max(**options)
        if ufunc is np.matmul and getattr(inputs[1], "ndim", None) == 1:
            # OpenCV's `MatMul` takes no vector.
            return (inputs[0] * inputs[1]).sum(-1)
        if method != "__call__" or ufunc not in _OPERATORS or options.keys() - {"dtype"}:
            return NotImplemented
        given = (np.dtype(options["dtype"]) if options else _type_of(item) for item in inputs)
        *taken, result = ufunc.resolve_dtypes((*given, None))
        return self.tracer.op(_OPERATORS[ufunc], result, *map(self.tracer.as_type, inputs, taken))

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if function not in _FUNCTIONS:
            return NotImplemented
        return _FUNCTIONS[function](self.tracer, *args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        """Along the first axis by a traced index, or along the last after an ellipsis."""
        match key:
            case Traced():
                return self._same_type("Gather", key, axis=0)
            case (ellipsis, None) if ellipsis is ...:
                return self._same_type("Unsqueeze", [-1])
            case (ellipsis, slice(start=None, stop=int(stop), step=None)) if ellipsis is ...:
                return self._same_type("Slice", [0], [stop], [-1])
            case (ellipsis, int() | np.ndarray() as index) if ellipsis is ...:
                return self._same_type("Gather", np.asarray(index, np.int64), axis=-1)
        raise TypeError(f"the index {key} cannot be traced")

    def __iadd__(self, other: Any) -> Any:
        """Returns a new value, so another name for this array would keep the old one."""
        return self + other

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Any:
        return self.tracer.as_type(self, dtype)

    def transpose(self, *axes: int) -> Any:
        return self._same_type("Transpose", perm=axes)

    def clip(self, low: float, high: float) -> Any:
        return np.minimum(np.maximum(self, low), high)

    def argmax(self, axis: int, keepdims: bool = False) -> Any:
        return self.tracer.op("ArgMax", np.int64, self, axis=axis, keepdims=int(keepdims))

    def any(self, axis: int) -> Any:
        return self.astype(np.float32).max(axis) > 0

    def all(self, axis: int) -> Any:
        return ~(~self).any(axis)

    def _reduce(self, operator: str, axis: int, keepdims: bool = False) -> Any:
        return self._same_type(operator, [axis], keepdims=int(keepdims))

    max = partialmethod(_reduce, "ReduceMax")
    sum = partialmethod(_reduce, "ReduceSum")
    mean = partialmethod(_reduce, "ReduceMean")

    def _same_type(self, operator: str, *inputs: Any, **attributes: Any) -> Any:
        return self.tracer.op(operator, self.dtype, self, *inputs, **attributes)


def onnx_type(dtype: DTypeLike) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(dtype))


def _type_of(item: Any) -> Any:
    """A Python number has no dtype: it takes that of the array beside it."""
    return getattr(item, "dtype", type(item))


def _promoted(tracer: Tracer, items: Sequence[Any], dtype: DTypeLike | None = None) -> list[Any]:
    dtype = dtype or np.result_type(*(getattr(item, "dtype", item) for item in items))
    return [tracer.as_type(item, dtype) for item in items]


def _where(tracer: Tracer, condition: Any, *choices: Any) -> Any:
    this, that = _promoted(tracer, choices)
    if this.dtype == bool:
        # ONNX Runtime's `Where` takes no booleans.
        return (condition & this) | (~condition & that)
    return tracer.op("Where", this.dtype, condition, this, that)


def _concatenate(tracer: Tracer, arrays: Any, axis: int, dtype: DTypeLike | None = None) -> Any:
    parts = _promoted(tracer, arrays, dtype)
    return tracer.op("Concat", parts[0].dtype, *parts, axis=axis)


def _stack(tracer: Tracer, arrays: Any, axis: int, dtype: DTypeLike | None = None) -> Any:
    parts = [tracer.op("Unsqueeze", item.dtype, item, [axis]) for item in arrays]
    return _concatenate(tracer, parts, axis, dtype)


def _partition(tracer: Tracer, array: Traced, _: int, axis: int) -> Any:
    """A sorted array is partitioned at every index."""
    size = tracer.op("Shape", np.int64, array)[..., np.array([axis])]
    return tracer.ops("TopK", [array.dtype, np.int64], array, size, axis=axis, largest=0)[0]


def _ones_like(tracer: Tracer, array: Traced, dtype: DTypeLike | None = None) -> Any:
    one = np.ones((), dtype or array.dtype)
    return tracer.op("Expand", one.dtype, one, tracer.op("Shape", np.int64, array))


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: _where,
    np.concatenate: _concatenate,
    np.stack: _stack,
    np.partition: _partition,
    np.ones_like: _ones_like,
}
