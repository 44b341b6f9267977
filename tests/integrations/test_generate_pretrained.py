"""`generate` on distilgpt2, which is downloaded on first use."""

import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from nanproof.transformers import generate  # noqa: E402

NAME = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"stop_strings": ["."]}, {"token_healing": True}],
    ids="-".join,
)
def test_options_that_take_a_tokenizer_match(model, options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    inputs = tokenizer("The link is http:", return_tensors="pt")
    common = {"tokenizer": tokenizer, "max_new_tokens": 8, **inputs}
    expected = model.generate(**common, **options)
    assert expected.tolist() != model.generate(**common).tolist()
    assert torch.equal(generate(model, **common, **options).sequences, expected)


def test_the_example(capsys):
    example = Path(__file__).parents[2] / "examples" / "killable_beams.py"
    runpy.run_path(str(example), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert sum(line.startswith("  live") for line in lines) == 6
    assert sum(line.startswith("  dead") for line in lines) == 3
    assert any("model.generate raised" in line for line in lines)
