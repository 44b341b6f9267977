"""Trace torch, and take its gradients."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nanproof._diagnosis.reading.arrays import framework_of, is_shard, stored_values
from nanproof._diagnosis.reading.trees import Pairs
from nanproof._diagnosis.running.call import Call, Outcome
from nanproof._diagnosis.running.tracer import Tracer
from nanproof._diagnosis.torch import internals
from nanproof._diagnosis.torch.modes import Assignments, Operations
from nanproof._diagnosis.torch.state import Journal, graph_behind, is_plain, is_sharded, state_of
from nanproof._diagnosis.tracking.provenance import Provenance

_OBSTACLES = ("requires grad", "requires_grad", "not differentiable", "require grad")


class TorchTracer(Tracer):
    def __init__(self, provenance: Provenance, differentiate_arguments: bool) -> None:
        super().__init__(provenance, differentiate_arguments)
        self.journal = Journal()
        self.assignments = Assignments(self.journal)
        self.sources: dict[int, str] = {}  # the names of the leaves behind the arguments

    def prepare(self, call: Call) -> Call:
        self.journal.will_train([x for _, x in call.objects])
        for _, model in call.objects:
            if is_sharded(model):
                model.reshard()  # so that its parameters are those that hold the gradients
        return self._with_copies(call, differentiate=self.differentiate_arguments)

    def _with_copies(self, call: Call, *, differentiate: bool, keep_flags: bool = False) -> Call:
        copies: dict[int, Any] = {}

        def copy(path: str, x: Any) -> Any:
            if not (is_plain(x) and x.is_floating_point()) or (x.is_leaf and x.requires_grad):
                return x
            if id(x) not in copies:
                leaf = x.detach().clone()
                leaf.requires_grad_(differentiate or (keep_flags and x.requires_grad))
                self.sources[id(leaf)] = path
                self.journal.uses_leaf(leaf)
                copies[id(x)] = leaf.clone()  # not a leaf, so the function may write to it
                if leaf.requires_grad:
                    copies[id(x)].retain_grad()
            return copies[id(x)]

        with torch.inference_mode(False), torch.enable_grad():
            return call.map(copy)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.enable_grad(), self.assignments, self._watching():
            yield

    @contextmanager
    def _watching(self) -> Iterator[None]:
        with (
            torch.compiler.set_stance("force_eager"),
            torch.autograd.set_detect_anomaly(False),
            register_optimizer_step_pre_hook(self._will_step),
            Operations(self.provenance, self.journal) as operations,
        ):
            yield
        self.may_differ_untraced = operations.was_used

    def _will_step(self, optimizer: Any, *_: Any) -> None:
        self.journal.will_step(optimizer)
        self.provenance.name_inputs(self._state(optimizer), role="state")

    def _state(self, optimizer: Any) -> Pairs:
        return [
            (f"{type(optimizer).__name__}'s {key} of {self._name(weight)}", x)
            for weight, key, x in state_of(optimizer)
        ]

    def gradients(self, call: Call, loss: Any) -> Pairs:
        if self.assignments.stored or not loss.requires_grad:
            return self.own_gradients()
        nodes = graph_behind(loss)
        is_reentrant = any(node.name() == "CheckpointFunctionBackward" for node in nodes)
        if is_reentrant or any(map(is_shard, self.journal.leaves.values())):
            # These allow only backward(), whose effects the journal undoes.
            for leaf in self.journal.leaves.values():
                leaf.grad = None
            with internals.without_function_modes():  # this backward pass is not the function's own
                loss.backward()
            return self._stored_gradients()
        used = {id(node.variable): node.variable for node in nodes if hasattr(node, "variable")}
        inputs = [used[key] for key in {**self.journal.leaves, **used} if key in used] or [loss]
        # The graph is kept, since part of it may outlive this call. torch.compile refuses that.
        can_keep = not any(node.name() == "CompiledFunctionBackward" for node in nodes)
        found = torch.autograd.grad(loss, inputs, allow_unused=True, retain_graph=can_keep)
        return [(self._name(x), g) for x, g in zip(inputs, found, strict=True) if g is not None]

    def own_losses(self) -> Pairs:
        return [("the loss", x) for x in self.assignments.losses]

    def own_gradients(self) -> Pairs:
        return [(self._name(leaf), gradient) for leaf, gradient in self.assignments.stored.values()]

    def _stored_gradients(self) -> Pairs:
        return [(self._name(x), x.grad) for x in self.journal.leaves.values() if x.grad is not None]

    def updates(self) -> Pairs:
        found = {id(x): (self._name(x), x) for x in self.journal.updated()}
        for optimizer in self.journal.stepped.values():
            found |= {id(x): (name, x) for name, x in self._state(optimizer)}
        return list(found.values())

    @contextmanager
    def untraced(self, call: Call) -> Iterator[None]:
        self.journal.will_run_unwatched(
            [x for _, x in call.objects], is_training=bool(self.assignments.stored)
        )
        with torch.autograd.set_detect_anomaly(False):
            yield

    def run_untraced(self, call: Call, *, differentiate_arguments: bool) -> Outcome:
        # A function that calls backward() with no parameter needs differentiable arguments.
        stored = self.assignments.stored.keys()
        differentiate = differentiate_arguments or bool(stored and stored <= self.sources.keys())
        call = self._with_copies(call, differentiate=differentiate, keep_flags=True)
        outcome = call.run()
        if self.assignments.stored:
            outcome.gradients = self._stored_gradients()
        elif framework_of(outcome.loss) == "torch":
            outcome.gradients = self.gradients(call, outcome.loss)
        return outcome

    def on_fast_paths(self, provenance: Provenance) -> Tracer:
        return _FastPathTracer(provenance, differentiate_arguments=False)

    def _name(self, x: Any) -> str:
        unnamed = f"a tensor of shape {tuple(x.shape)}"
        name = self.name_of(local, unnamed) if is_plain(local := stored_values(x)) else unnamed
        return self.sources.get(id(x), name)

    def is_obstacle(self, error: Exception) -> bool:
        is_about_gradients = any(words in str(error) for words in _OBSTACLES)
        return bool(self.sources) and isinstance(error, RuntimeError) and is_about_gradients

    def restore(self) -> None:
        self.journal.undo()


class _FastPathTracer(TorchTracer):
    """Keeps torch's fused inference layers, which gradients or a function mode switch off."""

    tracing = TorchTracer._watching


TRACER = TorchTracer
