"""What a compiled function is written with: loops, arrays and vectors of numbers.

The function is run once, and every operation on a `Value` adds an instruction. So Python's own `if` and `for` are
settled while compiling, and only `loop`, `indices` and `lanes` become loops.
"""

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partialmethod
from math import prod
from typing import Any

from llvmlite import ir

FLOAT, DOUBLE, INDEX, WORD, BYTE = ir.FloatType(), ir.DoubleType(), ir.IntType(64), ir.IntType(32), ir.IntType(8)


@dataclass(frozen=True)
class Target:
    """The function being compiled, and the processor's vector registers: their number, and the floats in each."""

    builder: ir.IRBuilder
    registers: int
    width: int


TARGET: ContextVar[Target] = ContextVar("target")


class Value:
    """A number, or a vector of them. A Python number or a single `Value` beside a vector is repeated to fit."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw
        self.count: int = getattr(raw.type, "count", 0)
        self.kind = raw.type.element if self.count else raw.type

    def to(self, kind: Any) -> "Value":
        """Convert between the two floats, between integers, or from a float to an integer."""
        builder, wanted = _builder(), self._shaped(kind)
        if isinstance(self.kind, ir.IntType):
            return Value((builder.zext if kind.width > self.kind.width else builder.trunc)(self.raw, wanted))
        convert = builder.fpext if kind == DOUBLE else builder.fptrunc if kind == FLOAT else builder.fptosi
        return Value(convert(self.raw, wanted))

    def bits_as(self, kind: Any) -> "Value":
        return Value(_builder().bitcast(self.raw, self._shaped(kind)))

    def spread(self, count: int) -> "Value":
        if self.count or not count:
            return self
        one = _builder().insert_element(ir.VectorType(self.kind, 1)(ir.Undefined), self.raw, WORD(0))
        return Value(_builder().shuffle_vector(one, one, ir.VectorType(WORD, count)(None)))

    def sum(self) -> "Value":
        """The sum of a vector of floats, in whatever order is quickest."""
        return self._call("vector.reduce.fadd", self.kind, self.kind(0), self.raw, fastmath=("reassoc", "nsz"))

    def any(self) -> "Value":
        return self._call("vector.reduce.or", self.kind, self.raw)

    def __abs__(self) -> "Value":
        return self._call("fabs", self.raw.type, self.raw)

    def __neg__(self) -> "Value":
        return self * -1

    def equals(self, other: "Number") -> "Value":
        return self._compared("==", other)

    def _combined(self, of_floats: str, of_integers: str, other: "Number", swapped: bool = False) -> "Value":
        a, b = alike(other, self) if swapped else alike(self, other)
        if isinstance(a.kind, ir.IntType):
            return Value(getattr(_builder(), of_integers)(a.raw, b.raw))
        # A product and a sum may be fused. Nothing else is allowed, so NaN and infinity behave as in torch.
        return Value(getattr(_builder(), of_floats)(a.raw, b.raw, flags=("contract",)))

    def _compared(self, relation: str, other: "Number") -> "Value":
        a, b = alike(self, other)
        compare = _builder().icmp_signed if isinstance(a.kind, ir.IntType) else _builder().fcmp_ordered
        return Value(compare(relation, a.raw, b.raw))

    def _call(self, name: str, gives: Any, *arguments: Any, **options: Any) -> "Value":
        module, name = _builder().module, f"llvm.{name}.v{self.count}{self.kind.intrinsic_name}"
        signature = ir.FunctionType(gives, [each.type for each in arguments])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return Value(_builder().call(function, arguments, **options))

    def _shaped(self, kind: Any) -> Any:
        return ir.VectorType(kind, self.count) if self.count else kind

    __add__ = __radd__ = partialmethod["Value"](_combined, "fadd", "add")
    __mul__ = __rmul__ = partialmethod["Value"](_combined, "fmul", "mul")
    __sub__ = partialmethod["Value"](_combined, "fsub", "sub")
    __rsub__ = partialmethod["Value"](_combined, "fsub", "sub", swapped=True)
    __truediv__ = __floordiv__ = partialmethod["Value"](_combined, "fdiv", "sdiv")
    __rtruediv__ = partialmethod["Value"](_combined, "fdiv", "sdiv", swapped=True)
    __and__ = partialmethod["Value"](_combined, "", "and_")
    __or__ = partialmethod["Value"](_combined, "", "or_")
    __lshift__ = partialmethod["Value"](_combined, "", "shl")
    __lt__ = partialmethod["Value"](_compared, "<")
    __le__ = partialmethod["Value"](_compared, "<=")
    __gt__ = partialmethod["Value"](_compared, ">")
    __ge__ = partialmethod["Value"](_compared, ">=")


Number = Value | float


def number(value: Number, kind: Any, count: int = 0) -> Value:
    """`value` as a `Value` with `count` lanes. A Python number gets the type `kind`."""
    return (value if isinstance(value, Value) else Value(kind(value))).spread(count)


def alike(a: Number, b: Number) -> tuple[Value, Value]:
    known = [each for each in (a, b) if isinstance(each, Value)]
    kind, count = known[0].kind if known else FLOAT, max((each.count for each in known), default=0)
    return number(a, kind, count), number(b, kind, count)


def where(condition: Value, chosen: Number, otherwise: Number) -> Value:
    a, b = (each.spread(condition.count) for each in alike(chosen, otherwise))
    return Value(_builder().select(condition.raw, a.raw, b.raw))


class Variable:
    """A `Value` that a loop changes, such as a sum. It ends up in a register."""

    def __init__(self, first: Value) -> None:
        with _builder().goto_entry_block():
            self._place = _builder().alloca(first.raw.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(_builder().load(self._place))

    @value.setter
    def value(self, new: Value) -> None:
        _builder().store(new.raw, self._place)


@dataclass(frozen=True)
class Lanes:
    """As the last index of an array, so many neighbouring entries at once."""

    start: Value | int
    count: int


Index = Value | int


@dataclass(frozen=True)
class Array:
    """A tensor's memory. Sizes and strides that are Python numbers are fixed in the compiled code."""

    address: Any
    kind: Any
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]

    def flat(self) -> "Array":
        """With all axes after the second as one, in the order of memory. They must leave no gaps."""
        return Array(self.address, self.kind, (*self.shape[:2], prod(self.shape[2:])), (*self.strides[:2], 1))

    def at(self, *index: Index) -> "Array":
        """The part with these first indices."""
        rest = len(self.strides) - len(index)
        address = self._place((*index, *[0] * rest))[0]
        return Array(address, self.kind, self.shape[-rest:], self.strides[-rest:])

    def __getitem__(self, index: tuple[Index | Lanes, ...]) -> Value:
        place, kind = self._place(index)
        return Value(_builder().load(place, typ=kind, align=1))

    def __setitem__(self, index: tuple[Index | Lanes, ...], value: Number) -> None:
        place, kind = self._place(index)
        _builder().store(number(value, self.kind, getattr(kind, "count", 0)).raw, place, align=1)

    def _place(self, index: tuple[Index | Lanes, ...]) -> tuple[Any, Any]:
        offset, kind = number(0, INDEX), self.kind
        for each, stride in zip(index, self.strides, strict=True):
            if isinstance(each, Lanes):
                assert stride == 1 or each.count == 1, "lanes must be neighbours in memory"
                kind = ir.VectorType(kind, each.count)
            offset = offset + (each.start if isinstance(each, Lanes) else each) * stride
        return _builder().gep(self.address, [offset.raw], source_etype=self.kind), kind


def loop(stop: Index, start: Index = 0, step: int = 1) -> Iterator[Value]:
    """Like `range`, but the body of the `for` is written once and repeated by the compiled code."""
    builder, counter = _builder(), Variable(number(start, INDEX))
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(((position := counter.value) < stop).raw, body, after)
    builder.position_at_end(body)
    yield position
    counter.value = position + step
    builder.branch(test)
    builder.position_at_end(after)


def only_if(condition: Value) -> Any:
    """A `with` block that runs only where this single truth value holds."""
    return _builder().if_then(condition.raw)


def indices(shape: Sequence[Index]) -> Iterator[tuple[Value, ...]]:
    """Every index into `shape`, by a loop for each axis."""
    if not shape:
        yield ()
        return
    for first in loop(shape[0]):
        for rest in indices(shape[1:]):
            yield first, *rest


def groups(size: Index, at_once: int) -> Iterator[tuple[Index, int]]:
    """The start and the length of runs that cover `size` entries: `at_once` at a time, and then the rest."""
    whole = size // at_once * at_once
    if isinstance(whole, Value) or whole:
        yield from ((start, at_once) for start in loop(whole, step=at_once))
    if isinstance(size, Value):
        yield from ((start, 1) for start in loop(size, whole))
    elif size % at_once:
        yield whole, size % at_once


def lanes(size: int, width: int | None = None) -> Iterator[Lanes]:
    """Cover an axis of fixed size with vectors. The last may be shorter."""
    return (Lanes(start, count) for start, count in groups(size, width or TARGET.get().width))


class Total:
    """Adds up vectors of any lengths. Their lanes are added to each other only once, at the end."""

    def __init__(self, size: int, width: int | None = None, kind: Any = FLOAT) -> None:
        """`size` and `width` are those given to `lanes`."""
        width = width or TARGET.get().width
        self._parts = {count: Variable(number(0, kind, count)) for count in {min(size, width), size % width} - {0}}

    def add(self, vector: Value) -> None:
        self._parts[vector.count].value += vector

    @property
    def value(self) -> Value:
        first, *rest = (each.value.sum() for each in self._parts.values())
        return sum(rest, first)


def _builder() -> Any:
    return TARGET.get().builder
