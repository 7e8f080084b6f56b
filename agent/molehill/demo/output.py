"""Write the demo's events to a directory, or load them into a cluster."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
import yaml

from molehill.atomic_write import atomic_write, write_private_text
from molehill.config.models import DirectorySettings, PeopleSettings
from molehill.demo.generator import DemoDataset
from molehill.demo.population import DOMAIN
from molehill.detectors.labels import Incident
from molehill.elastic.bulk import index_documents
from molehill.elastic.client import Cluster, ClusterError, encode_index_path, is_replica_setting_refused
from molehill.errors import InputError, MolehillError

EVENTS_FILE = "events.parquet"
DIRECTORY_FILE = "directory.csv"
CONFIG_FILE = "molehill.yaml"
MARKER_FILE = ".molehill-demo"

# With a second hyphen, Elasticsearch's own template for logs-*-* would require a data stream.
DEMO_INDEX = "logs-molehill_demo"
INDEX_MARKER = {"made_by": "molehill demo", "version": 1}
BATCH_SIZE = 100_000  # events


def create_demo_directory(output_directory: Path) -> None:
    """Create `output_directory`. The demo's file names are common, so existing files need `MARKER_FILE` beside them."""
    existing = [name for name in (EVENTS_FILE, DIRECTORY_FILE, CONFIG_FILE) if (output_directory / name).exists()]
    if existing and not (output_directory / MARKER_FILE).exists():
        raise InputError(
            f"{output_directory / existing[0]} was not written by the demo; choose another directory with --out"
        )
    try:
        output_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private_text(output_directory / MARKER_FILE, "")
    except OSError as error:
        raise InputError(f"cannot write to the directory {output_directory}: {error.strerror}") from None


def write_dataset(output_directory: Path, chunks: Iterable[DemoDataset]) -> list[Incident]:
    """Write the events and the people directory, one chunk at a time, and return the incidents."""
    directories, incidents, writer = [], [], None
    with atomic_write(output_directory / EVENTS_FILE) as temp_path, ExitStack() as stack:
        for chunk in chunks:
            table = chunk.events.to_arrow()
            writer = writer or stack.enter_context(pq.ParquetWriter(temp_path, table.schema))
            writer.write_table(table)
            directories.append(chunk.directory)
            incidents += chunk.incidents
    write_private_text(output_directory / DIRECTORY_FILE, pl.concat(directories).write_csv())
    return incidents


def build_people_config(output_directory: Path) -> PeopleSettings:
    return PeopleSettings(
        domains=[DOMAIN], directory=DirectorySettings(path=output_directory.resolve() / DIRECTORY_FILE)
    )


def write_config(output_directory: Path, url: str, data_dir: str) -> Path:
    config = {
        "elasticsearch": {"url": url},
        "indices": [DEMO_INDEX],
        "data_dir": str(output_directory.resolve() / data_dir),
        "people": build_people_config(output_directory).model_dump(mode="json", exclude_unset=True),
    }
    write_private_text(output_directory / CONFIG_FILE, yaml.safe_dump(config, sort_keys=False))
    return output_directory / CONFIG_FILE


def serialize_events(events: pl.DataFrame) -> pl.Series:
    """Return one NDJSON line per event, with `event.ingested` one to five seconds after `@timestamp`."""
    lag = pl.duration(milliseconds=1000 + pl.col("@timestamp").dt.epoch("ms") % 4000)
    events = events.with_columns((pl.col("@timestamp") + lag).alias("event.ingested"))
    events = events.with_columns(pl.col(pl.Datetime).dt.to_string("%Y-%m-%dT%H:%M:%S%.3fZ"))
    lines = [pl.DataFrame(schema={"row": pl.UInt32, "json": pl.String})]
    # Polars encodes nulls explicitly, so group events by their non-null fields and encode only those.
    for _, group in events.with_row_index("row").group_by(pl.col(events.columns).is_null().name.prefix("no ")):
        fields = [name for name in events.columns if not group[name].has_nulls()]
        lines.append(group.select("row", json=_build_nested_struct(fields).struct.json_encode()))
    return pl.concat(lines).sort("row")["json"]


def index_demo_events(cluster: Cluster, events: pl.DataFrame, index: str = DEMO_INDEX) -> None:
    """Add `events` to `index` and refresh it. Events whose id is already indexed are not overwritten."""
    if not _has_demo_index(cluster, index):
        _create_index(cluster, index)
    for batch in events.iter_slices(BATCH_SIZE):
        rejected = index_documents(
            cluster, batch.select(index=pl.lit(index), id="event.id", json=serialize_events(batch)), create=True
        )
        if rejected.height:
            raise MolehillError(f"{index} rejected {rejected.height} events, the first with {rejected['error'][0]}")
    cluster.call_api("POST", f"/{encode_index_path(index)}/_refresh")


def delete_demo_index(cluster: Cluster, index: str = DEMO_INDEX) -> None:
    """Delete `index` if it exists. Raise `InputError` if `index_demo_events` did not create it."""
    if _has_demo_index(cluster, index):
        cluster.call_api("DELETE", f"/{encode_index_path(index)}", ignore=[404])


def _create_index(cluster: Cluster, index: str) -> None:
    keywords = {"match_mapping_type": "string", "mapping": {"type": "keyword"}}
    dates = {name: {"type": "date"} for name in ("@timestamp", "event.ingested")}
    mappings = {"_meta": INDEX_MARKER, "dynamic_templates": [{"keywords": keywords}], "properties": dates}
    body = {"mappings": {**mappings, "date_detection": False}}
    try:
        cluster.call_api("PUT", f"/{encode_index_path(index)}", {**body, "settings": {"auto_expand_replicas": "0-1"}})
    except ClusterError as error:
        if not is_replica_setting_refused(error):
            raise
        cluster.call_api("PUT", f"/{encode_index_path(index)}", body)


def _has_demo_index(cluster: Cluster, index: str) -> bool:
    """Return whether `index` exists. Raise `InputError` if it exists without `INDEX_MARKER`."""
    response = cluster.call_api("GET", f"/{encode_index_path(index)}/_mapping", ignore=[404])
    if response.get("status") == 404:
        return False
    if response.get(index, {}).get("mappings", {}).get("_meta") != INDEX_MARKER:
        raise InputError(f"{index} on {cluster.url} was not made by the demo, so it is left untouched")
    return True


def _build_nested_struct(fields: Iterable[str], prefix: str = "") -> pl.Expr:
    """Return a struct expression that nests the dotted column names in `fields`."""
    children = defaultdict(list)
    for field in fields:
        head, _, tail = field.partition(".")
        children[head].append(tail)
    return pl.struct(
        (pl.col(prefix + head) if tails == [""] else _build_nested_struct(tails, f"{prefix}{head}.")).alias(head)
        for head, tails in children.items()
    )
