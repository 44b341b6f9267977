"""Time the fused output layer beside each framework's plain loss, and find their peak memory.

    python -m benchmarks.output_layer [--backend torch jax tensorflow numpy] [--turns 2]

Every call makes the mean loss and, except on NumPy, its gradients by `hidden` and `weight`.
"""

import argparse
import math
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import nanproof as nf
from benchmarks.measure import peak_bytes, wall_clock
from benchmarks.report import table

TOKENS, FEATURES, CLASSES = 2048, 256, 50257
TORCH_CHUNKS = (128, 256, 512)
FUSED = "`nf.linear_cross_entropy`"

# By their titles, groups of calls that do the same work. A group's plain call comes first.
Groups = dict[str, dict[str, Callable[[], Any]]]


def inputs(tokens: int = TOKENS, classes: int = CLASSES) -> tuple[Any, Any, Any]:
    rng = np.random.default_rng(0)
    hidden, weight = (rng.standard_normal((n, FEATURES), np.float32) for n in (tokens, classes))
    return hidden, weight / 16, rng.integers(classes, size=tokens)


def on_torch() -> Groups:
    import torch
    from torch.nn import functional

    def step(loss: Any, dtype: Any = torch.float32, tokens: int = TOKENS) -> Callable[[], Any]:
        *floats, target = map(torch.from_numpy, inputs(tokens))
        leaves = [x.to(dtype).requires_grad_() for x in floats]
        return lambda: torch.autograd.grad(loss(*leaves, target), leaves)

    def plain(hidden: Any, weight: Any, target: Any) -> Any:
        return functional.cross_entropy((hidden @ weight.T).float(), target)

    single = {"plain": step(plain)}
    for size in TORCH_CHUNKS if hasattr(functional, "linear_cross_entropy") else ():
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=size, chunking_method=None)
        chunked = partial(functional.linear_cross_entropy, options=options)
        single[f"`F.linear_cross_entropy`, chunks of {size}"] = step(chunked)
    single[FUSED] = step(nf.linear_cross_entropy)
    single["the same, compiled"] = step(torch.compile(nf.linear_cross_entropy, fullgraph=True))
    losses = {"plain": plain, FUSED: nf.linear_cross_entropy}
    return {
        "torch": single,
        "torch, bfloat16": {name: step(loss, torch.bfloat16) for name, loss in losses.items()},
        f"torch, {4 * TOKENS} tokens": {FUSED: step(nf.linear_cross_entropy, tokens=4 * TOKENS)},
    }


def on_jax() -> Groups:
    import jax

    def plain(hidden: Any, weight: Any, target: Any) -> Any:
        logits = hidden @ weight.T
        picked = jax.numpy.take_along_axis(logits, target[:, None], -1)[:, 0]
        return (jax.nn.logsumexp(logits, -1) - picked).mean()

    def step(loss: Any) -> Callable[[], Any]:
        compiled = jax.jit(jax.value_and_grad(loss, (0, 1)))
        return lambda: jax.block_until_ready(compiled(*arrays))

    arrays = [jax.numpy.asarray(x) for x in inputs()]
    return {"JAX, `jit`": {"plain": step(plain), FUSED: step(nf.linear_cross_entropy)}}


def on_tensorflow(tokens: int = TOKENS, classes: int = CLASSES) -> Groups:
    import tensorflow as tf

    def plain(hidden: Any, weight: Any, target: Any) -> Any:
        logits = tf.matmul(hidden, weight, transpose_b=True)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(target, logits))

    def step(loss: Any, xla: bool) -> Callable[[], Any]:
        @tf.function(jit_compile=xla)
        def compiled(*arrays: Any) -> Any:
            with tf.GradientTape() as tape:
                tape.watch(arrays[:2])
                value = loss(*arrays)
            return value, tape.gradient(value, arrays[:2])

        return partial(compiled, *map(tf.constant, inputs(tokens, classes)))

    return {
        title: {"plain": step(plain, xla), FUSED: step(nf.linear_cross_entropy, xla)}
        for title, xla in [("`tf.function`", False), ("TensorFlow, XLA", True)]
    }


def on_numpy() -> Groups:
    hidden, weight, target = inputs()
    return {
        "NumPy, value only": {
            "`nf.cross_entropy` of the product": lambda: nf.cross_entropy(
                hidden @ weight.T, target
            ),
            FUSED: lambda: nf.linear_cross_entropy(hidden, weight, target),
        }
    }


BACKENDS = {"torch": on_torch, "jax": on_jax, "tensorflow": on_tensorflow, "numpy": on_numpy}


def measure(backend: str, turns: int) -> list[list[str]]:
    """The calls of a group take turns, and each keeps its best time and its highest peak."""
    rows = []
    for title, calls in BACKENDS[backend]().items():
        seconds, peaks = dict.fromkeys(calls, math.inf), dict.fromkeys(calls, 0.0)

        def timed(name: str, call: Callable[[], Any], seconds: Any = seconds) -> None:
            seconds[name] = min(seconds[name], wall_clock(call, 1))

        for call in calls.values() if len(calls) > 1 else ():  # a lone call is warm already
            call()
        for _ in range(turns if len(calls) > 1 else 1):
            for name, call in calls.items():
                peaks[name] = max(peaks[name], peak_bytes(partial(timed, name, call)))
        plain = next(iter(seconds.values()))
        for name, time in seconds.items():
            speed = f"{plain / time:.2f}" if len(calls) > 1 else ""
            rows.append([title, name, f"{time:.2f}", speed, f"{peaks[name] / 2**20:.0f}"])
    return rows


def first_tensorflow_peak(title: str, name: str) -> str:
    """TensorFlow keeps the memory that it frees, so only a first call shows its peak."""
    on_tensorflow(8, 8)[title][name]()  # loads the compilers
    return f"{peak_bytes(on_tensorflow()[title][name]) / 2**20:.0f}"


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--backend", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--turns", type=int, default=2)
    options, rows = parser.parse_args(), []
    for backend in options.backend:
        for row in in_new_process(measure, backend, options.turns):
            if backend == "tensorflow":
                row[-1] = in_new_process(first_tensorflow_peak, *row[:2])
            rows.append(row)
    print(table(["framework", "call", "seconds", "speed", "peak, MiB"], rows))


if __name__ == "__main__":
    main()
