"""The schema describes every route, and its examples work."""

import sys
from pathlib import Path

import jsonschema
import pytest

from tests.support.server import READING, Server, altered, diagnosing_only, run


@pytest.fixture(scope="module")
def server(tmp_path_factory, device):
    """Its own, since these tests store observations."""
    command = altered(diagnosing_only("fused_mlp"))
    with Server(tmp_path_factory.mktemp("openapi"), command=command) as server:
        server.get("/health/ops")
        yield server


def conforms(value, schema, document):
    jsonschema.validate(value, schema | {"components": document["components"]})


def assert_documented(response, operation, document):
    described = operation["responses"][str(response.status_code)]
    if "application/json" not in described["content"]:
        return
    schema = described["content"]["application/json"]["schema"]
    assert "$ref" in schema
    conforms(response.json(), schema, document)


def test_every_example_works_and_every_answer_fits_its_schema(server):
    document = server.get("/openapi.json").json()
    before = server.predict(READING).json()
    assert {"/predict", "/models", "/health/ops"} < set(document["paths"])
    for template, operations in document["paths"].items():
        for method, operation in operations.items():
            path = template.format(
                **{
                    p["name"]: p["example"]
                    for p in operation.get("parameters", [])
                    if "example" in p
                }
            )
            if (method, path) == ("post", "/health/ops"):
                continue  # It is slow, and has its own test.
            content = operation.get("requestBody", {}).get("content", {}).get("application/json")
            for body in [e["value"] for e in content["examples"].values()] if content else [None]:
                if content:
                    conforms(body, content["schema"], document)
                response = server.client.request(method, path, json=body)
                assert response.status_code == 200, (path, response.text)
                assert_documented(response, operation, document)
                assert server.predict(READING).json() == before  # No example shifts a real one.
    (restored,) = server.get("/models/turbine/observations?asset=example").json()["observations"]
    assert restored["id"] == "lab-1"


def test_errors_and_bad_rows_fit_their_schemas(server):
    document = server.get("/openapi.json").json()
    operation = document["paths"]["/models/{name}/predict"]["post"]
    responses = [
        server.predict([[None] * 9], "/models/turbine/predict"),
        server.predict(READING, "/models/other/predict"),
        server.predict([], "/models/turbine/predict"),
    ]
    assert [response.status_code for response in responses] == [200, 404, 422]
    for response in responses:
        assert_documented(response, operation, document)


@pytest.mark.full
def test_schemathesis_finds_no_server_error_and_no_schema_violation(server, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    flags = f"--checks {checks},response_schema_conformance --seed 1 --max-examples 40"
    flags += " --phases examples,coverage,fuzzing --exclude-operation-id run_diagnostics"
    # Else nearly every request would end at an unknown model's 404.
    settings = '[parameters]\nname = "turbine"\nversion = "1"\n'
    # It would infer rules from the 422s, and then be unable to generate an observation.
    settings += "[phases.fuzzing.error-feedback]\nenabled = false"
    (tmp_path / "schemathesis.toml").write_text(settings)
    command = Path(sys.executable).with_name("schemathesis"), "run", *flags.split()
    done = run(*command, f"{server.url}/openapi.json", cwd=tmp_path, env={"NO_PROXY": "*"})
    assert "passed" in done.stdout
