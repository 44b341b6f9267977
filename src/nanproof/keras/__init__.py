"""Regularizers, constraints, layers and losses for Keras 3, on any of its backends.

Importing this module registers them, so that ``keras.saving.load_model`` can find them.
"""

from nanproof.keras._layers import LogSoftmax, Softmax
from nanproof.keras._losses import CrossEntropy, KLDivergence
from nanproof.keras._weights import EntropyRegularizer, ReplaceNaN

__all__ = [
    "CrossEntropy",
    "EntropyRegularizer",
    "KLDivergence",
    "LogSoftmax",
    "ReplaceNaN",
    "Softmax",
]
