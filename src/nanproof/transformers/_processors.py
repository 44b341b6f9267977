"""Killing rows, and running logits processors so that a killed row stays dead."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import (
    InfNanRemoveLogitsProcessor,
    LogitNormalization,
    LogitsProcessor,
    LogitsProcessorList,
)

import nanproof as nf


class KillBeams(LogitsProcessor):  # type: ignore[misc]
    """A logits processor that kills each row whose tokens so far satisfy a predicate.

    Pass it to `generate` in ``logits_processor``. `generate` also puts each sequence to the
    predicate as it finishes, so that the last token is not exempt.

    Parameters
    ----------
    predicate : callable
        Takes the token ids of one row as a 1-D NumPy array that is never empty, and returns
        true to kill the row. The ids include the prompt and its padding, or for an
        encoder-decoder model the decoder's start token. Rows are reordered at each step,
        so the answer should depend on the ids alone.

    Examples
    --------
    >>> no_sevens = KillBeams(lambda tokens: tokens[-1] == 7)
    >>> no_sevens(torch.tensor([[1, 7], [1, 2]]), torch.zeros(2, 3))
    tensor([[-inf, -inf, -inf],
            [0., 0., 0.]])
    """

    def __init__(self, predicate: Callable[[NDArray[np.int64]], object]) -> None:
        if not callable(predicate):
            raise TypeError(
                f"predicate must be a function of a row's token ids, got {type(predicate).__name__}"
            )
        self.predicate = predicate

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        """Return a copy of `scores` with ``-inf`` throughout each killed row."""
        return scores.masked_fill(self._kills(input_ids).to(scores.device)[:, None], -math.inf)

    def _kills(self, input_ids: Any) -> Any:
        # NumPy's scalars hash by value and a tensor's do not, so `tokens[-1] in a_set` works.
        rows = input_ids.cpu().numpy().copy()
        kills = [row.size > 0 and bool(self.predicate(row)) for row in rows]
        return torch.tensor(kills, dtype=torch.bool, device=input_ids.device)


def log_softmax(scores: Any) -> Any:
    """Return torch's own bits for ordinary rows, so that near-ties fall as in transformers."""
    log_probs = scores.log_softmax(dim=-1)
    infinite = scores.amax(dim=-1).isinf()
    if infinite.any():
        log_probs[infinite] = nf.log_softmax(scores[infinite])
    return log_probs


def _empty_rows(scores: Any) -> Any:
    return scores.amax(dim=-1).isneginf()


def _apply(processor: Any, tokens: Any, scores: Any) -> Any:
    if type(processor) is LogitNormalization:
        return log_softmax(scores)
    processed = LogitsProcessorList([processor])(tokens, scores)
    if type(processor) is InfNanRemoveLogitsProcessor:
        # It makes -inf finite, which would let a banned token win once the rest are banned too.
        return processed.masked_fill(scores.isneginf(), -math.inf)
    return processed


class Scorer:
    """Runs logits processors in order, and notes the rows that any of them empties."""

    def __init__(self, processors: Iterable[Any]) -> None:
        self._processors = list(processors)

    def __call__(self, tokens: Any, scores: Any) -> tuple[Any, Any]:
        """Return the processed scores, ``-inf`` in killed rows, and which rows those are."""
        killed = _empty_rows(scores)
        for processor in self._processors:
            # Processors see a killed row as zeros, since many of them turn an empty row into NaN.
            visible = scores.masked_fill(killed[:, None], 0.0)
            scores = _apply(processor, tokens, visible)
            killed |= _empty_rows(scores)
        return scores.masked_fill(killed[:, None], -math.inf), killed

    def rejects(self, tokens: Any, finished: Any) -> Any:
        """Return which finished rows a `KillBeams` kills: no processor will see them again."""
        rejected = torch.zeros_like(finished)
        for processor in self._processors:
            if isinstance(processor, KillBeams):
                rejected[finished] |= processor._kills(tokens[finished])
        return rejected
