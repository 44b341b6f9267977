"""Arithmetic on LLVM vectors, with the elementary functions that LLVM does not vectorise.

No fast-math flag is ever set: the rules depend on NaN and infinity, and a row's bits on the order
of its sums.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir
from numba.core import cgutils

from nanproof._core.dtypes import LARGEST, SMALLEST_NORMAL
from nanproof._core.graph import Node
from nanproof._kernels.cpu.tiling import LANES

IR: TypeAlias = Any

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))

_WHOLE = {"bool": I1, "int": I32, "long": I64}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "=="}


class _Format(NamedTuple):
    real: IR
    integer: IR
    fraction_bits: int
    bias: int
    # Taylor terms that reach full precision on the reduced range.
    log_terms: int
    # log(2) in two parts; the first times any exponent is exact.
    ln2: tuple[float, float]


_FORMATS = {
    "float32": _Format(ir.FloatType(), I32, 23, 127, 5, (0.693359375, -2.1219444005469057e-4)),
    "float64": _Format(
        ir.DoubleType(), I64, 52, 1023, 11, (0.6931471803691238, 1.9082149292705877e-10)
    ),
}

# (exp(r) - 1 - r) / r**2 for |r| <= log(2) / 2, from `mpmath.chebyfit`, with the constant first.
_EXP_FITS = {
    "float32": (
        0.5, 0.16666576989698775, 0.041666554617204574, 0.008363179052722578,
        0.0013926183587713494,
    ),
    "float64": (
        0.5000000000000001, 0.16666666666666669, 0.04166666666662413, 0.008333333333330062,
        0.0013888888917213717, 0.00019841269863053618, 2.4801521295954376e-05,
        2.7557268459997064e-06, 2.7620088445409746e-07, 2.510038549551032e-08,
    ),
}  # fmt: skip


def vector_of(element: IR) -> IR:
    return ir.VectorType(element, LANES)


def filled(element: IR, value: float) -> IR:
    return ir.Constant(vector_of(element), [value] * LANES)


def lane_numbers(element: IR) -> IR:
    return ir.Constant(vector_of(element), list(range(LANES)))


def _suffix(of: IR) -> str:
    if isinstance(of, ir.VectorType):
        return f"v{of.count}{_suffix(of.element)}"
    return "p0" if isinstance(of, ir.PointerType) else str(of.intrinsic_name)


class Vectors:
    """Emits operations on vectors of one working dtype."""

    def __init__(self, builder: IR, dtype: str) -> None:
        self.builder, self.dtype = builder, dtype
        self._format = _FORMATS[dtype]
        self.real = self._format.real

    def number(self, value: float) -> IR:
        return filled(self.real, value)

    def intrinsic(self, name: str, result: IR, args: Sequence[IR], *overloads: IR) -> IR:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        full_name = ".".join(["llvm", name, *map(_suffix, overloads)])
        function = cgutils.get_or_insert_function(self.builder.module, signature, full_name)
        return self.builder.call(function, args)

    def splat(self, scalar: IR) -> IR:
        b = self.builder
        first = b.insert_element(ir.Constant(vector_of(scalar.type), None), scalar, I32(0))
        return b.shuffle_vector(first, first, filled(I32, 0))

    def shuffle(self, a: IR, b: IR, lanes: Sequence[int]) -> IR:
        return self.builder.shuffle_vector(a, b, ir.Constant(vector_of(I32), list(lanes)))

    def fma(self, a: IR, b: IR, c: IR) -> IR:
        return self.intrinsic("fmuladd", a.type, [a, b, c], a.type)

    def abs(self, x: IR) -> IR:
        return self.intrinsic("fabs", x.type, [x], x.type)

    def larger(self, so_far: IR, x: IR) -> IR:
        """The maximum, passing over a NaN in `x`."""
        return self.builder.select(self.builder.fcmp_ordered(">", x, so_far), x, so_far)

    def earlier(self, a: IR, b: IR) -> IR:
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)

    def _polynomial(self, x: IR, coefficients: Sequence[float]) -> IR:
        """Horner's rule on pairs of terms, which halves the chain that each step waits on."""
        numbers, square = [self.number(c) for c in coefficients], self.builder.fmul(x, x)
        result = numbers.pop() if len(numbers) % 2 else None
        while numbers:
            pair = self.fma(numbers.pop(), x, numbers.pop())
            result = pair if result is None else self.fma(result, square, pair)
        return result

    def _exponential(self, x: IR, ln2: Sequence[float], halved: IR | None) -> tuple[IR, IR]:
        """`exp(r) - 1` and `2**n`, with `x = n log(2) + r`; half of that power where `halved`."""
        b, form, number = self.builder, self._format, self.number
        # Adding this rounds to a whole number, and leaves the biased exponent in the low bits.
        magic = number(1.5 * 2.0**form.fraction_bits + form.bias)
        rounded, r = self.fma(x, number(1 / math.log(2)), magic), x
        for part in ln2:
            r = self.fma(b.fsub(rounded, magic), number(-part), r)
        excess = self.fma(b.fmul(r, r), self._polynomial(r, _EXP_FITS[self.dtype]), r)
        bits = b.bitcast(rounded, vector_of(form.integer))
        if halved is not None:
            bits = b.sub(bits, b.zext(halved, bits.type))
        return excess, b.bitcast(b.shl(bits, filled(form.integer, form.fraction_bits)), x.type)

    def _unless_underflow(self, x: IR, result: IR, limit: float) -> IR:
        lowest = self.number(math.log(SMALLEST_NORMAL[self.dtype]))
        return self.builder.select(
            self.builder.fcmp_ordered("<", x, lowest), self.number(limit), result
        )

    def exp_of_gap(self, x: IR) -> IR:
        """Rounding log(2) costs less than the rounding that `x`, a difference, already carries."""
        excess, power = self._exponential(x, [math.log(2)], None)
        return self._unless_underflow(x, self.fma(excess, power, power), 0)

    def exp(self, x: IR, less: float = 0) -> IR:
        b, number = self.builder, self.number
        # The largest results need a power of two that is itself out of range.
        halved = b.fcmp_ordered(">", x, number(1))
        excess, power = self._exponential(x, self._format.ln2, halved)
        offset = b.fsub(power, b.select(halved, number(less / 2), number(less))) if less else power
        result = self.fma(excess, power, offset)
        result = b.select(halved, b.fadd(result, result), result)
        overflows = b.fcmp_ordered(">", x, number(math.log(LARGEST[self.dtype])))
        return self._unless_underflow(x, b.select(overflows, number(math.inf), result), 0 - less)

    def expm1(self, x: IR) -> IR:
        return self.exp(x, less=1)

    def sqrt(self, x: IR) -> IR:
        return self.intrinsic("sqrt", x.type, [x], x.type)

    def floor(self, x: IR) -> IR:
        return self.intrinsic("floor", x.type, [x], x.type)

    def log(self, x: IR) -> IR:
        """`n log(2) + 2 atanh((m - 1) / (m + 1))` with `x = 2**n * m` and `m` near 1."""
        b, form, number = self.builder, self._format, self.number
        integers, shift = vector_of(form.integer), filled(form.integer, form.fraction_bits)
        subnormal = b.fcmp_ordered("<", x, number(SMALLEST_NORMAL[self.dtype]))
        bits = b.bitcast(b.select(subnormal, b.fmul(x, number(2.0**64)), x), integers)
        exponent = b.ashr(b.sub(bits, b.bitcast(number(math.sqrt(0.5)), integers)), shift)
        m = b.bitcast(b.sub(bits, b.shl(exponent, shift)), x.type)
        n = b.sitofp(b.trunc(exponent, vector_of(I32)), x.type)
        n = b.select(subnormal, b.fsub(n, number(64)), n)

        f = b.fsub(m, number(1))
        s = b.fdiv(f, b.fadd(f, number(2)))
        square = b.fmul(s, s)
        tail = self._polynomial(square, [2 / (2 * k + 1) for k in range(1, form.log_terms)])
        # 2s = f - s f, which leaves the leading term exact.
        result = self.fma(s, b.fsub(b.fmul(square, tail), f), f)
        for part in reversed(form.ln2):
            result = self.fma(n, number(part), result)

        result = b.select(b.fcmp_ordered("<", x, number(math.inf)), result, x)
        limit = b.select(b.fcmp_ordered("==", x, number(0)), number(-math.inf), number(math.nan))
        return b.select(b.fcmp_ordered(">", x, number(0)), result, limit)

    def log1p(self, x: IR) -> IR:
        """The correction restores what rounding `1 + x` lost."""
        b, one = self.builder, self.number(1)
        rounded = b.fadd(one, x)
        logarithm, correction = self.log(rounded), b.fdiv(b.fsub(x, b.fsub(rounded, one)), rounded)
        finite = b.fcmp_ordered("ord", correction, correction)
        result = b.select(finite, b.fadd(logarithm, correction), logarithm)
        return b.select(b.fcmp_ordered("==", rounded, one), x, result)

    def operation(self, node: Node, args: Sequence[IR]) -> IR:
        """A node that works lane by lane, given its arguments."""
        b, op = self.builder, node.op
        if op == "constant":
            return (
                self.number(node.data)
                if node.kind == "float"
                else filled(_WHOLE[node.kind], node.data)
            )
        if op == "spread":
            return args[0]
        if op == "convert":
            return self.resized(args[0], node.kind)
        if op in ("add", "sub", "mul", "div"):
            return getattr(b, f"f{op}" if node.kind == "float" else op)(*args)
        if op in _COMPARISONS:
            compare = b.fcmp_ordered if node.args[0].kind == "float" else b.icmp_signed
            return compare(_COMPARISONS[op], *args)
        logic = {"and": b.and_, "or": b.or_, "not": b.not_, "where": b.select}
        return (logic.get(op) or getattr(self, op))(*args)

    def resized(self, x: IR, kind: str) -> IR:
        """An integer in the width of `kind`; any other value as it is."""
        if kind in ("int", "long"):
            resize = self.builder.trunc if kind == "int" else self.builder.sext
            return resize(x, vector_of(_WHOLE[kind]))
        return x
