"""The rules under torch's own names, and inside models that you did not write."""

from nanproof.torch import functional
from nanproof.torch._categorical import Categorical
from nanproof.torch._mode import patched
from nanproof.torch._modules import BCEWithLogitsLoss, CrossEntropyLoss
from nanproof.torch._patch import patch

__all__ = ["BCEWithLogitsLoss", "Categorical", "CrossEntropyLoss", "functional", "patch", "patched"]
