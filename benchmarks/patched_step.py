"""Time a forward and backward step of distilgpt2, plain and under `nanproof.torch.patch`.

    python -m benchmarks.patched_step [--batch 2] [--length 128] [--seconds 15]

The exit status is 1 if the patched step is the slower.
"""

import argparse
import copy
import functools
import sys
from typing import Any

import torch
import transformers

from benchmarks.measure import interleaved, keep_freed_memory, wall_clock
from nanproof.torch import patch


def step(model: Any, tokens: Any) -> None:
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    model.zero_grad()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=15, help="for each row of the table")
    options = parser.parse_args()

    keep_freed_memory()
    torch.manual_seed(0)
    plain = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    # The two share their parameters, so that neither has the better memory.
    patched = copy.deepcopy(plain, {id(p): p for p in plain.parameters()})
    patch(patched)
    tokens = torch.randint(plain.config.vocab_size, (options.batch, options.length))

    print("| dropout | plain step, s | patched step, s | speed-up |\n|---|---|---|---|")
    speedups = []
    for training in (True, False):
        steps = [functools.partial(step, m.train(training), tokens) for m in (plain, patched)]
        before, after = interleaved(steps, wall_clock, options.seconds)
        speedups.append(before / after)
        print(
            f"| {'on' if training else 'off'} | {before:.2f} | {after:.2f} | {before / after:.2f} |"
        )
    return 0 if min(speedups) >= 1 else 1


if __name__ == "__main__":
    sys.exit(main())
