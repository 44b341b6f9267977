"""What a device with no kernels gets, shown on torch's `meta` device, which holds no data."""

import weakref

import numpy as np
import pytest

import nanproof as nf

torch = pytest.importorskip("torch")
TorchDispatchMode = pytest.importorskip("torch.utils._python_dispatch").TorchDispatchMode


class Log(TorchDispatchMode):
    """The dtypes made on the device, the copies from the host, and the most bytes held at once."""

    def __init__(self):
        super().__init__()
        self.dtypes, self.uploads, self.peak, self._held = set(), 0, 0, {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_meta:
            self.dtypes.add(result.dtype)
            self.uploads += "_to_copy" in str(op) and args[0].is_cpu
            storage = result.untyped_storage()
            if not (op.is_view or op._schema.is_mutable or id(storage) in self._held):
                self._held[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._held.pop, id(storage))
            self.peak = max(self.peak, sum(self._held.values()))
        return result


def on_device(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


LABELS = on_device(512, dtype=torch.int64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("function", "results"),
    [
        (nf.log_softmax, 2),
        (nf.entropy_from_logits, 1),
        (lambda x: nf.cross_entropy(x, LABELS), 1),
        (lambda x: nf.cross_entropy(x, x.detach(), label_smoothing=0.1), 1),
        (lambda x: nf.kl_divergence_from_logits(x.detach(), x), 1),
    ],
    ids=["log_softmax", "entropy", "indices", "probabilities", "kl"],
)
def test_temporary_memory_is_a_fraction_of_the_input(function, results, dtype, taken):
    x = on_device(512, 32768, dtype=dtype).requires_grad_()
    incoming = torch.empty_like(function(x))
    with Log() as log:
        torch.autograd.grad(function(x), x, incoming)
    assert {route.name for route in taken} == {"portable"}
    assert results * x.nbytes <= log.peak < results * x.nbytes + 4 * x.numel()


def test_only_the_inputs_are_saved():
    x, saved = on_device(64, 100).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        nf.std(x), nf.softmax(x)
    assert [tensor is x for tensor in saved] == [True, True]


def test_host_data_takes_the_working_dtype_before_it_is_uploaded():
    x = on_device(4, 8)
    with Log() as log:
        nf.cross_entropy(x, np.full((4, 8), 1 / 8))
        nf.cross_entropy(x, np.zeros(4))
        nf.attention(x, x, x, bias=0.5)
    assert torch.float32 in log.dtypes
    assert torch.float64 not in log.dtypes


def test_no_number_is_uploaded():
    with Log() as log:
        nf.nan_to_num(on_device(4, 8))
        nf.replace_nan(on_device(4, 8), 1e300)
        nf.sample(on_device(4, 8), seed=2**31 - 1, temperature=1e30, top_k=10**12, on_invalid=0)
    assert log.dtypes
    assert log.uploads == 0


def test_a_host_scalar_may_stand_beside_device_arrays():
    x, half = on_device(4, 5, 6), torch.tensor(0.5, requires_grad=True)
    results = [
        nf.softmax(x, 1, temperature=half),
        nf.xlogy(half, x),
        nf.cross_entropy(x, x, sample_weight=half),
        nf.attention(x, x, x, scale=half),
        nf.sample(x, 1, seed=torch.tensor(3), temperature=half),
    ]
    assert all(result.is_meta for result in results)


def test_an_array_api_device_without_float64():
    xp = pytest.importorskip("array_api_strict")
    x = xp.zeros((2, 4), dtype=xp.float32, device=xp.Device("no_float64"))
    assert bool(xp.all(nf.softmax(x, temperature=0.5) == 0.25))
