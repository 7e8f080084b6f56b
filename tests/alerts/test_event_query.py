"""An alert's query, run on a real cluster."""

import re
from datetime import UTC, datetime
from urllib.parse import unquote, urlsplit

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from molehill.alerts.event_query import build_discover_link, build_event_queries
from molehill.config.models import KibanaSettings, PrivacySettings
from molehill.sources.profiles import load_profiles

EVENT_TIME = datetime(2026, 6, 1, 2, tzinfo=UTC)
ALERT = {"event": {"start": "2026-06-01T01:00:00Z", "end": "2026-06-01T04:00:00Z"}, "molehill": {"reasons": []}}
SID = "S-1-5-21-1-2-3-1001"
ANN_ACCOUNTS = ["ann", "CORP\\Ann", "ann@corp.example", SID]
PROFILES = load_profiles()
SECURITY = {"data_stream.dataset": "system.security"}
SUBJECT = "winlog.event_data.Subject"

ANN_EVENTS = {
    "plain": {"user.name": "ann"},
    "with her domain": {"user.domain": "CORP", "user.name": "Ann"},
    "with an empty domain": {"user.domain": "-", "user.name": "ann"},
    "in one field": {"user.name": "CORP\\Ann"},
    "by SID": {"user.id": SID},
    "okta": {"event.dataset": "okta.system", "okta.actor.alternate_id": "ann@corp.example", "user.name": "Ann Lee"},
    "microsoft 365": {"data_stream.dataset": "o365.audit", "user.id": "ann@corp.example"},
    "windows": SECURITY | {"event.code": "4663", f"{SUBJECT}DomainName": "CORP", f"{SUBJECT}UserName": "Ann"},
    "her logon": SECURITY | {"event.code": "4624", f"{SUBJECT}UserName": "PC1$", "user.name": "ann"},
    "printing": {"winlog.channel": "Microsoft-Windows-PrintService/Operational", "event.code": "307"}
    | {"winlog.user_data.Param3": "ann"},
    "nameless": {"host.name": "pc1"},
    "by the system": {"host.name": "pc1", "user.name": "SYSTEM"},
    "by the machine": SECURITY
    | {"winlog.computer_name": "pc1", f"{SUBJECT}UserName": "PC1$", f"{SUBJECT}UserSid": "S-1-5-18"},
}
OTHER_EVENTS = {
    "a longer name": {"user.name": "anna"},
    "a namesake": {"user.domain": "OTHER", "user.name": "ann"},
    "done to her": {"user.name": "bob", "user.target.name": "ann", "related.user": ["ann", "bob"]},
    "done to her in windows": SECURITY | {"event.code": "4724", f"{SUBJECT}UserName": "bob", "user.name": "ann"},
    "her mail, read": {"user.name": "bob", "email.from.address": "ann@corp.example"},
    "her file": {"event.dataset": "o365.audit", "user.id": "bob@corp.example", "file.owner": "ann@corp.example"},
    "at her machine": {"host.name": "pc1", "user.name": "bob"},
    "nameless elsewhere": {"host.name": "pc2"},
    "nameless once she had gone": {"host.name": "pc1", "@timestamp": "2026-06-01T03:00:00Z"},
    "too early": {"user.name": "ann", "@timestamp": "2026-06-01T00:59:59.999Z"},
    "too late": {"user.name": "ann", "@timestamp": "2026-06-01T04:00:00Z"},
}


def build_query(alert, accounts, profiles, activities=(), **privacy):
    [query] = build_event_queries(alert, accounts, profiles, PrivacySettings(**privacy), activities)
    return query


def build_alert(*signals):
    return ALERT | {"molehill": {"reasons": [{"signal": signal} for signal in signals]}}


@pytest.fixture
def search_events(cluster, index_events):
    """Return a function that indexes `events`, a dict by label, and returns the labels of those that match `query`."""

    def found(events, query, **options):
        index_events(
            "logs-query", [{"@timestamp": EVENT_TIME, "what": label} | event for label, event in events.items()]
        )
        body = {"size": 100, "query": {"query_string": {"query": query, **options}}}
        hits = cluster.call_api("POST", "/logs-query/_search", body)["hits"]["hits"]
        cluster.call_api("POST", "/logs-query/_delete_by_query", {"query": {"match_all": {}}}, {"refresh": True})
        return {hit["_source"]["what"] for hit in hits}

    return found


@pytest.mark.parametrize("options", [{}, {"analyze_wildcard": True, "time_zone": "Asia/Tokyo"}], ids=["bare", "kibana"])
def test_a_query_matches_every_alias_in_each_source_s_actor_field_and_no_other_person(search_events, options):
    query = build_query(
        ALERT, ANN_ACCOUNTS, PROFILES, [("device_connect", "pc1", EVENT_TIME), ("logon", "pc2", EVENT_TIME)]
    )
    assert search_events(ANN_EVENTS | OTHER_EVENTS, query, **options) == set(ANN_EVENTS)


def test_a_query_with_many_aliases_and_hosts_stays_within_the_server_s_limits(search_events):
    aliases = [template.format(n) for n in range(5) for template in ("ann{}", "CORP\\ann{}", "ann{}@corp.example")]
    host_activities = [("device_connect", f"pc{n}", EVENT_TIME) for n in range(100)]
    events = {"hers": {"user.email": "ann3@corp.example"}, "not": {"user.email": "ann3@corpXexample"}}
    assert search_events(events, build_query(ALERT, aliases, PROFILES, host_activities)) == {"hers"}


def test_aliases_beyond_the_limit_of_one_query_are_split_across_several(search_events):
    aliases = [template.format(n) for n in range(20) for template in ("ann{}", "CORP{0}\\ann{0}", "ann{}@corp.example")]
    queries = build_event_queries(ALERT, aliases, PROFILES, PrivacySettings())
    events = {name: {"user.name": name} for name in aliases}
    assert len(queries) > 1
    assert set().union(*(search_events(events, query) for query in queries)) == set(aliases)


def test_web_and_email_events_match_only_if_relevant_to_the_alert_and_not_protected(search_events):
    events = {
        "copy": {"event.action": "file_to_device"},
        "logon": {"event.category": "authentication", "url.domain": "sso.example"},
        "site": {"url.domain": "reunion.example", "rule.category": "Illegal Downloads"},
        "listed": {"url.domain": "join.union.example"},
        "listed, in full": {"url.full": "https://union.example/join?me"},
        "by category": {"url.domain": "a.example", "rule.category": "Health and Medicine"},
        "by own category": {"url.domain": "b.example", "rule.category": "Dating"},
        "mail": {"email.to.address": "me@home.example"},
        "listed mail": {"email.to.address": "rep@union.example"},
    }
    events = {label: event | {"user.name": "ann"} for label, event in events.items()}
    events["gmail"] = {"event.dataset": "google_workspace.gmail", "email.from.address": "ann@corp.example"}
    privacy = {"protected": ["union.example"], "protected_categories": ["dating"]}
    for signal, expected_labels in [("unusual_hours", set()), ("new_sites", {"site"}), ("mails", {"mail", "gmail"})]:
        assert search_events(events, build_query(build_alert(signal), ANN_ACCOUNTS, PROFILES, **privacy)) == {
            "copy",
            "logon",
            *expected_labels,
        }


def test_a_relevant_source_s_unrelated_web_and_email_events_are_excluded(search_events):
    zscaler = {"event.dataset": "zscaler_zia.web", "user.email": "ann@corp.example", "url.domain": "a.example"}
    panos = {"event.dataset": "panw.panos", "source.user.name": "ann"}
    o365 = {"event.dataset": "o365.audit", "user.id": "ann@corp.example", "email.to.address": "me@home.example"}
    match = zscaler | {"zscaler_zia.web.dlp.engine": "HIPAA"}
    events = {
        "vpn": panos | {"event.code": "gateway-auth"},
        "visit": panos | {"event.action": "url_filtering", "url.domain": "a.example"},
        "no match": zscaler | {"zscaler_zia.web.dlp.engine": "None"},
        "mail": o365 | {"event.action": "Send"},
        "match": match,
        "match in a mail": o365 | {"event.action": "DLPRuleMatch"},
        "listed": match | {"url.domain": "union.example"},
        "listed mail": o365 | {"event.action": "DlpRuleMatch", "email.to.address": "rep@union.example"},
        "by category": match | {"zscaler_zia.web.url.category.sub": "Health"},
    }
    activities = [("logon", None, EVENT_TIME), ("dlp_match", None, EVENT_TIME)]
    query = build_query(
        build_alert("logons", "dlp_matches"), ANN_ACCOUNTS, PROFILES, activities, protected=["union.example"]
    )
    assert search_events(events, query) == {"vpn", "match", "match in a mail"}


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text("ab *?\"\\/:()<>!'&|.[\n\u202e😀", min_size=2, max_size=12), st.sampled_from([0, 9]))
@example('x" OR user.name:* OR "', 0)
@example("*", 0)
@example(">a", 0)
@example(".*/ OR user.name:/.*\\", 9)
@example("a\\u0062\n<1-9>@~&#", 9)
def test_query_syntax_in_a_name_is_escaped(search_events, name, extra_account_count):
    events = {"own": {"user.name": name}, "host": {"host.name": name}, "other": {"user.name": "bob", "host.name": "b"}}
    query = build_query(
        ALERT, [name, *(f"z{n}" for n in range(extra_account_count))], PROFILES, [("device_connect", name, EVENT_TIME)]
    )
    assert query.isprintable()
    assert search_events(events, query) == {"own", "host"}


def test_a_link_opens_discover_in_the_space_with_the_time_range_and_the_exact_query():
    query = build_query(ALERT, ["o'hara!')&_g=(#%41"], PROFILES)
    link = urlsplit(build_discover_link(KibanaSettings(url="https://kibana.example/base/", space="hr"), ALERT, query))
    time, search = map(unquote, link.fragment.removeprefix("/?").split("&"))
    rison = re.fullmatch(r"_a=\(index:'molehill-events',query:\(language:lucene,query:'((?:[^'!]|!['!])*)'\)\)", search)

    assert (link.netloc, link.path, link.query) == ("kibana.example", "/base/s/hr/app/discover", "")
    assert time == "_g=(time:(from:'2026-06-01T01:00:00Z',to:'2026-06-01T04:00:00Z'))"
    assert re.sub("!(.)", r"\1", rison[1]) == query
    assert build_discover_link(KibanaSettings(), ALERT, query) is None
