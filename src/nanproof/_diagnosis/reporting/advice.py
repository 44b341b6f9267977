"""Choose the cure for a fault, from where its chain begins.

The operation alone never decides. A cure for the wrong formula removes the NaN and leaves a wrong
number, so a formula that is not recognised gets none.
"""

from nanproof._diagnosis.reporting import patterns
from nanproof._diagnosis.reporting.cures import Cure
from nanproof._diagnosis.tracking.causes import Cause, Clue, Kind
from nanproof._diagnosis.tracking.history import Context
from nanproof._diagnosis.tracking.steps import Step

# The operations that a row of masks spoils.
_AT_MASKS = {
    "attention": Cure.ATTENTION,
    "cross_entropy": Cure.CROSS_ENTROPY,
    "log_softmax": Cure.LOG_SOFTMAX,
    "logaddexp": Cure.LOGADDEXP,
    "logcumsumexp": Cure.LOGCUMSUMEXP,
    "logsumexp": Cure.LOGSUMEXP,
    "nll_loss": Cure.CROSS_ENTROPY,
    "softmax": Cure.SOFTMAX,
}
_PATCHED = (Cure.ATTENTION, Cure.CROSS_ENTROPY, Cure.LOG_SOFTMAX, Cure.LOGSUMEXP, Cure.SOFTMAX)
# The operations whose derivative fails at one point.
_AT_POINTS = {"atan2": Cure.ATAN2, "entr": Cure.XLOGY, "xlogy": Cure.XLOGY}
_ARITHMETIC = "add|sub|mul|div|neg|log|log1p?"


def advise(fault: Cause, *, spoils_gradient_only: bool = False) -> list[Cure]:
    """Return the cures for the culprit in a fault's chain, the best first."""
    culprit = fault.culprit or fault
    if culprit.kind is Kind.INPUT:
        return [Cure.MISSING_DATA] if Clue.MAY_BE_MISSING_DATA in culprit.clues else []
    if culprit.site.function is not None or culprit.context is None:
        return []
    context, step = culprit.context, culprit.context.step
    later = fault.chain[len(culprit.chain) :]
    if spoils_gradient_only and _is_discarded(fault, culprit, step):
        return [Cure.APPLY_WHERE]
    if culprit.parent is None and (cure := _for_geometry(culprit, step)):
        return [cure]
    if step.is_a("sqrt") and spoils_gradient_only and culprit.kind is not Kind.OVERFLOW:
        return _for_root([culprit, *later], context)
    if culprit.parent is not None:  # which is a deliberate infinity
        cure = _for_mask(culprit, step)
    elif step.is_a("pow") and spoils_gradient_only and Clue.ZERO_OPERAND in culprit.clues:
        cure = _for_power_of_zero([culprit, *later], context)
    elif culprit.kind is Kind.OVERFLOW:
        cure = _AT_POINTS.get(step.name) if culprit.backward else _for_overflow(culprit, step)
    elif step.is_a("log|log2|log10|log1p"):
        cure = _for_log_of_zero(later, context) if context.is_singular else None
    elif step.is_a("div|reciprocal|rsqrt"):
        cure = _for_division(context) if context.is_singular else None
    elif spoils_gradient_only:
        cure = _for_derivative(step)
    else:
        cure = _for_invalid_value(culprit, step)
    return [] if cure is None else [cure]


def in_words(cure: Cure, culprit: Cause) -> str:
    if cure is not Cure.APPLY_WHERE or culprit.context is None:
        return cure.value
    step, words = culprit.context.step, str(cure.value)
    selections = step.after(f"{_ARITHMETIC} {_ARITHMETIC} where")
    fills = {x.fill for where in selections for x in where.inputs if x.fill is not None}
    if not selections or fills == {0}:
        return words.format(fill="")
    return words.format(fill=f", fill={fills.pop() if len(fills) == 1 else 'the_other_side'}")


def _is_discarded(fault: Cause, culprit: Cause, step: Step) -> bool:
    """Tell whether the bad entry reached the gradient after something selected others."""
    if not step.is_elementwise or culprit.parent is not None:
        return False
    if culprit.is_nan and not culprit.backward and step.is_a("log|log1p|acos|asin|acosh|atanh"):
        return True  # only a selection removes a NaN
    if culprit.is_nan and step.is_a("pow|sqrt|rsqrt") and Clue.NEGATIVE_BASE in culprit.clues:
        return True
    nan = next((link for link in fault.chain if link.backward and link.is_nan), None)
    is_unused = nan is not None and (Clue.ZERO_OPERAND in nan.clues or not culprit.backward)
    return is_unused and bool(step.after(f"{_ARITHMETIC} {_ARITHMETIC} where|nan_to_num|nansum"))


def _for_geometry(culprit: Cause, step: Step) -> Cure | None:
    """These come first, since to cure only the division in them would leave a wrong gradient."""
    if step.is_a("eigh|svd"):
        return patterns.for_decomposition(step) if culprit.backward else None
    if culprit.kind is Kind.OVERFLOW:
        return None
    if step.is_a("div|reciprocal|sqrt|norm") and patterns.is_rotation_angle(step):
        return Cure.ROTATION_MATRIX
    is_of_angle = step.is_a("acos|div") and patterns.is_angle_of_rotation(step)
    return Cure.ROTATION_VECTOR if is_of_angle else None


def _for_power_of_zero(links: list[Cause], context: Context) -> Cure | None:
    exponent = context.step.inputs[-1].constant
    return Cure.POWER if _is_plain_pole(links, context) and (exponent or 0) >= 0 else None


def _is_plain_pole(links: list[Cause], context: Context) -> bool:
    """A slope of 0 from above may cancel the pole, as in cos(sqrt(x)), and leave a finite limit."""
    is_cancelled = any(link.is_nan and link.context is context for link in links)
    return context.is_truly_singular and not is_cancelled


def _for_overflow(culprit: Cause, step: Step) -> Cure | None:
    if patterns.is_rising_factorial(step):
        return Cure.LOG_RISING_FACTORIAL
    is_half = culprit.dtype == "float16"
    if patterns.scales_logits(step):
        return Cure.TEMPERATURE
    if step.is_a("exp"):
        is_estimate = is_half and patterns.is_kl_estimate(step)
        return Cure.KL_ESTIMATE if is_estimate else patterns.for_exp(step)
    if step.is_a("expm1|cosh") and step.after("log"):
        return Cure.LOG_COSH if step.is_a("cosh") else Cure.INVERSE_SOFTPLUS
    if step.is_a("matmul") and is_half and step.after("div|mul? add|where? softmax matmul"):
        return Cure.ATTENTION
    if exps := step.made_as("sum|cumsum|add exp"):
        return patterns.for_exp(exps[0])
    is_in_range = step.is_a("sum|mean") or Clue.LENGTH_IN_RANGE in culprit.clues
    for total in step.after("sum|mean") if step.is_a("square") else [step]:
        if cure := patterns.for_length(total, is_in_range=is_in_range):
            return cure
    return Cure.MEAN if step.is_a("mean") else None


def _for_log_of_zero(later: list[Cause], context: Context) -> Cure | None:
    log = context.step
    if cure := patterns.for_normal_mass(log):
        return cure
    if context.rounding is not None:
        return patterns.for_rounded_probability(log, context.rounding.step)
    nan = next((link for link in later if link.is_nan and not link.backward), None)
    if nan is None or nan.context is None:
        return None
    if log.is_a("log") and nan.context.step in log.after("mul"):
        return Cure.XLOGY
    is_mask = nan.context.step.is_a(patterns.SOFTMAXES)
    return _for_mask(nan, nan.context.step) if is_mask else None


def _for_mask(culprit: Cause, step: Step) -> Cure | None:
    """Return the cure for an operation that turned a deliberate infinity into a fault."""
    if cure := _AT_MASKS.get(step.name):
        if step.is_a("attention") and Clue.EMPTY_ROW not in culprit.clues:
            return None
        if step.is_a("log_softmax") and step.after("nll_loss"):
            cure = Cure.CROSS_ENTROPY
        return Cure.PATCH if cure in _PATCHED and culprit.site.is_patchable else cure
    if culprit.backward:
        return Cure.TEMPERATURE if patterns.scales_logits(step) else None
    if step.is_a("sub") and step.before("clamp|amax|reduce_max") and (exps := step.after("exp")):
        return patterns.for_exp(exps[0])
    if step.is_a("sub") and len(step.before("log_softmax")) == 2 and step.after("mul sum"):
        return Cure.KL
    if step.is_a("mul") and Clue.ZERO_OPERAND in culprit.clues:
        return patterns.for_weighted_logs(step) or Cure.MULTIPLY
    return None


def _for_division(context: Context) -> Cure | None:
    step = context.step
    if cure := patterns.for_quotient(step):
        return cure
    if context.rounding is not None:
        origin = context.rounding.step
        return patterns.for_exp(origin) if origin in step.before("sum exp") else None
    if step.is_a("rsqrt") or len(step.inputs) > 2:
        return None
    if patterns.is_masked_mean(step):
        return Cure.MEAN
    if patterns.may_have_a_limit(step):
        return None
    return Cure.TEMPERATURE if patterns.scales_logits(step) else Cure.DIVIDE


def _for_root(links: list[Cause], context: Context) -> list[Cure]:
    if not context.is_singular:
        return []
    totals = context.step.before("sum|mean|var")
    cure = patterns.for_length(totals[0], is_in_range=True) if totals else None
    return [*([cure] if cure else []), *([Cure.SQRT] if _is_plain_pole(links, context) else [])]


def _for_derivative(step: Step) -> Cure | None:
    if step.is_a("norm|std"):
        return patterns.for_length(step, is_in_range=True)
    return Cure.ANGLE if _is_angle(step) else _AT_POINTS.get(step.name)


def _for_invalid_value(culprit: Cause, step: Step) -> Cure | None:
    if step.is_a("nll_loss"):
        return Cure.PATCH if culprit.site.is_patchable else Cure.CROSS_ENTROPY
    if _is_angle(step) and Clue.ALMOST_ONE in culprit.clues:
        return Cure.ANGLE
    if step.is_a("std|var"):
        return Cure.ONE_ENTRY
    return Cure.MEAN if step.is_a("mean") else None


def _is_angle(step: Step) -> bool:
    return bool(step.made_as("acos clamp? clamp? div|cosine_similarity|sum|matmul"))
