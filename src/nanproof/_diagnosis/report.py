"""The report that `explain` returns."""

import linecache
from dataclasses import dataclass, field
from typing import Any, Literal

from .advice import advise
from .causes import Cause, Kind
from .sites import Site

Phase = Literal["input", "forward", "backward"]

_LISTED_PARAMETERS = 8
_WHAT_HAPPENED = {
    Kind.INPUT: "was given a value that is not finite",
    Kind.WRITTEN: "wrote a NaN constant",
    Kind.UNINITIALISED: "left memory uninitialised",
    Kind.OVERFLOW: "overflowed",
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
        Whether no fault reached the result or a gradient. If so, the next four are None.
    phase : {"input", "forward", "backward"} or None
        "input" if the bad value was there before the function ran, "forward" if it was made on
        the way to the result, and "backward" if it spoils gradients only.
    op : str or None
        The operation at fault, such as ``"log"`` or ``"nanproof.xlogx"``. For a backward fault
        it is the forward operation, and for an input the first operation to use it.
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

    def __str__(self) -> str:
        return self._text

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:  # for notebooks
        printer.text(self._text)


@dataclass
class Findings:
    """The causes of the non-finite entries at the end of a run."""

    result: list[Cause]
    gradients: list[tuple[str, list[Cause]]]
    notes: list[str]


def conclude(findings: Findings, target: str = "the result") -> Explanation:
    """Choose the fault to blame, and write it up."""
    spoiled = tuple(name for name, causes in findings.gradients if causes)
    in_result = [cause for cause in findings.result if cause.culprit]
    # Unlike a result, a gradient has no use for a deliberate infinity.
    faults = in_result or [cause for _, causes in findings.gradients for cause in causes]
    if not faults:
        return Explanation(ok=True, _text="\n".join(_all_clear(findings, target)))

    fault = min(faults, key=Cause.urgency)
    chain, culprit = fault.chain, fault.culprit or fault
    phase: Phase = "backward" if fault.backward or not in_result else "forward"
    if culprit.kind is Kind.INPUT:
        phase = "input"
    target = target if in_result else "a gradient"
    lines = [_headline(fault, culprit, phase, target), *_place(culprit.site), "", "Chain:"]
    lines += [f"  {number}. {_link(cause)}" for number, cause in enumerate(chain, 1)]
    if spoiled:
        names = ", ".join(spoiled[:_LISTED_PARAMETERS])
        more = len(spoiled) - _LISTED_PARAMETERS
        lines.append(
            f"Gradients affected ({len(spoiled)} of {len(findings.gradients)}): {names}"
            + (f" and {more} more" if more > 0 else "")
        )
    others = {_short(c.culprit.site) for c in faults if c.culprit} - {_short(culprit.site)}
    if others:
        lines.append(f"Other faults that reach {target}: {', '.join(sorted(others))}")
    if any(cause.is_guess for cause in chain):
        lines.append("The value left the traced arrays, so this is only its likeliest origin.")
    lines += [f"Fix: {cure}" for cure in advise(chain, culprit, phase)]
    return Explanation(
        ok=False,
        phase=phase,
        op=_name(culprit),
        filename=culprit.site.filename,
        lineno=culprit.site.lineno,
        parameters=spoiled,
        _text="\n".join(lines + findings.notes),
    )


def _all_clear(findings: Findings, target: str) -> list[str]:
    count = len(findings.gradients)
    gradients = f" or a gradient ({count} checked)" if count else ""
    lines = [f"No fault reached {target}{gradients}."]
    origins = dict.fromkeys(_link(cause.chain[0]) for cause in findings.result)
    if origins:
        lines += ["The result holds deliberate infinities:", *(f"  {line}" for line in origins)]
    return lines + findings.notes


def _name(cause: Cause) -> str:
    return cause.op if cause.site.function is None else f"nanproof.{cause.site.function}"


def _headline(fault: Cause, culprit: Cause, phase: Phase, target: str) -> str:
    subject = _name(culprit)
    happened = _WHAT_HAPPENED.get(culprit.kind, "is infinite")
    if culprit.backward or (phase == "backward" and culprit.kind is Kind.POLE):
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
