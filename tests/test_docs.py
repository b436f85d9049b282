"""The manual's code runs."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.support.needs import ROOT, need_program
from tests.support.server import SENSORSERVE, copy_project, plant, run

TUTORIAL = "docs/adding-an-op.md"


def blocks(page):
    """(language, the file that its first line names or None, the code) for each code block."""
    text = (ROOT / page).read_text()
    pattern = r"```(\w+)\n(?: ?(?://|#) (\S+\.\w+)\n)?(.*?)```"
    return [(kind, name or None, code) for kind, name, code in re.findall(pattern, text, re.DOTALL)]


@pytest.mark.parametrize("page", ["docs/models.md", "docs/ops.md", TUTORIAL])
def test_the_python_examples(tmp_path, page):
    for _, name, code in blocks(page):
        if name and "/" not in name:
            (tmp_path / name).write_text(code)
    script = "\n".join(code for kind, name, code in blocks(page) if kind == "python" and not name)
    assert "assert" in script
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # For ninja.
    run(
        sys.executable,
        "-c",
        script,
        cwd=tmp_path,
        env={"TORCH_EXTENSIONS_DIR": tmp_path, "PATH": path},
    )


@pytest.mark.full
def test_the_tutorials_registered_kernel(tmp_path):
    env = copy_project(tmp_path)
    for kind, name, code in blocks(TUTORIAL):
        if kind == "diff":
            for hunk in code.split("@@\n"):
                old, new = ("\n".join(x[1:] for x in hunk.splitlines() if x[0] != s) for s in "+-")
                plant(tmp_path / name, old, new)
        elif name:
            (tmp_path / name).write_text(code)
    report = json.loads(run(*SENSORSERVE, "check", "softsign", "--json", env=env).stdout)
    assert report["status"] == "ok"
    assert report["ops"]["softsign"]["backend"].startswith("cpu-")


def test_the_tritonclient_example(shipped_server):
    (code,) = (code for kind, _, code in blocks("docs/http.md") if kind == "python")
    run(sys.executable, "-c", code.replace("8000", str(shipped_server.port)))


def test_the_readmes_curl_example(shipped_server):
    found = blocks("README.md")
    command = next(code for _, _, code in found if code.startswith("curl"))
    arguments = shlex.split(command.replace("http://127.0.0.1:8000", shipped_server.url))[1:]
    answer = json.loads(run(need_program("curl"), "--noproxy", "*", *arguments).stdout)
    shown = json.loads(next(code for kind, _, code in found if kind == "json"))
    assert answer.pop("predictions")[0] == pytest.approx(shown.pop("predictions")[0], rel=1e-5)
    assert answer == shown
