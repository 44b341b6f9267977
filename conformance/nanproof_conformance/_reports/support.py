"""Tables of what the suite covers, made from its records and modes."""

from .._catalogue import FAMILIES
from .._dtypes import FLOAT_TYPES
from .._matrix import FRAMEWORKS
from .._records import RECORDS, Record
from .text import table

_AXES = {True: "int, tuple, None", False: "int"}


def _support(record: Record) -> list[str]:
    half = record.result_dtype(FLOAT_TYPES["float16"]).name
    by = [*record.operands, *(name for variant in record.variants for name in variant.also_by)]
    draws = record.form == "draw"
    return [
        f"`{record.name}`",
        "" if record.form in ("entry", "head") else _AXES[record.many_axes],
        "integer" if draws else "float32" if half == "float32" else "half",
        "" if draws else ", ".join(dict.fromkeys(by)),
        "yes" if record.splits else "",
        "; ".join(variant.name for variant in record.variants if variant.name != "plain"),
    ]


def functions() -> str:
    header = ["function", "axis", "halves give", "derivatives by", "split", "options checked"]
    return table(header, [_support(record) for record in RECORDS.values()])


def modes() -> str:
    def families(names: tuple[str, ...]) -> str:
        return "all but split" if set(FAMILIES) - set(names) == {"split"} else ", ".join(names)

    rows = [
        [
            framework.name,
            mode.name + " (default)" * mode.by_default,
            ", ".join(mode.quantities),
            families(mode.in_float32),
            families(mode.in_other_dtypes),
        ]
        for framework in FRAMEWORKS.values()
        for mode in framework.modes
    ]
    return table(["backend", "mode", "checks", "inputs in float32", "in other dtypes"], rows)
