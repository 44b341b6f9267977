"""Read the text of a PTX kernel."""

import re
from functools import cache
from typing import NamedTuple

WARP = 32

_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*);")
_OPERAND = re.compile(r"\{.*?\}|\[.*?\]|[^,\s]+")


class Instruction(NamedTuple):
    """`@%p1 add.rn.f32 %r1, %r2, %r3` has a guard, a name, two modifiers and three operands."""

    guard: str | None
    name: str
    modifiers: list[str]
    operands: list[str]

    @property
    def type(self) -> str:
        return self.modifiers[-1]


class Kernel(NamedTuple):
    threads: int
    code: list[Instruction]
    labels: dict[str, int]


@cache
def parse(text: str) -> Kernel:
    threads, _, body = text.partition(".reqntid")[2].partition("\n")
    body = re.sub(r"//.*", "", body.partition(".section")[0])
    kernel = Kernel(int(threads), [], {})
    for piece in body.replace(";", ";\n").splitlines():
        line = piece.strip().lstrip("{}").strip()
        if line.startswith(".") or not line:
            continue
        if line.endswith(":"):
            kernel.labels[line[:-1]] = len(kernel.code)
        elif found := _INSTRUCTION.fullmatch(line):
            name, *modifiers = found[2].split(".")
            kernel.code.append(Instruction(found[1], name, modifiers, _OPERAND.findall(found[3])))
        else:
            raise NotImplementedError(f"the emulated card cannot read {line!r}")
    return kernel


def registers(operand: str) -> list[str]:
    """Return the names in a vector such as `{%r1, %r2}`, or the one name that is given."""
    return [name.strip() for name in operand.strip("{}").split(",")]
