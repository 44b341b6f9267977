"""Vector loads and stores of every dtype, at any stride and alignment."""

from llvmlite import ir

from nanproof._core.dtypes import INTEGERS, ITEM_SIZES
from nanproof._kernels.cpu.variant import Spacing
from nanproof._kernels.cpu.vectors import I1, I8, I16, I32, I64, IR, Vectors, filled, vector_of

STORED = {
    **{name: ir.IntType(8 * ITEM_SIZES[name]) for name in ("bool", *INTEGERS)},
    "bfloat16": I16,
    "float16": ir.HalfType(),
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
}


class Memory:
    """Moves vectors between memory and the working dtype. Addresses are integers, in bytes.

    `offsets` is each lane's distance from the address. `lanes` says which to touch: all if None.
    """

    def __init__(self, vectors: Vectors) -> None:
        self._vectors, self._builder = vectors, vectors.builder

    def load(self, dtype: str, spacing: Spacing, address: IR, offsets: IR, lanes: IR | None) -> IR:
        b, v, stored = self._builder, self._vectors, vector_of(STORED[dtype])
        nothing = ir.Constant(stored, None)
        if spacing == "same":
            raw = v.splat(b.load(b.inttoptr(address, stored.element.as_pointer()), align=1))
        elif spacing == "apart":
            places = self._places(stored, address, offsets)
            args = [places, I32(1), filled(I1, 1) if lanes is None else lanes, nothing]
            raw = v.intrinsic("masked.gather", stored, args, stored, places.type)
        elif lanes is None:
            raw = b.load(b.inttoptr(address, stored.as_pointer()), align=1)
        else:
            place = b.inttoptr(address, stored.as_pointer())
            raw = v.intrinsic(
                "masked.load", stored, [place, I32(1), lanes, nothing], stored, place.type
            )
        return self._widen(dtype, raw)

    def store(
        self, value: IR, dtype: str, spacing: Spacing, address: IR, offsets: IR, lanes: IR | None
    ) -> None:
        b, v, raw = self._builder, self._vectors, self._narrow(dtype, value)
        if spacing != "adjacent":
            places = self._places(raw.type, address, offsets)
            args = [raw, places, I32(1), filled(I1, 1) if lanes is None else lanes]
            v.intrinsic("masked.scatter", ir.VoidType(), args, raw.type, places.type)
        elif lanes is None:
            b.store(raw, b.inttoptr(address, raw.type.as_pointer()), align=1)
        else:
            place = b.inttoptr(address, raw.type.as_pointer())
            v.intrinsic(
                "masked.store", ir.VoidType(), [raw, place, I32(1), lanes], raw.type, place.type
            )

    def prefetch(self, address: IR, write: bool) -> None:
        """Ask for a cache line. The address need not be valid."""
        place = self._builder.inttoptr(address, I8.as_pointer())
        args = [place, I32(int(write)), I32(2), I32(1)]
        self._vectors.intrinsic("prefetch", ir.VoidType(), args, place.type)

    def _places(self, stored: IR, address: IR, offsets: IR) -> IR:
        addresses = self._builder.add(self._vectors.splat(address), offsets)
        return self._builder.inttoptr(addresses, vector_of(stored.element.as_pointer()))

    def _widen(self, dtype: str, raw: IR) -> IR:
        b = self._builder
        if dtype == "bool":
            return b.icmp_unsigned("!=", raw, filled(I8, 0))
        if dtype in INTEGERS:
            return (b.zext if dtype.startswith("u") else b.sext)(raw, vector_of(I64))
        if dtype == "bfloat16":
            bits = b.shl(b.zext(raw, vector_of(I32)), filled(I32, 16))
            raw = b.bitcast(bits, vector_of(ir.FloatType()))
        convert = b.fptrunc if dtype == "float64" else b.fpext
        return convert(raw, vector_of(self._vectors.real))

    def _narrow(self, dtype: str, value: IR) -> IR:
        b = self._builder
        if dtype == "bool" or dtype in INTEGERS:
            return (b.zext if dtype == "bool" else b.sext)(value, vector_of(STORED[dtype]))
        if dtype == "float64":
            return b.fpext(value, vector_of(STORED[dtype]))
        # LLVM narrows a double to a half by a library call that Numba does not link.
        value = b.fptrunc(value, vector_of(ir.FloatType()))
        if dtype != "bfloat16":
            return b.fptrunc(value, vector_of(STORED[dtype]))
        bits = b.bitcast(value, vector_of(I32))
        odd = b.and_(b.lshr(bits, filled(I32, 16)), filled(I32, 1))
        nearest_even = b.lshr(b.add(b.add(bits, filled(I32, 0x7FFF)), odd), filled(I32, 16))
        bits = b.select(b.fcmp_unordered("uno", value, value), filled(I32, 0x7FC0), nearest_even)
        return b.trunc(bits, vector_of(I16))
