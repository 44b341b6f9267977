"""Make calls on NumPy."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from ..._calls import Call
from ..._dtypes import Array
from ..._records import RECORDS
from ..base import Backend, Function, NotRunError


class NumPy(Backend):
    array_type: Any = (np.ndarray, np.generic)

    def array(self, values: Array, dtype: str) -> Any:
        if dtype != "bfloat16":
            return values.astype(dtype)
        if find_spec("ml_dtypes") is None:
            raise NotRunError("NumPy has bfloat16 only with ml_dtypes")
        return values.astype(import_module("ml_dtypes").bfloat16)

    def to_numpy(self, array: Any) -> Array:
        array = np.asarray(array)
        return np.asarray(array, np.float32 if array.dtype.name == "bfloat16" else None)

    @contextmanager
    def scope(self, call: Call) -> Iterator[None]:
        with warnings.catch_warnings():
            # Only nanproof promises not to warn.
            ours = self.mode != "native" and call.function in RECORDS
            warnings.simplefilter("error" if ours else "ignore", RuntimeWarning)
            yield

    @staticmethod
    def natives() -> Mapping[str, Function]:
        own: dict[str, Function] = {
            "nan_to_num": lambda x: np.nan_to_num(x),
            "logaddexp": lambda x, y: np.logaddexp(x, y),
            "sqrt": lambda x: np.sqrt(x),
            "norm": lambda x, axis=-1: np.linalg.vector_norm(x, axis=axis),
            "std": lambda x, axis=-1, correction=0: np.std(x, axis, ddof=correction),
        }
        if find_spec("scipy") is None:
            return own
        special = import_module("scipy.special")
        return own | {
            "xlogx": lambda x: special.xlogy(x, x),
            "xlogy": lambda x, y: special.xlogy(x, y),
            "softplus": lambda x: special.softplus(x),
            "log_sigmoid": lambda x: special.log_expit(x),
            "softmax": lambda x, axis=-1: special.softmax(x, axis),
            "log_softmax": lambda x, axis=-1: special.log_softmax(x, axis),
            "logsumexp": lambda x, axis=-1: special.logsumexp(x, axis),
            "entropy": lambda probs, axis=-1: special.entr(probs).sum(axis),
            "kl_divergence": lambda p, q, axis=-1: special.rel_entr(p, q).sum(axis),
        }


BACKEND = NumPy
