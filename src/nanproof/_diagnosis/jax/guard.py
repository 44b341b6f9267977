"""Guard a JAX step. Most return their new state, and only Flax's NNX changes any in place."""

from typing import Any

from nanproof._diagnosis.jax.state import FlaxState, flax_variables
from nanproof._diagnosis.reading.arrays import is_donated
from nanproof._diagnosis.reading.trees import Pairs
from nanproof._diagnosis.running.call import Call
from nanproof._diagnosis.watching.guard import DONATED, Guard, Judge


class JaxGuard(Guard):
    def __init__(self, call: Call, judge: Judge) -> None:
        passed = {id(x) for _, x in flax_variables(call.arguments())}
        self._held = [(name, x) for name, x in flax_variables(call.objects) if id(x) not in passed]
        self._state = FlaxState([])

    def save(self, call: Call) -> None:
        self._state = FlaxState([*self._held, *flax_variables(call.arguments())])

    def updates(self) -> Pairs:
        return self._state.updates()

    def before(self, name: str) -> Any:
        return self._state.first_values.get(name)

    def restore(self) -> str:
        if any(map(is_donated, self._state.first_values.values())):
            return DONATED
        self._state.restore()
        return ""

    def release(self) -> None:
        self._state = FlaxState([])


GUARD = JaxGuard
