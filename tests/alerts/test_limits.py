"""The length limits of written documents."""

import csv
import json
from datetime import UTC, datetime

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from molehill.alerts.builder import finalize_alert
from molehill.alerts.formatting import describe_context
from molehill.alerts.risk_documents import encode_risk_document
from molehill.alerts.truncation import FULL_REASON_NOTE, get_full_reason, limit_document
from molehill.config import Settings
from molehill.documents import TEXT_LIMITS, count_utf16_units, truncate_field, truncate_text
from molehill.elastic.indices import (
    ALERTS_INDEX,
    AUDIT_INDEX,
    HEALTH_INDEX,
    PEOPLE_INDEX,
    RISK_INDICES,
    get_field_mappings,
    install_cluster_components,
)
from molehill.publishing.publisher import flush_outbox
from molehill.risk.weights import Weight
from molehill.storage.data_directory import DataDirectory
from support.mappings import build_mappings, list_streams

EVENT_TIME = datetime(2026, 6, 1, 2, tzinfo=UTC)
WATCHLIST = "All evidence counts 1.25 times until 2026-07-01, since the person is on a watchlist"


def build_alert(name="ann", host="pc1", path="E:/a. B.docx", reason_count=1, weight=WATCHLIST):
    """Return an alert as 0.1.0 wrote it, with every value in full."""
    reasons = [
        {"text": f"{40 - rank} files copied to USB ({path})", "examples": [path], "hosts": [host]}
        for rank in range(reason_count)
    ]
    visits = [{"person": "bob", "name": "J. Bob", "host": host, "hour": "2026-06-01T01:00:00Z"}]
    alert = {
        "message": f"{name}: 40 files copied to USB",
        "event": {"id": "a1", "start": "2026-06-01T01:00:00Z", "end": "2026-06-01T04:00:00Z"},
        "user": {"name": name},
        "related": {"user": [name], "hosts": [host]},
        "molehill": {"person": name, "reasons": reasons, "other_hands": visits, "weights": [{"text": weight}]},
    }
    alert["event"]["reason"] = " ".join(
        [*(f"{reason['text']}." for reason in reasons), *describe_context(alert), f"{weight}."]
    )
    return alert


def list_texts(value, field=""):
    if isinstance(value, dict):
        return [text for key, child in value.items() for text in list_texts(child, f"{field}.{key}".lstrip("."))]
    if isinstance(value, list):
        return [text for item in value for text in list_texts(item, field)]
    return [(field, value)] if isinstance(value, str) else []


def assert_within_limits(limited):
    assert [
        field for field, text in list_texts(limited) if count_utf16_units(text) > TEXT_LIMITS.get(field, 1024)
    ] == []


def test_a_document_within_the_limits_is_unchanged():
    assert limit_document(build_alert()) == build_alert()


def test_a_long_reason_is_truncated_at_sentences_and_keeps_main_reason_weights_and_takeover_note():
    alert = build_alert(path="E:/" + "a. B " * 50, reason_count=6)
    limited = limit_document(alert)
    first, second, *_ = (f"{reason['text']}." for reason in alert["molehill"]["reasons"])

    assert limited["event"]["reason"] == " ".join(
        [first, second, next(describe_context(alert)), f"{WATCHLIST}.", FULL_REASON_NOTE]
    )
    assert get_full_reason(limited) == alert["event"]["reason"]
    assert limited["molehill"]["truncated"] == ["event.reason"]


def test_a_long_main_reason_and_weight_do_not_displace_the_takeover_note():
    alert = build_alert(path="word " * 400, weight="Evidence of " + "signal, " * 200)
    reason = limit_document(alert)["event"]["reason"]
    assert reason.startswith("40 files copied to USB")
    assert next(describe_context(alert)) in reason
    assert "Evidence of signal" in reason


LONG_TEXTS = st.builds(str.__mul__, st.text("a. 😀\ud800", min_size=1, max_size=4), st.sampled_from([1, 300, 20_000]))


@given(LONG_TEXTS, LONG_TEXTS, LONG_TEXTS, st.integers(1, 6))
def test_limiting_any_alert_is_within_limits_and_idempotent(name, host, path, reason_count):
    limited = limit_document(build_alert(name, host, path, reason_count))
    assert_within_limits(limited)
    assert limit_document(limited) == limited


def test_a_20_mb_host_name_gives_a_small_alert():
    assert len(json.dumps(limit_document(build_alert(host="h" * 20_000_000, path="p" * 20_000_000)))) < 50_000


def test_an_overlong_link_becomes_the_dashboard_and_an_overlong_query_is_dropped():
    alert = build_alert()
    alert["event"]["url"] = "https://kibana.example/s/hr/app/discover#/?_a=" + "x" * 5000
    alert["molehill"]["query"] = "x" * 100_001
    limited = limit_document(alert)
    assert limited["event"]["url"].startswith("https://kibana.example/s/hr/app/dashboards#/view/molehill-person?")
    assert "query" not in limited["molehill"]
    assert limited["molehill"]["truncated"] == ["event.url", "molehill.query"]


def test_a_heartbeat_s_message_and_list_of_sources_are_limited():
    sources = [f"source{number}" for number in range(20_000)]
    heartbeat = {"event": {}, "molehill": {"quiet_sources": sources}, "message": " ".join(sources)}
    limited = limit_document(heartbeat)
    assert_within_limits(limited)
    assert limited["molehill"]["quiet_sources"] == sources[:100]
    assert limited["molehill"]["truncated"] == ["message", "molehill.quiet_sources"]


def test_an_audit_document_keeps_its_subjects_detail_and_full_reason():
    reason, subjects = "HR asked for it. " + "word " * 300, [f"alert{number}" for number in range(500)]
    molehill_fields = {"subjects": subjects, "detail": {"digests": subjects}}
    limited = limit_document({"event": {"reason": reason}, "molehill": molehill_fields})
    assert limited["event"]["reason"] == f"HR asked for it. {FULL_REASON_NOTE}"
    assert get_full_reason(limited) == reason
    assert molehill_fields.items() <= limited["molehill"].items()


def test_a_finished_alert_is_limited_after_its_weights_and_keeps_its_person_key():
    person, weight = "a" * 2000, Weight("watch", 1.25, "A weight")
    finished = finalize_alert(build_alert(person, path="word " * 400), [weight])
    assert finished["molehill"].pop("person") == person
    assert_within_limits(finished)
    assert "A weight." in finished["event"]["reason"]


@pytest.mark.parametrize("dataset", ["risk", "people"])
def test_risk_and_people_documents_are_limited_as_alerts_are(dataset):
    names = ["😀" * 600, "ann"]
    columns = {
        "@timestamp": EVENT_TIME,
        "event.risk_score": 1.0,
        "molehill.state": "normal",
        "molehill.signal": "mails",
    }
    columns |= {"molehill.days_of_history": 3, "user.name": names, "user.domain": names, "molehill.person": names}
    long, short = map(json.loads, pl.DataFrame(columns).select(encode_risk_document(dataset, "bundle")).to_series())
    assert_within_limits(long)
    assert long["molehill"]["person"] == limit_document(build_alert(names[0]))["molehill"]["person"]
    assert short["user"] == {"name": "ann", "domain": "ann"}


def test_truncated_identifiers_stay_distinct():
    assert truncate_field("molehill.person", "a" * 2000) != truncate_field("molehill.person", "a" * 2001)


def test_text_is_not_truncated_inside_a_name():
    assert truncate_text("/home/ann.lee/notes", 12) == "/home/…"


def test_every_written_ecs_field_is_within_the_limit_that_elastic_maps(shared):
    def list_limits(mapping, prefix=""):
        for name, field in mapping.get("properties", {}).items():
            yield from [(prefix + name, field["ignore_above"])] if "ignore_above" in field else ()
            yield from list_limits(field, f"{prefix}{name}.")

    with (shared / "elastic/spec/ecs/fields.csv").open(encoding="utf-8") as file:
        limits = {row["Field"]: 1024 for row in csv.DictReader(file) if row["Type"] == "keyword"} | {"event.url": 2083}
    for stream in list_streams(shared):
        limits |= {
            name: min(limits[name], n) for name, n in list_limits(build_mappings(shared, stream)) if name in limits
        }
    written = {
        name
        for index in (ALERTS_INDEX, AUDIT_INDEX, HEALTH_INDEX, PEOPLE_INDEX, RISK_INDICES)
        for name in get_field_mappings(index)
    } & limits.keys()

    assert {"event.reason", "event.url", "user.name", "related.hosts"} <= written
    assert [name for name in written if len(truncate_field(name, "a" * 9000)) > limits[name]] == []


def test_an_overlong_alert_in_the_outbox_is_delivered_within_the_limits(cluster, tmp_path):
    install_cluster_components(cluster)
    data_directory = DataDirectory.from_settings(Settings.model_validate({"data_dir": str(tmp_path / "data")}))
    with data_directory.acquire_lock():
        data_directory.outbox.enqueue(ALERTS_INDEX, [build_alert(host="h" * 100_000)])
        flush_outbox(cluster, data_directory)
    assert_within_limits(cluster.call_api("GET", f"/{ALERTS_INDEX}/_doc/a1")["_source"])
