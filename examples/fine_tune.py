"""Fine-tune distilgpt2 on a few questions and answers, with a loss that never stores the logits.

Only the answers have labels, so the output layer skips the questions and the padding.
`FusedTrainer` puts the same loss in a transformers Trainer.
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
    return inputs, next_tokens(labels)


def next_tokens(labels: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


def _last_steps(config: Any) -> tuple[float | None, float]:
    """The cap and the temperature of a model's logits. Gemma, Granite and Cohere have them."""
    temperature = getattr(config, "logits_scaling", 1.0) / getattr(config, "logit_scale", 1.0)
    return getattr(config, "final_logit_softcapping", None), temperature


def loss_of(model: Any, inputs: Any, targets: torch.Tensor, divisor: Any = None) -> torch.Tensor:
    """The model's own loss, or an error. `divisor` counts the targets of the whole step."""
    head, hidden = model.get_output_embeddings(), []
    if type(head) is not torch.nn.Linear:  # the weight of a LoRA layer leaves out its adapter
        raise TypeError(f"The head must be a plain torch.nn.Linear, not {type(head)}.")

    # The head gets one row, and answers with a probe that shows what the model does after it.
    def divert(_: Any, arguments: tuple[torch.Tensor]) -> torch.Tensor:
        hidden.append(arguments[0])
        return arguments[0][:1, :1]

    probe = torch.linspace(-99, 99, head.out_features, device=head.weight.device)[None, None]
    answer = head.register_forward_hook(lambda *_: probe.clone(), prepend=True)
    with head.register_forward_pre_hook(divert), answer:
        outputs = model(**inputs, use_cache=False)
    softcap, temperature = _last_steps(model.config.get_text_config())
    expected = (probe if softcap is None else softcap * torch.tanh(probe / softcap)) / temperature
    if "aux_loss" in outputs or not torch.allclose(outputs.logits, expected, atol=1e-4):
        raise ValueError("The model changes its logits or its loss in a way that this leaves out.")

    options = {"bias": head.bias, "softcap": softcap, "temperature": temperature}
    if divisor is None:
        return nf.linear_cross_entropy(hidden[0], head.weight, targets, **options)
    total = nf.linear_cross_entropy(hidden[0], head.weight, targets, **options, reduction="sum")
    return total / torch.as_tensor(divisor).clamp(min=1)


class FusedTrainer(transformers.Trainer):
    """Trains on one device with that loss. Evaluation wants the logits, and so is left as it is."""

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if return_outputs or self.label_smoother or self.compute_loss_func:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        inputs = dict(inputs)
        targets = next_tokens(inputs.pop("labels"))
        with self.accelerator.autocast():
            return loss_of(model, inputs, targets, num_items_in_batch)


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
