"""Watches the model folder, and keeps loaded only the versions that are needed."""

import logging
import math
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

from sensorserve.extension import Extension
from sensorserve.inference.loading.autotune import Autotuner
from sensorserve.inference.served_model import ServedModel
from sensorserve.model.card import ModelCard
from sensorserve.registry.catalog import PinnedVersions, Versions
from sensorserve.registry.compatibility import incompatibility, live_version, why_no_shadow
from sensorserve.registry.folder import SHIPPED, SHIPPED_MODEL, find_files, last_live, scan
from sensorserve.registry.loads import Loading, Loads
from sensorserve.registry.release_record import Release, ReleaseError, read_release
from sensorserve.registry.version_loader import VersionLoader, VersionState

log = logging.getLogger(__name__)

Wanted = Collection[tuple[str, str]]  # Names and versions that callers ask for by number.
_MAX_LOADING = 8  # Of one model's versions. Any more that are asked for by number wait.


@dataclass(frozen=True)
class _Model:
    entries: dict[int, VersionState]
    live: int | None
    shadow: int | None
    release: Release | None
    problems: list[str]  # About the model as a whole. Each entry has its own.
    loading: list[Loading]
    standby: int | None  # Live before this one. It stays compiled, so that a rollback is quick.
    needed: set[int | None]

    @property
    def loaded(self) -> dict[str, ServedModel]:
        """The versions to serve, by number."""
        return {str(v): e.model for v, e in self.entries.items() if e.model and v in self.needed}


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
        plugin_seconds: float = math.inf,
    ) -> None:
        """Loads the folder. A replacement worker keeps to `earlier`, which the others serve.

        A model whose plug-in takes over `plugin_seconds` is left in `loading`.
        """
        self.failure: str | None = None
        # An empty folder at the start means the shipped model, beside whatever comes later.
        self.shipped = earlier.shipped if earlier else find_files(folder)[0] is SHIPPED
        self.uses_folder = bool(earlier and earlier.uses_folder)
        self._folder, self._loader = folder, VersionLoader(kernels, tuner or Autotuner())
        self.plugins, self.loads = self._loader.plugins, Loads(self._loader)
        self.plugins.patience = plugin_seconds
        self._models: dict[str, _Model] = {}
        self._lost: dict[str, _Model] = {}  # The last usable ones, while the folder has none.
        self._replaying: Wanted = ()
        self._update(earlier or PinnedVersions(), wanted)
        if (wrong := self._loader.wrong) and (kernels.kind == "cuda" or not self.models):
            for (name, version), model in wrong.items():
                entries = self._models[name].entries
                self.failure = self.failure or entries[version].problem
                entries[version] = VersionState(entries[version].stamp, model.card, model)
            self._update(earlier or PinnedVersions(), wanted)
        self._loader.starting, self.plugins.patience = False, math.inf
        wrong.clear()

    @property
    def models(self) -> dict[str, Versions]:
        """Each model that has a version loaded."""
        return {
            name: Versions(
                {str(version): card for version, card in _published(model.entries).items()},
                loaded,
                loaded.get(str(model.live)),
                loaded.get(str(model.shadow)),
                model.release,
            )
            for name, model in (self._lost or self._models).items()
            if (loaded := model.loaded)
        }

    @property
    def loading(self) -> list[Loading]:
        """The versions that are being loaded."""
        return [version for model in self._models.values() for version in model.loading]

    @property
    def problems(self) -> list[str]:
        """A message for each file or release record that is not served as it should be."""
        messages = list(self._folder_problems)
        for model in self._models.values():
            messages += [entry.problem for entry in model.entries.values() if entry.problem]
            messages += model.problems
        return messages

    def refresh(self, serving: PinnedVersions, wanted: Wanted = (), replaying: Wanted = ()) -> bool:
        """Returns whether anything changed. It reads files, so the service calls it in a thread.

        The `replaying` versions have loaded, but cannot serve until they have their corrections.
        """
        before, self._replaying = (self._models, self._folder_problems), replaying
        self._update(serving, wanted)
        if any(model.loaded for model in self._models.values()):
            self._lost = {}
        else:  # More likely a lost mount than a wish to serve nothing.
            self._lost = self._lost or {
                name: replace(model, entries={v: e for v, e in model.entries.items() if e.model})
                for name, model in before[0].items()
            }
            if not self.loading:
                self._folder_problems.append(
                    f"{self._folder} holds no usable model, so the last ones serve"
                )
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
        self.loads.cancel_unasked()

    def _follow(
        self, name: str, paths: dict[int, Path], serving: PinnedVersions, wanted: Wanted
    ) -> _Model:
        previous = self._models.get(name) or self._lost.get(name)
        known = previous.entries if previous else {}
        files = _Files(name, paths, self._loader, self.loads, known, serving)
        entries, served = files.entries, serving.live.get(name)
        try:  # After the scan, since --stage writes the record before the file.
            release, problems = read_release(self._folder, name), []
        except ReleaseError as error:  # With no record at all, the newest version would go live.
            release, problems = serving.releases.get(name, Release(promoted=())), [str(error)]

        def choose_live(cards: dict[int, ModelCard]) -> int | None:
            return live_version(cards, release, serving.cards.get(name) or last_live(paths, cards))

        def choose_meanwhile(cards: dict[int, ModelCard]) -> int | None:
            """Chooses as if the newer versions had not come, so that no rollback waits for them."""
            older = choose_live({v: card for v, card in cards.items() if v <= (served or 0)})
            return (
                None if not older or incompatibility(serving.cards[name], cards[older]) else older
            )

        live = chosen = files.load(choose_live, goes_live=True)
        if release and not live and (problems or release.live):
            live = chosen = files.load_version(served)  # The promoted file may yet arrive.
        is_replaying = (name, str(live)) in self._replaying
        if live and served and live > served and (is_replaying or not entries[live].model):
            is_promoted = release is not None and served in release.fallbacks
            if not (is_promoted and served in _usable(entries)):
                older = files.load(choose_meanwhile, goes_live=True)
                if older and not (is_replaying and older == served):
                    live = older
        if live and not entries[live].model:
            live = served if served in known and known[served].model else None
            if live and live not in entries:  # Its file is gone, but nothing can replace it yet.
                entries = dict(sorted((entries | {live: known[live]}).items()))
                files.entries = entries
        shadow = files.load_version(release.shadow if release else None)
        newest = files.load(lambda cards: max(cards.keys() & paths.keys(), default=None))
        asked = files.load_in_turn([v for v in paths if (name, str(v)) in wanted])
        needed = {live, chosen, served, shadow, newest, *asked}
        standby = previous.standby if previous else None
        if newest and not entries[newest].model and previous:  # So that the model stays listed.
            needed |= {max(map(int, previous.loaded), default=None)}
        if live and served and live != served:
            is_behind = served in release.fallbacks if release else served < live
            standby = served if is_behind else None
        loading = files.keep_only({*needed, standby})
        cards = _usable(entries)
        problems += _unmet_requests(
            name, cards if release else _published(entries), release, chosen
        )
        fresh = None if release or loading else live_version(cards, None, last_live(paths, cards))
        if live and fresh and fresh < live:
            problems.append(
                f"{name} version {live} serves, but after a restart version {fresh} would. To "
                f"keep it, run `sensorserve promote {name} {live} --force`."
            )
        if live and shadow and (why := why_no_shadow(cards[live], cards[shadow])):
            problems.append(f"{name} version {shadow} cannot shadow version {live}: {why}.")
            shadow = None
        shadow = None if shadow == live else shadow
        return _Model(entries, live, shadow, release, problems, loading, standby, needed)


class _Files:
    """Holds the state of one model's files during one refresh, and loads those that are chosen."""

    def __init__(
        self,
        name: str,
        paths: dict[int, Path],
        loader: VersionLoader,
        loads: Loads,
        known: dict[int, VersionState],
        serving: PinnedVersions,
    ) -> None:
        self.entries: dict[int, VersionState] = {}
        self._name, self._paths, self._loads = name, paths, loads
        self._served, self._loading = serving.live.get(name, 0), set[int]()
        for version, path in paths.items():
            unseen = VersionState(object(), serving.version_cards.get(f"{name}/{version}"))
            last = loads.finished(name, version) or known.get(version, unseen)
            self.entries[version] = (state := loader.follow(path, last)) or last
            if state is None:
                self._start(version)

    def load(
        self, choose: Callable[[dict[int, ModelCard]], int | None], *, goes_live: bool = False
    ) -> int | None:
        """Returns the chosen version, loaded or loading. If it is unusable, it chooses again."""
        while (chosen := choose(_usable(self.entries))) and not self.entries[chosen].model:
            if not self._start(chosen, is_rollback=goes_live and chosen < self._served):
                break
        return chosen

    def load_version(self, version: int | None) -> int | None:
        """Does what `load` does, for one version."""
        return self.load(lambda cards: version if version in cards else None)

    def load_in_turn(self, versions: list[int]) -> list[int]:
        """Loads these versions, but starts no more than a few at once. It returns them."""
        for version in versions:
            if len(self._loading) < _MAX_LOADING:
                self.load_version(version)
        return versions

    def keep_only(self, kept: set[int | None]) -> list[Loading]:
        """Unloads all other versions, and returns those that are loading."""
        for version, entry in self.entries.items():
            if entry.model and version not in kept:
                self.entries[version] = replace(entry, model=None)
            elif entry.is_new and version not in self._loading:
                self.entries[version] = replace(entry, is_new=False)
        # A file that is tried again is listed as a problem.
        listed = (v for v in sorted(self._loading) if not self.entries[v].problem)
        return [self._loads.describe(self._name, version) for version in listed]

    def _start(self, version: int, *, is_rollback: bool = False) -> bool:
        """Loads the version, and returns whether that has ended."""
        last, path = self.entries[version], self._paths[version]
        if state := self._loads.load(self._name, version, path, last, urgent=is_rollback):
            self.entries[version] = state
        else:
            self._loading.add(version)
        return state is not None


def _published(entries: dict[int, VersionState]) -> dict[int, ModelCard]:
    return {v: card for v, card in _usable(entries).items() if not entries[v].is_new}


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
