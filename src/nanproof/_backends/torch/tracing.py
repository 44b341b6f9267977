"""What keeps a call that `torch.compile` traces from any of nanproof's operators."""

from collections.abc import Sequence

import torch

from nanproof._backends.torch import internals, tensors
from nanproof._core.routes import Refusal
from nanproof._core.typing import ArrayLike


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """Traced by torch 2.11, `is_exporting` is always true."""
    return bool(torch.compiler.is_exporting())


def refusal(arrays: Sequence[ArrayLike]) -> Refusal | None:
    if internals.is_transformed():
        return tensors.TRACED
    if _is_exporting():
        return Refusal("an exported program holds only torch's operations")
    for tensor in tensors.tensors_in(arrays):
        if type(tensor) not in tensors.PLAIN_TYPES:
            return tensors.NOT_PLAIN
    return None
