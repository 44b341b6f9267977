"""Regularizers, constraints, layers, losses and a watcher for Keras 3, on any of its backends.

Importing this module registers them and nanproof's functions, so that ``keras.saving.load_model``
can find them.
"""

from nanproof.keras._config import register_functions
from nanproof.keras._layers import LogSoftmax, Softmax
from nanproof.keras._losses import BinaryCrossEntropy, CrossEntropy, KLDivergence
from nanproof.keras._watch import Watch
from nanproof.keras._weights import EntropyRegularizer, ReplaceNaN

__all__ = [
    "BinaryCrossEntropy",
    "CrossEntropy",
    "EntropyRegularizer",
    "KLDivergence",
    "LogSoftmax",
    "ReplaceNaN",
    "Softmax",
    "Watch",
]

register_functions()
