"""Trains a model, checks it as the service would, and adds it to the model folder."""

from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from sensorserve.diagnostics.report import ModelReport
from sensorserve.inference.loading.prepare import compile_and_check
from sensorserve.model.card import running_conditions
from sensorserve.registry.promotion import publish
from sensorserve.tables.options import ReadOptions, Selection
from sensorserve.training.data.dataset import Dataset
from sensorserve.training.live_baseline import LiveModelBaseline
from sensorserve.training.mean_check import beats_mean_without_offsets, failures_against_mean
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
        """Trains, checks and publishes the version. One that is found wanting is a candidate.

        One that does not match its float64 reference is not written.
        """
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
        served = compile_and_check(self.name, 0, replace(result.model, card=card))
        comparisons, failures = baseline.compare(result, served.predictor) if baseline else ([], [])
        failures += failures_against_mean(card, follows_target=_follows_a_target(result))
        card = structs.replace(card, failed_checks=failures)
        result = replace(result, model=replace(result.model, card=card))
        path, is_candidate = publish(self.folder, self.name, result.model, stage=self.stage)
        return PublishedVersion(path, is_candidate, result, served.report, comparisons)


def _follows_a_target(result: TrainingResult) -> bool:
    order = result.validation.argsort()
    residuals, truth = result.residuals[order], result.data.truth[result.validation[order]]
    return any(map(beats_mean_without_offsets, residuals.T, truth.T))
