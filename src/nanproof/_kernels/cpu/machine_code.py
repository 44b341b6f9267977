"""Make machine code with LLVM, and load it.

Numba takes longer to start than a short script takes to run, so cached code is loaded without it.
Such code may call only the C library, and symbols that have been added to LLVM.
"""

import functools
import hashlib
import os
import platform
import threading
from collections.abc import Callable
from typing import Any

import llvmlite
from llvmlite import binding

from nanproof._kernels.cpu.cache import cached, source_digest

_lock = threading.RLock()
# Jobs hold bare addresses, so no function is ever let go.
_addresses: dict[str, int] = {}

# A child must not inherit the lock, or Numba's own, from a thread that it does not have.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def address_of(key: str, write: Callable[[], tuple[Any, str]]) -> int:
    """The C function that `key` stands for. `write` gives an LLVM module, and its name in that."""
    described = f"{llvmlite.__version__}{binding.get_process_triple()}{_processor()}{key}"
    name = "nanproof_" + hashlib.sha256(source_digest() + described.encode()).hexdigest()[:32]
    with _lock:
        if name not in _addresses:
            code = cached(name, lambda: _emitted(*write(), name))
            _engine().add_object_file(binding.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _addresses[name] = _engine().get_function_address(name)
        return _addresses[name]


def name_at(address: int) -> str | None:
    """The name of the function at an address, which is the same in every process."""
    with _lock:
        return next((name for name, own in _addresses.items() if own == address), None)


def optimized(text: str) -> Any:
    module, machine = binding.parse_assembly(text), _machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = _passes(machine)
    passes.getModulePassManager().run(module, passes)
    return module


def converts_float16() -> bool:
    """Without the instructions, LLVM calls a library that may not be there."""
    return platform.machine().lower() in ("arm64", "aarch64") or "+f16c" in _processor()[1]


def _emitted(module: Any, entry: str, name: str) -> bytes:
    """An object file that shows one name. Numba's own would clash with those of another process."""
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name == entry:
            symbol.name, symbol.linkage = name, "external"
        elif not symbol.is_declaration and not symbol.name.startswith("llvm."):
            symbol.linkage = "internal"
    machine, pruning = _machine(), binding.create_new_module_pass_manager()
    pruning.add_simplify_cfg_pass()
    pruning.add_global_dead_code_eliminate_pass()
    pruning.run(module, _passes(machine))
    if helpers := [f.name for f in module.functions if _is_numbas(f)]:
        raise RuntimeError(f"a kernel calls {helpers}, which another process may not have")
    return bytes(machine.emit_object(module))


def _is_numbas(function: Any) -> bool:
    return bool(function.is_declaration and function.name.startswith(("numba_", "NRT_")))


def _passes(machine: Any) -> Any:
    return binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(3))


@functools.cache
def _processor() -> tuple[str, str]:
    """Its name and features, which Numba's settings may replace."""
    name = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
    own = "" if name == "generic" else binding.get_host_cpu_features().flatten()
    return name, os.environ.get("NUMBA_CPU_FEATURES", own)


def _machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(*_processor(), opt=3, jit=True)


@functools.cache
def _engine() -> Any:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())
