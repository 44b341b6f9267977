"""Measure what `nf.explain` costs on distilgpt2, against one plain forward and backward step.

    python -m benchmarks.explain_cost [--batch 2] [--length 64] [--repeats 5] [--cpu-time]

The exit status is 1 if a planted fault is missed, or if a ratio is over the limit. The last row
has no limit: it also saves and restores the weights and the optimizer's state.
"""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import nanproof as nf

LIMIT = 3
WITH_UPDATE = "none, and the step ends with AdamW"


class NaiveSwish(torch.nn.Module):
    def forward(self, x: Any) -> Any:
        large = torch.exp(100 * x)
        return x * large / (1 + large)


class RootOfRelu(torch.nn.Module):
    def forward(self, x: Any) -> Any:
        return torch.sqrt(x * (x > 0))


def with_activation(model: Any, activation: Any) -> Any:
    model = copy.deepcopy(model)
    model.transformer.h[3].mlp.act = activation
    return model


def with_nan_weight(model: Any) -> Any:
    model = copy.deepcopy(model)
    model.transformer.h[3].mlp.c_fc.weight.data[5, 7] = torch.nan
    return model


def seconds(fn: Callable[[], object], clock: Callable[[], float]) -> float:
    start = clock()
    fn()
    return clock() - start


def measure(
    model: Any, tokens: Any, options: argparse.Namespace, *, with_update: bool
) -> tuple[Any, float, float]:
    """Return the report, and the median times of a plain step and of explaining it."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    clock = time.process_time if options.cpu_time else time.perf_counter

    def loss() -> Any:
        return model(tokens, labels=tokens).loss

    def step() -> None:
        loss().backward()
        if with_update:
            optimizer.step()
        model.zero_grad()

    def explain() -> Any:
        return nf.explain(step if with_update else loss)

    step()
    report = explain()
    # In turns, so that a change in the machine's load falls on both.
    pairs = [(seconds(step, clock), seconds(explain, clock)) for _ in range(options.repeats)]
    plain, explained = (statistics.median(times) for times in zip(*pairs, strict=True))
    return report, plain, explained


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokens = torch.randint(model.config.vocab_size, (options.batch, options.length))
    cases: list[tuple[str, Callable[[], Any], str | None]] = [
        ("none", lambda: model, None),
        ("`exp` overflows", lambda: with_activation(model, NaiveSwish()), "forward"),
        ("`sqrt` at 0", lambda: with_activation(model, RootOfRelu()), "backward"),
        ("a NaN weight", lambda: with_nan_weight(model), "input"),
        (WITH_UPDATE, lambda: copy.deepcopy(model), None),
    ]
    print(
        "| fault in layer 3 | found | plain step, s | `explain`, s | ratio |\n|---|---|---|---|---|"
    )
    passed = True
    for name, build, phase in cases:
        report, plain, explained = measure(
            build(), tokens, options, with_update=name == WITH_UPDATE
        )
        found = "nothing" if report.ok else f"{report.phase}, `{report.op}`"
        print(f"| {name} | {found} | {plain:.2f} | {explained:.2f} | {explained / plain:.1f} |")
        is_right = report.phase == phase and (report.ok or "transformer.h.3.mlp" in str(report))
        passed = passed and is_right and (name == WITH_UPDATE or explained / plain < LIMIT)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
