"""Score past hours again, to explain them or to raise the alerts that a false positive had masked."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from functools import cached_property

import polars as pl

from molehill.activity import TIME_DTYPE
from molehill.alerts.builder import MASKED_ALERT_REASON, build_masked_alert
from molehill.detectors.bundle import Bundle
from molehill.documents import AlertDocument, get_alert_hour
from molehill.feedback.audit import Decision
from molehill.feedback.decisions import FALSE_POSITIVE, MASKED_ALERT, Feedback, get_detail_time
from molehill.feedback.verdicts import build_verdict
from molehill.pipeline.incremental import IncrementalPipeline
from molehill.pipeline.score import list_daily_blocks
from molehill.signals.usage_profiles import FIRST_VISIT_SCHEMA, KNOWN_ENTITY_SCHEMA
from molehill.signals.windows import HOUR_SCHEMA, VISIT_SCHEMA
from molehill.storage.derived_store import CopyOnWriteStore, DerivedStore, Table
from molehill.storage.metadata import MetadataKey
from molehill.times import DAY, HOUR, iter_dates

WINDOW_TABLES = (Table.WINDOWS, Table.VISITS, Table.QUARTER_HOURS, Table.HOURS)

SCORED_HOURS_SCHEMA = pl.Schema({"person": pl.String(), "hour": TIME_DTYPE, "day": pl.Date()})


@dataclass(frozen=True)
class PointInTimeView:
    """The derived tables for rescoring `hour`, which lies in the person's local `day`."""

    pipeline: IncrementalPipeline
    hour: datetime
    day: date

    @cached_property
    def late_activity(self) -> pl.DataFrame:
        """All activity up to the end of `hour` that arrived after it, within the `late_hours` horizon."""
        end = self.hour + HOUR
        since = end - timedelta(hours=self.pipeline.settings.late_hours) - DAY
        activity = self.pipeline.data_directory.activity_store.scan(*iter_dates(since.date(), self.hour.date() + DAY))
        return activity.filter(pl.col("time") < end, pl.col("arrived") >= end).collect()

    def build_store(self, arrived_before: datetime | None = None) -> tuple[DerivedStore, date]:
        """Return a store without late events from `arrived_before` on, and the first day to rescore."""
        derived_store, first_day, hours = CopyOnWriteStore(self.pipeline.data_directory.derived_store), self.day, []
        if arrived_before:
            late = self.late_activity.filter(pl.col("arrived") >= arrived_before)
            hours = late["time"].dt.truncate("1h").unique().sort().to_list()
        if hours:
            active_hours = derived_store.read_range(Table.HOURS, hours[0].date(), hours[-1].date() + DAY, HOUR_SCHEMA)
            first_day = min([first_day, *active_hours.filter(pl.col("hour").is_in(hours))["day"].unique()])
        first_visits = self._restore_entity_tables(derived_store, first_day)
        if hours and arrived_before:
            self._reaggregate_hours(derived_store, hours, arrived_before)
        if first_visits is not None:
            for day in iter_dates(first_day - DAY, self.day + DAY * 2):
                if (visits := derived_store.get(Table.VISITS, day)) is not None:
                    derived_store.put(
                        Table.VISITS, day, visits.join(first_visits, on=["person", "signal", "place"], how="semi")
                    )
        return derived_store, first_day

    def _reaggregate_hours(self, derived_store: DerivedStore, hours: list[datetime], arrived_before: datetime) -> None:
        for table in WINDOW_TABLES:
            for day in {hour.date() for hour in hours}:
                if (rows := derived_store.get(table, day)) is not None:
                    derived_store.put(table, day, rows.filter(~pl.col("hour").is_in(hours)))
        for activity in self.pipeline.data_directory.activity_store.iter_batches(hours):
            if len(earlier_activity := activity.filter(pl.col("arrived") < arrived_before)):
                self.pipeline.aggregator.aggregate(
                    derived_store, earlier_activity, self.pipeline.data_directory.activity_store.read_registry()
                )

    def _restore_entity_tables(self, derived_store: DerivedStore, first_day: date) -> pl.DataFrame | None:
        """Substitute `firsts` for the `visits` and `known` tables, which are pruned long before retention ends.

        Return the first visits, or None if nothing was pruned.
        """
        mondays = {day - DAY * day.weekday() for day in (first_day, self.day)}
        if mondays <= set(derived_store.list_days(Table.KNOWN_ENTITIES)):
            return None
        first_visits = derived_store.read_range(
            Table.FIRST_VISITS, first_day, self.day + DAY, FIRST_VISIT_SCHEMA
        ).select(VISIT_SCHEMA.names())
        for day in iter_dates(first_day - DAY, self.day + DAY * 2):
            derived_store.put(Table.VISITS, day, first_visits.filter(pl.col("hour").dt.date() == day))
        for monday in mondays:
            derived_store.put(Table.KNOWN_ENTITIES, monday, KNOWN_ENTITY_SCHEMA.to_frame())
        return first_visits


def score_hour_by_detector(
    view: PointInTimeView, person: str, bundle: Bundle, arrived_before: datetime | None = None
) -> list[AlertDocument]:
    """Return an alert document per detector with evidence on `person` in `view.hour`, highest score first."""
    pipeline, (derived_store, first_day) = view.pipeline, view.build_store(arrived_before)
    scorer = replace(pipeline.create_scorer(bundle), derived_store=derived_store, inspected_hour=(person, view.hour))
    prior_alerts = pipeline.data_directory.state_database.get_prior_alerts(shadow=pipeline.settings.shadow)
    results = scorer.score_blocks(list_daily_blocks(first_day, view.day + DAY), prior_alerts, view.hour)
    return sorted(results, key=lambda result: -result["event"]["risk_score"])


def raise_masked_alerts(pipeline: IncrementalPipeline, bundle: Bundle, until: datetime) -> int:
    """Rescore each false-positive verdict in effect at `until` once, and return the number of new alerts."""
    state_database, alert_count = pipeline.data_directory.state_database, 0
    reviewed_ids = state_database.get_metadata(MetadataKey.REVIEWED_VERDICTS) or []
    for verdict in Feedback.load(pipeline.data_directory).get_active_decisions(FALSE_POSITIVE):
        if verdict.id in reviewed_ids or get_detail_time(verdict, "since") > until:
            continue
        if alert := next(find_masked_alerts(verdict, pipeline, bundle), None):
            event, person = alert["event"], verdict.detail["person"]
            detail = {"person": person, "alerts": [[event["id"], event["end"], event["risk_score"]]]}
            detail["since"] = verdict.detail["since"]
            Decision(
                MASKED_ALERT, [person, event["id"]], MASKED_ALERT_REASON, detail, verdict.who, id=f"u{event['id']}"
            ).record(pipeline.data_directory)
            state_database.add_alerts([alert], "shadow" if pipeline.settings.shadow else "new")
            alert_count += 1
        reviewed_ids.append(verdict.id)
        state_database.set_metadata(MetadataKey.REVIEWED_VERDICTS, reviewed_ids)
    return alert_count


def find_masked_alerts(verdict: Decision, pipeline: IncrementalPipeline, bundle: Bundle) -> Iterator[AlertDocument]:
    """Yield the alerts that would have been raised if `verdict` had applied immediately.

    Each document uses the hour's original scores, so that it is reproducible.
    """
    person, data_directory = verdict.detail["person"], pipeline.data_directory
    prior_alerts = data_directory.state_database.get_prior_alerts(shadow=pipeline.settings.shadow)
    scorer = pipeline.create_scorer(bundle)
    scorer = replace(scorer, feedback=backdate_verdicts(scorer.feedback, prior_alerts, person))
    first_alert_end = min(end for _, end, _ in verdict.detail["alerts"])
    verdict_hour = get_detail_time(verdict, "since")
    since = datetime.fromisoformat(first_alert_end)
    hours = data_directory.derived_store.read_range(
        Table.RISK, since.date() - DAY, verdict_hour.date() + DAY * 2, SCORED_HOURS_SCHEMA
    )
    for day in (
        hours.filter(pl.col("hour").is_between(since, verdict_hour, "left"), person=person)["day"].unique().sort()
    ):
        derived_store, _ = PointInTimeView(pipeline, verdict_hour, day).build_store()
        for candidate in replace(scorer, derived_store=derived_store).score_days(day, day + DAY, prior_alerts, since):
            molehill_fields, hour = candidate["molehill"], get_alert_hour(candidate)
            if (molehill_fields["person"], molehill_fields["sequence"]) == (person, 1) and hour < verdict_hour:
                detector_results = score_hour_by_detector(PointInTimeView(pipeline, hour, day), person, bundle)
                alert = next((result for result in detector_results if result["rule"] == candidate["rule"]), candidate)
                yield build_masked_alert(alert)


def backdate_verdicts(feedback: Feedback, prior_alerts: list[AlertDocument], person: str) -> Feedback:
    """Return `feedback` plus a verdict for each false-positive alert of `person`, effective from the alert's hour.

    Their `score` is 100, so that no further evidence from the same signals can alert.
    """
    false_positive_ids = {
        dismissed_id
        for verdict in feedback.get_active_decisions(FALSE_POSITIVE)
        for dismissed_id, _, _ in verdict.detail["alerts"]
    }
    person_alerts = [
        alert
        for alert in prior_alerts
        if alert["event"]["id"] in false_positive_ids and alert["molehill"]["person"] == person
    ]
    backdated = [
        build_verdict(alert, prior_alerts, FALSE_POSITIVE, MASKED_ALERT_REASON, get_alert_hour(alert))
        for alert in person_alerts
    ]
    backdated = [replace(verdict, detail=verdict.detail | {"score": 100.0}) for verdict in backdated]
    return replace(feedback, decisions=[*feedback.decisions, *backdated])
