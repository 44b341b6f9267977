"""From the `seed` and `step` arguments to the key of the random stream."""

import sys
from typing import NamedTuple

import numpy as np

from nanproof._calls.arguments import Arguments, check_integer, check_one_a_row
from nanproof._calls.checks import Fault, checked
from nanproof._core.backend import Backend, is_python_number
from nanproof._core.dtypes import INTEGERS
from nanproof._core.host import host_array
from nanproof._core.typing import Array, ArrayLike, Shape

_LARGEST_SEED = 2**31 - 1


class Rows(NamedTuple):
    """The rows of an input, for the options that may differ from one to the next."""

    shape: Shape | None
    axis: int

    def check(self, name: str, own: Shape | None) -> None:
        check_one_a_row(name, own, self.shape, (self.axis,))


def check_integers(name: str, dtype: str) -> None:
    if dtype not in INTEGERS:
        raise TypeError(f"`{name}` must hold integers, got dtype {dtype}.")


def is_host_array(given: Arguments, name: str, value: ArrayLike) -> bool:
    """Whether an argument is a list or a NumPy array, and not a number or a framework's array."""
    if given.native(name) is not None or is_python_number(value):
        return False
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def seed_key(
    given: Arguments, seed: ArrayLike, like: Array, rows: Rows | None = None
) -> list[ArrayLike]:
    """The key's two words, as Python numbers or arrays. Without `rows`, they are scalars."""
    backend = given.backend
    if type(seed) is int:
        return [0, check_integer("seed", seed, 0, _LARGEST_SEED)]
    own = given.native("seed")
    owner = None if seed is None or own is not None else _generator_of(seed)
    if owner not in (None, backend.name):  # compiled code would draw from it only once
        raise TypeError(
            f"`seed` is a {owner} generator, but the arrays are {backend.name} arrays; pass an "
            "integer, or their own framework's generator or key."
        )
    if seed is None or owner is not None:
        key: Array | None = backend.fresh_key(like, seed)
    else:
        key = backend.key_words(seed if own is None else own)
    if key is None:
        return [0, _integers(given, "seed", seed, like, rows)]
    _check_shape("seed", (backend.shape(key) or (2,))[:-1], rows)
    return [key[..., 0], key[..., 1]]


def stepped(
    given: Arguments, word: ArrayLike, step: ArrayLike, like: Array, rows: Rows
) -> ArrayLike:
    """The key's first word, with `step` added."""
    backend, step = given.backend, _integers(given, "step", step, like, rows)
    if is_python_number(word):  # it is 0, as for every integer seed
        return step
    if is_python_number(step):
        if step == 0:
            return word
        step = backend.from_host("step", step, backend.index_dtype(), like)
    total = backend.xp.add(*[backend.cast(x, backend.word_dtype) for x in (word, step)])
    return total if backend.word_dtype == "uint32" else total & 0xFFFFFFFF


def _generator_of(seed: object) -> str | None:
    """The framework whose generator this is, if it is one."""
    torch, tf = sys.modules.get("torch"), sys.modules.get("tensorflow")
    if torch is not None and isinstance(seed, torch.Generator):
        return "torch"
    if tf is not None and isinstance(seed, tf.random.Generator):
        return "tensorflow"
    return "numpy" if isinstance(seed, np.random.Generator | np.random.RandomState) else None


def _check_shape(name: str, own: Shape | None, rows: Rows | None) -> None:
    if rows is not None:
        rows.check(name, own)
    elif own:
        raise ValueError(
            f"`{name}` has shape {own}; it must be one seed, and not one for each row."
        )


def _integers(
    given: Arguments, name: str, value: ArrayLike, like: Array, rows: Rows | None
) -> ArrayLike:
    """Seeds or steps. Compiled code, which cannot raise, keeps the low 31 bits of a bad one."""
    backend, array = given.backend, given.native(name)
    cause = "it must be in [0, 2**31)"
    if array is None and not is_host_array(given, name, value):
        number = value[()] if isinstance(value, np.ndarray) else value
        return check_integer(name, number, 0, _LARGEST_SEED)
    shape, dtype = given.form(name)
    check_integers(name, dtype)
    _check_shape(name, shape, rows)
    if given.is_on_host(name):
        array = host_array(name, value)
        if (wrong := (array < 0) | (array > _LARGEST_SEED)).any():
            raise ValueError(f"`{name}` has the value {array[wrong][0]}: {cause}.")
        return backend.from_host(name, array, backend.index_dtype(), like)
    array = given.array(name)
    wide = backend.cast(array, backend.index_dtype())
    kept = wide & _LARGEST_SEED

    def bad() -> Array:
        return backend.xp.not_equal(kept, wide)

    def symptom() -> bool | None:
        return backend.truth(backend.xp.any(bad()))

    return checked(backend, kept, symptom, lambda: [Fault(name, cause, bad(), array)])


def row_counters(backend: Backend, x: Array, seed: ArrayLike) -> ArrayLike:
    """Each row's index among those that share its seed; None if they all share one.

    `x` and an array of seeds have their axis of classes last.
    """
    own = () if is_python_number(seed) else backend.shape(seed)
    if own is not None and all(size == 1 for size in own):
        return None
    xp, sizes, counts = backend.xp, backend.sizes(x)[:-1], backend.sizes(seed)[:-1]
    counters: ArrayLike = 0
    for axis, (size, count) in enumerate(zip(sizes, counts, strict=True)):
        if own is not None and own[axis] not in (1, None):
            continue
        # If a graph turns out to have a seed for each place, these are all 0 and the span is 1.
        places = backend.arange(size, x) - backend.arange(count, x)
        span = 1 + xp.sum(backend.cast(places > 0, backend.dtype_of(places)))
        counters = counters * span + xp.reshape(places, (size, *[1] * (len(sizes) - axis)))
    return counters
