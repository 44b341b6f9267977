import collections
import dataclasses
from math import inf, nan

import numpy as np
import pytest

from nanproof import check_finite


def complaints(tree):
    with pytest.raises(ValueError, match="not finite") as caught:
        check_finite(tree)
    return [line.strip() for line in str(caught.value).splitlines()]


def test_each_bad_leaf_is_listed(any_ops):
    tree = {
        "encoder": [any_ops.array([1.0]), (any_ops.array([[1.0, -inf, nan], [nan, inf, -inf]]),)],
        "steps": any_ops.array([1, 2]),
        3: any_ops.array(nan),
        "rate": inf,
    }
    assert complaints(tree) == [
        "3 leaves are not finite:",
        "['encoder'][1][0]: 2 NaN, 1 +inf, 2 -inf in shape (2, 3), first at index (0, 1)",
        "[3]: 1 NaN, 0 +inf, 0 -inf",
        "['rate']: 0 NaN, 1 +inf, 0 -inf",
    ]


def test_a_finite_tree_passes(any_ops):
    huge = any_ops.array([3e38, 3e38, 3e38])  # its sum is not finite
    empty = any_ops.array(np.zeros((0, 2)))
    assert (
        check_finite({"a": (huge, empty, None, "text", 10**400, True, object()), "b": {}}) is None
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(ops, dtype):
    check_finite(ops.cast(ops.array([6e4, 6e4]), getattr(ops, dtype)))
    bad = ops.cast(ops.array([1.0, nan]), getattr(ops, dtype))
    assert (
        complaints(bad)[1] == "the value: 1 NaN, 0 +inf, 0 -inf in shape (2,), first at index (1,)"
    )


def test_one_bad_entry_anywhere_in_a_large_array(any_ops):
    rng = np.random.default_rng(0)
    for bad in (nan, inf, -inf):
        values = rng.normal(size=(70, 90))
        index = tuple(int(i) for i in rng.integers(70, size=2))
        values[index] = bad
        assert complaints([any_ops.array(values)])[1].endswith(f"first at index {index}")


def test_records_views_iterators_and_cycles():
    @dataclasses.dataclass
    class State:
        moments: object

    Moments = collections.namedtuple("Moments", "mean variance")
    assert complaints(State(Moments(0.0, np.float32(nan))))[1].startswith(".moments.variance:")
    assert complaints({"a": 1.0, "b": nan}.values())[1].startswith("[1]:")
    assert complaints(iter([complex(0, nan)]))[1].startswith("[0]: 1 NaN")
    cycle = [nan]
    cycle.append(cycle)
    assert len(complaints(cycle)) == 2


def test_torch_models_state_dicts_and_sparse_tensors():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    check_finite([model, model.state_dict(), torch.optim.Adam(model.parameters()).state_dict()])
    model[0].weight.data[1, 0] = nan
    model[1].running_var[0] = inf
    paths = [line.split(":")[0] for line in complaints([model, model.state_dict()])[1:]]
    assert paths == ["[0].0.weight", "[0].1.running_var", "[1]['0.weight']", "[1]['1.running_var']"]
    assert len(complaints(model.parameters())) == 2
    assert "1 NaN" in complaints(torch.tensor([0, nan]).to_sparse())[1]


def test_tensorflow_variables_slices_and_keras_models():
    tf, keras = pytest.importorskip("tensorflow"), pytest.importorskip("keras")
    layer = keras.layers.Dense(1, bias_initializer=keras.initializers.Constant(nan), name="head")
    layer.build((None, 2))
    slices = tf.IndexedSlices(tf.constant([[inf]]), tf.constant([4]))
    found = complaints([tf.Variable(nan), slices, layer, tf.constant("text")])
    assert [line.split(":")[0] for line in found[1:]] == ["[0]", "[1]", "[2].head/bias"]
    with pytest.raises(TypeError, match="being traced"):
        tf.function(check_finite, autograph=False)(tf.ones(1))


def test_jax_keys_pass_and_tracers_are_refused():
    jax = pytest.importorskip("jax")
    check_finite({"key": jax.random.key(0)})
    with pytest.raises(TypeError, match=r"tree\['w'\] is being traced"):
        jax.jit(check_finite)({"w": 1.0})


@pytest.mark.parametrize("name", ["dask.array", "array_api_strict"])
def test_other_array_libraries(name):
    assert "1 NaN" in complaints([pytest.importorskip(name).asarray([1.0, nan])])[1]


def test_what_cannot_be_checked_is_refused():
    with pytest.raises(TypeError, match="tree has type object"):
        check_finite(object())
