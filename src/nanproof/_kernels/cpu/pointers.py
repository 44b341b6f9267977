"""Raw memory and calls for Numba code. Code on pointers compiles many times faster than on arrays.

An address is an int64, and a pointer is indexed like a list, with no checks.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nanproof._kernels.cpu.memory import Memory
from nanproof._kernels.cpu.vectors import I8, I64, IR, Vectors

Pointer = Any
_Function = TypeVar("_Function", bound=Callable[..., Any])


def native(function: _Function, **options: Any) -> _Function:
    """Compile a function that only other compiled code calls."""
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    compiled: _Function = numba.njit(error_model="numpy", **wrappers, **options)(function)
    return compiled


def inlined(function: _Function) -> _Function:
    """As `native`, for one that calls others: each level of calls would compile those again."""
    return native(function, inline="always")


def _emitted(signature: Any, emit: Callable[..., IR]) -> Any:
    """What an intrinsic returns, for code that is `emit(builder, *arguments)`."""
    return signature, lambda context, builder, _, arguments: emit(builder, *arguments)


@intrinsic  # type: ignore[untyped-decorator]
def pointer(typing_context: Any, address: Any, example: Any) -> Any:
    """A pointer to numbers of the type of `example`."""
    return _emitted(
        types.CPointer(example)(types.int64, example),
        lambda builder, address, number: builder.inttoptr(address, number.type.as_pointer()),
    )


@intrinsic  # type: ignore[untyped-decorator]
def words(typing_context: Any, address: Any) -> Any:
    return _emitted(
        types.CPointer(types.int64)(types.int64),
        lambda builder, address: builder.inttoptr(address, I64.as_pointer()),
    )


@intrinsic  # type: ignore[untyped-decorator]
def on_stack(typing_context: Any, count: Any) -> Any:
    """The address of so many words, which last until the caller returns."""
    return _emitted(
        types.int64(types.int64),
        lambda builder, count: builder.ptrtoint(builder.alloca(I64, count), I64),
    )


@intrinsic  # type: ignore[untyped-decorator]
def copy_to_stack(typing_context: Any, address: Any, count: Any) -> Any:
    """The address of a copy of so many words, which lasts until the caller returns."""

    def emit(builder: IR, address: IR, count: IR) -> IR:
        copy = builder.alloca(I64, count)
        cgutils.raw_memcpy(builder, copy, builder.inttoptr(address, copy.type), count, I64(8))
        return builder.ptrtoint(copy, I64)

    return _emitted(types.int64(types.int64, types.int64), emit)


@intrinsic  # type: ignore[untyped-decorator]
def copy_bytes(typing_context: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(builder: IR, target: IR, source: IR, count: IR) -> IR:
        places = (builder.inttoptr(address, I8.as_pointer()) for address in (target, source))
        cgutils.raw_memcpy(builder, *places, count, I64(1))
        return count

    return _emitted(types.int64(*[types.int64] * 3), emit)


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(typing_context: Any, address: Any) -> Any:
    """Start to fetch what is at an address, which need not be valid."""

    def emit(builder: IR, address: IR) -> IR:
        Memory(Vectors(builder, "float32")).prefetch(address, False)
        return address

    return _emitted(types.int64(types.int64), emit)


@intrinsic  # type: ignore[untyped-decorator]
def fetch_and_add(typing_context: Any, address: Any, step: Any) -> Any:
    def emit(builder: IR, address: IR, step: IR) -> IR:
        place = builder.inttoptr(address, I64.as_pointer())
        return builder.atomic_rmw("add", place, step, "monotonic")

    return _emitted(types.int64(types.int64, types.int64), emit)


@intrinsic  # type: ignore[untyped-decorator]
def call(typing_context: Any, function: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Call a C function of up to four integers or pointers. It ignores those it does not take."""

    def emit(builder: IR, function: IR, *arguments: IR) -> IR:
        signature = ir.FunctionType(I64, [I64] * len(arguments))
        return builder.call(builder.inttoptr(function, signature.as_pointer()), arguments)

    return _emitted(types.int64(*[types.int64] * 5), emit)
