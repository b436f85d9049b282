"""The models being served, by name and version. A catalog never changes: a reload replaces it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from sensorserve.diagnostics.report import ModelReport
from sensorserve.errors import NotFoundError
from sensorserve.extension.host_code import RowReader
from sensorserve.feedback.replay import AssetState
from sensorserve.model.card import ModelCard
from sensorserve.model.predictor import Predictor
from sensorserve.ops.program.steps import Program
from sensorserve.serving.request import InferenceRequest
from sensorserve.tables.units import same_unit

SHIPPED_MODEL = "turbine"


class Route(NamedTuple):
    from_rows: int
    device: str
    predictor: Predictor


@dataclass(frozen=True, eq=False)
class ServedModel:
    name: str
    version: str
    card: ModelCard
    predictor: Predictor  # For the smallest batches, on `device`.
    max_inline_rows: int
    row_reader: RowReader | None  # The extension's JSON parser, set up for these inputs.
    report: ModelReport
    device: str = "cpu"
    program: Program | None = None  # If the whole network is one.
    later_routes: tuple[Route, ...] = ()  # For larger batches, in order.
    assets: dict[str, AssetState] = field(default_factory=dict)  # ReplayQueue keeps it current.

    def uses(self, op: str) -> bool:
        """Returns whether it depends on this op of the diagnostics. Two are the row program's."""
        return ("row_program" if op == "packed_mlp" else op) in self.report.ops

    def route(self, rows: int) -> "Route | ServedModel":
        """Returns what has the `device` and the `predictor` for a batch of this size."""
        for route in reversed(self.later_routes):
            if rows >= route.from_rows:
                return route
        return self

    def runs_inline(self, request: InferenceRequest) -> bool:
        """Returns whether the request is quick enough to run on the event loop."""
        return len(request.readings) <= self.max_inline_rows


def interchangeable(old: ModelCard, new: ModelCard) -> bool:
    """Returns whether a caller that goes by position can take the new card for the old.

    A longer window would find that caller's history too short.
    """
    return new.window <= old.window and all(
        [c.name for c in before] == [c.name for c in after]
        and all(same_unit(a.unit, b.unit) for a, b in zip(before, after, strict=True))
        for before, after in ((old.inputs, new.inputs), (old.outputs, new.outputs))
    )


@dataclass(frozen=True)
class Choices:
    """What callers have come to rely on. A reload, or a worker's replacement, keeps to it."""

    default: str | None = None
    cards: dict[str, ModelCard] = field(default_factory=dict)  # Of each name's current version.
    version_cards: dict[str, ModelCard] = field(default_factory=dict)  # By "name/version".
    shipped: bool = False  # The folder was empty at the start, so the shipped model serves.
    uses_folder: bool = False  # Some model comes from the folder, so its loss is no rollback.


class Catalog:
    def __init__(
        self,
        models: list[ServedModel],
        default: str | None,
        problems: list[str],
        previous: Choices,
    ) -> None:
        """Chooses the current versions and the default. `models` lists versions oldest first."""
        self.problems = list(problems)
        self.versions: dict[str, dict[str, ServedModel]] = {}
        for model in models:
            self.versions.setdefault(model.name, {})[model.version] = model
        self._current: dict[str, ServedModel] = {}
        for name in self.versions:
            self._choose(name, previous.cards.get(name))
        # Never the first of several, nor another than before: /predict must keep its meaning.
        only = models[0].name if len(self.versions) == 1 else None
        usual = SHIPPED_MODEL if SHIPPED_MODEL in self.versions else only
        self.default = default or previous.default or usual
        cards = {name: model.card for name, model in self._current.items()}
        version_cards = {f"{model.name}/{model.version}": model.card for model in models}
        self.choices = Choices(self.default, cards, version_cards)

    def _choose(self, name: str, serving: ModelCard | None) -> None:
        """Makes current the newest version like the one being served, or else like the oldest."""
        versions = list(self.versions[name].values())
        alike = [v for v in versions if serving and interchangeable(serving, v.card)]
        alike = alike or [v for v in versions if interchangeable(versions[0].card, v.card)]
        current = self._current[name] = alike[-1]
        self.problems += [
            f"{name} version {newer.version} has other inputs, outputs or units than version "
            f"{current.version}, or a longer window, so it is served only by its version number. "
            "Remove the older versions to switch to it."
            for newer in versions[versions.index(current) + 1 :]
        ]

    def __iter__(self) -> Iterator[ServedModel]:
        return (model for versions in self.versions.values() for model in versions.values())

    def find(self, name: str | None = None, version: str | None = None) -> ServedModel:
        name = name or self.default
        if name is None:
            raise NotFoundError(
                f"There is no default among the models {', '.join(self.versions)}. "
                "Post to /models/{name}/predict, or start the service with --default-model."
            )
        if name not in self.versions:
            raise NotFoundError(
                f"There is no model {name[:64]!r}. The models are {', '.join(self.versions)}."
            )
        if version is None:
            return self._current[name]
        if version not in self.versions[name]:
            raise NotFoundError(
                f"{name} has no version {version[:64]!r}. It has {', '.join(self.versions[name])}."
            )
        return self.versions[name][version]
