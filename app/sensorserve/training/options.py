"""Defines the options of one training run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from sensorserve.extension import Extension


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """Says how to search for a model, and on which kernels."""

    kernels: Extension
    shuffle: bool = False  # Whether to validate on random rows, rather than the latest.
    seed: int = 0
    seconds: float = 60  # The time budget.
    lags: int | Literal["auto"] | None = None  # None is 0, with a test of whether more would help.
    fixed: Mapping[str, Any] = field(default_factory=dict)  # Hyperparameters that are not searched.
    on_progress: Callable[[float], None] = lambda share: None  # The shares add up to about 1.

    @property
    def wants_regressor(self) -> bool:
        """Whether a given width and depth, without lags, ask for one plain SensorRegressor."""
        return not self.lags and {"hidden_features", "hidden_layers"} <= self.fixed.keys()
