"""Whiten features whose covariance has repeated eigenvalues, with a gradient through it."""

import torch

import nanproof as nf


def whiten(x):
    centred = x - x.mean(0)
    # Through torch.linalg.eigh, the gradient would divide by the gaps between the eigenvalues.
    return centred @ nf.matrix_rsqrt(centred.T @ centred / len(x))


def main():
    """Points on the axes, two of which have the same spread."""
    axes = torch.diag(torch.tensor([2.0, 2.0, 1.0]))
    x = torch.cat([axes, -axes]).requires_grad_()
    white = whiten(x)
    return white.detach(), torch.autograd.grad(white[0, 1], x)[0]


if __name__ == "__main__":
    white, gradient = main()
    print(f"covariance {(white.T @ white / len(white)).tolist()}", gradient, sep="\n")
