"""`patched` and `patch`: what they reach, what they leave alone, and what `remove` restores."""

import contextlib
import copy
import functools
import gc
import inspect
import io
import math
import threading
import types
import weakref
from pathlib import Path

import pytest

import nanproof as nf

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from nanproof.torch import functional, patch, patched  # noqa: E402

PADDING = torch.tensor([[False, False, True], [True, True, True]])


def masked():
    return torch.tensor([[0.0, 0.0], [-math.inf, -math.inf]], requires_grad=True)


def is_patched():
    return not masked().softmax(1).isnan().any()


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, factor=1):
        return self.function(x) * factor


def encoder(dropout=0.0):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True), 2)


SPELLINGS = {
    "function": lambda x: torch.softmax(x, 1),
    "keywords": lambda x: torch.softmax(input=x, dim=1),
    "positional dtype": lambda x: torch.softmax(x, 1, torch.float32),
    "NumPy's keyword": lambda x: x.softmax(axis=1),
    "special": lambda x: torch.special.softmax(x, 1),
    "functional": lambda x: F.softmax(x, dim=1),
    "module": nn.Softmax(1),
    "softmin": lambda x: F.softmin(-x, 1),
    "log function": lambda x: torch.log_softmax(x, 1).exp(),
    "log method": lambda x: x.log_softmax(-1).exp(),
    "log special": lambda x: torch.special.log_softmax(x, 1).exp(),
    "log module": lambda x: nn.functional.log_softmax(x, 1).exp(),
    "logsumexp": lambda x: torch.logsumexp(x, [1], True).exp().expand(2, 2) / 4,
    "logsumexp method": lambda x: x.logsumexp(axis=1, keepdims=True).exp().expand(2, 2) / 4,
    "logsumexp special": lambda x: torch.special.logsumexp(x, 1, True).exp().expand(2, 2) / 4,
}


@pytest.mark.parametrize("spelling", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_follows_the_rules_by_kernels(spelling, taken):
    x = masked()
    with patched():
        y = spelling(x)
        (gradient,) = torch.autograd.grad(y[:, 0].sum(), x)
    assert_close(y, torch.tensor([[0.5, 0.5], [0.0, 0.0]]))
    assert_close(gradient.abs(), torch.tensor([[0.25, 0.25], [0.0, 0.0]]))
    assert [route.name for route in taken] == ["kernel", "kernel"]


def test_our_own_calls_keep_their_kernels(taken):
    with patched(), patched():
        nf.softmax(masked()), functional.softmax(masked(), 1)
    assert [route.name for route in taken] == ["kernel", "kernel"]


def test_other_threads_and_torchs_names_are_untouched():
    seen, names = [], (dict(vars(F)), torch.softmax, torch.Tensor.softmax)
    with patched():
        thread = threading.Thread(target=lambda: seen.append(is_patched()))
        thread.start()
        thread.join()
        assert is_patched()
        assert (dict(vars(F)), torch.softmax, torch.Tensor.softmax) == names
    assert seen == [False]
    assert not is_patched()


def test_an_interrupt_leaves_nothing_behind():
    def interrupt(x):
        raise KeyboardInterrupt

    model = nn.Sequential(Call(interrupt))
    patch(model)
    with pytest.raises(KeyboardInterrupt):
        model(masked())
    assert not is_patched()


@pytest.mark.usefixtures("formulas")
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("autocast", [False, True])
def test_an_encoder_survives_a_fully_padded_row(training, autocast):
    plain, x = encoder(dropout=0.1).train(training), torch.randn(2, 3, 8)
    model = copy.deepcopy(plain)
    patch(model)
    results = []
    for one in (plain, model):
        torch.manual_seed(1)
        # Torch's inference path overlooks the CPU's autocast, so it is no reference for that.
        with_graph = training or (autocast and one is plain)
        with torch.set_grad_enabled(with_graph), torch.autocast("cpu", enabled=autocast):
            results.append(one(x, src_key_padding_mask=PADDING))
    assert results[1].isfinite().all()
    tolerance = {"atol": 2**-5, "rtol": 0} if autocast else {}
    assert_close(results[1][~PADDING], results[0][~PADDING], **tolerance)
    if training:
        results[1].square().sum().backward()
        assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.usefixtures("formulas")
@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("inference", [True, False])
def test_a_query_with_no_key_gives_the_output_bias(need_weights, inference):
    layer, x = nn.MultiheadAttention(8, 2, batch_first=True).eval(), torch.randn(2, 3, 8)
    nn.init.normal_(layer.out_proj.bias)
    attend = functools.partial(layer, x, x, x, PADDING, need_weights)
    with torch.inference_mode(inference):
        expected = attend()[0]
        with patched():
            output, weights = attend()
    assert expected[1].isnan().all() == (need_weights or inference)
    assert_close(output[0], expected[0])
    assert_close(output[1], layer.out_proj.bias.expand(3, 8))
    assert not need_weights or not weights[1].any()


@pytest.mark.usefixtures("formulas")
@pytest.mark.parametrize("need_weights", [True, False])
def test_padded_memory_may_hold_anything(need_weights):
    layer = nn.MultiheadAttention(8, 2, batch_first=True)
    x, memory = torch.randn(2, 4, 8), torch.randn(2, 3, 8)

    def gradients(memory, need_weights):
        output = layer(x, memory, memory, PADDING, need_weights)[0]
        return output, torch.autograd.grad(output.square().sum(), list(layer.parameters()))

    expected = gradients(memory, need_weights=False)
    with patched():
        assert_close(
            gradients(memory.masked_fill(PADDING[..., None], math.nan), need_weights), expected
        )


def halves_squared(x):
    return x.softmax(1).square()


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("how", ["backward inside", "backward outside", "patch", "nested"])
def test_a_checkpoint_recomputes_as_it_computed(reentrant, how, taken):
    once = functools.partial(checkpoint, halves_squared, use_reentrant=reentrant)
    twice = functools.partial(checkpoint, lambda x: once(x) * 1, use_reentrant=not reentrant)
    x, model = masked(), Call(twice if how == "nested" else once)
    if how == "patch":
        patch(model)
    with contextlib.nullcontext() if how == "patch" else patched():
        loss = model(x)[:, 0].sum()
        if how == "backward inside":
            loss.backward()
    if how != "backward inside":
        loss.backward()
    assert x.grad.tolist() == [[0.25, -0.25], [0, 0]]
    assert {route.name for route in taken} == {"kernel"}


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_around_a_patch_is_not_patched_whole(reentrant):
    inner, seen, x = nn.Softmax(1), [], masked()
    patch(inner)

    def function(x):
        seen.append(is_patched())
        return inner(x)

    checkpoint(function, x, use_reentrant=reentrant)[:, 0].sum().backward()
    assert seen == [False, False]
    assert x.grad.tolist() == [[0.25, -0.25], [0, 0]]


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **options)


@pytest.mark.parametrize("how", ["around", "inside", "graph break"])
def test_the_block_works_with_compile(how):
    def function(x):
        with contextlib.nullcontext() if how == "around" else patched():
            if how == "graph break":
                torch._dynamo.graph_break()
            return checkpoint(halves_squared, x, use_reentrant=False)

    x, function = masked(), compiled(function, fullgraph=how != "graph break")
    with patched() if how == "around" else contextlib.nullcontext():
        y = function(x)
    y[:, 0].sum().backward()
    assert x.grad.tolist() == [[0.25, -0.25], [0, 0]]
    assert how != "around" or function(x).isnan().any()
    assert not is_patched()


def test_compiled_code_notices_a_patch_and_its_removal():
    model = nn.Sequential(Call(halves_squared))
    function = compiled(model, fullgraph=True)
    assert function(masked()).isnan().any()
    handle = patch(function)
    assert function(masked()).tolist() == [[0.25, 0.25], [0, 0]]
    handle.remove()
    assert function(masked()).isnan().any()


def test_layers_of_one_kind_share_their_compiled_code():
    layers, graphs = nn.ModuleList(nn.Sequential(nn.Softmax(1)) for _ in range(3)), []
    patch(layers)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    for layer in layers:
        layer.compile(backend=backend, fullgraph=True)
        assert layer(masked()).tolist() == [[0.5, 0.5], [0, 0]]
    assert len(graphs) == 1


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_compiled_encoder_layer_survives_a_fully_padded_row(norm_first):
    activation, causal = ("gelu", torch.ones(3, 3).triu(1).bool()) if norm_first else ("relu", None)
    model = nn.TransformerEncoderLayer(8, 2, 16, 0, activation, 0.1, True, norm_first).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    arguments = torch.randn(2, 3, 8), causal, PADDING
    expected = model(*arguments)  # with a graph, torch avoids its inference path
    with torch.no_grad():
        assert model(*arguments).isnan().any()
        patch(model)
        assert_close(compiled(model, fullgraph=True)(*arguments), expected)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_patched_layer_takes_the_nested_tensor_of_its_encoder():
    model, x = encoder().eval(), torch.randn(2, 3, 8)
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=PADDING)
        patch(model.layers)
        assert_close(model(x, src_key_padding_mask=PADDING), expected)


def test_an_exported_model_keeps_the_rules():
    model = Call(halves_squared)
    patch(model)
    program = torch.export.export(model, (torch.zeros(2, 2),))
    assert program.module()(masked()).tolist() == [[0.25, 0.25], [0, 0]]


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def replicated(model):
    replica = model._replicate_for_data_parallel()
    replica._modules = {name: replicated(part) for name, part in model.named_children()}
    return replica


def shallow(model):
    other = copy.copy(model)
    other._modules = {name: shallow(part) for name, part in model.named_children()}
    return other


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, replicated, shallow])
def test_a_copy_is_patched_and_runs_on_its_own_state(duplicate):
    model = nn.Sequential(Call(halves_squared))
    handle = patch(model)
    other = duplicate(model)
    handle.remove()
    model[0].function = None
    assert other(masked()).tolist() == [[0.25, 0.25], [0, 0]]


def test_a_handle_that_is_copied_with_its_model_serves_the_copy():
    model = Call(halves_squared)
    other, handle = saved_and_loaded((model, patch(model)))
    handle.remove()
    assert other(masked()).isnan().any()
    assert model(masked()).isfinite().all()


def test_remove_restores_everything():
    model = encoder()
    model.layers[0].forward = functools.partial(model.layers[0].forward)
    before = [dict(vars(part)) for part in model.modules()]
    state, signature = model.state_dict(), inspect.signature(model.forward)
    handle = patch(model)
    assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert inspect.signature(model.forward) == signature
    handle.remove()
    handle.remove()
    assert [vars(part) for part in model.modules()] == before


@pytest.mark.parametrize("first", [0, 1])
def test_patches_are_removed_in_any_order(first):
    model = nn.Sequential(Call(halves_squared))
    handles = [patch(model), patch(model[0])]
    handles.pop(first).remove()
    assert model[0](masked()).isfinite().all()
    handles.pop().remove()
    assert model(masked()).isnan().any()


def test_remove_leaves_a_later_wrapper_in_place():
    model = Call(halves_squared)
    handle = patch(model)
    model.forward = functools.partial(model.forward, factor=4)
    assert model(masked()).tolist() == [[1, 1], [0, 0]]
    handle.remove()
    assert_close(model(masked()), torch.tensor([[1, 1], [math.nan] * 2]), equal_nan=True)


def test_a_function_that_is_wrapped_and_bound_again_stays_patched():
    """As accelerate does for mixed precision."""
    model = Call(halves_squared)
    patch(model)
    model.forward = types.MethodType(torch.no_grad()(model.forward.__func__), model)
    assert model(masked()).tolist() == [[0.25, 0.25], [0, 0]]


@pytest.mark.parametrize("duplicate", [lambda x: x, copy.deepcopy, saved_and_loaded, shallow])
def test_a_model_is_freed_at_once_even_if_its_handle_is_kept(duplicate):
    model = nn.Sequential(nn.Linear(2, 2))
    handle = patch(model)
    gc.disable()
    try:
        model = duplicate(model)
        weight = weakref.ref(model[0].weight)
        del model
        assert weight() is None
    finally:
        gc.enable()
    handle.remove()


def test_a_forward_outlives_its_module():
    model = nn.Sequential(Call(halves_squared))
    patch(model)
    forward = model.forward
    del model
    assert forward(masked()).tolist() == [[0.25, 0.25], [0, 0]]


def test_a_parametrized_module_is_copied():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 1, bias=False))
    patch(layer)
    other = copy.deepcopy(layer)
    nn.init.zeros_(other.parametrizations.weight.original0)
    assert other(torch.ones(2)) == 0 != layer(torch.ones(2))


def test_a_model_that_the_first_release_saved_loads_patched():
    path = Path(__file__).with_name("fixtures") / "patched_by_0.1.0.pt"
    model, handle = torch.load(path, weights_only=False)
    copies = [duplicate(model) for duplicate in (copy.deepcopy, saved_and_loaded, shallow)]
    assert model(masked()).tolist() == [[1, 1], [0, 0]]
    handle.remove()
    assert_close(model(masked()), torch.tensor([[1, 1], [math.nan] * 2]), equal_nan=True)
    for other in copies:
        assert other(masked()).tolist() == [[1, 1], [0, 0]]


def test_it_survives_the_wrappers_of_accelerate_in_any_order(python):
    pytest.importorskip("accelerate")
    code = """
        import copy, inspect, itertools, torch
        from accelerate import Accelerator, hooks
        from nanproof.torch import patch

        class Net(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x), torch.full((2,), -torch.inf).softmax(0)

        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
        pairs = [
            (accelerator.prepare, lambda model: accelerator.unwrap_model(model, False)),
            (lambda model: hooks.add_hook_to_module(model, hooks.ModelHook()),
             hooks.remove_hook_from_module),
        ]
        for (wrap, unwrap), is_first in itertools.product(pairs, (True, False)):
            model, x = Net(2, 2), torch.rand(2)
            expected = model(x)[0]
            for step in (patch, wrap) if is_first else (wrap, patch):
                step(model)
            assert list(inspect.signature(model.forward).parameters) == ["x"]
            assert not model(x)[1].any() and not copy.deepcopy(model)(x)[1].any()
            unwrap(model)
            if unwrap is hooks.remove_hook_from_module and not is_first:
                patch(model)  # it puts back the `forward` that it found
            assert torch.equal(model(x)[0], expected) and not model(x)[1].any()
        print("ok")
    """  # in a process of its own, since an Accelerator's precision is global
    assert python(code) == "ok"


def test_patch_names_what_it_cannot_take():
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, got function"):
        patch(halves_squared)
