"""Imports the plug-ins that models need, after running each safely in another process."""

import importlib
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Generic, TypeVar

from sensorserve.common.load_turns import LoadInterrupted, wait_for
from sensorserve.diagnostics.isolated import FORWARD_ONLY, CheckResults, run_isolated
from sensorserve.diagnostics.report import Check
from sensorserve.extension import Extension
from sensorserve.inference.served_model import ServedModel
from sensorserve.model.format.graph_json import NeededOp
from sensorserve.ops.plugins import REGISTERED, plugin_modules, plugins_of

_IMPORT_SECONDS = 120  # In this process. The other one has built any kernels by then.

_T = TypeVar("_T")


class _Attempt(Generic[_T]):
    """Runs what may hang in a thread that nothing joins. Every load that needs it shares it."""

    def __init__(self, work: Callable[[], _T]) -> None:
        self.future, self.started = Future[_T](), time.monotonic()
        threading.Thread(target=self._run, args=(work,), name="plug-in", daemon=True).start()

    def _run(self, work: Callable[[], _T]) -> None:
        try:
            self.future.set_result(work())
        except Exception as error:
            self.future.set_exception(error)
        except BaseException as error:  # Such as a module's sys.exit().
            self.future.set_exception(ImportError(repr(error)))


class Plugins:
    """Loads and checks plug-in ops. `wrong` has the reason for each that failed its check."""

    def __init__(self, kernels: Extension) -> None:
        self.wrong: dict[str, str | None] = {}
        self.patience = math.inf  # The seconds after which `provide` raises LoadInterrupted.
        self._kernels, self._lock = kernels, threading.Lock()
        self._trials: dict[str, _Attempt[CheckResults]] = {}  # By module, as is the next.
        self._imports: dict[str, _Attempt[object]] = {}
        self._imported_ops: set[str] = set()
        self._checked: set[str] = set()

    def provide(self, needed: NeededOp) -> None:
        """Registers the op, or raises ValueError. A model file cannot name what is imported."""
        if needed.name in self._checked:
            return
        # A module may register its op, and still be some way from the end of its import.
        is_ours = needed.name in self._imported_ops
        checks = {} if needed.name in REGISTERED and not is_ours else self._import(needed)
        # One op may be registered under several names, and a model is known by any of them.
        ops = REGISTERED[needed.name].torch_ops
        names = {needed.name, *(plugin.info.name for op in ops for plugin in plugins_of(op))}
        for name in sorted(names - checks.keys()):  # They are in this process already.
            from sensorserve.diagnostics.checks import check_forward

            checks[name] = check_forward(REGISTERED[name].info, self._kernels.kind)
        with self._lock:
            if failed := [name for name in sorted(names) if not checks[name].passed]:
                why = checks[failed[0]].reason
                self.wrong = self.wrong | {
                    name: checks[name].reason or f"as {failed[0]}, {why}" for name in names
                }
            self._checked |= names

    @property
    def hung(self) -> list[str]:
        """A message for each module that has run out of time, here or in the other process."""
        late = time.monotonic() - _IMPORT_SECONDS
        imports, trials = list(self._imports.items()), list(self._trials.items())
        modules = [m for m, each in imports if not each.future.done() and each.started < late]
        modules += [m for m, each in trials if _has_timed_out(each.future)]
        return [f"The plug-in {module} hangs." for module in modules]

    def fault_of(self, model: ServedModel) -> str | None:
        """Says which of the model's plug-in ops failed their forward check, if any did."""
        used = [op for op in self.wrong if model.uses(op)]
        messages = (f"{op} failed its forward check ({self.wrong[op]})." for op in used)
        return " ".join(messages) or None

    def _import(self, needed: NeededOp) -> dict[str, Check]:
        listed = plugin_modules()
        likely = [module for module in listed if module.partition(".")[0] == needed.package]
        faults = []
        for module in likely or listed:
            results = self._wait(module, self._trial(module))
            if needed.name in (ops := {*results.forward, *results.unchecked}):
                self._imported_ops.update(ops)
                self._import_here(module)
                return dict(results.forward)
            if results.error and likely:
                faults.append(f"{module} {results.error}")
        why = "; ".join(faults) or "no plug-in registers. Install it, or set SENSORSERVE_PLUGINS"
        raise ValueError(
            f"it needs the op {needed.name!r} of {needed.package!r}, "
            f"{'but' if faults else 'which'} {why}"
        )

    def _trial(self, module: str) -> _Attempt[CheckResults]:
        """Checks the module in another process, unless that has given a verdict or yet may."""
        with self._lock:
            last = self._trials.get(module)
            if last is None or _gave_no_verdict(last.future):
                check = partial(run_isolated, self._kernels, module, FORWARD_ONLY)
                self._trials[module] = _Attempt(check)
            return self._trials[module]

    def _import_here(self, module: str) -> None:
        with self._lock:
            last = self._imports.get(module)
            if last is None or (last.future.done() and last.future.exception()):
                self._imports[module] = _Attempt(partial(importlib.import_module, module))
            attempt = self._imports[module]
        try:
            self._wait(module, attempt, _IMPORT_SECONDS)
        except TimeoutError:
            raise ValueError(
                f"its plug-in {module} did not import in {_IMPORT_SECONDS} s"
            ) from None

    def _wait(self, module: str, attempt: _Attempt[_T], seconds: float = math.inf) -> _T:
        deadline = attempt.started + min(seconds, self.patience)
        try:
            return wait_for(attempt.future, f"the plug-in {module}", deadline)
        except TimeoutError:
            if self.patience < seconds and not attempt.future.done():
                raise LoadInterrupted from None
            raise


def _gave_no_verdict(trial: Future[CheckResults]) -> bool:
    if not trial.done():
        return False
    return bool(trial.exception()) or trial.result().undecided


def _has_timed_out(trial: Future[CheckResults]) -> bool:
    error = trial.result().error if trial.done() and not trial.exception() else None
    return (error or "").startswith("did not finish")
