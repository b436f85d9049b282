"""What the frozen databases hold."""

from datetime import UTC, datetime

from sensorserve.feedback.observation import Observation
from sensorserve.feedback.prediction_record import Record, RecordedFlag

TIME = datetime(2025, 3, 4, 5, 6, 7, 890123, tzinfo=UTC)
FIRST = Observation(
    "lab'; --/é", "unit-2", TIME, {"a": 0.1, "b": None}, {"y": 61.2, "z": -1e-9}, {"a": "°C"}
)
RECORD = Record(
    asset="unit-2",
    time=TIME,
    period=60,
    version="1",
    features=FIRST.features,
    predictions={"y": 60.5},
    lower={"y": 55.0},
    upper={"y": 66.0},
    quality="uncertain",
    flags=[RecordedFlag("b", "missing")],
)
