"""Prints what `train` found."""

from sensorserve.cli.show import figure, print_table, printable
from sensorserve.reports.training import choices, warnings
from sensorserve.training.train import Outcome


def show_outcome(outcome: Outcome, cost: str, compared: list[str]) -> None:
    accuracy = outcome.accuracy
    print(printable("\n".join(["", *choices(outcome), cost, accuracy.method, ""])))
    methods = {
        "network": accuracy.outputs,
        "linear model": accuracy.baselines["linear"],
        "training mean": accuracy.baselines["mean"],
    }
    rows = []
    for output, margin in zip(accuracy.outputs, outcome.margins.complete, strict=True):
        for method, errors in methods.items():
            each = errors[output]
            interval = f"± {figure(margin)}" if method == "network" else ""
            rows.append([output, method, *map(figure, (each.mae, each.rmse, each.bias)), interval])
    print_table(["Output", "Method", "MAE", "RMSE", "Bias", "90% interval"], rows, left=(0, 1))
    print()
    rows = [
        [name, *(figure(e.mae) for e in each.values())] for name, each in accuracy.without.items()
    ]
    print_table(["MAE without", *accuracy.outputs], rows, left=(0,))
    if found := [*compared, *warnings(outcome)]:
        print(printable("\n".join(["", *found])))
    print()
