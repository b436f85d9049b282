"""The build cache, driven by real processes and the real compiler, on a tiny source tree."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from sensorserve.common import bundle
from sensorserve.extension import BuildError
from sensorserve.extension.builder import recipe
from sensorserve.extension.builder.cache import cached_or_built, find_library

CHILD = """
import pathlib, sys
from sensorserve import extension
from sensorserve.common import bundle
extension.builder.recipe.simdjson_source = lambda: None
from sensorserve.common.logs import show_logs
show_logs()
bundle.CSRC = pathlib.Path(sys.argv[1])
print(extension.load("cpu").source)
"""


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    folder = tmp_path / "c src"
    (folder / "ops").mkdir(parents=True)
    (folder / "ops/answer.h").write_text("constexpr int kAnswer = 42;")
    (folder / "ops/answer.cpp").write_text('#include "ops/answer.h"\nint f() { return kAnswer; }')
    monkeypatch.setattr(bundle, "CSRC", folder)
    monkeypatch.setattr(recipe, "simdjson_source", lambda: None)
    monkeypatch.setenv("SENSORSERVE_CACHE_DIR", str(tmp_path / "the cache"))
    return folder


@pytest.fixture
def gate(tmp_path, monkeypatch):
    """Compilations wait for as long as this file exists."""
    path, compiler = tmp_path / "gate", tmp_path / "gated-c++"
    compiler.write_text(
        f'#!/bin/sh\n[ "$1" = --version ] || while [ -e {path} ]; do\n'
        f'touch {path}.reached; sleep 0.05; done\nexec c++ "$@"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    path.touch()
    yield path
    path.unlink(missing_ok=True)


def start(sources, log):
    with log.open("a") as errors:
        command = [sys.executable, "-c", CHILD, sources]
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, text=True, start_new_session=True
        )


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def how():
    return cached_or_built("cpu")[1]


def test_a_second_start_uses_the_cache():
    assert [how(), how()] == ["built", "cached"]


@pytest.mark.parametrize("change", ["source", "header", "flag", "compiler", "torch"])
def test_a_change_rebuilds(sources, monkeypatch, change):
    how()
    if change == "flag":
        monkeypatch.setattr(recipe, "CXX_FLAGS", (*recipe.CXX_FLAGS, "-g"))
    elif change == "compiler":
        monkeypatch.setenv("CXX", "c++ -g")
    elif change == "torch":
        monkeypatch.setattr(recipe.torch, "__version__", "9.9")
    else:
        path = sources / ("ops/answer.h" if change == "header" else "ops/answer.cpp")
        path.write_text(path.read_text() + "\n")
    assert [how(), how()] == ["built", "cached"]


@pytest.mark.parametrize("suffix", [".so", ".json"])
def test_a_truncated_file_rebuilds(suffix):
    path = cached_or_built("cpu")[0].path.with_suffix(suffix)
    path.write_bytes(path.read_bytes()[:50])
    assert [how(), how()] == ["built", "cached"]


@pytest.mark.parametrize("kill", [os.kill, os.killpg], ids=["parent only", "with its compilers"])
def test_a_killed_build_does_not_block_the_next(sources, gate, tmp_path, kill):
    with start(sources, tmp_path / "log") as process:
        wait_for(gate.with_suffix(".reached").exists)
        kill(process.pid, signal.SIGKILL)
    gate.unlink()
    library, source = cached_or_built("cpu")
    assert source == "built"
    assert not list(library.path.parent.glob("build-*"))


def test_four_cold_starts_make_one_build(sources, gate, tmp_path):
    log = tmp_path / "log"
    processes = [start(sources, log) for _ in range(4)]
    wait_for(lambda: log.read_text().count("Waiting for another process") == 3)
    gate.unlink()
    found = sorted(process.communicate()[0].strip() for process in processes)
    assert found == ["built", "cached", "cached", "cached"]
    assert log.read_text().count("[1/") == 1


def test_the_cache_serves_after_the_compiler_has_gone(monkeypatch):
    how()
    monkeypatch.setenv("PATH", "")
    assert how() == "cached"
    shutil.rmtree(os.environ["SENSORSERVE_CACHE_DIR"])
    with pytest.raises(BuildError, match=r"compiler was not found.*install g\+\+"):
        how()


def test_an_unwritable_cache_still_builds(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SENSORSERVE_CACHE_DIR", str(tmp_path / "file/cache"))
    assert how() == "built"
    assert "not writable" in caplog.text
    with pytest.raises(BuildError, match="not writable"):
        cached_or_built("cpu", must_keep=True)


def test_a_compile_error_is_shown(sources):
    (sources / "ops/answer.h").write_text("#error planted")
    with pytest.raises(BuildError, match=r"(?s)failed at ops.*planted"):
        how()


def test_a_library_from_other_sources_is_passed_over():
    library = cached_or_built("cpu")[0]
    manifest = json.loads(library.path.with_suffix(".json").read_text())
    wanted = replace(recipe.own_recipe(), source_hash=manifest["source_hash"])
    assert find_library(library.path.parent, "cpu", wanted) == library
    assert find_library(library.path.parent, "cpu", replace(wanted, source_hash="another")) is None
