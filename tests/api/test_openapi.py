"""The schema describes every route, and its examples work."""

import sys
from pathlib import Path

import jsonschema

from tests.support.server import READING, run


def conforms(value, schema, document):
    jsonschema.validate(value, schema | {"components": document["components"]})


def assert_documented(response, operation, document):
    described = operation["responses"][str(response.status_code)]
    if "text/plain" in described["content"]:
        return
    schema = described["content"]["application/json"]["schema"]
    assert "$ref" in schema
    conforms(response.json(), schema, document)


def test_every_example_works_and_every_answer_fits_its_schema(shipped_server):
    document = shipped_server.get("/openapi.json").json()
    assert {"/predict", "/models", "/health/ops"} < set(document["paths"])
    for template, operations in document["paths"].items():
        for method, operation in operations.items():
            path = template.format(
                **{p["name"]: p["example"] for p in operation.get("parameters", [])}
            )
            if (method, path) == ("post", "/health/ops"):
                continue  # It is slow, and has its own test.
            content = operation.get("requestBody", {}).get("content", {}).get("application/json")
            for body in [e["value"] for e in content["examples"].values()] if content else [None]:
                if content:
                    conforms(body, content["schema"], document)
                response = shipped_server.client.request(method, path, json=body)
                assert response.status_code == 200, (path, response.text)
                assert_documented(response, operation, document)


def test_errors_and_bad_rows_fit_their_schemas(shipped_server):
    document = shipped_server.get("/openapi.json").json()
    operation = document["paths"]["/models/{name}/predict"]["post"]
    responses = [
        shipped_server.predict([[None] * 9], "/models/turbine/predict"),
        shipped_server.predict(READING, "/models/other/predict"),
        shipped_server.predict([], "/models/turbine/predict"),
    ]
    assert [response.status_code for response in responses] == [200, 404, 422]
    for response in responses:
        assert_documented(response, operation, document)


def test_schemathesis_finds_no_server_error_and_no_schema_violation(shipped_server, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    flags = f"--checks {checks},response_schema_conformance --seed 1 --max-examples 15"
    flags += " --phases examples,coverage,fuzzing --exclude-operation-id run_diagnostics"
    command = Path(sys.executable).with_name("schemathesis"), "run", *flags.split()
    done = run(*command, f"{shipped_server.url}/openapi.json", cwd=tmp_path, env={"NO_PROXY": "*"})
    assert "passed" in done.stdout
