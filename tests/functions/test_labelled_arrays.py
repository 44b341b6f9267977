"""pandas and xarray arguments: labels have to agree, and plain arrays come back."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nanproof as nf
from frameworks import normal

pd = pytest.importorskip("pandas")
xr = pytest.importorskip("xarray")

ROWS, CLASSES = list("abc"), list("wxyz")
LOGITS = pd.DataFrame(normal(3, 4, dtype="float64"), ROWS, CLASSES)
PROBS = LOGITS.abs()
BY_ROW = pd.Series([0, 3, 1], ROWS)
BY_CLASS = pd.Series([1.0, 2.0, 0.5, 1.0], CLASSES)
SQUARE = xr.DataArray(normal(3, 3, dtype="float64"), {"row": ROWS, "class": ROWS})
KEYS = pd.DataFrame(normal(2, 4, dtype="float64"), ["k", "l"], CLASSES)
ATTENTION = {"query": LOGITS, "key": KEYS, "value": KEYS[["w"]].rename(columns={"w": "out"})}

# The function, arguments whose labels agree, and the one whose first axis is then reversed.
CALLS = {
    "series": (nf.kl_divergence, {"p": BY_CLASS, "q": BY_CLASS / 2}, "q"),
    "frames": (nf.xlogy, {"x": LOGITS, "y": PROBS}, "y"),
    "a series along the columns": (nf.logaddexp, {"x": LOGITS, "y": BY_CLASS}, "y"),
    "where": (nf.softmax, {"x": LOGITS, "where": LOGITS > 0}, "where"),
    "temperature": (nf.softmax, {"x": LOGITS, "temperature": PROBS[["z"]]}, "temperature"),
    "indices": (nf.cross_entropy, {"logits": LOGITS, "target": BY_ROW}, "target"),
    "a column of indices": (
        nf.nll_loss,
        {"log_probs": LOGITS, "target": BY_ROW.to_frame()},
        "target",
    ),
    "classes first": (
        nf.cross_entropy,
        {"logits": LOGITS.T, "target": BY_ROW, "axis": 0},
        "target",
    ),
    "probabilities": (nf.cross_entropy, {"logits": LOGITS, "target": PROBS}, "target"),
    "class weights": (
        nf.cross_entropy,
        {"logits": LOGITS, "target": BY_ROW, "class_weight": BY_CLASS},
        "class_weight",
    ),
    "weights beside plain logits": (
        nf.cross_entropy,
        {
            "logits": LOGITS.to_numpy(),
            "target": BY_ROW,
            "where": BY_CLASS > 0,
            "sample_weight": BY_ROW,
        },
        "sample_weight",
    ),
    "binary targets": (
        nf.sigmoid_cross_entropy,
        {"logits": LOGITS, "target": PROBS / 4},
        "target",
    ),
    "values": (nf.attention, ATTENTION, "value"),
    "a bias": (nf.attention, {**ATTENTION, "bias": LOGITS @ KEYS.T}, "bias"),
    "coordinates": (nf.logaddexp, {"x": SQUARE, "y": SQUARE}, "y"),
    "xarray beside pandas": (nf.logaddexp, {"x": SQUARE, "y": SQUARE.to_pandas()}, "y"),
}


@pytest.mark.parametrize("call", CALLS)
def test_labels_that_agree_give_what_plain_arrays_give(call):
    function, arguments, _ = CALLS[call]
    plain = {k: v.to_numpy() if hasattr(v, "to_numpy") else v for k, v in arguments.items()}
    result, expected = function(**arguments), function(**plain)
    assert type(result) is type(expected)
    assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("call", CALLS)
def test_labels_that_differ_are_refused(call):
    function, arguments, name = CALLS[call]
    with pytest.raises(ValueError, match=rf"labels differ .* `{name}`.*`reindex`"):
        function(**arguments | {name: arguments[name][::-1]})


def test_the_error_names_both_axes():
    with pytest.raises(ValueError, match="the columns of `x` and the columns of `y`"):
        nf.xlogy(LOGITS, PROBS.iloc[:, ::-1])


@pytest.mark.parametrize("other", [SQUARE.T, SQUARE.variable.T, SQUARE[:, 0]])
def test_dimensions_in_another_order_are_refused(other):
    with pytest.raises(ValueError, match=r"dimension '\w+' of `x` is in the place of .* of `y`"):
        nf.logaddexp(SQUARE, other)


def test_what_has_no_labels_is_paired_by_position():
    expected = nf.logaddexp(SQUARE.values, SQUARE.values[::-1])
    assert_array_equal(nf.logaddexp(SQUARE, SQUARE[::-1].drop_vars("row")), expected)
    assert_array_equal(nf.logaddexp(SQUARE, SQUARE.values[::-1]), expected)


@pytest.mark.parametrize("dtype", ["Float64", "Float32", "Int64", {0: "Float64", 1: "Int8"}])
def test_a_missing_number_is_nan(dtype):
    frame = pd.DataFrame([[1, pd.NA], [4, 9]]).astype(dtype)
    assert_array_equal(nf.sqrt(frame), [[1, np.nan], [2, 3]])
    assert_array_equal(nf.sqrt(frame[1]), [np.nan, 3])


def test_a_nullable_mask_has_to_be_whole():
    mask = (LOGITS > 0).astype("boolean")
    assert_array_equal(nf.softmax(LOGITS, where=mask), nf.softmax(LOGITS, where=LOGITS > 0))
    mask.iloc[0, 0] = pd.NA
    with pytest.raises(TypeError, match=r"where.fillna\(False\)"):
        nf.softmax(LOGITS, where=mask)


def test_a_frame_of_text_is_refused():
    with pytest.raises(TypeError, match="does not hold numbers"):
        nf.softmax(LOGITS.astype("Float64").assign(name="text"))


def test_labels_are_checked_beside_a_framework(ad):
    with pytest.raises(ValueError, match="`target` and the index of `sample_weight`"):
        nf.cross_entropy(ad.array(LOGITS), BY_ROW, sample_weight=BY_ROW[::-1])


def test_torch_compile_traces_the_check():
    torch = pytest.importorskip("torch")
    x = torch.ones(3)
    assert torch.compile(nf.xlogy, backend="eager", fullgraph=True)(x, x).tolist() == [0, 0, 0]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("kind", [pd.Series, pd.DataFrame, xr.DataArray])
def test_the_dtype_is_kept(kind, dtype):
    values = normal(3, dtype=dtype)
    assert nf.softmax(kind(values), 0).dtype == nf.logaddexp(1.0, kind(values)).dtype == dtype


def test_dask_inside_xarray_stays_lazy_as_an_operand_and_as_an_option():
    dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")
    values = normal(4, 3)
    x = xr.DataArray(da.from_array(values, chunks=(2, 3)))
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("it was computed")):
        results = nf.mean(x, where=x > -1), nf.mean(values, where=x > -1)
    for result in results:
        assert isinstance(result, da.Array)
        assert np.allclose(result.compute(), values.mean(-1, where=values > -1))
    assert results[0].dtype == "float32"
