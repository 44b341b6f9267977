"""Losses and divergences against other libraries, in low precision, and on bad values."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nanproof as nf
from frameworks import FRAMEWORKS, normal

REDUCTIONS = ("mean", "sum", "none")
CLASS_WEIGHT = np.array([0.5, 1.0, 2.0, 0.25, 1.5], "float32")


def assert_agrees_with_torch(fw, ours, theirs, x, **arrays):
    """Both take `x`, then `arrays` by name. Compares the value, and the gradient by `x`."""
    found = []
    for framework, function in ((fw, ours), (FRAMEWORKS["torch"](), theirs)):
        own = {k: v if v is None else framework.array(v) for k, v in arrays.items()}

        def bound(x, function=function, own=own):
            return function(x, **own)

        results = [bound(framework.array(x))]
        if fw.name != "numpy":
            results += framework.gradients(bound, framework.array(x))
        found.append([framework.numpy(result) for result in results])
    for mine, reference in zip(*found, strict=True):
        assert_allclose(mine, reference, 1e-5, 1e-6, strict=True)


@pytest.fixture
def functional():
    return pytest.importorskip("torch").nn.functional


def labels_with_gaps(*shape):
    labels = np.random.default_rng(1).integers(5, size=shape)
    labels.flat[::4] = -100
    return labels


@pytest.mark.parametrize("soft", [False, True], ids=["indices", "probabilities"])
@pytest.mark.parametrize("shape", [(6, 5), (2, 5, 3, 4)], ids=str)
def test_cross_entropy_agrees_with_torch(fw, functional, shape, soft):
    target = (
        nf.softmax(normal(*shape, seed=1), 1) if soft else labels_with_gaps(shape[0], *shape[2:])
    )
    for weight, smoothing, reduction in itertools.product(
        (None, CLASS_WEIGHT), (0.0, 0.2), REDUCTIONS
    ):
        if soft and weight is not None and reduction == "mean":
            continue  # torch divides by the number of rows, and we by their weight
        options = {"label_smoothing": smoothing, "reduction": reduction}
        assert_agrees_with_torch(
            fw,
            lambda x, t, w, o=options: nf.cross_entropy(x, t, 1, class_weight=w, **o),
            lambda x, t, w, o=options: functional.cross_entropy(x, t, w, **o),
            normal(*shape),
            t=target,
            w=weight,
        )


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("weight", [None, CLASS_WEIGHT], ids=["plain", "weighted"])
def test_nll_loss_agrees_with_torch(fw, functional, weight, reduction):
    options = {"ignore_index": 3, "reduction": reduction}
    assert_agrees_with_torch(
        fw,
        lambda x, t, w: nf.nll_loss(x, t, 1, class_weight=w, **options),
        lambda x, t, w: functional.nll_loss(x, t, w, **options),
        normal(2, 5, 3, 4),
        t=np.abs(labels_with_gaps(2, 3, 4)) % 5,
        w=weight,
    )


@pytest.mark.parametrize(
    ("weighted", "reduction"), [*((False, r) for r in REDUCTIONS), (True, "sum"), (True, "none")]
)
def test_sigmoid_cross_entropy_agrees_with_torch(fw, functional, weighted, reduction):
    assert_agrees_with_torch(
        fw,
        lambda x, t, w: nf.sigmoid_cross_entropy(x, t, sample_weight=w, reduction=reduction),
        lambda x, t, w: functional.binary_cross_entropy_with_logits(x, t, w, reduction=reduction),
        4 * normal(6, 5),
        t=np.clip(normal(6, 5, seed=1), 0, 1),
        w=CLASS_WEIGHT[None] if weighted else None,
    )


def test_losses_agree_with_optax():
    optax, fw = pytest.importorskip("optax").losses, FRAMEWORKS["jax"]()
    x, labels = fw.array(normal(6, 5)), fw.array([0, 4, 2, 2, 1, 3])
    probs = fw.module.nn.softmax(fw.array(normal(6, 5, seed=1)))
    for ours, theirs, target in [
        (nf.cross_entropy, optax.softmax_cross_entropy_with_integer_labels, labels),
        (nf.cross_entropy, optax.softmax_cross_entropy, probs),
        (nf.sigmoid_cross_entropy, optax.sigmoid_binary_cross_entropy, probs),
    ]:
        pair = (
            lambda x, f=ours, t=target: f(x, t, reduction="none"),
            lambda x, f=theirs, t=target: f(x, t),
        )
        assert_allclose(*(f(x) for f in pair), 1e-5)
        assert_allclose(*(fw.gradients(f, x) for f in pair), 1e-5, 1e-7)


def test_kl_divergence_agrees_with_scipy(fw):
    special = pytest.importorskip("scipy.special")
    p, q = (special.softmax(normal(6, 5, seed=seed), -1) for seed in (0, 1))
    p[0, 0] = q[1, 1] = p[2, 2] = q[2, 2] = 0
    expected = special.rel_entr(p.astype(float), q).sum(-1)
    assert_allclose(fw.numpy(nf.kl_divergence(fw.array(p), fw.array(q))), expected, 1e-5)


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("distance", [0.3, 0.01, 0.001])
def test_kl_between_close_bfloat16_rows(fw, distance):
    special, base = pytest.importorskip("scipy.special"), 2 * normal(2, 50_000)
    p, q = (fw.array(x, "bfloat16") for x in (base, base + distance * normal(2, 50_000, seed=1)))
    exact = special.rel_entr(*(special.softmax(fw.numpy(x).astype(float), -1) for x in (p, q)))
    assert_allclose(fw.numpy(nf.kl_divergence_from_logits(p, q)), exact.sum(-1), 0.005)


def test_a_float16_mean_over_many_pixels(fw):
    loss = nf.cross_entropy(
        fw.array(np.zeros((1, 4, 300, 300)), "float16"), np.ones((1, 300, 300)), 1
    )
    assert_allclose(fw.numpy(loss), np.log(4), 1e-5)


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gradients_stay_finite_at_loss_scale_65536(ad, dtype):
    x = ad.array([[0, -np.inf, -200], [-np.inf] * 3, [1e30, 0, -1e30], [1, 2, 3]], dtype)
    target = ad.array([[1.0, 0, 0], [0, 0, 0], [0, 1, 0], [0, 0.5, 0.5]], dtype)
    for loss in (
        lambda x: nf.cross_entropy(x, target),
        lambda x: nf.nll_loss(nf.log_softmax(x), [2, -100, 1, 0]),
        lambda x: nf.sigmoid_cross_entropy(x, target),
        lambda x: nf.kl_divergence_from_logits(x, x * 0.5),
        lambda x: nf.entropy(nf.softmax(x)),
        nf.entropy_from_logits,
    ):
        (gradient,) = ad.gradients(lambda x, loss=loss: 65536 * loss(x), x)
        assert np.isfinite(ad.numpy(gradient)).all()
        assert ad.numpy(gradient).any()


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize(
    ("dtype", "scale", "steps"),
    [("bfloat16", 65536.0, True), ("float16", 16.0, True), ("float16", 2.0**24, False)],
)
def test_grad_scaler_skips_a_step_only_on_overflow(dtype, scale, steps):
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.tensor(normal(3, 4)))
    optimizer, scaler = torch.optim.SGD([weight], 0.1), torch.amp.GradScaler("cpu", scale)
    with torch.autocast("cpu", getattr(torch, dtype)):
        logits = torch.tensor(normal(2, 3, seed=1)) @ weight
        loss = nf.cross_entropy(logits, [0, 3], where=[True, False, True, True])
    assert (logits.dtype, loss.dtype) == (getattr(torch, dtype), torch.float32)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert bool(weight.grad.isfinite().all()) == steps
    assert np.array_equal(weight.detach(), normal(3, 4)) != steps


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": [[0, 1], [3, 7]]}, r"`target` has the value 3 at index \(1, 0\).*\[0, 3\)"),
        ({"target": [[0, -1], [0, 0]]}, r"`target` has the value -1 at index \(0, 1\)"),
        ({"target": [[0, 0], [0, 1.5]]}, r"`target` has the value 1.5 at index \(1, 1\).*whole"),
        ({"target": [[0, 0], [np.nan, 1]]}, "`target` has the value nan"),
        ({"target": np.array([[0, 2**32], [0, 0]])}, "`target` has the value 4294967296"),
        ({"target": -np.ones((2, 2, 3))}, r"`target` has the value -1 at index \(0, 0, 0\)"),
        ({"class_weight": [1, 1, -2]}, "`class_weight` has the value -2 at index 2"),
        ({"sample_weight": [[1, 1], [1, -1]]}, r"`sample_weight` .* -1 at index \(1, 1\)"),
    ],
)
@pytest.mark.parametrize("loss", [nf.cross_entropy, nf.nll_loss])
def test_a_bad_value_is_named(fw, loss, options, message):
    with pytest.raises(ValueError, match=message):
        loss(fw.array(np.zeros((2, 2, 3))), **{"target": [[0, 1], [1, 0]], **options})


def test_a_real_nan_is_returned_and_not_raised(fw):
    losses = nf.cross_entropy(fw.array([[np.nan, 0], [0, 0]]), [1, 1], reduction="none")
    assert_allclose(fw.numpy(losses), [np.nan, np.log(2)], 1e-6)


def test_checks_can_be_turned_off_and_come_back(fw):
    x = fw.array(np.zeros((2, 2)))
    with nf.checks("off"):
        losses = nf.cross_entropy(x, [9, 1], reduction="none")
    assert_allclose(fw.numpy(losses), [np.nan, np.log(2)], 1e-6)
    with pytest.raises(ValueError, match="`target`"):
        nf.cross_entropy(x, [9, 1])


def test_an_unknown_mode_of_checks_is_refused():
    with pytest.raises(ValueError, match=r"`mode`.*'never'"):
        nf.checks("never")


@pytest.mark.parametrize("loss", [nf.cross_entropy, nf.nll_loss])
def test_compiled_code_gives_nan_for_the_row_of_a_bad_label_alone(ad, loss):
    # Large enough for the kernels under jax.jit.
    x, labels = ad.array(normal(5, 4096)), ad.array([4096, 1, -1, -100, 2**31 - 1])
    losses = ad.numpy(ad.compile(lambda x, t: loss(x, t, reduction="none"))(x, labels))
    assert_array_equal(np.isnan(losses), [True, False, True, False, True])
    assert losses[3] == 0


def test_checks_always_asserts_in_the_graph(ad):
    def loss(x, labels):
        return nf.cross_entropy(x, labels)

    if ad.name == "jax":
        checked = pytest.importorskip("jax.experimental.checkify").checkify(ad.compile(loss))

        def run(*arrays):
            error, result = checked(*arrays)
            error.throw()
            return result
    else:
        run = ad.compile(loss) if ad.name == "torch" else ad.module.function(loss)
    x = ad.array(np.zeros((2, 2)))
    with nf.checks("always"):
        assert_allclose(ad.numpy(run(x, ad.array([0, 1]))), np.log(2), 1e-6)
        with pytest.raises(Exception, match="`target` has a bad value"):
            run(x, ad.array([0, 2]))


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("size", [1e38, 1e-37])
@pytest.mark.parametrize("scaled", ["sample_weight", "class_weight", "both"])
@pytest.mark.parametrize("kind", ["indices", "smoothed", "probabilities", "binary"])
def test_a_mean_does_not_depend_on_the_size_of_the_weights(fw, kind, scaled, size):
    x, by_row = 3 * normal(6, 5), np.array([1, 2, 0, 3, 1, 0.5], "f4")
    logs, labels = x - np.log(np.exp(x.astype(float)).sum(-1, keepdims=True)), np.arange(6) % 5
    probs = np.eye(5)[labels] if kind != "probabilities" else np.full((6, 5), 0.2)
    options = {"sample_weight": by_row * (1 if scaled == "class_weight" else np.float32(size))}
    if kind == "binary":
        expected = np.average((np.logaddexp(0, x) - x * probs).mean(-1), weights=by_row)
        weights = options["sample_weight"][:, None]
        loss = nf.sigmoid_cross_entropy(fw.array(x), probs, sample_weight=weights)
    else:
        smoothing = 0.25 * (kind == "smoothed")
        terms = -(((1 - smoothing) * probs + smoothing / 5) * logs) @ CLASS_WEIGHT
        expected = terms @ by_row / (probs @ CLASS_WEIGHT @ by_row)
        options["class_weight"] = CLASS_WEIGHT * (
            1 if scaled == "sample_weight" else np.float32(size)
        )
        target = probs if kind == "probabilities" else labels
        loss = nf.cross_entropy(fw.array(x), target, label_smoothing=smoothing, **options)
    assert_allclose(fw.numpy(loss), expected, 2e-6)
