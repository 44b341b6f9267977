"""Beam search and beam sampling in which ``-inf``, and nothing else, means "no beam".

transformers marks an unused beam with a score of -1e9, which beats a killed one and so brings
junk back. The ranking and stopping rules here are otherwise the same as its own.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

import nanproof as nf
from nanproof.transformers._processors import log_softmax
from nanproof.transformers._search import Search

_NO_ROW = -1


@dataclass(frozen=True)
class _Beams:
    """The same number of slots for each prompt. A slot that scores ``-inf`` is vacant."""

    scores: Any  # (prompts, slots)
    tokens: Any  # (prompts, slots, length)
    rows: Any  # (prompts, slots, steps): the row of the model's batch that each token came from

    @property
    def occupied(self) -> Any:
        return self.scores > -math.inf

    def only(self, keep: Any) -> Self:
        return replace(self, scores=self.scores.masked_fill(~keep, -math.inf))

    def take(self, slots: Any) -> Self:
        return type(self)(
            self.scores.take_along_dim(slots, dim=1),
            self.tokens.take_along_dim(slots[..., None], dim=1),
            self.rows.take_along_dim(slots[..., None], dim=1),
        )

    def best(self, count: int) -> Self:
        return self.take(self.scores.argsort(dim=1, descending=True, stable=True)[:, :count])

    def join(self, other: Self) -> Self:
        return type(self)(
            torch.cat([self.scores, other.scores], dim=1),
            torch.cat([self.tokens, other.tokens], dim=1),
            torch.cat([self.rows, other.rows], dim=1),
        )

    def append(self, token: Any, row: Any) -> Self:
        """Lengthen each slot by a token and its row, given as numbers or slot by slot."""
        return replace(self, tokens=_append(self.tokens, token), rows=_append(self.rows, row))


def _append(history: Any, value: Any) -> Any:
    column = torch.as_tensor(value, dtype=history.dtype, device=history.device)
    return torch.cat([history, column.expand(history.shape[:2])[..., None]], dim=2)


def beam_search(search: Search, tokens: Any) -> Any:
    """Search from `tokens`, which holds each prompt ``num_beams`` times."""
    config = search.config
    width = config.num_beams
    shape = (len(tokens) // width, width)
    prompt_length = tokens.shape[1]
    row_ids = torch.arange(len(tokens), device=tokens.device).view(shape)
    running = _Beams(
        scores=torch.zeros(shape, dtype=torch.float32, device=tokens.device),
        tokens=tokens.reshape(*shape, prompt_length),
        rows=torch.zeros((*shape, 0), dtype=torch.int32, device=tokens.device),
    )
    finished = killed = running.only(~running.occupied)
    searching = torch.ones((shape[0], 1), dtype=torch.bool, device=tokens.device)
    steps = 0

    while searching.any():
        steps += 1
        log_probs, dies = search.next_scores(
            running.tokens.flatten(0, 1), running.occupied.flatten(), normalize=True
        )
        dies = dies.view(shape)
        if steps == 1:
            # The beams are still copies of the prompt: the first that survives stands for all.
            running = running.only((~dies).cumsum(dim=1) <= 1)
        candidates = _candidates(search, running, log_probs, row_ids)

        flat_tokens = candidates.tokens.flatten(0, 1)
        stops = search.stops(flat_tokens) & candidates.occupied.flatten()
        rejected = search.scorer.rejects(flat_tokens, stops).view_as(candidates.scores)
        stops = stops.view_as(rejected)
        casualties = candidates.only(rejected).join(
            running.only(dies).append(search.pad_id, row_ids)
        )
        killed = _latest(casualties, killed.append(search.pad_id, _NO_ROW), width)
        candidates = candidates.only(~rejected)

        # Candidates beyond the first `width` are spares for the running beams, and cannot finish.
        leading = candidates.occupied.cumsum(dim=1) <= width
        finishing = candidates.only(stops & leading & searching)
        finishing = replace(finishing, scores=finishing.scores / steps**config.length_penalty)
        finished = finished.append(_filler(search), _NO_ROW).join(finishing).best(width)
        running = _fill_vacancies(candidates.only(~stops).best(width))
        search.stepper.reorder(running.rows[..., -1].flatten())
        searching &= _may_improve(config, running, finished, steps, prompt_length)

    return _output(search, finished, killed, prompt_length)


def _candidates(search: Search, running: _Beams, log_probs: Any, row_ids: Any) -> _Beams:
    """Return continuations of the running beams, best first, with spares for those that end."""
    vocabulary = log_probs.shape[1]
    overflowed = log_probs.amax(dim=1).isposinf()
    if overflowed.any():
        log_probs[overflowed] = log_softmax(log_probs[overflowed])
    totals = (log_probs.view(*row_ids.shape, -1) + running.scores[..., None]).flatten(1)
    # A sum that overflowed to +inf must not turn a banned token's -inf into NaN.
    totals = totals.masked_fill(totals.isnan(), -math.inf)
    count = min(max(2, 1 + len(search.eos_ids)) * row_ids.shape[1], totals.shape[1])

    if search.config.do_sample:
        drawn = nf.sample(totals, num_samples=count, replacement=False, on_invalid=-1)
        chosen = drawn.clamp(min=0)
        scores = totals.gather(1, chosen).masked_fill(drawn < 0, -math.inf)
    else:
        scores, chosen = totals.topk(count)
    parents = chosen // vocabulary
    next_tokens = torch.where(scores > -math.inf, chosen % vocabulary, search.pad_id)
    extended = running.take(parents).append(next_tokens, row_ids.gather(1, parents))
    return replace(extended, scores=scores).best(count)


def _latest(casualties: _Beams, earlier: _Beams, count: int) -> _Beams:
    """Keep the beams that were killed last, the likeliest first, to show in dead sequences."""
    both = casualties.best(count).join(earlier)
    ranked = replace(both, scores=torch.zeros_like(both.scores)).only(both.occupied)
    return ranked.best(count)


def _fill_vacancies(running: _Beams) -> _Beams:
    """Copy the best beam's tokens to vacant slots, so that processors see only real prefixes."""
    slots = torch.arange(running.scores.shape[1], device=running.scores.device)
    return running.take(torch.where(running.occupied, slots, 0)).only(running.occupied)


def _filler(search: Search) -> int:
    """Return what transformers puts after a finished beam, which is not always the padding."""
    return (search.pad_id or search.eos_ids[0]) if search.eos_ids else -1


def _may_improve(
    config: Any, running: _Beams, finished: _Beams, steps: int, prompt_length: int
) -> Any:
    """Return, for each prompt, whether ``early_stopping`` lets its search go on."""
    if config.early_stopping is True:
        return running.occupied[:, :1] & ~finished.occupied[:, -1:]
    if config.early_stopping == "never" and config.length_penalty > 0:
        steps = config.max_length - prompt_length
    return running.scores[:, :1] / steps**config.length_penalty > finished.scores[:, -1:]


def _output(search: Search, finished: _Beams, killed: _Beams, prompt_length: int) -> Any:
    """Return the best finished beams, and killed ones in the places that those do not fill."""
    count = search.config.num_return_sequences
    places = torch.arange(count, device=finished.scores.device)
    survivors = finished.occupied.sum(dim=1, keepdim=True)
    dead = places >= survivors
    search.check_alive(dead.flatten())

    width = finished.scores.shape[1]
    returned = finished.join(killed).take(torch.where(dead, width + places - survivors, places))
    # A place with no killed beam to show either holds the prompt alone.
    rows = returned.rows.masked_fill(~returned.occupied[..., None], _NO_ROW).flatten(0, 1)
    tokens = returned.tokens.flatten(0, 1)
    tokens[~returned.occupied.flatten(), prompt_length:] = search.pad_id
    steps = int((rows != _NO_ROW).sum(dim=1).max())
    return search.output(
        sequences=tokens[:, : prompt_length + steps],
        sequences_scores=(
            returned.only(~dead).scores.flatten() if search.config.output_scores else None
        ),
        beam_indices=rows[:, :steps],
        dead=dead.flatten(),
    )
