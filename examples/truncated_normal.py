"""The likelihood of a normal distribution cut to an interval 40 deviations from its mean."""

import math

import tensorflow as tf

import nanproof as nf

LOW, HIGH, SEEN = 40.0, 41.0, [40.01, 40.05, 40.2]


def log_density(x, mean, scale):
    # Both values of the distribution function round to 1, so their difference would be 0.
    log_mass = nf.log_ndtr_interval((LOW - mean) / scale, (HIGH - mean) / scale)
    return -0.5 * ((x - mean) / scale) ** 2 - tf.math.log(scale * math.sqrt(math.tau)) - log_mass


@tf.function
def main():
    mean = tf.constant(0.0)
    densities = log_density(tf.constant(SEEN), mean, 1.0)
    return densities, tf.gradients(densities, mean)[0]


if __name__ == "__main__":
    print("log-densities {}, slope in the mean {}".format(*main()))
