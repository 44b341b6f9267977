"""`nanproof.watch` for Lightning, whose hooks give the batch and the loss."""

import inspect
from typing import Any

from lightning.pytorch import Callback

from nanproof._diagnosis.explain import is_explaining
from nanproof._diagnosis.running.call import Call
from nanproof._diagnosis.torch.guard import TorchGuard
from nanproof._diagnosis.watching.watch import Watcher


class Watch(Callback):  # type: ignore[misc]
    """Stop `Trainer.fit` at the first loss or gradient that is not finite, and say why.

    It raises `nanproof.NonFiniteError` before the update, as `nanproof.watch` does. The error's
    `step` is the trainer's `global_step`, and its `arguments` are those of `training_step`.
    """

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._watcher = Watcher("numpy", "torch")

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        count = len(inspect.signature(module.training_step).parameters)
        self._call = Call(module.training_step, (batch, batch_idx)[: max(count, 1)], {})
        self._watcher.step = trainer.global_step
        self._watcher.begin(self._call)

    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        self._loss = loss

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        self._guard().has_updated |= not is_explaining()

    def on_after_backward(self, trainer: Any, module: Any) -> None:
        loss, guard = self.__dict__.pop("_loss"), self._guard()
        if is_explaining():
            return
        if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
            guard.use_scaler(scaler, type(scaler).scale, loss)
        batches = trainer.accumulate_grad_batches
        reading = guard.read_pass(loss, share=1 / batches)
        if self._watcher.accepts(reading):
            return

        def replay(*arguments: Any) -> Any:
            output = trainer.strategy.training_step(*arguments)
            if module.automatic_optimization:
                part = (output["loss"] if isinstance(output, dict) else output) / batches
                (part if scaler is None else scaler.scale(part)).backward()

        arguments = self._call.args
        part = f"batch {arguments[1]}" if batches > 1 and len(arguments) > 1 else ""
        try:
            raise self._watcher.error(reading, self._call, Call(replay, arguments, {}), part)
        finally:
            self.on_train_batch_end()

    def on_train_batch_end(self, *_: Any) -> None:
        self._watcher.end()
        self.__dict__.pop("_call", None)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        del self._watcher  # a trainer's callbacks may be pickled

    def _guard(self) -> TorchGuard:
        return next(guard for guard in self._watcher.guards if isinstance(guard, TorchGuard))
