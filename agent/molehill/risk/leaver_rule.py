"""The leaver rule: alert at once on any interactive use of an account after its owner's leaving date."""

from datetime import datetime

import numpy as np
import polars as pl

from molehill.detectors.base import HARM_WEIGHTS
from molehill.detectors.bundle import DetectorManifest, FittedDetector
from molehill.detectors.inputs import Arrays
from molehill.detectors.onnx_model import Matrix, Model
from molehill.risk.weights import AppliedWeights, Weight, build_signal_mask
from molehill.signals.catalog import SIGNALS
from molehill.signals.compute import Signals, get_cell_indices

AFTER_LEAVING = "after_leaving"  # the kind of weight, and the name of the rule
LEAVER_SCORE = 75
# These occur without a user: a phone retries, a session ends, a mailbox replies or forwards by itself.
UNATTENDED_ACTIVITIES = {"logon_failed", "logoff", "email_sent", "dlp_match"}
ATTENDED_SIGNALS = [name for name, signal in SIGNALS.items() if UNATTENDED_ACTIVITIES.isdisjoint(signal.of)]


class LeaverRuleModel(Model):
    """A substitute for an ONNX model, so that the rule's alerts are explained like others. Evidence sums to 1."""

    def __init__(self) -> None:
        self.content = b""

    def __reduce__(self) -> tuple[type[Model], tuple[()]]:  # type: ignore[override]
        return LeaverRuleModel, ()

    def compute_outputs(self, samples: Matrix | Arrays) -> list[Matrix]:
        assert isinstance(samples, np.ndarray)
        return [LEAVER_SCORE * np.minimum(samples.sum(axis=1), 1)]


LEAVER_RULE = FittedDetector(
    DetectorManifest(name=AFTER_LEAVING, reads="recent", half_life_days=0, threshold=1, sha256={}),
    LeaverRuleModel(),
    LeaverRuleModel(),
)


def find_first_uses(
    signals: Signals, applied_weights: AppliedWeights, prior_alerts: pl.DataFrame, open_from: datetime
) -> tuple[pl.DataFrame, Matrix] | None:
    """Return each leaver's first use of their account (`row`, `left`) and the evidence matrix; None if no use."""
    leaver_hours = applied_weights.matches.filter(kind=AFTER_LEAVING).select("row", "person", "hour", left="since")
    if leaver_hours.is_empty():
        return None
    evidence = np.zeros((len(signals.hours), len(SIGNALS)), np.float32)
    evidence[get_cell_indices(signals.readings.join(leaver_hours, on="row", how="semi"))] = 1
    evidence[applied_weights.rows] *= (
        HARM_WEIGHTS * build_signal_mask(ATTENDED_SIGNALS) * (applied_weights.min_factors > 0)
    )
    hour, alerted = pl.col("hour"), pl.col("alerted")
    first_uses = (
        leaver_hours.filter(evidence[leaver_hours["row"].to_numpy()].sum(axis=1) > 0)
        .join(prior_alerts.filter(AFTER_LEAVING).select("person", alerted="hour"), on="person", how="left")
        .group_by("row", "person", "hour", "left")
        .agg(alerted.filter(alerted >= pl.col("left")).min())
        .filter(pl.coalesce(hour == alerted, hour >= open_from))
        .sort("row", "left")
        .unique(["person", "left"], keep="first", maintain_order=True)
        .unique("row", keep="first")
    )
    if first_uses.is_empty():
        return None
    rows, normalized = first_uses["row"].to_numpy(), np.zeros_like(evidence)
    normalized[rows] = evidence[rows] / evidence[rows].sum(axis=1, keepdims=True)
    return first_uses.select("row", "left"), normalized


def filter_relevant_weights(
    weights: tuple[Weight, ...], detector: FittedDetector, *, is_first_use: bool
) -> tuple[Weight, ...]:
    """Return the `weights` to list on an alert: the leaver weight only on first use, no others for LEAVER_RULE."""
    return tuple(
        weight for weight in weights if (is_first_use if weight.kind == AFTER_LEAVING else detector is not LEAVER_RULE)
    )
