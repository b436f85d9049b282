"""Words the warnings about a trained model, for both the terminal and the report."""

from sensorserve.training.measure import later_coverage
from sensorserve.training.train import Outcome

BASELINES = {"mean": "the training mean", "linear": "a linear model"}


def warnings(outcome: Outcome) -> list[str]:
    accuracy, found = outcome.accuracy, []
    for (output, ours), misses in zip(accuracy.outputs.items(), outcome.residuals.T, strict=True):
        for key, rival in BASELINES.items():
            theirs = accuracy.baselines[key][output]
            if theirs.mae <= ours.mae:
                found.append(
                    f"For {output} the network loses to {rival}: its mean absolute error is "
                    f"{ours.mae:.4g}, against {theirs.mae:.4g}."
                )
        if abs(ours.bias) > ours.rmse / 2:
            found.append(
                f"For {output} the network is {abs(ours.bias):.4g} too "
                f"{'high' if ours.bias > 0 else 'low'} on average in the validation rows, so the "
                "process may have moved since the earlier ones."
            )
        if accuracy.rows >= 100 and (covered := later_coverage(misses)) < 0.7:
            found.append(
                f"For {output} the errors grew during the validation rows: 90% intervals from "
                f"their first half cover {covered:.0%} of the second. Expect more drift."
            )
    if accuracy.rows < 100:
        found.append(
            f"Only {accuracy.rows} rows validate it, so its errors and intervals are rough."
        )
    if outcome.cut_short:
        found.append(
            "The time budget ran out before every setting was tried, so another run may choose "
            "differently. Raise --time-budget."
        )
    return found
