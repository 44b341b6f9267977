"""NumPy."""

from ..._modes import VALUES, Framework, eager_modes

FRAMEWORK = Framework(
    "numpy",
    eager_modes(quantities=VALUES),
    column=0,
    distributions=("numpy", "scipy"),
    has_natives=True,
    for_users=True,
)
