"""A negative binomial whose dispersion has grown until it is nearly a Poisson distribution."""

import torch

import nanproof as nf

COUNTS, MEAN = torch.tensor([0.0, 3.0, 12.0]), 5.0


def log_prob(counts, mean, dispersion):
    # lgamma(counts + dispersion) - lgamma(dispersion) would cancel to its rounding error.
    ways = nf.log_rising_factorial(dispersion, counts) - (counts + 1).lgamma()
    failures = counts * (mean / (mean + dispersion)).log()
    return ways + failures - dispersion * (mean / dispersion).log1p()


def main():
    mean, dispersion = torch.tensor(MEAN), torch.tensor(1e8)
    theirs = torch.distributions.NegativeBinomial(dispersion, logits=(mean / dispersion).log())
    return log_prob(COUNTS, mean, dispersion), theirs.log_prob(COUNTS)


if __name__ == "__main__":
    print("with nanproof {}\ntorch's own   {}".format(*main()))
