"""The way from a function of matrices, or of vectors in space, to its op."""

from nanproof._calls import late_shapes
from nanproof._calls.arguments import Arguments, same_size
from nanproof._core.op import Op, Task
from nanproof._core.typing import ArrayT, Input


def over_last_axes(
    op: Op, name: str, given: Input[ArrayT], sizes: tuple[int | str, ...], *options: object
) -> ArrayT:
    """`sizes` are those of the last axes. A letter stands for any size, the same where it repeats.

    The op takes the array, its dtype, and then `options`.
    """
    arguments = Arguments({name: given})
    backend, array = arguments.backend, arguments.floats(name)
    must = f"be (..., {', '.join(map(str, sizes))})"
    own = backend.shape(array)
    if own is None:
        backend.sizes(array)  # which refuses an unknown rank
    elif len(own) < len(sizes) or not all(
        same_size(own[axis], size if isinstance(size, int) else own[sizes.index(size) - len(sizes)])
        for axis, size in enumerate(sizes, -len(sizes))
    ):
        raise ValueError(f"`{name}` has shape {own}; it must {must}.")
    array = arguments.checked_when_run(array, late_shapes.of_last_axes, name, sizes, must)
    task = Task(op, arguments.dtype, options=(arguments.dtype, *options))
    result: ArrayT = backend.finish(backend.run(task, [array]))
    return result
