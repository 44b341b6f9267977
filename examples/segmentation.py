"""A per-pixel loss on (N, C, H, W) logits, with unlabelled pixels and a wholly unlabelled batch."""

import torch

import nanproof as nf

CLASSES, UNLABELLED = 3, 255


def main() -> tuple[list[float], float]:
    """Return the training losses, and the loss of a batch with no label."""
    torch.manual_seed(0)
    images = torch.randn(4, CLASSES, 32, 32)
    # Masks read from image files often arrive as floats, shaped (N, 1, H, W). That is fine.
    labels = images.argmax(1, keepdim=True).float()
    labels[..., :8] = UNLABELLED

    model = torch.nn.Conv2d(CLASSES, CLASSES, 3, padding=1)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.05), []
    for _ in range(40):
        loss = nf.cross_entropy(model(images), labels, axis=1, ignore_index=UNLABELLED)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} at last")

    logits, nothing = model(images).detach(), torch.full((4, 32, 32), UNLABELLED)
    usual = torch.nn.functional.cross_entropy(logits, nothing, ignore_index=UNLABELLED)
    ours = nf.cross_entropy(logits, nothing, axis=1, ignore_index=UNLABELLED)
    print(f"a batch with no label: torch gives {usual}, nanproof {ours}")

    try:
        nf.cross_entropy(logits, nothing)
    except ValueError as error:
        print(f"without `axis`: {error}")
    return losses, ours.item()


if __name__ == "__main__":
    main()
