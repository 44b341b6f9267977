"""Estimate the Triton kernels' speed on an H100 from their machine code, with no GPU.

    python -m benchmarks.machine_code [--function NAMES] [--lengths 1024,50257] [--dtype float32]

Triton compiles for a card that only notes its launches. A line is about the launch that has the
most blocks. For a long row it counts the loops alone.
"""

import argparse
import os
import re
import subprocess
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import torch
import triton

import nanproof as nf
from nanproof._backends.torch import self_check
from nanproof_conformance._backends.torch import card

_BYTES_A_SECOND = 3e12
# Instructions a second. Selections, comparisons and logic issue at half the rate of the rest, and
# the special functions at an eighth.
_RATES = {".": 30e12, "FSEL|SEL|[FI]SETP|FMNMX|P?LOP3|PRMT|P2R": 15e12, "MUFU": 3.75e12}
_ROWS = 1024
_FUNCTIONS = (
    "cross_entropy,log_prob,softmax,log_softmax,logsumexp,entropy_from_logits,rms_normalize,"
    "standardize,kl_divergence_from_logits,js_divergence_from_logits"
)

# There is one list, since a kernel keeps the driver that first launched it.
_launches: list[card.Launch] = []


class Estimate(NamedTuple):
    """Instructions are for each entry, and `ratio` is the compute time over the memory time."""

    launches: int
    blocks: int
    registers: int
    spilled_bytes: int
    load_bits: int
    passes: int
    instructions: float
    ratio: float


def _load_bits(code: list[str]) -> list[int]:
    loads = [line.split()[0] for line in code if line.startswith("LDG")]
    return [int(found[1]) if (found := re.search(r"\.U?(8|16|64|128)\b", n)) else 32 for n in loads]


def estimate(launches: list[card.Launch], x: torch.Tensor, read: int, written: int) -> Estimate:
    """For launches that have to read and write so many arrays like `x`."""
    launch = max(launches, key=lambda each: each.blocks)
    command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", launch.file("cubin")]
    text = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
    code = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\d )?([A-Z].*?) ?;", text)
    # After the last exit comes at most the jump that closes a loop, and then rare slow paths.
    code = code[: len(code) - code[::-1].index("EXIT") + 1]
    jumps = [
        (int(line.split()[-1], 16) // 16, n) for n, line in enumerate(code) if line[:3] == "BRA"
    ]
    loops = [code[start : end + 1] for start, end in jumps if start < end]
    # A loop may be unrolled, so its entries are counted by its loads.
    parts = [
        (loop, 8 * x.itemsize * read / bits) for loop in loops if (bits := sum(_load_bits(loop)))
    ]
    parts = parts or [(code, launch.blocks * launch.metadata.num_warps * 32 / x.numel())]
    counts = {
        pattern: sum(share for part, share in parts for line in part if re.match(pattern, line))
        for pattern in _RATES
    }
    compute = max(counts[pattern] / rate for pattern, rate in _RATES.items())
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", text)[0])
    widest = max(bits for part, _ in parts for bits in _load_bits(part))
    ratio = compute / ((read + written) * x.itemsize / _BYTES_A_SECOND)
    return Estimate(
        len(launches), launch.blocks, registers, stack, widest, len(parts), counts["."], ratio
    )


def estimates(name: str, length: int, dtype: torch.dtype) -> Iterator[tuple[str, Estimate]]:
    """The forward and the backward pass of a function. It needs `NANPROOF_KERNELS=emulated`."""
    _launches.clear()
    x = torch.empty(_ROWS, length, dtype=dtype, requires_grad=True)  # never touched
    others = [torch.empty_like(x)] if "divergence" in name else []
    labels = (
        [torch.zeros(_ROWS, dtype=torch.int64)] if name in ("cross_entropy", "log_prob") else []
    )
    card.install(_launches.append)
    with nf.checks("off"), mock.patch.object(self_check, "objection", return_value=None):
        result = getattr(nf, name)(x, *others, *labels)
        read, is_full = 1 + len(others), result.shape == x.shape
        yield "forward", estimate(_launches, x, read, is_full)
        _launches.clear()
        torch.autograd.grad(result, x, result.detach())
        yield "backward", estimate(_launches, x, read + is_full, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--function", default=_FUNCTIONS)
    parser.add_argument("--lengths", default="1024,4096,50257,131072")
    parser.add_argument("--dtype", default="bfloat16")
    options = parser.parse_args()
    os.environ["NANPROOF_KERNELS"] = "emulated"
    print(f"{'estimated, not measured':44}", *Estimate._fields)
    for name in options.function.split(","):
        for length in map(int, options.lengths.split(",")):
            for direction, found in estimates(name, length, getattr(torch, options.dtype)):
                cells = (f"{round(x, 2):>{len(field)}}" for field, x in found._asdict().items())
                print(f"{name:28}{length:7} {direction:8}", *cells, flush=True)


if __name__ == "__main__":
    main()
