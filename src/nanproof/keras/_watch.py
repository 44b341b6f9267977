"""`nanproof.watch` for Keras's `fit`, whose callbacks are given no batch.

So the callback stands in for the model's `train_function`, which runs one execution of some steps.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from nanproof._diagnosis.reading.trees import Pairs
from nanproof._diagnosis.running.call import Call
from nanproof._diagnosis.running.frameworks import load
from nanproof._diagnosis.watching.guard import Guard
from nanproof._diagnosis.watching.watch import Watcher


class Watch(keras.callbacks.Callback):  # type: ignore[misc]
    """Stop `fit` at the first loss or gradient that is not finite, and say why.

    It raises `nanproof.NonFiniteError`, as `nanproof.watch` does, and leaves the weights and the
    optimizer as they were before that step. Steps are counted through all the epochs, and the
    error's `arguments` hold the batch.
    """

    def on_train_begin(self, logs: Any = None) -> None:
        model = self.model
        self._own = own = getattr(model.train_function, "unwatched", model.train_function)
        runner = (_OnJax if keras.backend.backend() == "jax" else _StepByStep)(model, own)

        def watched(*arguments: Any) -> Any:
            try:
                return runner(*arguments)
            except StopIteration:  # the epoch's end
                raise
            except BaseException:
                self.on_train_end()
                raise

        vars(watched)["unwatched"] = own
        model.train_function = watched

    def on_train_end(self, logs: Any = None) -> None:
        self.model.train_function = self._own


def _state(model: Any) -> list[list[Any]]:
    """The variables that a step may change, in the order of the JAX backend's state."""
    return [
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    ]


def _named(model: Any, state: Any) -> Pairs:
    """The values that a gradient may spoil. A metric may be NaN in a healthy run."""
    pairs = zip(_state(model)[:3], state[:3], strict=True)
    return [(v.path, x) for both in pairs for v, x in zip(*both, strict=True)]


class _StepByStep:
    """On TensorFlow and torch, a step changes the variables."""

    def __init__(self, model: Any, train_function: Callable[..., Any]) -> None:
        self._model, self._train_function = model, train_function
        self._watcher = Watcher("numpy", self._guard)

    def _guard(self, call: Call, judge: Any) -> Guard:
        model = self._model
        if keras.backend.backend() == "torch":
            return _CopyingGuard(call, judge, model)
        named = [(v.path, v.value) for group in _state(model) for v in group]

        def metrics() -> list[Any]:
            return [v.value for v in model.metrics_variables]

        guard: Guard = load("tensorflow", "guard").GUARD(call, judge, named, metrics)
        return guard

    def __call__(self, batches: Any) -> Any:
        logs = None
        for batch in itertools.islice(batches, self._model.steps_per_execution):
            replay = Call(self._model.train_step, (batch,), {})
            logs = self._watcher.run(Call(self._step, (batch,), {}), replay)
        if logs is None:
            raise StopIteration
        return logs

    def _step(self, batch: Any) -> Any:
        return self._train_function(iter([batch]))


class _CopyingGuard(Guard):
    """Keras updates torch's tensors itself, and may compile that with the backward pass."""

    def __init__(self, call: Call, judge: Any, model: Any) -> None:
        self._model = model
        self._saved: list[tuple[Any, Any]] = []
        self._random: Guard = load("torch", "guard").GUARD(call, judge)

    def save(self, call: Call) -> None:
        variables = itertools.chain(*_state(self._model))
        self._saved = [(v, v.value.detach().clone()) for v in variables]
        self._random.save(call)

    def updates(self) -> Pairs:
        return _named(self._model, [[v.value for v in group] for group in _state(self._model)])

    def before(self, name: str) -> Any:
        return next((value for v, value in self._saved if v.path == name), None)

    def restore(self) -> str:
        for variable, value in self._saved:
            variable.assign(value)
        self._model.zero_grad()
        return self._random.restore()

    def release(self) -> None:
        self._saved = []
        self._random.release()


class _OnJax:
    """An execution may be one compiled loop, so it is taken apart only if it goes wrong."""

    def __init__(self, model: Any, train_function: Callable[..., Any]) -> None:
        import jax

        self._model, self._train_function = model, train_function
        self._copy = jax.jit(functools.partial(jax.tree.map, jax.numpy.copy))
        self._step = jax.jit(model.train_step)
        self._watcher = Watcher("numpy")

    def __call__(self, state: Any, iterator: Iterator[Any]) -> Any:
        taken: list[Any] = []

        def take(item: Any) -> Any:
            taken.append(item)
            return item

        before = self._copy(state)  # Keras donates it
        logs, after = self._train_function(state, map(take, iterator))
        batches = self._batches(taken)
        reading = self._read(logs, before, after)
        if self._watcher.accepts(reading):
            self._watcher.end(len(batches))
            return logs, after
        for batch in batches:
            logs, after = self._step(before, batch())
            if not self._watcher.accepts(reading := self._read(logs, before, after)):
                raise self._error(reading, before, batch())
            self._watcher.end()
            before = after
        return logs, after

    def _read(self, logs: Any, before: Any, after: Any) -> Any:
        olds = dict(_named(self._model, before))
        return self._watcher.read_state(logs, _named(self._model, after), lambda n, _: [olds[n]])

    def _batches(self, taken: list[Any]) -> list[Callable[[], Any]]:
        """Keras 3.16 stacks an execution's batches, or lists them if their shapes differ."""
        if len(taken) == 1 and self._model.steps_per_execution > 1 and _STACKS_BATCHES:
            if not isinstance(stack := taken[0], list):
                count = len(keras.tree.flatten(stack)[0])
                return [functools.partial(_pick, stack, i) for i in range(count)]
            taken = stack
        return [functools.partial(_pick, batch, ...) for batch in taken]

    def _error(self, reading: Any, state: Any, batch: Any) -> Exception:
        model = self._model
        model.jax_state_sync()  # or `fit` would write an older state over this one
        for variables, values in zip(_state(model), state, strict=True):
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
        replay = Call(functools.partial(model.train_step, state), (batch,), {})
        return self._watcher.error(reading, replay, replay)


_STACKS_BATCHES = hasattr(keras.src.trainers.data_adapters.data_adapter_utils, "PartialBatchList")


def _pick(batches: Any, index: Any) -> Any:
    return keras.tree.map_structure(lambda x: x if x is None else x[index], batches)
