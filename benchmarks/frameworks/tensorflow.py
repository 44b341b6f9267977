import math

import tensorflow as tf

from benchmarks.frameworks import Framework, repeated


def _sum(x):
    return tf.reduce_sum(x, -1)


def _kl_from_logits(p, q):
    log_p, log_q = tf.nn.log_softmax(p), tf.nn.log_softmax(q)
    return _sum(tf.exp(log_p) * (log_p - log_q))


def _weight_entropy(w):
    p = tf.abs(w) / tf.reduce_sum(tf.abs(w))
    return -tf.reduce_sum(p * tf.math.log(p))


def _cosine(a, b):
    return _sum(tf.math.l2_normalize(a, -1) * tf.math.l2_normalize(b, -1))


def _mean_of(loss):
    return lambda x, target: tf.reduce_mean(loss(target, x))


class TensorFlow(Framework):
    peers = {  # noqa: RUF012
        "replace_nan": lambda x: tf.where(tf.math.is_nan(x), 0.0, x),
        "apply_where": lambda x: tf.where(x > 0, tf.math.log(x), 0.0),
        "multiply_no_nan": tf.math.multiply_no_nan,
        "divide_no_nan": tf.math.divide_no_nan,
        "xlogx": lambda x: tf.math.xlogy(x, x),
        "xlogy": tf.math.xlogy,
        "log1mexp": lambda x: tf.math.log1p(-tf.exp(x)),
        "softplus": tf.math.softplus,
        "log_sigmoid": tf.math.log_sigmoid,
        "logaddexp": lambda x, y: tf.maximum(x, y) + tf.math.softplus(-tf.abs(x - y)),
        "logsubexp": lambda x, y: x + tf.math.log1p(-tf.exp(y - x)),
        "softmax": tf.nn.softmax,
        "softmax, learned temperature": lambda x, t: tf.nn.softmax(x / t),
        "log_softmax": tf.nn.log_softmax,
        "logsumexp": lambda x: tf.reduce_logsumexp(x, -1),
        "entropy": lambda p: -_sum(tf.math.xlogy(p, p)),
        "entropy_from_logits": lambda x: -_sum(tf.nn.softmax(x) * tf.nn.log_softmax(x)),
        "kl_divergence": lambda p, q: _sum(tf.math.xlogy(p, p / q)),
        "kl_divergence_from_logits": _kl_from_logits,
        "weight_entropy": _weight_entropy,
        "cross_entropy": _mean_of(tf.nn.sparse_softmax_cross_entropy_with_logits),
        "cross_entropy, soft targets": _mean_of(tf.nn.softmax_cross_entropy_with_logits),
        "nll_loss": lambda x, labels: -tf.reduce_mean(tf.gather(x, labels, batch_dims=1)),
        "sigmoid_cross_entropy": _mean_of(tf.nn.sigmoid_cross_entropy_with_logits),
        "attention": lambda q, k, v: (
            tf.nn.softmax(tf.matmul(q, k, transpose_b=True) * q.shape[-1] ** -0.5) @ v
        ),
        "power": lambda x: x**0.3,
        "log_ndtr": lambda x: tf.math.log(0.5 * tf.math.erfc(x * -(0.5**0.5))),
        "log_rising_factorial": lambda x, n: tf.math.lgamma(x + n) - tf.math.lgamma(x),
        "sqrt": tf.sqrt,
        "norm": lambda x: tf.norm(x, axis=-1),
        "normalize": lambda x: tf.math.l2_normalize(x, -1),
        "std": lambda x: tf.math.reduce_std(x, -1),
        "cosine_similarity": _cosine,
        "angle": lambda a, b: tf.acos(_cosine(a, b)),
        "log_softplus": lambda x: tf.math.log(tf.math.softplus(x)),
        "inverse_softplus": lambda x: tf.math.log(tf.math.expm1(x)),
        "log_cosh": lambda x: tf.math.log(tf.cosh(x)),
        "logcumsumexp": lambda x: tf.math.cumulative_logsumexp(x, -1),
        "log_prob": lambda x, y: -tf.nn.sparse_softmax_cross_entropy_with_logits(y, x),
        "kl_estimate": lambda p, q: tf.exp(d := q - p) - 1 - d,
        "atan2": tf.atan2,
        "mean, masked": lambda x, mask: _sum(x * (kept := tf.cast(mask, x.dtype))) / _sum(kept),
        "var": lambda x: tf.math.reduce_variance(x, -1),
        "rms_normalize": lambda x: x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, True) + 1e-5),
        "filter_logits, top_k=5": lambda x: tf.where(
            x < tf.math.top_k(x, 5)[0][..., -1:], -math.inf, x
        ),
        "sample": lambda x: tf.random.categorical(x, 1),
    }

    def array(self, values, dtype, repeats):
        tensor = tf.constant(repeated(values, repeats))
        return tf.cast(tensor, dtype) if tensor.dtype.is_floating else tensor

    def timed(self, function, arrays, moving):
        def step(incoming, *arrays):
            with tf.GradientTape() as tape:
                tape.watch(arrays[:moving])
                value = function(*arrays)
            gradients = tape.gradient(value, arrays[:moving], incoming)
            return value, [tf.convert_to_tensor(gradient) for gradient in gradients]

        run = step if moving else lambda *arrays: function(*arrays)
        if moving:
            result = function(*arrays)
            arrays = [tf.random.uniform(result.shape, dtype=result.dtype), *arrays]
        if self.name != "TensorFlow":
            run = tf.function(run, autograph=False, jit_compile=self.name == "TensorFlow XLA")
        return lambda: run(*arrays)

    def copy(self, array):
        return lambda: tf.raw_ops.DeepCopy(x=array)

    def masked(self, x, mask):
        return tf.where(mask, x, tf.constant(-math.inf, x.dtype))


def ways(device):
    names = ["TensorFlow", "tf.function", "TensorFlow XLA"] if device == "cpu" else []
    return [TensorFlow(name, device) for name in names]
