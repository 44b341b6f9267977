"""Recognise the textbook formulas that nanproof has a function for."""

from nanproof._diagnosis.reporting.cures import Cure
from nanproof._diagnosis.tracking.steps import Step

SOFTMAXES = "softmax|log_softmax|cross_entropy"
_COMPARISONS = "eq|ne|gt|ge|lt|le|equal|not_equal|greater|greater_equal|less|less_equal"
_REARRANGING = "pick|clamp|add|diag|where|pad"


def scales_logits(step: Step) -> bool:
    """Tell whether `step` applies a temperature."""
    return step.is_scaling and bool(step.after(f"where? {SOFTMAXES}"))


def is_kl_estimate(exp: Step) -> bool:
    """Tell whether `exp` is followed by the subtraction of 1 and of its own operand."""
    return any(
        first.inputs[0] is exp
        and second.inputs[0] is first
        and (first.takes(1) or second.takes(1))
        and exp.inputs[0] in (first.inputs[-1], second.inputs[-1])
        for first in exp.after("sub")
        for second in first.after("sub")
    )


def for_exp(exp: Step) -> Cure | None:
    """Return the cure for an exponential that left the range, by what is done with it."""
    for weights in exp.after("where?"):
        for quotient in weights.after("sum div"):
            if quotient.inputs[0] in weights.after("pick?"):
                return Cure.LOG_SOFTMAX if quotient.after("pick? log") else Cure.SOFTMAX
    if exp.after("sum log"):
        return Cure.LOGSUMEXP
    if exp.after("cumsum log"):
        return Cure.LOGCUMSUMEXP
    if exp.after("log1p"):
        return Cure.SOFTPLUS
    if any(s.inputs[0] is exp and s.takes(1) and s.after("log") for s in exp.after("sub")):
        return Cure.INVERSE_SOFTPLUS
    for total in exp.after("add"):
        if total.after("log") and len(total.before("exp")) == 2:
            return Cure.LOGADDEXP
        if total.takes(1) and total.after("log"):
            return Cure.SOFTPLUS
        if total.takes(1) and _divides_a_factor(total):
            return Cure.SIGMOID
    return None


def _divides_a_factor(total: Step) -> bool:
    numerators = [step.inputs[0] for step in total.after("div") if step.inputs[-1] is total]
    # Not (exp(x) - 1) / (exp(x) + 1), which is a tanh.
    is_factor = any(not x.made_as("add|sub exp") for x in numerators)
    return is_factor or bool(total.after("reciprocal"))


def for_rounded_probability(log: Step, origin: Step) -> Cure | None:
    """Return the cure for the logarithm of what `origin` rounded to 0, or to 1."""
    if log.is_a("log1p"):
        direct, complemented = [], [neg.inputs[0] for neg in log.before("neg")]
    else:
        direct = [step.inputs[0] for step in log.before("pick?")]
        complemented = [s.inputs[-1] for s in log.before("sub") if s.inputs[0].constant == 1]
    if origin.is_a("sigmoid") and origin in direct + complemented:
        return Cure.LOG_SIGMOID
    if origin.is_a("exp") and origin in complemented:
        return Cure.LOG1MEXP
    if origin.is_a("tanh") and any(step in complemented for step in origin.after("square")):
        return Cure.LOG_COSH
    if origin.is_a("softmax|softplus") and origin in direct:
        return Cure.LOG_SOFTMAX if origin.is_a("softmax") else Cure.LOG_SOFTPLUS
    if origin.is_a("exp") and any(origin in step.inputs for step in direct):
        return for_exp(origin)
    return None


def for_length(total: Step, *, is_in_range: bool) -> Cure | None:
    """Return the cure for a norm, a deviation or a total of squares."""
    for quotient in total.after("eps? sqrt|rsqrt? eps? mul? eps? reciprocal? div|mul"):
        if cure := for_quotient(quotient):
            return cure
    if not is_in_range:
        return None
    is_root = bool(total.after("sqrt"))
    if total.is_a("norm") or (is_root and total.made_as("sum square")):
        return Cure.NORM
    is_variance = total.is_a("var") or any(map(_is_centred, _squared(total, "mean")))
    return Cure.STD if total.is_a("std") or (is_root and is_variance) else None


def for_quotient(step: Step) -> Cure | None:
    """Return the cure for an array that is divided by its own size."""
    if step.is_a("rsqrt|reciprocal"):
        return next(filter(None, map(for_quotient, step.after("mul"))), None)
    if len(step.inputs) != 2:
        return None
    if step.is_a("div"):
        return _for_scaled(step.inputs[0], step.inputs[1])
    for x, inverse in (step.inputs, step.inputs[::-1]) if step.is_a("mul") else ():
        if inverse.is_a("rsqrt|reciprocal"):
            size = Step("sqrt", inverse.inputs) if inverse.is_a("rsqrt") else inverse.inputs[0]
            return _for_scaled(x, size)
    return None


def _for_scaled(x: Step, size: Step) -> Cure | None:
    of_means = _squared(size, "sqrt eps? mean")
    spreads = size.made_as("eps? std") + size.made_as("eps? sqrt eps? var")
    deviations = [y for y in _squared(size, "eps? sqrt eps? mean") if _is_centred(y)]
    if _is_centred(x) and any(y.inputs[0] in (x, x.inputs[0]) for y in spreads + deviations):
        return Cure.STANDARDIZE
    if x in of_means:
        return Cure.RMS_NORMALIZE
    if x in _measured(size):
        return Cure.NORMALIZE
    vectors = {v for both in size.made_as("eps? mul") for f in both.inputs for v in _measured(f)}
    products = x.made_as("sum mul") + x.made_as("matmul")
    return Cure.COSINE if any(set(p.inputs) == vectors for p in products) else None


def _squared(step: Step, path: str) -> list[Step]:
    return [square.inputs[0] for square in step.made_as(f"{path} square")]


def _measured(length: Step) -> list[Step]:
    """Return the vector whose Euclidean length this is, if it is one."""
    norms = [norm.inputs[0] for norm in length.made_as("eps? norm")]
    return norms + _squared(length, "eps? sqrt eps? sum")


def _is_centred(x: Step) -> bool:
    return x.is_a("sub") and any(x.inputs[0] in mean.inputs for mean in x.before("mean"))


def is_masked_mean(quotient: Step) -> bool:
    """Tell whether `quotient` is ``sum(x * mask) / sum(mask)``, or the same with a `where`."""
    total, count = quotient.inputs[0], quotient.inputs[-1]
    applied = [mask for terms in total.made_as("sum mul|where") for mask in _masks_in(terms)]
    counted = [step.inputs[0] for step in count.made_as("sum")]
    return any(_is_same_mask(a, b) for a in applied for b in counted)


def _masks_in(step: Step) -> list[Step]:
    """Return the operands that make `step` 0 where they are false."""
    if step.is_a("mul"):
        return step.inputs
    if len(step.inputs) != 3:
        return []
    condition, if_true, if_false = step.inputs
    if if_true.fill == 0:
        return condition.inputs if condition.is_a("not") else []
    return [condition] if if_false.fill == 0 else []


def _is_same_mask(a: Step, b: Step) -> bool:
    """A comparison such as ``labels != padding`` is often written out twice."""
    if a.name == b.name and a.is_a(_COMPARISONS):
        return all(map(_is_same_mask, a.inputs, b.inputs))
    return a is b or (a.constant is not None and a.constant == b.constant)


def may_have_a_limit(quotient: Step) -> bool:
    """Tell whether a factor may vanish with the divisor, as in sin(x) / x, which tends to 1."""
    divisor = quotient.inputs[-1 if quotient.is_a("div") else 0]
    if quotient.is_a("div") and quotient.inputs[0].is_related_to(divisor):
        return True
    products = quotient.after("mul? mul")
    factors = {factor for product in products for factor in product.inputs} - {quotient, *products}
    # The inverse of a square, times a size, is how classes or cells are weighted.
    return not divisor.is_a("square") and any(f.is_related_to(divisor) for f in factors)


def for_weighted_logs(product: Step) -> Cure | None:
    """Return the cure for a sum of log-probabilities, each times a probability."""
    if len(product.inputs) != 2 or not product.after("neg? sum"):
        return None
    for logs, weights in (product.inputs, product.inputs[::-1]):
        if logs.is_a("log_softmax"):
            own = logs.after("exp") + logs.inputs[0].after("softmax")
            return Cure.ENTROPY if weights in own else Cure.CROSS_ENTROPY
    return None


def for_normal_mass(log: Step) -> Cure | None:
    """Return the cure for the logarithm of a normal distribution function, or of a difference."""
    masses = log.comes_from("ndtr", "add|sub|mul|div|neg")
    if len(masses) == 2 and log.before("mul|div? sub"):
        return Cure.LOG_NDTR_INTERVAL
    return Cure.LOG_NDTR if len(masses) == 1 else None


def is_rising_factorial(step: Step) -> bool:
    """Tell whether `step` is one of the two terms of ``lgamma(x + n) - lgamma(x)``."""
    totals = step.before("add") + step.inputs[0].after("add") if step.is_a("lgamma") else []
    return any(
        set(top.after("add|sub? add|sub? sub")) & set(bottom.after("add? sub"))
        for total in totals
        for top in total.after("lgamma")
        for term in total.inputs
        for bottom in term.after("lgamma")
    )


def for_decomposition(step: Step) -> Cure | None:
    """Return the cure for a matrix that is put together again from its factors."""
    if step.is_a("svd"):
        # With the singular values between them, the product would have a third factor.
        products = step.after("pick? matmul") + step.after("pick? matmul matmul")
        is_polar = any(set(p.comes_from("svd", "pick|matmul")) == {step} for p in products)
        return (
            Cure.POLAR
            if is_polar and not step.after("pick? diag? mul|sqrt|log matmul|mul")
            else None
        )
    for function in step.leads_to("sqrt|rsqrt|log", _REARRANGING) if step.is_a("eigh") else ():
        if function.leads_to("matmul", f"{_REARRANGING}|mul|div|reciprocal"):
            divisions = function.leads_to("div|reciprocal", _REARRANGING)
            if function.is_a("log"):
                return Cure.MATRIX_LOG
            return Cure.MATRIX_RSQRT if function.is_a("rsqrt") or divisions else Cure.MATRIX_SQRT
    return None


def is_rotation_angle(step: Step) -> bool:
    """Tell whether `step` is, or divides by, a length whose sine and cosine are both taken."""
    lengths = [step, *step.comes_from("norm|sqrt", "pick|square")]
    return any(
        x.is_a("norm|sqrt") and all(x.leads_to(f, "pick|mul|div") for f in ("sin", "cos"))
        for x in lengths
    )


def is_angle_of_rotation(step: Step) -> bool:
    """Tell whether `step` is, or divides by the sine of, ``acos((trace - 1) / 2)``."""
    angles = [step, *step.comes_from("acos", "sin|mul")]
    halved = [x for angle in angles for x in angle.made_as("acos clamp? clamp? div|mul")]
    return any(
        x.takes(1)
        for half in halved
        for x in half.before("sub")
        if half.takes(2) or half.takes(0.5)
    )
