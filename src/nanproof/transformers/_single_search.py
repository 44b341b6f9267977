"""Greedy search and sampling: one row for each returned sequence."""

from typing import Any

import torch

import nanproof as nf
from nanproof.transformers._search import Search


def single_search(search: Search, tokens: Any, streamer: Any) -> Any:
    """Extend each row of `tokens` until it stops or is killed."""
    dead = torch.zeros(len(tokens), dtype=torch.bool, device=tokens.device)
    stopped = torch.zeros_like(dead)
    # Without an end-of-sequence token, transformers extends a stopped row until all have stopped.
    pads_stopped = any(hasattr(criterion, "eos_token_id") for criterion in search.stopping_criteria)

    while not (stopped | dead).all():
        active = ~(dead | (stopped & pads_stopped))
        scores, killed = search.next_scores(tokens, active, normalize=False)
        dead |= killed
        search.check_alive(dead)
        active &= ~killed

        chosen = nf.sample(scores, on_invalid=0) if search.config.do_sample else scores.argmax(-1)
        chosen = torch.where(active, chosen, search.pad_id)
        tokens = torch.cat([tokens, chosen[:, None]], dim=1)
        stopped |= search.stops(tokens)
        dead |= search.scorer.rejects(tokens, active & stopped)
        search.check_alive(dead)
        if streamer is not None:
            streamer.put(chosen.cpu())

    return search.output(sequences=tokens, dead=dead)
