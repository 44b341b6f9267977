"""The log-density of a tanh-squashed Gaussian policy, as in soft actor-critic, with no epsilon."""

import math

import torch

import nanproof as nf


def act(mean, raw_scale, noise):
    """Return actions in [-1, 1], and the logarithm of their density."""
    unsquashed = mean + nf.softplus(raw_scale) * noise
    # log(softplus(x)) is -inf once softplus underflows.
    gaussian = -0.5 * (noise**2 + math.log(2 * math.pi)) - nf.log_softplus(raw_scale)
    # log(1 - tanh(u) ** 2) is -inf once tanh rounds to 1.
    return unsquashed.tanh(), (gaussian + 2 * nf.log_cosh(unsquashed)).sum(-1)


def main():
    """An ordinary state, one whose action is saturated, and one whose scale has collapsed."""
    mean = torch.tensor([[0.3], [40.0], [0.0]], requires_grad=True)
    unit = nf.inverse_softplus(1.0)
    raw_scale = torch.tensor([[unit], [unit], [-120.0]], dtype=torch.float32, requires_grad=True)
    _, log_density = act(mean, raw_scale, torch.full((3, 1), 0.5))
    return log_density.detach(), torch.autograd.grad(log_density.sum(), (mean, raw_scale))


if __name__ == "__main__":
    log_density, gradients = main()
    nf.check_finite(gradients)
    print(f"log-densities {log_density.tolist()}, with finite gradients")
