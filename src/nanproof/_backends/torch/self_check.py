"""Try a Triton kernel on a small batch before its first use on a device.

Triton compiles for whatever card, driver and version the user has, and few of those have ever run
these kernels. The trial runs the same code on fewer rows, and compares it with the formula.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from nanproof._backends.torch import tensors, triton
from nanproof._backends.torch.launch import Kernel, Key, build, describe
from nanproof._backends.torch.operations import TorchOperations, is_capturing
from nanproof._core import routes
from nanproof._core.routes import Refusal
from nanproof._core.typing import ArrayLike, Tensor
from nanproof._kernels.cuda.variants import VECTOR

# Far above rounding, and far below what a wrong index, mask or sum does.
_TOLERANCES = {2: 2e-2, 4: 1e-3, 8: 1e-3}
_NOISE = 1e-4
_EDGES = (-math.inf, 0.0, math.inf, math.nan)
_ROWS, _LONG_ROW, _LONG_ROWS = 32, 2**14, 7
# A draw at a near tie may differ, by rounding alone.
_OTHER_DRAWS = 0.01

# For each kernel's code that has been checked, why it failed, or None.
_verdicts: dict[Hashable, Refusal | None] = {}


def _identity(kernel: Kernel) -> Hashable:
    return kernel.work.task, kernel.work.wanted, getattr(kernel.launcher, "identity", None)


def has_failed(kernel: Kernel) -> bool:
    return _verdicts.get(_identity(kernel)) is not None


def objection(kernel: Kernel, arrays: Sequence[ArrayLike]) -> Refusal | None:
    """Why a kernel may not run on these arrays, if it may not."""
    if _identity(kernel) not in _verdicts:
        if is_capturing(arrays[0]):
            return Refusal("a kernel cannot be checked during CUDA graph capture")
        verdict = _check(kernel, arrays)  # which may change the kernel's code
        _verdicts[_identity(kernel)] = verdict
    kernel.trusted = not has_failed(kernel)
    return _verdicts[_identity(kernel)]


def _check(kernel: Kernel, arrays: Sequence[ArrayLike]) -> Refusal | None:
    # One NaN makes a mean NaN, and one infinity hides the rest, so the edges come by degrees.
    batches = [(), _EDGES[:2], _EDGES] if kernel.work.task.scalar else [(), _EDGES]
    try:
        # The caller's modes and hooks are for the caller's tensors.
        with (
            routes.suspended(),
            torch.inference_mode(False),
            torch.autograd.set_detect_anomaly(False),
            tensors.without_the_callers_hooks(),
        ):
            for edges in batches:
                _compare(kernel, _samples(kernel, arrays, edges))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return triton.fail(f"`{kernel.work.task.op.name}` did not pass its check: {error}")
    return None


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
def _smaller_kernel(real: Kernel, key: Key, kept_by: Kernel | None) -> Kernel | Refusal:
    """Its rows are cut as they are in `real`. Kept, since a second launch goes another way."""
    first = real.plan.requests[0]
    stretch = first.stretch if first.stretches > 1 else 2**62
    smaller = build(real.work._replace(key=key, kept_by=kept_by), lambda _: stretch, real)
    if isinstance(smaller, Kernel) and smaller.launcher.identity != real.launcher.identity:
        real.launcher.follow(smaller.launcher)  # it gives up what the samples could not try
    return smaller


def _run(
    real: Kernel,
    arrays: list[ArrayLike],
    kept_by: Kernel | None = None,
    workspace: Sequence[Tensor] = (),
) -> tuple[Kernel, list[Tensor]]:
    """Run the code of `real` on smaller arrays."""
    kernel = _smaller_kernel(real, describe(arrays), kept_by)
    outputs = kernel if isinstance(kernel, Refusal) else kernel([*arrays, *workspace])
    if isinstance(outputs, Refusal):
        raise RuntimeError(outputs.reason)
    assert isinstance(kernel, Kernel)
    return kernel, outputs


def _assert_close(found: Tensor, expected: Tensor, noise: float) -> None:
    """An entry whose terms cancel is held to the size of its neighbours, or to `noise`."""
    if not expected.is_floating_point():
        if (share := float((found != expected).float().mean())) > _OTHER_DRAWS:
            raise AssertionError(f"{share:.0%} of its indices differ from the formula's")
        return
    tolerance, sizes = _TOLERANCES[expected.itemsize], expected.float().nan_to_num(0, 0, 0).abs()
    floor = noise + tolerance * float(sizes.median()) if sizes.numel() else 0
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=floor, equal_nan=True)


def _samples(
    kernel: Kernel, arrays: Sequence[ArrayLike], edges: Sequence[float]
) -> list[ArrayLike]:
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
            classes = shape[task.axis or -1]
            values = (
                values * (classes if edges in ((), _EDGES) else _labels_among(classes))
            ).long()
        elif edges and i < len(operands) and drawn == shape:
            _add_edges(values, task.axis, edges, generator)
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
        longest = 2 * first.stretch + VECTOR + shape[row] % VECTOR
        sizes[row] = min(shape[row], longest) if first.stretches > 1 else shape[row]
    if line is not None:
        most = _LONG_ROWS if sizes[row] > _LONG_ROW else _ROWS + shape[line] % VECTOR
        sizes[line] = min(shape[line], most)
    # Axes that are read as one stay a whole number of vectors, if they were.
    joined = range(0 if axis is None else row + 1, len(shape))
    for i in joined:
        if math.prod(sizes[j] for j in joined) % VECTOR and sizes[i] == 2:
            sizes[i] = max(2, math.gcd(shape[i], VECTOR))
    return sizes


def _add_edges(values: Tensor, axis: int | None, edges: Sequence[float], generator: Any) -> None:
    """Give each special value rows of its own, in turn with negative, all `-inf` and plain ones.

    Short of all the edges, they spare each class that could be a label, so that a loss is finite.
    """
    rows = values.movedim(-1 if axis is None else axis, -1) if values.ndim else values[None]
    kinds = torch.arange(rows[..., 0].numel(), device="cpu").reshape(*rows.shape[:-1], 1) % 7
    chosen = torch.rand(rows.shape, generator=generator, device="cpu") < 0.3
    if edges == _EDGES:
        rows.masked_fill_(kinds == len(_EDGES) + 1, -math.inf)
    else:
        chosen[..., : _labels_among(rows.shape[-1])] = False
    for kind, edge in enumerate(edges):
        rows.masked_fill_((kinds == kind) & chosen, edge)
    rows.copy_(torch.where(kinds == len(_EDGES), -8 * rows, rows))


def _labels_among(classes: int) -> int:
    return (classes + 1) // 2
