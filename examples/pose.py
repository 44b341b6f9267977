"""Fit a pose by gradient descent from no rotation, where the usual formula's gradient is NaN."""

import torch

import nanproof as nf

TURN, SHIFT = torch.tensor([0.8, -1.1, 0.4]), torch.tensor([1.0, 0.0, -2.0])


def posed(points, turn, shift):
    return points @ nf.rotation_matrix(turn).T + shift


def main():
    points = torch.randn(20, 3, generator=torch.Generator().manual_seed(0))
    seen = posed(points, TURN, SHIFT)
    turn, shift = (torch.zeros(3, requires_grad=True) for _ in range(2))
    optimizer = torch.optim.SGD([turn, shift], 0.5)
    for _ in range(100):
        optimizer.zero_grad()
        (posed(points, turn, shift) - seen).square().mean().backward()
        optimizer.step()
    return turn.detach(), shift.detach()


if __name__ == "__main__":
    print("rotation vector {}, shift {}".format(*main()))
