"""Draw the tutorial's plot: `python -m benchmarks.softplus_error docs/softplus_error.svg`."""

import sys

import matplotlib.pyplot as plt
import mpmath
import numpy as np

import nanproof as nf


def main(path: str) -> None:
    x = np.linspace(-40, 100, 281, dtype=np.float32)
    exact = np.array([float(mpmath.log1p(mpmath.exp(float(each)))) for each in x])
    with np.errstate(over="ignore"):
        results = {"log(1 + exp(x))": np.log(1 + np.exp(x)), "nf.softplus(x)": nf.softplus(x)}
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "nanproof"}
    figure, axes = plt.subplots(figsize=(7, 3), layout="constrained")
    for name, result in results.items():
        axes.semilogy(x, np.abs(result / exact - 1).clip(1e-9, 1), label=name, linewidth=1)
    axes.set(xlabel="x", ylabel="relative error, clipped")
    axes.legend(loc="upper center")
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main(sys.argv[1])
