"""Torch's own sample inputs give torch's values, dtypes and gradients where those are finite."""

import operator
import subprocess
import sys
import warnings

import pytest

import nanproof as nf

torch = pytest.importorskip("torch")

from nanproof.torch import functional, patched  # noqa: E402

PATCHED = [
    "softmax",
    "log_softmax",
    "logsumexp",
    "nn.functional.softmin",
    "nn.functional.cross_entropy",
    "nn.functional.nll_loss",
    "nn.functional.binary_cross_entropy_with_logits",
    "nn.functional.kl_div",
    "nn.functional.scaled_dot_product_attention",
    "nn.functional.multi_head_attention_forward",
]
OTHERS = [
    "nn.functional.softplus",
    "nn.functional.logsigmoid",
    "nn.functional.normalize",
    "nn.functional.cosine_similarity",
    "linalg.vector_norm",
    "special.entr",
    "logaddexp",
    "xlogy",
    "sqrt",
    "std",
    "var",
    "mean",
    "atan2",
    "logcumsumexp",
]
# In a process of its own, since importing the samples changes torch's global settings.
COLLECT = """
import sys
import torch
from torch.testing._internal.common_methods_invocations import op_db

found = {name: [] for name in sys.argv[2:]}
for info in op_db:
    for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64):
        if info.name in found and info.supports_dtype(dtype, "cpu"):
            torch.manual_seed(0)
            for sample in info.sample_inputs("cpu", dtype, requires_grad=dtype.is_floating_point):
                found[info.name].append((dtype, (sample.input, *sample.args), sample.kwargs))
torch.save(found, sys.argv[1])
"""


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    pytest.importorskip("expecttest")
    path = tmp_path_factory.mktemp("opinfo") / "samples.pt"
    subprocess.run([sys.executable, "-c", COLLECT, path, *PATCHED, *OTHERS], check=True)
    return torch.load(path, weights_only=False)


def outcome(function, args, kwargs):
    """The results, then the gradients of a random combination of them."""
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        result = function(*args, **kwargs)
    results = [r for r in (result if isinstance(result, tuple) else [result]) if r is not None]
    moving = [r for r in results if r.requires_grad]
    inputs = [a for a in (*args, *kwargs.values()) if getattr(a, "requires_grad", False)]
    if not moving:
        return results
    incoming = [torch.randint(-8, 9, r.shape).to(r.dtype) / 8 * r.isfinite() for r in moving]
    return [*results, *torch.autograd.grad(moving, inputs, incoming, materialize_grads=True)]


def with_other_rounding(function):
    """The same call in float64; or, if it already is, on inputs that moved by their rounding."""
    generator = torch.Generator().manual_seed(0)

    def moved(value):
        if not (torch.is_tensor(value) and value.is_floating_point()):
            return value
        if value.dtype != torch.float64:
            return value.double()
        steps = torch.randint(-8, 9, value.shape, generator=generator).double()
        return value * (1 + steps * torch.finfo(torch.float64).eps)

    return lambda *args, **kwargs: function(
        *map(moved, args), **{name: moved(value) for name, value in kwargs.items()}
    )


def assert_agrees(original, function, dtype, args, kwargs):
    """To rounding: within a few eps, and twice what rounding does to torch's own result."""
    expected, actual = outcome(original, args, kwargs), outcome(function, args, kwargs)
    others = outcome(with_other_rounding(original), args, kwargs)
    eps = max(torch.finfo(d).eps for d in (dtype, expected[0].dtype) if d.is_floating_point)
    terms = 1
    if original is torch.nn.functional.multi_head_attention_forward:
        # Its softmax saturates, and torch's gradient is what is left of terms of this size.
        terms = expected[0].detach().abs().nan_to_num(1, 1).max()
    if original is torch.logcumsumexp and args[0].numel():
        # Torch's gradient passes through logarithms that it adds to the input.
        terms = max(1, args[0].detach().abs().max()) if dtype == torch.float64 else 1
    for want, got, other in zip(expected, actual, others, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        finite = want.isfinite() & other.isfinite()
        if finite.any():
            want, got, other = (x.detach()[finite].double() for x in (want, got, other))
            rounding = (4 if dtype.itemsize == 2 else 64) * eps * max(want.abs().max(), terms)
            assert (got - want).abs().max() <= rounding + 2 * (want - other).abs().max()


def is_left_to_torch(name, args, kwargs):
    if name == "linalg.vector_norm":
        return kwargs.get("ord", (*args, 2)[1]) != 2
    if name in ("std", "var"):
        return (kwargs.get("correction") or 0) < 0
    return kwargs.get("p", 2) != 2 or (name == "logaddexp" and not args[0].is_floating_point())


@pytest.mark.usefixtures("formulas")
@pytest.mark.parametrize("name", PATCHED + OTHERS)
def test_functional_agrees_with_torch(samples, name):
    original = operator.attrgetter(name)(torch)
    function = getattr(functional, name.rpartition(".")[2])
    assert samples[name]
    for dtype, args, kwargs in samples[name]:
        if name.endswith("softmax") and len(args) == 3:  # `F.softmax` has its dtype further on
            args, kwargs = args[:2], {"dtype": args[2]}
        with nf.record_routes() as routes:
            assert_agrees(original, function, dtype, args, kwargs)
        is_left = any(route.reason.startswith("left to torch") for route in routes)
        assert routes
        if "attention" not in name:  # which is left to torch unless something is hidden
            assert is_left == is_left_to_torch(name, args, kwargs), (args, kwargs)


@pytest.mark.usefixtures("formulas")
@pytest.mark.parametrize("name", PATCHED)
def test_patched_torch_agrees_with_torch(samples, name):
    original = operator.attrgetter(name)(torch)

    def function(*args, **kwargs):
        with patched():
            return original(*args, **kwargs)

    for dtype, args, kwargs in samples[name]:
        if dtype == torch.float32:
            with nf.record_routes() as routes:
                assert_agrees(original, function, dtype, args, kwargs)
            assert routes
