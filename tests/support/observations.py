"""The observation that the frozen databases hold."""

from datetime import UTC, datetime

from sensorserve.feedback.observation import Observation

TIME = datetime(2025, 3, 4, 5, 6, 7, 890123, tzinfo=UTC)
FIRST = Observation(
    "lab'; --/é", "unit-2", TIME, {"a": 0.1, "b": None}, {"y": 61.2, "z": -1e-9}, {"a": "°C"}
)
