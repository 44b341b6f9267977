"""Losses with nanproof's value for each row, and Keras's weights, masks and reductions."""

import math
from typing import Any

from keras import ops

import nanproof as nf
from nanproof._calls.arguments import (
    check_broadcasts_to,
    check_flag,
    check_integer,
    is_number,
    same_shape,
)
from nanproof._calls.targets import holds_indices
from nanproof._core.dtypes import LARGEST
from nanproof._core.typing import Shape
from nanproof._functions.entropies import unit_of
from nanproof.keras._config import register
from nanproof.keras._row_loss import RowLoss
from nanproof.keras._variables import Adjustable


def _log(probs: Any) -> Any:
    """Return the logarithm, with ``-inf`` and no gradient at 0."""
    return nf.xlogy(1.0, probs)


def _without(where: Any, entries: Any, fill: float) -> Any:
    return entries if where is None else ops.where(where, entries, fill)


class _ClassLoss(RowLoss):
    """A loss over classes that share a probability of 1."""

    _ADJUSTABLE: tuple[tuple[str, float], ...] = (("temperature", LARGEST["float32"]),)

    def _activation(self, logits: Any) -> Any:
        return nf.softmax(logits, self.axis)

    def _require_classes(self, shape: Shape, axis: int) -> None:
        if shape[axis] == 1:
            raise ValueError(
                f"`y_pred` has shape {shape}, with one class, so its loss would always be 0. For "
                "a head of one unit, use nanproof.keras.BinaryCrossEntropy."
            )


@register
class CrossEntropy(_ClassLoss):
    """`nanproof.cross_entropy` as a Keras loss, for class indices or probabilities.

    Nothing is clipped: a target on a dead class costs ``+inf``. A row that is masked, ignored
    or of weight 0 may hold anything, and gets gradient 0. A logit of ``+inf`` gives NaN.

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
        *_ClassLoss._ADJUSTABLE,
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

    def call(self, y_true: Any, y_pred: Any, where: Any = None) -> Any:
        """Return the loss of each row."""
        return self._of_logits(y_true, y_pred if self.from_logits else _log(y_pred), where)

    def _of_logits(self, y_true: Any, logits: Any, where: Any = None) -> Any:
        return nf.cross_entropy(
            _without(where, logits, -math.inf),
            y_true,
            self.axis,
            ignore_index=self.ignore_class,
            reduction="none",
            **self._options(),
        )

    def _fit_target(self, y_true: Any, shape: Shape, axis: int) -> tuple[Any, Any]:
        self._require_classes(shape, axis)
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
class KLDivergence(_ClassLoss):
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

    def call(self, y_true: Any, y_pred: Any, where: Any = None) -> Any:
        """Return the loss of each row."""
        if self.from_logits:
            return self._of_logits(y_true, y_pred, where)
        probs = _without(where, y_pred, 0.0)
        return nf.kl_divergence(y_true, probs, self.axis, normalize=self.normalize, base=self.base)

    def _of_logits(self, y_true: Any, logits: Any, where: Any = None) -> Any:
        kept = _without(where, logits, -math.inf)
        nats = nf.kl_divergence_from_logits(_log(y_true), kept, self.axis, **self._options())
        if not (self.from_logits or self.normalize):  # the target is taken as given
            total = nf.sum(y_true, self.axis)
            nats = nf.multiply_no_nan(nats, total) + nf.xlogx(total)
        return nats if self._unit is None else nats * self._unit

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return super().get_config() | {"normalize": self.normalize, "base": self.base}

    def _fit_target(self, y_true: Any, shape: Shape, axis: int) -> tuple[Any, Any]:
        if self.from_logits or self.normalize:
            self._require_classes(shape, axis)
        check_broadcasts_to("y_true", tuple(y_true.shape), shape)
        return y_true[(None,) * (len(shape) - len(y_true.shape))], None


@register
class BinaryCrossEntropy(RowLoss):
    """`nanproof.sigmoid_cross_entropy` as a Keras loss: its mean along `axis`, for each row.

    Nothing is clipped: a probability of 0 for what the target holds costs ``+inf``. An infinite
    logit is an overflow, and gives NaN. A row that is masked or of weight 0 may hold anything.

    Parameters
    ----------
    from_logits : bool
        Whether ``y_pred`` holds logits. **Unlike in Keras's own losses, this is the default.** If
        false it holds probabilities.
    label_smoothing : float or variable
        The share of each target, in [0, 1], that becomes one half.
    focal_gamma : float or variable
        At least 0. Each term is multiplied by ``(1 - its probability) ** focal_gamma``.
    axis : int
        The axis of ``y_pred`` that holds a row's units. ``y_true`` may lack it if there is one.
    reduction, name, dtype
        As for ``keras.losses.Loss``. Halves are computed and returned in float32.
    """

    _ADJUSTABLE = (("label_smoothing", 1), ("focal_gamma", LARGEST["float32"]))

    def __init__(
        self,
        *,
        from_logits: bool = True,
        label_smoothing: Adjustable = 0.0,
        focal_gamma: Adjustable = 0.0,
        axis: int = -1,
        reduction: str | None = "sum_over_batch_size",
        name: str = "binary_cross_entropy",
        dtype: Any = None,
    ) -> None:
        super().__init__(
            from_logits,
            axis,
            label_smoothing=label_smoothing,
            focal_gamma=focal_gamma,
            reduction=reduction,
            name=name,
            dtype=dtype,
        )

    def call(self, y_true: Any, y_pred: Any, where: Any = None) -> Any:
        """Return the loss of each row."""
        if self.from_logits:
            return self._of_logits(y_true, y_pred, where)
        probs = _without(where, y_pred, 0.5)
        return self._mean(y_true, _log(probs) - _log(1 - probs), where)

    def _of_logits(self, y_true: Any, logits: Any, where: Any = None) -> Any:
        logits = _without(where, logits, 0.0)
        factor = ops.where(ops.isinf(logits), math.nan, ops.ones_like(logits))
        return self._mean(y_true, logits * factor, where)

    def _mean(self, y_true: Any, logits: Any, where: Any) -> Any:
        options, target = self._options(), _without(where, y_true, 0.0)
        target = target + options["label_smoothing"] * (0.5 - target)
        gamma = options["focal_gamma"]
        losses = nf.sigmoid_cross_entropy(logits, target, focal_gamma=gamma, reduction="none")
        if where is None:
            return ops.mean(losses, self.axis)
        count = ops.sum(ops.where(where, ops.ones_like(losses), 0.0), self.axis)
        return ops.sum(ops.where(where, losses, 0.0), self.axis) / ops.maximum(count, 1.0)

    def _activation(self, logits: Any) -> Any:
        return ops.sigmoid(logits)

    def _fit_target(self, y_true: Any, shape: Shape, axis: int) -> tuple[Any, Any]:
        if len(y_true.shape) == len(shape) - 1 and shape[axis] == 1:
            y_true = ops.expand_dims(y_true, axis)
        if not same_shape(tuple(y_true.shape), shape):
            raise ValueError(
                f"`y_true` has shape {tuple(y_true.shape)}; it needs a probability for each entry "
                f"of `y_pred`, shape {shape}."
            )
        return y_true, None
