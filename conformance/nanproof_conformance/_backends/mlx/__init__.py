"""MLX."""

from ..._modes import FIRST_ORDER, UNSPLIT, Framework, Mode

_MODES = (
    Mode("eager", UNSPLIT, UNSPLIT, by_default=True),
    Mode("compile", quantities=FIRST_ORDER),
)

FRAMEWORK = Framework("mlx", _MODES, column=4, distributions=("mlx",), has_natives=True)
