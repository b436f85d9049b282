"""The schema describes every route, and its examples work."""

import jsonschema

from tests.support.server import READING


def conforms(value, schema, document):
    jsonschema.validate(value, schema | {"components": document["components"]})


def assert_documented(response, operation, document):
    described = operation["responses"][str(response.status_code)]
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
