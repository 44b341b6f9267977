"""JAX."""

from ..._modes import (
    FIRST_ORDER,
    KERNELS,
    OPTIONS,
    ROWS_AND_MIXED,
    UNSPLIT,
    Framework,
    Mode,
    split_mode,
)

_TWO_HOSTS = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}

_MODES = (
    Mode("eager", UNSPLIT, ROWS_AND_MIXED, by_default=True),
    # This is the formula jitted, so its higher derivatives are left to the next mode.
    Mode("kernels-off", quantities=FIRST_ORDER, environment={KERNELS: "off"}),
    Mode("jit", (*OPTIONS, "long", "large"), ("rows",), by_default=True),
    Mode("vmap", quantities=FIRST_ORDER),
    # Only a large array reaches a kernel in a traced function.
    Mode("reloaded", ("large",), quantities=FIRST_ORDER, reloads=True),
    split_mode("sharded", _TWO_HOSTS),
    split_mode("explicit-mesh", _TWO_HOSTS),
)

FRAMEWORK = Framework(
    "jax",
    _MODES,
    column=2,
    distributions=("jax", "jaxlib", "optax"),
    has_accelerators=True,
    has_natives=True,
    for_users=True,
)
