"""Let XLA call a kernel through its foreign function interface, with no Python in between.

One handler serves every kernel. A call carries its job and a digest that names the kernel. An
address would change the compiled module in every process, and defeat JAX's compilation cache.
"""

import ctypes
import functools
import hashlib
import threading
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from nanproof._core.typing import Array
from nanproof._kernels.cpu import job
from nanproof._kernels.cpu.compiler import with_cache
from nanproof._kernels.cpu.launch import Launch
from nanproof._kernels.cpu.split import SplitLaunch
from nanproof._kernels.cpu.vectors import I64, IR

# Where fields stand in the structures of XLA's c_api.h at this version, in 8-byte words.
_API_MAJOR, _API_MINOR = 0, 3
_FRAME_EXTENSION, _FRAME_ARGUMENTS, _FRAME_RESULTS, _FRAME_ATTRIBUTES = 1, 7, 12, 20
_EXTENSION_TYPE, _EXTENSION_METADATA, _METADATA_QUERY = 1, 3, 1
_METADATA_VERSION, _METADATA_TRAITS = 3, 4
_BUFFER_DATA, _ARRAY_SIZE, _ARRAY_DATA = 3, 1, 2

# Starting a thread costs more than waking one.
_ENTRIES_PER_THREAD = 2**18

_TABLE_SYMBOL = "nanproof_xla_kernels"
_table = np.zeros((4096, 2), np.int64)  # (digest, address)
_lock = threading.Lock()

_start_thread = types.ExternalFunction("pthread_create", types.int32(*[types.int64] * 4))
_join_thread = types.ExternalFunction("pthread_join", types.int32(types.int64, types.int64))


@intrinsic  # type: ignore[untyped-decorator]
def _words(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: IR, signature: Any, args: Any) -> IR:
        return builder.inttoptr(args[0], I64.as_pointer())

    return types.CPointer(types.int64)(types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _table_address(typing_context: Any) -> Any:
    def generate(context: Any, builder: IR, signature: Any, args: Any) -> IR:
        return builder.ptrtoint(ir.GlobalVariable(builder.module, I64, _TABLE_SYMBOL), I64)

    return types.int64(), generate


@intrinsic  # type: ignore[untyped-decorator]
def _call(typing_context: Any, kernel: Any, job_address: Any) -> Any:
    def generate(context: Any, builder: IR, signature: Any, args: Any) -> IR:
        pointer = ir.FunctionType(ir.VoidType(), [I64]).as_pointer()
        builder.call(builder.inttoptr(args[0], pointer), [args[1]])
        return context.get_dummy_value()

    return types.none(types.int64, types.int64), generate


def _handle(frame_address: int) -> int:
    frame = _words(frame_address)
    if frame[_FRAME_EXTENSION]:
        extension = _words(frame[_FRAME_EXTENSION])
        if extension[_EXTENSION_TYPE] & 0xFFFFFFFF == _METADATA_QUERY:
            metadata = _words(extension[_EXTENSION_METADATA])
            metadata[_METADATA_VERSION] = _API_MAJOR | _API_MINOR << 32
            metadata[_METADATA_TRAITS] = 0
            return 0

    attribute = _words(_words(frame[_FRAME_ATTRIBUTES])[0])
    call = numba.carray(_words(attribute[_ARRAY_DATA]), attribute[_ARRAY_SIZE]).copy()
    table, entry = _words(_table_address()), 0
    while table[entry] != call[0]:
        entry += 2
    kernel, fields, field = table[entry + 1], call[2:], job.HEADER + job.ADDRESS
    for start in (_FRAME_ARGUMENTS, _FRAME_RESULTS):
        for i in range(frame[start]):
            fields[field] = _words(_words(frame[start + 2])[i])[_BUFFER_DATA]
            field += job.OPERAND

    # Waiting on XLA's own pool from one of its threads could deadlock.
    helpers, started = np.zeros(call[1], np.int64), 0
    for _ in range(call[1] - 1):
        started += _start_thread(helpers[started:].ctypes.data, 0, kernel, fields.ctypes.data) == 0
    _call(kernel, fields.ctypes.data)
    for i in range(started):
        _join_thread(helpers[i], 0)
    fields[job.NEXT_CLAIM] = 0  # a last use, or Numba would free the job while threads run
    return 0


@functools.cache
def handler() -> Any:
    """The `XLA_FFI_Handler`, as a C function."""
    binding.add_symbol(_TABLE_SYMBOL, _table.ctypes.data)
    return with_cache(functools.partial(numba.cfunc, types.int64(types.int64)), _handle, "")


def call_attribute(launch: Launch | SplitLaunch, thread_limit: int) -> Array | None:
    """What the handler needs to run a launch; None if it cannot."""
    if ctypes.sizeof(ctypes.c_void_p) != 8:
        return None
    if isinstance(launch, SplitLaunch):  # its stages are joined in Python
        launch = Launch(launch.request)
    name = launch.kernel.__name__.encode()
    digest = int.from_bytes(hashlib.sha256(name).digest()[:7], "little") + 1
    with _lock:
        slots = np.flatnonzero((_table[:, 0] == digest) | (_table[:, 0] == 0))
        if not len(slots):
            return None
        _table[slots[0]] = digest, launch.kernel.address
    threads = max(1, min(thread_limit, launch.entries // _ENTRIES_PER_THREAD))
    return np.array([digest, threads, *launch.job], np.int64)
