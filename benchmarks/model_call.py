"""Times `compile_for_inference` beside ONNX Runtime, OpenVINO, eager PyTorch and Inductor."""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.fma_peak import NEEDED, peak_loop
from benchmarks.runtimes import ONNX, OPENVINO, OURS, VERSIONS, Runtimes, check, quieten_exporters
from benchmarks.stock import stock_layers
from benchmarks.timing import hardware, ratio, ratio_with_spread, turns
from sensorserve import extension
from sensorserve.model import SensorRegressor, compile_for_inference
from tests.support import modules, sequence_models

EAGER, INDUCTOR, PEAK = "Eager", "Inductor", "FMA peak"
PEERS = {"onnx": ONNX, "openvino": OPENVINO, "eager": EAGER, "inductor": INDUCTOR}


@dataclass(frozen=True)
class Group:
    """Models that are summarised together, each with the shape of one of its inputs."""

    models: Mapping[str, tuple[Callable[[], nn.Module], tuple[int, ...]]]
    rows: tuple[int, ...] = (1, 64, 4096, 65536)
    peers: tuple[str, ...] = tuple(PEERS)


@dataclass(frozen=True)
class Cell:
    """One model at one size. The lists have a figure for each round."""

    model: str
    rows: int
    calls: int
    ours: list[float]
    peers: dict[str, list[float]]
    peak: list[float] | None  # Multiply-adds per µs.


# Inductor unrolls a recurrent layer over its window, which takes minutes.
over_time = partial(Group, rows=(1, 64, 1024), peers=("onnx", "openvino", "eager"))
GROUPS = {
    "sequences": over_time(sequence_models.MODELS),
    "mixes": over_time(sequence_models.MIXES),
    "mlp": Group(
        {
            "4-8-2 ReLU": (partial(SensorRegressor, 4, 8, 2, 1, "relu"), (4,)),
            "9-64-64-2 SiLU": (partial(SensorRegressor, 9, 64, 2, 2, "silu"), (9,)),
            "32-256-256-256-4 SiLU": (partial(SensorRegressor, 32, 256, 4, 3, "silu"), (32,)),
        }
    ),
    "blocks": Group({"Residual": (modules.Residual, (16,)), "Gated": (modules.Gated, (16,))}),
}


def aot_inductor(stock: nn.Module, x: Tensor) -> Callable[[Tensor], Tensor]:
    """Compiles for any number of rows, and calls the loaded library without its Python wrapper."""
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        program = torch.export.export(stock, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        path = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/m.pt2")
        loader = torch._inductor.aoti_load_package(path).loader
    return lambda x: loader.boxed_run([x])[0]


def time_model(
    name: str, group: Group, threads: int, options: argparse.Namespace
) -> Iterator[Cell]:
    make, row = group.models[name]
    peers = {PEERS[peer] for peer in options.peers or group.peers}
    torch.manual_seed(0)
    model = modules.as_if_trained(make()).to(options.device)
    example = torch.randn(3, *row, device=options.device)
    stock = stock_layers(model).eval() if isinstance(model, SensorRegressor) else model
    ours = compile_for_inference(model, example)
    on_cpu = example.is_cpu and peers & {ONNX, OPENVINO}
    runtimes = Runtimes(stock, example, threads) if on_cpu else None
    ahead = aot_inductor(stock, example.repeat_interleave(1024, 0)) if INDUCTOR in peers else None
    for rows in options.rows or group.rows:
        x = torch.randn(rows, *row, device=options.device)
        rivals = {OURS: partial(ours, x)}
        if runtimes and ONNX in peers:
            rivals[ONNX] = runtimes.onnx_runtime(x.numpy())
        if runtimes and OPENVINO in peers:
            rivals[OPENVINO] = runtimes.openvino(x.numpy())
        if EAGER in peers:
            rivals[EAGER] = partial(stock, x)
        if ahead:
            rivals["AOTInductor"] = partial(ahead, x)
        if ahead and isinstance(model, SensorRegressor):
            torch.compiler.reset()  # Stock torch.compile gets code made for this very shape.
            rivals["torch.compile"] = partial(torch.compile(stock, dynamic=False), x)
        with torch.inference_mode():
            expected = stock(x).cpu().numpy()
            for rival, call in rivals.items():
                answer = call()[0] if rival in (ONNX, OPENVINO) else call().cpu().numpy()
                check(rival, answer, expected)
            if name in NEEDED and x.is_cpu and threads == 1:
                rivals[PEAK] = peak_loop()
            times = turns(rivals, rounds=options.rounds, seconds=0.03, settle=0.06 * (threads > 1))
        peak = [peak_loop()() / time for time in times.pop(PEAK)] if PEAK in times else None
        yield Cell(name, rows, len(ours.ops), times.pop(OURS), times, peak)


def columns(cell: Cell) -> dict[str, str]:
    shown = {"Model": cell.model, "Rows": f"{cell.rows:,}", "Calls": str(cell.calls)}
    shown[OURS] = f"{statistics.median(cell.ours):,.1f}"
    for peer, times in cell.peers.items():
        shown[peer] = f"{statistics.median(times):,.1f}: {ratio_with_spread(times, cell.ours)}"
    if cell.peak:
        at_peak = [cell.rows * NEEDED[cell.model] / rate for rate in cell.peak]
        shown[f"Share of the {PEAK}"] = f"{ratio(at_peak, cell.ours):.0%}"
    return shown


def summarise(cells: list[Cell]) -> None:
    for peer in cells[0].peers:
        ratios = [ratio(cell.peers[peer], cell.ours) for cell in cells]
        worst = cells[ratios.index(min(ratios))]
        by_round = [
            statistics.geometric_mean(cell.peers[peer][i] / cell.ours[i] for cell in cells)
            for i in range(len(worst.ours))
        ]
        print(
            f"Against {peer}: geometric mean {statistics.geometric_mean(ratios):.2f} "
            f"({min(by_round):.2f} to {max(by_round):.2f}), "
            f"worst {min(ratios):.2f} ({worst.model} at {worst.rows:,}), "
            f"ahead in {sum(r > 1 for r in ratios)} of {len(ratios)}"
        )
    if rates := [2 * rate / 1000 for cell in cells for rate in cell.peak or ()]:
        spread = f"{min(rates):.0f} to {max(rates):.0f}"
        print(f"{PEAK}: {statistics.median(rates):.0f} GFLOP/s ({spread})")


def report(title: str, threads: int, options: argparse.Namespace) -> None:
    group, cells = GROUPS[title], []
    names = [name for name in group.models if name in (options.models or group.models)]
    if not names:
        return
    torch.set_num_threads(threads)
    print(
        f"\n{title}, {threads} thread(s). Median µs per call: how many times as fast we are "
        "(in the lowest to the highest round).\n"
    )
    for name in names:
        for cell in time_model(name, group, threads, options):
            shown = columns(cell)
            if not cells:
                print(f"| {' | '.join(shown)} |\n|{' --- |' * len(shown)}")
            print(f"| {' | '.join(shown.values())} |", flush=True)
            cells.append(cell)
    print()
    summarise(cells)


def main() -> None:
    names = [name for group in GROUPS.values() for name in group.models]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, nargs="+", default=[1])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--models", nargs="+", choices=names, help="by default, all in the groups")
    parser.add_argument("--rows", type=int, nargs="+", help="by default, each group's own sizes")
    parser.add_argument("--peers", nargs="+", choices=PEERS, help="by default, each group's own")
    options = parser.parse_args()
    quieten_exporters()
    print(f"{hardware(options.device)}, {extension.load(options.device).backend}, {VERSIONS}")
    for threads in options.threads:
        for title in options.groups:
            report(title, threads, options)


if __name__ == "__main__":
    main()
