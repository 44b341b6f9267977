"""With nothing killed, `generate` is `model.generate`; what it cannot do, it refuses."""

import copy
import pickle
import sys

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from integrations.tiny_models import EOS, VOCABULARY, prompts, tiny  # noqa: E402
from nanproof.transformers import KillBeams, generate  # noqa: E402


class StopAfterMultipleOfFive(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores):
        return input_ids[:, -1] % 5 == 0


def assert_matches(model, *args, **kwargs):
    expected = model.generate(*args, return_dict_in_generate=True, **kwargs)
    actual = generate(model, *args, **kwargs)
    assert isinstance(actual, type(expected))
    assert list(actual) == [*expected, "dead"]
    assert actual.dead.tolist() == [False] * len(expected.sequences)
    for name in expected.keys() - {"cache"}:
        torch.testing.assert_close(actual[name], expected[name], rtol=0, atol=0, msg=name)
    return actual


OPTIONS = [
    {},
    {"eos_token_id": [1, 7, 9], "pad_token_id": 5},
    {"eos_token_id": None, "stopping_criteria": [StopAfterMultipleOfFive()]},
    {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "min_new_tokens": 3},
    {"forced_eos_token_id": EOS, "bad_words_ids": [[4], [6]], "renormalize_logits": True},
    {"prefix_allowed_tokens_fn": lambda prompt, _: list(range(prompt % 2, VOCABULARY, 2))},
    {"use_cache": False},
    {"cache_implementation": "static"},
    {"output_logits": True, "output_attentions": True, "output_hidden_states": True},
    {"logits_processor": [KillBeams(lambda tokens: False)]},
]


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
@pytest.mark.parametrize("num_beams", [1, 4])
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
def test_every_field_matches(kind, num_beams, options):
    assert_matches(
        tiny(kind),
        **prompts(3),
        max_new_tokens=8,
        num_beams=num_beams,
        output_scores=True,
        **options,
    )


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize("length_penalty", [-1.0, 0.0, 1.0, 2.0])
def test_beam_ranking_and_stopping_match(kind, early_stopping, length_penalty):
    for seed, num_beams in enumerate([2, 3, 5]):
        assert_matches(
            tiny(kind),
            **prompts(4, seed),
            max_new_tokens=12,
            num_beams=num_beams,
            num_return_sequences=num_beams,
            early_stopping=early_stopping,
            length_penalty=length_penalty,
            output_scores=True,
        )


@pytest.mark.parametrize("num_beams", [1, 3])
def test_other_inputs_and_caches_match(num_beams):
    options = {"max_new_tokens": 6, "num_beams": num_beams}
    model, ids = tiny("gpt2"), prompts(1)["input_ids"]
    assert_matches(model, **options)
    assert_matches(model, inputs_embeds=model.transformer.wte(ids), **options)
    assert_matches(model, ids, prefill_chunk_size=2, **options)
    assert_matches(tiny("t5"), ids, decoder_input_ids=torch.tensor([[0, 9]]), **options)
    assert_matches(tiny("t5"), ids, forced_bos_token_id=9, **options)
    assert_matches(tiny("mamba"), ids, **options)


def test_the_returned_cache_continues_a_generation():
    model, ids = tiny("gpt2"), prompts(1)["input_ids"]
    options = {"eos_token_id": None, "max_new_tokens": 4}
    first = generate(model, ids, **options)
    second = generate(model, first.sequences, cache=first.cache, **options)
    assert torch.equal(second.sequences, model.generate(ids, eos_token_id=None, max_new_tokens=8))


def test_positional_arguments_and_a_config_are_taken_and_left_unchanged():
    model, ids = tiny("gpt2"), prompts(1)["input_ids"]
    config = transformers.GenerationConfig(max_new_tokens=5, num_beams=2)
    processors = transformers.LogitsProcessorList([KillBeams(lambda tokens: False)])
    before = (copy.deepcopy(config), list(processors), ids.tolist())
    model_before = (type(model), dict(vars(model)), copy.deepcopy(model.generation_config))
    assert_matches(model, ids, config, processors)
    assert (config, list(processors), ids.tolist()) == before
    assert (type(model), vars(model), model.generation_config) == model_before


def test_a_generate_method_that_rebuilds_its_output_keeps_the_flags():
    torch.manual_seed(0)
    config = transformers.WhisperConfig(
        vocab_size=VOCABULARY, num_mel_bins=4, d_model=12, max_source_positions=5,
        encoder_layers=1, decoder_layers=1, begin_suppress_tokens=None,
        pad_token_id=0, eos_token_id=1, bos_token_id=2, decoder_start_token_id=2,
    )  # fmt: skip
    model = transformers.WhisperForConditionalGeneration(config).eval()
    audio = torch.randn(2, 4, 10)
    assert_matches(model, audio, max_new_tokens=4)
    killer = KillBeams(lambda tokens: len(tokens) == 2)
    output = generate(model, audio, max_new_tokens=4, min_new_tokens=4, logits_processor=[killer])
    assert output.dead.tolist() == [True, True]


def test_the_output_survives_pickling():
    output = generate(tiny("t5"), **prompts(2), max_new_tokens=2, num_beams=2)
    assert pickle.loads(pickle.dumps(output))["dead"].tolist() == [False, False]


def test_sampled_tokens_follow_the_warped_distribution():
    stats = pytest.importorskip("scipy.stats")
    model, ids = tiny("gpt2"), prompts(1)["input_ids"]
    top = model(ids).logits[0, -1].detach().double().topk(6)
    torch.manual_seed(0)
    options = {"do_sample": True, "temperature": 0.7, "top_k": 6, "max_new_tokens": 1}
    drawn = generate(model, ids, num_return_sequences=4000, **options).sequences[:, -1]
    counts = drawn.bincount(minlength=VOCABULARY)[top.indices]
    assert counts.sum() == 4000
    assert stats.chisquare(counts, 4000 * (top.values / 0.7).softmax(0)).pvalue > 1e-3


@pytest.mark.parametrize("num_beams", [1, 3])
def test_sampling_follows_the_torch_seed(num_beams):
    def run(seed):
        torch.manual_seed(seed)
        options = {"do_sample": True, "temperature": 3.0, "max_new_tokens": 6}
        return generate(tiny("gpt2"), **prompts(3), num_beams=num_beams, **options).sequences

    assert run(0).tolist() == run(0).tolist() != run(1).tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_dead": "skip"}, "on_dead must be 'stop' or 'raise', got 'skip'"),
        ({"prompt_lookup_num_tokens": 2}, "does not support assisted generation"),
        ({"penalty_alpha": 0.5, "top_k": 4}, "does not support contrastive search"),
        ({"num_beams": 4, "num_beam_groups": 2}, "does not support group beam search"),
        ({"num_beams": 2, "force_words_ids": [[3]]}, "does not support constrained beam search"),
        ({"dola_layers": "low"}, "does not support dola generation"),
        ({"custom_generate": "some/recipe"}, "does not support custom_generate"),
        ({"cache_implementation": "paged"}, "does not support continuous batching"),
        ({"num_beams": 2, "streamer": object()}, "streamer needs num_beams=1"),
        ({"max_new_tokenz": 2}, "max_new_tokenz"),
    ],
)
def test_unsupported_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        generate(tiny("gpt2"), **prompts(1), max_new_tokens=2, **options)


def test_an_assistant_model_is_refused():
    with pytest.raises(ValueError, match="does not support assisted generation"):
        generate(tiny("gpt2"), **prompts(1), max_new_tokens=2, assistant_model=tiny("gpt2"))


def test_a_model_with_its_own_loop_is_refused():
    class OwnLoop(transformers.GPT2LMHeadModel):
        def _sample(self, *args, **kwargs):
            return super()._sample(*args, **kwargs)

    with pytest.raises(ValueError, match="OwnLoop, which has a decoding loop of its own"):
        generate(OwnLoop(tiny("gpt2").config), **prompts(1), max_new_tokens=2)


def test_wrong_types_are_refused():
    with pytest.raises(TypeError, match="model that can generate, got Linear"):
        generate(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="multiple values for argument 'inputs'"):
        generate(tiny("gpt2"), None, inputs=None)
    with pytest.raises(TypeError, match="predicate must be a function"):
        KillBeams([1, 2])


@pytest.mark.parametrize("version", ["4.57.1", "5.3.0", "6.0.0.dev0"])
def test_an_unsupported_version_is_refused(monkeypatch, version):
    model = tiny("gpt2")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    with pytest.raises(RuntimeError, match=f">=5.27,<6, found {version}"):
        generate(model, **prompts(1))
