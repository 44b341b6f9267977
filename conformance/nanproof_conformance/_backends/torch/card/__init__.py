"""An NVIDIA card with no hardware: Triton's own compiler runs, and NumPy executes its PTX.

It shows what the compiler made of a kernel, at any tiling. It cannot show a race, a fault of the
assembler, or a time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from .machine import Machine
from .ptx import WARP, parse

_SHARED_BYTES, _MOST_THREADS = 99 * 1024, 1024


@dataclass(frozen=True)
class Launch:
    """One run of a compiled kernel."""

    metadata: Any
    blocks: int
    #: Each argument, with Triton's name for its type.
    arguments: list[tuple[str, Any]]

    def file(self, suffix: str) -> Path:
        """Return where Triton keeps a stage of the compilation, such as `ptx` or `cubin`."""
        folder = triton.runtime.cache.get_cache_manager(self.metadata.hash)
        return Path(folder.get_file(f"{self.metadata.name}.{suffix}"))


def execute(launch: Launch) -> None:
    """Run a launch on the host's memory. Given tensors, it may touch nothing but their storage."""
    words, storages = [], []
    for kind, argument in launch.arguments:
        if torch.is_tensor(argument):
            storage = argument.untyped_storage()
            storages.append(range(storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
            words.append(argument.data_ptr())
        elif kind == "fp32":
            with np.errstate(over="ignore"):
                words.append(int(np.float32(argument).view(np.uint32)))
        elif kind != "constexpr":
            words.append(argument % 2**64)
    kernel = parse(launch.file("ptx").read_text())
    with np.errstate(all="ignore"):
        Machine(kernel, launch.blocks, launch.metadata.shared, words, storages).run()


def install(on_launch: Callable[[Launch], None] = execute, capability: int = 90) -> None:
    """Become Triton's driver. With `NANPROOF_KERNELS=emulated`, CPU tensors then come here."""

    def launcher(source: Any, metadata: Any) -> Callable[..., None]:
        kinds = list(source.signature.values())
        return lambda blocks, *rest: on_launch(
            Launch(metadata, blocks, list(zip(kinds, rest[-len(kinds) :], strict=True)))
        )

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, WARP),
        launcher_cls=launcher,
        utils=SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": _SHARED_BYTES},
            load_binary=lambda *_: (1, 1, 0, 0, _MOST_THREADS),
            unload_module=lambda _: None,
        ),
    )
    triton.runtime.driver.set_active(driver)
