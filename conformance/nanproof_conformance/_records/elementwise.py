"""The records of the repair functions and the logarithms."""

from .. import _inputs as inputs
from .._oracle import elementwise, special
from .record import MASKED, PLAIN, Record, Variant

_X = {"x": inputs.REAL}
_XY = {"x": inputs.REAL, "y": inputs.REAL}


RECORDS = (
    Record(
        "replace_nan",
        elementwise.replace_nan,
        "entry",
        {"x": inputs.REAL, "value": inputs.SIGNAL},
    ),
    Record(
        "nan_to_num",
        elementwise.nan_to_num,
        "entry",
        _X,
        (PLAIN, Variant("own values", {"nan": 1.0, "posinf": 9.0, "neginf": -9.0})),
    ),
    Record(
        "apply_where",
        elementwise.log_where,
        "entry",
        _X,
        (Variant("log of the positive", {"fill": -2.0}, (inputs.positive_entries,)),),
        positional=("condition", "x"),
    ),
    Record("multiply_no_nan", elementwise.multiply_no_nan, "entry", _XY),
    Record("divide_no_nan", elementwise.divide_no_nan, "entry", _XY),
    Record("xlogx", elementwise.xlogx, "entry", {"x": inputs.POSITIVE}),
    Record("xlogy", elementwise.xlogy, "entry", {"x": inputs.REAL, "y": inputs.POSITIVE}),
    Record("log1mexp", elementwise.log1mexp, "entry", {"x": inputs.NEGATIVE}),
    Record("softplus", elementwise.softplus, "entry", _X),
    Record("log_sigmoid", elementwise.log_sigmoid, "entry", _X),
    Record("log_softplus", elementwise.log_softplus, "entry", _X),
    Record("inverse_softplus", elementwise.inverse_softplus, "entry", {"x": inputs.POSITIVE}),
    Record("log_cosh", elementwise.log_cosh, "entry", _X),
    Record("logaddexp", elementwise.logaddexp, "entry", _XY),
    Record("logsubexp", elementwise.logsubexp, "entry", _XY),
    Record("log_ndtr", special.log_ndtr, "entry", {"x": inputs.QUANTILE}),
    Record(
        "log_ndtr_interval",
        special.log_ndtr_interval,
        "entry",
        {"lo": inputs.QUANTILE, "hi": inputs.QUANTILE},
        (Variant(extras=(inputs.intervals,)),),
    ),
    Record(
        "log_rising_factorial",
        special.log_rising_factorial,
        "entry",
        {"x": inputs.POSITIVE, "n": inputs.POSITIVE},
    ),
    Record("power", special.power, "entry", {"x": inputs.BASE, "p": inputs.EXPONENT}),
    Record("sqrt", elementwise.sqrt, "entry", {"x": inputs.POSITIVE}),
    Record("atan2", elementwise.atan2, "entry", {"y": inputs.REAL, "x": inputs.REAL}),
    Record(
        "kl_estimate",
        elementwise.kl_estimate,
        "entry",
        {"log_p": inputs.REAL, "log_q": inputs.REAL},
        (PLAIN, MASKED),
        widens=True,
        never_negative=True,
    ),
)
