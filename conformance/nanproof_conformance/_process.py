"""The runner's end of a worker. A framework that crashes or hangs takes only its worker along."""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import nanproof

from ._calls import Call, Outcome
from ._matrix import Target

_PATIENCE_SECONDS = 900


class CrashError(Exception):
    """The worker died, or was stopped because it did not answer."""


class Worker:
    """The process that runs a target's calls, or one process for each of its ranks."""

    def __init__(self, target: Target, role: str = "run") -> None:
        self._stack, self._role = ExitStack(), role
        self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        self._log = self._stack.enter_context((self._folder / "log").open("wb"))
        self._processes = [self._start(target, rank) for rank in range(target.mode.ranks)]
        self.devices: list[str] = self._exchange()

    def _start(self, target: Target, rank: int) -> "subprocess.Popen[bytes]":
        environment = {"TF_CPP_MIN_LOG_LEVEL": "2", **os.environ, **target.environment()}
        if target.mode.ranks > 1:
            environment |= {
                "RANK": str(rank),
                "WORLD_SIZE": str(target.mode.ranks),
                "NANPROOF_RENDEZVOUS": str(self._folder / "rendezvous"),
            }
        # -P keeps a stray numpy.py or torch/ in the current folder from being imported.
        command = [sys.executable, "-P", "-m", f"{__package__}._worker"]
        environment["PYTHONPATH"] = os.pathsep.join(_import_path())
        return subprocess.Popen(
            [*command, target.framework.name, target.mode.name, target.place, self._role],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
        )

    def run(self, call: Call, *details: object) -> Outcome:
        outcome: Outcome = self._exchange(call, *details)
        return outcome

    def _exchange(self, *request: object) -> Any:
        """Send a request, if any, to every rank, and return the reply of the first."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        watchdog = threading.Timer(_PATIENCE_SECONDS, self._kill)
        watchdog.daemon = True
        watchdog.start()
        pipes: list[Any] = self._processes
        try:
            for process in pipes if request else ():
                pickle.dump(request, process.stdin, pickle.HIGHEST_PROTOCOL)
                process.stdin.flush()
            replies = [pickle.load(process.stdout) for process in pipes]
        except (EOFError, OSError, pickle.UnpicklingError):
            raise CrashError(self._post_mortem(hung=time.monotonic() >= deadline)) from None
        finally:
            watchdog.cancel()
        return replies[0]

    def _post_mortem(self, hung: bool) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._processes[0].wait(5)
        status = self._processes[0].returncode
        last_words = (self._folder / "log").read_text(errors="replace").strip().splitlines()[-5:]
        self.close()
        cause = f"gave no answer in {_PATIENCE_SECONDS} s" if hung else f"died with status {status}"
        return "\n".join([f"the worker {cause}", *last_words])

    def _kill(self) -> None:
        for process in self._processes:
            process.kill()

    def close(self) -> None:
        """Stop the processes. They hold nothing that needs saving."""
        self._kill()
        for process in self._processes:
            with suppress(OSError), process:
                pass  # leaving the block closes its pipes and waits for it
        self._stack.close()


class RoundTrip:
    """Two workers: one saves each function, and one that cannot import nanproof runs it."""

    def __init__(self, target: Target) -> None:
        with ExitStack() as stack:
            self._saver = stack.enter_context(closing(Worker(target, "save")))
            self._loader = stack.enter_context(closing(Worker(target, "load")))
            self._stack = stack.pop_all()

    def run(self, call: Call) -> Outcome:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "saved")
            try:
                saving = self._saver.run(call, path)
                return saving if saving.fault or saving.not_run else self._loader.run(call, path)
            except CrashError:
                self.close()
                raise

    def close(self) -> None:
        self._stack.close()


def _import_path() -> list[str]:
    """Return PYTHONPATH, and the folders of our two packages if they are not installed."""
    given = [part for part in os.environ.get("PYTHONPATH", "").split(os.pathsep) if part]
    ours = [Path(file).parent.parent for file in (nanproof.__file__, __file__)]
    return [*given, *(str(folder) for folder in ours if not folder.name.endswith("-packages"))]
