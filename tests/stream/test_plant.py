"""PLANT.toml is read, and each mistake in it is named."""

import pytest
from msgspec.structs import replace

from sensorserve.stream.plant import PlantError, check_model, check_units, read_plant
from sensorserve.stream.run import Stream
from sensorserve.stream.spool.file import Spool
from tests.support.models import small_model
from tests.support.needs import ROOT
from tests.support.plant import SMALL_PLANT

MISTAKES = {
    "not TOML": ('"m"', "m", "line 2"),
    "a misspelt key": ("every", "evry", "nearest is 'every'"),
    "a bare number": ('"10s"', "10", "not a length of time"),
    "no period": ('every = "10s"', "", "give `every`"),
    "a key under a table": ("[mqtt]", '[mqtt]\nevery = "1s"', "above the first table"),
    "a password": ("[mqtt]", '[mqtt]\npassword = "x"', "from the environment"),
    "a password in the url": ("mqtt://", "mqtt://me:secret@", "from the environment"),
    "another scheme": ("mqtt://", "tcp://", "must be like mqtt://"),
    "both protocols": ("[mqtt]", '[opcua]\nurl = "opc.tcp://x"\n[mqtt]', "either an"),
    "a misspelt input": ("{ a =", '{ A = "u/c", a =', "nearest is 'a'"),
    "a missing input": (', b = "u/b" }', ' }\ntags = { b = "u/b" }', "lacks 'b'"),
    "one topic for two inputs": ("u/b", "u/a", "for both a and b"),
    "an unknown output": ("outputs = { y", "outputs = { Y", "nearest is 'y'"),
    "an output over a sensor": ("u/y", "u/b", r"and so is \[assets.u\] inputs.b"),
    "an output as a lab value": ("u/y", "u/lab", "and so is"),
    "a wildcard": ("u/a", "+/a", "one topic"),
    "an unknown tag in the condition": ("a > 5", "c > 5", "running_when has 'c'"),
    "half a condition": ("a > 5", "a >", "running_when: The condition 'a >' has the end"),
    "text in the condition": ("a > 5", "a == 'on'", "takes text for a number"),
    "a topic that is a number": ('"u/a"', "5", "Expected `str`"),
    "a bad path": (
        '"u/a"',
        '{ topic = "t", value = "a-1.b" }',
        r"u\] inputs.a: `value` is not valid",
    ),
    "a bad time path": (
        '"u/lab"',
        '{ topic = "t", value = "a", time = "[" }',
        "measured.y: `time`",
    ),
    "an unknown function": ('"u/a"', '{ topic = "t", value = "mean(a)" }', "calls mean"),
    "too few arguments": ('"u/a"', '{ topic = "t", value = "abs()" }', "number of arguments"),
    "text in double quotes": ('"u/a"', """{ topic = "t", value = 'a[?id=="O2"].v' }""", "'O2'"),
    "a key in single quotes": ('"u/a"', """{ topic = "t", value = "'a-1'.b" }""", "a constant"),
    "another tag's quality": (
        '"u/a"',
        """{ topic = "t", value = "[?id=='A'].v", quality = "[?id=='B'].q" }""",
        "`quality` of 'B'",
    ),
    "a misspelt part": ('"u/a"', '{ topic = "t", value = "a", tme = "t" }', "nearest is 'time'"),
    "no value path": ('"u/a"', '{ topic = "t" }', "inputs.a: .* `value`"),
    "a wildcard with a path": ('"u/a"', '{ topic = "t/#", value = "a" }', "one topic"),
    "an output over a shared topic": ('"u/a"', '{ topic = "u/y", value = "a" }', "also reads"),
    "a heartbeat over an output": ("every", 'heartbeat = "u/y"\nevery', "and so is"),
    "no certificate file": ("[mqtt]", '[mqtt]\nca = "ca.pem"', "there is no file"),
}


def plant(folder, text=SMALL_PLANT):
    (folder / "plant.toml").write_text(text, "utf-8")
    parsed = read_plant(folder / "plant.toml")
    Stream(parsed, Spool(None))
    check_model(parsed, small_model().card)
    return parsed


@pytest.mark.parametrize(("old", "new", "words"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_named(tmp_path, old, new, words):
    with pytest.raises(PlantError, match=words) as caught:
        plant(tmp_path, SMALL_PLANT.replace(old, new, 1))
    assert "secret@" not in str(caught.value)


def test_a_file_from_notepad_and_the_manuals_are_read(tmp_path):
    assert plant(tmp_path, "\ufeff" + SMALL_PLANT.replace("\n", "\r\n")) == plant(tmp_path)
    manual = (ROOT / "docs/streaming.md").read_text().split("```toml\n")[1].partition("```")[0]
    (tmp_path / "manual.toml").write_text(manual)
    for path in (tmp_path / "manual.toml", ROOT / "examples/plant.toml"):
        assert len(next(iter(read_plant(path).assets.values())).inputs) >= 5


def test_a_version_in_other_units_is_refused():
    card = small_model().card
    old, new = (replace(card, outputs=[replace(card.outputs[0], unit=u)]) for u in ("mg/m³", "ppm"))
    with pytest.raises(PlantError, match="y in ppm, not mg/m³"):
        check_units(old, new)
