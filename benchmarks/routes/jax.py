from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import nanproof as nf
from benchmarks.inputs import Input, generate
from benchmarks.routes import Call, Contest


def contests(case: Input, device: str) -> list[Contest]:
    jax.config.update("jax_enable_x64", case.dtype == "float64")
    data, axis, place = generate(case), case.axis, jax.devices(device)[0]
    x = jax.device_put(data.logits, place).astype(case.dtype)
    labels, mask = jax.device_put((data.labels.astype("int32"), data.mask), place)

    def waited(function: Callable[..., Any]) -> Call:
        return lambda: jax.block_until_ready(function(x, labels, mask))

    def our_loss(x: Any, labels: Any, mask: Any) -> Any:
        return nf.cross_entropy(x, labels, axis, where=mask)

    def optax_loss(x: Any, labels: Any, mask: Any) -> Any:
        """What optax.softmax_cross_entropy_with_integer_labels computes."""
        chosen = jnp.take_along_axis(x, jnp.expand_dims(labels, axis), axis).squeeze(axis)
        return jnp.mean(jax.nn.logsumexp(x, axis, where=mask) - chosen)

    log_softmax = (
        lambda x, _, mask: nf.log_softmax(x, axis, where=mask),
        lambda x, _, mask: jax.nn.log_softmax(x, axis, mask),
    )
    steps = [jax.value_and_grad(loss) for loss in (our_loss, optax_loss)]
    copy = waited(lambda x, *_: x.copy())
    return [
        Contest("JAX", "log_softmax", "jax.nn.log_softmax", *map(waited, log_softmax), copy),
        *(
            Contest("jax.jit", name, peer, *(waited(jax.jit(f)) for f in pair), copy, 0.67)
            for name, peer, pair in [
                ("log_softmax", "jax.nn.log_softmax", log_softmax),
                ("cross_entropy + backward", "logsumexp - take", steps),
            ]
        ),
    ]
