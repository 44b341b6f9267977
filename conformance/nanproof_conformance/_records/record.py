"""What the suite knows about a function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from .._calls import Checks
from .._dtypes import FloatType
from .._inputs import Batch, Domain, Extra, Shape, Source, mask
from .._oracle.evaluate import Definition


@dataclass(frozen=True)
class Variant:
    """One way to call a function: its options, and the arguments beside its operands."""

    name: str = "plain"
    options: Mapping[str, Any] = field(default_factory=dict)
    extras: tuple[Extra, ...] = ()
    #: Arguments to differentiate by, besides the operands.
    also_by: tuple[str, ...] = ()
    #: Draws the operands, for a function whose samples are not rows.
    draw: Callable[[Source, int], Batch] | None = None
    #: Whether to run it on other axes and on long rows too, as the first variant always is.
    reshaped: bool = False
    #: Whether to run it with mixed dtypes too, as the first and those with `also_by` always are.
    mixes_dtypes: bool = False
    #: The mode of `nanproof.checks` to call it under.
    checks: Checks = "eager"
    #: The domain of every operand, if not the record's.
    domain: Domain | None = None


@dataclass(frozen=True)
class Record:
    """What the suite knows about a function."""

    name: str
    definition: Definition
    #: "entry" works entry by entry, "row" maps a row to a row, "total" maps it to a number,
    #: "loss" does that and can reduce a batch, "head" takes matrices, and "draw" is a sampler.
    form: Literal["entry", "row", "total", "loss", "head", "draw"]
    operands: Mapping[str, Domain]
    variants: tuple[Variant, ...] = (Variant(),)
    #: The arguments that are passed by position, if they are not just the operands.
    positional: tuple[str, ...] = ()
    #: Whether halves give float32.
    widens: bool = False
    never_negative: bool = False
    #: Whether `axis` may be a tuple or None, and whether there is a `keepdims`.
    many_axes: bool = True
    keepdims: bool = False
    #: Whether it is checked on arrays that are split between devices.
    splits: bool = False
    #: Whether the place of an entry in its row matters, so that no row is made by repeating some.
    ordered: bool = False
    #: Whether one call can take many samples. If not, each sample is a call of its own.
    batches: bool = True
    #: For the form "head", how many of an operand's last axes make a sample.
    rank: int = 2
    #: For a function of one matrix or vector, the result's shape from the operand's.
    result: Callable[[Shape], Shape] | None = None

    @property
    def parameters(self) -> tuple[str, ...]:
        return self.positional or tuple(self.operands)

    @property
    def has_rows(self) -> bool:
        return self.form not in ("entry", "head")

    @property
    def can_repeat(self) -> bool:
        """Whether a long row can be made of a few entries. A filter has to rank every one."""
        return self.has_rows and self.name != "filter_logits" and not self.ordered

    @property
    def has_triton_kernels(self) -> bool:
        return self.form in ("entry", "row", "total", "loss") and not self.ordered

    def result_dtype(self, dtype: FloatType) -> FloatType:
        return dtype.working if self.widens else dtype


PLAIN = Variant()
MASKED = Variant("where", extras=(mask,))
