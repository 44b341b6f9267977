"""Where a float16 activation overflows, a step is as loud with nanproof as it is without."""

import copy
import functools
import math
import random

import numpy as np
import pytest

import nanproof as nf


def torch_step(model, tokens, place, loss_of):
    """Whether the loss, and whether a gradient, is not finite. `place` is a module and a share."""
    import torch

    def overflow(module, inputs, output):
        factors = torch.ones_like(output)
        factors.view(-1)[int(place[1] * output.numel())] = 6e4
        return output * factors * factors * factors

    model.zero_grad()
    hook = model.get_submodule(place[0]).register_forward_hook(overflow)
    with torch.autocast("cpu", torch.float16):
        loss = loss_of(model, tokens)
    loss.backward()
    hook.remove()
    gradients = [p.grad for p in model.parameters()]
    return not loss.isfinite(), not all(gradient.isfinite().all() for gradient in gradients)


def own_loss(model, tokens):
    return model(tokens, labels=tokens).loss


def fused_loss(model, tokens):
    hidden = model.model(tokens).last_hidden_state[:, :-1]
    return nf.linear_cross_entropy(hidden, model.lm_head.weight, tokens[:, 1:])


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_causal_model(attention):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from nanproof.torch import patch

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 16}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, attn_implementation=attention)
    plain, tokens = transformers.LlamaForCausalLM(config), torch.randint(16, (2, 6))
    ours, rng, loud = copy.deepcopy(plain), random.Random(0), 0
    patch(ours)
    linear = [name for name, part in plain.named_modules() if isinstance(part, torch.nn.Linear)]
    for name in linear * 4:
        place = name, rng.random()
        expected = torch_step(plain, tokens, place, own_loss)
        for loss_of in [own_loss] if name == "lm_head" else [own_loss, fused_loss]:
            found = torch_step(ours, tokens, place, loss_of)
            assert all(map(bool.__ge__, found, expected)), (place, loss_of)
        loud += any(expected)
    assert loud > 2 * len(linear)


def test_scores_that_overflow_do_not_beat_a_causal_mask():
    torch = pytest.importorskip("torch")
    from nanproof.torch import patched

    scores = torch.tensor([[1.0, math.inf], [1.0, 2.0]]).half()
    mask = torch.full((2, 2), torch.finfo(torch.float16).min).triu(1).half()
    with patched():
        weights = (scores + mask).softmax(-1, dtype=torch.float32)
    assert weights.isnan().tolist() == [[True, True], [False, False]]


def test_a_jax_step():
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    jnp, rng = jax.numpy, np.random.default_rng(0)

    def usual_norm(x):
        wide = x.astype("float32")
        return (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)

    def usual_loss(x, labels):
        return optax.softmax_cross_entropy_with_integer_labels(x.astype("float32"), labels).mean()

    theirs = usual_norm, jax.nn.standardize, jax.nn.softmax, usual_loss
    ours = functools.partial(nf.rms_normalize, eps=1e-6), nf.standardize, nf.softmax
    ours += (nf.cross_entropy,)
    inputs, labels = rng.normal(size=(6, 8)).astype("float16"), rng.integers(8, size=6)
    causal = np.tri(6, dtype=bool)

    def loss(weights, factors, functions):
        rms, standardize, softmax, cross_entropy = functions
        weights = weights.astype("float16")
        scaled = [lambda x, f=f: x * f[:, : x.shape[1]] * f[:, : x.shape[1]] for f in factors]
        x = rms(scaled[0](inputs @ weights[0]))
        x = softmax(scaled[1](x @ weights[1] @ x.T), where=causal) @ x
        x = standardize(scaled[2](x @ weights[2]))
        return cross_entropy(scaled[3](x @ weights[3]), labels)

    steps = [
        jax.jit(jax.value_and_grad(functools.partial(loss, functions=f))) for f in (theirs, ours)
    ]
    weights, loud = jnp.asarray(rng.normal(0, 0.3, (4, 8, 8)), "float32"), 0
    for _ in range(60):
        factors = np.ones((4, 6, 8), "float16")
        factors[rng.integers(4), rng.integers(6), rng.integers(6)] = 6e4
        expected, found = (
            not (jnp.isfinite(value) and jnp.isfinite(gradient).all())
            for value, gradient in (step(weights, factors) for step in steps)
        )
        # A score of -inf that is a row's only one looks just like an empty row.
        is_empty_row = factors[1, 0, 0] > 1
        assert found >= expected or is_empty_row, np.argwhere(factors > 1)
        loud += expected
    assert loud > 30
