import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import nanproof as nf
from benchmarks.inputs import Input, generate
from benchmarks.routes import Call, Contest


def contests(case: Input, device: str) -> list[Contest]:
    data, axis = generate(case), case.axis
    x = torch.from_numpy(data.logits).to(device, getattr(torch, case.dtype))
    labels = torch.from_numpy(data.labels).to(device)
    mask = None if data.mask is None else torch.from_numpy(data.mask).to(device)
    leaf = x.detach().requires_grad_()
    other = functools.cache(lambda: x.flip(0))
    probs = functools.cache(lambda: x.softmax(axis))
    torch.compiler.reset()

    def filled(x: Any) -> Any:
        return x if mask is None else torch.where(mask, x, -torch.inf)

    def rows(name: str) -> tuple[Callable[[Any], Any], ...]:
        ours, peer = getattr(nf, name), getattr(torch, name)
        return lambda x: ours(x, axis, where=mask), lambda x: peer(filled(x), axis)

    def forward(function: Callable[[Any], Any]) -> Call:
        return lambda: function(x)

    def with_backward(function: Callable[[Any], Any]) -> Call:
        return lambda: torch.autograd.grad(function(leaf), leaf)

    def compiled(functions: tuple[Callable[[Any], Any], ...]) -> list[Any]:
        return [torch.compile(function, fullgraph=True, dynamic=False) for function in functions]

    def eager(function: str, peer_name: str, ours: Call, peer: Call, target: Any = None) -> Contest:
        return Contest("torch", function, peer_name, ours, peer, x.clone, target)

    def kl_div() -> Any:
        logs = other().log_softmax(-1), x.log_softmax(-1)
        return functional.kl_div(*logs, reduction="none", log_target=True).sum(-1)

    def sorting_top_p() -> Any:
        """As transformers' TopPLogitsWarper does it."""
        ranked, order = x.sort(-1)
        dropped = ranked.softmax(-1).cumsum(-1) <= 0.1
        return torch.multinomial(
            x.masked_fill(dropped.scatter(-1, order, dropped), -torch.inf).softmax(-1), 1
        )

    def top_k() -> Any:
        values, classes = x.topk(10)
        return classes.gather(-1, torch.multinomial(values.softmax(-1), 1))

    loss = (
        lambda x: nf.cross_entropy(x, labels, axis, where=mask),
        lambda x: functional.cross_entropy(filled(x), labels),
    )
    return [
        *(
            eager(name, f"torch.{name}", *map(forward, rows(name)), 1.5)
            for name in ("log_softmax", "softmax", "logsumexp")
        ),
        eager(
            "entropy_from_logits",
            "Categorical.entropy",
            lambda: nf.entropy_from_logits(x),
            lambda: torch.distributions.Categorical(logits=x).entropy(),
            3,
        ),
        eager("cross_entropy + backward", "F.cross_entropy", *map(with_backward, loss), 2),
        eager(
            "kl_divergence_from_logits",
            "F.kl_div",
            lambda: nf.kl_divergence_from_logits(x, other()),
            kl_div,
        ),
        eager(
            "xlogx", "torch.xlogy", lambda: nf.xlogx(probs()), lambda: torch.xlogy(probs(), probs())
        ),
        eager("nan_to_num", "torch.nan_to_num", lambda: nf.nan_to_num(x), x.nan_to_num),
        eager(
            "sample",
            "multinomial(softmax)",
            lambda: nf.sample(x),
            lambda: torch.multinomial(x.softmax(-1), 1),
            10,
        ),
        eager("sample, top_k=10", "topk, multinomial", lambda: nf.sample(x, top_k=10), top_k),
        eager(
            "sample, top_p=0.9", "sort, multinomial", lambda: nf.sample(x, top_p=0.9), sorting_top_p
        ),
        Contest(
            "torch.compile",
            "log_softmax",
            "torch.log_softmax",
            *map(forward, compiled(rows("log_softmax"))),
            x.clone,
            0.67,
        ),
        Contest(
            "torch.compile",
            "cross_entropy + backward",
            "F.cross_entropy",
            *map(with_backward, compiled(loss)),
            x.clone,
            0.67,
        ),
    ]
