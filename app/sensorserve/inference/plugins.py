"""Imports the plug-ins that models need, after running each safely in another process."""

import importlib

from sensorserve.diagnostics.isolated import FORWARD_ONLY, CheckResults, run_isolated
from sensorserve.diagnostics.report import Check
from sensorserve.extension import Extension
from sensorserve.inference.served_model import ServedModel
from sensorserve.model.format.graph_json import NeededOp
from sensorserve.ops.plugins import REGISTERED, plugin_modules, plugins_of


class Plugins:
    """Loads and checks plug-in ops. `wrong` has the reason for each that failed its check."""

    def __init__(self, kernels: Extension) -> None:
        self.wrong: dict[str, str | None] = {}
        self._kernels = kernels
        self._tried: dict[str, CheckResults] = {}
        self._checked: set[str] = set()

    def provide(self, needed: NeededOp) -> None:
        """Registers the op, or raises ValueError. A model file cannot name what is imported."""
        if needed.name in self._checked:
            return
        checks = {} if needed.name in REGISTERED else self._import(needed)
        # One op may be registered under several names, and a model is known by any of them.
        ops = REGISTERED[needed.name].torch_ops
        names = {needed.name, *(plugin.info.name for op in ops for plugin in plugins_of(op))}
        for name in sorted(names - checks.keys()):  # They are in this process already.
            from sensorserve.diagnostics.checks import check_forward

            checks[name] = check_forward(REGISTERED[name].info, self._kernels.kind)
        if failed := [name for name in sorted(names) if not checks[name].passed]:
            why = checks[failed[0]].reason
            self.wrong = self.wrong | {
                name: checks[name].reason or f"as {failed[0]}, {why}" for name in names
            }
        self._checked |= names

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
            results = self._tried.get(module) or run_isolated(self._kernels, module, FORWARD_ONLY)
            if not results.undecided:
                self._tried[module] = results
            if needed.name in (*results.forward, *results.unchecked):
                importlib.import_module(module)
                return dict(results.forward)
            if results.error and likely:
                faults.append(f"{module} {results.error}")
        why = "; ".join(faults) or "no plug-in registers. Install it, or set SENSORSERVE_PLUGINS"
        raise ValueError(
            f"it needs the op {needed.name!r} of {needed.package!r}, "
            f"{'but' if faults else 'which'} {why}"
        )
