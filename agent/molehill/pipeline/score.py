"""Score stored windows into risk scores and alerts. The agent, backtests, drills and rescoring all use `Scorer`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from functools import cached_property

import polars as pl

from molehill.alerts.builder import AlertBuilder, AlertCallback, build_prior_alert_row
from molehill.alerts.reasons import build_reasons
from molehill.alerts.risk_documents import build_risk_table
from molehill.detectors.bundle import Bundle
from molehill.detectors.inference import DetectorInput, add_learner_scores
from molehill.documents import AlertDocument
from molehill.errors import InputError
from molehill.feedback.decisions import Feedback
from molehill.feedback.weights import build_weights
from molehill.pipeline.executor import EmbeddedExecutor, Executor
from molehill.pipeline.signal_tables import compute_and_store_signals
from molehill.pipeline.training_period import TrainingPeriod
from molehill.risk.cases import PRIOR_ALERT_SCHEMA, add_state_column, get_baseline_exclusions
from molehill.risk.decay import RISK_STATE_SCHEMA
from molehill.risk.leaver_rule import AFTER_LEAVING
from molehill.risk.step import Alert, StepResult
from molehill.risk.weights import Weights
from molehill.signals.compute import Signals
from molehill.signals.periods import Week
from molehill.storage.derived_store import DerivedStore, MemoryStore, Table
from molehill.times import DAY, iter_dates

RISK_COLUMNS = ["person", "hour", "day", "risk", "state", "signal", "days_of_history"]

Block = tuple[date, date]  # a first day and the day after the last, within one week


def build_prior_alerts(alerts: list[AlertDocument]) -> pl.DataFrame:
    """Convert alert documents to the table of prior alerts that the risk step reads."""

    def is_after_leaving(alert: AlertDocument) -> bool:
        return any(weight["kind"] == AFTER_LEAVING for weight in alert["molehill"].get("weights", ()))

    return pl.DataFrame(
        [(*build_prior_alert_row(alert), is_after_leaving(alert)) for alert in alerts], PRIOR_ALERT_SCHEMA, orient="row"
    )


def list_daily_blocks(since: date, until: date) -> list[Block]:
    return [(day, day + DAY) for day in iter_dates(since, until)]


@dataclass(frozen=True)
class ScoredBlock:
    signals: Signals  # its `hours` has a score column for each learner
    step_result: StepResult
    alerts: list[AlertDocument]


@dataclass(frozen=True)
class Scorer:
    derived_store: DerivedStore
    bundle: Bundle
    alert_builder: AlertBuilder
    history_start: date
    live_from: datetime
    executor: Executor = field(default_factory=EmbeddedExecutor)
    feedback: Feedback = field(default_factory=Feedback)
    on_alert: AlertCallback | None = None  # called with each new alert and its attribution input
    on_block: Callable[[ScoredBlock], None] | None = None  # called once a block's risk and state are stored
    inspected_hour: tuple[str, datetime] | None = None  # report each detector's result for it instead of alerts
    state_store: DerivedStore | None = None  # for the risk state, if several scorers share `derived_store`

    @cached_property
    def weights(self) -> Weights:
        return build_weights(self.feedback, self.alert_builder.organization)

    def score_blocks(
        self, blocks: Iterable[Block], alerts: list[AlertDocument], open_from: datetime
    ) -> list[AlertDocument]:
        """Score `blocks` in order and return the new alerts. They are also appended to the prior `alerts`."""
        prior_count = len(alerts)
        for since, until in blocks:
            alerts += self.score_days(since, until, alerts, open_from)
        return alerts[prior_count:]

    def score_days(
        self, since: date, until: date, prior_alerts: list[AlertDocument], open_from: datetime
    ) -> list[AlertDocument]:
        """Score the days from `since` up to `until`, within one week. Store risk and state; return the new alerts."""
        prior_table = build_prior_alerts(prior_alerts)
        if (signals := self.compute_and_store_signals((since, until), prior_table)) is None:
            return []
        signals, result = self.score_signals((since, until), signals, prior_table, open_from)
        alerts = self._build_documents(signals, result)
        all_alerts = pl.concat([prior_table, build_prior_alerts(alerts)])
        risk = add_state_column(result.hours, all_alerts, self.weights.false_positive_alerts)
        self.derived_store.put_by_day(
            Table.RISK, risk.select(*RISK_COLUMNS, *["status"] * bool(risk["status"].count()))
        )
        if self.on_block:
            self.on_block(ScoredBlock(signals, result, alerts))
        return alerts

    def compute_and_store_signals(self, block: Block, prior_alerts: pl.DataFrame) -> Signals | None:
        """Return the signals of `block`, or None if it has no activity. They are the same for every bundle."""
        week = Week.from_day(block[0], self.history_start)
        return compute_and_store_signals(
            self.derived_store, week, *block, self.feedback.get_exclusions(prior_alerts, week)
        )

    def score_signals(
        self, block: Block, signals: Signals, prior_alerts: pl.DataFrame, open_from: datetime
    ) -> tuple[Signals, StepResult]:
        """Run the detectors and the risk step, and store the state. Return `signals` with learner scores too."""
        (since, until), state_store = block, self.state_store or self.derived_store
        hours = add_learner_scores(self.derived_store, signals, self.bundle.detectors, self.executor.imap)
        signals, state = replace(signals, hours=hours), state_store.get_latest(Table.RISK_STATE, since)
        result = self.executor.run_step(
            RISK_STATE_SCHEMA.to_frame() if state is None else state,
            signals,
            self.bundle,
            prior_alerts,
            self.live_from,
            max(open_from, self.live_from),
            self.weights,
            inspected_hour=self.inspected_hour,
        )
        state_store.put(Table.RISK_STATE, until - DAY, result.state)
        return signals, result

    def _build_documents(self, signals: Signals, result: StepResult) -> list[AlertDocument]:
        alerts = result.alerts
        if self.inspected_hour:
            alerts = [alert for alert in result.detector_results if alert.score > 0 and alert.evidence.any()]
        alerts = sorted(alerts, key=lambda alert: (alert.hour, alert.person))
        return list(self.alert_builder.build_documents(alerts, signals, self.derived_store, self.bundle, self.on_alert))


def score_test_period(
    derived_store: DerivedStore,
    period: TrainingPeriod,
    bundle: Bundle,
    alert_builder: AlertBuilder,
    executor: Executor | None = None,
    *,
    on_alert: AlertCallback | None = None,
    on_block: Callable[[ScoredBlock], None] | None = None,
) -> tuple[list[AlertDocument], pl.DataFrame]:
    """Score all activity after `period`, and return its alerts and risk table."""
    executor = executor or EmbeddedExecutor()
    scorer = Scorer(
        derived_store, bundle, alert_builder, period.start, period.until, executor, on_alert=on_alert, on_block=on_block
    )
    alerts: list[AlertDocument] = []
    blocks = period.iter_scoring_blocks(derived_store, lambda: get_baseline_exclusions(build_prior_alerts(alerts)))
    scorer.score_blocks(blocks, alerts, period.until)
    daily_risk = [
        rows for day in derived_store.list_days(Table.RISK) if (rows := derived_store.get(Table.RISK, day)) is not None
    ]
    hours = pl.concat(daily_risk).filter(pl.col("hour") >= period.until)
    if hours.is_empty():
        raise InputError(
            f"There is no activity after {period.until:%Y-%m-%d %H:%M} to score; train until an earlier date."
        )
    alerts.sort(key=lambda alert: alert["@timestamp"])
    return alerts, build_risk_table(hours, alert_builder.names).drop("molehill.days_of_history")


def score_with_bundles(
    derived_store: DerivedStore, period: TrainingPeriod, bundles: list[Bundle], alert_builder: AlertBuilder
) -> list[pl.DataFrame]:
    """Return the `person` and `hour` of each bundle's alerts after `period`, without building documents or risk.

    The bundles share their signals, so only the first bundle's cases are excluded from baselines.
    """
    scorers = [
        Scorer(derived_store, bundle, alert_builder, period.start, period.until, state_store=MemoryStore())
        for bundle in bundles
    ]
    tables = [PRIOR_ALERT_SCHEMA.to_frame() for _ in bundles]
    for block in period.iter_scoring_blocks(derived_store, lambda: get_baseline_exclusions(tables[0])):
        if (shared_signals := scorers[0].compute_and_store_signals(block, tables[0])) is None:
            continue
        for index, scorer in enumerate(scorers):
            signals, result = scorer.score_signals(block, shared_signals, tables[index], period.until)
            rows = [
                vars(alert)
                | {
                    "since": _find_start_day(alert, signals, derived_store) if index == 0 else None,
                    "after_leaving": any(weight.kind == AFTER_LEAVING for weight in alert.weights),
                }
                for alert in result.alerts
            ]
            tables[index] = pl.concat([tables[index], pl.DataFrame(rows, PRIOR_ALERT_SCHEMA)])
    return [table.select("person", "hour") for table in tables]


def _find_start_day(alert: Alert, signals: Signals, derived_store: DerivedStore) -> date:
    """Return the UTC day on which the earliest reason of `alert` starts."""
    detector, sample = alert.detector, None
    if detector.manifest.is_learner:
        detector_input = DetectorInput.from_spec(detector.manifest, derived_store, signals)
        sample = detector_input.get_top_sample(detector.evidence, alert.row)
    return min(reason.start for reason in build_reasons(alert, signals, derived_store, sample)).astimezone(UTC).date()
