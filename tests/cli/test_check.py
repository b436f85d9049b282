import json
import re

from sensorserve.registry.folder import add_version
from tests.support.models import small_model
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
    done = run(*SENSORSERVE, "check", "snake", check=False)
    assert done.returncode == 2
    assert "'snake'" in done.stderr


def test_require_compiled_fails_on_the_reference(tmp_path):
    words = *SENSORSERVE, "check", "relu", "--device", "cpu", "--cache-dir", tmp_path
    done = run(*words, "--require-compiled", env={"PATH": ""}, check=False)
    assert done.returncode == 1
    assert "failed: The compiled kernels are required. The plain PyTorch" in done.stdout


def test_a_gate_on_speed_and_on_a_model_folder(tmp_path):
    def timed(ours, theirs):
        runs = {"custom": ours, "torch": theirs}
        runs = {name: {"forward": {"median_us": us, "iqr_us": 0}} for name, us in runs.items()}
        return {"benchmark": {"shape": [1024, 256], "runs": runs}}

    old = {"device": "cpu", "ops": {"relu": timed(1, 1e6), "silu": timed(1e6, 1)}}
    (tmp_path / "old.json").write_text(json.dumps(old))
    add_version(tmp_path / "m", "kiln", small_model())
    add_version(tmp_path / "m", "broken", small_model()).write_bytes(b"")
    flags = "relu silu --device cpu --json --require-compiled --baseline old.json --models m"
    done = run(*SENSORSERVE, "check", *flags.split(), cwd=tmp_path, check=False)
    report = json.loads(done.stdout)
    assert (done.returncode, list(report["models"])) == (1, ["kiln"])
    assert re.fullmatch(
        r"relu is \d+% slower forward than the baseline. m/broken/1.safetensors is not a whole .*",
        report["reason"],
    )
