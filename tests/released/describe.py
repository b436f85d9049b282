"""Describes the public interface as a set of facts, one a line.

`python -m tests.released.describe URL` prints them for a running service. `interface.txt` holds
the facts of every release: add new lines to it, and never remove one.
"""

import inspect
import re
import sys

import httpx
import typer

from sensorserve import cli, model, ops
from sensorserve.settings import Settings

ROW = [15, 1013, 80, 3.9, 25, 1086, 549, 133, 12]
_TENSOR = {"name": "features", "datatype": "FP32", "shape": [1, 9], "data": ROW}
_OBSERVATION = {"features": ROW, "measured": {"CO": 1.5, "NOX": 70}, "id": "a", "asset": "a"}
_CALLS = [
    ("POST", "/models/turbine/observations", _OBSERVATION),
    ("POST", "/predict", {"features": [[None, *ROW[1:]]], "intervals": True, "asset": "a"}),
    ("POST", "/predict", {"features": [1]}),
    ("POST", "/models/none/predict", {"features": ROW}),
    ("POST", "/v2/models/turbine/infer", {"id": "a", "inputs": [_TENSOR]}),
    ("POST", "/v2/models/turbine/infer", {}),
    *(
        ("GET", path, None)
        for path in (
            *("/health", "/health/live", "/health/ready", "/health/ops/relu", "/models"),
            *("/models/turbine/drift?asset=a", "/models/turbine/observations"),
            *("/v2", "/v2/", "/v2/health/live", "/v2/health/ready", "/v2/models/turbine"),
            *("/v2/models/turbine/ready", "/", "/docs", "/docs/oauth2-redirect", "/redoc"),
        )
    ),
    ("DELETE", "/models/turbine/observations/a", None),
]


def python_facts():
    for module in (model, ops):
        for name in module.__all__:
            member = getattr(module, name)
            yield f"python {module.__name__}.{name}"
            for i, each in enumerate(inspect.signature(member).parameters.values()):
                default = "required" if each.default is each.empty else repr(each.default)
                place = "keyword" if each.kind == each.KEYWORD_ONLY else i
                yield f"python {module.__name__}.{name} argument {place} {each.name} {default}"


def command_facts():
    for name, command in typer.main.get_command(cli.app).commands.items():
        for each in command.params:
            for flag in each.opts + each.secondary_opts:
                yield f"command {name} {flag} {'required' if each.required else each.default}"


def setting_facts():
    for name, field in Settings.model_fields.items():
        default = getattr(field.default, "get_secret_value", lambda field=field: field.default)()
        yield f"setting SENSORSERVE_{name.upper()} {default}"


def schema_facts(client):
    schema = client.get("/openapi.json").json()
    for path, methods in schema["paths"].items():
        for method, operation in methods.items():
            route = f"route {method.upper()} {path}"
            yield f"{route} operation {operation['operationId']}"
            yield from (f"{route} status {status}" for status in operation["responses"])
            for each in operation.get("parameters", []):
                yield f"{route} {each['in']} {each['name']}"
    for name, shape in schema["components"]["schemas"].items():
        yield from (f"schema {name}.{field}" for field in shape.get("properties", []))


def answer_facts(client):
    for method, path, body in _CALLS:
        response = client.request(method, path, json=body)
        kind = response.headers["content-type"].partition(";")[0]
        call = f"answer {method} {path} {response.status_code} {kind}"
        yield call
        if kind == "application/json":
            yield from (f"{call} {field}" for field in _fields(response.json()))
        if method == "POST":
            yield from _metric_facts(client.get("/metrics").text)


def _fields(value, place=""):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{place}.{key}"
            yield from _fields(inner, f"{place}.{key}")
    elif isinstance(value, list) and value:
        yield from _fields(value[0], f"{place}[]")


def _metric_facts(text):
    for name, labels in re.findall(r"^(sensorserve_\w+)(\{.*\})? ", text, re.MULTILINE):
        yield " ".join(["metric", name, *re.findall(r'(\w+)="', labels)])


def all_facts(client):
    client.get("/health/ops")
    local = {*python_facts(), *command_facts(), *setting_facts()}
    return local | {*schema_facts(client), *answer_facts(client)}


if __name__ == "__main__":
    with httpx.Client(base_url=sys.argv[1], timeout=600, trust_env=False) as service:
        print("\n".join(sorted(all_facts(service))))
