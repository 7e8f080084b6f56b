"""Indices mapped as Fleet maps a data stream, built from the field lists in ../shared/elastic/mappings."""

import csv
import json
from compression import zstd
from functools import cache

import yaml

from molehill.elastic.client import encode_index_path
from molehill.sources.flatten import flatten_events
from molehill.sources.normalize import normalize_events
from support.cluster_resources import ECS_MAPPINGS, index_events
from support.reading import PROFILES

# The nearest types of OpenSearch. A field list's other `constant_keyword` fields have no value, which it requires.
SUBSTITUTE_TYPES = {"flattened": "flat_object", "version": "keyword", "constant_keyword": "keyword"}
CONSTANT_GROUPS = ("data_stream", "event")
# Defend has one sample for each stream. These changes turn it into user activity.
ANN = {"user": {"domain": "CORP", "name": "ann"}}
DEFEND_CHANGES = {
    "endpoint.file": [ANN | {"file": {"path": "E:/a.docx", "size": 9, "Ext": {"device": {"bus_type": "Usb"}}}}],
    "endpoint.security": [ANN | {"event": {"action": "log_on"}, "process": {}}],
    "endpoint.device": [ANN | {"event": {"action": "mount"}, "volume": {"removable": True}}],
}
PARAMETERS = ("ignore_above", "index", "doc_values", "enabled", "normalizer")


def list_streams(shared):
    """Return the names of the streams that have field lists, such as `okta.system` and `endpoint.file`."""
    return sorted(path.name for path in (shared / "elastic/mappings").iterdir())


def get_dataset(shared, stream):
    return _load_yaml(shared / "elastic/mappings" / stream / "manifest.yml").get("dataset", stream)


def build_mappings(shared, stream):
    """Return the stream's mappings. Undeclared ECS fields are mapped dynamically unless its manifest forbids that."""
    directory = shared / "elastic/mappings" / stream
    template = _load_yaml(directory / "manifest.yml").get("elasticsearch", {}).get("index_template", {})
    field_lists = (_load_yaml(path) for path in sorted(directory.glob("*.yml")) if path.name != "manifest.yml")
    fields = dict(field for field_list in field_lists for field in _flatten_fields(field_list))
    constants = {"type": "logs", "dataset": get_dataset(shared, stream), "namespace": "default"}
    fields |= {f"data_stream.{name}": {"type": "constant_keyword", "value": value} for name, value in constants.items()}
    fields.setdefault("event.ingested", {"type": "date"})
    root = {}
    for name, field in sorted(fields.items()):
        _add_field(root, name, _build_field_mapping(field, _load_ecs_types(shared).get(name, "keyword")))
    return ECS_MAPPINGS | template.get("mappings", {}) | root


def create_stream_index(cluster, shared, stream, *, constants=True):
    """Create an empty index with the stream's mappings, and return its name.

    OpenSearch returns the index name as the doc value of a `constant_keyword`. With `constants=False` those fields are
    plain keywords, whose doc values are what Elasticsearch returns.
    """
    index = f"logs-{get_dataset(shared, stream)}-default"
    settings = {"number_of_replicas": 0, "mapping.total_fields.limit": 10_000, "mapping.ignore_malformed": True}
    mappings = build_mappings(shared, stream)
    for group in () if constants else CONSTANT_GROUPS:
        fields = mappings["properties"][group]["properties"]
        fields |= {name: {"type": "keyword"} for name, field in fields.items() if "value" in field}
    cluster.call_api("PUT", f"/{encode_index_path(index)}", {"settings": settings, "mappings": mappings})
    return index


def load_samples(shared, stream):
    """Return Elastic's dated sample events of the stream, with the constant fields that Elastic Agent adds."""
    dataset, mappings = get_dataset(shared, stream), build_mappings(shared, stream)
    if (path := shared / "elastic/samples" / f"{dataset}.ndjson.zst").exists():
        events = [*map(json.loads, zstd.decompress(path.read_bytes()).splitlines())]
    else:
        sample = json.loads((shared / "elastic/ecs" / dataset / "sample_event.json").read_bytes())
        events = [sample, *(sample | changes for changes in DEFEND_CHANGES.get(stream, ()))]
    events = [event for event in events if "@timestamp" in event]
    for group in CONSTANT_GROUPS:
        fields = mappings["properties"][group]["properties"]
        constants = {name: field["value"] for name, field in fields.items() if "value" in field}
        events = [event | {group: event.get(group, {}) | constants} for event in events]
    return events


def index_stream_events(cluster, shared, stream, events, *, constants=True):
    """Create the stream's index with these events in it."""
    index_events(cluster, create_stream_index(cluster, shared, stream, constants=constants), events)


def select_samples(shared, stream):
    """Return a few of the stream's samples: the first, and one of each activity that the profiles find in them."""
    events = load_samples(shared, stream)
    # An event's count passes through the normalizer unchanged, so it can carry the event's position.
    activity = normalize_events(flatten_events(events, PROFILES.fields).with_row_index("_count", 1), PROFILES).activity
    positions = {1, *activity.sort("count").unique("activity", keep="first")["count"]}
    return [events[position - 1] for position in sorted(positions)]


@cache
def _load_yaml(path):
    return yaml.load(path.read_bytes(), yaml.CSafeLoader)


@cache
def _load_ecs_types(shared):
    with (shared / "elastic/spec/ecs/fields.csv").open(encoding="utf-8") as file:
        return {row["Field"]: row["Type"] for row in csv.DictReader(file)}


def _flatten_fields(field_list, prefix=""):
    """Yield each dotted name with its declaration. Names with a wildcard are left to dynamic mapping."""
    for field in field_list:
        name = prefix + field["name"]
        if "*" not in name and field.get("type", "group" if "fields" in field else None) != "group":
            yield name, field
        yield from _flatten_fields(field.get("fields") or (), f"{name}.")


def _build_field_mapping(field, ecs_type):
    field_type = field.get("type", ecs_type)
    if field_type == "constant_keyword" and "value" in field:
        return {"type": field_type, "value": field["value"]}
    mapping = {"type": SUBSTITUTE_TYPES.get(field_type, field_type)} | {
        key: field[key] for key in PARAMETERS if key in field
    }
    if field_type in ("object", "nested", "flattened"):
        return {key: value for key, value in mapping.items() if key in ("type", "enabled")}
    if mapping["type"] == "keyword":
        mapping.setdefault("ignore_above", 1024)
    elif field_type != "wildcard":
        mapping.pop("ignore_above", None)
    if multi_fields := field.get("multi_fields"):
        mapping["fields"] = {subfield["name"]: _build_field_mapping(subfield, "keyword") for subfield in multi_fields}
    return mapping


def _add_field(parent, name, mapping):
    """Add the field below `parent`, unless one of its own parents is a leaf."""
    *groups, leaf = name.split(".")
    for group in groups:
        parent = parent.setdefault("properties", {}).setdefault(group, {})
        if parent.get("type", "object") not in ("object", "nested"):
            return
    parent.setdefault("properties", {})[leaf] = mapping
