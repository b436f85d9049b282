"""`make test-gpu` cannot pass without doing its work."""

import re
import sys
import tomllib

import pytest
import torch

from tests.gpu import parts
from tests.support.needs import ROOT
from tests.support.server import run

BODIES = {
    "passed": "assert True",
    "failed": "assert False",
    "skipped": "__import__('pytest').skip('no such tool')",
}


@pytest.mark.parametrize("status", BODIES)
def test_a_part_passes_only_if_all_of_it_does(tmp_path, status):
    file = tmp_path / "test_it.py"
    file.write_text("def test_variant(): __import__('pytest').skip('this CPU lacks avx512')\n")
    file.write_text(f"{file.read_text()}def test_one(): pass\ndef test_two(): {BODIES[status]}")
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--device')"
    )
    found = parts.run_part(parts.Tests(f"{file} --rootdir {tmp_path} -c /dev/null", 0), "cpu")
    assert (found["status"], found["tests"]) == (status, 2)
    assert [*found["failed"], *found["skipped"]] == ["test_it::test_two"] * (status != "passed")


def test_a_part_without_a_test_fails(tmp_path):
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--device')\n"
        "def pytest_sessionfinish(session): session.exitstatus = 0"
    )
    found = parts.run_part(parts.Tests(f"{tmp_path} --rootdir {tmp_path} -c /dev/null", 0), "cpu")
    assert (found["status"], found["reason"]) == ("failed", "it ran no test")


def test_a_part_that_reports_nothing_or_overruns_fails():
    assert parts.run_part(parts.Benchmark("this"), "cpu")["reason"] == "it reported nothing"
    late = parts.run_part(parts.PARTS["kernel-speed"], "cpu", limit=0.1)
    assert (late["status"], late["reason"]) == ("failed", "it ran out of time")


@pytest.mark.parametrize(
    ("other", "gpu", "verdict"),
    [
        ("passed", "H100", "passed"),
        ("passed", None, "rehearsed"),
        ("not run", "H100", "incomplete"),
        ("skipped", "H100", "failed"),
        ("failed", None, "failed"),
    ],
)
def test_the_verdict(other, gpu, verdict):
    assert parts.verdict({"a": {"status": "passed"}, "b": {"status": other}}, gpu) == verdict


def test_it_fails_without_a_gpu(tmp_path):
    command = sys.executable, "-m", "tests.gpu", "--report", tmp_path / "report.json"
    done = run(*command, env={"CUDA_VISIBLE_DEVICES": ""}, cwd=ROOT, check=False)
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [])
    assert f"torch {torch.__version__} finds no GPU" in done.stderr


def test_the_service_imports_only_what_the_bundle_and_the_host_have():
    """Polars alone would take the bundle past what a GPU host may be sent."""
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    bundled = (ROOT / "tests/gpu/requirements.txt").read_text().split("\n")
    indirect = ["torch", "numpy", "filelock", "jinja2", "pydantic", "rich", "sqlalchemy"]
    absent = {re.match(r"[\w-]+", each)[0] for each in needed} - {*bundled, *indirect}
    assert "polars" in absent
    hidden = f"import sys; sys.modules.update(dict.fromkeys({sorted(absent)}))"
    run(sys.executable, "-c", f"{hidden}; import sensorserve.cli, sensorserve.server.run")
