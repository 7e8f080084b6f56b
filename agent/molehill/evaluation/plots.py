"""Plot precision-recall and ROC curves, confidence intervals and alert counts in one figure."""

from pathlib import Path

import numpy as np
import polars as pl
from matplotlib import colormaps
from matplotlib.figure import Figure
from sklearn.metrics import precision_recall_curve, roc_curve

from molehill.atomic_write import atomic_write


def write_plots(path: Path, table: pl.DataFrame, days: dict[str, pl.DataFrame]) -> None:
    figure = Figure((13, 10), layout="constrained")
    (pr_axes, roc_axes), (interval_axes, alert_axes) = figure.subplots(2, 2)
    for index, row in enumerate(table.iter_rows(named=True)):
        name, color = row["detector"], colormaps["tab20"]((2 * index + index // 10) % 20)
        labels, scores = days[name]["positive"], days[name]["score"]
        precision, recall, _ = precision_recall_curve(labels, scores, drop_intermediate=True)
        pr_axes.step(recall, precision, where="post", color=color, label=name)
        # Interpolate: on a log axis, a straight segment from 0 would look like a perfect detector.
        false_positive_rates = np.geomspace(1 / len(labels.filter(~labels)), 1, 500)
        roc_axes.plot(
            false_positive_rates, np.interp(false_positive_rates, *roc_curve(labels, scores)[:2]), color=color
        )
        interval_axes.hlines(name, row["day AP low"], row["day AP high"], color=color)
        interval_axes.plot(row["day AP"], name, "o", color=color)
        alert_axes.plot(row["false alerts"], row["caught"], "o", color=color)
    for point, group in table.group_by("false alerts", "caught"):
        alert_axes.annotate(
            ", ".join(group["detector"]), point, (6, 4), textcoords="offset points", fontsize=8, wrap=True
        )
    pr_axes.set(title="Days: precision and recall", xlabel="recall", ylabel="precision")
    roc_axes.set(title="Days: ROC", xlabel="share of ordinary days", ylabel="share of labelled days", xscale="log")
    interval_axes.set(title="Days: average precision, with its 95% interval", xlim=(0, 1))
    alert_axes.set(title="Alerts at the same budget", xlabel="false alerts", ylabel="incidents caught")
    alert_axes.update_datalim([(0, 0), (1, 1)])
    alert_axes.locator_params(integer=True)
    figure.legend(loc="outside right upper")
    with atomic_write(path) as temp_path:
        figure.savefig(temp_path, dpi=100, format="png")
