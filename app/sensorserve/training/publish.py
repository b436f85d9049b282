"""Trains a model, checks it as the service would, and adds it to the model folder."""

from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from sensorserve.diagnostics.report import ModelReport
from sensorserve.inference.prepare import compile_and_check
from sensorserve.model.card import running_conditions
from sensorserve.registry.promotion import publish
from sensorserve.tables.options import ReadOptions, Selection
from sensorserve.training.data.dataset import Dataset
from sensorserve.training.live_baseline import LiveModelBaseline
from sensorserve.training.options import TrainingOptions
from sensorserve.training.provenance import make_provenance, with_sentinels
from sensorserve.training.train import TrainingResult, train


@dataclass(frozen=True)
class PublishedVersion:
    """Holds a new version of a model, and what its training and its checks showed."""

    path: Path
    is_candidate: bool
    result: TrainingResult
    compiled: ModelReport
    comparisons: list[str]  # With the live version, for each output.
    regressions: list[str]  # A warning for each way in which it is worse than the live version.


@dataclass(frozen=True)
class TrainingJob:
    """Says where a new version goes, and how its training rows were read and selected."""

    folder: Path
    name: str
    files: list[Path]
    read_options: ReadOptions
    selection: Selection
    description: str = ""
    stage: bool = False

    def run(
        self, data: Dataset, options: TrainingOptions, baseline: LiveModelBaseline | None
    ) -> PublishedVersion:
        """Trains, checks and publishes the version. One that fails its check is not written."""
        provenance = make_provenance(self.files, self.selection, data, options.seed)
        result = train(data, options)
        card = structs.replace(
            with_sentinels(result.model.card, self.read_options),
            description=self.description,
            provenance=provenance,
            time_zone=self.read_options.time_zone,
            lab_delay=self.selection.lab_delay,
            running_when=running_conditions(self.selection.where, data.inputs),
        )
        result = replace(result, model=replace(result.model, card=card))
        compiled = compile_and_check(self.name, 0, result.model).report
        comparisons, regressions = baseline.compare(result) if baseline else ([], [])
        path, is_candidate = publish(self.folder, self.name, result.model, stage=self.stage)
        return PublishedVersion(path, is_candidate, result, compiled, comparisons, regressions)
