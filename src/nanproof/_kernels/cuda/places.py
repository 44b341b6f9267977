"""Write the part of a Triton kernel that finds its rows and entries in memory.

Triton loads whole vectors where it can prove that an index is a multiple of one. `n // 8 * 8` is
such a proof, and changes no `n` of which it is true.
"""

from nanproof._kernels.cuda.variants import VECTOR, Variant

_NUMBER_TYPES = {"float64": "tl.float32", "int64": "tl.int64"}


def _in_vectors(number: str) -> str:
    return f"({number}) // {VECTOR} * {VECTOR}"


def header(variant: Variant) -> list[str]:
    """The kernel takes each operand, then the sizes, then each operand's offset and strides."""
    outer, slots = range(variant.outer_axes), list(enumerate(variant.slots))
    counts = ["stretch", "line_rows", "line_tiles", "stretches", *(f"size{n}" for n in outer)]
    types = {f"data{i}": _NUMBER_TYPES[slot.dtype] if slot.by_value else "" for i, slot in slots}
    # Offsets are 64-bit: an array may hold more than 2**31 entries.
    types |= {"length": "tl.int64"} | dict.fromkeys(counts, "tl.int32") | {"line_rows": "tl.int64"}
    for i, slot in slots:
        if not slot.by_value:
            names = [f"entry_stride{i}", f"row_stride{i}", *(f"stride{i}_{n}" for n in outer)]
            types |= dict.fromkeys([f"offset{i}"] * slot.in_workspace + names, "tl.int64")
    aligned = [f"data{i}" for i, slot in slots if slot.in_vectors]
    parameters = ", ".join(f"{name}: {kind}" if kind else name for name, kind in types.items())
    unknown = [name for name in types if name not in aligned]
    return [f"@triton.jit(do_not_specialize={unknown})", f"def kernel({parameters}):"]


def locate(variant: Variant) -> list[str]:
    """Lines that set `part`, `start`, `count`, `head`, `body`, and each operand's `base`.

    A stretch's `count` entries begin at `start`. Its blocks cover the `body` after the `head`.
    """
    rows, outer = variant.tiling.rows, range(variant.outer_axes)
    lines = ["tile = tl.program_id(0)"]
    if variant.is_whole:
        lines += ["part = 0", "start = 0", "count = length.to(tl.int32)"]
    else:
        lines += [
            "part = (tile % stretches).to(tl.int64)",
            "tile = tile // stretches",
            f"start = part * ({_in_vectors('stretch')})",
            "count = tl.minimum(length - start, stretch).to(tl.int32)",
        ]
    if outer:
        lines += ["rest = tile // line_tiles", "tile = tile % line_tiles"]
    for n in outer:
        lines += [f"index{n} = (rest % size{n}).to(tl.int64)", f"rest = rest // size{n}"]
    lines.append("row = tile.to(tl.int64)")
    if rows > 1:
        is_even = variant.is_even and variant.is_interleaved
        lines += [
            f"row = row * {rows} + tl.arange(0, {rows})[:, None]",
            f"row_inside = row < {_in_vectors('line_rows') if is_even else 'line_rows'}",
        ]
    if variant.pace is None:
        is_even = variant.is_even and not variant.is_interleaved
        lines += ["head = 0", f"body = {_in_vectors('count') if is_even else 'count'}"]
    else:
        behind = f"({_row_offset(variant, variant.pace)} + start).to(tl.int32)"
        lines += [f"head = -{behind} & {VECTOR - 1}", f"body = {_in_vectors('count - head')}"]
    return lines + [line for i in range(len(variant.slots)) for line in _base(variant, i)]


def _row_offset(variant: Variant, i: int) -> str:
    slot = variant.slots[i]
    terms = [(f"index{n}", f"stride{i}_{n}") for n in range(variant.outer_axes)]
    terms.append(("row", "1" if slot.is_dense and variant.is_interleaved else f"row_stride{i}"))
    is_even = slot.in_vectors and variant.pace is None
    return " + ".join(
        f"{index} * ({_in_vectors(step) if is_even and step != '1' else step})"
        for index, step in terms
    )


def _base(variant: Variant, i: int) -> list[str]:
    slot, data = variant.slots[i], f"data{i}"
    if slot.by_value:
        return []
    if slot.in_workspace:
        stored = "int8" if slot.dtype == "bool" else slot.dtype
        data = f"(data{i} + offset{i}).to(tl.pointer_type(tl.{stored}))"
    lines = [f"base{i} = {data} + ({_row_offset(variant, i)})"]
    if slot.in_vectors and variant.pace is not None:
        first = _in_vectors(f"{_row_offset(variant, i)} + start + head")
        lines.append(f"body{i} = {data} + {first}")
    return lines


def entry_address(variant: Variant, i: int, *, in_body: bool) -> str:
    """Where operand `i` has the entries that `entry` counts from the end of the head."""
    slot, step = variant.slots[i], f"entry_stride{i}"
    if slot.in_vectors and variant.pace is not None and in_body:
        return f"body{i} + entry"
    if slot.is_dense and not variant.is_interleaved:
        return f"base{i} + start + (head + entry)"
    return f"base{i} + (start + head + entry) * ({_in_vectors(step) if slot.in_vectors else step})"
