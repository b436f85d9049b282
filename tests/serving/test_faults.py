"""Hostile sizes, bad files and failing resources hurt only the request or the model concerned."""

import json
import os
import resource
import socket
import sqlite3
import struct
from contextlib import closing

import psutil
import pytest
from msgspec.structs import replace

from sensorserve.model.card import Accuracy, Errors, Margins
from sensorserve.model.format.file import Model, encode_model
from sensorserve.registry.folder import add_version
from tests.support.models import small_model
from tests.support.server import Raw, Server, altered, eventually, memory_growth, request_bytes

# A file in the server's folder makes every read of a model fail.
FLAKY_DISK = """
import os, safetensors
real = safetensors.safe_open
def safe_open(*arguments):
    if os.path.exists("disk-fault"):
        raise OSError(5, "Input/output error")
    return real(*arguments)
safetensors.safe_open = safe_open
"""
WIDE = [f"sensor number {i} of the line" for i in range(200)]


def raw_file(tensors, card="{}"):
    metadata = {"sensorserve.format_version": "1", "sensorserve.card": card}
    header = json.dumps({"__metadata__": metadata, **tensors}).encode()
    return struct.pack("<Q", len(header)) + header


def valid_card():
    content = encode_model(small_model())
    (length,) = struct.unpack("<Q", content[:8])
    return json.loads(content[8 : 8 + length])["__metadata__"]["sensorserve.card"]


def plant_bad_files(folder):
    vast = {"input.bias": {"dtype": "F32", "shape": [0, 2**63 + 5], "data_offsets": [0, 0]}}
    nested = '{"x": ' + "[" * 100_000 + "]" * 100_000 + "}"
    folder.mkdir(parents=True)
    (folder / "1.safetensors").write_bytes(raw_file(vast, valid_card()))
    (folder / "2.safetensors").write_bytes(raw_file({}, nested))
    os.mkfifo(folder / "3.safetensors")


@pytest.fixture(scope="module")
def server(tmp_path_factory, device):
    """It starts with bad files in its folder."""
    folder, plain = tmp_path_factory.mktemp("faults"), small_model()
    accuracy = Accuracy("planted", 1, {"y": Errors(mae=1e200, rmse=1e200, bias=0)})
    wild = replace(plain.card, accuracy=accuracy, margins=Margins([1e200], [[1e308], [0]]))
    outputs = [f"y{i}" for i in range(1000)]
    models = {
        **dict.fromkeys(("good", "damaged"), plain),
        "wild": Model(plain.network, wild),
        "wide": small_model(WIDE),
        "fanned": small_model(outputs=outputs),
    }
    for name, model in models.items():
        add_version(folder / "models", name, model)
    plant_bad_files(folder / "models/early")
    with Server(folder, "--default-model", "good", command=altered(FLAKY_DISK)) as server:
        yield server


def problems(server, words):
    return [each for each in server.get("/models").json()["problems"] if words in each]


def observe(server, model, asset):
    body = {"features": [1, 2], "measured": {"y": 100}, "asset": asset}
    return server.post(f"/models/{model}/observations", json=body)


def test_bad_files_are_listed_at_the_start_and_later_and_reloads_go_on(server):
    plant_bad_files(server.folder / "models/late")
    for name in ("/early/", "/late/"):
        eventually(lambda name=name: len(problems(server, name)) == 3)
        _, nested, pipe = problems(server, name)
        assert ("nested too deeply" in nested, "not a regular file" in pipe) == (True, True)
    add_version(server.folder / "models", "after", small_model())
    eventually(lambda: server.predict([1, 2], "/models/after/predict").is_success)


def test_a_version_loads_once_a_read_error_has_passed(server):
    (fault := server.folder / "disk-fault").touch()
    add_version(server.folder / "models", "patient", small_model())
    eventually(lambda: problems(server, "patient/1.safetensors cannot be read: Input/output"))
    fault.unlink()
    eventually(lambda: server.predict([1, 2], "/models/patient/predict").is_success)


def test_a_card_with_vast_errors_harms_no_model(server):
    assert [observe(server, name, "a").json()["applied"] for name in ("wild", "good")] == [True] * 2
    body = {"features": [[1, None]], "intervals": True, "asset": "a"}
    assert server.post("/models/wild/predict", json=body).json()["upper"][0][0] > 1e38
    assert server.get("/models/wild/drift").is_success
    assert server.metric("database_up") == 1


def test_a_replay_that_fails_affects_only_its_model(server):
    first = observe(server, "damaged", "a").json()["id"]
    with closing(sqlite3.connect(server.folder / "sensorserve.db")) as database, database:
        change = "UPDATE sensorserve_observations SET units = ? WHERE id = ?"
        database.execute(change, ("{", first))
    receipt = observe(server, "damaged", "a").json()
    assert (receipt["applied"], "could not be replayed" in receipt["reason"]) == (False, True)
    assert observe(server, "good", "b").json()["applied"]
    asked = server.post("/models/damaged/predict", json={"features": [1, 2], "asset": "a"}).json()
    assert (asked["quality"], asked["flags"][0]["code"]) == (["uncertain"], "uncorrected")
    health = server.get("/health").json()
    assert (health["status"], health["database"]) == ("degraded", True)
    assert problems(server, "damaged version 1 keeps its last offsets")
    with closing(sqlite3.connect(server.folder / "sensorserve.db")) as database, database:
        database.execute(change, ("{}", first))
    assert observe(server, "damaged", "a").json()["applied"]
    assert server.get("/health").json()["status"] == "ok"


def test_millions_of_flags_take_little_memory_and_harm_no_one(server):
    body = b'{"features":[%s]}' % b",".join([b"[%s]" % b",".join([b"99"] * 200)] * 13_000)
    head = b"POST /models/wide/predict HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(body)
    with memory_growth(server) as growth:
        unread = Raw(server, head + body)
        assert unread.socket.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
        assert server.predict([[1, 2]] * 60_000).status_code == 200
        *_, answer = unread.answer()
    assert (answer.count(b"out_of_range"), len(answer) > 190e6) == (2_600_000, True)
    assert answer.endswith(
        b'{"row":12999,"input":"%s","code":"out_of_range"}]}' % WIDE[-1].encode()
    )
    assert growth() < 128e6


def test_a_vast_flat_row_is_refused_before_it_is_built(server):
    with memory_growth(server) as growth:
        response = server.post("/predict", content=b'{"features":[%sNaN]}' % (b"0," * 4_000_000))
    (fault,) = response.json()["detail"]
    assert (response.status_code, fault["type"]) == (422, "row_length")
    assert growth() < 80e6  # Its four million numbers would take 130 MB.


@pytest.mark.parametrize("row", [[1, 2], [1, None]], ids=["in one call", "step by step"])
def test_a_failed_allocation_is_a_503(server, row):
    """The limit on the process's address space leaves no room for 64 MB of outputs."""
    route, process = "/models/fanned/predict", psutil.Process(server.process.pid)
    server.predict([[1, 2]] * 60_000).raise_for_status()  # Its threads now exist.
    process.rlimit(resource.RLIMIT_AS, (process.memory_info().vms + 30_000_000, -1))
    try:
        status, headers, body = Raw(server, request_bytes([row] * 16_000, route)).answer()
    finally:
        process.rlimit(resource.RLIMIT_AS, (-1, -1))
    assert (status, headers["retry-after"], b"no memory" in body) == (503, "1", True)
    assert server.predict([row], route).is_success
    assert server.get("/health/live").is_success


def test_deleted_database_files_are_noticed_and_no_write_is_acknowledged(server):
    observe(server, "good", "kept").raise_for_status()
    path, asked = server.folder / "sensorserve.db", {"features": [1, 2], "asset": "kept"}
    with closing(sqlite3.connect(path)) as database:
        database.execute("VACUUM INTO ?", (str(backup := server.folder / "backup"),))
    for each in server.folder.glob("sensorserve.db*"):
        each.unlink()
    refused = observe(server, "good", "lost")
    assert (refused.status_code, "was deleted" in refused.text) == (503, True)
    health = server.get("/health").json()
    assert (health["status"], health["database"]) == ("degraded", False)
    assert "raw" in server.post("/predict", json=asked).json()
    backup.rename(path)
    eventually(lambda: server.get("/health").json()["database"])
    observe(server, "good", "kept").raise_for_status()
    with closing(sqlite3.connect(path)) as database:
        query = "SELECT count(*) FROM sensorserve_observations WHERE asset IN ('kept', 'lost')"
        assert database.execute(query).fetchone() == (2,)
