"""The manual's code runs."""

import json
import re
import shlex
import sys

import pytest

from tests.support.needs import ROOT, need_program
from tests.support.server import SENSORSERVE, copy_project, plant, run

TUTORIAL = "docs/built-in-ops.md"


def blocks(page):
    """(language, the file that its first line names or None, the code) for each code block."""
    text = (ROOT / page).read_text()
    pattern = r"```(\w+)\n(?: ?(?://|#) (\S+\.\w+)\n)?(.*?)```"
    return [(kind, name or None, code) for kind, name, code in re.findall(pattern, text, re.DOTALL)]


def test_the_python_examples(tmp_path):
    """Each page's run in a namespace of their own."""
    script = []
    for page in ("models", "ops", "own-models", "compiler", "adding-an-op", "../README"):
        code = "\n".join(code for kind, _, code in blocks(f"docs/{page}.md") if kind == "python")
        assert "assert" in code or "save(" in code
        script.append(f"exec({code!r}, {{'__name__': '__main__'}})")
    run(sys.executable, "-c", "\n".join(script), cwd=tmp_path)
    assert {path.name for path in (tmp_path / "models").iterdir()} == {"kiln", "net", "pump"}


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


@pytest.mark.parametrize("page", ["http", "python"])
def test_the_clients_examples(shipped_server, tmp_path, page):
    (code,) = (code for kind, _, code in blocks(f"docs/{page}.md") if kind == "python")
    run(sys.executable, "-c", code.replace("8000", str(shipped_server.port)), cwd=tmp_path)


def test_the_readmes_curl_example(shipped_server):
    found = blocks("README.md")
    command = next(code for _, _, code in found if code.startswith("curl"))
    arguments = shlex.split(command.replace("http://127.0.0.1:8000", shipped_server.url))[1:]
    answer = json.loads(run(need_program("curl"), "--noproxy", "*", *arguments).stdout)
    shown = json.loads(next(code for kind, _, code in found if kind == "json"))
    assert answer.pop("predictions")[0] == pytest.approx(shown.pop("predictions")[0], rel=1e-5)
    assert answer == shown
