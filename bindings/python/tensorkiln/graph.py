"""Builds graphs with methods and operators. A mistake raises `Error` on the line that makes it."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._native import Builder, Error, Source

_NUMPY = {"f32": "float32", "f16": "float16", "i32": "int32"}


def encode(values: ArrayLike, dtype: str, name: str) -> NDArray[Any]:
    """`values` as the elements of `dtype`, in row-major order. It copies only if it has to."""
    array = np.asarray(values)
    if dtype not in _NUMPY:
        raw = "uint16" if dtype == "bf16" else "uint8"
        if array.dtype != raw:
            raise Error(f"`{name}` is {dtype}, which is given as its bits, in {raw}")
        return np.asarray(array, order="C")
    if array.dtype.kind not in "biuf":
        raise Error(f"`{name}` is {dtype}, not {array.dtype}")
    with np.errstate(invalid="ignore"):
        converted = np.asarray(array, _NUMPY[dtype], order="C")
    if dtype == "i32" and not np.array_equal(converted, array):
        raise Error(f"`{name}` holds a number that is not a 32-bit integer")
    return converted


@dataclass(frozen=True, eq=False)
class Symbol:
    """A length that each run chooses, up to `bound`."""

    name: str
    bound: int
    index: int

    def __repr__(self) -> str:
        return self.name


Shape: TypeAlias = Sequence[int | Symbol]


class Graph:
    """A computation on tensors. `str(graph)` is its text form, which `kiln` reads."""

    def __init__(self) -> None:
        self._builder = Builder()
        self._symbols: list[Symbol] = []
        self._weights: dict[str, NDArray[np.uint8]] = {}

    def symbol(self, name: str, bound: int) -> Symbol:
        """Declares a length that follows from the inputs of each run."""
        if not name.isidentifier() or any(name == known.name for known in self._symbols):
            raise Error(f"a symbol needs an identifier of its own, not {name!r}")
        self._symbols.append(Symbol(name, bound, self._builder.symbol(name, bound)))
        return self._symbols[-1]

    def input(self, name: str, shape: Shape, dtype: str = "f32") -> Tensor:
        """A tensor that is given for each run: f32, f16, bf16 or i32."""
        return self.apply("input", dtype=dtype, shape=shape, name=name)

    def weight(
        self,
        name: str,
        values: ArrayLike | None = None,
        dtype: str | None = None,
        shape: Shape | None = None,
    ) -> Tensor:
        """A tensor that is read from `values` when the graph is compiled.

        A quantized `dtype`, such as q4_k, takes the bytes of its blocks and a `shape`. Without
        `values`, the graph can be lowered and inspected but not compiled.
        """
        if values is None:
            if shape is None:
                raise Error(f"the weight `{name}` needs values or a shape")
            return self.apply("weight", dtype=dtype or "f32", shape=shape, name=name)
        given = np.asarray(values)
        natural = (
            "f16" if given.dtype == np.float16 else "i32" if given.dtype.kind == "i" else "f32"
        )
        array = encode(given, dtype or natural, name)
        tensor = self.weight(name, None, dtype or natural, array.shape if shape is None else shape)
        self._weights[name] = array.reshape(-1).view(np.uint8)
        if tensor.dtype in ("f32", "f16", "bf16") and len(tensor.shape) == 2 and shape is None:
            # Kernels pack a weight by its rows, so `x @ weight` needs it the other way round.
            tensor._transpose = lambda: self.weight(f"{name}.T", array.T, tensor.dtype)
        return tensor

    def state(self, name: str, shape: Shape, dtype: str = "f32") -> Tensor:
        """A tensor that is kept between runs, zero at first, and changed by `Tensor.scatter`."""
        return self.apply("state", dtype=dtype, shape=shape, name=name)

    def constant(self, values: ArrayLike, dtype: str = "f32") -> Tensor:
        """Literal elements. Large ones are better as weights."""
        array = np.asarray(values, np.float64)
        spelled = [value if math.isfinite(value) else str(value) for value in array.flat]
        return self.apply("constant", dtype=dtype, shape=array.shape, values=spelled)

    def arange(self, length: int | Symbol) -> Tensor:
        """The integers from 0 to below `length`."""
        return self.apply("iota", dtype="i32", shape=[length])

    def output(self, name: str, tensor: Tensor) -> None:
        """Names a result."""
        self._builder.output(name, self._value(tensor))

    def apply(
        self,
        op: str,
        /,
        *operands: Tensor,
        dtype: str | None = None,
        shape: Shape | None = None,
        **attributes: object,
    ) -> Tensor:
        """Adds any op, by its name and attributes in the text form."""
        declared = None
        if shape is not None:
            declared = (dtype or operands[0].dtype, [self._dim(length) for length in shape])
        spelled = json.dumps({op: attributes} if attributes else op)
        values = [self._value(operand) for operand in operands]
        value, (dtype, dims) = self._builder.apply(spelled, values, declared)
        lengths = (bound if symbol is None else self._symbols[symbol] for bound, symbol in dims)
        return Tensor(self, value, dtype, tuple(lengths))

    def __str__(self) -> str:
        return self._builder.text()

    def _value(self, tensor: Tensor) -> int:
        if tensor.graph is not self:
            raise Error("the tensor is of another graph")
        return tensor._value

    def _dim(self, length: int | Symbol) -> tuple[int, int | None]:
        if isinstance(length, Symbol) and length in self._symbols:
            return length.bound, length.index
        if isinstance(length, Symbol) or length < 0:
            raise Error(f"{length} is neither a length nor a symbol of this graph")
        return length, None

    def _source(self, buckets: Sequence[Sequence[int]]) -> Source:
        return Source.from_graph(self._builder, self._weights, buckets)


def _unary(op: str) -> Callable[[Tensor], Tensor]:
    return lambda self: self.graph.apply(op, self)


def _binary(op: str, *, swapped: bool = False) -> Callable[[Tensor, Tensor | float], Tensor]:
    def apply(self: Tensor, other: Tensor | float) -> Tensor:
        operands = [self, self._beside(other)]
        return self.graph.apply(op, *(reversed(operands) if swapped else operands))

    return apply


class Tensor:
    """A value of a graph. Operators broadcast as numpy's do, and comparisons give 0 or 1."""

    # Makes numpy leave `array * tensor` to the methods below.
    __array_ufunc__ = None

    def __init__(
        self, graph: Graph, value: int, dtype: str, shape: tuple[int | Symbol, ...]
    ) -> None:
        self.graph, self.dtype, self.shape, self._value = graph, dtype, shape, value
        self._transpose: Tensor | Callable[[], Tensor] | None = None

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}{list(self.shape)})"

    def __bool__(self) -> bool:
        raise Error("a tensor has no value until its graph runs; see Tensor.select")

    def _beside(self, other: Tensor | float) -> Tensor:
        if isinstance(other, Tensor):
            return other
        dtype = "i32" if self.dtype == "i32" else "f32"
        return self.graph.constant(encode(other, dtype, str(other)), dtype)

    def _axis(self, axis: int) -> int:
        if not -len(self.shape) <= axis < len(self.shape):
            raise Error(f"{self} has no axis {axis}")
        return axis % len(self.shape)

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swapped=True)
    __lt__, __gt__ = _binary("less"), _binary("less", swapped=True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", swapped=True)
    equal, minimum, maximum = _binary("equal"), _binary("min"), _binary("max")

    abs, floor, sqrt = _unary("abs"), _unary("floor"), _unary("sqrt")
    exp, log, sin, cos = _unary("exp"), _unary("log"), _unary("sin"), _unary("cos")
    relu, sigmoid, silu, tanh = _unary("relu"), _unary("sigmoid"), _unary("silu"), _unary("tanh")
    gelu, gelu_tanh = _unary("gelu"), _unary("gelu_tanh")
    # These work along the last axis. The mean leaves it with length 1, and argmax drops it.
    softmax, mean, argmax = _unary("softmax"), _unary("mean"), _unary("argmax")

    def __neg__(self) -> Tensor:
        return self * -1

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.linear(other.T)

    def linear(self, weight: Tensor) -> Tensor:
        """This tensor times the transpose of `weight`, as in `torch.nn.Linear`."""
        return self.graph.apply("matmul", self, weight)

    def sum(self) -> Tensor:
        """The sum of the last axis, which is left with length 1."""
        return self.graph.apply("reduce", self, by="sum")

    def max(self) -> Tensor:
        """The largest of the last axis, which is left with length 1."""
        return self.graph.apply("reduce", self, by="max")

    def rms_norm(self, epsilon: float = 1e-5) -> Tensor:
        """Divides by the root mean square of the last axis."""
        return self.graph.apply("rms_norm", self, epsilon=epsilon)

    def layer_norm(self, epsilon: float = 1e-5) -> Tensor:
        """Gives the last axis mean 0 and variance 1."""
        return self.graph.apply("layer_norm", self, epsilon=epsilon)

    def select(self, yes: Tensor, no: Tensor | float) -> Tensor:
        """`yes` where this integer tensor is not 0, else `no`."""
        return self.graph.apply("select", self, yes, yes._beside(no))

    def cast(self, dtype: str) -> Tensor:
        """Converts the elements."""
        return self.graph.apply("cast", self, dtype=dtype, shape=self.shape)

    def reshape(self, *shape: int | Symbol) -> Tensor:
        """The same elements in a new shape."""
        return self.graph.apply("reshape", self, shape=shape)

    def broadcast(self, *shape: int | Symbol) -> Tensor:
        """Repeats it to fill `shape`."""
        return self.graph.apply("broadcast", self, shape=shape)

    def permute(self, *axes: int) -> Tensor:
        """Reorders the axes."""
        return self.graph.apply("permute", self, axes=[self._axis(axis) for axis in axes])

    @property
    def T(self) -> Tensor:
        """It, with the last two axes swapped."""
        if not isinstance(self._transpose, Tensor):
            axes = [*range(len(self.shape) - 2), -1, -2]
            self._transpose = self._transpose() if self._transpose else self.permute(*axes)
            self._transpose._transpose = self
        return self._transpose

    def slice(self, axis: int, start: int, length: int, step: int = 1) -> Tensor:
        """`length` entries of an axis, from `start`."""
        axis = self._axis(axis)
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return self.graph.apply("slice", self, shape=shape, axis=axis, start=start, step=step)

    def concat(self, other: Tensor, axis: int) -> Tensor:
        """This tensor followed by `other` along an axis."""
        return self.graph.apply("concat", self, other, axis=self._axis(axis))

    def gather(self, indices: Tensor) -> Tensor:
        """The entries of its first axis that `indices` name."""
        return self.graph.apply("gather", self, indices)

    def scatter(self, indices: Tensor, rows: Tensor) -> Tensor:
        """The next version of this state, with the entries that `indices` name set to `rows`."""
        return self.graph.apply("scatter", self, indices, rows)
