"""The example that fine-tunes distilgpt2, which is downloaded on first use."""

import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def test_it_starts_from_the_models_own_loss_and_lowers_it():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fine_tune.py"))
    first, second = example["main"](steps=2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        example["NAME"], pad_token="<|endoftext|>"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(example["NAME"])
    inputs, targets = example["encode"](tokenizer)
    with torch.no_grad():
        assert first == pytest.approx(model(**inputs, labels=targets.roll(1, 1)).loss.item(), 1e-5)
    assert second < 0.9 * first
