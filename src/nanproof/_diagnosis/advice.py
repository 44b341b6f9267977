"""Which nanproof function cures which fault."""

import re

from .causes import Cause, Kind

# By a pattern in the name of an operation in the chain. The first match wins.
_FUSED = {
    "attention": "nf.attention gives zeros for a query with no key.",
    "cross_entropy": "nf.cross_entropy takes infinite logits and empty rows.",
    "nll_loss": "nf.nll_loss and nf.cross_entropy give 0 when every target is ignored.",
    "log_softmax": "nf.log_softmax takes infinite logits, and gives -inf for an all-masked row.",
    "softmax": "nf.softmax takes infinite logits, and gives zeros for an all-masked row.",
    "logsumexp": "nf.logsumexp has gradient 0 for an all-masked row.",
    "logaddexp": "nf.logaddexp has gradient 0 where both operands are -inf.",
    "xlogy": "nf.xlogy has a finite gradient where x is 0.",
    "entr": "nf.entropy and nf.xlogx have gradient 0 at a probability of 0.",
    "^(linalg_)?(vector_)?norm": "nf.norm and nf.normalize take zero and very large vectors.",
    "std": "nf.std has gradient 0 for a constant row.",
    "acos": "nf.angle gives the angle between two vectors, with gradient 0 at 0 and pi.",
}
_DISCARDED = (
    "nf.apply_where(condition, fn, x) keeps the unselected side of a where out of the gradient. "
    "Discarding a value afterwards is too late: its gradient of 0 times NaN or inf is NaN."
)


def advise(chain: list[Cause], culprit: Cause, phase: str) -> list[str]:
    """Return the cures for a fault, the likeliest first."""
    if phase == "input":
        return [
            "Mend it at its source; nf.check_finite lists every bad array. If it marks missing "
            "data, use nf.replace_nan or a where= mask."
        ]
    if culprit.site.function is not None:
        return []
    cures = [cure] if (cure := _cure(chain, culprit, phase)) else []
    if phase == "backward" and _was_discarded(chain, culprit):
        cures.insert(0, _DISCARDED)
    return cures


def _was_discarded(chain: list[Cause], culprit: Cause) -> bool:
    """Tell whether the operation at fault was reached by a gradient of 0."""
    if culprit.is_nan and not culprit.backward:  # and yet the result is sound
        return True
    steps = [cause for cause in chain if cause.backward]
    nan = next((cause for cause in steps if cause.is_nan), None)
    if nan is None or any(re.search(pattern, nan.op) for pattern in _FUSED):
        return False
    return nan.has_zero_operand and nan.op == steps[0].op and chain[0].kind is not Kind.MASK


def _cure(chain: list[Cause], culprit: Cause, phase: str) -> str | None:
    last = chain[-1]
    for pattern, cure in _FUSED.items():
        if any(re.search(pattern, cause.op) for cause in (culprit, last)):
            return cure
    if culprit.op == "exp" and culprit.kind is Kind.OVERFLOW:
        return "nf.softmax, nf.logsumexp, nf.softplus and nf.log_sigmoid never form a large exp."
    if culprit.op in ("log", "log2", "log10") and culprit.kind is Kind.POLE:
        if last.op == "mul":
            return "nf.xlogx(x) and nf.xlogy(x, y) are 0 where x is 0; so is a term of nf.entropy."
        return "nf.log_softmax and nf.log_sigmoid take the logarithm before it can underflow."
    if culprit.op == "log1p" and culprit.kind is Kind.POLE:
        return "nf.log1mexp(x) is log(1 - exp(x)), accurate up to x = 0."
    if culprit.op in ("sqrt", "pow") and phase == "backward" and culprit.has_zero_operand:
        return "nf.sqrt, nf.norm and nf.std have gradient 0 at 0."
    if culprit.op == "sub" and culprit.parent is not None:
        return "If this shifts logits by their maximum, nf.softmax takes an all-masked row."
    if last.op == "mul" and last.is_nan and last.has_zero_operand:
        if chain[0].kind is Kind.MASK:
            return (
                "0 times a mask's -inf is NaN. nf.softmax, nf.entropy_from_logits and "
                "nf.cross_entropy take the mask as where=; nf.multiply_no_nan lets 0 win."
            )
        return "nf.multiply_no_nan(x, y) is 0 where y is 0, whatever x is."
    if culprit.op == "div" and culprit.has_zero_operand:
        return "nf.divide_no_nan(x, y) is 0 where y is 0; nf.normalize takes a zero vector."
    return None
