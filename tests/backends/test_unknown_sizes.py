"""A graph that learns its sizes when it runs gives what an eager call gives, errors included."""

import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nanproof as nf
from frameworks import normal

tf = pytest.importorskip("tensorflow")

# Each argument's kind of values and its right shape.
X, MASK = ("real", (4, 3)), ("mask", (4, 3))
PROBS, BY_ROW = ("share", (4, 3)), ("share", (4, 1))
LOSS = {"class_weight": ("share", (3,)), "sample_weight": ("share", (4,))}
FILTERS = {"top_k": ("index", (4, 1)), "top_p": BY_ROW, "min_p": BY_ROW, "temperature": BY_ROW}
LAYER = {"hidden": ("real", (4, 2)), "weight": ("real", (3, 2)), "bias": ("real", (3,))}
HEADS = {"query": ("real", (4, 3, 2)), "key": ("real", (2, 3, 2)), "value": ("real", (2, 3, 5))}
IDS = {"x": X, "segment_ids": ("index", (4,)), "where": MASK}
UNREDUCED = {"reduction": "none"}
CALLS = [
    ("xlogy", {"x": X, "y": PROBS}, {}),
    ("nan_to_num", {"x": X, "nan": X, "posinf": X, "neginf": X}, {}),
    ("kl_estimate", {"log_p": X, "log_q": X, "where": MASK}, {}),
    ("softmax", {"x": X, "where": MASK, "temperature": BY_ROW}, {}),
    ("logsumexp", {"x": X, "where": MASK, "weights": PROBS}, {"axis": None}),
    ("mean", {"x": X, "where": MASK, "weights": PROBS}, {"axis": 0}),
    ("cosine_similarity", {"a": X, "b": X, "where": MASK}, {}),
    ("logcumsumexp", {"x": X, "where": MASK}, {}),
    ("segment_softmax", IDS, {"num_segments": 2}),
    ("segment_logsumexp", IDS, {"num_segments": 2}),
    ("cross_entropy", {"logits": X, "target": ("index", (4,)), "where": MASK, **LOSS}, {}),
    ("cross_entropy", {"logits": X, "target": ("index", (4, 1)), **LOSS}, {}),
    ("cross_entropy", {"logits": X, "target": PROBS, "temperature": BY_ROW}, UNREDUCED),
    ("nll_loss", {"log_probs": X, "target": ("index", (1, 3))}, {"axis": 0, **UNREDUCED}),
    ("log_prob", {"logits": X, "index": ("index", (4, 1)), "temperature": BY_ROW}, {}),
    (
        "sigmoid_cross_entropy",
        {"logits": X, "target": PROBS, "sample_weight": PROBS, "pos_weight": ("share", (3,))},
        {},
    ),
    (
        "linear_cross_entropy",
        {**LAYER, "target": ("index", (4,)), "sample_weight": ("share", (4,))},
        {},
    ),
    ("linear_log_prob", {**LAYER, "index": ("index", (4, 1)), "temperature": BY_ROW}, {}),
    ("attention", {**HEADS, "where": ("mask", (4, 3, 3)), "bias": ("real", (3, 3))}, {}),
    ("attention", {**HEADS, "seed": ("index", (2,))}, {"causal": True, "dropout": 0.5}),
    ("filter_logits", {"logits": X, "where": MASK, **FILTERS}, {}),
    ("sample", {"logits": X, "seed": ("index", (4, 1)), "step": ("index", (4, 1))}, {}),
    ("sample_probs", {"probs": PROBS, "seed": ("index", (2,))}, {}),
]
_NEED_A_RANK = ("mean", "logcumsumexp", "segment", "linear", "attention", "filter", "sample")


def values(rng, kind, shape):
    if kind == "real":
        return tf.constant(rng.normal(size=shape), tf.float32)
    if kind == "share":
        return tf.constant(rng.uniform(0.1, 0.9, shape), tf.float32)
    return tf.constant(rng.random(shape) < 0.8 if kind == "mask" else rng.integers(0, 2, shape))


def changed_sizes(arguments):
    """The right shapes; then each size as 1 and as too large, in one argument, and in the rest."""
    right = {name: shape for name, (_, shape) in arguments.items()}
    yield right
    for name, shape in right.items():
        for axis, own in enumerate(shape):
            for size in (1, own + 1):
                yield {**right, name: (*shape[:axis], size, *shape[axis + 1 :])}
            shrunk = {key: tuple(1 if n == own else n for n in s) for key, s in right.items()}
            yield {**shrunk, name: shape}


def changed_ranks(arguments):
    right = {name: shape for name, (_, shape) in arguments.items()}
    for name, shape in right.items():
        for other in (shape[1:], shape[:-1], (1, *shape), (*shape, 1), shape[::-1]):
            yield {**right, name: other}


def compare(name, arguments, options, shapes, spec):
    rng = np.random.default_rng(zlib.crc32(name.encode()))

    def eager(arrays):
        with nf.checks("off"):
            return getattr(nf, name)(**arrays, **options)

    specs = {key: spec(values(rng, *pair)) for key, pair in arguments.items()}
    graph, refused = tf.function(eager, [specs], autograph=False), 0
    for tried in shapes:
        arrays = {key: values(rng, kind, tried[key]) for key, (kind, _) in arguments.items()}
        try:
            expected = eager(arrays)
        except ValueError:
            refused += 1
            with pytest.raises(tf.errors.InvalidArgumentError):
                graph(arrays)
        else:
            assert_allclose(graph(arrays), expected, 1e-5, 1e-6, err_msg=str(tried), strict=True)
    assert refused


def unknown_sizes(array):
    return tf.TensorSpec([None] * array.shape.rank, array.dtype)


@pytest.mark.parametrize(("name", "arguments", "options"), CALLS, ids=[c[0] for c in CALLS])
def test_unknown_sizes(name, arguments, options):
    compare(name, arguments, options, changed_sizes(arguments), unknown_sizes)


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        pytest.param(*call, id=call[0])
        for call in CALLS
        if not call[0].startswith(_NEED_A_RANK) and call[1].get("target") is None
    ]
    + [("standardize", {"x": X, "eps": ("share", ())}, {})],
)
def test_unknown_ranks(name, arguments, options):
    shapes = [*changed_sizes(arguments), *changed_ranks(arguments)]
    compare(name, arguments, options, shapes, lambda array: tf.TensorSpec(None, array.dtype))


def test_labels_of_unknown_rank_are_not_reshaped_to_fit():
    specs = [tf.TensorSpec(None), tf.TensorSpec(None, tf.int32)]
    graph, logits = tf.function(nf.cross_entropy, specs), tf.zeros((2, 3, 5))
    assert_allclose(graph(logits, tf.zeros((2, 3), tf.int32)), np.log(5), 1e-6)
    with pytest.raises(tf.errors.InvalidArgumentError, match="`target` has the wrong shape"):
        graph(logits, tf.zeros((3, 2), tf.int32))


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("bad", [0, 3, -1])
def test_a_column_of_labels_with_every_option(dtype, reduction, bad):
    logits = tf.constant(normal(6, 3))
    labels = tf.constant([[2], [-100], [1], [0], [bad], [7]], dtype)
    options = {
        "where": np.array([[1, 1, 1]] * 3 + [[1, 0, 1]] * 2 + [[0, 0, 0]]),
        "class_weight": [0.5, 0.0, 2.0],
        "sample_weight": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
        "label_smoothing": 0.1,
        "reduction": reduction,
    }

    def step(logits, labels):
        with tf.GradientTape() as tape, nf.checks("off"):
            tape.watch(logits)
            loss = nf.cross_entropy(logits, labels, **options)
        return loss, tape.gradient(loss, logits)

    graph = tf.function(step, [unknown_sizes(logits), unknown_sizes(labels)], autograph=False)
    for found, expected in zip(graph(logits, labels), step(logits, labels), strict=True):
        assert_allclose(found, expected, 1e-5, 1e-7)


SPECS = [tf.TensorSpec([None, 3]), tf.TensorSpec([None], tf.int32)]


def in_a_session(logits, labels):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        holders = [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in SPECS]
        feed = dict(zip(holders, (logits, labels), strict=True))
        return session.run(nf.cross_entropy(*holders), feed)


def saved_and_then_compiled(path):
    model = tf.Module()
    model.loss = tf.function(nf.cross_entropy, SPECS)
    tf.saved_model.save(model, path)
    loaded = tf.saved_model.load(path)
    return tf.function(lambda *arrays: loaded.loss(*arrays), jit_compile=True)


@pytest.mark.parametrize("kind", ["function", "xla", "session", "saved"])
def test_every_kind_of_graph_names_the_argument(kind, tmp_path):
    graph = {
        "function": lambda: tf.function(nf.cross_entropy, SPECS),
        "xla": lambda: tf.function(nf.cross_entropy, SPECS, jit_compile=True),
        "session": lambda: in_a_session,
        "saved": lambda: saved_and_then_compiled(tmp_path),
    }[kind]()
    logits = np.zeros((5, 3), "float32")
    assert_allclose(graph(logits, np.zeros(5, "int32")), np.log(3), 1e-6)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"target.+has.the.wrong.shape"):
        graph(logits, np.zeros(1, "int32"))


def test_a_size_that_xla_learns_from_the_values_passes():
    @tf.function(jit_compile=True, autograph=False)
    def loss(logits, labels):
        kept = labels >= 0
        return nf.log_prob(tf.boolean_mask(logits, kept), tf.boolean_mask(labels, kept))

    assert_allclose(loss(tf.zeros((3, 2)), tf.constant([0, -1, 1])), [-np.log(2)] * 2, 1e-6)


def test_labels_on_the_host_are_checked_against_an_unknown_batch():
    graph = tf.function(lambda x: nf.cross_entropy(x, [0]), SPECS[:1])
    with pytest.raises(tf.errors.InvalidArgumentError, match="`target` has the wrong shape"):
        graph(tf.zeros((5, 3)))
