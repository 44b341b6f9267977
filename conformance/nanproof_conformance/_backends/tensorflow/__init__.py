"""TensorFlow."""

from ..._modes import (
    FIRST_ORDER,
    OPTIONS,
    ROWS_AND_MIXED,
    VALUES,
    Framework,
    Mode,
    eager_modes,
    split_mode,
)

_MODES = (
    *eager_modes(ROWS_AND_MIXED),
    Mode("function", (*OPTIONS, "mixed"), quantities=FIRST_ORDER, by_default=True),
    Mode("late-sizes", ("rows", "options"), quantities=VALUES, probes_shapes=True),
    Mode("constants", ("rows", "options"), quantities=FIRST_ORDER, watches_constants=True),
    Mode("closure", ("rows", "options"), quantities=FIRST_ORDER, watches_constants=True),
    Mode("reloaded", ("rows",), quantities=(*FIRST_ORDER, "second"), reloads=True),
    Mode("reloaded-plain", ("rows",), quantities=FIRST_ORDER, reloads=True),
    Mode("xla"),
    Mode("session", OPTIONS, quantities=FIRST_ORDER),
    split_mode("distribute", {}),
)

FRAMEWORK = Framework(
    "tensorflow",
    _MODES,
    column=3,
    distributions=("tensorflow", "tensorflow-cpu"),
    has_accelerators=True,
    has_natives=True,
    for_users=True,
)
