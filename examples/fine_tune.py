"""Fine-tune distilgpt2 on a few questions and answers, with a loss that never stores the logits.

Only the answers have labels, so the output layer skips the questions and the padding.
"""

from typing import Any

import torch
import transformers

import nanproof as nf

NAME = "distilbert/distilgpt2"
IGNORED = -100
PAIRS = [
    ("Q: What is zero times its logarithm? A:", " Zero, with gradient zero."),
    ("Q: What does padding hold? A:", " Anything at all."),
]


def encode(tokenizer: Any) -> tuple[Any, torch.Tensor]:
    """The model's inputs, and at each place the token that should come next."""
    texts = [question + answer + tokenizer.eos_token for question, answer in PAIRS]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, IGNORED)
    for row, (question, _) in zip(labels, PAIRS, strict=True):
        row[: len(tokenizer.encode(question))] = IGNORED
    return inputs, torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


def loss_of(model: Any, inputs: Any, targets: torch.Tensor) -> torch.Tensor:
    hidden = model.base_model(**inputs, use_cache=False).last_hidden_state
    return nf.linear_cross_entropy(hidden, model.get_output_embeddings().weight, targets)


def main(steps: int = 12) -> list[float]:
    """Return the training losses."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), []
    inputs, targets = encode(tokenizer)
    for step in range(steps):
        loss = loss_of(model, inputs, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {step:2}: loss {losses[-1]:.3f}")
    prompt = tokenizer(PAIRS[1][0], return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=5, pad_token_id=tokenizer.eos_token_id)
    print(tokenizer.decode(answer[0], skip_special_tokens=True))
    return losses


if __name__ == "__main__":
    main()
