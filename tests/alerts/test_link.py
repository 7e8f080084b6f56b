"""An alert's link and query, on the real server and on `constant_keyword` source fields."""

import re
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote, urlsplit

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from molehill.activity import ACTIVITY_TYPES
from molehill.alerts.event_query import build_event_queries
from molehill.alerts.link import build_link
from molehill.alerts.lucene import TOKEN_PATTERN, minify_query, translate_glob
from molehill.config.models import KibanaSettings, PrivacySettings
from molehill.kibana.objects import build_saved_objects
from molehill.signals.catalog import SIGNALS
from molehill.sources.profiles import load_profiles
from molehill.times import format_timestamp
from support.mappings import get_dataset, index_stream_events, select_samples
from support.reading import normalize_documents

EVENT_TIME = datetime(2026, 6, 1, 2, tzinfo=UTC)
KIBANA = KibanaSettings(url="https://security-team.kb.europe-west1.gcp.cloud.example:9243")
PROFILES = load_profiles()
SID = "S-1-5-21-1111111111-2222222222-3333333333-1001"
ANN_ACCOUNTS = ["ann.lee", "CORP\\ann.lee", "ann.lee@corp.example", SID]
USER_PROFILE = """
datasets: ["*door*", "gate?.log", "turnstile.*"]
account: user.name
rules:
  - {when: {event.module: "*proxy"}, activity: web}
  - {activity: badge_entry}
"""


def build_alert(*signals, start=EVENT_TIME, end=EVENT_TIME + timedelta(hours=1)):
    reasons = [{"signal": signal} for signal in signals]
    return {
        "event": {"start": format_timestamp(start), "end": format_timestamp(end)},
        "molehill": {"person": "ann.lee", "reasons": reasons},
    }


def build_activity_rows(*sources_and_activities, host="pc1", inferred=False):
    activity_rows = pl.DataFrame(sources_and_activities, ["source", "activity"], orient="row")
    return activity_rows.with_columns(host=pl.lit(host), hour=EVENT_TIME, inferred=inferred)


def get_link(alert, activity_rows, accounts=ANN_ACCOUNTS, **privacy):
    return build_link(KIBANA, alert, accounts, PROFILES, PrivacySettings(**privacy), activity_rows)


def parse_query(link):
    state = unquote(urlsplit(link.url).fragment.split("&")[1])
    return re.sub("!(.)", r"\1", re.search(r"query:'((?:[^'!]|!['!])*)'\)\)$", state)[1])


def find_inner_wildcards(query):
    """Return the terms that Elasticsearch before 9.4 refuses on a constant field: any wildcard but a final `*`."""
    terms = re.split(
        r"[\s():]", TOKEN_PATTERN.sub(lambda token: " " if token[0].isupper() and " " in token[0] else "_", query)
    )
    return [term for term in terms if "?" in term or "*" in term[:-1]]


def search_ids(cluster, query, field="event.id"):
    body = {"size": 1000, "query": {"query_string": {"query": query, "analyze_wildcard": True}}}
    reply = cluster.call_api("POST", "/logs-*/_search", body, {"allow_partial_search_results": False})
    return {hit["_source"][field] for hit in reply["hits"]["hits"]}


@pytest.fixture
def user_profiles(tmp_path):
    (tmp_path / "doors.yaml").write_text(USER_PROFILE)
    return load_profiles(tmp_path)


@pytest.fixture
def index_stream(index_events):
    """index_stream(dataset, {id: event}) loads an index whose source fields are constants, as Fleet maps them."""

    def index_stream(dataset, events):
        values = {"data_stream.dataset": dataset, "event.dataset": dataset, "event.module": dataset.split(".")[0]}
        properties = {field: {"type": "constant_keyword", "value": value} for field, value in values.items()}
        documents = [{"@timestamp": EVENT_TIME, "event.id": id_} | values | event for id_, event in events.items()]
        index_events(f"logs-{dataset.lower()}", documents, {"properties": properties})

    return index_stream


def test_no_query_has_a_wildcard_other_than_a_prefix(user_profiles):
    assert find_inner_wildcards(r'\*.dataset:(*badge* OR a?b OR a.* OR "*a" OR /.*a/)') == ["*badge*", "a?b"]
    for signal in SIGNALS:
        [query] = build_event_queries(
            build_alert(signal), ANN_ACCOUNTS, user_profiles, PrivacySettings(protected=["union.example"])
        )
        assert find_inner_wildcards(query) == []


@given(st.text('aB*?./\\" -', min_size=1, max_size=8))
def test_no_pattern_becomes_a_wildcard_other_than_a_prefix(pattern):
    assert find_inner_wildcards(translate_glob(pattern)) == []


def test_dataset_patterns_match_constant_fields(cluster, index_stream, user_profiles):
    """These sources name the actor in `user.id` or only in `user.name`, unlike plain ECS."""
    index_stream("site.Badge_log", {"badge": {"user.id": "ann.lee"}})
    for dataset in ("front_door.log", "gate1.log", "turnstile.log"):
        index_stream(dataset, {dataset: {"user.name": "ann.lee", "user.domain": "SITE"}})
    index_stream("gate12.log", {"no such source": {"user.name": "ann.lee", "user.domain": "SITE"}})
    [query] = build_event_queries(build_alert("new_doors"), ANN_ACCOUNTS, user_profiles, PrivacySettings())
    assert search_ids(cluster, query) == {"badge", "front_door.log", "gate1.log", "turnstile.log"}


def test_a_link_matches_the_person_s_named_and_inferred_events_only(cluster, index_stream):
    ann = {"user.domain": "CORP", "user.name": "ann.lee"}
    index_stream("endpoint.events.file", {"copy": ann, "namesake": ann | {"user.domain": "OTHER"}})
    mounts = {"mount": {"host.name": "PC1.corp.example"}, "elsewhere": {"host.name": "pc10"}}
    index_stream("endpoint.events.device", mounts | {"colleague": {"host.name": "pc1", "user.name": "bob"}})
    index_stream("endpoint.events.process", {"unused source": ann})
    copies = build_activity_rows(("endpoint.events.file", "file_to_device"))
    activity_rows = pl.concat(
        [copies, build_activity_rows(("endpoint.events.device", "device_connect"), inferred=True)]
    )
    link = get_link(build_alert("usb_files"), activity_rows)
    assert link.is_exact
    assert search_ids(cluster, parse_query(link)) == {"copy", "mount"}


def test_a_shortened_link_matches_each_source_s_actor_but_not_the_same_name_in_another_domain(cluster, index_stream):
    logon = {"event.code": "4624", "user.domain": "CORP", "user.name": "ann.lee"}
    index_stream("system.security", {"windows": logon, "namesake": logon | {"user.domain": "OTHER"}})
    index_stream("okta.system", {"okta": {"okta.actor.alternate_id": ANN_ACCOUNTS[2]}, "bob": {"user.name": "bob"}})
    activity_rows = build_activity_rows(("system.security", "logon"), ("okta.system", "logon"))
    link = get_link(build_alert("logons"), activity_rows)
    assert not link.is_exact
    assert search_ids(cluster, parse_query(link)) == {"windows", "okta"}


@pytest.mark.parametrize(
    "accounts", [ANN_ACCOUNTS[:1], [*ANN_ACCOUNTS, "alee", "alee@corp.example"]], ids=["exact", "shortened"]
)
def test_a_link_excludes_unrelated_and_protected_events(cluster, index_events, accounts):
    events = {
        "logon": {"event.category": "authentication", "url.domain": "sso.example"},
        "site": {"url.domain": "reunion.example"},
        "listed": {"url.domain": "join.union.example"},
        "by category": {"url.domain": "a.example", "rule.category": "Health and Medicine"},
        "mail": {"email.to.address": "me@home.example"},
        "listed mail": {"email.to.address": "rep@union.example"},
    }
    index_events(
        "logs-a", [{"@timestamp": EVENT_TIME, "event.id": k, "user.name": "ann.lee"} | v for k, v in events.items()]
    )
    activity_rows = build_activity_rows(("unnamed", "logon"), ("unnamed", "web"), ("unnamed", "email_sent"))
    for signal, relevant_ids in [("logons", set()), ("new_sites", {"site"}), ("mails", {"mail"})]:
        link = get_link(build_alert(signal), activity_rows, accounts, protected=["union.example"])
        assert search_ids(cluster, parse_query(link)) == {"logon", *relevant_ids}


def test_a_link_drops_the_weakest_reasons_before_falling_back_to_the_dashboard():
    sources = [("endpoint.events.file", "file_to_device"), ("system.security", "logon"), ("zscaler_zia.web", "web")]
    link = get_link(
        build_alert("usb_files", "new_sites", "logons"), build_activity_rows(*sources), protected=["union.example"]
    )
    assert not link.is_exact
    assert "endpoint.events.file" in parse_query(link)


def test_a_link_drops_the_least_used_sources_before_falling_back_to_the_dashboard():
    sources = ["system.security"] * 3 + ["okta.system"] * 2 + ["o365.audit"]
    query = parse_query(
        get_link(build_alert("logons"), build_activity_rows(*((source, "logon") for source in sources)))
    )
    assert [source in query for source in dict.fromkeys(sources)] == [True, True, False]


def test_a_link_opens_the_person_s_dashboard_if_the_exclusions_do_not_fit():
    protected = [f"clinic{number}.example" for number in range(100)]
    link = get_link(build_alert("new_sites"), build_activity_rows(("squid.log", "web")), protected=protected)
    dashboard_id = re.search(r"/s/molehill/app/dashboards#/view/([\w-]+)\?", link.url)[1]
    assert dashboard_id in {
        saved_object["id"] for saved_object in build_saved_objects(["logs-*"]) if saved_object["type"] == "dashboard"
    }
    assert parse_query(link) == 'molehill.person:"ann.lee"'


NAMES = st.builds(str.__mul__, st.text("a\\@'é😀 ", min_size=1, max_size=5), st.sampled_from([1, 30, 1000]))
SOURCES = st.sampled_from(["system.security", "o365.audit", "panw.panos", "winlog.x", "unnamed"]) | NAMES


@settings(max_examples=20)
@given(
    st.lists(st.sampled_from(list(SIGNALS)), max_size=3),
    st.lists(NAMES, min_size=1, max_size=5),
    st.lists(st.tuples(SOURCES, st.sampled_from(list(ACTIVITY_TYPES))), min_size=1, max_size=9),
    NAMES,
)
def test_a_link_is_always_under_2000_characters(signals, accounts, sources_and_activities, name):
    alert = build_alert(*signals)
    alert["molehill"]["person"] = name
    assert (
        len(get_link(alert, build_activity_rows(*sources_and_activities, host=name, inferred=True), accounts).url)
        < 2000
    )


def test_overlong_stored_names_stay_out_of_the_query():
    alert, activity_rows = build_alert("usb_connects"), [("device_connect", "h" * 100_000, EVENT_TIME)]
    expected = build_event_queries(
        alert, ANN_ACCOUNTS, PROFILES, PrivacySettings(), [("device_connect", None, EVENT_TIME)]
    )
    assert (
        build_event_queries(alert, [*ANN_ACCOUNTS, "a" * 100_000], PROFILES, PrivacySettings(), activity_rows)
        == expected
    )


def test_minifying_preserves_phrases_and_regular_expressions():
    assert minify_query('a:"x AND NOT y" AND NOT b:/"/ AND NOT c:"z"') == 'a:"x AND NOT y" -b:/"/ -c:"z"'


def test_on_fleet_mappings_query_and_link_match_the_events_attributed_to_the_account(cluster, shared):
    signals = {activity: name for name, signal in SIGNALS.items() if len(signal.of) == 1 for activity in signal.of}
    streams = ["system.security", "okta.system", "o365.audit", "azure.signinlogs", "endpoint.file", "endpoint.security"]
    checked = set()
    for stream in streams:
        index_stream_events(cluster, shared, stream, events := select_samples(shared, stream))
        activity = normalize_documents(events).activity.filter(
            pl.col("activity").is_in(list(signals)), ~pl.col("inferred")
        )
        for activity_row in (
            activity.with_columns(hour=pl.col("time").dt.truncate("1h")).unique("activity").iter_slices(1)
        ):
            account, kind, hour, time = activity_row.select("account", "activity", "hour", "time").row(0)
            alert = build_alert(signals[kind], start=hour, end=hour + timedelta(hours=1))
            [query] = build_event_queries(alert, [account], PROFILES, PrivacySettings(), [(kind, None, hour)])
            for text in (query, parse_query(get_link(alert, activity_row, [account]))):
                assert time in {*map(datetime.fromisoformat, search_ids(cluster, text, "@timestamp"))}, (stream, kind)
            checked.add(activity_row["source"][0])
    assert checked == {get_dataset(shared, stream) for stream in streams}
