"""A GRU decoder with dot-product attention learns to reverse padded sequences.

The encoder's padding is filled with NaN, to show that it reaches no loss and no gradient.
"""

import torch
from torch import nn

import nanproof as nf

TOKENS, WIDTH, LONGEST = 10, 32, 6
START = PAD = 0


class Reverser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(TOKENS, WIDTH)
        self.encoder = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.decoder = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.output = nn.Linear(2 * WIDTH, TOKENS)

    def forward(self, source: torch.Tensor, previous: torch.Tensor) -> torch.Tensor:
        present = source != PAD
        memory, _ = self.encoder(self.embed(source))
        last = memory[torch.arange(len(source)), present.sum(1) - 1]
        memory = memory.masked_fill(~present[..., None], torch.nan)
        queries, _ = self.decoder(self.embed(previous), last[None])
        # One call for the whole batch: no loop, and nothing is changed in place.
        context = nf.attention(queries, memory, memory, where=present[:, None, :])
        return self.output(torch.cat([queries, context], -1))


def batch(size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Sequences of 0 to `LONGEST` tokens, and the same reversed."""
    remaining = torch.randint(LONGEST + 1, (size, 1)) - 1 - torch.arange(LONGEST)
    source = torch.randint(1, TOKENS, (size, LONGEST)).masked_fill(remaining < 0, PAD)
    return source, source.gather(1, remaining.clamp(min=0)).masked_fill(remaining < 0, PAD)


def main() -> list[float]:
    """Return the training losses."""
    torch.manual_seed(0)
    model, losses = Reverser(), []
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for step in range(151):
        source, target = batch(32)
        previous = nn.functional.pad(target[:, :-1], (1, 0), value=START)
        loss = nf.cross_entropy(model(source, previous), target, ignore_index=PAD)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 50 == 0:
            print(f"step {step:3}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main()
