"""One dataset, in which each person shows one effect of a verdict, a list entry or a leaving date."""

import json
import pickle
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from molehill.config import Settings
from molehill.evaluation.dataset import prepare_dataset
from molehill.feedback.decisions import Feedback
from molehill.feedback.verdicts import record_verdict, undo_decision
from molehill.feedback.watchlists import ListEntryRequest
from molehill.feedback.weights import build_weights
from molehill.pipeline.incremental import collect_labels
from molehill.pipeline.score import Scorer, build_prior_alerts, score_test_period
from molehill.pipeline.signal_tables import compute_and_store_signals
from molehill.pipeline.spark import SparkExecutor
from molehill.pipeline.train import train_bundle
from molehill.risk import step
from molehill.risk.decay import ALERT, WATCH
from molehill.risk.evidence import EvidenceState
from molehill.risk.leaver_rule import AFTER_LEAVING, LEAVER_RULE
from molehill.risk.weights import AppliedWeights, build_proportional_scorer, build_signal_mask
from molehill.signals.baseline import EXCLUSION_SCHEMA, expand_excluded_days
from molehill.signals.catalog import SIGNALS
from molehill.signals.periods import Week
from molehill.storage.data_directory import DataDirectory
from molehill.storage.derived_store import CopyOnWriteStore, Table
from molehill.times import DAY
from support.event_builder import START, EventBuilder

LIVE_DAY, VERDICT_DAY, END_DAY = 42, 46, 63
USB_SIGNALS = [name for name, signal in SIGNALS.items() if signal.family == "device"]
REPEATS, DELETES, NO_VERDICT, TRUE_POSITIVE, REOPENED = "p1", "p2", "p3", "p4", "p5"
SUPPRESSED, UNWEIGHTED, EXPIRES, UNDONE, BACKS_UP, WATCHED = "p6", "p7", "p8", "p9", "p10", "p11"
ACTIVE_LEAVER = "p12"
INACTIVE_LEAVER = "p13"
REHIRED = "p14"
PACIFIC_LEAVER = "p15"
EXFILTRATING_LEAVER = "p16"
DECLARED_LEAVER = "p17"
BRUTE_FORCED, NEW_DUTY = "p18", "p19"


def get_time(day, hour=0):
    return START + timedelta(days=day, hours=hour)


def build_events():
    builder = EventBuilder(END_DAY)

    def copy_to_usb(person, day, hour=11):
        builder.add_events(person, day, hour, "device_connect", 12)
        builder.add_events(person, day, hour, "file_to_device", 300, file_path="E:/plans.docx")

    def add_sabotage(person, day):
        builder.add_events(person, day, 11, "file_delete", 600, file_path="/team/plan.docx")
        builder.add_events(person, day, 11, "audit_clear", 3)

    for person in (REPEATS, DELETES, NO_VERDICT, TRUE_POSITIVE, REOPENED):
        copy_to_usb(person, LIVE_DAY + 1)
    copy_to_usb(REPEATS, LIVE_DAY + 8)
    add_sabotage(DELETES, LIVE_DAY + 9)
    add_sabotage(NO_VERDICT, LIVE_DAY + 10)
    for day, person in enumerate([SUPPRESSED, UNWEIGHTED, UNDONE, BACKS_UP], LIVE_DAY + 14):
        copy_to_usb(person, day)
    copy_to_usb(EXPIRES, LIVE_DAY + 7)
    copy_to_usb(EXPIRES, LIVE_DAY + 18)
    copy_to_usb(SUPPRESSED, LIVE_DAY + 18)
    add_sabotage(SUPPRESSED, LIVE_DAY + 18)
    copy_to_usb(WATCHED, LIVE_DAY + 9)
    copy_to_usb(EXFILTRATING_LEAVER, LIVE_DAY + 10)
    builder.remove_events(INACTIVE_LEAVER, LIVE_DAY + 5)
    for action in ("logon_failed", "logoff", "email_sent"):
        builder.add_events(INACTIVE_LEAVER, LIVE_DAY + 7, 10, action)
    builder.remove_events(BRUTE_FORCED, LIVE_DAY + 5)
    builder.add_events(BRUTE_FORCED, LIVE_DAY + 7, 10, "logon_failed", 900)
    builder.add_events(BRUTE_FORCED, LIVE_DAY + 7, 10, "email_sent", 900)
    builder.add_events(BRUTE_FORCED, LIVE_DAY + 8, 10, "logon")
    for day in builder.list_weekdays(LIVE_DAY):
        builder.add_events(NEW_DUTY, day, 11, "file_delete", 12, file_path="/team/old.docx")
    builder.remove_events(REHIRED, LIVE_DAY + 5, LIVE_DAY + 14)
    builder.remove_events(PACIFIC_LEAVER, LIVE_DAY + 5)
    builder.add_events(PACIFIC_LEAVER, LIVE_DAY + 5, 1, "logon")  # the evening before, in Los Angeles
    return builder


def write_people_directory(path):
    friday, later = get_time(LIVE_DAY + 4).date(), get_time(LIVE_DAY + 30).date()
    rows = [
        *(f"{person},clerk,,{friday}," for person in (ACTIVE_LEAVER, INACTIVE_LEAVER, REHIRED, BRUTE_FORCED)),
        f"{REHIRED},clerk,,,{get_time(LIVE_DAY + 14).date()}",
        f"{PACIFIC_LEAVER},clerk,America/Los_Angeles,{friday},",
        f"{EXFILTRATING_LEAVER},clerk,,{later},",
        f"{UNWEIGHTED},clerk,,2040-01-01,",
        f"{BACKS_UP},Backup,,,",
    ]
    path.write_text("\n".join(["account,role,time_zone,leaving_date,valid_from", *rows]))
    return path


@pytest.fixture(scope="module")
def scored_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("weights")
    pl.DataFrame(build_events().rows, infer_schema_length=None).write_parquet(directory / "events.parquet")
    settings = Settings(
        data_dir=directory / "data", people={"directory": {"path": write_people_directory(directory / "people.csv")}}
    )
    (data_directory := DataDirectory.from_settings(settings)).initialize()
    with prepare_dataset([directory / "events.parquet"], get_time(LIVE_DAY), directory / "out", settings) as dataset:
        training_period, alert_builder = dataset.get_training_period(get_time(LIVE_DAY)), dataset.alert_builder
        bundle = train_bundle(dataset.derived_store, training_period, settings, EXCLUSION_SCHEMA.to_frame())
        organization = alert_builder.organization
        data_directory.activity_store.write_registry(dataset.registry)

        def score_days(since, until, derived_store, alerts, days=7, **options):
            scorer = Scorer(
                derived_store,
                bundle,
                alert_builder,
                training_period.start,
                training_period.until,
                feedback=Feedback.load(data_directory),
                **options,
            )
            for first, end in training_period.list_blocks(
                derived_store, get_time(since).date(), get_time(until).date()
            ):
                for day in range(0, (end - first).days, days):
                    block = first + DAY * day, min(end, first + DAY * (day + days))
                    alerts = alerts + scorer.score_days(*block, alerts, training_period.until)
            risk = pl.concat(derived_store.get(Table.RISK, day) for day in derived_store.list_days(Table.RISK))
            return SimpleNamespace(alerts=alerts, risk=risk.sort("person", "hour"))

        def build_list_request(person=None, signals=(), group=None, until=None):
            return ListEntryRequest(person, group, list(signals), None, until, "Ann's private note")

        now = get_time(VERDICT_DAY)
        before = score_days(LIVE_DAY, VERDICT_DAY, derived_store := CopyOnWriteStore(dataset.derived_store), [])
        data_directory.state_database.add_alerts(before.alerts, "passed")
        verdicts = {
            p: record_verdict(data_directory, organization, p, "False Positive", "a backup", now)
            for p in (REPEATS, DELETES, REOPENED)
        }
        record_verdict(data_directory, organization, NEW_DUTY, "benign_positive", "a new duty", now)
        record_verdict(data_directory, organization, TRUE_POSITIVE, "true-positive", "admitted", now)
        undo_decision(data_directory, organization, verdicts[REOPENED].id, "it was no backup", get_time(LIVE_DAY + 7))
        build_list_request(SUPPRESSED, USB_SIGNALS).add_suppression(data_directory, organization, now)
        build_list_request(EXPIRES, until=get_time(LIVE_DAY + 7, 12)).add_suppression(data_directory, organization, now)
        undo_decision(
            data_directory,
            organization,
            build_list_request(UNDONE).add_suppression(data_directory, organization, now).id,
            "a mistake",
            get_time(LIVE_DAY + 14),
        )
        build_list_request(group="backup", signals=USB_SIGNALS).add_suppression(data_directory, organization, now)
        for _ in range(3):
            build_list_request(WATCHED).add_to_watchlist(data_directory, organization, now)
        build_list_request(DECLARED_LEAVER).add_to_watchlist(
            data_directory, organization, now, get_time(LIVE_DAY + 8).date()
        )

        after = score_days(VERDICT_DAY, END_DAY, derived_store, before.alerts)
        yield SimpleNamespace(
            **vars(after),
            get_person_alerts=lambda person: [alert for alert in after.alerts if alert["molehill"]["person"] == person],
            before=before,
            feedback=Feedback.load(data_directory),
            training_period=training_period,
            bundle=bundle,
            derived_store=dataset.derived_store,
            weights=build_weights(Feedback.load(data_directory), organization),
            rescore=lambda alerts=(), **options: score_days(
                LIVE_DAY, END_DAY, CopyOnWriteStore(dataset.derived_store), list(alerts), **options
            ),
            get_backtest_alerts=lambda: score_test_period(
                CopyOnWriteStore(dataset.derived_store), training_period, bundle, alert_builder
            )[0],
        )


def get_case_start_days(scored_run, person):
    """Return the start day of each of the cases of `person`, relative to LIVE_DAY."""
    first_alerts = build_prior_alerts(scored_run.get_person_alerts(person)).filter(sequence=1)
    return [(hour - get_time(LIVE_DAY)).days for hour in first_alerts["hour"]]


def get_alert_weights(alert):
    return [(weight["kind"], weight["factor"]) for weight in alert["molehill"].get("weights", [])]


def get_last_risk_row(scored_run, person, day):
    return scored_run.risk.filter(person=person, day=get_time(day).date()).row(-1, named=True)


def test_a_false_positive_ends_the_case_and_its_risk_and_a_repeat_raises_no_alert(scored_run):
    assert get_last_risk_row(scored_run, NO_VERDICT, VERDICT_DAY)["state"] == "alert"
    assert get_last_risk_row(scored_run, REPEATS, VERDICT_DAY)["state"] == "normal"
    assert get_case_start_days(scored_run, REPEATS) == [1]
    assert get_last_risk_row(scored_run, REPEATS, LIVE_DAY + 8)["risk"] < WATCH


def test_a_new_duty_dismissed_by_a_verdict_does_not_accumulate_into_another_alert(scored_run):
    assert scored_run.get_person_alerts(NEW_DUTY) == [
        alert for alert in scored_run.before.alerts if alert["user"]["name"] == NEW_DUTY
    ]


def test_after_a_false_positive_other_signals_open_a_new_case(scored_run):
    assert (get_case_start_days(scored_run, DELETES), get_case_start_days(scored_run, NO_VERDICT)) == ([1, 9], [1])


def test_undoing_a_verdict_restores_the_case_and_its_risk(scored_run):
    assert get_last_risk_row(scored_run, REOPENED, LIVE_DAY + 4)["risk"] < WATCH
    reopened, control = (get_last_risk_row(scored_run, person, LIVE_DAY + 7) for person in (REOPENED, TRUE_POSITIVE))
    assert reopened["state"] == "alert"
    assert reopened["risk"] == pytest.approx(control["risk"], abs=2)
    assert get_case_start_days(scored_run, REOPENED) == [1]


def test_baselines_include_a_false_positive_again_and_exclude_a_true_positive_for_longer(scored_run):
    def get_excluded_people(day, week=None):
        days = expand_excluded_days(
            scored_run.feedback.get_exclusions(build_prior_alerts(scored_run.before.alerts), week)
        )
        return set(days.filter(day=get_time(day).date())["person"])

    assert get_excluded_people(LIVE_DAY + 1) == {NO_VERDICT, TRUE_POSITIVE, REOPENED}
    assert get_excluded_people(LIVE_DAY + 50) == {TRUE_POSITIVE}
    assert REPEATS in get_excluded_people(
        LIVE_DAY + 1, Week.from_day(get_time(LIVE_DAY).date(), scored_run.training_period.start)
    ), "as it was known then"


def test_a_true_positive_is_the_label_that_a_supervised_detector_needs(scored_run):
    [(person, start, end, _)] = collect_labels(Settings(detectors=["xgboost"]), scored_run.feedback).rows()
    assert person == TRUE_POSITIVE
    assert start <= get_time(LIVE_DAY + 1, 11) < end < get_time(LIVE_DAY + 2)


def test_a_suppression_applies_only_to_its_person_or_group_and_its_signals(scored_run):
    assert [get_case_start_days(scored_run, person) for person in (SUPPRESSED, BACKS_UP, UNWEIGHTED)] == [
        [18],
        [],
        [15],
    ]
    [alert] = scored_run.get_person_alerts(SUPPRESSED)
    assert get_alert_weights(alert) == [("suppress", 0)]
    assert {reason["signal"] for reason in alert["molehill"]["reasons"]}.isdisjoint(USB_SIGNALS)


def test_suppressed_activity_does_not_alert_on_expiry_but_activity_after_expiry_or_undo_does(scored_run):
    assert (get_case_start_days(scored_run, EXPIRES), get_case_start_days(scored_run, UNDONE)) == ([18], [16])


def test_weights_do_not_stack_and_an_alert_lists_them_without_the_analysts_note(scored_run):
    watched, leaver, unweighted = (
        scored_run.get_person_alerts(person)[0] for person in (WATCHED, EXFILTRATING_LEAVER, UNWEIGHTED)
    )
    assert [get_alert_weights(alert) for alert in (watched, leaver, unweighted)] == [
        [("watch", 1.25)],
        [("leaver", 1.5)],
        [],
    ]
    assert "counts 1.5 times" in leaver["event"]["reason"]
    assert "private note" not in json.dumps(scored_run.alerts)


def test_use_of_an_account_after_the_leaving_date_alerts_immediately_and_only_once(scored_run):
    for person, first_hour_ends in [
        (ACTIVE_LEAVER, get_time(LIVE_DAY + 7, 10)),
        (DECLARED_LEAVER, get_time(LIVE_DAY + 9, 10)),
    ]:
        [alert] = scored_run.get_person_alerts(person)
        assert (alert["rule"]["name"], alert["@timestamp"]) == (AFTER_LEAVING, f"{first_hour_ends:%FT%TZ}")
        assert "after the leaving date" in alert["message"]
        assert sum(reason["share"] for reason in alert["molehill"]["reasons"]) == pytest.approx(75)


def test_unattended_events_a_rehire_and_a_local_last_evening_do_not_trigger_the_leaver_rule(scored_run):
    alerts = [
        alert for person in (INACTIVE_LEAVER, REHIRED, PACIFIC_LEAVER) for alert in scored_run.get_person_alerts(person)
    ]
    assert AFTER_LEAVING not in [kind for alert in alerts for kind, _ in get_alert_weights(alert)]


def test_an_alert_on_failed_logons_does_not_mask_a_later_successful_logon(scored_run):
    assert get_case_start_days(scored_run, BRUTE_FORCED) == [7, 8]
    assert [get_alert_weights(alert) for alert in scored_run.get_person_alerts(BRUTE_FORCED)] == [
        [],
        [(AFTER_LEAVING, 1)],
    ]


def test_a_backtest_applies_leaving_dates_from_the_people_directory(scored_run):
    assert [
        alert["user"]["name"] for alert in scored_run.get_backtest_alerts() if alert["rule"]["name"] == AFTER_LEAVING
    ] == [
        ACTIVE_LEAVER,
        BRUTE_FORCED,
    ]


def test_rescoring_day_by_day_is_idempotent(scored_run):
    rescored = scored_run.rescore(scored_run.alerts, days=1)
    assert rescored.alerts == scored_run.alerts
    assert rescored.risk.equals(scored_run.risk)


class InProcessSparkExecutor(SparkExecutor):
    """Splits the step into buckets as on Spark, but runs the tasks in this process."""

    parallelism = 2

    def __init__(self):
        pass

    def map(self, function, items, description):
        return [function(item) for item in items]


def test_bucketed_spark_scoring_applies_the_same_weights(scored_run):
    assert scored_run.rescore(executor=InProcessSparkExecutor()).alerts == scored_run.alerts
    assert pickle.loads(pickle.dumps(LEAVER_RULE)).calibration(np.ones((1, 1), np.float32)) == [75]


def test_a_suppression_weights_accumulated_evidence_and_stops_further_accumulation(scored_run):
    [drift] = [detector for detector in scored_run.bundle.detectors if detector.manifest.half_life_days][:1]
    derived_store = CopyOnWriteStore(scored_run.derived_store)
    week = Week.from_day(get_time(LIVE_DAY + 14).date(), scored_run.training_period.start)
    signals = compute_and_store_signals(
        derived_store, week, get_time(LIVE_DAY + 14).date(), get_time(LIVE_DAY + 15).date(), EXCLUSION_SCHEMA.to_frame()
    )
    days, is_person = signals.hours.filter("first").with_row_index("who"), signals.hours["person"] == SUPPRESSED
    person_index, usb = days.filter(person=SUPPRESSED)["who"].item(), build_signal_mask(USB_SIGNALS)

    def score_with_prior_evidence(applied_weights):
        state = EvidenceState.create_empty(len(days), len(SIGNALS))
        state.evidence[person_index, usb], state.day[:] = 50, days["day"].to_physical()[0]
        scores = step.score_evidence_detector(
            drift, signals, state, days, np.zeros(len(is_person), bool), applied_weights
        ).score
        return scores[is_person.to_numpy()].max(), state.evidence[person_index, usb].max()

    unweighted = score_with_prior_evidence(None)
    weighted = score_with_prior_evidence(AppliedWeights.from_weights(scored_run.weights, signals.hours))
    assert weighted[0] < WATCH < ALERT < unweighted[0]
    assert weighted[1] <= 50 < unweighted[1]


def test_a_learners_score_scales_with_the_weights_on_its_evidence():
    evidence, scores = np.array([[9, 1], [1, 9], [0, 0]], np.float32), np.array([100, 99, 40], np.float32)
    compute_scores = build_proportional_scorer(evidence, scores)
    suppressed, watched = compute_scores(evidence * np.float32([0, 1])), compute_scores(evidence * np.float32(1.25))
    assert (suppressed >= ALERT).tolist() == [False, True, False]
    assert watched[1] > 99
    assert compute_scores(evidence).tolist() == scores.tolist()
