"""The report that `explain` returns."""

import linecache
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from nanproof._diagnosis.reporting.advice import advise, in_words
from nanproof._diagnosis.sites import Site
from nanproof._diagnosis.tracking.causes import Cause, Clue, Kind
from nanproof._diagnosis.tracking.overflows import LOUD_FUNCTIONS

Phase = Literal["input", "forward", "backward", "update"]

NOT_POSITIVE_DEFINITE = "The matrix is not positive definite, at least once it is rounded."

_LISTED_PARAMETERS = 8
_LISTED_OVERFLOWS = 3
_WHAT_HAPPENED = {
    Kind.INPUT: "was given a value that is not finite",
    Kind.WRITTEN: "wrote a NaN constant",
    Kind.UNINITIALISED: "left memory uninitialised",
    Kind.POLE: "is infinite at this point",
    Kind.INVALID: "made a NaN",
    Kind.CARRIED: "passed an infinite constant on to a gradient",
}


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """What `explain` found. Print it for the whole story.

    Attributes
    ----------
    ok : bool
        Whether no fault reached the result, a gradient or the state that the function updates.
        If so, the next four are None.
    phase : {"input", "forward", "backward", "update"} or None
        "input" if the bad value was there before the function ran, "forward" if it was made on
        the way to the result, "backward" if it was made in a gradient or spoils only those, and
        "update" if it spoils only the new state, as when an optimizer makes it.
    op : str or None
        The operation at fault, such as ``"log"`` or ``"nanproof.xlogx"``. For a backward fault
        it is the forward operation, and for an input the first operation to use it. This and the
        next two are None if the line cannot be named.
    filename : str or None
        The file of the user's own line that asked for that operation.
    lineno : int or None
        The number of that line.
    parameters : tuple of str
        The arguments and parameters whose gradient is not finite.
    """

    ok: bool
    phase: Phase | None = None
    op: str | None = None
    filename: str | None = None
    lineno: int | None = None
    parameters: tuple[str, ...] = ()
    _text: str = field(default="", repr=False, compare=False)
    # For a watcher: the culprit's `length` and `rows`, and whether it was spoiled state.
    _length: int = field(default=0, repr=False, compare=False)
    _rows: tuple[int, ...] = field(default=(), repr=False, compare=False)
    _is_in_state: bool = field(default=False, repr=False, compare=False)

    def __str__(self) -> str:
        return self._text

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:  # for notebooks
        printer.text(self._text)


Spoiled = list[tuple[str, list[Cause]]]  # named arrays, each with the causes that it holds


@dataclass
class Findings:
    """The causes of the non-finite entries at the end of a traced run."""

    result: list[Cause]
    gradients: Spoiled = field(default_factory=list)
    updates: Spoiled = field(default_factory=list)
    overflows: list[Cause] = field(default_factory=list)  # whether or not they arrived
    notes: list[str] = field(default_factory=list)
    alarms: list[Cause] = field(default_factory=list)  # those whose limit nanproof took
    gaps: list[str] = field(default_factory=list)  # what was not checked


@dataclass(frozen=True)
class Sighting:
    """A NaN that only an untraced run gave."""

    phase: Phase
    detail: str
    parameters: tuple[str, ...] = ()


def conclude(findings: Findings, target: str = "the result") -> Explanation:
    """Choose the fault to blame, and write it up."""
    in_result = [cause for cause in findings.result if cause.culprit]
    # Unlike a result, a gradient has no use for a deliberate infinity.
    in_gradients = [cause for _, causes in findings.gradients for cause in causes]
    in_updates = [cause for _, causes in findings.updates for cause in causes if cause.culprit]
    if findings.alarms and not (in_result or in_gradients or in_updates):
        in_result, target = findings.alarms, "the input of a nanproof function"
    faults = in_result or in_gradients or in_updates
    if in_result and all(cause.is_guess for cause in in_result):  # such as a float in a history
        faults = [cause for cause in in_updates if cause.is_nan and not cause.is_guess] or faults
    if not faults:
        return Explanation(ok=True, _text="\n".join(_all_clear(findings, target)))

    fault = min(faults, key=Cause.urgency)
    if in_result and fault.passed_backward:
        # A step's result holds its loss, beside new weights that the fault reached by a gradient.
        origin = (fault.culprit or fault).site
        direct = (c for c in faults if c.is_nan == fault.is_nan and not c.passed_backward)
        fault = next((c for c in direct if (c.culprit or c).site == origin), fault)
    culprit = fault.culprit or fault
    phase: Phase = "forward" if in_result else "backward" if in_gradients else "update"
    target = {"forward": target, "backward": "a gradient", "update": "the updated state"}[phase]
    if culprit.kind is Kind.INPUT or fault.passed_backward:
        phase = "input" if culprit.kind is Kind.INPUT else "backward"
    parameters = tuple(name for name, causes in findings.gradients if causes)
    damage = _listed(
        f"Gradients affected ({len(parameters)} of {len(findings.gradients)})", parameters
    )
    updated = {name: None for name, causes in findings.updates if any(c.culprit for c in causes)}
    damage += _listed("Updated state affected", tuple(updated))
    if culprit.kind is Kind.UNSEEN:
        lines = [
            f"NaN in {target} ({phase}), but explain cannot name the line.",
            f"No traced operation made it: {culprit.detail}",
        ]
        text = "\n".join(lines + damage + findings.notes)
        return Explanation(ok=False, phase=phase, parameters=parameters, _text=text)

    lines = [_headline(fault, culprit, phase, target), *_place(culprit.site), "", "Chain:"]
    lines += [f"  {number}. {_link(cause)}" for number, cause in enumerate(fault.chain, 1)]
    lines += _zero(culprit) + _about_the_matrix(culprit) + damage
    others = {_short(c.culprit.site) for c in faults if c.culprit} - {_short(culprit.site)}
    if others:
        lines.append(f"Other faults that reach {target}: {', '.join(sorted(others))}")
    if any(cause.is_guess for cause in fault.chain):
        lines.append("The value left the traced arrays, so this is only its likeliest origin.")
    if phase == "input":
        lines.append("Mend it at its source; nf.check_finite lists every bad array.")
    for cure in advise(fault, spoils_gradient_only=phase == "backward"):
        lines.append(f"Fix: {in_words(cure, culprit)}")
    blamed = {link.site for cause in faults for link in cause.chain}
    lines += _overflows([cause for cause in findings.overflows if cause.site not in blamed])
    return Explanation(
        ok=False,
        phase=phase,
        op=_name(culprit),
        filename=culprit.site.filename,
        lineno=culprit.site.lineno,
        parameters=parameters,
        _text="\n".join(lines + findings.notes),
        _length=culprit.length,
        _rows=culprit.rows,
        _is_in_state=Clue.IN_STATE in culprit.clues,
    )


def conclude_unlocated(sighting: Sighting) -> Explanation:
    """Write up a fault that tracing makes vanish."""
    lines = [
        f"The untraced call fails ({sighting.phase}), but explain cannot name the line:",
        f"  {sighting.detail}",
        "The traced run has no fault. Tracing switches off compilers and fused kernels, and "
        "switches gradients on; the function may also differ from one call to the next.",
    ]
    return Explanation(
        ok=False, phase=sighting.phase, parameters=sighting.parameters, _text="\n".join(lines)
    )


def _all_clear(findings: Findings, target: str) -> list[str]:
    count = len(findings.gradients)
    reached = target + (f" or a gradient ({count} checked)" if count else "")
    if findings.overflows:
        lines = [f"No NaN reached {reached}.", *_overflows(findings.overflows)]
    else:
        lines = [f"No fault reached {reached}."]
    origins = dict.fromkeys(_link(cause.chain[0]) for cause in findings.result)
    if origins:
        lines += ["The result holds deliberate infinities:", *(f"  {line}" for line in origins)]
    return lines + findings.gaps + findings.notes


def _overflows(causes: list[Cause]) -> list[str]:
    lines = []
    for cause in causes[:_LISTED_OVERFLOWS]:
        lines += [
            f"Warning: {_name(cause)} {_overflowed(cause)}.",
            *_place(cause.site),
            f"It ended finite, so a value may be wrong: {cause.detail}",
            *(f"Fix: {cure.value}" for cure in advise(cause)),
        ]
    return lines


def _overflowed(cause: Cause) -> str:
    limit = f" {cause.dtype}, whose largest value is {cause.largest}" if cause.dtype else ""
    return f"overflowed{limit}"


def _zero(culprit: Cause) -> list[str]:
    """Say where the value came from at which the operation is singular."""
    context = culprit.context
    is_at_point = culprit.kind is Kind.POLE or (
        culprit.is_nan and Clue.ZERO_OPERAND in culprit.clues
    )
    if context is None or culprit.parent:
        return []
    rounding = context.rounding
    if rounding and (is_at_point or rounding.is_cancellation):
        left = "an exact 0 or a rounding error" if is_at_point else "only rounding error"
        how = f"cancellation, which leaves {left}" if rounding.is_cancellation else "rounding"
        return [
            f"Its operand got there by {how}:",
            f"  {_short(rounding.site)}, {rounding.name}: {rounding.detail}",
        ]
    if not is_at_point:
        return []
    is_true_zero = context.is_truly_singular and not context.step.is_a("log1p|atanh")
    return ["Its operand is a true 0: no small number was rounded to it."] if is_true_zero else []


def _about_the_matrix(culprit: Cause) -> list[str]:
    """Say why a decomposition of a finite matrix fails."""
    words = set(re.split("[_ ]", culprit.op.replace("self_adjoint_eig", "eigh")))
    if culprit.parent or culprit.kind is Kind.INPUT or culprit.site.function:
        return []
    if "cholesky" in words and not culprit.backward:
        return [NOT_POSITIVE_DEFINITE]
    if words & {"eig", "eigh"}:
        return ["The gradient of eigenvectors is infinite at repeated eigenvalues."]
    if "svd" in words:
        return [
            "The gradient of singular vectors divides by the singular values and their gaps: look "
            "for a 0 among them, or repeated eigenvalues of the matrix times its transpose."
        ]
    return []


def _listed(title: str, names: tuple[str, ...]) -> list[str]:
    more = len(names) - _LISTED_PARAMETERS
    listed = ", ".join(names[:_LISTED_PARAMETERS]) + (f" and {more} more" if more > 0 else "")
    return [f"{title}: {listed}"] if names else []


def _name(cause: Cause) -> str:
    return cause.op if cause.site.function is None else f"nanproof.{cause.site.function}"


def _headline(fault: Cause, culprit: Cause, phase: Phase, target: str) -> str:
    subject = _name(culprit)
    happened = _WHAT_HAPPENED.get(culprit.kind, "is infinite")
    if culprit.kind is Kind.OVERFLOW:
        happened = _overflowed(culprit)
    if culprit.site.function in LOUD_FUNCTIONS and culprit.parent and not culprit.backward:
        happened = "was given an infinity, and takes it for an overflow"
    elif culprit.backward or (phase == "backward" and culprit.kind is Kind.POLE):
        subject = f"the derivative of {subject}"
    elif culprit.site.function is not None and culprit.is_nan and phase == "forward":
        happened = "was given input outside its domain"
    symptom = "NaN" if fault.is_nan else "Infinity"
    return f"{symptom} in {target} ({phase}): {subject} {happened}."


def _place(site: Site) -> list[str]:
    lines = [f'  File "{site.filename}", line {site.lineno}']
    if source := linecache.getline(site.filename, site.lineno).strip():
        lines.append(f"    {source}")
    if site.inside is not None:
        lines.append('  inside "{}", line {}, in {}'.format(*site.inside))
    if site.layer:
        lines.append(f"  in layer {site.layer}")
    return lines


def _short(site: Site) -> str:
    name = site.filename.replace("\\", "/").rpartition("/")[2]
    return f"{name}:{site.lineno}"


def _link(cause: Cause) -> str:
    where = _short(cause.site) + (f" ({cause.site.layer})" if cause.site.layer else "")
    step = f"backward of {_name(cause)}" if cause.backward else _name(cause)
    index = f" at index {cause.index}" if cause.index else ""
    remark = {Kind.MASK: ", a mask", Kind.EXACT: ", its exact value"}.get(cause.kind, "")
    return f"{where}, {step}: {cause.detail}{index}{remark}"
