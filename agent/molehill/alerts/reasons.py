"""The reasons of an alert: which signals raised it, by how much, and in what words."""

from dataclasses import dataclass, replace
from datetime import date, datetime
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
from numpy.typing import NDArray

from molehill.alerts.formatting import format_amount, format_daily_mean, format_time_range
from molehill.detectors.base import HARM_WEIGHTS
from molehill.detectors.bundle import FittedDetector
from molehill.detectors.inference import SUPPORTING_COLUMNS
from molehill.detectors.inputs import Arrays, Index, concat_arrays, load_input_spec
from molehill.detectors.onnx_model import Matrix
from molehill.documents import truncate_name
from molehill.risk.step import Alert
from molehill.signals.baseline import DAILY_TOTAL_SCHEMA
from molehill.signals.catalog import SIGNALS, Signal
from molehill.signals.compute import Signals, find_rate_rows, unscale_total
from molehill.signals.usage_profiles import HOST_LOGON_SCHEMA, VISIT_AGE_RANGE
from molehill.storage.derived_store import DerivedStore, Table
from molehill.times import DAY, HOUR, get_midnight

NOTABLE_SURPRISAL = 3  # reached on one day in twenty
MAX_EXAMPLES, MAX_REASONS = 5, 6
ENTITY_LABEL = pl.concat_str("owner", "place", separator=" on ", ignore_nulls=True)  # only a takeover has an owner


@dataclass(frozen=True)
class Reason:
    signal: Signal
    share: float  # points of the alert's score
    observed: float  # total from `start` to the end of the alert's hour
    baseline_mean: float  # per active day
    peer_mean: float
    days: int  # the active days that `observed` covers
    start: datetime
    examples: list[str]
    text: str
    takeovers: tuple[tuple[str, str], ...] = ()  # the (owner, host) of each example, for a takeover
    visited_host: str | None = None  # the host that the person logged on to before a takeover


def compute_evidence_shares(alert: Alert) -> dict[int, float]:
    """Split the score by the evidence that each signal adds to the stronger ones. Keys are signal indices."""
    order = [int(column) for column in np.argsort(-alert.evidence, kind="stable") if alert.evidence[column] > 0]
    order.sort(key=lambda column: column in SUPPORTING_COLUMNS)
    cumulative = np.zeros((len(order), len(alert.evidence)), np.float32)
    cumulative[:, order] = np.tril(alert.evidence[order])
    score = alert.detector.calibration(cumulative).astype(float).clip(0, 99.9999)
    return split_score(alert.score, order, np.diff(np.cbrt(score / (100 - score)), prepend=0))


def compute_learner_shares(alert: Alert, sample: Arrays, signals: Index) -> dict[int, float]:
    """Split the score among `signals` by occlusion gain, or by evidence if all gains are zero."""
    contributions = compute_occlusion_gains(alert.detector, sample, signals.tolist())
    contributions = contributions if contributions.any() else alert.evidence[signals].astype(float)
    order = np.argsort(-contributions, kind="stable")[:MAX_REASONS]
    return split_score(alert.score, signals[order].tolist(), contributions[order])


def extend_to_lookback(alert: Alert, today: date, derived_store: DerivedStore) -> tuple[Alert, Index]:
    """Return `alert` extended over the learner's lookback, and the indices of the signals that were active in it.

    A signal that was active on earlier days and is not notable `today` is reported from the lookback's first day.
    """
    first_day = today - DAY * load_input_spec(alert.detector.manifest.reads).lookback_days
    daily_totals = derived_store.read_range(Table.DAILY_TOTALS, first_day, today, DAILY_TOTAL_SCHEMA).filter(
        pl.col("person") == alert.person
    )
    is_recent = np.array([name in daily_totals and daily_totals[name].sum() > 0 for name in SIGNALS])
    start_days = [
        first_day if is_extended else today
        for is_extended in is_recent & (alert.evidence < NOTABLE_SURPRISAL * HARM_WEIGHTS)
    ]
    return replace(alert, since=start_days), np.flatnonzero(is_recent | (alert.evidence > 0))


def clip_to_retention(alert: Alert, today: date, derived_store: DerivedStore, active_signals: set[str]) -> Alert:
    """Restrict `alert` to the retained days, because its evidence can be older than the daily totals.

    Signals that are neither in the retained totals nor in today's `active_signals` get no share.
    """
    if min(alert.since) == today or min(alert.since) >= (
        oldest_day := min(derived_store.list_days(Table.DAILY_TOTALS), default=today)
    ):
        return alert
    daily_totals = derived_store.read_range(Table.DAILY_TOTALS, oldest_day, today, DAILY_TOTAL_SCHEMA).filter(
        pl.col("person") == alert.person
    )
    evidence = alert.evidence * np.array(
        [name in active_signals or (name in daily_totals and daily_totals[name].sum() > 0) for name in SIGNALS]
    )
    start_days = [max(day, oldest_day) for day in alert.since]
    return replace(alert, since=start_days, evidence=evidence if evidence.any() else alert.evidence)


def split_score(score: float, columns: list[int], contributions: NDArray[np.float64]) -> dict[int, float]:
    """Split `score` among `columns` in proportion to `contributions`, dropping those below 4% of the total."""
    contributions[contributions < 0.04 * contributions.sum()] = 0
    points = np.round(score * contributions / contributions.sum(), 1)
    points[0] = round(score - points[1:].sum(), 1)
    return {column: float(share) for column, share in zip(columns, points, strict=True) if share > 0}


def build_reasons(
    alert: Alert, signals: Signals, derived_store: DerivedStore, sample: Arrays | None = None
) -> list[Reason]:
    """Return the reasons for `alert`, largest share first. For a learner, pass the `sample` that raised it."""
    hour = signals.hours[alert.row]
    zone, today = ZoneInfo(hour["zone"].item()), hour["day"].item()
    is_up_to_alert = (pl.col("row") <= alert.row) & (pl.col("person_day") == hour["person_day"].item())
    readings, entities = signals.readings.filter(is_up_to_alert).sort("row"), signals.entities.filter(is_up_to_alert)
    if sample is None:
        alert = clip_to_retention(alert, today, derived_store, set(readings["signal"]))
        score_shares = compute_evidence_shares(alert)
    else:
        alert, active_signals = extend_to_lookback(alert, today, derived_store)
        score_shares = compute_learner_shares(alert, sample, active_signals)
    daily_totals = derived_store.read_range(
        Table.DAILY_TOTALS, min(alert.since[column] for column in score_shares), today, DAILY_TOTAL_SCHEMA
    )
    daily_totals = daily_totals.filter(pl.col("person") == alert.person)
    reasons = []
    for column, share in score_shares.items():
        signal, start_day = list(SIGNALS.values())[column], alert.since[column]
        rates = signals.baseline.get_rates(alert.detector.manifest.baseline_name, signal)
        rate = rates.row(find_rate_rows(hour, rates)[0], named=True)
        baseline_mean, peer_mean = rate["usual"][column], rate["peers_usual"][column]
        signal_readings = readings.filter(pl.col("signal") == signal.name)
        prior_days = daily_totals.filter(pl.col("day") >= start_day)
        totals = prior_days[signal.name].fill_null(0).to_numpy() if signal.name in prior_days.columns else np.zeros(1)
        observed = round(
            float(unscale_total(signal, totals.astype(float)).sum())
            + (signal_readings["seen"][-1] if len(signal_readings) else 0)
        )
        if start_day < today:
            start = get_midnight(start_day, zone)
            period_text = f"in {len(prior_days) + 1} active days since {start_day}"
        else:
            start = signal_readings["hour"][0]
            period_text = format_time_range(start, signal_readings["hour"][-1] + HOUR, zone)
        labeled = entities.filter(pl.col("signal") == signal.name).select("owner", "place", label=ENTITY_LABEL)
        example_rows = labeled.unique("label").sort("label").head(MAX_EXAMPLES)
        examples = example_rows["label"].to_list()
        baseline_text = (
            f"usually {format_daily_mean(signal, baseline_mean)}"
            if rate["days"][column]
            else "no past of their own yet"
        )
        text = (
            f"{format_amount(signal, observed)} {period_text}; {baseline_text}, "
            f"peers {format_daily_mean(signal, peer_mean)}"
        )
        text += f" ({', '.join(map(truncate_name, examples))})" if examples else ""
        reason = Reason(signal, share, observed, baseline_mean, peer_mean, len(prior_days) + 1, start, examples, text)
        if signal.new == "takeover" and len(signal_readings):
            reason = replace(reason, takeovers=tuple(example_rows.select("owner", "place").rows()))
            visit = find_last_visit(
                derived_store,
                signals.baseline.host_users,
                alert.person,
                example_rows["owner"],
                signal_readings["hour"][0],
            )
            reason = add_takeover_visit(reason, visit, zone)
        reasons.append(reason)
    return sorted(reasons, key=lambda reason: -reason.share)


def add_takeover_visit(reason: Reason, visit: tuple[str, datetime] | None, zone: ZoneInfo) -> Reason:
    """Extend `reason` back to `visit` (host, hour), the only event under the person's own account."""
    if not visit:
        return reason
    host, hour = visit
    text = f"{reason.text}; the visit was to {truncate_name(host)} {format_time_range(hour, hour + HOUR, zone)}"
    return replace(reason, start=min(reason.start, hour), text=text, visited_host=host)


def compute_masked_levels(detector: FittedDetector, sample: Arrays, masks: list[list[int]]) -> Matrix:
    """Return the level of `sample` once for each list of signal indices in `masks`."""
    mask_signals = load_input_spec(detector.manifest.reads).mask_signals
    return detector.evidence(concat_arrays(mask_signals(sample, mask) for mask in masks))


def compute_occlusion_gains(detector: FittedDetector, sample: Arrays, signals: list[int]) -> NDArray[np.float64]:
    """Return, for each of `signals`, the mean of its marginal contribution to all the others and to none.

    The first alone would underrate redundant signals, and the second signals that only matter together.
    """
    leave_one_out = [[signal] for signal in signals]
    keep_one = [[other for other in signals if other != signal] for signal in signals]
    levels = compute_masked_levels(detector, sample, [[], signals, *leave_one_out, *keep_one]).astype(float)
    unmasked, all_masked, (without_signal, only_signal) = levels[0], levels[1], np.split(levels[2:], 2)
    return np.asarray(np.maximum(unmasked - without_signal + only_signal - all_masked, 0) / 2)


def predict_pattern(detector: FittedDetector, sample: Arrays) -> str | None:
    """Return the most probable threat pattern of `sample`, or None if `detector` predicts no patterns."""
    patterns = detector.manifest.patterns
    return patterns[detector.evidence.compute_outputs(sample)[1].argmax()] if patterns else None


def find_last_visit(
    derived_store: DerivedStore, users: pl.DataFrame, person: str, owners: pl.Series, before: datetime
) -> tuple[str, datetime] | None:
    """Return the host and hour of the last logon by `person` on a host of one of `owners`, or None."""
    owned_hosts = users.filter("own", pl.col("person").is_in(owners.implode()))
    earliest, latest = before - VISIT_AGE_RANGE[1], before - VISIT_AGE_RANGE[0]
    host_logons = derived_store.read_range(
        Table.HOST_LOGONS, earliest.date() - DAY, latest.date() + DAY * 2, HOST_LOGON_SCHEMA
    )
    visits = host_logons.filter(pl.col("hour").is_between(earliest, latest), person=person)
    visits = visits.join(owned_hosts, on="host", how="semi").sort("hour", "host")
    return visits.select("host", "hour").row(-1) if len(visits) else None
