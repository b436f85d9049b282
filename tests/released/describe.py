"""Reads `interface.txt`, and describes today's code in the same terms."""

import functools
import importlib
import inspect
import re
from pathlib import Path

import typer

from sensorserve.cli import app
from sensorserve.settings import Settings


def released(kind):
    """Yields each subject of this kind, with the text of its facts."""
    text = Path(__file__).with_name("interface.txt").read_text().replace("\n  ", " ")
    entries = re.findall(rf"^{kind} (.*?):(.*)$", text, re.MULTILINE)
    assert entries, f"interface.txt has no {kind}"
    for subjects, facts in entries:
        yield from ((subject, facts.strip()) for subject in _expand(subjects))


def broken(kind, describe):
    """The released facts that `describe(subject)` does not yield. It gives None for no subject."""
    lost = []
    for subject, text in released(kind):
        if (found := describe(subject)) is None:
            lost.append(subject)
        else:
            facts = {fact for word in text.split() for fact in _expand(word)}
            lost += [f"{subject}: {fact}" for fact in sorted(facts - set(found))]
    return lost


def _expand(text):
    if not (found := re.fullmatch(r"(.*?)\{(.*?)\}(.*)", text)):
        return [text]
    return [each for one in found[2].split(",") for each in _expand(found[1] + one + found[3])]


def resolve(name):
    """As `from module import ...` does, for the documented modules."""
    module, rest = re.fullmatch(r"(sensorserve(?:\.model|\.ops)?)\.(.*)", name).groups()
    return functools.reduce(getattr, rest.split("."), importlib.import_module(module))


def signature_faults(function, shown):
    """How a call that follows the signature `described` would go wrong."""
    old = inspect.signature(eval(f"lambda {shown[1:-1]}: None")).parameters.values()
    new = inspect.signature(function)
    by_place = [each.name for each in old if each.kind != each.KEYWORD_ONLY]
    by_name = {each.name: each.name for each in old if each.kind == each.KEYWORD_ONLY}
    try:
        bound = new.bind(*by_place, **by_name).arguments
    except TypeError as error:
        yield str(error)
        return
    reached = {name: new.parameters[now] for now, name in bound.items()}
    for each in old:
        now = reached[each.name]
        is_named = now.name == each.name and now.kind != now.POSITIONAL_ONLY
        if each.kind != each.POSITIONAL_ONLY and not is_named:
            yield f"{each.name} is now {now.name}, {now.kind.description}"
        if each.default is not each.empty and (
            now.default is now.empty or each.default not in (..., now.default)
        ):
            yield f"{each.name} has lost its default"


def command_facts(name):
    if not (command := typer.main.get_command(app).commands.get(name)):
        return None
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    counts = range(sum(each.required for each in arguments), len(arguments) + 1)
    facts = [f"<{count}>" for count in counts]
    facts += ["<...>" for each in arguments if each.nargs == -1]
    for each in (each for each in command.params if each not in arguments):
        usage, _ = each.get_help_record(typer.Context(command)) or ("", "")
        choices = re.findall(r"(?<=\|)\w+|\w+(?=\|)", usage)
        for flag in each.opts:
            facts += [flag, f"{flag}!", f"{flag}={each.default}"]
            facts += [f"{flag}:{choice}" for choice in choices]
    return facts


def required_flags(name):
    options = typer.main.get_command(app).commands[name].params
    return [each.opts for each in options if each.required and each.param_type_name == "option"]


def setting_facts(_):
    for name, field in Settings.model_fields.items():
        default = getattr(field.default, "get_secret_value", lambda field=field: field.default)()
        variable = f"{Settings.model_config['env_prefix']}{name}".upper()
        if variable.startswith("SENSORSERVE_"):
            yield (short := variable.removeprefix("SENSORSERVE_"))
            yield f"{short}={default}"


def route_facts(schema):
    def fields(shape, place):
        if "$ref" in shape:
            shape = schema["components"]["schemas"][shape["$ref"].rpartition("/")[2]]
        inner = dict(shape.get("properties", {}))
        if isinstance(shape.get("additionalProperties"), dict):
            inner["*"] = shape["additionalProperties"]
        for name, each in inner.items():
            yield place + name
            yield from fields(each, f"{place}{name}.")
        for each in (*shape.get("anyOf", ()), *shape.get("oneOf", ()), shape.get("items")):
            yield from fields(each, place) if each else ()

    routes = {}
    for path, methods in schema["paths"].items():
        for method, operation in methods.items():
            parameters = operation.get("parameters", [])
            facts = [f"?{each['name']}" for each in parameters if each["in"] == "query"]
            bodies = {">": operation.get("requestBody", {}), "<": operation["responses"]["200"]}
            for mark, body in bodies.items():
                for content in body.get("content", {}).values():
                    facts += fields(content.get("schema", {}), mark)
            routes[f"{method.upper()} {re.sub('{.*?}', '*', path)}"] = facts
    return routes


def answer_facts(client, call):
    """A POST has an empty object as its body."""
    method, path = call.split()
    response = client.request(method, path, json={} if method == "POST" else None)
    yield str(response.status_code)
    if response.content and "json" in response.headers["content-type"]:
        yield from _fields(response.json(), "")


def _fields(value, place):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield place + key
            yield from _fields(inner, f"{place}{key}.")
    elif isinstance(value, list):
        for inner in value:
            yield from _fields(inner, place)


def metric_facts(text):
    """Each metric's labels. One with no sample yet has none."""
    declared = re.findall(r"^# TYPE sensorserve_(\w+)", text, re.MULTILINE)
    samples = re.findall(r"^sensorserve_(\w+)(\{.*\})? ", text, re.MULTILINE)
    labels = {name: re.findall(r'(\w+)="', labels) for name, labels in samples}
    return dict.fromkeys(declared, ()) | labels
