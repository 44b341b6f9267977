"""Losses with nanproof's value for each row, and Keras's weights, masks and reductions."""

import math
from functools import partial
from typing import Any, Self

import keras
from keras import ops

import nanproof as nf
from nanproof._calls.arguments import (
    check_axis,
    check_broadcasts_to,
    check_flag,
    check_integer,
    check_number,
    is_number,
)
from nanproof._core.dtypes import LARGEST
from nanproof._core.typing import Shape
from nanproof._functions.entropies import unit_of
from nanproof._functions.targets import holds_indices, without
from nanproof.keras._config import register
from nanproof.keras._masks import get_keras_mask, set_keras_mask, with_trailing_axes
from nanproof.keras._variables import Adjustable, adjustable, current, to_config, with_variable


def _log(probs: Any) -> Any:
    """Return the logarithm, with ``-inf`` and no gradient at 0."""
    return nf.xlogy(1.0, probs)


def _fit_weights(weights: Any, rows: Shape) -> Any:
    """Line weights up with the leading axes of the rows. Keras allows them one spare axis."""
    if len(weights.shape) == len(rows) + 1 and weights.shape[-1] == 1:
        weights = ops.squeeze(weights, -1)
    weights = with_trailing_axes(weights, len(rows))
    check_broadcasts_to("sample_weight", tuple(weights.shape), rows)
    return weights


class _RowLoss(keras.losses.Loss):  # type: ignore[misc]
    """A loss over one class axis, whose excluded rows may hold anything."""

    # The options that may be variables, each with its largest value.
    _ADJUSTABLE: tuple[tuple[str, float], ...] = (("temperature", LARGEST["float32"]),)

    def __init__(self, from_logits: bool, axis: int, **kwargs: Any) -> None:
        options = {name: kwargs.pop(name) for name, _ in self._ADJUSTABLE}
        super().__init__(**kwargs)
        for name, highest in self._ADJUSTABLE:
            check = partial(check_number, low=0, high=highest)
            setattr(self, name, adjustable(name, options[name], check))
        self.from_logits = check_flag("from_logits", from_logits)
        self.axis = check_integer("axis", axis)

    @property
    def dtype(self) -> str:
        # Keras casts labels to this dtype too, and a half cannot hold every class index.
        return "float64" if super().dtype == "float64" else "float32"

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        """Return the reduced loss.

        Keras excludes a row by multiplying its loss by 0, which lets NaN and infinity through.
        So excluded rows are given harmless contents first.
        """
        mask = get_keras_mask(y_pred)
        y_true = ops.convert_to_tensor(y_true, self.dtype)
        y_pred = ops.convert_to_tensor(y_pred, self.dtype)
        shape = tuple(y_pred.shape)
        rank, axis = len(shape), check_axis(self.axis, shape)
        y_true, labelled = self._fit_target(y_true, shape, axis)
        if mask is not None and len(mask.shape) > rank + axis:
            y_pred, mask = self._mask_classes(y_pred, mask)
        if mask is not None:
            mask = ops.logical_and(with_trailing_axes(mask, rank - 1), self._all_rows(y_pred))
        if labelled is not None:
            mask = labelled if mask is None else ops.logical_and(mask, labelled)

        kept = mask
        if sample_weight is not None:
            sample_weight = ops.convert_to_tensor(sample_weight, self.dtype)
            sample_weight = _fit_weights(sample_weight, without(shape, axis))
            weighted = ops.not_equal(sample_weight, 0)
            kept = weighted if mask is None else ops.logical_and(mask, weighted)
        if kept is not None:
            kept_entries = ops.expand_dims(kept, self.axis)
            y_true = ops.where(kept if len(y_true.shape) < rank else kept_entries, y_true, 0.0)
            y_pred = ops.where(kept_entries, y_pred, 1.0)
            set_keras_mask(y_pred, mask)
        return super().__call__(y_true, y_pred, sample_weight)

    def _all_rows(self, y_pred: Any) -> Any:
        """Return true for each row. Keras counts a mask's entries, so it must have them all."""
        return ops.any(ops.ones_like(y_pred, dtype="bool"), axis=self.axis)

    def _mask_classes(self, y_pred: Any, mask: Any) -> tuple[Any, Any]:
        """Apply a mask that spans the class axis, and return the mask of rows with a class."""
        mask = ops.cast(with_trailing_axes(mask, len(y_pred.shape)), "bool")
        y_pred = ops.where(mask, y_pred, -math.inf if self.from_logits else 0.0)
        return y_pred, ops.any(mask, axis=self.axis)

    def _fit_target(self, y_true: Any, shape: Shape, axis: int) -> tuple[Any, Any]:
        """Check `y_true` against the predictions' shape, and return it with its mask of rows.

        Indices come back with the rank of the rows, and probabilities with that of `shape`.
        """
        raise NotImplementedError

    def _logits(self, y_pred: Any) -> Any:
        return y_pred if self.from_logits else _log(y_pred)

    def _options(self) -> dict[str, Any]:
        """Return the adjustable options as they are in this step."""
        return {name: current(name, getattr(self, name)) for name, _ in self._ADJUSTABLE}

    def get_config(self) -> dict[str, Any]:
        own = {name: to_config(getattr(self, name)) for name, _ in self._ADJUSTABLE}
        return {**super().get_config(), "from_logits": self.from_logits, "axis": self.axis, **own}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        for name, _ in cls._ADJUSTABLE:
            config = with_variable(config, name)
        return cls(**config)


@register
class CrossEntropy(_RowLoss):
    """`nanproof.cross_entropy` as a Keras loss, for class indices or probabilities.

    Nothing is clipped: a target on a dead class costs ``+inf``. A row that is masked, ignored
    or of weight 0 may hold anything, and gets gradient 0.

    Parameters
    ----------
    from_logits : bool
        Whether ``y_pred`` holds logits or log-probabilities. **Unlike in Keras's own losses,
        this is the default.** If false it holds probabilities, which are renormalised.
    label_smoothing : float or variable
        The share of each target, in [0, 1], that is spread over the row's live classes.
    temperature : float or variable
        At least 0. It divides the logits.
    focal_gamma : float or variable
        At least 0. Each class's term is multiplied by ``(1 - its probability) ** focal_gamma``.
    ignore_class : int or None
        A class index that marks padding. Such rows do not count towards a mean.
    axis : int
        The class axis of ``y_pred``.
    reduction, name, dtype
        As for ``keras.losses.Loss``. Halves are computed and returned in float32.
    """

    _ADJUSTABLE = (
        *_RowLoss._ADJUSTABLE,
        ("label_smoothing", 1),
        ("focal_gamma", LARGEST["float32"]),
    )

    def __init__(
        self,
        *,
        from_logits: bool = True,
        label_smoothing: Adjustable = 0.0,
        temperature: Adjustable = 1.0,
        focal_gamma: Adjustable = 0.0,
        ignore_class: int | None = -100,
        axis: int = -1,
        reduction: str | None = "sum_over_batch_size",
        name: str = "cross_entropy",
        dtype: Any = None,
    ) -> None:
        super().__init__(
            from_logits,
            axis,
            label_smoothing=label_smoothing,
            temperature=temperature,
            focal_gamma=focal_gamma,
            reduction=reduction,
            name=name,
            dtype=dtype,
        )
        self.ignore_class = (
            None if ignore_class is None else check_integer("ignore_class", ignore_class)
        )

    def call(self, y_true: Any, y_pred: Any) -> Any:
        """Return the loss of each row."""
        return nf.cross_entropy(
            self._logits(y_pred),
            y_true,
            self.axis,
            ignore_index=self.ignore_class,
            reduction="none",
            **self._options(),
        )

    def _fit_target(self, y_true: Any, shape: Shape, axis: int) -> tuple[Any, Any]:
        if not holds_indices("y_pred", shape, tuple(y_true.shape), self.dtype, axis):
            return y_true, None
        if len(y_true.shape) == len(shape):
            y_true = ops.squeeze(y_true, axis)
        if self.ignore_class is None:
            return y_true, None
        return y_true, ops.not_equal(y_true, self.ignore_class)

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return super().get_config() | {"ignore_class": self.ignore_class}


@register
class KLDivergence(_RowLoss):
    """``KL(y_true || y_pred)`` as a Keras loss, where ``y_true`` holds probabilities.

    Nothing is clipped: a class with mass in ``y_true`` and none in ``y_pred`` costs ``+inf``.
    A row that is masked or of weight 0 may hold anything, and gets gradient 0.

    Parameters
    ----------
    from_logits : bool
        Whether ``y_pred`` holds logits or log-probabilities; ``y_true`` is then renormalised.
        If false, both hold probabilities and are taken as given.
    temperature : float or variable
        At least 0. It divides the logits and the logarithms of ``y_true``, so it needs
        `from_logits`.
    normalize : bool
        Divide each row of probabilities by its sum first, so that it may hold counts.
    base : float, optional
        The base of the logarithm. By default the loss is in nats.
    axis : int
        The class axis.
    reduction, name, dtype
        As for ``keras.losses.Loss``. Halves are computed and returned in float32.
    """

    def __init__(
        self,
        *,
        from_logits: bool = False,
        temperature: Adjustable = 1.0,
        normalize: bool = False,
        base: float | None = None,
        axis: int = -1,
        reduction: str | None = "sum_over_batch_size",
        name: str = "kl_divergence",
        dtype: Any = None,
    ) -> None:
        super().__init__(
            from_logits, axis, temperature=temperature, reduction=reduction, name=name, dtype=dtype
        )
        if not (self.from_logits or (is_number(temperature) and temperature == 1)):
            raise ValueError("`temperature` divides logits; pass from_logits=True with it.")
        self.normalize, self._unit = check_flag("normalize", normalize), unit_of(base)
        self.base = None if base is None else float(base)

    def call(self, y_true: Any, y_pred: Any) -> Any:
        """Return the loss of each row."""
        if not self.from_logits:
            return nf.kl_divergence(
                y_true, y_pred, self.axis, normalize=self.normalize, base=self.base
            )
        nats = nf.kl_divergence_from_logits(_log(y_true), y_pred, self.axis, **self._options())
        return nats if self._unit is None else nats * self._unit

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return super().get_config() | {"normalize": self.normalize, "base": self.base}

    def _fit_target(self, y_true: Any, shape: Shape, axis: int) -> tuple[Any, Any]:
        check_broadcasts_to("y_true", tuple(y_true.shape), shape)
        return y_true[(None,) * (len(shape) - len(y_true.shape))], None
