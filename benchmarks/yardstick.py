"""The plain pandas and scikit-learn job that an engineer would write instead of using Molehill.

    yardstick files CORPUS OUT.ndjson   hourly counts, Isolation Forest, three-in-a-row, from CERT files
    yardstick load URL INDEX [N [RUN]]  fill INDEX with the last full hour: N events (1 M) of 10,000 people,
                                        80% web proxy, in runs of RUN (20) to one site or share
    yardstick server URL INDEX          the same job for that hour: scroll, pandas, score, bulk
    yardstick fetch URL INDEX           only read six doc-value fields: the limit of event-by-event reading

URL is a test server of your own on this machine. Prints one JSON object with seconds and events/s.
Needs pandas, scikit-learn, urllib3 and zstandard.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import urllib3
from sklearn.ensemble import IsolationForest

HTTP = urllib3.PoolManager()
FIELDS = ["user.name", "event.category", "host.name", "url.domain", "http.request.bytes"]


def send_request(url, body, method="POST"):
    is_ndjson = isinstance(body, list)
    text = "".join(json.dumps(line) + "\n" for line in body) if is_ndjson else json.dumps(body)
    content_type = "application/x-ndjson" if is_ndjson else "application/json"
    reply = HTTP.request(method, url, body=text, headers={"content-type": content_type}, timeout=600)
    reply_body = json.loads(reply.data)
    if reply.status >= 300 or reply_body.get("errors"):
        sys.exit(f"{url}: {reply.status} {reply.data[:300]!r}")
    return reply_body


def scroll(url, index, body):
    page = send_request(f"{url}/{index}/_search?scroll=5m", {**body, "sort": ["_doc"]})
    while hits := page["hits"]["hits"]:
        yield from hits
        page = send_request(f"{url}/_search/scroll", {"scroll": "5m", "scroll_id": page["_scroll_id"]})


def compute_hourly_features(events):
    keys = [events["user"], events["time"].dt.floor("h")]
    counts = events.groupby([*keys, "kind"]).size().unstack(fill_value=0)
    table = counts.join(events.groupby(keys).agg(hosts=("host", "nunique"), size=("size", "sum")))
    return np.log1p(table).assign(hour=table.index.get_level_values("time").hour)


def score_files(corpus, output_path):
    parts = []
    for path in sorted(Path(corpus).glob("*.csv.zst")):
        rows = pd.read_csv(path)
        kind = path.name.split(".")[0]
        if kind == "email":
            kind = np.where(rows["to"].str.contains("@(?!dtaa.com)"), "email_out", "email_in")
        parts.append(
            pd.DataFrame(
                {
                    "time": pd.to_datetime(rows["date"], format="%m/%d/%Y %H:%M:%S"),
                    "kind": kind,
                    "user": rows["user"],
                    "host": rows["pc"],
                    "size": rows.get("size", 0),
                }
            )
        )
    events = pd.concat(parts, ignore_index=True)
    table = compute_hourly_features(events)
    is_training = table.index.get_level_values("time") < "2010-06-01"
    model = IsolationForest(contamination=0.01, random_state=0).fit(table[is_training])
    is_outlier = pd.Series(model.predict(table[~is_training]) < 0, table.index[~is_training])
    is_alert = (
        is_outlier
        & is_outlier.groupby("user").shift(1, fill_value=False)
        & is_outlier.groupby("user").shift(2, fill_value=False)
    )
    Path(output_path).write_text(
        "".join(
            json.dumps(
                {"@timestamp": (timestamp + pd.Timedelta("1h")).isoformat(), "event.kind": "alert", "user.name": user}
            )
            + "\n"
            for user, timestamp in is_alert[is_alert].index
        )
    )
    return len(events)


def load_events(url, index, events="1000000", run_length="20"):
    rng, total = np.random.default_rng(0), int(events)
    start = (int(time.time()) // 3600 - 1) * 3600
    send_request(
        f"{url}/{index}",
        {
            "settings": {"number_of_replicas": 0},
            "mappings": {
                "dynamic_templates": [{"words": {"match_mapping_type": "string", "mapping": {"type": "keyword"}}}],
                "properties": {"message": {"type": "text"}},
            },
        },
        "PUT",
    )
    for first in range(0, total, 10_000):
        lines = []
        for n in range(first, min(first + 10_000, total)):
            if n % int(run_length) == 0:  # a page view: many requests from one person to one site
                person_index = rng.integers(10_000)
                site = rng.zipf(1.3) % 5000
                kind = rng.choice(3, p=[0.8, 0.15, 0.05])
            timestamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(start + n * 3600 // total))
            event, extra = [
                (
                    {"category": ["web"], "type": ["access"], "dataset": "proxy.log"},
                    {
                        "url": {"domain": f"site{site}.example", "path": f"/assets/{n}.js"},
                        "http": {"request": {"method": "GET", "bytes": 300 + n % 900}},
                    },
                ),
                (
                    {"category": ["file"], "type": ["access"], "dataset": "files.audit"},
                    {"file": {"path": f"/share/{site}/{n % 97}.docx", "size": n % 90_000}},
                ),
                ({"category": ["authentication"], "type": ["start"], "dataset": "sso.log"}, {}),
            ][kind]
            lines += [
                {"create": {}},
                {
                    "@timestamp": timestamp,
                    "event": {**event, "kind": "event", "outcome": "success", "ingested": timestamp},
                    "user": {"name": f"person{person_index}"},
                    "host": {"name": f"pc{person_index}", "os": {"family": "windows"}},
                    "agent": {"type": "filebeat", "version": "9.1.0", "id": f"agent-{person_index}"},
                    "ecs": {"version": "8.17.0"},
                    "source": {"ip": f"198.51.100.{person_index % 250}"},
                    "message": f"person{person_index} request {n} " * 20,
                    **extra,
                },
            ]
        send_request(f"{url}/{index}/_bulk", lines)
    HTTP.request("POST", f"{url}/{index}/_refresh")
    return total


def score_index(url, index):
    rows = pd.json_normalize([hit["_source"] for hit in scroll(url, index, {"size": 1000})])
    table = compute_hourly_features(
        pd.DataFrame(
            {
                "time": pd.to_datetime(rows["@timestamp"]),
                "user": rows["user.name"],
                "host": rows["host.name"],
                "kind": rows["event.category"].str[0],
                "size": rows["http.request.bytes"].fillna(0),
            }
        )
    )
    scores = -IsolationForest(random_state=0).fit(table).score_samples(table)
    send_request(
        f"{url}/yardstick-risk/_bulk",
        [
            line
            for (user, timestamp), score in zip(table.index, scores, strict=True)
            for line in (
                {"index": {"_id": f"{user}-{timestamp}"}},
                {"@timestamp": timestamp.isoformat(), "user": {"name": user}, "score": score},
            )
        ],
    )
    return len(rows)


def fetch_fields(url, index):
    fields = [{"field": "@timestamp", "format": "epoch_millis"}, *FIELDS]
    body = {"size": 10_000, "_source": False, "stored_fields": "_none_", "docvalue_fields": fields}
    return sum(1 for _ in scroll(url, index, body))


if __name__ == "__main__":
    jobs = {"files": score_files, "load": load_events, "server": score_index, "fetch": fetch_fields}
    if len(sys.argv) < 4 or sys.argv[1] not in jobs:
        sys.exit(__doc__)
    start_time = time.perf_counter()
    event_count = jobs[sys.argv[1]](*sys.argv[2:])
    seconds = time.perf_counter() - start_time
    print(
        json.dumps(
            {"events": event_count, "seconds": round(seconds, 1), "events_per_second": round(event_count / seconds)}
        )
    )
