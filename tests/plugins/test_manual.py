"""The page on adding an op is enough by itself, and shows the example's own code."""

import json
import os
import re
import shlex
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.needs import ROOT, need_program
from tests.support.server import Server, run

BLOCKS = re.findall(
    r"```(\w+)\n(?:(?://|#) (\S+\.\w+)\n)?(.*?)```",
    (ROOT / "docs/adding-an-op.md").read_text(),
    re.DOTALL,
)
FILES = {name: code for _, name, code in BLOCKS if name}
PACKAGE = "snake_op/__init__.py", "snake_op/snake.cpp", "snake_op/snake.h"
ANSWER = """
import json, torch, save_model
from snake_op import plain_snake
layer, x = save_model.model, torch.tensor([1.57, 0.5])
print(json.dumps(plain_snake(layer.weight @ x + layer.bias).tolist()))
"""


@pytest.mark.parametrize("name", ["pyproject.toml", *PACKAGE])
def test_its_files_are_the_examples_without_cuda(name):
    example = (ROOT / "examples/snake" / name).read_text().replace(', "snake.cu"]', "]")
    lines = iter(example.splitlines())
    assert [line for line in FILES[name].splitlines() if line not in lines] == []


@pytest.mark.full
def test_its_blocks_alone_make_a_wheel_that_serves_a_model(tmp_path, device):
    source, site, work = (tmp_path / name for name in ("source", "site", "work"))
    for name, code in FILES.items():
        path = (work if name == "save_model.py" else source) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(code)
    pip = sys.executable, "-m", "pip"
    run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert set(PACKAGE) <= set(archive.namelist())
    run(*pip, "install", "--no-deps", "--target", site, wheel)
    env = {
        "PYTHONPATH": f"{site}:{ROOT / 'app'}",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    (commands,) = (code for _, _, code in BLOCKS if code.startswith("pip install ."))
    _, check, save, serve, curl = map(shlex.split, commands.splitlines())
    snake = json.loads(run(*check, "--json", env=env, cwd=work).stdout)["ops"]["snake"]
    assert (snake["forward"]["passed"], snake["gradcheck"]["passed"]) == (True, True)
    assert save == ["python", "save_model.py"]  # It is imported, to learn its random weights.
    expected = json.loads(run("python", "-c", ANSWER, env=env, cwd=work).stdout)
    with Server(work, "--device", "cpu", env=env, command=serve) as server:
        arguments = [word.replace("http://127.0.0.1:8000", server.url) for word in curl[1:]]
        answer = json.loads(run(need_program("curl"), "--noproxy", "*", *arguments).stdout)
    assert answer["predictions"][0] == pytest.approx(expected, abs=1e-5)
