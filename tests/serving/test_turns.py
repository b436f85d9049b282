"""Models take turns, work ends when nobody waits for it, and small requests always have room."""

import json
import threading

import numpy as np
import pytest
import torch

import sensorserve
from sensorserve.errors import BusyError
from sensorserve.registry.folder import add_version
from sensorserve.serving.requests.budget import Budget, Reservation
from tests.support.models import small_model
from tests.support.sequence_models import Recurrent
from tests.support.server import Raw, Server, altered, eventually, memory_growth, request_bytes

# `lstm` takes 2 ms a row on any machine, and a file in the server's folder holds its slices back.
PACED = """
import os, pathlib, time
from sensorserve.inference import slices
from sensorserve.inference.loading import prepare
from sensorserve.inference.cost import Timing
real_run, real_timing = slices.run_one, prepare.time_network
def run_one(model, part, corrections):
    if model.name == "lstm":
        time.sleep(2e-3 * len(part.readings))
        while os.path.exists("hold"):
            pathlib.Path("held").touch()
            time.sleep(0.01)
    return real_run(model, part, corrections)
def time_network(run, samples):
    return Timing(2e-3, {1: 2e-3}) if samples.ndim == 3 else real_timing(run, samples)
slices.run_one, prepare.time_network = run_one, time_network
"""
LSTM, PLAIN, FANNED = (f"/models/{name}/predict" for name in ("lstm", "plain", "fanned"))
ROWS = np.random.default_rng(0).normal(size=(20_000, 2)).round(2).tolist()
MID_SIZED = [[1, 2]] * 30_000  # Too many for the event loop.


@pytest.fixture(scope="module")
def server(tmp_path_factory, device):
    models = tmp_path_factory.mktemp("turns") / "models"
    sensorserve.save(Recurrent(torch.nn.LSTM, 2, 8, 1), torch.randn(4, 6, 2), "lstm", models)
    add_version(models, "plain", small_model())
    add_version(models, "fanned", small_model(outputs=[f"y{i}" for i in range(1000)]))
    env = {"SENSORSERVE_MAX_WORK_SECONDS": 100, "SENSORSERVE_MAX_QUEUED_ROWS": 45_000}
    env |= {"SENSORSERVE_MAX_ROWS": 200_000, "OMP_NUM_THREADS": 1}
    with Server(models.parent, command=altered(PACED), env=env) as server:
        yield server


def begin(server, data=None):
    """Sends a request that would take 40 s, and waits for its first slice."""
    before = server.metric("rows_total", model="lstm")
    connection = Raw(server, data or request_bytes(ROWS, LSTM))
    eventually(lambda: server.metric("rows_total", model="lstm") > before)
    return connection, before


def leave(server, *connections):
    for connection in connections:
        connection.socket.close()
    eventually(lambda: server.metric("queued_rows", model="lstm") == 0)


def test_others_are_answered_beside_a_long_request_which_ends_when_its_client_leaves(server):
    long, before = begin(server)
    assert server.predict(MID_SIZED, PLAIN).is_success
    for rows in (2, 50):  # Of the same model: one is merged, and the other sliced.
        assert server.predict(ROWS[:rows], LSTM).is_success
    assert 0 < server.metric("queued_rows", model="lstm") < len(ROWS)
    assert 0 < server.metric("queued_seconds", model="lstm") < 41
    assert server.metric("queued_rows", model="plain") == 0
    leave(server, long)
    assert server.metric("rows_total", model="lstm") - before < len(ROWS)
    assert server.metric("queued_seconds") == 0
    assert server.metric("turn_seconds_count", model="lstm") > 3


def test_a_deadline_ends_the_work(server):
    tensor = {"name": "features", "datatype": "FP32", "shape": [len(ROWS), 2], "data": ROWS}
    before = server.metric("rows_total", model="lstm")
    body = {"inputs": [tensor], "parameters": {"timeout": 200_000}}
    assert server.post("/v2/models/lstm/infer", json=body).status_code == 408
    leave(server)
    assert server.metric("rows_total", model="lstm") - before < len(ROWS)


def test_a_slice_that_never_ends_holds_up_no_one_else(server):
    long, _ = begin(server)
    (hold := server.folder / "hold").touch()
    try:
        eventually((server.folder / "held").exists)
        assert server.predict(MID_SIZED, PLAIN).is_success
        assert server.predict(ROWS[:2], LSTM).is_success
    finally:
        hold.unlink()
    leave(server, long)


def test_a_full_queue_refuses_only_its_own_models_large_requests(server):
    (first, _), second = begin(server), Raw(server, request_bytes(ROWS, LSTM))
    eventually(lambda: server.metric("queued_rows", model="lstm") > len(ROWS))
    refused = server.predict(ROWS, LSTM)
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert "The queue of lstm is at its limit of 45,000 rows" in refused.text
    assert server.predict(MID_SIZED, PLAIN).is_success
    leave(server, first, second)


def test_a_sliced_answer_is_the_whole_one(server):
    calls = server.metric("batch_rows_count", model="lstm")
    found = server.predict(ROWS[:200], LSTM).json()["predictions"]
    assert server.metric("batch_rows_count", model="lstm") - calls > 5
    wanted = sensorserve.load("lstm", server.folder / "models").predict(np.array(ROWS[:200]))
    assert np.array_equal(np.float32(found), wanted)


REFUSED = {
    "work": (
        LSTM,
        {"features": ROWS * 9},
        "s, and the limit is 100 s. Send at most",
    ),
    "results": (FANNED, {"features": ROWS}, "20,000,000 numbers, and the limit is 16,777,216"),
    "explain": (FANNED, {"features": ROWS, "explain": True}, "at most 5,000 rows"),
}


@pytest.mark.parametrize(("route", "body", "words"), REFUSED.values(), ids=REFUSED)
def test_too_large_a_request_is_refused_before_any_work(server, route, body, words):
    turns = server.metric("turn_seconds_count")
    with memory_growth(server) as growth:
        response = server.post(route, json=body)
    assert (response.status_code, words in response.text) == (422, True), response.text
    assert (server.metric("turn_seconds_count"), growth() < 30e6) == (turns, True)


def test_the_largest_explain_takes_bounded_memory_and_leaves_room(server):
    body = json.dumps({"features": ROWS[:5000], "explain": True}).encode()
    head = b"POST %s HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (FANNED.encode(), len(body))
    statuses, answered = [], threading.Event()
    with memory_growth(server) as growth:
        large = Raw(server, head + body)
        threading.Thread(target=lambda: (large.socket.recv(1), answered.set())).start()
        while not answered.is_set():
            statuses.append(server.predict([1, 2], PLAIN).status_code)
        large.socket.close()
    reserved = 5000 * 1000 * (16 + 2 * 8)  # By admission: for the predictions and contributions.
    assert (set(statuses), growth() < reserved) == ({200}, True)


def test_the_client_keeps_to_the_limits(server):
    assert server.get("/models/fanned").json()["limits"]["answers"] == 2**24 // 3000
    with sensorserve.Client(server.url) as client:
        assert client.predict(np.array(ROWS[:17_000]), model="fanned").shape == (17_000, 1000)


def test_small_reservations_have_room_beside_one_that_is_over_the_limit():
    budget = Budget(6400, "Full.")
    small, lone, other = (
        [Reservation(budget) for _ in range(17)],
        Reservation(budget),
        Reservation(budget),
    )
    small[0].add(100)
    lone.add(10_000)
    for each in small[1:16]:
        each.add(100)
    for refused, size in (small[16], 100), (other, 101):
        with pytest.raises(BusyError, match="Full"):
            refused.add(size)
        refused.set(0)
    lone.set(0)
    other.add(4800)
    assert (budget.held, budget.in_large) == (6400, 4800)
