import argparse
import array
import collections
import dataclasses
import functools
import itertools
import types
from decimal import Decimal
from inspect import signature
from math import inf, nan
from pathlib import Path

import mpmath
import numpy as np
import pytest

import nanproof as nf
from nanproof import check_finite
from nanproof_conformance._records import RECORDS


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


def test_a_donated_jax_array_is_refused():
    jax = pytest.importorskip("jax")
    weights = jax.numpy.full(3, nan)
    jax.jit(lambda x: x + 1, donate_argnums=0)(weights)
    with pytest.raises(TypeError, match=r"tree\['w'\] has been donated"):
        check_finite({"w": weights})


@pytest.mark.parametrize("name", ["dask.array", "array_api_strict"])
def test_other_array_libraries(name):
    assert "1 NaN" in complaints([pytest.importorskip(name).asarray([1.0, nan])])[1]


def test_what_cannot_be_checked_is_refused():
    with pytest.raises(TypeError, match="tree has type object"):
        check_finite(object())


class Box:
    def __init__(self, held):
        self.held, self.owner = held, self


class Slotted:
    __slots__ = ("empty", "held")

    def __init__(self, held):
        self.held = held


def object_array(x):
    array = np.empty((1, 2), object)
    array[0, 0], array[0, 1] = "text", x
    return array


HOLDERS = {
    "[0]": lambda x: (item for item in [x]),
    "[1]": lambda x: collections.deque([0.0, x]),
    "[2]": lambda x: collections.UserList([None, "text", x]),
    ".x": lambda x: types.SimpleNamespace(x=x),
    ".rate": lambda x: argparse.Namespace(rate=x),
    ".held": Box,
    ".held[0]": lambda x: Slotted([x]),
    ".args[0]": lambda x: functools.partial(print, x),
    "[0, 1]": object_array,
}


def test_a_nan_is_found_in_any_nesting_of_holders():
    rng = np.random.default_rng(0)
    for _ in range(200):
        steps = [str(step) for step in rng.choice(list(HOLDERS), rng.integers(1, 6))]
        if "[0]" in steps:  # an object's iterator is refused, which the next test shows
            steps = [step for step in steps if "held" not in step and step != ".rate"]
        good, bad = np.ones(2), np.array([1.0, nan])
        for step in reversed(steps):
            good, bad = HOLDERS[step](good), HOLDERS[step](bad)
        check_finite(good)
        assert [line.split(":")[0] for line in complaints(bad)[1:]] == ["".join(steps)]


def test_an_iterator_that_an_object_owns_is_refused_and_not_used_up():
    box = Box(iter([1.0]))
    with pytest.raises(TypeError, match=r"tree\[0\]\.held has type list_iterator"):
        check_finite([box])
    assert list(box.held) == [1.0]
    with pytest.raises(TypeError, match=r"tree\['steps'\] is an iterator that did not end"):
        check_finite({"steps": itertools.count()})


def test_structured_arrays_sets_and_other_numbers():
    records = np.array([(1, (0.0, inf))], [("id", "i4"), ("point", [("x", "f4"), ("y", "f4")])])
    assert complaints(records)[1].startswith("['point']['y']: 0 NaN, 1 +inf")
    assert complaints(records[0])[1].startswith("['point']['y']: 0 NaN, 1 +inf")
    for bad in ({nan}, array.array("d", [nan]), Decimal("nan"), mpmath.nan):
        assert "1 NaN" in complaints([bad])[1]
    check_finite([Decimal("1e999"), mpmath.mpf("1e999"), range(10**12), Path("a"), np.dtype("f4")])


def test_pandas_and_xarray():
    pd, xr = pytest.importorskip("pandas"), pytest.importorskip("xarray")
    table = pd.DataFrame({"name": ["a", "b"], "x": [1.0, 2.0], "n": pd.array([1, 2], "Int64")})
    check_finite(table)
    table.loc[1, ["x", "n"]] = None
    assert [line.split(":")[0] for line in complaints(table)[1:]] == ["['x']", "['n']"]
    assert complaints(xr.Dataset({"t": ("i", [0.0, nan])}))[1].startswith("['t']: 1 NaN")


def test_torch_gradients_attributes_and_optimizers():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))
    adam = torch.optim.Adam(model.parameters())
    model(torch.ones(1)).backward()
    adam.step()
    check_finite([model, adam, torch.optim.lr_scheduler.StepLR(adam, 1), torch.float16])
    model[0].weight.grad.fill_(nan)
    model[0].cache = [torch.tensor(nan)]
    adam.state[model[0].weight]["exp_avg_sq"].fill_(inf)
    assert [line.split(":")[0] for line in complaints([model, adam])[1:]] == [
        "[0].0.weight.grad",
        "[0].0.cache[0]",
        "[1].state[0]['exp_avg_sq']",
    ]
    with pytest.raises(TypeError, match=r"tree\['w'\] is on the meta device"):
        check_finite({"w": torch.empty(2, device="meta")})


def test_a_keras_optimizer():
    keras = pytest.importorskip("keras")
    adam = keras.optimizers.Adam(name="adam")
    adam.build([keras.Variable([1.0], name="w")])
    check_finite(adam)
    adam.variables[-1].assign([nan])
    assert complaints(adam)[1].startswith(".adam/w_velocity: 1 NaN")


def test_tf_function_gets_the_error_and_no_warning(caplog):
    tf = pytest.importorskip("tensorflow")

    @tf.function
    def step(x):
        check_finite({"x": x})

    with pytest.raises(TypeError, match=r"tree\['x'\] is being traced"):
        step(tf.ones(1))
    assert not caplog.records


def cyclic_list():
    cycle = []
    cycle += [cycle, cycle]
    return cycle


def deep_list():
    return functools.reduce(lambda inner, _: [inner], range(5000), [1.0])


def test_a_cyclic_or_deep_tree_is_refused():
    with pytest.raises(TypeError, match=r"tree\['a'\]\[0\] .* cyclic"):
        check_finite({"a": cyclic_list()})
    with pytest.raises(TypeError, match="too deep"):
        check_finite(deep_list())
    shared = [1.0]
    check_finite([shared, shared])
    with pytest.raises(ValueError, match="not finite") as caught:
        check_finite([nan, cyclic_list()])
    assert "cyclic" in caught.value.__notes__[0]


@pytest.mark.parametrize("make", [cyclic_list, deep_list])
def test_every_function_refuses_a_cyclic_or_deep_list(make):
    for name in RECORDS:
        function = getattr(nf, name)
        required = [p for p in signature(function).parameters.values() if p.default is p.empty]
        arguments = [np.exp if p.name == "fn" else make() for p in required]
        with pytest.raises(TypeError, match="cyclic, or nested more than 64 deep"):
            function(*arguments)
    with pytest.raises(TypeError, match=r"`x\[0\].*(cyclic|too deep)"):
        nf.explain(lambda x: x, make())
