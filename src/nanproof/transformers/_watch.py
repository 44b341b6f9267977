"""`nanproof.watch` for the transformers Trainer."""

import inspect
from typing import Any

from transformers import TrainerCallback

from nanproof._diagnosis.running.call import Call
from nanproof._diagnosis.sites import stack
from nanproof._diagnosis.watching.watch import Watcher


class Watch(TrainerCallback):  # type: ignore[misc]
    """Stop `Trainer.train` at the first loss or gradient that is not finite, and say why.

    It raises `nanproof.NonFiniteError` before the update, as `nanproof.watch` does. The error's
    `step` is the number of updates made so far, and its `arguments` hold the guilty micro-batch.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        from transformers import Trainer  # slow to load, and `generate` has no use for it

        # A callback is given neither the batch nor the trainer, whose loss may be its own.
        callers = (frame.f_locals.get("self") for frame in stack(inspect.currentframe()))
        self._trainer = trainer = next(x for x in callers if isinstance(x, Trainer))
        self._own_step = vars(trainer).get("training_step")
        self._micro_batch = 0
        training_step, watcher = trainer.training_step, Watcher("numpy", "torch")

        def watched(model: Any, inputs: Any, *others: Any, **keywords: Any) -> Any:
            def step(inputs: Any) -> Any:
                return training_step(model, inputs, *others, **keywords)

            watcher.step, self._micro_batch = trainer.state.global_step, self._micro_batch + 1
            part = f"micro-batch {self._micro_batch - 1}" * (args.gradient_accumulation_steps > 1)
            try:
                return watcher.run(Call(step, (inputs,), {}), part=part)
            except BaseException:
                self.on_train_end()
                raise

        trainer.training_step = watched

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._micro_batch = 0

    def on_train_end(self, *_: Any, **__: Any) -> None:
        trainer = self.__dict__.pop("_trainer")
        del trainer.training_step
        if self._own_step is not None:
            trainer.training_step = self._own_step
