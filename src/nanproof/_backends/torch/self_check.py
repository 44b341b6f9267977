"""Try a Triton kernel on a small batch before its first use on a device.

Triton compiles for whatever card, driver and version the user has, and few of those have ever run
these kernels. The trial runs the same code on fewer rows, and compares it with the formula.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from nanproof._backends.torch import tensors, triton
from nanproof._backends.torch.launch import Kernel, Key, build, describe
from nanproof._backends.torch.operations import TorchOperations, is_capturing
from nanproof._core import routes
from nanproof._core.typing import Array, ArrayLike

# Far above rounding, and far below what a wrong index, mask or sum does.
_TOLERANCES = {2: 2e-2, 4: 1e-3, 8: 1e-3}
_NOISE = 1e-4
_EDGES = (-math.inf, 0.0, math.inf, math.nan)
# Triton compiles for sizes that this divides apart from those that it does not.
_MULTIPLE = 16
_LONG_ROW, _LONG_ROWS = 2**14, 7

_passed: set[Any] = set()


def objection(kernel: Kernel, arrays: Sequence[ArrayLike]) -> str:
    """Why a kernel may not run on these arrays, or ""."""
    identity = kernel.work.task, kernel.work.wanted, kernel.launcher.identity
    if identity not in _passed and not triton.failure:
        if is_capturing(arrays[0]):
            return "a kernel cannot be checked during CUDA graph capture"
        try:
            # The caller's modes and hooks are for the caller's tensors.
            with (
                routes.suspended(),
                torch.inference_mode(False),
                torch.autograd.set_detect_anomaly(False),
                torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
            ):
                # A mean shows little once it is NaN, so one batch has no edges.
                for edges in (False, True):
                    _compare(kernel, _samples(kernel, arrays, edges))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return triton.fail(f"`{kernel.work.task.op.name}` did not pass its check: {error}")
        _passed.add(identity)
    kernel.trusted = not triton.failure
    return triton.failure


def _compare(kernel: Kernel, arrays: list[ArrayLike]) -> None:
    task, wanted, backend = kernel.work.task, kernel.work.wanted, TorchOperations()
    operands = arrays[:-1] if wanted else arrays
    value = backend.evaluate(task, operands)
    whole = torch.broadcast_shapes(*(tensor.shape for tensor in tensors.tensors_in(operands)))
    # The samples are near 1, and a result may be as small as one entry's share of a row or a mean.
    noise = _NOISE / (
        whole.numel() if task.scalar else whole[task.axis] if task.axis and whole else 1
    )
    if not wanted:
        _assert_close(_run(kernel, arrays)[1][0], value, noise)
        return
    kept_by, workspace = None, []
    if kernel.work.kept_by is not None:
        kept_by, outputs = _run(kernel.work.kept_by, operands)
        workspace = outputs[-1:]
    found = _run(kernel, arrays, kept_by, workspace)[1]
    leaves = [a.detach().requires_grad_() if i in wanted else a for i, a in enumerate(operands)]
    with torch.no_grad():
        expected = tensors.formula_gradients(backend.evaluate, task, leaves, wanted, arrays[-1])

    # The gradient of a NaN row is unspecified.
    spoilt = value.isnan()
    if task.axis is not None and not task.scalar:
        spoilt = (spoilt.unsqueeze(task.axis) if task.squeeze else spoilt).any(task.axis, True)
    for i, gradient, reference in zip(wanted, found, expected, strict=False):
        shape = operands[i].shape
        sound = spoilt.expand(whole).float().sum_to_size(shape) == 0
        reference = torch.zeros_like(operands[i]) if reference is None else reference
        gradient, terms = (
            gradient.sum_to_size(shape).to(reference.dtype),
            whole.numel() / shape.numel(),
        )
        _assert_close(gradient[sound], reference[sound], noise * math.sqrt(terms))


@functools.lru_cache(maxsize=2)
def _smaller_kernel(real: Kernel, key: Key, kept_by: Kernel | None) -> Kernel | str:
    """Its rows are cut as they are in `real`. Kept, since a second launch goes another way."""
    first = real.plan.requests[0]
    stretch = first.stretch if first.stretches > 1 else 2**62
    return build(real.work._replace(key=key, kept_by=kept_by), lambda *_: stretch, real)


def _run(
    real: Kernel,
    arrays: list[ArrayLike],
    kept_by: Kernel | None = None,
    workspace: Sequence[Array] = (),
) -> tuple[Kernel, list[Array]]:
    """Run the code of `real` on smaller arrays."""
    kernel = _smaller_kernel(real, describe(arrays), kept_by)
    outputs = kernel if isinstance(kernel, str) else kernel([*arrays, *workspace])
    if isinstance(outputs, str):
        raise RuntimeError(outputs)
    assert isinstance(kernel, Kernel)
    return kernel, outputs


def _assert_close(found: Array, expected: Array, noise: float) -> None:
    """An entry whose terms cancel is held to the size of its neighbours, or to `noise`."""
    tolerance, sizes = _TOLERANCES[expected.itemsize], expected.float().nan_to_num(0, 0, 0).abs()
    floor = noise + tolerance * float(sizes.median()) if sizes.numel() else 0
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=floor, equal_nan=True)


def _samples(kernel: Kernel, arrays: Sequence[ArrayLike], edges: bool) -> list[ArrayLike]:
    """Stand-ins for the arrays, in their dtypes and order of axes."""
    task, count = kernel.work.task, len(kernel.work.key)
    operands = list(arrays[: count - bool(kernel.work.wanted)])
    shape = _smaller(
        kernel, torch.broadcast_shapes(*(t.shape for t in tensors.tensors_in(operands)))
    )
    generator, samples = torch.Generator().manual_seed(0), []
    for i, array in enumerate(arrays[:count]):
        if not isinstance(array, torch.Tensor):
            samples.append(array)
            continue
        sizes = task.result_shape(shape) if i == len(operands) else shape[len(shape) - array.ndim :]
        sizes = [min(n, own) for n, own in zip(sizes, array.shape, strict=True)]
        drawn = [n if stride else 1 for n, stride in zip(sizes, array.stride(), strict=True)]
        # Numbers in (0, 1) are good logits, probabilities, weights and temperatures alike.
        values = 0.05 + 0.9 * torch.rand(drawn, generator=generator, device="cpu")
        if array.dtype == torch.bool:
            values = values < 0.8
        elif not array.is_floating_point():
            values = (values * shape[task.axis or -1]).long()
        elif edges and i < len(operands) and drawn == shape:
            _add_edges(values, task.axis, generator)
        order = sorted(range(array.ndim), key=lambda axis: -array.stride(axis))
        sample = torch.empty_permuted(drawn, order, dtype=array.dtype, device=array.device)
        samples.append(sample.copy_(values).expand(sizes))
    return samples


def _smaller(kernel: Kernel, shape: Sequence[int]) -> list[int]:
    """A few rows of the same length, or of a few stretches if they are cut."""
    axis, first = kernel.work.task.axis, kernel.plan.requests[0]
    sizes = [min(n, 2) for n in shape]
    row = len(shape) - 1 if axis is None else axis + len(shape)
    line = max((i for i, n in enumerate(shape) if i != row and n > 1), default=None)
    if shape:
        longest = 2 * first.stretch + _MULTIPLE + shape[row] % _MULTIPLE
        sizes[row] = min(shape[row], longest) if first.stretches > 1 else shape[row]
    if line is not None:
        most = _LONG_ROWS if sizes[row] > _LONG_ROW else 2 * _MULTIPLE + shape[line] % _MULTIPLE
        sizes[line] = min(shape[line], most)
    return sizes


def _add_edges(values: Array, axis: int | None, generator: Any) -> None:
    """Give each special value rows of its own, in turn with negative, all `-inf` and plain ones."""
    rows = values.movedim(-1 if axis is None else axis, -1) if values.ndim else values[None]
    kinds = torch.arange(rows[..., 0].numel(), device="cpu").reshape(*rows.shape[:-1], 1) % 7
    chosen = torch.rand(rows.shape, generator=generator, device="cpu") < 0.3
    for kind, edge in enumerate(_EDGES):
        rows.masked_fill_((kinds == kind) & chosen, edge)
    rows.copy_(torch.where(kinds == len(_EDGES), -8 * rows, rows))
    rows.masked_fill_(kinds == len(_EDGES) + 1, -math.inf)
