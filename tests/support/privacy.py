"""Events with distinctive account names, and helpers that search everything that Molehill has stored for them."""

import io
import json
import re
import shutil
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest import mock

import polars as pl
import structlog
from typer.main import get_command

from molehill.cli.app import app
from molehill.elastic.bulk import index_documents
from support.event_builder import EventBuilder

LIVE_DAY, DAYS = 30, 32
INSIDER, VICTIM, BYSTANDER = "quillon.vexley", "zephyrine.marlowe", "wyndham.p2"
OPERATOR = "ottoline"
KEY = "5e" * 32
PEOPLE = {"domains": ["corp.example"]}


def substitute_names(text):
    return re.sub(r"\bp(\d+)\b", lambda match: {"0": INSIDER, "1": VICTIM}.get(match[1], f"wyndham.{match[0]}"), text)


def build_takeover_events():
    """Return events in which INSIDER logs on to VICTIM's host and then exfiltrates data under both accounts."""
    builder = EventBuilder(DAYS)
    builder.rows = [row for row in builder.rows if int(row["user.name"][1:]) < 10]
    for day in builder.list_weekdays(0):
        builder.add_events(
            "p2", day, 10, "email_sent", email_to_address="p0@corp.example", email_from_address="p2@corp.example"
        )
        builder.add_events("p2", day, 10, "web", url_domain="news.example")
    builder.add_events("p0", LIVE_DAY, 1, "logon", host_name="pc-p1")
    for person, hour in (("p0", 2), ("p1", 3)):
        builder.add_exfiltration(person, LIVE_DAY, hour, files=300)
        builder.add_events(person, LIVE_DAY, hour, "print", 80, file_path=f"/home/{person}/plans.docx")
        for number in range(30):
            builder.add_events(person, LIVE_DAY, hour, "file_access", file_path=f"/home/{person}/{number}/plans.docx")
            builder.add_events(person, LIVE_DAY, hour, "email_sent", email_to_address=f"{person}@home{number}.example")
    builder.rows = [
        {key: substitute_names(value) if isinstance(value, str) else value for key, value in row.items()}
        for row in builder.rows
    ]
    return builder


def read_stored_files(directory):
    """Return each file's name and raw content in lower case, by relative path. Parquet files are also decoded."""
    texts = {}
    for path in filter(lambda path: path.is_file(), directory.rglob("*")):
        content = path.read_bytes()
        decoded = pl.read_parquet(content).write_json() if content.startswith(b"PAR1") else ""
        texts[str(path.relative_to(directory))] = f"{path.name} {content.decode('latin-1')} {decoded}".lower()
    return texts


def fetch_all_hits(cluster):
    """Return the search hit of every document in `molehill-*`."""
    cluster.call_api("POST", "/molehill-*/_refresh")
    hits = cluster.call_api("POST", "/molehill-*/_search", {"size": 10_000})["hits"]["hits"]
    assert len(hits) < 10_000
    return hits


def read_all_stored_data(agent):
    """Return the lower-case text of every file in the data directory and of every document in `molehill-*`."""
    documents = {f"{hit['_index']}/{hit['_id']}": json.dumps(hit).lower() for hit in fetch_all_hits(agent.cluster)}
    return read_stored_files(agent.settings.data_dir) | documents


@contextmanager
def isolate_agent(agent, data_directory):
    """Yield `agent` on a copy of its data in `data_directory`. On exit, restore the `molehill-*` indices."""
    cluster = agent.cluster
    shutil.copytree(agent.settings.data_dir, data_directory)
    mappings, hits = cluster.call_api("GET", "/molehill-*/_mapping"), fetch_all_hits(cluster)
    try:
        yield agent.with_settings(data_dir=data_directory)
    finally:
        # Recreating an index resets its documents' versions, which overwriting them would raise.
        cluster.call_api("DELETE", "/" + ",".join(cluster.call_api("GET", "/molehill-*/_mapping")))
        for index, body in mappings.items():
            cluster.call_api("PUT", f"/{index}", body)
        rows = [{"index": hit["_index"], "id": hit["_id"], "json": json.dumps(hit["_source"])} for hit in hits]
        assert index_documents(cluster, pl.DataFrame(rows), create=False).is_empty()
        cluster.call_api("POST", "/molehill-*/_refresh")


def find_mentions(texts, *terms):
    """Return the keys of `texts` whose text contains any of `terms`."""
    return [location for location, text in texts.items() if any(term in text for term in terms)]


@dataclass
class CliHarness:
    """Runs commands in this process, and accumulates their printed and logged text in `output`."""

    settings: object
    output: str = ""

    def __call__(self, *arguments):
        with self.capture_output() as stdout, mock.patch("molehill.config.load_settings", lambda _: self.settings):
            get_command(app).main([*map(str, arguments)], standalone_mode=False)
        return stdout.getvalue()

    @contextmanager
    def capture_output(self):
        stdout = io.TextIOWrapper(io.BytesIO(), write_through=True)
        stderr = io.StringIO()
        logging_config = structlog.get_config()
        stdout.getvalue = lambda: stdout.buffer.getvalue().decode()
        try:
            with redirect_stdout(stdout), redirect_stderr(stderr), mock.patch.dict("os.environ", SUDO_USER=OPERATOR):
                yield stdout
        finally:
            structlog.configure(**logging_config)
            self.output += stdout.getvalue() + stderr.getvalue()
