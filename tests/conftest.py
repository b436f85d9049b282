"""Options, and the back ends that op tests run on. Nothing here imports the web stack."""

import contextlib
import gc
import os
import pickle
from dataclasses import dataclass

import pytest
import torch
from filelock import FileLock

from sensorserve import extension
from sensorserve.extension.builder.recipe import VARIANT_FLAGS
from sensorserve.extension.tf32 import turn_tf32_off
from sensorserve.extension.variants import CpuVariants
from tests import emulator as emulation
from tests.support.needs import ROOT, need_program
from tests.support.server import Server, altered

GPUS = {
    "emulator": emulation.TINY,
    "emulator-reversed": emulation.TINY_REVERSED,
    "emulator-large": emulation.LARGE,
}

# The tests keep their own kernel cache, and take no other setting from the shell.
for variable in [name for name in os.environ if name.startswith("SENSORSERVE_")]:
    del os.environ[variable]
os.environ["SENSORSERVE_CACHE_DIR"] = str(ROOT / "build/test-cache")
# Inductor's caches do not know when an op's gradient formula changes.
os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = "0"


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked full")
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="where ops run")


def pytest_configure(config):
    if config.getoption("device") == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError(f"--device cuda: torch {torch.__version__} finds no GPU")


def pytest_itemcollected(item):
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    if backend in GPUS or "emulator_objects" in item.fixturenames:
        item.add_marker("emulated")


def pytest_collection_modifyitems(config, items):
    """Deselects what was not asked for, so that a skip always means something is missing."""
    unwanted = set() if config.getoption("full") else {"full"}
    unwanted |= set() if config.getoption("device") == "cuda" else {"gpu"}
    unwanted |= set() if torch.cuda.device_count() > 1 else {"two_gpus"}
    left_out = [item for item in items if unwanted & {m.name for m in item.iter_markers()}]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
    # Many short modules come last, so that the workers end together.
    items.sort(key=lambda item: item.nodeid.startswith("tests/tables/"))


def pytest_collection_finish():
    """Keeps the garbage collector from walking torch and the test modules again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        names = [*(f"cpu-{variant}" for variant in VARIANT_FLAGS), *GPUS]
        on_gpu = metafunc.config.getoption("device") == "cuda"
        metafunc.parametrize("backend", ["cuda"] if on_gpu else names, indirect=True)


@dataclass(frozen=True)
class Backend:
    name: str
    device: str

    def only(self, tolerances):
        """Emulation is slow, so one emulated GPU takes every dtype and the others float32."""
        if self.name.startswith("emulator-"):
            return {torch.float32: tolerances[torch.float32]}
        return tolerances


@pytest.fixture(scope="session")
def device(request):
    """The real device, with its compiled kernels loaded."""
    kind = request.config.getoption("device")
    loaded = extension.load(kind)
    assert loaded.path, loaded.reason
    turn_tf32_off()  # As in the service. The tolerances are float32's.
    return kind


@pytest.fixture
def backend(request, device):
    """Runs the test on each CPU variant and each emulated GPU, or else on the real GPU."""
    with contextlib.ExitStack() as stack:
        if request.param in GPUS:
            stack.enter_context(request.getfixturevalue("emulator").on(GPUS[request.param]))
        elif request.param != "cuda":
            variants = CpuVariants(extension.load("cpu").path)
            variant = request.param.removeprefix("cpu-")
            if variant not in variants.supported():
                pytest.skip(f"this CPU lacks {variant}")
            stack.callback(variants.select, variants.current())
            variants.select(variant)
        yield Backend(request.param, device)


@pytest.fixture
def gpu_kernels(request, device):
    """The kernels of the real GPU if there is one, and else of an emulated one."""
    if device == "cuda":
        yield extension.load("cuda")
        return
    emulator = request.getfixturevalue("emulator").on(emulation.TINY)
    with emulator.as_device():
        yield extension.Extension("cuda", "built", "", emulator.path)


@pytest.fixture(scope="module")
def each_regressor_traced_once():
    """For tests that load the same few models again and again, and are not about tracing."""
    from sensorserve.model.format import network

    graphs, trace = {}, network.trace_regressor

    def trace_once(regressor):
        weights = (tensor.numpy().tobytes() for tensor in regressor.state_dict().values())
        if (key := (repr(regressor), *weights)) not in graphs:
            graphs[key] = trace(regressor)
        return graphs[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(network, "trace_regressor", trace_once)
        yield


@pytest.fixture(scope="session")
def emulator_objects(tmp_path_factory):
    need_program("g++")
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "objects"
    with FileLock(f"{folder}.lock"):  # The workers share one build.
        if not (listing := folder / "listing.pickle").exists():
            folder.mkdir(exist_ok=True)
            listing.write_bytes(pickle.dumps(emulation.compile_everything(folder)))
        return pickle.loads(listing.read_bytes())


@pytest.fixture(scope="session")
def emulator(emulator_objects, tmp_path_factory):
    return emulation.Emulator(emulator_objects.values(), tmp_path_factory.mktemp("emulator"))


@pytest.fixture(scope="session")
def shipped_server(tmp_path_factory, device):
    """`sensorserve serve` with its defaults, in an empty folder. Tests must leave it as it is."""
    # Its diagnostics may stay paused for longer than their time limit.
    code = "from sensorserve.diagnostics import isolated; isolated._TIME_LIMIT_SECONDS *= 100"
    folder = tmp_path_factory.mktemp("shipped")
    with Server(folder, "--device", device, command=altered(code)) as server:
        yield server
