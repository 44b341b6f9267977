import jax
import jax.numpy as jnp
import optax
from jax.scipy import special

from benchmarks.frameworks import Framework
from benchmarks.inputs import segments_for


def _kl_from_logits(p, q):
    log_p, log_q = jax.nn.log_softmax(p), jax.nn.log_softmax(q)
    return (jnp.exp(log_p) * (log_p - log_q)).sum(-1)


def _jensen_shannon(p, q):
    logs = jax.nn.log_softmax(p), jax.nn.log_softmax(q)
    mixture = jnp.logaddexp(*logs) - jnp.log(2.0)
    return sum(jnp.exp(own) * (own - mixture) for own in logs).sum(-1) / 2


def _segment_softmax(x, ids):
    count = segments_for(len(ids))
    weights = jnp.exp(x - jax.ops.segment_max(jax.lax.stop_gradient(x), ids, count)[ids])
    return weights / jax.ops.segment_sum(weights, ids, count)[ids]


def _smoothed(x, labels):
    targets = optax.smooth_labels(jax.nn.one_hot(labels, x.shape[-1], dtype=x.dtype), 0.1)
    return optax.softmax_cross_entropy(x, targets).mean()


def _attention(q, k, v):
    return jax.nn.softmax(q @ k.mT * q.shape[-1] ** -0.5) @ v


def _sample(x):
    return jax.random.categorical(jax.random.key(0), x)


def _top_k(k):
    def sample(x):
        values, classes = jax.lax.top_k(x, min(k, x.shape[-1]))
        return jnp.take_along_axis(classes, _sample(values)[..., None], -1)

    return sample


class Jax(Framework):
    peers = {  # noqa: RUF012
        "replace_nan": lambda x: jnp.where(jnp.isnan(x), 0, x),
        "nan_to_num": jnp.nan_to_num,
        "apply_where": lambda x: jnp.where(x > 0, jnp.log(x), 0),
        "multiply_no_nan": lambda x, y: jnp.where(y == 0, 0, x * y),
        "divide_no_nan": lambda x, y: jnp.where(y == 0, 0, x / y),
        "xlogx": lambda x: special.xlogy(x, x),
        "xlogy": special.xlogy,
        "log1mexp": lambda x: jax.nn.log1mexp(-x),
        "softplus": jax.nn.softplus,
        "log_sigmoid": jax.nn.log_sigmoid,
        "logaddexp": jnp.logaddexp,
        "logsubexp": lambda x, y: x + jax.nn.log1mexp(x - y),
        "softmax": jax.nn.softmax,
        "softmax, learned temperature": lambda x, t: jax.nn.softmax(x / t),
        "log_softmax": jax.nn.log_softmax,
        "logsumexp": lambda x: jax.nn.logsumexp(x, -1),
        "entropy": lambda p: special.entr(p).sum(-1),
        "entropy_from_logits": lambda x: -(jax.nn.softmax(x) * jax.nn.log_softmax(x)).sum(-1),
        "kl_divergence": lambda p, q: special.rel_entr(p, q).sum(-1),
        "kl_divergence_from_logits": _kl_from_logits,
        "weight_entropy": lambda w: special.entr(abs(w) / abs(w).sum()).sum(),
        "cross_entropy": lambda x, y: optax.softmax_cross_entropy_with_integer_labels(x, y).mean(),
        "cross_entropy, smoothed": _smoothed,
        "cross_entropy, soft targets": lambda x, p: optax.softmax_cross_entropy(x, p).mean(),
        "nll_loss": lambda x, labels: -jnp.take_along_axis(x, labels[..., None], -1).mean(),
        "sigmoid_cross_entropy": lambda x, p: optax.sigmoid_binary_cross_entropy(x, p).mean(),
        "attention": _attention,
        "power": lambda x: x**0.3,
        "log_ndtr": special.log_ndtr,
        "log_rising_factorial": lambda x, n: special.gammaln(x + n) - special.gammaln(x),
        "sqrt": jnp.sqrt,
        "norm": lambda x: jnp.linalg.vector_norm(x, axis=-1),
        "normalize": lambda x: x / jnp.linalg.vector_norm(x, axis=-1, keepdims=True),
        "std": lambda x: x.std(-1),
        "cosine_similarity": optax.cosine_similarity,
        "angle": lambda a, b: jnp.arccos(optax.cosine_similarity(a, b)),
        "log_softplus": lambda x: jnp.log(jax.nn.softplus(x)),
        "inverse_softplus": lambda x: jnp.log(jnp.expm1(x)),
        "log_cosh": optax.log_cosh,
        "logsumexp, weighted": lambda x, w: jax.nn.logsumexp(x, -1, w),
        "logcumsumexp": lambda x: jax.lax.cumlogsumexp(x, x.ndim - 1),
        "segment_softmax": _segment_softmax,
        "log_prob": lambda x, y: -optax.softmax_cross_entropy_with_integer_labels(x, y),
        "js_divergence_from_logits": _jensen_shannon,
        "kl_estimate": lambda p, q: jnp.exp(q - p) - 1 - (q - p),
        "sigmoid_cross_entropy, focal": lambda x, p: optax.sigmoid_focal_loss(x, p).mean(),
        "atan2": jnp.atan2,
        "sum, masked": lambda x, mask: x.sum(-1, where=mask),
        "mean, masked": lambda x, mask: x.mean(-1, where=mask),
        "var": lambda x: x.var(-1),
        "standardize": jax.nn.standardize,
        "rms_normalize": lambda x: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5),
        "filter_logits, top_k=5": lambda x: jnp.where(
            x < jax.lax.top_k(x, 5)[0][..., -1:], -jnp.inf, x
        ),
        "sample": _sample,
        "sample, top_k=10": _top_k(10),
        "sample, top_k=50": _top_k(50),
        "sample_probs": lambda p: _sample(jnp.log(p)),
    }

    def array(self, values, dtype, repeats):
        jax.config.update("jax_enable_x64", dtype == "float64")
        array = jax.device_put(values, jax.devices(self.device)[0])
        array = array.astype(dtype) if values.dtype.kind == "f" else array
        return jnp.concatenate([array] * repeats) if array.ndim and repeats > 1 else array

    def timed(self, function, arrays, moving):
        def step(incoming, *arrays):
            value, pull_back = jax.vjp(
                lambda *own: function(*own, *arrays[moving:]), *arrays[:moving]
            )
            return value, pull_back(incoming)

        run = step if moving else function
        if moving:
            result = jax.eval_shape(function, *arrays)
            arrays = [jax.random.uniform(jax.random.key(0), result.shape, result.dtype), *arrays]
        run = jax.jit(run) if self.name == "jax.jit" else run
        return lambda: jax.block_until_ready(run(*arrays))

    def copy(self, array):
        return lambda: array.copy().block_until_ready()

    def masked(self, x, mask):
        return jnp.where(mask, x, -jnp.inf)


def ways(device):
    return [Jax("JAX", device), Jax("jax.jit", device)]
