"""The trend route, beside lab values."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from tests.support.server import INPUTS, READING, Server, altered, eventually

HELD = """
    import pathlib, time
    from sensorserve.feedback.storage import trend

    def held(*arguments, read=trend.read_trend):
        (mark := pathlib.Path("reading")).touch()
        while mark.exists():
            time.sleep(0.01)
        return read(*arguments)

    trend.read_trend = held
"""


@pytest.mark.full
def test_a_lab_value_does_not_wait_for_a_trend(tmp_path, device):
    record = {"time": datetime.now(UTC).isoformat(), "period": 600, "version": "1"}
    record |= {"features": dict(zip(INPUTS, READING, strict=True)), "quality": "good"}
    body = {"records": [record | {"predictions": {"NOX": 60}}]}
    with Server(tmp_path, command=altered(HELD)) as server, ThreadPoolExecutor(1) as pool:
        server.post("/models/turbine/predictions", json=body).raise_for_status()
        trend = pool.submit(server.get, "/models/turbine/trend")
        eventually((tmp_path / "reading").exists)
        value = {"time": record["time"], "measured": {"NOX": 61}}  # Its readings are in the log.
        added = server.post("/models/turbine/observations", json=value)
        assert (added.status_code, trend.done()) == (200, False), added.text
        (tmp_path / "reading").unlink()
        (bucket,) = trend.result().json()["buckets"]
        assert bucket["outputs"] == {"NOX": {"lowest": 60, "highest": 60}}


@pytest.mark.parametrize("query", ["every=soon", "every=0.1ms", "limit=200001", "to=today"])
def test_a_bad_parameter_is_named(shipped_server, query):
    response = shipped_server.get(f"/models/turbine/trend?{query}")
    assert response.status_code == 422
    assert response.json()["detail"][0]["loc"] == ["query", query.partition("=")[0]]
