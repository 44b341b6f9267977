"""The Triton kernels, as far as they can be checked without a GPU."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from sampled import exhaustive

pytestmark = pytest.mark.skipif(
    not (find_spec("triton") and find_spec("torch")), reason="triton or torch is not installed"
)

INTERPRETED = {"TRITON_INTERPRET": "1", "NANPROOF_KERNELS": "triton"}
ROOT = Path(__file__).parents[2]
CARD = """
        import torch, nanproof as nf
        from nanproof._backends.torch import self_check, triton
        from nanproof._core.routes import suspended
        from nanproof_conformance._backends.torch import card
        torch.manual_seed(0)
        launches = []
        def execute(launch):
            launches.append(launch)
            card.execute(launch)
"""


@pytest.fixture
def on_the_card(python):
    """Run code with the emulated card at hand, and return its lines."""
    return lambda code: python(CARD + code, NANPROOF_KERNELS="emulated").splitlines()


@pytest.mark.parametrize(
    ("name", "length", "passes", "ratio"),
    [
        ("cross_entropy", 50257, 1, 1.2),
        ("softmax", 131072, 2, 1.2),
        ("entropy_from_logits", 50257, 1, 1.2),
        ("rms_normalize", 1024, 1, 1.2),
        exhaustive("kl_divergence_from_logits", 4096, 1, 2),
    ],
)
def test_the_machine_code_is_lean(on_the_card, name, length, passes, ratio):
    code = f"""
        import sys
        sys.path.insert(0, {str(ROOT)!r})
        from benchmarks.machine_code import estimates
        for _, found in estimates({name!r}, {length}, torch.bfloat16):
            print(found.spilled_bytes, found.load_bits, found.passes, found.ratio)
    """
    forward, backward = ([float(x) for x in line.split()] for line in on_the_card(code))
    assert forward[:3] == [0, 128, passes]
    assert backward[:2] == [0, 128]
    assert max(forward[3], backward[3]) <= ratio


def test_on_ampere_blocks_fill_the_card_and_fit_rocm(on_the_card):
    code = """
        card.install(launches.append, capability=80)
        triton._EMULATED_PROCESSORS, self_check.objection = 132, lambda *_: None
        for shape, axis in [((2**19, 256), 0), ((512, 8192), 1), ((2, 2**21), 1)]:
            launches.clear()
            x = torch.empty(shape, requires_grad=True)
            torch.autograd.grad(nf.logsumexp(x, axis, keepdims=True), x, x.narrow(axis, 0, 1))
            print(max(n.blocks for n in launches), max(n.metadata.num_warps for n in launches))
    """
    for line in on_the_card(code):
        blocks, warps = map(int, line.split())
        assert blocks >= 132
        assert 64 * warps <= 1024


def test_every_binary_that_runs_has_been_checked(on_the_card):
    code = """
        card.install(execute)
        compare, checked = self_check._compare, set()
        def spy(*arguments):
            start = len(launches)
            compare(*arguments)
            checked.update(launch.metadata.hash for launch in launches[start:])
        self_check._compare = spy
        x = torch.rand(8193)
        views = [part.view(8, -1) for part in (x[:8000], x[1:], x[:8192])]
        for y in (*views, x[:600].view(8, 3, 25)):
            nf.softmax(y, 1), nf.sqrt(y)
        print(len({launch.metadata.hash for launch in launches} - checked), triton.failure)
    """
    assert on_the_card(code) == ["0 None"]


@pytest.mark.parametrize("dtype", ["bfloat16", exhaustive("float32")])
def test_one_pass_over_a_row_that_starts_anywhere_is_right(on_the_card, dtype):
    code = f"""
        card.install(execute)
        x = 3 * torch.randn(9, 17001)
        x[1], x[2], x[3, :9000], x[4] = x[1].sort()[0], 0.0, -torch.inf, -torch.inf
        x[5, [0, -1]], x[6, 9000], x[7, 3], x[8, 12000] = 30.0, torch.inf, torch.nan, 1e30
        x, labels = x.to(torch.{dtype}), torch.arange(9) + 9000
        for call in (
            lambda x: nf.entropy_from_logits(x, temperature=2.0),
            lambda x: nf.cross_entropy(x, labels, reduction="none"),
            nf.log_softmax,
        ):
            with nf.record_routes() as routes, nf.checks("off"):
                found = call(x)
            with suspended(), nf.checks("off"):
                exact = call(x.double())
            rtol = 4 * torch.finfo(found.dtype).eps
            torch.testing.assert_close(found.double(), exact, rtol=rtol, atol=1e-37, equal_nan=True)
            print(routes[0].name, routes[0].launches)
    """
    assert on_the_card(code) == ["triton 1"] * 3


def test_a_long_sum_down_a_leading_axis_keeps_its_bound(on_the_card):
    code = """
        card.install(execute)
        x = torch.full((2**14, 16), 0.1)
        print(float((nf.sum(x, axis=0) / x.double().sum(0) - 1).abs().max()), triton.failure)
    """
    error, failure = on_the_card(code)[0].split()
    assert (float(error) < 4 * 2.0**-23, failure) == (True, "None")


def test_the_sampler_draws_the_formulas_stream_in_few_launches(on_the_card):
    code = """
        card.install(execute)
        self_check.objection = lambda *_: None
        by_row = {"top_k": torch.tensor([[0], [1], [7], [290]]), "seed": torch.arange(4)[:, None]}
        by_row["top_p"] = torch.tensor([[0.0], [1.0], [0.61], [0.93]])
        by_row["temperature"] = torch.tensor([[1.0], [0.5], [2.0], [0.0]])
        for shape, options in [
            ((4, 300), by_row),
            ((4, 300), {"seed": 3, "step": 5, "top_k": 50, "top_p": 0.8, "min_p": 0.2}),
            ((1, 40001), {"seed": 1, "temperature": 0.7, "min_p": 0.01}),
        ]:
            x = (2 * torch.randn(shape)).round()  # full of ties
            x[:, ::3] = -torch.inf
            filters = {k: v for k, v in options.items() if k not in ("seed", "step")}
            for call in (
                lambda: nf.sample(x, num_samples=40, **options),
                lambda: nf.filter_logits(x[:, :5000], **filters),
            ):
                launches.clear()
                with nf.record_routes() as routes:
                    found = call()
                with suspended():
                    is_equal = torch.equal(found, call())
                print(is_equal, len(launches) <= 10, *{route.name for route in routes})
    """
    assert on_the_card(code) == ["True True triton"] * 6


def test_the_card_finds_a_stray_access_and_a_need_for_exact_division(on_the_card):
    code = """
        from nanproof._kernels.cuda import launch
        card.install(execute)
        x = torch.rand(64) + 1
        print(0 < (nf.divide_no_nan(x, x.flip(0)) - x / x.flip(0)).abs().max() < 1e-6)
        write = launch.write_source
        launch.write_source = lambda *given: write(*given).replace("< line_rows", "<= line_rows")
        nf.softmax(torch.zeros(3, 5))
        print(triton.failure)
    """
    is_approximate, failure = on_the_card(code)
    assert is_approximate == "tensor(True)"
    assert "outside its buffer" in failure


def test_a_kernel_that_is_wrong_on_masks_under_a_mean_is_switched_off_alone(python):
    code = """
        import torch, nanproof as nf
        from nanproof._kernels.cuda import launch
        write = launch.write_source
        fault = "@triton.jit\\ndef bad_exp(x):\\n    return tl.exp(x) + 0.0 * x\\n"
        launch.write_source = lambda *given: write(*given).replace("tl.exp(v", "bad_exp(v") + fault
        x = torch.rand(40, 7)
        with nf.record_routes() as routes:
            nf.cross_entropy(x, torch.zeros(40, dtype=torch.int64)), nf.sqrt(x)
        print(*[route.name for route in routes])
    """
    assert python(code, **INTERPRETED) == "portable triton"


def test_long_cut_and_interleaved_rows_match_the_formula_in_float64(python):
    code = """
        import torch, nanproof as nf
        from nanproof_conformance._backends.torch.audits import guarded_buffers
        torch.manual_seed(0)
        def run(call, x):
            value = call(x.requires_grad_())
            weights = torch.arange(value.numel()).reshape(value.shape).cos().to(x.dtype)
            return value.double(), torch.autograd.grad(value, x, weights)[0].double()
        for shape, axis in [((4, 20001), 1), ((4, 40003), 1), ((70, 37), 0)]:
            x = 3 * torch.randn(shape).movedim(axis, 1)
            x[1, ::2], x[2], x[3, [7, -1]] = -torch.inf, -torch.inf, torch.inf
            labels = torch.tensor([x.shape[1] - 1, 1, -100, 7] * len(x))[: len(x)]
            calls = [nf.log_softmax, lambda x: nf.cross_entropy(x, labels), nf.softplus]
            calls.append(lambda x: nf.weight_entropy(x.nan_to_num(0, 0, 0), -1))
            calls.append(lambda x: nf.cross_entropy(x[:3], labels[:3]))  # with no overflow
            for call in calls:
                with nf.record_routes() as routes, guarded_buffers():
                    found = run(call, x.clone())
                exact = run(call, x.double())
                torch.testing.assert_close(found, exact, rtol=1e-5, atol=1e-5, equal_nan=True)
                print(*[route.name for route in routes], routes[0].launches)
    """
    printed = [line.rsplit(" ", 1) for line in python(code, **INTERPRETED).splitlines()]
    assert {names for names, _ in printed} == {"triton triton"}
    # A few very long rows are cut, and so take a launch for each round and one to combine it.
    assert [launches for _, launches in printed[::5]] == ["1", "5", "1"]


PLANTED = """
    import warnings, torch, nanproof as nf
    from nanproof._kernels.cuda import launch
    {plant}
    x = torch.randn(40, 7, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught, nf.record_routes() as routes:
        warnings.simplefilter("always")
        for _ in range(2):
            ours, theirs = nf.log_softmax(x), x.log_softmax(-1)
            torch.testing.assert_close(ours, theirs)
            torch.testing.assert_close(*(torch.autograd.grad(y, x, x) for y in (ours, theirs)))
    print(*sorted({{route.name for route in routes if route.reason}}))
    print(*[warning.message for warning in caught if "nanproof" in str(warning.message)], sep="\\n")
"""


def rewritten(old, new, condition="True"):
    return (
        "write = launch.write_source; launch.write_source = lambda program, variant: "
        f"write(program, variant).replace({old!r}, {new!r} if {condition} else {old!r})"
    )


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (rewritten("tl.exp(v", "1.01 * tl.exp(v"), "`log_softmax` did not pass its check"),
        (rewritten("entry < body", "entry < body - 1"), "did not pass its check"),
        # Right on ordinary rows, and wrong at an edge.
        (rewritten('tl.full((1, 1), float("-inf")', 'tl.full((1, 1), float("-9")'), "did not pass"),
        (rewritten("tl.exp(v", "1.1 * tl.exp(v", "len(program.inputs) > 1"), "did not pass"),
        (rewritten("tl.exp(", "tl.no_such_function("), "no_such_function"),
        ("launch.launch_of = None", "not callable"),
    ],
    ids=["value", "mask", "edge", "gradient", "compiler", "import"],
)
def test_a_planted_fault_warns_once_and_takes_a_slower_route(python, plant, message):
    route, warning = python(PLANTED.format(plant=plant), **INTERPRETED).split("\n", 1)
    assert route in ("portable", "formula", "formula portable")
    assert warning.count("nanproof takes a slower route") == 1
    assert message in warning


def test_the_check_runs_once_and_leaves_no_trace(python):
    code = """
        import torch, nanproof as nf
        from unittest import mock
        from triton.runtime.interpreter import GridExecutor as Grid
        from torch.utils.checkpoint import checkpoint
        x, state = torch.ones(3, 5, requires_grad=True), torch.get_rng_state()
        with mock.patch.object(Grid, "__call__", autospec=True, side_effect=Grid.__call__) as spy:
            for rows in (3, 3, 2):
                spy.reset_mock()
                checkpoint(nf.softmax, x[:rows], use_reentrant=False).backward(x[:rows])
                print(spy.call_count)
        print(torch.equal(state, torch.get_rng_state()))
    """
    assert python(code, **INTERPRETED).split() == ["7", "3", "3", "True"]


def test_no_check_runs_during_graph_capture(python):
    code = """
        import torch, nanproof as nf
        from nanproof._backends.torch import self_check
        for capturing in (True, False, True):
            self_check.is_capturing = lambda tensor: capturing
            with nf.record_routes() as routes:
                nf.softmax(torch.zeros(2, 3))
            print(routes[0].name, routes[0].reason)
    """
    printed = [line.strip() for line in python(code, **INTERPRETED).splitlines()]
    assert re.fullmatch("portable .*graph capture", printed[0])
    assert printed[1:] == ["triton", "triton"]


@pytest.mark.skipif(not find_spec("tensorflow"), reason="tensorflow is not installed")
@pytest.mark.parametrize("order", ["triton, tensorflow", "tensorflow, triton"])
def test_triton_and_tensorflow_share_a_process(python, order):
    code = f"""
        import {order}, torch, nanproof as nf
        softmax = tensorflow.function(nf.softmax, jit_compile=True)
        print(softmax(tensorflow.zeros(2)).numpy(), nf.softmax(torch.zeros(2)).numpy())
    """
    assert python(code, **INTERPRETED) == "[0.5 0.5] [0.5 0.5]"
