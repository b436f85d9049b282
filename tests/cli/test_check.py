import json

from tests.support.server import SENSORSERVE, run


def test_a_table():
    lines = run(*SENSORSERVE, "check", "silu", "bmm").stdout.splitlines()
    assert [line.split()[0] for line in lines if "passed" in line] == ["silu", "bmm"]
    assert sum("±" in line and " torch " in line for line in lines) == 2
    assert lines[-1] == "ok"


def test_json():
    report = json.loads(run(*SENSORSERVE, "check", "softmax", "--json").stdout)
    assert (report["status"], list(report["ops"])) == ("ok", ["softmax"])
    assert report["ops"]["softmax"]["benchmark"]["runs"]["triton"]["skipped"]


def test_an_unknown_op():
    done = run(*SENSORSERVE, "check", "gelu", check=False)
    assert done.returncode == 2
    assert "'gelu'" in done.stderr
