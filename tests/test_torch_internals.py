"""Only torch_internals.py uses torch's private interfaces."""

import ast
import subprocess
import sys

import pytest
from torch import nn

from tests.support.needs import ROOT

PACKAGE = ROOT / "app/sensorserve"
ALLOWED = {"torch_internals.py"}
PUBLIC = {"_asdict", "_exit", "_fields", "_getframe", "_replace"}  # Of the standard library.
MODULE_STATE = set(dir(nn.Module()))


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in PUBLIC


def private_uses(source):
    """The private names that a module takes from torch, or from an object that may be torch's."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = [a.name for n in nodes if isinstance(n, ast.Import) for a in n.names]
    imported += [
        f"{n.module}.{a.name}" for n in nodes if isinstance(n, ast.ImportFrom) for a in n.names
    ]
    from_torch = [name for name in imported if name.split(".")[0] in ("torch", "functorch")]
    names = [part for name in from_torch for part in name.split(".")]
    if not from_torch and not any("torch_internals" in name for name in imported):
        return []
    defined = {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
    defined |= {n.attr for n in nodes if is_attribute_of(n, "self")} - MODULE_STATE
    for node in nodes:
        if isinstance(node, ast.Attribute) and not is_attribute_of(node, "aten"):
            names += {node.attr} - defined
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            names += [node.args[1].value] if isinstance(node.args[1], ast.Constant) else []
    return sorted(filter(is_private, names))


def is_attribute_of(node, owner):
    return isinstance(node, ast.Attribute) and ast.unparse(node.value).split(".")[-1] == owner


def test_no_other_module_uses_a_private_interface():
    sources = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}
    uses = {name: private_uses(source) for name, source in sources.items()}
    assert {name: names for name, names in uses.items() if names and name not in ALLOWED} == {}
    assert "_schema" in uses["torch_internals.py"]


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("import torch._dynamo", ["_dynamo"]),
        ("from torch._ops import OpOverload", ["_ops"]),
        ("from torch.utils import _pytree as pytree", ["_pytree"]),
        ("torch._C._is_tracing()", ["_C", "_is_tracing"]),
        ("op._schema.arguments", ["_schema"]),
        ("self._modules", ["_modules"]),
        ("getattr(module, '_orig_mod', module)", ["_orig_mod"]),
        ("torch.ops.aten._to_copy.default, self._kernel, torch.__version__", []),
    ],
)
def test_the_scan_can_fail(line, names):
    assert private_uses(f"import torch\n{line}") == names


def test_dynamo_is_imported_only_when_it_is_needed():
    code = (
        "import sys, sensorserve.ops, sensorserve.model.compile\n"
        "assert not {'torch._dynamo', 'torch._inductor'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
