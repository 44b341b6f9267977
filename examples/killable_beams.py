"""Kill beams while distilgpt2 samples: some of them, then all of them.

Run with ``python examples/killable_beams.py``. The model is downloaded on first use.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from nanproof.transformers import KillBeams, generate

NAME = "distilbert/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME)
prompt = tokenizer("My favourite animal is", return_tensors="pt")
prompt_length = prompt.input_ids.shape[1]
settings = {
    "num_beams": 5,
    "num_return_sequences": 3,
    "do_sample": True,
    "temperature": 0.89,
    "top_k": 30,
    "remove_invalid_values": True,
    "min_new_tokens": 8,
    "max_new_tokens": 8,
    "pad_token_id": tokenizer.eos_token_id,
}


def show(title, predicate):
    torch.manual_seed(0)
    output = generate(model, **prompt, logits_processor=[KillBeams(predicate)], **settings)
    print(title)
    for tokens, dead in zip(output.sequences, output.dead, strict=True):
        print("  dead" if dead else "  live", repr(tokenizer.decode(tokens)))


def says_the(tokens):
    return "the" in tokenizer.decode(tokens[prompt_length:]).lower().split()


def has_three_new_tokens(tokens):
    return len(tokens) == prompt_length + 3


show("Nothing killed:", lambda tokens: False)
show('Beams that say "the" killed:', says_the)
show("Every beam killed:", has_three_new_tokens)

try:
    model.generate(**prompt, logits_processor=[KillBeams(has_three_new_tokens)], **settings)
except RuntimeError as error:
    print(f"With every beam killed, model.generate raised: {error}")
