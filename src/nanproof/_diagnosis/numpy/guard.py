"""Guard the state that every step may have: generators, NumPy arrays, and rebound names."""

from typing import Any

import numpy as np

from nanproof._diagnosis.reading.arrays import is_donated
from nanproof._diagnosis.reading.trees import Pairs
from nanproof._diagnosis.running.call import Call
from nanproof._diagnosis.running.frameworks import frameworks_of
from nanproof._diagnosis.running.python_state import GENERATORS, Bindings, HostState
from nanproof._diagnosis.watching.guard import DONATED, Guard, Judge

# A larger array that the first step leaves alone is taken for the data set, and not copied again.
_SMALL = 2**16


class HostGuard(Guard):
    """A search of what a step can reach is slow, and goes on only if the first step changes it."""

    def __init__(self, call: Call, judge: Judge) -> None:
        self._uses_numpy = "numpy" in frameworks_of(call)
        self._is_first = self._searches = True
        self._was_undone = False
        self._generators: Pairs = [
            (name, x) for name, x in call.objects if isinstance(x, GENERATORS)
        ]
        self._constants: set[str] = set()
        self._host: HostState | None = None
        self._bindings: Bindings | None = None

    def save(self, call: Call) -> None:
        saved = [*self._generators, *(("", x) for x in call.args if isinstance(x, GENERATORS))]
        if self._searches:
            self._bindings = Bindings(call.objects, call.fn)
        if self._uses_numpy:
            arrays = [(name, x) for name, x in call.objects if isinstance(x, np.ndarray)]
            saved += [(name, x) for name, x in arrays if name not in self._constants]
        self._host = HostState(saved)

    def updates(self) -> Pairs:
        rebound = self._bindings.updates() if self._bindings else []
        return [*rebound, *(self._host.updates() if self._host else [])]

    def before(self, name: str) -> Any:
        return self._bindings.first_values().get(name) if self._bindings else None

    def restore(self) -> str:
        self._was_undone = True
        if self._bindings and any(map(is_donated, self._bindings.first_values().values())):
            return DONATED
        for state in (self._host, self._bindings):
            if state is not None:
                state.restore()
        return ""

    def release(self) -> None:
        if self._is_first and self._host and self._bindings and not self._was_undone:
            self._is_first = False
            self._searches = self._uses_numpy or bool(self._bindings.updates())
            self._constants = {name for name, x in self._host.unchanged() if x.size > _SMALL}
        self._was_undone, self._host, self._bindings = False, None, None


GUARD = HostGuard
