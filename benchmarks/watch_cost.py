"""Measure what watching costs in a distilgpt2 step, and in a step of Keras's `fit`.

    python -m benchmarks.watch_cost torch [--batch 4] [--length 128]
    KERAS_BACKEND=jax python -m benchmarks.watch_cost keras

Watched and plain steps, or epochs, alternate. Noise only adds time, so each side's figure is the
mean of its three fastest.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np

import nanproof as nf
from benchmarks import measure

Timed = Callable[[], float]
KERAS_BATCH, KERAS_STEPS = 2048, 10


def distilgpt2(batch: int, length: int) -> tuple[Timed, Timed]:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    tokens = torch.randint(50_000, (batch, length))

    def step(tokens: torch.Tensor) -> None:
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()

    def timed(step: Callable[..., None]) -> Timed:
        def run() -> float:
            start = time.perf_counter()
            step(tokens)
            return time.perf_counter() - start

        return run

    return timed(step), timed(nf.watch(step))


def keras_fit() -> tuple[Timed, Timed]:
    import keras

    from nanproof.keras import Watch

    hidden = [keras.layers.Dense(512, "relu") for _ in range(4)]
    model = keras.Sequential([keras.Input((256,)), *hidden, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    x = np.random.default_rng(0).random((KERAS_BATCH * KERAS_STEPS, 256), "float32")

    def timed(*callbacks: object) -> Timed:
        def run() -> float:
            """Time the second epoch, since the watcher starts anew with each `fit`."""
            ends: list[float] = []
            clock = keras.callbacks.LambdaCallback(lambda *_: None, lambda *_: ends.append(now()))
            model.fit(x, x[:, 0], KERAS_BATCH, 2, verbose=0, callbacks=[*callbacks, clock])
            return (ends[1] - ends[0]) / KERAS_STEPS

        return run

    now = time.perf_counter
    return timed(), timed(Watch())


def main() -> None:
    measure.keep_freed_memory()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("client", choices=["torch", "keras"])
    for name, default in (("batch", 4), ("length", 128), ("pairs", 15)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    is_torch = options.client == "torch"
    plain, watched = distilgpt2(options.batch, options.length) if is_torch else keras_fit()
    pairs = [(plain(), watched()) for _ in range(options.pairs + 1)][1:]
    without, with_it = (statistics.mean(sorted(times)[:3]) for times in zip(*pairs, strict=True))
    print(f"a step of {1000 * without:.0f} ms takes {100 * (with_it / without - 1):+.1f}%")


if __name__ == "__main__":
    main()
