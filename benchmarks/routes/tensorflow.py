import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

import nanproof as nf
from benchmarks.inputs import Input, generate
from benchmarks.routes import Call, Contest


def contests(case: Input, device: str) -> list[Contest]:
    if device != "cpu":
        return []
    data, axis = generate(case), case.axis
    x, labels = tf.cast(data.logits, case.dtype), tf.constant(data.labels)
    mask = None if data.mask is None else tf.constant(data.mask)

    def filled(x: Any, mask: Any) -> Any:
        return x if mask is None else tf.where(mask, x, -math.inf)

    def with_backward(loss: Callable[..., Any]) -> Callable[..., Any]:
        def step(x: Any, labels: Any, mask: Any) -> Any:
            with tf.GradientTape() as tape:
                tape.watch(x)
                value = loss(x, labels)
            return value, tape.gradient(value, x)

        return step

    log_softmax = (
        lambda x, labels, mask: nf.log_softmax(x, axis, where=mask),
        lambda x, labels, mask: tf.nn.log_softmax(filled(x, mask), axis),
    )
    steps = (
        with_backward(nf.cross_entropy),
        with_backward(
            lambda x, labels: tf.reduce_mean(
                tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x)
            )
        ),
    )

    def bound(function: Callable[..., Any]) -> Call:
        return lambda: function(x, labels, mask)

    copy = bound(lambda x, labels, mask: tf.raw_ops.DeepCopy(x=x))
    routes = [
        ("TensorFlow", lambda f: f, (1.25, None)),
        ("tf.function", tf.function, (0.67, 0.67)),
        ("TensorFlow XLA", tf.function(jit_compile=True), (0.67, 0.67)),
    ]
    pairs = [
        ("log_softmax", "tf.nn.log_softmax", log_softmax),
        ("cross_entropy + backward", "sparse_softmax_cross_entropy_with_logits", steps),
    ]
    return [
        Contest(route, name, peer, *(bound(wrap(f)) for f in pair), copy, target)
        for route, wrap, targets in routes
        for (name, peer, pair), target in zip(pairs, targets, strict=True)
    ]
