"""Let XLA run an executable through its foreign function interface, with no Python in between.

One handler serves every executable. A call carries a digest, under which the handler finds it. An
address would change the compiled module in every process, and defeat JAX's compilation cache.
"""

import functools
import hashlib
import threading
from array import array
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from nanproof._kernels.cpu.compiler import c_function
from nanproof._kernels.cpu.executable import Executable, driver
from nanproof._kernels.cpu.job import FIRST_JOB
from nanproof._kernels.cpu.machine_code import name_at
from nanproof._kernels.cpu.pointers import call, on_stack, words
from nanproof._kernels.cpu.vectors import I64, IR

# Where fields stand in the structures of XLA's c_api.h at this version, in 8-byte words.
_API_MAJOR, _API_MINOR = 0, 3
_FRAME_EXTENSION, _FRAME_ARGUMENTS, _FRAME_RESULTS, _FRAME_ATTRIBUTES = 1, 7, 12, 20
_EXTENSION_TYPE, _EXTENSION_METADATA, _METADATA_QUERY = 1, 3, 1
_METADATA_VERSION, _METADATA_TRAITS = 3, 4
_BUFFER_DATA, _SCALAR_VALUE = 3, 1

# A hash table of chains of entries, which have these fields.
_DIGEST, _NEXT, _DRIVER, _SCRIPT, _THREADS = range(5)
_BUCKETS = 1024
_TABLE_SYMBOL = "nanproof_xla_executables"
_table = array("q", [0] * _BUCKETS)
_entries: dict[int, tuple["array[int]", Executable]] = {}
_lock = threading.Lock()


@intrinsic  # type: ignore[untyped-decorator]
def _table_address(typing_context: Any) -> Any:
    def generate(context: Any, builder: IR, signature: Any, args: Any) -> IR:
        return builder.ptrtoint(ir.GlobalVariable(builder.module, I64, _TABLE_SYMBOL), I64)

    return types.int64(), generate


def _handle(frame_address: int) -> int:
    frame = words(frame_address)
    if frame[_FRAME_EXTENSION]:
        extension = words(frame[_FRAME_EXTENSION])
        if extension[_EXTENSION_TYPE] & 0xFFFFFFFF == _METADATA_QUERY:
            metadata = words(extension[_EXTENSION_METADATA])
            metadata[_METADATA_VERSION] = _API_MAJOR | _API_MINOR << 32
            metadata[_METADATA_TRAITS] = 0
            return 0

    # XLA loads a call only if its target is registered, which follows its entry: see `enter`.
    digest = words(words(words(frame[_FRAME_ATTRIBUTES])[0])[_SCALAR_VALUE])[0]
    entry = words(words(_table_address())[digest & (_BUCKETS - 1)])
    while entry[_DIGEST] != digest:
        entry = words(entry[_NEXT])

    inputs, results = frame[_FRAME_ARGUMENTS], frame[_FRAME_RESULTS]
    buffers = on_stack(inputs + results)
    for i in range(inputs):
        words(buffers)[i] = words(words(frame[_FRAME_ARGUMENTS + 2])[i])[_BUFFER_DATA]
    for i in range(results):
        words(buffers)[inputs + i] = words(words(frame[_FRAME_RESULTS + 2])[i])[_BUFFER_DATA]
    # Waiting on XLA's own pool from one of its threads could deadlock, so no pool is lent.
    call(entry[_DRIVER], entry[_SCRIPT], buffers, entry[_THREADS], 0)
    return 0


@functools.cache
def handler() -> int:
    """The address of the `XLA_FFI_Handler`."""
    binding.add_symbol(_TABLE_SYMBOL, _table.buffer_info()[0])
    return c_function(_handle)


def enter(executable: Executable, thread_limit: int) -> int:
    """Let the handler find an executable, and return its digest.

    The call's target has to be named after the digest, so that no process can load a call for
    which it has no entry.
    """
    portable = [(word >> 32 and name_at(word)) or word for word in executable.script[FIRST_JOB:]]
    digest = int.from_bytes(hashlib.sha256(repr((portable, thread_limit)).encode()).digest()[:7])
    with _lock:
        if digest not in _entries:
            bucket, script = digest % _BUCKETS, executable.script.buffer_info()[0]
            entry = array("q", [digest, _table[bucket], driver(), script, thread_limit])
            _entries[digest] = entry, executable
            _table[bucket] = entry.buffer_info()[0]
    return digest
