"""What the losses share: Keras's weights, masks and reductions, around a loss for each row."""

from functools import partial
from typing import Any, Self

import keras
from keras import ops

from nanproof._calls.arguments import (
    check_axis,
    check_broadcasts_to,
    check_flag,
    check_integer,
    check_number,
)
from nanproof._calls.dispatch import backend_of
from nanproof._calls.targets import without
from nanproof._core.typing import Shape
from nanproof.keras._logits import logits_behind
from nanproof.keras._masks import get_keras_mask, set_keras_mask, with_trailing_axes
from nanproof.keras._variables import adjustable, current, to_config, with_variable

# How far rounding may take an activation's output from that of the same logits in float32.
_ROUNDING = {"float16": 2.0**-8, "bfloat16": 2.0**-5, "float32": 2.0**-14, "float64": 2.0**-14}


def _fit_weights(weights: Any, rows: Shape) -> Any:
    """Line weights up with the leading axes of the rows. Keras allows them one spare axis."""
    if len(weights.shape) == len(rows) + 1 and weights.shape[-1] == 1:
        weights = ops.squeeze(weights, -1)
    weights = with_trailing_axes(weights, len(rows))
    check_broadcasts_to("sample_weight", tuple(weights.shape), rows)
    return weights


class _Reduction(keras.losses.Loss):  # type: ignore[misc]
    def call(self, _: Any, losses: Any) -> Any:
        return losses


class RowLoss(keras.losses.Loss):  # type: ignore[misc]
    """A loss over one axis, whose excluded rows may hold anything.

    `call` and `_of_logits` give each row's loss. Their `where` is a mask that spans the axis.
    """

    # The options that may be variables, each with its largest value.
    _ADJUSTABLE: tuple[tuple[str, float], ...] = ()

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
        given, mask = y_pred, get_keras_mask(y_pred)
        y_true, y_pred = self._tensor("y_true", y_true), self._tensor("y_pred", y_pred)
        shape = tuple(y_pred.shape)
        rank, axis = len(shape), check_axis(self.axis, shape)
        y_true, labelled = self._fit_target(y_true, shape, axis)
        by_entry = {}
        if mask is not None and len(mask.shape) > rank + axis:
            by_entry["where"] = ops.cast(with_trailing_axes(mask, rank), "bool")
            mask = ops.any(by_entry["where"], axis=self.axis)
        if mask is not None:
            mask = ops.logical_and(with_trailing_axes(mask, rank - 1), self._all_rows(y_pred))
        if labelled is not None:
            mask = labelled if mask is None else ops.logical_and(mask, labelled)

        kept = mask
        if sample_weight is not None:
            sample_weight = self._tensor("sample_weight", sample_weight)
            sample_weight = _fit_weights(sample_weight, without(shape, axis))
            # A mean divides by the weight of every row, and Keras would count a shared one once.
            sample_weight = ops.where(self._all_rows(y_pred), sample_weight, 0.0)
            weighted = ops.not_equal(sample_weight, 0)
            kept = weighted if mask is None else ops.logical_and(mask, weighted)

        def harmless(x: Any, fill: float) -> Any:
            if kept is None:
                return x
            is_by_row = len(x.shape) < rank
            return ops.where(kept if is_by_row else ops.expand_dims(kept, self.axis), x, fill)

        y_true = harmless(y_true, 0.0)
        losses = self.call(y_true, harmless(y_pred, 0.5), **by_entry)
        if (logits := logits_behind(given)) is not None:
            logits = self._tensor("y_pred", logits)
            exact = self._of_logits(y_true, harmless(logits, 0.0), **by_entry)
            losses = ops.where(self._is_made_of(given, logits), exact, losses)
        losses = losses if kept is None else ops.where(kept, losses, 0.0)
        set_keras_mask(losses, mask)
        return _Reduction(self.name, self.reduction, self.dtype)(losses, losses, sample_weight)

    def _tensor(self, name: str, value: Any) -> Any:
        if (backend := backend_of(value)) is not None:
            backend.dense(name, value)  # refuses what is ragged or sparse
        return ops.convert_to_tensor(value, self.dtype)

    def _all_rows(self, y_pred: Any) -> Any:
        """Return true for each row. Keras counts a mask's entries, so it must have them all."""
        return ops.any(ops.ones_like(y_pred, dtype="bool"), axis=self.axis)

    def _is_made_of(self, y_pred: Any, logits: Any) -> Any:
        """Return true for each row that overflowed, or that the activation made of `logits`.

        Keras notes the logits alike for a sigmoid, and for a softmax along any axis.
        """
        rounding = _ROUNDING[keras.backend.standardize_dtype(y_pred.dtype)]
        gap = ops.abs(ops.cast(y_pred, self.dtype) - self._activation(ops.stop_gradient(logits)))
        return ops.logical_not(ops.any(gap > rounding, axis=self.axis))

    def _activation(self, logits: Any) -> Any:
        raise NotImplementedError

    def _of_logits(self, y_true: Any, logits: Any, where: Any = None) -> Any:
        raise NotImplementedError

    def _fit_target(self, y_true: Any, shape: Shape, axis: int) -> tuple[Any, Any]:
        """Check `y_true` against the predictions' shape, and return it with its mask of rows.

        Indices come back with the rank of the rows, and probabilities with that of `shape`.
        """
        raise NotImplementedError

    def _options(self) -> dict[str, Any]:
        """Return the adjustable options as they are in this step."""
        return {name: current(getattr(self, name)) for name, _ in self._ADJUSTABLE}

    def get_config(self) -> dict[str, Any]:
        own = {name: to_config(getattr(self, name)) for name, _ in self._ADJUSTABLE}
        return {**super().get_config(), "from_logits": self.from_logits, "axis": self.axis, **own}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        for name, _ in cls._ADJUSTABLE:
            config = with_variable(config, name)
        return cls(**config)
