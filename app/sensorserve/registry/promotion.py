"""Publishes, promotes, rolls back and shadows versions, each under the model's lock."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from msgspec.structs import replace

from sensorserve.errors import SensorserveError
from sensorserve.inference.backends.device import cpu_kernels, using_threads
from sensorserve.inference.served_model import ServedModel
from sensorserve.model.card import ModelCard
from sensorserve.model.format.file import Model, read_card, read_model
from sensorserve.registry.compatibility import incompatibility, why_no_shadow
from sensorserve.registry.folder import (
    SHIPPED,
    add_version,
    check_writable,
    mark_live,
    scan,
    write_release,
)
from sensorserve.registry.open import (
    open_live,
    open_model,
    read_cards,
    version_files,
    versions_held_back,
)
from sensorserve.registry.release_record import Action, Promotion, Release, read_release
from sensorserve.registry.safeguards import lost_sentinels

log = logging.getLogger(__name__)

_LOCK_SECONDS = 120


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """Keeps a command's checks to one core.

    Threads that wait for each other take fifty times as long beside a service that uses every core,
    which is just when a rollback is wanted.
    """
    cpu_kernels()  # Its first call sets the number of threads to return to.
    with using_threads(1):
        yield


def publish(folder: Path, name: str, model: Model, *, stage: bool) -> tuple[Path, bool]:
    """Adds the next version. Returns its path, and whether it is only a candidate.

    One that failed its checks needs no release record, so the next sound one still goes live.
    """
    failed = bool(model.card.failed_checks)
    if name in SHIPPED and (stage or failed):
        _keep_shipped(folder, name)
    if not stage and read_release(folder, name) is None:
        path = add_version(folder, name, model)
        if (held := versions_held_back(folder, name)) and int(path.stem) not in held:
            mark_live(path)
        return path, failed
    with _locked(folder, name):
        if (release := read_release(folder, name)) is None:
            release = _first_record(folder, name, open_live(folder, name))
            write_release(folder, name, release)  # Before the file, which would go live without it.
        path = add_version(folder, name, model)
        write_release(folder, name, release.with_log_entry("stage", int(path.stem)))
    return path, True


def _keep_shipped(folder: Path, name: str) -> None:
    """Copies the shipped model into the folder, where a first candidate would displace it."""
    with _locked(folder, name):
        if name not in scan(folder)[0] and read_release(folder, name) is None:
            path = add_version(folder, name, read_model(SHIPPED[name][1]))
            log.info("Copied the shipped %s model to %s, so that it stays live.", name, path)


@_on_one_thread()
def promote(folder: Path, name: str, version: int, *, force: bool) -> Release:
    """Checks a version and makes it live. One that may break or mislead callers needs `force`."""
    candidate = open_model(folder, name, version)
    with _changing(folder, name) as (release, live):
        if release.live != version:
            breaks, misleads = _objections(folder, name, release, live, candidate.card)
            if (breaks or misleads) and not force:
                raise SensorserveError(
                    f"{name} version {version} was not promoted. {breaks or misleads} Once "
                    "callers are ready for it, give --force."
                )
            if failures := candidate.card.failed_checks:
                log.warning("Version %d failed its checks. %s", version, " ".join(failures))
            promoted = *release.promoted, Promotion(version, bool(breaks))
            release = _with_live(release, "promote", promoted)
        write_release(folder, name, release)
    return release


def why_force_is_needed(folder: Path, name: str, version: int) -> str | None:
    """Says why `promote` would refuse this version without `force`, if it would."""
    live, card = open_live(folder, name), read_card(version_files(folder, name)[version])
    release = read_release(folder, name) or _first_record(folder, name, live)
    return next(filter(None, _objections(folder, name, release, live, card)), None)


def _objections(
    folder: Path, name: str, release: Release, live: ServedModel | None, candidate: ModelCard
) -> tuple[str, str]:
    """Says how the candidate would break callers, and which of their sentinels it would misread.

    Earlier versions count too, for units that the live one omits. A sentinel among the failed
    checks does not, since that was reported when the version was written.
    """
    breaks = f"It may break the callers of version {release.live}"
    if live is None:
        return f"{breaks}, which cannot be loaded to compare its columns." * bool(release.live), ""
    files = version_files(folder, name)
    earlier = {version: files[version] for version in release.fallbacks if version in files}
    cards = live.card, *read_cards(earlier).values()
    why = next(filter(None, (incompatibility(card, candidate) for card in cards)), None)
    lost = (t for t in lost_sentinels(live.card, candidate) if t not in candidate.failed_checks)
    return f"{breaks}: {why}." if why else "", " ".join(lost)


@_on_one_thread()
def roll_back(folder: Path, name: str) -> Release:
    """Returns to the last usable version that was live before this one."""
    with _changing(folder, name) as (release, live):
        for end in range(len(release.promoted) - 1, 0, -1):
            version = release.promoted[end - 1].version
            if version == release.live:
                continue
            try:
                earlier = open_model(folder, name, version)
            except SensorserveError as error:
                log.warning("Passing over version %d. %s", version, error)
                continue
            if why := live and incompatibility(live.card, earlier.card):
                log.warning("Callers must change back for version %d: %s.", version, why)
            release = _with_live(release, "rollback", release.promoted[:end])
            write_release(folder, name, release)
            return release
    raise SensorserveError(
        f"{name} has no earlier live version to return to. To choose any version, run "
        f"`sensorserve promote {name} VERSION`."
    )


@_on_one_thread()
def set_shadow(folder: Path, name: str, version: int | None) -> Release | None:
    """Starts shadowing that version, or stops with None."""
    version_files(folder, name)
    if version is None and read_release(folder, name) is None:
        return None
    candidate = None if version is None else open_model(folder, name, version)
    with _changing(folder, name) as (release, live):
        if candidate is not None:
            if live is None:
                raise SensorserveError(f"{name} has no live version to shadow.")
            if live.version == candidate.version:
                raise SensorserveError(f"{name} version {version} is the live one.")
            if why := why_no_shadow(live.card, candidate.card):
                raise SensorserveError(
                    f"{name} version {version} cannot shadow version {live.version}: {why}."
                )
        if version != release.shadow:
            logged = release.with_log_entry("shadow", version, release.shadow)
            release = replace(logged, shadow=version)
            write_release(folder, name, release)
    return release


def _with_live(release: Release, action: Action, promoted: tuple[Promotion, ...]) -> Release:
    """Makes the last of `promoted` live and logs that. If it was the shadow, shadowing ends."""
    live = promoted[-1].version
    release = replace(release.with_log_entry(action, live, release.live), promoted=promoted)
    return replace(release, shadow=None) if release.shadow == live else release


def _first_record(folder: Path, name: str, live: ServedModel | None) -> Release:
    """Returns a record of what is live now. Older compatible versions can be rolled back to."""
    if live is None:
        return Release(promoted=()).with_log_entry("start", None)
    version, cards = int(live.version), read_cards(version_files(folder, name))
    sound = (v for v, card in cards.items() if v < version and not card.failed_checks)
    earlier = [v for v in sound if not incompatibility(cards[v], live.card)]
    promoted = *map(Promotion, earlier), Promotion(version)
    return Release(promoted=promoted).with_log_entry("start", version)


@contextmanager
def _changing(folder: Path, name: str) -> Iterator[tuple[Release, ServedModel | None]]:
    """Locks the model, and yields its release record and its live version."""
    if version_files(folder, name) is SHIPPED.get(name):
        raise SensorserveError(f"{folder} holds no model, so the shipped one is the only version.")
    with _locked(folder, name):
        live = open_live(folder, name)
        yield read_release(folder, name) or _first_record(folder, name, live), live


@contextmanager
def _locked(folder: Path, name: str) -> Iterator[None]:
    check_writable(folder, name)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / name / ".lock", _LOCK_SECONDS, mode=0o666))
        except Timeout:
            raise SensorserveError(
                f"Another command has been changing {name} for {_LOCK_SECONDS} s. Try again."
            ) from None
        except OSError as error:
            raise SensorserveError(f"Cannot lock {folder / name}: {error.strerror}") from error
        yield
