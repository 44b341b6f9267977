"""A killed row is discarded for good, and a sequence with no live beam is flagged."""

import itertools
import math
import random

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from integrations.tiny_models import (  # noqa: E402
    EOS,
    PAD,
    VOCABULARY,
    prompt_length,
    prompts,
    tiny,
)
from nanproof.transformers import KillBeams, generate  # noqa: E402

WARPED = {"do_sample": True, "temperature": 0.89, "top_k": 30, "remove_invalid_values": True}
MODES = {
    "greedy": {},
    "sample": WARPED,
    "beam": {"num_beams": 5},
    "beam_sample": {"num_beams": 5, **WARPED},
}
each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
each_kind = pytest.mark.parametrize("kind", ["gpt2", "t5"])


class KillRows(transformers.LogitsProcessor):
    """Sets some rows to -inf in place at one length, as a user's own processor would."""

    def __init__(self, rows, length):
        self.rows, self.length, self.killed = rows, length, []

    def __call__(self, input_ids, scores):
        if input_ids.shape[1] == self.length:
            self.killed = input_ids[self.rows].tolist()
            scores[self.rows] = -math.inf
        return scores


class Collect:
    def __init__(self):
        self.parts, self.ends = [], 0

    def put(self, tokens):
        self.parts.append(tokens.reshape(len(tokens), -1))

    def end(self):
        self.ends += 1


@each_kind
@pytest.mark.parametrize("count", [1, 3, 5])
def test_no_killed_prefix_comes_back_unflagged_in_100_runs(kind, count):
    model = tiny(kind)
    for seed in range(100):
        torch.manual_seed(seed)
        rng = random.Random(seed)
        step = rng.randint(1, 3)
        killer = KillRows(rng.sample(range(5), count), prompt_length(model) + step)
        output = generate(
            model,
            **prompts(1, seed),
            logits_processor=[killer],
            min_new_tokens=step,
            max_new_tokens=5,
            num_return_sequences=5,
            **MODES["beam_sample"],
        )
        assert len(killer.killed) == count
        assert output.dead.tolist() == [count == 5] * 5
        for sequence in output.sequences.tolist():
            assert (sequence[: killer.length] in killer.killed) == (count == 5)
            if count == 5:
                assert sequence[killer.length :] == [PAD]


@each_kind
@each_mode
def test_no_prefix_of_a_live_sequence_meets_the_predicate(kind, mode):
    model = tiny(kind)
    start = prompt_length(model)
    flags = []
    for seed in range(8):
        torch.manual_seed(seed)
        banned = set(random.Random(seed).sample(range(2, VOCABULARY), 6 * seed + 4))
        killer = KillBeams(lambda ids, banned=banned: len(ids) > start and ids[-1] in banned)
        output = generate(
            model,
            **prompts(3, seed),
            logits_processor=[killer],
            max_new_tokens=3,
            min_new_tokens=2,
            num_return_sequences=3 if mode else 1,
            **mode,
        )
        for tokens, dead in zip(output.sequences[:, start:].tolist(), output.dead, strict=True):
            assert banned.isdisjoint(tokens) != bool(dead)
            if dead:
                first = min(index for index, token in enumerate(tokens) if token in banned)
                assert set(tokens[first + 1 :]) <= {PAD}
        flags += output.dead.tolist()
    assert set(flags) == {False, True}


@pytest.mark.parametrize("do_sample", [False, True])
def test_a_wide_search_finds_exactly_the_sequences_that_brute_force_leaves(do_sample):
    model, prompt = tiny("gpt2"), prompts(1)["input_ids"]
    allowed = [3, 4, 5]

    def doomed(tokens):
        return len(tokens) > 0 and sum(tokens) % 4 == 0

    expected = {}
    for tokens in itertools.product(allowed, repeat=3):
        if not any(doomed(tokens[:length]) for length in range(4)):
            logits = model(torch.tensor([[*prompt[0], *tokens]])).logits[0, 3:-1]
            expected[tokens] = logits.log_softmax(-1)[range(3), tokens].mean().item()
    ranked = sorted(expected, key=expected.get, reverse=True)

    output = generate(
        model,
        prompt,
        logits_processor=[KillBeams(lambda ids: doomed(ids[4:]))],
        prefix_allowed_tokens_fn=lambda *_: allowed,
        max_new_tokens=3,
        num_beams=27,
        num_return_sequences=27,
        do_sample=do_sample,
        output_scores=True,
    )
    assert output.dead.tolist() == [place >= len(ranked) for place in range(27)]
    assert [tuple(row) for row in output.sequences[~output.dead, 4:].tolist()] == ranked
    scores = [expected[tokens] for tokens in ranked] + [-math.inf] * (27 - len(ranked))
    assert output.sequences_scores.tolist() == pytest.approx(scores, rel=1e-5)


@each_kind
@each_mode
@pytest.mark.parametrize("step", [0, 2])
def test_one_dead_prompt_leaves_the_rest_of_the_batch_alone(kind, mode, step):
    model = tiny(kind)
    width, length = mode.get("num_beams", 1), prompt_length(model) + step
    options = {
        "min_new_tokens": 5,
        "max_new_tokens": 5,
        "output_scores": True,
        **prompts(3),
        **mode,
    }
    killer = KillRows(list(range(width, 2 * width)), length)
    torch.manual_seed(0)
    output = generate(model, logits_processor=[killer], **options)
    torch.manual_seed(0)
    untouched = generate(model, **options)

    assert output.dead.dtype == torch.bool
    assert output.dead.tolist() == [False, True, False]
    assert torch.equal(output.sequences[::2], untouched.sequences[::2])
    assert output.sequences[1, :length].tolist() in killer.killed
    assert output.sequences[1, length:].tolist() == [PAD] * (5 - step)
    transitions = model.compute_transition_scores(
        output.sequences, output.scores, output.get("beam_indices")
    )
    assert transitions.sum(dim=1).isneginf().tolist() == [False, True, False]
    with pytest.raises(ValueError, match="sequence 1 is dead"):
        generate(model, logits_processor=[killer], on_dead="raise", **options)


@pytest.mark.parametrize("rows", [[0], [2], [0, 1, 2, 3]])
def test_at_the_first_step_any_surviving_copy_of_the_prompt_carries_the_search(rows):
    model = tiny("gpt2")
    options = {"num_beams": 5, "num_return_sequences": 5, "max_new_tokens": 4, **prompts(1)}
    output = generate(model, logits_processor=[KillRows(rows, 4)], on_dead="raise", **options)
    assert torch.equal(output.sequences, model.generate(**options))


def test_a_beam_that_finished_before_the_rest_were_killed_is_returned():
    def allowed(_, tokens):
        return [EOS, 5, 6] if len(tokens) == 4 else [7]

    output = generate(
        tiny("gpt2"),
        **prompts(1),
        logits_processor=[KillBeams(lambda tokens: len(tokens) == 6)],
        prefix_allowed_tokens_fn=allowed,
        num_beams=4,
        num_return_sequences=4,
        max_new_tokens=5,
        pad_token_id=2,
    )
    assert output.dead.tolist() == [False, True, True, True]
    assert sorted(output.sequences[:, 4:].tolist()) == [
        [EOS, 2, 2],
        [2, 2, 2],
        [5, 7, 2],
        [6, 7, 2],
    ]


@each_mode
@pytest.mark.parametrize(
    "later",
    [
        {"renormalize_logits": True},
        {"do_sample": True, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.9, "eta_cutoff": 1e-3},
        {"logits_processor": [lambda _, scores: torch.zeros_like(scores)]},
        {"logits_processor": [transformers.InfNanRemoveLogitsProcessor()]},
    ],
)
def test_no_later_processor_revives_a_row(mode, later):
    processors = [KillBeams(lambda tokens: len(tokens) == 5), *later.get("logits_processor", [])]
    options = {**mode, **later, "logits_processor": processors, "eos_token_id": None}
    output = generate(tiny("gpt2"), **prompts(2), max_new_tokens=4, output_scores=True, **options)
    assert output.dead.tolist() == [True, True]
    assert output.scores[-1].isneginf().all()


@each_mode
def test_bans_add_up_across_remove_invalid_values(mode):
    options = {**mode, "remove_invalid_values": True, "temperature": None}
    output = generate(
        tiny("gpt2"),
        **prompts(1),
        prefix_allowed_tokens_fn=lambda *_: [5],
        suppress_tokens=[5],
        max_new_tokens=3,
        **options,
    )
    assert output.dead.tolist() == [True]


@each_mode
@pytest.mark.parametrize("renormalize", [False, True])
def test_an_overflowed_score_wins(mode, renormalize):
    def overflow(_, scores):
        return scores.index_fill(1, torch.tensor([9]), math.inf)

    options = {"logits_processor": [overflow], "renormalize_logits": renormalize, **mode}
    output = generate(tiny("gpt2"), **prompts(2), max_new_tokens=3, on_dead="raise", **options)
    assert output.sequences[:, 4:].tolist() == [[9, 9, 9]] * 2


@each_mode
def test_the_models_own_infinities_count(mode):
    def edges(_, __, logits):
        logits[: len(logits) // 2] = -math.inf
        logits[len(logits) // 2 :, :, 9] = math.inf

    model = tiny("gpt2")
    with model.lm_head.register_forward_hook(edges):
        output = generate(model, **prompts(2), max_new_tokens=2, **mode)
    assert output.dead.tolist() == [True, False]
    assert output.sequences[:, 4:].tolist() == [[PAD, PAD], [9, 9]]


@each_mode
def test_nan_scores_are_reported(mode):
    def poison(_, scores):
        return scores.index_fill(1, torch.tensor([9]), math.nan)

    with pytest.raises(ValueError, match="row 0 hold NaN at length 4"):
        generate(tiny("gpt2"), **prompts(1), max_new_tokens=2, logits_processor=[poison], **mode)


def test_killing_a_row_that_has_finished_does_not_flag_it():
    def end_first_row(tokens, scores):
        scores[0, EOS] = 100.0
        scores[1, EOS] = -math.inf
        return scores

    processors = [end_first_row, KillRows([0], 5)]
    output = generate(tiny("gpt2"), **prompts(2), max_new_tokens=3, logits_processor=processors)
    assert output.sequences[0, 4:].tolist() == [EOS, PAD, PAD]
    assert output.dead.tolist() == [False, False]


@pytest.mark.parametrize("num_beams", [1, 2])
@pytest.mark.parametrize(("pad", "eos", "filler"), [(7, None, 7), (None, 8, 8), (None, None, 0)])
def test_the_padding_of_a_dead_sequence(num_beams, pad, eos, filler):
    output = generate(
        tiny("gpt2"),
        **prompts(1),
        logits_processor=[KillBeams(lambda tokens: True)],
        num_beams=num_beams,
        pad_token_id=pad,
        eos_token_id=eos,
        max_new_tokens=3,
    )
    assert output.sequences[:, 4:].tolist() == [[filler]]


@each_kind
@pytest.mark.parametrize("do_sample", [False, True])
def test_a_streamer_gets_the_returned_tokens_and_one_end(kind, do_sample):
    model, streamer = tiny(kind), Collect()
    killer = KillRows([0], prompt_length(model) + 2)
    options = {"logits_processor": [killer], "min_new_tokens": 4, "max_new_tokens": 4, **prompts(2)}
    output = generate(model, streamer=streamer, do_sample=do_sample, **options)
    assert output.dead.tolist() == [True, False]
    assert torch.equal(torch.cat(streamer.parts, dim=1), output.sequences)
    assert streamer.ends == 1
    with pytest.raises(ValueError, match="is dead"):
        generate(model, streamer=streamer, on_dead="raise", **options)
    assert streamer.ends == 2


def test_kill_beams_alone_changes_no_input():
    def predicate(tokens):
        kill = tuple(tokens) in {(1, 7)}
        tokens[:] = 0
        return kill

    ids, scores = torch.tensor([[1, 7], [1, 2]]), torch.ones(2, 2)
    assert KillBeams(predicate)(ids, scores).tolist() == [[-math.inf] * 2, [1, 1]]
    assert (ids.tolist(), scores.tolist()) == ([[1, 7], [1, 2]], [[1, 1]] * 2)
