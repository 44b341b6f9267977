"""Segments and prefixes at lengths that the suite's oracle cannot reach, and their arguments."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nanproof as nf
from frameworks import FRAMEWORKS, normal

MILLION = 10**6


def segment_softmax(x, ids, count):
    weights = np.exp(x.astype(float))
    return weights / np.bincount(ids, weights, count)[ids]


@pytest.mark.parametrize("nodes", [100_000, 2])
def test_a_million_edges(nodes, route):
    fw, x, g = FRAMEWORKS["torch"](), 3 * normal(MILLION), normal(MILLION, seed=1) + 2
    ids = np.random.default_rng(0).integers(nodes, size=MILLION)
    p = segment_softmax(x, ids, nodes)
    assert_allclose(nf.segment_softmax(fw.array(x), ids), p, 1e-5)
    weighted = lambda x: nf.segment_softmax(x, ids, nodes) * fw.array(g)  # noqa: E731
    slope = fw.gradients(weighted, fw.array(x))[0].numpy()
    assert_allclose(slope / p, g - np.bincount(ids, p * g)[ids], atol=2e-5)


@pytest.mark.parametrize("rise", [0, 1e-4])
def test_a_prefix_of_a_million(rise, route):
    fw, x = FRAMEWORKS["torch"](), (normal(MILLION) + rise * np.arange(MILLION)).astype("f4")
    weights = np.exp(x.astype(np.longdouble))
    totals = np.cumsum(weights)
    assert_allclose(nf.logcumsumexp(fw.array(x)), np.log(totals).astype(float), 1e-6, 1e-6)
    slope = weights * np.cumsum(1 / totals[::-1])[::-1]
    assert_allclose(fw.gradients(nf.logcumsumexp, fw.array(x))[0], slope.astype(float), 1e-5)


def test_compiled_code_takes_traced_ids_and_marks_a_bad_one(ad):
    x, ids = normal(70), np.arange(70) % 3
    expected = segment_softmax(x, ids, 3)
    compiled = ad.compile(lambda x, ids: nf.segment_softmax(x, ids, 3))
    assert_allclose(ad.numpy(compiled(ad.array(x), ad.array(ids))), expected, 1e-5)
    ids[5] = 3
    assert_array_equal(np.isnan(ad.numpy(compiled(ad.array(x), ad.array(ids)))), ids == 3)


def test_a_graph_need_not_know_any_size():
    tf = pytest.importorskip("tensorflow")

    @tf.function(input_signature=[tf.TensorSpec([None]), tf.TensorSpec([None], tf.int32)])
    def both(x, ids):
        return nf.segment_logsumexp(x, ids, tf.reduce_max(ids) + 1), nf.logcumsumexp(x)

    for length in (1, 9, 5000):
        x, ids = normal(length), np.arange(length, dtype="int32") % 3
        totals, prefixes = both(x, ids)
        assert_allclose(totals, np.log(np.bincount(ids, np.exp(x))), 1e-5, 1e-6)
        assert_allclose(prefixes, np.logaddexp.accumulate(x.astype(float)), 1e-5, 1e-6)


def test_nothing_to_divide(fw):
    none = fw.array(np.zeros((0, 2)))
    assert nf.segment_softmax(none, np.zeros(0, int)).shape == (0, 2)
    assert_array_equal(fw.numpy(nf.segment_logsumexp(none, [], 3)), np.full((3, 2), -np.inf))
    assert nf.logcumsumexp(none, 0).shape == (0, 2)
    padding = fw.array([np.nan, 1.0])
    assert_array_equal(fw.numpy(nf.segment_softmax(padding, [-1, -7])), [0, 0])
    assert nf.segment_logsumexp(padding, [-1, -7]).shape == (0,)
    assert fw.numpy(nf.logcumsumexp(fw.array(2.0))) == 2


@pytest.mark.parametrize(
    ("ids", "count", "error", "cause"),
    [
        ([0, 1, 2], 2, ValueError, r"value 2 at index 2: .* below num_segments \(2\)"),
        ([0, 0.5, 1], None, ValueError, "value 0.5 at index 1: an id must be a whole number"),
        (np.array([0, 2**63, 1], "uint64"), 2, ValueError, "at index 1"),
        ([0, 1], 2, ValueError, r"`segment_ids` has shape \(2,\)"),
        ([0, 1, 1], 2.0, TypeError, "`num_segments` must be an integer"),
        ([0, 1, 1], -1, ValueError, "`num_segments` must be in"),
    ],
)
def test_bad_ids_are_named(fw, ids, count, error, cause):
    with pytest.raises(error, match=cause):
        nf.segment_softmax(fw.array([1.0, 2.0, 3.0]), ids, count)


def test_compiled_code_needs_the_number_of_segments():
    jax = pytest.importorskip("jax")
    with pytest.raises(ValueError, match="`num_segments` is None, but compiled code"):
        jax.jit(nf.segment_softmax)(np.ones(2), np.arange(2))
    with pytest.raises(TypeError, match="`num_segments` is traced"):
        jax.jit(nf.segment_softmax)(np.ones(2), np.arange(2), 2)


@pytest.mark.parametrize("count", [2, None])
@pytest.mark.parametrize("stray", [0, 2, 10**9, 0.5, np.nan])
def test_an_excluded_entry_may_have_any_id(fw, count, stray):
    x, call = fw.array([1.0, 2.0, np.nan]), ([0, 1, stray], count)
    where = fw.array([True, True, False])
    assert_array_equal(fw.numpy(nf.segment_logsumexp(x, *call, where=where)), [1, 2])
    assert_array_equal(fw.numpy(nf.segment_softmax(x, *call, where=where)), [1, 1, 0])
    assert_array_equal(fw.numpy(nf.segment_log_softmax(x, *call, where=where)), [0, 0, -np.inf])


def test_an_id_is_bad_if_any_of_its_entries_counts(fw):
    where = [[True, True], [False, False], [False, True]]
    with pytest.raises(ValueError, match="value 9 at index 2"):
        nf.segment_softmax(fw.array(np.zeros((3, 2))), [0, 8, 9], 2, where=where)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("on_device", [False, True])
def test_ids_that_are_far_apart_give_what_close_ones_do(fw, seed, on_device):
    rng, spacing = np.random.default_rng(seed), 1000
    x, where, ids = normal(2, 12, seed=seed), rng.random((2, 12)) < 0.8, rng.integers(-1, 6, 12)
    far = np.where(ids == 4, 5 * spacing - 1, ids * spacing)  # 5 is too large, and joins the last
    far, places = fw.array(far) if on_device else far, [0, 1000, 2000, 3000, 4999]
    with nf.checks("off"):
        for function in (nf.segment_softmax, nf.segment_log_softmax):
            found = function(fw.array(x), far, 5 * spacing, axis=1, where=where)
            assert_allclose(fw.numpy(found), function(x, ids, 5, axis=1, where=where), 1e-5, 1e-7)
        found = nf.segment_logsumexp(fw.array(x), far, 5 * spacing, axis=1, where=where)
        expected = np.full((2, 5 * spacing), -np.inf)
        expected[:, places] = nf.segment_logsumexp(x, ids, 5, axis=1, where=where)
    assert_allclose(fw.numpy(found), expected, 1e-5, 1e-7)


def test_the_gradient_with_ids_that_are_far_apart(ad):
    x, ids = normal(6), np.array([4000, 7, 4000, -1, 7, 90])
    totals = lambda x, ids: nf.segment_logsumexp(x, ids, 5000)  # noqa: E731
    expected = np.where(ids < 0, 0, segment_softmax(x, ids % 5000, 5000))
    for function in (totals, ad.compile(totals)):
        (found,) = ad.gradients(lambda x, f=function: f(x, ad.array(ids)), ad.array(x))
        assert_allclose(ad.numpy(found), expected, 1e-5)


@pytest.mark.usefixtures("route")
def test_memory_follows_the_entries_and_not_the_largest_id():
    x = np.zeros(4, "float32")
    nf.segment_softmax(x, [0, 1, 0, 10**4])
    tracemalloc.start()
    found = nf.segment_softmax(x, [0, 1, 0, 2 * 10**8])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.tolist() == [0.5, 1, 0.5, 1]
    assert peak < 10**6


def test_an_exported_program_takes_any_number_of_entries():
    torch = pytest.importorskip("torch")
    forward = {"forward": lambda _, x, ids: nf.segment_softmax(x, ids, 2000)}
    entries, example = torch.export.Dim("entries", min=40, max=1000), torch.arange(50) % 5
    program = torch.export.export(
        type("Edges", (torch.nn.Module,), forward)(),
        (example.float(), example),
        dynamic_shapes=[{0: entries}] * 2,
    )
    assert_allclose(program.module()(torch.zeros(900), torch.arange(900) % 5), 1 / 180, 1e-6)


@pytest.mark.parametrize("name", ["segment_softmax", "segment_log_softmax", "segment_logsumexp"])
@pytest.mark.parametrize("nodes", [2000, 700])
def test_single_numbers_give_the_bits_that_a_column_of_a_table_does(ad, name, nodes):
    """Only single numbers share tiles. Segments are empty, short and long, with NaN as padding."""
    rng, edges = np.random.default_rng(nodes), 20_000
    ids = (rng.random(edges) ** 3 * (nodes + 9)).astype(int) // 2 * 2 - 10
    mask = rng.random(edges) < 0.9
    x = np.where(mask & (ids >= 0), 3 * normal(edges), np.nan).astype("f4")
    x[rng.integers(edges, size=6)] = [np.nan, np.inf, -np.inf] * 2
    g = normal(nodes if name == "segment_logsumexp" else edges, seed=1)

    def results(x, mask, g):
        def call(x):
            return getattr(nf, name)(x, ids, nodes, where=mask)

        slope = ad.gradients(lambda x: call(x) * ad.array(g), ad.array(x))[0]
        return ad.numpy(call(ad.array(x))), ad.numpy(slope)

    tables = results(*(np.stack([a, a], 1) for a in (x, mask, g)))
    for alone, table in zip(results(x, mask, g), tables, strict=True):
        assert_array_equal(alone, table[:, 0])
