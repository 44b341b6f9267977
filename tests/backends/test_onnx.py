"""Functions exported from torch to ONNX keep their edges under onnxruntime."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nanproof as nf

torch, runtime = pytest.importorskip("torch"), pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

inf, nan, half = np.inf, np.nan, np.log(0.5)
LOGITS = [
    [0.0, 0.0, -inf],
    [-inf, -inf, -inf],
    [inf, 1.0, inf],
    [3e38, -3e38, 0.0],
    [nan, 0.0, 1.0],
]
CASES = {
    "softmax": (nf.softmax, [[0.5, 0.5, 0], [0, 0, 0], [0.5, 0, 0.5], [1, 0, 0], [nan] * 3]),
    "log_softmax": (
        nf.log_softmax,
        [[half, half, -inf], [-inf] * 3, [half, -inf, half], [0, -inf, -3e38], [nan] * 3],
    ),
    "logsumexp": (nf.logsumexp, [-half, -inf, inf, 3e38, nan]),
    "entropy": (nf.entropy_from_logits, [-half, 0, -half, 0, nan]),
    "kl": (lambda x: nf.kl_divergence_from_logits(x, x), [0, 0, nan, 0, nan]),
    "cross_entropy": (
        lambda x: nf.cross_entropy(x, torch.tensor([0, 0, 2, 0, -100]), reduction="none"),
        [-half, inf, nan, 0, 0],
    ),
    "softplus": (lambda x: nf.softplus(x[:, 0]), [-half, 0, inf, 3e38, nan]),
    "log1mexp": (lambda x: nf.log1mexp(x[:, 0]), [-inf, 0, nan, nan, nan]),
    "xlogx": (lambda x: nf.xlogx(x[:, 1]), [0, nan, 0, nan, 0]),
    "norm": (lambda x: nf.norm(x * 0.5), [inf, inf, inf, 1.5e38 * 2**0.5, nan]),
}


def test_the_edges_hold_under_onnxruntime():
    def forward(_, x):
        return [function(x) for function, _ in CASES.values()]

    module = type("Edges", (torch.nn.Module,), {"forward": forward})().eval()
    program = torch.onnx.export(module, (torch.zeros(5, 3),), verbose=False)
    session = runtime.InferenceSession(program.model_proto.SerializeToString())
    found = session.run(None, {session.get_inputs()[0].name: np.float32(LOGITS)})
    for (name, (_, expected)), got in zip(CASES.items(), found, strict=True):
        assert_allclose(got, expected, 1e-6, err_msg=name)
