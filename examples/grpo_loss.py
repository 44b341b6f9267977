"""The GRPO loss on padded completions, where every completion of one prompt got the same reward."""

import torch

import nanproof as nf

PROMPTS, GROUP, LENGTH, VOCABULARY = 2, 4, 6, 11
PADDING = -100


def grpo_loss(logits, tokens, old_log_probs, reference_log_probs, rewards, temperature=0.7):
    """`logits` is (prompts, group, length, vocabulary), and `rewards` is (prompts, group)."""
    real = tokens != PADDING
    # Equal rewards give advantage 0. `eps` keeps rewards that differ only by rounding near that.
    advantages = nf.standardize(rewards, eps=1e-8)[..., None]
    log_probs = nf.log_prob(logits, tokens, temperature=temperature)
    ratio = nf.apply_where(real, torch.exp, log_probs - old_log_probs)
    gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    drift = nf.kl_estimate(log_probs, reference_log_probs, where=real)
    return nf.mean(0.04 * drift - gain, where=real).mean()


def batch():
    """bfloat16 logits, with NaN or -inf wherever there is padding. One completion is empty."""
    generator = torch.Generator().manual_seed(0)
    shape = (PROMPTS, GROUP, LENGTH)
    logits = torch.randn(*shape, VOCABULARY, generator=generator).bfloat16()
    tokens = torch.randint(VOCABULARY, shape, generator=generator)
    padded = torch.arange(LENGTH) >= torch.tensor([[6, 3, 0, 5], [2, 6, 4, 1]])[..., None]
    logits[padded], tokens[padded] = torch.nan, PADDING
    old, reference = (
        (torch.rand(shape, generator=generator) - 3).masked_fill(padded, -torch.inf)
        for _ in range(2)
    )
    rewards = torch.tensor([[1.0, 0.0, 0.0, 0.5], [0.1, 0.1, 0.1, 0.1]])
    return logits.requires_grad_(), tokens, old, reference, rewards


if __name__ == "__main__":
    logits, *others = batch()
    loss = grpo_loss(logits, *others)
    loss.backward()
    print(f"loss {loss.item():.4f}; the gradient is finite: {logits.grad.isfinite().all().item()}")
