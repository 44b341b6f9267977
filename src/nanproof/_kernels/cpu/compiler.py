"""Write the LLVM module of a program, or with Numba that of a Python function."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir

from nanproof._core.graph import Program
from nanproof._kernels.cpu import machine_code
from nanproof._kernels.cpu.emitter import Emitter
from nanproof._kernels.cpu.variant import Variant
from nanproof._kernels.cpu.vectors import I64

# Numba's handler of exceptions starts with this call. No kernel raises, and without the handler
# the code needs none of Numba's helpers.
_NO_HANDLER = """
declare void @llvm.trap()
define void @numba_gil_ensure(ptr) noreturn { call void @llvm.trap() unreachable }
"""


def module_of_program(program: Program, variant: Variant) -> tuple[Any, str]:
    kernel = ir.Function(ir.Module(), ir.FunctionType(I64, [I64]), "kernel")
    builder = ir.IRBuilder(kernel.append_basic_block())
    Emitter(builder, program, variant, kernel.args[0]).emit()
    builder.ret(I64(0))
    return machine_code.optimized(str(kernel.module)), kernel.name


def module_of_function(function: Callable[..., int]) -> tuple[Any, str]:
    """As a C function from int64s to one."""
    signature = numba.int64(*[numba.int64] * function.__code__.co_argcount)
    compiled = numba.cfunc(signature, error_model="numpy")(function)
    module = binding.parse_assembly(compiled.inspect_llvm())
    module.link_in(binding.parse_assembly(_NO_HANDLER))
    return module, compiled.native_name


def c_function(function: Callable[..., int], *closed_over: object) -> int:
    """The address of a Python function, compiled."""
    key = repr((function.__qualname__, *closed_over))
    return machine_code.address_of(key, lambda: module_of_function(function))
