"""PyTorch."""

import sys

from ..._modes import (
    FIRST_ORDER,
    KERNELS,
    OPTIONS,
    UNSPLIT,
    Device,
    Framework,
    Mode,
    eager_modes,
    split_mode,
)

_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
_INTERPRETER = Device("triton-interpreter", {"TRITON_INTERPRET": "1", KERNELS: "triton"}, "torch")
_CARD = Device("emulated-card", {"TRITON_INTERPRET": "0", KERNELS: "emulated"}, "torch")

_MODES = (
    *eager_modes(),
    Mode(
        "portable",
        UNSPLIT,
        ("rows", "options", "mixed"),
        FIRST_ORDER,
        environment={KERNELS: "portable"},
    ),
    Mode("no-data", (*OPTIONS, "axes", "mixed"), quantities=FIRST_ORDER, audits_the_device=True),
    Mode("compile", quantities=FIRST_ORDER),  # it has no second backward pass
    Mode("export"),
    Mode("reloaded", ("rows",), quantities=FIRST_ORDER, reloads=True),
    Mode("vmap", OPTIONS, ("rows",)),
    split_mode("dtensor", _LOOPBACK, ranks=2),
)

FRAMEWORK = Framework(
    "torch",
    _MODES,
    column=1,
    distributions=("torch", "triton"),
    emulates=(_INTERPRETER, _CARD),
    has_accelerators=True,
    has_natives=True,
    for_users=True,
)
