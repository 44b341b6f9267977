"""Train with an entropy penalty in Model.fit, a tf.function loop and a v1 Session.

The weights start with exact zeros and negatives. The usual fixes are tried on them too.
Run with ``KERAS_BACKEND=tensorflow python examples/entropy_regularizer.py``.
"""

import keras
import numpy as np
import tensorflow as tf

import nanproof as nf
from nanproof.keras import EntropyRegularizer

STEPS, RATE, STRENGTH = 200, 0.05, 0.05
rng = np.random.default_rng(0)
x = rng.normal(size=(64, 6)).astype("float32")
y = 2 * x[:, :1] - x[:, 1:2]
start = np.array([[0.0], [0.5], [-0.5], [0.0], [0.3], [-0.2]], "float32")


def in_fit(regularizer):
    layer = keras.layers.Dense(1, use_bias=False, kernel_regularizer=regularizer)
    model = keras.Sequential([keras.Input((6,)), layer])
    model.set_weights([start])
    model.compile(keras.optimizers.SGD(RATE), "mse")
    batches = tf.data.Dataset.from_tensors((x, y)).repeat(STEPS)
    model.fit(batches, shuffle=False, verbose=0)
    return layer.kernel.numpy()


def in_tf_function(regularizer):
    w = tf.Variable(start)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((x @ w - y) ** 2) + regularizer(w)
        w.assign_sub(RATE * tape.gradient(loss, w))

    for _ in range(STEPS):
        step()
    return w.numpy()


def in_v1_session(regularizer):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        w = v1.get_variable("w", initializer=start, regularizer=regularizer)
        loss = tf.reduce_mean((x @ w - y) ** 2) + v1.losses.get_regularization_loss()
        step = v1.train.GradientDescentOptimizer(RATE).minimize(loss)
        session.run(w.initializer)
        for _ in range(STEPS):
            session.run(step)
        return session.run(w)


# Each fix gives a finite penalty at first. But the backward pass still goes through log(w),
# where the 0 that the fix sends back meets an infinite or NaN slope.
def with_where(w):
    terms = w * tf.math.log(w)
    return -STRENGTH * tf.reduce_sum(tf.where(tf.math.is_nan(terms), 0.0, terms))


def with_multiply_no_nan(w):
    return -STRENGTH * tf.reduce_sum(tf.math.multiply_no_nan(tf.math.log(abs(w)), abs(w)))


def with_epsilon(w):
    terms = w * tf.math.log(w + 1e-6)
    return -STRENGTH * tf.reduce_sum(tf.where(tf.math.is_nan(terms), 0.0, terms))


def with_replace_nan(w):
    return -STRENGTH * tf.reduce_sum(nf.replace_nan(w * tf.math.log(w)))


def report(title, weights):
    values = " ".join(f"{weight:6.2f}" for weight in weights.ravel())
    print(f"{title:24}{values}   {np.isnan(weights).sum()} NaN")


for train in (in_fit, in_tf_function, in_v1_session):
    report(train.__name__, train(EntropyRegularizer(STRENGTH)))
for fix in (with_where, with_multiply_no_nan, with_epsilon, with_replace_nan):
    report(fix.__name__, in_tf_function(fix))
