"""Small random transformers models and prompts."""

import functools

import torch
import transformers

VOCABULARY = 48
PAD, EOS = 0, 1
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "eos_token_id": EOS}
_CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(
        n_embd=16, n_layer=1, n_head=2, bos_token_id=2, initializer_range=0.5, **_TOKENS
    ),
    "t5": lambda: transformers.T5Config(
        d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=PAD,
        initializer_factor=2.0, **_TOKENS,
    ),
    "mamba": lambda: transformers.MambaConfig(
        hidden_size=16, state_size=4, num_hidden_layers=1, initializer_range=0.5, **_TOKENS
    ),
}  # fmt: skip


@functools.cache
def tiny(kind):
    """Return a model whose end-of-sequence token is likely enough to end beams at any length."""
    torch.manual_seed(0)
    config = _CONFIGS[kind]()
    if config.is_encoder_decoder:
        model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager")
    else:
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    bias = torch.zeros(VOCABULARY)
    bias[EOS] = 2.0
    model.lm_head.register_forward_hook(
        lambda _, __, logits: 1.5 * logits / logits.std(-1, keepdim=True) + bias
    )
    return model.eval()


def prompts(count, seed=0):
    """Return prompts of four tokens; all but the first are padded on the left."""
    ids = torch.randint(3, VOCABULARY, (count, 4), generator=torch.Generator().manual_seed(seed))
    ids[1:, 0] = PAD
    return {"input_ids": ids, "attention_mask": (ids != PAD).long()}


def prompt_length(model):
    return 1 if model.config.is_encoder_decoder else 4
