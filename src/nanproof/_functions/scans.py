"""Functions of each prefix of a row."""

import math

from nanproof._calls import late_shapes
from nanproof._calls.arguments import Arguments, check_axis, check_flag
from nanproof._calls.repeats import repeatable
from nanproof._core.backend import Backend
from nanproof._core.op import Task, op
from nanproof._core.typing import Array, ArrayLike, ArrayT, Input
from nanproof._formulas.guards import masked
from nanproof._formulas.prefixes import log_prefix_sums
from nanproof._kernels.cpu.scan_plan import plan_scan


@repeatable
def logcumsumexp(
    x: Input[ArrayT], axis: int = -1, *, where: ArrayLike = None, reverse: bool = False
) -> ArrayT:
    """Compute ``log(cumsum(exp(x)))`` along `axis`: the `logsumexp` of each prefix.

    It is `-inf` until the first entry above that, `+inf` from the first `+inf` on, and NaN from
    the first NaN on. `-inf` passes no gradient, and `+inf` makes its row's gradient NaN.

    Parameters
    ----------
    x : array_like
    axis : int
    where : array_like of bool, optional
        Broadcasts to `x`. An entry where it is false adds nothing, and may hold anything; the
        result there is that of the entries before it.
    reverse : bool
        Sum from the last entry to the first.

    Returns
    -------
    array
        Of the shape and dtype of `x`.

    Examples
    --------
    >>> nf.logcumsumexp([-np.inf, -1000.0, -1000.0, 1000.0]).round(4)
    array([      -inf, -1000.    ,  -999.3069,  1000.    ])
    """
    given = Arguments({"x": x}, where=where)
    backend = given.backend
    logs = given.checked_when_run(given.floats("x"), late_shapes.of_rows, ())
    shape = backend.shape(logs)
    options = (check_flag("reverse", reverse),)
    task = Task(_logcumsumexp, given.dtype, check_axis(axis, shape), options=options)
    result = backend.run(task, [backend.with_leading_axes(logs, 1), given.mask(shape)])
    finished: ArrayT = backend.finish(backend.xp.reshape(result, ()) if shape == () else result)
    return finished


@op("row", planner=plan_scan, plain_form="logits.logcumsumexp")
def _logcumsumexp(backend: Backend, x: Array, mask: Array | None, reverse: bool) -> Array:
    xp, x = backend.xp, masked(backend, x, mask, -math.inf)
    if not reverse:
        return log_prefix_sums(backend, x)
    return xp.flip(log_prefix_sums(backend, xp.flip(x, axis=-1)), axis=-1)
