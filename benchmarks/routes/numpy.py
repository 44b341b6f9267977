import numpy as np
from scipy import special

import nanproof as nf
from benchmarks.inputs import Input, generate
from benchmarks.routes import Contest


def contests(case: Input, device: str) -> list[Contest]:
    if device != "cpu" or case.dtype == "bfloat16":
        return []
    data, axis = generate(case), case.axis
    x, mask = data.logits.astype(case.dtype, copy=False), data.mask

    def over_rows(name: str) -> Contest:
        ours, peer = getattr(nf, name), getattr(special, name)
        return Contest(
            "NumPy",
            name,
            f"scipy.special.{name}",
            lambda: ours(x, axis, where=mask),
            lambda: peer(x if mask is None else np.where(mask, x, -np.inf), axis),
            x.copy,
            6,
        )

    return [over_rows(name) for name in ("log_softmax", "softmax", "logsumexp")]
