"""The example that fine-tunes distilgpt2, which is downloaded on first use."""

import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fine_tune.py"))
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
KINDS = {
    "llama": {},
    "phi": {},  # its head has a bias
    "gemma2": {"final_logit_softcapping": 2.0, "head_dim": 8},
    "granite": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 0.25},
}
TOKENS = torch.randint(3, 32, (8, 6), generator=torch.Generator().manual_seed(0))
# Batches have unequal numbers of targets, so a mean of their means is wrong.
LABELS = TOKENS.masked_fill(torch.arange(6) < torch.arange(8)[:, None] * 0.7, -100)


def tiny(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **KINDS.get(kind, {}), **options)
    return transformers.AutoModelForCausalLM.from_config(config)


def with_lora(model, *layers):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=layers))


def trained(trainer, model, folder):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "max_steps": 2}
    options |= {"optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0, "save_strategy": "no"}
    rows = [{"input_ids": x, "labels": y} for x, y in zip(TOKENS, LABELS, strict=True)]
    arguments = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **options)
    return trainer(model, arguments, train_dataset=rows).train().training_loss, model.state_dict()


@pytest.mark.parametrize("kind", [*KINDS, "lora"])
def test_the_trainer_takes_the_steps_that_the_plain_one_does(kind, tmp_path, taken):
    def model():
        return with_lora(tiny("llama"), "v_proj") if kind == "lora" else tiny(kind)

    found = trained(example["FusedTrainer"], model(), tmp_path)
    assert "chunked" in [route.name for route in taken]
    expected = trained(transformers.Trainer, model(), tmp_path)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def scaled_in_secret():
    model = tiny("llama")
    model.register_forward_hook(lambda _, __, outputs: (outputs.logits.mul_(1.01), None)[1])
    return model


def with_a_hook_on_its_head():
    model = tiny("llama")
    model.lm_head.register_forward_hook(lambda _, __, logits: 2 * logits)
    return model


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda: with_lora(tiny("llama"), "lm_head"), "must be a plain torch.nn.Linear"),
        (lambda: tiny("mixtral", output_router_logits=True), "changes its logits or its loss"),
        (scaled_in_secret, "changes its logits"),
        (with_a_hook_on_its_head, "changes its logits"),
    ],
)
def test_a_model_whose_loss_would_differ_is_refused(model, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        example["loss_of"](model(), {"input_ids": TOKENS}, LABELS)


def test_it_starts_from_the_models_own_loss_and_lowers_it():
    first, second = example["main"](steps=2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        example["NAME"], pad_token="<|endoftext|>"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(example["NAME"])
    inputs, targets = example["encode"](tokenizer)
    with torch.no_grad():
        assert first == pytest.approx(model(**inputs, labels=targets.roll(1, 1)).loss.item(), 1e-5)
    assert second < 0.9 * first
