"""Watches the model folder, and keeps loaded only the versions that are needed."""

import logging
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

from sensorserve.extension import Extension
from sensorserve.inference.autotune import Autotuner
from sensorserve.inference.served_model import ServedModel
from sensorserve.model.card import ModelCard
from sensorserve.registry.catalog import PinnedVersions, Versions
from sensorserve.registry.compatibility import live_version, why_no_shadow
from sensorserve.registry.folder import SHIPPED, SHIPPED_MODEL, find_files, last_live, scan
from sensorserve.registry.release_record import Release, ReleaseError, read_release
from sensorserve.registry.version_loader import VersionLoader, VersionState

log = logging.getLogger(__name__)

Wanted = Collection[tuple[str, str]]  # Names and versions that callers ask for by number.


@dataclass(frozen=True)
class _Model:
    entries: dict[int, VersionState]
    live: int | None
    shadow: int | None
    release: Release | None
    problems: list[str]  # About the model as a whole. Each entry has its own.

    @property
    def loaded(self) -> dict[str, ServedModel]:
        """The loaded versions, by number."""
        return {str(version): e.model for version, e in self.entries.items() if e.model}


class FolderWatcher:
    """Reads the folder at once, and again on each `refresh`.

    If the start-up check finds wrong answers and no right ones, the kernels are at fault. Then the
    models are kept, so that the service can describe them, and `failure` says why none may serve.
    """

    def __init__(
        self,
        folder: Path,
        kernels: Extension,
        earlier: PinnedVersions | None,
        tuner: Autotuner | None = None,
        wanted: Wanted = (),
    ) -> None:
        """Loads the folder. A replacement worker keeps to `earlier`, which the others serve."""
        self.failure: str | None = None
        # An empty folder at the start means the shipped model, beside whatever comes later.
        self.shipped = earlier.shipped if earlier else find_files(folder)[0] is SHIPPED
        self.uses_folder = bool(earlier and earlier.uses_folder)
        self._folder, self._loader = folder, VersionLoader(kernels, tuner or Autotuner())
        self.plugins = self._loader.plugins
        self._models: dict[str, _Model] = {}
        self._update(earlier or PinnedVersions(), wanted)
        if (wrong := self._loader.wrong) and (kernels.kind == "cuda" or not self.models):
            for (name, version), model in wrong.items():
                entries = self._models[name].entries
                self.failure = self.failure or entries[version].problem
                entries[version] = VersionState(entries[version].stamp, model.card, model)
            self._update(earlier or PinnedVersions(), wanted)
        self._loader.starting = False
        wrong.clear()

    @property
    def models(self) -> dict[str, Versions]:
        """Each model that has a version loaded."""
        return {
            name: Versions(
                {str(version): card for version, card in _usable(model.entries).items()},
                loaded,
                loaded.get(str(model.live)),
                loaded.get(str(model.shadow)),
                model.release,
            )
            for name, model in self._models.items()
            if (loaded := model.loaded)
        }

    @property
    def problems(self) -> list[str]:
        """A message for each file or release record that is not served as it should be."""
        messages = list(self._folder_problems)
        for model in self._models.values():
            messages += [entry.problem for entry in model.entries.values() if entry.problem]
            messages += model.problems
        return messages

    def refresh(self, serving: PinnedVersions, wanted: Wanted = ()) -> bool:
        """Returns whether anything changed. It blocks, so the service calls it in a thread."""
        before = self._models, self._folder_problems
        self._update(serving, wanted)
        if not self.models:  # More likely a lost mount than a wish to serve nothing.
            self._folder_problems += [p for p in self.problems if p not in self._folder_problems]
            self._folder_problems.append(
                f"{self._folder} holds no usable model, so the last ones serve"
            )
            self._models = {
                name: replace(model, entries={v: e for v, e in model.entries.items() if e.model})
                for name, model in before[0].items()
            }
        return (self._models, self._folder_problems) != before

    def _update(self, serving: PinnedVersions, wanted: Wanted) -> None:
        files, self._folder_problems = scan(self._folder)
        lost = self.uses_folder and not files and not os.access(self._folder, os.R_OK)
        self.uses_folder = lost or bool(files)
        if self.shipped and not lost:
            files[SHIPPED_MODEL] = SHIPPED[SHIPPED_MODEL] | files.get(SHIPPED_MODEL, {})
        self._models = {
            name: self._follow(name, paths, serving, wanted) for name, paths in files.items()
        }

    def _follow(
        self, name: str, paths: dict[int, Path], serving: PinnedVersions, wanted: Wanted
    ) -> _Model:
        known, entries = self._models[name].entries if name in self._models else {}, {}
        for version, path in paths.items():
            new = VersionState(object(), serving.version_cards.get(f"{name}/{version}"))
            entries[version] = self._loader.follow(name, version, path, known.get(version, new))
        try:  # After the scan, since --stage writes the record before the file.
            release, problems = read_release(self._folder, name), []
        except ReleaseError as error:  # With no record at all, the newest version would go live.
            release, problems = serving.releases.get(name, Release(promoted=())), [str(error)]

        def load(choose: Callable[[dict[int, ModelCard]], int | None]) -> int | None:
            """Loads the chosen version. If that proves unusable, it chooses again."""
            while (chosen := choose(_usable(entries))) and not entries[chosen].model:
                entries[chosen] = self._loader.load(name, chosen, paths[chosen], entries[chosen])
            return chosen

        def load_version(version: int | None) -> int | None:
            return load(lambda cards: version if version in cards else None)

        def choose_live(cards: dict[int, ModelCard]) -> int | None:
            return live_version(cards, release, serving.cards.get(name) or last_live(paths, cards))

        live = load(choose_live)
        if release and not live and (problems or release.live):
            live = load_version(serving.live.get(name))  # The promoted file may yet arrive.
        shadow = load_version(release.shadow if release else None)
        newest = load(lambda cards: max(cards, default=None))
        asked = [load_version(version) for version in paths if (name, str(version)) in wanted]
        needed = {live, serving.live.get(name), shadow, newest, *asked}
        for version, entry in entries.items():
            if entry.model and version not in needed:
                entries[version] = replace(entry, model=None)
        cards = _usable(entries)
        problems += _unmet_requests(name, cards, release, live)
        fresh = None if release else live_version(cards, None, last_live(paths, cards))
        if live and fresh and fresh < live:
            problems.append(
                f"{name} version {live} serves, but after a restart version {fresh} would. To "
                f"keep it, run `sensorserve promote {name} {live} --force`."
            )
        if live and shadow and (why := why_no_shadow(cards[live], cards[shadow])):
            problems.append(f"{name} version {shadow} cannot shadow version {live}: {why}.")
            shadow = None
        return _Model(entries, live, None if shadow == live else shadow, release, problems)


def _usable(entries: dict[int, VersionState]) -> dict[int, ModelCard]:
    return {version: e.card for version, e in entries.items() if e.card and e.is_usable}


def _unmet_requests(
    name: str, usable: dict[int, ModelCard], release: Release | None, live: int | None
) -> list[str]:
    if release is None:
        return [
            f"{name} version {newer} has other inputs, outputs or units than version {live}, or "
            "needs other history, so it is served only by its version number. To switch to it, "
            f"run `sensorserve promote {name} {newer} --force`."
            for newer, card in usable.items()
            if live and newer > live and not card.failed_checks  # A candidate is no fault.
        ]
    instead = f"version {live} serves" if live else "none serves"
    return [
        f"{name} version {version} is {role}, but is missing or unusable{result}."
        for version, role, result in (
            (release.live, "promoted", f", so {instead}"),
            (release.shadow, "the shadow", ""),
        )
        if version and version not in usable
    ]
