"""The models being served, by name and version. A catalog never changes: a reload replaces it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from sensorserve.errors import BusyError, NotFoundError
from sensorserve.inference.served_model import ServedModel
from sensorserve.model.card import ModelCard
from sensorserve.registry.folder import SHIPPED_MODEL
from sensorserve.registry.loads import Loading
from sensorserve.registry.open import describe_no_live
from sensorserve.registry.release_record import Release


@dataclass(frozen=True)
class PinnedVersions:
    """The versions and columns that callers rely on. Reloads and replacement workers keep them."""

    default: str | None = None
    live: dict[str, int] = field(default_factory=dict)
    cards: dict[str, ModelCard] = field(default_factory=dict)  # Of each model's live version.
    version_cards: dict[str, ModelCard] = field(default_factory=dict)  # By "name/version".
    releases: dict[str, Release] = field(default_factory=dict)
    shipped: bool = False  # The folder was empty at the start, so the shipped model serves.
    uses_folder: bool = False  # Some model comes from the folder, so its loss is no rollback.


@dataclass(frozen=True)
class Versions:
    """One model's versions. The newest, the live one and the shadow are loaded, or loading."""

    cards: dict[str, ModelCard]  # Of all that may be asked for, oldest first.
    loaded: dict[str, ServedModel]
    live: ServedModel | None
    shadow: ServedModel | None = None
    release: Release | None = None

    @property
    def described(self) -> ServedModel:
        """The version that describes the model: the live one, or else the newest."""
        return self.live or self.loaded[next(reversed(self.loaded))]

    @property
    def awaits_promotion(self) -> bool:
        """Whether every version so far is a candidate, so that none should be live."""
        if self.release is None:
            return all(card.failed_checks for card in self.cards.values())
        return bool(self.release.log) and not self.release.promoted


class NotLoadedError(NotFoundError):
    """The version is not loaded, but may be in the model folder."""


class StillLoadingError(BusyError):
    """The model or version is in the folder, and will serve once it has loaded."""


class Catalog:
    """Every model's versions, and the default model."""

    def __init__(
        self,
        models: Mapping[str, Versions],
        default: str | None,
        problems: list[str],
        previous: PinnedVersions,
        loading: Sequence[Loading] = (),
    ) -> None:
        self.versions, self.problems, self.loading = models, problems, loading
        self.live = {name: versions.live for name, versions in models.items() if versions.live}
        self.shadows = {m.live: m.shadow for m in models.values() if m.live and m.shadow}
        # Never the first of several, nor another than before: /predict must keep its meaning.
        served = [*(self.live or models)]
        only = served[0] if len({*served, *(v.name for v in loading)}) == len(served) == 1 else None
        usual = SHIPPED_MODEL if SHIPPED_MODEL in served else only
        self.default = default or previous.default or usual
        self.pinned = PinnedVersions(
            self.default,
            {name: int(model.version) for name, model in self.live.items()},
            {name: model.card for name, model in self.live.items()},
            {
                f"{name}/{v}": card
                for name, versions in models.items()
                for v, card in versions.cards.items()
            },
            {name: versions.release for name, versions in models.items() if versions.release},
        )

    def __iter__(self) -> Iterator[ServedModel]:
        return (model for versions in self.versions.values() for model in versions.loaded.values())

    def versions_of(self, name: str | None) -> Versions:
        """Returns the versions of this model, or of the default one."""
        name = name or self.default
        if name is None:
            raise NotFoundError(
                f"There is no default among the models {', '.join(self.versions)}. "
                "Post to /models/{name}/predict, or start the service with --default-model."
            )
        if name not in self.versions:
            self.refuse_if_loading(name)
            raise NotFoundError(
                f"There is no model {name[:64]!r}. The models are {', '.join(self.versions)}."
            )
        return self.versions[name]

    def refuse_if_loading(self, name: str, version: str | None = None) -> None:
        """Raises StillLoadingError if this version is loading, or by default any of the model's."""
        for load in self.loading:
            if load.name == name and version in (None, load.version):
                raise StillLoadingError(f"{load.describe()} Try again shortly.")

    def find(self, name: str | None = None, version: str | None = None) -> ServedModel:
        """Returns the loaded version with this number, or else the live one."""
        versions, name = self.versions_of(name), name or self.default or ""
        if model := versions.live if version is None else versions.loaded.get(version):
            return model
        if version is None:
            if not versions.awaits_promotion:
                self.refuse_if_loading(name)
            cards = {int(number): card for number, card in versions.cards.items()}
            raise NotFoundError(f"{describe_no_live(name, cards)} GET /models lists any problems.")
        raise NotLoadedError(
            f"{name} has no version {version[:64]!r}. It has {', '.join(versions.cards)}."
        )
