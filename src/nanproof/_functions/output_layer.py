"""A linear layer and what is computed from its logits, in one call that never stores them all."""

import math
from collections.abc import Callable
from typing import Literal, overload

from nanproof._calls import late_shapes
from nanproof._calls.arguments import (
    Arguments,
    check_choice,
    check_flag,
    check_integer,
    check_number,
    is_number,
    same_shape,
    same_size,
)
from nanproof._calls.checks import Fault, checked, checks, may_wait
from nanproof._calls.dispatch import public
from nanproof._calls.indices import ClassLabels
from nanproof._calls.targets import REDUCTIONS, Reduction, checked_sample_weight
from nanproof._core.backend import Backend, is_python_number
from nanproof._core.dtypes import LARGEST, SMALLEST_NORMAL
from nanproof._core.op import Task
from nanproof._core.typing import Array, ArrayLike, ArrayT, MixedInput, Tensor
from nanproof._formulas.overflow import nan_where
from nanproof._formulas.projection import Layer, LayerOp, Settings
from nanproof._functions.entropies import entropy_from_logits
from nanproof._functions.losses import cross_entropy, log_prob, nll_loss


@public
def linear_cross_entropy(
    hidden: MixedInput[ArrayT],
    weight: MixedInput[ArrayT],
    target: ArrayLike,
    *,
    bias: ArrayLike = None,
    softcap: float | None = None,
    temperature: ArrayLike = 1.0,
    ignore_index: int | None = -100,
    sample_weight: ArrayLike = None,
    label_smoothing: ArrayLike = 0.0,
    reduction: Reduction = "mean",
    chunk_size: int | None = None,
) -> ArrayT:
    """Compute ``cross_entropy(hidden @ weight.T + bias, target)`` without storing the logits.

    A row of `hidden` that is ignored or has weight 0 may hold anything, and reaches no gradient,
    the weight's included. The product runs at the operands' precision, or that of torch's
    autocast, and sums in float32 at least. A logit of `+inf` makes its row and the gradients NaN.

    Parameters
    ----------
    hidden : array_like, shape (..., features)
    weight : array_like, shape (classes, features)
    target : array_like, shape (...)
        Class indices.
    bias : array_like, shape (classes,), optional
        `-inf` excludes a class, whose row of `weight` may then hold anything. A target on that
        class costs `+inf`, with gradient 0.
    softcap : float, optional
        Positive. The logits become ``softcap * tanh(logits / softcap)``; excluded classes stay so.
    temperature : number or array_like of shape (..., 1)
        At least 0, and divides the logits after `softcap`.
    ignore_index, sample_weight, label_smoothing, reduction
        The label of rows to exclude, one weight a row, the share of the target that is spread over
        the live classes, and "mean", "sum" or "none". `cross_entropy` gives the details.
    chunk_size : int, optional
        The most rows whose logits exist at once. By default they take about the memory of `weight`.

    Returns
    -------
    array
        A scalar, or unreduced, of the shape of `hidden` less its last axis. It has the wider dtype
        of `hidden` and `weight`, or float32 for halves.

    Raises
    ------
    ValueError
        For a label that is fractional or out of range, or a negative `sample_weight`. Compiled
        code makes that row's loss NaN instead; see `checks`.

    References
    ----------
    Hsu and others, "Liger Kernel: efficient Triton kernels for LLM training", 2024, for chunks of
    rows whose gradient is made in the forward pass.

    Examples
    --------
    >>> hidden = [[1.0, 1.0], [np.nan, np.nan]]  # the second row is padding
    >>> weight, bias = [[2.0, 0.0], [0.0, 2.0], [9.0, 9.0]], [0.0, 0.0, -np.inf]
    >>> print(nf.linear_cross_entropy(hidden, weight, [1, -100], bias=bias).round(4))
    0.6931
    """
    check_choice("reduction", reduction, REDUCTIONS)
    options = {"bias": bias, "sample_weight": sample_weight, "label_smoothing": label_smoothing}
    given = Arguments(
        {"hidden": hidden, "weight": weight}, target=target, temperature=temperature, **options
    )
    call = _LayerCall(given, softcap, chunk_size)
    backend, xp = given.backend, given.backend.xp
    weights = checked_sample_weight(given, call.rows)
    ignored, layer = call.layer("target", ignore_index, weights)
    layer = layer._replace(smoothing=call.as_array(given.scalar("label_smoothing")))
    if reduction != "none":
        shares = backend.cast(layer.counts, given.working)
        if weights is not None:
            shares = xp.where(layer.counts, weights[..., None], shares)
        layer = layer._replace(shares=shares)
    losses = call.scores(_linear_cross_entropy, layer, call.settings)
    # Each row is now a loss over one class, so the weights and the mean need no second definition.
    only_class = -backend.cast(ignored, backend.index_dtype())
    loss: ArrayT = nll_loss(
        0.0 - losses, only_class, ignore_index=-1, sample_weight=weights, reduction=reduction
    )
    return loss


@overload
def linear_log_prob(
    hidden: MixedInput[ArrayT],
    weight: MixedInput[ArrayT],
    index: ArrayLike,
    *,
    bias: ArrayLike = ...,
    softcap: float | None = ...,
    temperature: ArrayLike = ...,
    ignore_index: int | None = ...,
    return_entropy: Literal[False] = ...,
    chunk_size: int | None = ...,
) -> ArrayT: ...
@overload
def linear_log_prob(
    hidden: MixedInput[ArrayT],
    weight: MixedInput[ArrayT],
    index: ArrayLike,
    *,
    bias: ArrayLike = ...,
    softcap: float | None = ...,
    temperature: ArrayLike = ...,
    ignore_index: int | None = ...,
    return_entropy: Literal[True],
    chunk_size: int | None = ...,
) -> tuple[ArrayT, ArrayT]: ...
@overload
def linear_log_prob(
    hidden: MixedInput[ArrayT],
    weight: MixedInput[ArrayT],
    index: ArrayLike,
    *,
    bias: ArrayLike = ...,
    softcap: float | None = ...,
    temperature: ArrayLike = ...,
    ignore_index: int | None = ...,
    return_entropy: bool,
    chunk_size: int | None = ...,
) -> ArrayT | tuple[ArrayT, ArrayT]: ...
@public
def linear_log_prob(
    hidden: MixedInput[ArrayT],
    weight: MixedInput[ArrayT],
    index: ArrayLike,
    *,
    bias: ArrayLike = None,
    softcap: float | None = None,
    temperature: ArrayLike = 1.0,
    ignore_index: int | None = -100,
    return_entropy: bool = False,
    chunk_size: int | None = None,
) -> Tensor:
    """Compute ``log_softmax(hidden @ weight.T + bias)[index]`` without storing the logits.

    An ignored row gives 0, may hold anything, and reaches no gradient, the weight's included. An
    excluded class gives `-inf`, with gradient 0.

    Parameters
    ----------
    hidden : array_like, shape (..., features)
    weight : array_like, shape (classes, features)
    index : array_like, shape (...)
        A class for each row.
    bias, softcap, temperature, chunk_size
        One offset a class, where `-inf` excludes it; a bound on the logits, by `tanh`; what divides
        them after that; and the most rows whose logits exist at once. `linear_cross_entropy` gives
        the details, and the errors.
    ignore_index : int or None
        Rows with this index are excluded.
    return_entropy : bool
        Return the pair (log_prob, entropy), made from the same logits.

    Returns
    -------
    log_prob : array, shape (...)
    entropy : array, shape (...)
        With `return_entropy` only. Both have the wider dtype of `hidden` and `weight`, or float32
        for halves.

    References
    ----------
    Hsu and others, "Liger Kernel: efficient Triton kernels for LLM training", 2024, for the chunks
    of rows.

    Examples
    --------
    >>> hidden, weight = [[1.0, 1.0], [np.nan, np.nan]], [[2.0, 0.0], [0.0, 2.0]]
    >>> np.round(nf.linear_log_prob(hidden, weight, [1, -100], return_entropy=True), 4)
    array([[-0.6931,  0.    ],
           [ 0.6931,  0.    ]])
    """
    entropy = check_flag("return_entropy", return_entropy)
    given = Arguments(
        {"hidden": hidden, "weight": weight}, index=index, bias=bias, temperature=temperature
    )
    call = _LayerCall(given, softcap, chunk_size)
    backend, (_, layer) = given.backend, call.layer("index", ignore_index)
    scores = call.scores(_linear_log_prob, layer, call.settings._replace(entropy=entropy))
    log_probs = backend.finish(scores[..., 0])
    return (log_probs, backend.finish(scores[..., 1])) if entropy else log_probs


class _LayerCall:
    """The checked arguments that both functions take."""

    def __init__(self, given: Arguments, softcap: float | None, chunk_size: int | None) -> None:
        self._given, self._backend = given, given.backend
        self._hidden = given.checked_when_run(given.floats("hidden"), late_shapes.of_output_layer)
        self._weight, self._bias = given.floats("weight"), given.optional_floats("bias")
        shape, own = given.shape(self._hidden), given.shape(self._weight)
        if not shape or own is None or len(own) != 2 or not same_size(shape[-1], own[1]):
            raise ValueError(
                f"`hidden` has shape {shape} and `weight` {own}; they must be (..., features) and "
                "(classes, features). Transpose a kernel that is stored as (features, classes)."
            )
        self.rows, self._classes = shape[:-1], own[0]
        if self._bias is not None:
            if given.form("bias")[1] == "bool":
                raise TypeError("`bias` has dtype bool, but it is added; exclude a class by -inf.")
            if not same_shape(given.shape(self._bias) or (), (self._classes,)):
                raise ValueError(
                    f"`bias` has shape {given.shape(self._bias)}; it needs one entry a class, "
                    f"shape ({self._classes},)."
                )
        if softcap is not None:
            highest = LARGEST[given.working]
            if is_number(softcap) and not SMALLEST_NORMAL[given.working] <= softcap <= highest:
                raise ValueError(f"`softcap` must be positive and finite, or None; got {softcap}.")
            softcap = check_number("softcap", softcap, 0, highest)
        size = None if chunk_size is None else check_integer("chunk_size", chunk_size, 1)
        self._softcap, self.settings = self.as_array(softcap), Settings(False, size, may_wait())

    def as_array(self, option: ArrayLike) -> Tensor:
        if not is_python_number(option):
            return option
        return self._backend.from_host("", option, self._given.working, self._hidden)

    def _labels(self, name: str, labels: ClassLabels) -> tuple[Array, Array]:
        """The labels as they were given, and as signed integers on the device."""
        given, backend = self._given, self._backend
        shape = given.form(name)[0]
        if shape is not None and not any(
            same_shape(shape, wanted) for wanted in (self.rows, (*self.rows, 1))
        ):
            raise ValueError(
                f"`{name}` has shape {shape}; it needs a class index for each row of `hidden`, "
                f"shape {self.rows}."
            )
        shown, index = labels.read(given, name, self._hidden)
        if shape is None:
            return (backend.reshape_like(index, self._hidden[..., 0]),) * 2
        return (shown, index) if len(shape) == len(self.rows) else (shown[..., 0], index[..., 0])

    def layer(
        self, name: str, ignore_index: int | None, weights: Array | None = None
    ) -> tuple[Array, Layer]:
        """Which rows are ignored, and the arrays. Raises for a bad label before any product."""
        backend, xp = self._backend, self._backend.xp
        labels = ClassLabels(ignore_index)
        shown, index = self._labels(name, labels)
        sound = backend.is_index(index, xp.matrix_transpose(self._weight[:, :1]))
        ignored = (
            xp.zeros_like(sound) if labels.ignored is None else xp.equal(index, labels.ignored)
        )
        wanted = ~ignored if weights is None else ~ignored & xp.not_equal(weights, 0.0)
        invalid, counts = wanted & ~sound, wanted & sound
        if weights is not None:
            counts = counts & (weights > 0) & xp.isfinite(weights)
        fault = Fault(name, labels.rule(self._classes), invalid, shown)
        index = checked(backend, index, lambda: backend.truth(xp.any(invalid)), lambda: [fault])
        self._invalid = invalid[..., None]

        dtype = backend.product_dtype(self._given.dtype, self._hidden)
        hidden, weight = backend.cast(self._hidden, dtype), backend.cast(self._weight, dtype)
        index, counts = xp.where(counts, index, 0)[..., None], counts[..., None]
        divisor = self.as_array(self._given.temperature((*self.rows, 1), (-1,)))
        divisor = None if divisor is None else xp.where(counts, divisor, 1.0)
        return ignored, Layer(
            hidden, weight, self._bias, None, self._softcap, index, counts, divisor, None
        )

    def scores(self, op: LayerOp, layer: Layer, settings: Settings) -> Tensor:
        """Each row's scores, along a last axis; NaN for a bad label."""
        backend = self._backend
        if not self.rows:
            layer = layer.with_rows(lambda row: backend.with_axis(row, 0))
        scores = backend.run(Task(op, self._given.working, options=(settings,)), list(layer))
        return backend.xp.where(self._invalid, math.nan, scores if self.rows else scores[0, ...])


def _logits(backend: Backend, products: Array, layer: Layer) -> tuple[Array, Array | None]:
    """The logits, and a mask of those that exist."""
    xp, logits, mask = backend.xp, products, layer.counts
    if layer.bias is not None:
        live = xp.not_equal(layer.bias, -math.inf)
        logits, mask = products + layer.bias, live if mask is None else mask & live
    if layer.softcap is not None:
        logits = logits if mask is None else xp.where(mask, logits, 0.0)
        # The cap would make an overflow finite.
        logits = nan_where(backend, xp.equal(logits, math.inf), logits)
        logits = layer.softcap * xp.tanh(logits / layer.softcap)
    return logits, mask


def _temperature(layer: Layer) -> ArrayLike:
    return 1.0 if layer.temperature is None else layer.temperature


def _of_the_class(
    backend: Backend,
    function: Callable[..., Array],
    logits: Array,
    layer: Layer,
    if_dead: float,
    **options: ArrayLike,
) -> Array:
    """A function of the logits and each row's class, which is `if_dead` for an excluded class."""
    xp = backend.xp
    with checks("off"):  # the labels are good, and a check would wait for the device in each chunk
        scores = function(logits, layer.index[..., 0], ignore_index=None, **options)
    scores = backend.with_axis(scores, -1)
    if layer.bias is not None:  # a row with every class masked would pass for padding
        scores = xp.where(backend.any(xp.not_equal(layer.bias, -math.inf)), scores, if_dead)
    return scores if layer.counts is None else xp.where(layer.counts, scores, 0.0)


@LayerOp
def _linear_cross_entropy(
    backend: Backend, products: Array, layer: Layer, settings: Settings
) -> Array:
    logits, mask = _logits(backend, products, layer)
    options = {"where": mask, "temperature": _temperature(layer), "reduction": "none"}
    options["label_smoothing"] = 0.0 if layer.smoothing is None else layer.smoothing
    return _of_the_class(backend, cross_entropy, logits, layer, math.inf, **options)


@LayerOp
def _linear_log_prob(backend: Backend, products: Array, layer: Layer, settings: Settings) -> Array:
    (logits, mask), temperature = _logits(backend, products, layer), _temperature(layer)
    scores = _of_the_class(
        backend, log_prob, logits, layer, -math.inf, where=mask, temperature=temperature
    )
    if not settings.entropy:
        return scores
    entropy = entropy_from_logits(logits, where=mask, temperature=temperature, keepdims=True)
    entropy = nan_where(backend, backend.xp.isnan(scores), entropy)  # and not an overflow's limit
    return backend.xp.concat([scores, entropy], axis=-1)
