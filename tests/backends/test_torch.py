"""The fast routes run where they should, and step aside wherever torch must see the operations."""

import contextlib

import numpy as np
import pytest

import nanproof as nf
from frameworks import normal

torch = pytest.importorskip("torch")
assert_close = torch.testing.assert_close

LABELS = torch.tensor([1, 0, 3])
PAIRS = {
    "log_softmax": (nf.log_softmax, lambda x: x.log_softmax(-1)),
    "logsumexp": (nf.logsumexp, lambda x: x.logsumexp(-1)),
    "cross_entropy": (
        lambda x: nf.cross_entropy(x, LABELS),
        lambda x: -x.log_softmax(-1).gather(1, LABELS[:, None]).mean(),
    ),
    "attention": (
        lambda x: nf.attention(x, x, x, scale=1.0),
        lambda x: (x @ x.T).softmax(-1) @ x,
    ),
}


class Subclass(torch.Tensor):
    pass


def leaf(*shape):
    return torch.tensor(normal(*shape or (3, 4), dtype="float64"), requires_grad=True)


def dual(f, x):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


def exported(f, x, strict=False):
    module = type("Module", (torch.nn.Module,), {"forward": lambda _, x: f(x)})()
    program = torch.export.export(module, (x,), strict=strict)
    assert "nanproof" not in str([node.target for node in program.graph.nodes])
    return torch.autograd.grad(program.module()(x), x)


def checkpointed(f, x):
    from torch.utils.checkpoint import checkpoint

    return torch.autograd.grad(checkpoint(f, x, use_reentrant=False), x)


def made_fx(f, x):
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(lambda x: f(x))(x)(2 * x)


def compiled(f):
    torch.compiler.reset()
    return torch.compile(f, backend="aot_eager", fullgraph=True)


TRANSFORMS = {
    "hessian": lambda f, x: torch.autograd.functional.hessian(f, x),
    "vectorised jacobian": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "jacfwd of jacfwd": lambda f, x: torch.func.jacfwd(torch.func.jacfwd(f))(x),
    "func.hessian": lambda f, x: torch.func.hessian(f)(x),
    "dual": dual,
    "export": exported,
    "strict export": lambda f, x: exported(f, x, strict=True),
    "checkpoint": checkpointed,
    "make_fx": made_fx,
    "jit.trace": lambda f, x: torch.jit.trace(f, x)(2 * x),
    "negated view": lambda f, x: f(torch._neg_view(x)),
    "compiled backward": lambda f, x: torch.autograd.grad(compiled(f)(x), x),
    "compiled jvp": lambda f, x: compiled(lambda x: torch.func.jvp(f, (x,), (x,)))(x.detach()),
    "compiled vmap": lambda f, x: compiled(torch.vmap(f))(torch.stack([x, 2 * x]).detach()),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*jit.*:DeprecationWarning")
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", PAIRS)
def test_a_transform_gives_what_it_does_on_torchs_own_operations(name, transform):
    apply = TRANSFORMS[transform]
    assert_close(*(apply(lambda x, f=f: f(x).sin().sum(), leaf()) for f in PAIRS[name]))


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", ["log_softmax", "logsumexp", "cross_entropy"])
def test_a_kernel_runs_forward_and_backward(taken, name, wrap):
    wrap(PAIRS[name][0])(leaf()).sum().backward()
    assert [(r.direction, r.name) for r in taken] == [("forward", "kernel"), ("backward", "kernel")]


def test_a_subclass_and_a_meta_tensor_get_no_kernel(taken):
    assert type(nf.softmax(leaf().as_subclass(Subclass))) is Subclass
    loss = nf.cross_entropy(leaf().to("meta"), LABELS.to("meta"), reduction="none")
    assert (loss.device.type, loss.shape) == ("meta", (3,))
    assert [route.name for route in taken] == ["formula", "portable"]


def test_a_result_can_be_changed_in_place_but_a_saved_input_cannot():
    x = leaf()
    expected = torch.autograd.grad((2 * x.log_softmax(-1)).sum(), x)
    assert_close(torch.autograd.grad(nf.log_softmax(x).mul_(2).sum(), x), expected)
    logits = x.clone()
    result = nf.log_softmax(logits)
    logits.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_graph_is_built_when_gradients_are_off(mode):
    x = leaf()
    with mode():
        result = nf.softmax(x)
    assert not result.requires_grad
    assert_close(result, x.softmax(-1))


def test_the_first_call_of_a_process_can_be_a_compiled_one(python):
    printed = python("""
        import torch, nanproof as nf
        from torch.utils.checkpoint import checkpoint
        x = torch.zeros(1, 2, requires_grad=True)
        step = lambda x: checkpoint(nf.logsumexp, x, use_reentrant=False)
        torch.compile(step, backend="aot_eager", fullgraph=True)(x).backward()
        print(x.grad.tolist())
    """)
    assert printed == "[[0.5, 0.5]]"


def test_the_default_dtype_serves_integers():
    torch.set_default_dtype(torch.float64)
    try:
        assert nf.softmax(torch.tensor([1, 1])).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_other_libraries_that_are_imported_do_not_break_the_graph():
    for name in ("flax.nnx", "jax", "keras", "pandas", "tensorflow", "xarray"):
        pytest.importorskip(name)
    result = compiled(lambda x: nf.softmax(2 * x, where=x < torch.inf))(leaf())
    assert_close(result, (2 * leaf()).softmax(-1))


def test_numpy_options_mix_with_tensors_under_compile():
    mask = np.array([True, False, True, True])
    result = compiled(lambda x: nf.softmax(x, where=mask))(leaf())
    assert_close(result, leaf().masked_fill(~torch.tensor(mask), -torch.inf).softmax(-1))


@pytest.mark.usefixtures("route")
def test_a_teacher_from_inference_mode():
    with torch.inference_mode():
        teacher, mask = leaf().detach().flip(0), torch.ones(4, dtype=torch.bool)
    x = leaf()
    loss = nf.kl_divergence_from_logits(teacher, x, where=mask).sum()
    expected = x.softmax(-1) - teacher.softmax(-1)
    with torch.inference_mode():
        teacher.zero_()  # no version counter would notice
    assert_close(torch.autograd.grad(loss, x)[0], expected)


class Watching(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def flop_counter():
    return pytest.importorskip("torch.utils.flop_counter").FlopCounterMode(display=False)


@pytest.mark.parametrize("covered", ["forward", "backward"])
@pytest.mark.parametrize("mode", [flop_counter, Watching])
@pytest.mark.parametrize("name", PAIRS)
def test_checkpointing_under_a_mode_that_covers_one_pass(name, mode, covered):
    from torch.utils.checkpoint import checkpoint

    x, (ours, theirs) = leaf(), PAIRS[name]
    with mode() if covered == "forward" else contextlib.nullcontext():
        loss = checkpoint(lambda x: ours(x.sin()).sin().sum(), x, use_reentrant=False)
    with mode() if covered == "backward" else contextlib.nullcontext():
        loss.backward()
    assert_close(x.grad, torch.autograd.grad(theirs(x.sin()).sin().sum(), x)[0])


def test_a_default_device_keeps_the_kernels_and_an_unknown_mode_does_not(taken):
    x = leaf()
    with torch.device("meta"):
        nf.cross_entropy(x, LABELS).backward()
    with Watching():
        nf.cross_entropy(x, LABELS)
    assert [route.name for route in taken] == ["kernel", "kernel", "formula"]
    assert_close(x.grad, torch.autograd.grad(PAIRS["cross_entropy"][1](x), x)[0])


def test_a_hook_may_give_saved_tensors_back_with_other_strides():
    x = leaf(3, 200)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.t().contiguous(), lambda t: t.t()):
        loss = nf.sigmoid_cross_entropy(x, torch.full_like(x, 0.25))
    assert_close(torch.autograd.grad(loss, x)[0], (x.sigmoid() - 0.25) / x.numel())


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)], ids=str)
def test_a_compiled_operator_falls_back_on_the_formula(shape, taken):
    x = leaf(*shape)
    compiled(nf.logsumexp)(x).sum().backward()
    assert x.grad.shape == shape
    assert [route.name for route in taken] == ["formula", "formula"]
