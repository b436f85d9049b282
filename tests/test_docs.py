"""The manual's code runs."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.forked import script
from tests.support.needs import ROOT, need_program
from tests.support.server import SENSORSERVE, Server, copy_project, plant, run

TUTORIAL = "docs/built-in-ops.md"


def blocks(page):
    """(language, the file that its first line names or None, the code) for each code block."""
    text = (ROOT / page).read_text()
    pattern = r"```(\w+)\n(?: ?(?://|#) (\S+\.\w+)\n)?(.*?)```"
    return [(kind, name or None, code) for kind, name, code in re.findall(pattern, text, re.DOTALL)]


PAGES = sorted(path.stem for path in (ROOT / "docs").glob("*.md"))
SLOW_PAGES = {"adding-an-op", "built-in-ops", "gpu", "opcua", "releases", "sensors", "training"}
# These open with `make`, or with Docker. tests/packaging checks the latter's commands.
NOT_RUN_PAGES = {"benchmarks", "containers", "development"}


@pytest.fixture(scope="module")
def readers_server(tmp_path_factory, device):
    """What `make run` starts, in a folder like a checkout."""
    folder = tmp_path_factory.mktemp("reader")
    shutil.copytree(ROOT / "models", folder / "models")
    for name in ("examples", "pyproject.toml"):
        (folder / name).symlink_to(ROOT / name)
    with Server(folder, "--device", device) as server:
        yield server


@pytest.mark.parametrize("page", PAGES)
def test_a_page_opens_with_an_example(page):
    opening = (ROOT / f"docs/{page}.md").read_text().splitlines()[:12]
    assert {"```sh", "```python", "```toml", "## Commissioning checklist"} & set(opening)
    for target in re.findall(r"^make (\S+)", blocks(f"docs/{page}.md")[0][2], re.MULTILINE):
        run(need_program("make"), "--dry-run", "--old-file=.venv/.installed", target, cwd=ROOT)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.full] * (page in SLOW_PAGES))
        for page in PAGES
        if page not in NOT_RUN_PAGES and blocks(f"docs/{page}.md")[0][0] == "sh"
    ],
)
def test_a_pages_opening_commands(readers_server, tmp_path, page):
    code, folder = blocks(f"docs/{page}.md")[0][2], readers_server.folder
    if "mosquitto" in code:
        need_program("mosquitto")
    if "sensorserve train" in code:  # It needs a model folder of its own.
        (folder := tmp_path).joinpath("examples").symlink_to(ROOT / "examples")
    code = 'curl() { command curl --fail --noproxy "*" "$@"; }\n' + code
    code = code.replace("http://127.0.0.1:8000", readers_server.url)
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    run("bash", "-e", "-o", "pipefail", "-c", code, cwd=folder, env=env)


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else []
            anchors = {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}
            if not path.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {target}#{anchor}")
    assert broken == []


def test_the_python_examples(tmp_path):
    """Each page's run in a namespace of their own."""
    pages = []
    names = "models", "ops", "own-models", "trees", "recipes", "compiler", "plans", "adding-an-op"
    for page in (*names, "onnx", "../README"):
        found = blocks(f"docs/{page}.md")
        code = "\n".join(code for kind, file, code in found if kind == "python" and not file)
        assert "assert" in code or "save(" in code
        pages.append(f"exec({code!r}, {{'__name__': '__main__'}})")
    run(*script("\n".join(pages)), cwd=tmp_path)
    assert {path.name for path in (tmp_path / "models").iterdir()} == {
        "baseline",
        "kiln",
        "net",
        "pump",
        "life",
        "ahead",
        "condition",
        "scaled",
        "wear",
    }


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
    code = "\n".join(code for kind, _, code in blocks(f"docs/{page}.md") if kind == "python")
    assert "assert" in code or "print" in code
    run(*script(code.replace("8000", str(shipped_server.port))), cwd=tmp_path)


def test_the_readmes_curl_example(shipped_server):
    found = blocks("README.md")
    command = next(code for _, _, code in found if code.startswith("curl"))
    arguments = shlex.split(command.replace("http://127.0.0.1:8000", shipped_server.url))[1:]
    answer = json.loads(run(need_program("curl"), "--noproxy", "*", *arguments).stdout)
    shown = json.loads(next(code for kind, _, code in found if kind == "json"))
    assert answer.pop("predictions")[0] == pytest.approx(shown.pop("predictions")[0], rel=1e-5)
    assert answer == shown
