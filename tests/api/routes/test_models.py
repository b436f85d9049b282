"""The model folder, as the routes show it."""

import sys

import pytest
from msgspec.structs import replace

from sensorserve.model.format.file import Model
from sensorserve.registry.folder import add_version
from tests.support.models import small_model
from tests.support.server import INPUTS, Server

RECIPE = {
    "period": 60,
    "average": 1800,
    "lab_delay": 7200,
    "time_zone": "Europe/Berlin",
    "running_when": ["a > 5"],
}


def test_the_shipped_model_describes_itself(shipped_server):
    model = shipped_server.get("/models/turbine").json()
    assert shipped_server.get("/models").json() == {
        "default": "turbine",
        "models": [model],
        "problems": [],
        "loading": [],
    }
    assert [each["name"] for each in model["inputs"]] == INPUTS
    assert model["inputs"][0] == {"name": "AT", "unit": "°C", "min": 0.28985, "max": 34.929} | {
        "missing_values": [],
        "steady": False,
        "instant": False,
        "type": "number",
        "labels": None,
        "holds": None,
    }
    assert [(each["name"], each["unit"]) for each in model["outputs"]] == [
        ("CO", "mg/m³"),
        ("NOX", "mg/m³"),
    ]
    assert "Kaya" in model["description"]
    fields = {"method", "rows", "outputs", "baselines", "without", "share_right"}
    assert set(model["accuracy"]) == fields
    assert set(model["accuracy"]["baselines"]["linear"]["CO"]) == {"mae", "rmse", "bias"}
    assert set(model["accuracy"]["outputs"]) == {"CO", "NOX"}
    assert shipped_server.post("/predict", json=model["example"]).json()["quality"] == ["good"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """`uvicorn sensorserve.main:app` on two models and some faulty files."""
    folder = tmp_path_factory.mktemp("repository")
    models = folder / "models"
    add_version(models, "boiler", small_model(seed=1)).rename(models / "boiler/9.safetensors")
    newest = small_model(seed=2)
    add_version(models, "boiler", Model(newest.network, replace(newest.card, **RECIPE)))
    add_version(models, "kiln", small_model(inputs=["T [°C]"]))
    (models / "boiler/11.safetensors").write_bytes(b"half a file")
    (models / "kiln/latest.safetensors").touch()
    huge = small_model()
    for parameter in huge.network.regressor.parameters():
        parameter.data.fill_(1e30)
    add_version(models, "huge", huge)
    command = (sys.executable, "-m", "uvicorn", "sensorserve.main:app")
    with Server(folder, command=command, env={"SENSORSERVE_MAX_ROWS": 3}) as server:
        yield server


def test_the_newest_version_serves_unless_one_is_named(server):
    newest, nine, ten = (
        server.predict([1, 2], f"/models/boiler{part}/predict").json()
        for part in ("", "/versions/9", "/versions/10")
    )
    assert newest == ten
    assert (nine["version"], ten["version"]) == ("9", "10")
    assert nine["predictions"] != ten["predictions"]
    assert server.get("/models/boiler").json()["versions"] == ["9", "10"]


def test_a_model_says_how_its_training_rows_were_prepared(server):
    routes = "/models/boiler", "/models/boiler/versions/10", "/models/boiler/versions/9"
    live, ten, nine = (server.get(route).json() for route in routes)
    assert live == ten == server.get("/models").json()["models"][0]
    assert {field: live[field] for field in RECIPE} == RECIPE
    assert {field: nine[field] for field in RECIPE} == {
        "period": None,
        "average": 0,
        "lab_delay": 0,
        "time_zone": None,
        "running_when": [],
    }


def test_faulty_files_are_reported_and_the_rest_serve(server):
    listing = server.get("/models").json()
    assert [model["name"] for model in listing["models"]] == ["boiler", "kiln"]
    causes = [
        "latest.safetensors is not named",
        "11.safetensors is not a whole",
        "overflow float32",
    ]
    for problem, cause in zip(listing["problems"], causes, strict=True):
        assert cause in problem


@pytest.mark.parametrize(
    ("route", "words"),
    [
        ("/predict", "--default-model"),
        ("/models/turbine/predict", "The models are boiler, kiln"),
        ("/models/boiler/versions/11/predict", "It has 9, 10"),
    ],
)
def test_what_is_not_there_is_a_404_that_says_what_is(server, route, words):
    response = server.predict([1, 2], route)
    assert response.status_code == 404
    assert words in response.json()["detail"]


def test_brackets_in_names_do_not_count_as_rows(server):
    assert server.predict([{"T [°C]": 1}] * 3, "/models/kiln/predict").status_code == 200
    assert server.predict([[1]] * 4, "/models/kiln/predict").status_code == 422
