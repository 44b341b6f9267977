"""What the single-sequence loop and the beam loop share."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from nanproof.transformers._internals import Stepper
from nanproof.transformers._outputs import Recorder
from nanproof.transformers._processors import Scorer, log_softmax


def _token_ids(setting: Any) -> list[int]:
    return [] if setting is None else list(torch.as_tensor(setting).reshape(-1).tolist())


@dataclass(frozen=True)
class Search:
    """The parts of one call to `generate`."""

    config: Any
    stepper: Stepper
    scorer: Scorer
    recorder: Recorder
    stopping_criteria: Any
    raise_on_dead: bool

    @property
    def eos_ids(self) -> list[int]:
        return _token_ids(self.config.eos_token_id)

    @property
    def pad_id(self) -> int:
        return (_token_ids(self.config.pad_token_id) or self.eos_ids or [0])[0]

    def next_scores(self, tokens: Any, active: Any, *, normalize: bool) -> tuple[Any, Any]:
        """Return the next token's processed scores, and which `active` rows were killed.

        The other rows only keep the batch's shape: their scores come back as ``-inf``.
        """
        outputs = self.stepper.step(tokens)
        logits = outputs.logits[:, -1].to(tokens.device, torch.float32, copy=True)
        scores, killed = self.scorer(tokens, log_softmax(logits) if normalize else logits)
        self.recorder.record(outputs, scores=scores, logits=logits)
        scores = scores.masked_fill(~active[:, None], -math.inf)
        invalid = scores.amax(dim=-1).isnan()
        if invalid.any():
            raise ValueError(
                f"the scores of row {int(invalid.nonzero()[0])} hold NaN at length "
                f"{tokens.shape[1]}. Kill a row with -inf; if the model made the NaN, "
                "remove_invalid_values=True replaces it"
            )
        return scores, killed & active

    def stops(self, tokens: Any) -> Any:
        """Return which rows meet a stopping criterion."""
        return self.stopping_criteria(tokens, self.recorder.scores)

    def check_alive(self, dead: Any) -> None:
        """Raise if a returned sequence is dead and the caller asked for that."""
        if self.raise_on_dead and dead.any():
            raise ValueError(
                f"sequence {int(dead.nonzero()[0])} is dead: no live beam or token is left for "
                "it. Pass on_dead='stop' to get it back padded, and flagged in .dead"
            )

    def output(self, **fields: Any) -> Any:
        """Return the output of `generate`."""
        stepper = self.stepper
        return self.recorder.output(stepper.encoder_outputs, cache=stepper.cache, **fields)
