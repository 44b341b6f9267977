"""Dask."""

from ..._modes import ROWS, VALUES, Framework, Mode

_MODES = (
    Mode("lazy", (*ROWS, "split"), (), VALUES),
    Mode("xarray", ("rows",), ("rows",), VALUES),
)

FRAMEWORK = Framework("dask", _MODES, distributions=("dask",))
