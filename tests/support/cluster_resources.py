"""Indexing of test data, and cleanup of the test server."""

from contextlib import contextmanager

import orjson

from molehill.elastic.client import encode_index_path

# As Elastic's integrations map ECS: strings are keywords, and only the named fields are dates.
ECS_MAPPINGS = {
    "date_detection": False,
    "dynamic_templates": [
        {"strings": {"match_mapping_type": "string", "mapping": {"type": "keyword", "ignore_above": 1024}}}
    ],
    "properties": {"@timestamp": {"type": "date"}, "event": {"properties": {"ingested": {"type": "date"}}}},
}


def index_events(cluster, index, events, mappings=None):
    """Index `events` into an index or data stream, and refresh it. `mappings` overrides keys of ECS_MAPPINGS."""
    path = f"/{encode_index_path(index)}"
    if "error" in cluster.call_api("GET", f"{path}/_settings", ignore=[404]):
        overrides = mappings or {}
        merged = ECS_MAPPINGS | overrides | {"properties": ECS_MAPPINGS["properties"] | overrides.get("properties", {})}
        cluster.call_api("PUT", path, {"settings": {"number_of_replicas": 0}, "mappings": merged})
    lines = [b'{"create":{}}\n' + orjson.dumps(event) + b"\n" for event in events]
    for start in range(0, len(lines), 10_000):
        body = b"".join(lines[start : start + 10_000])
        errors = cluster.call_api("POST", f"{path}/_bulk", body, {"filter_path": "items.*.error"}, retry=False)
        assert not errors, errors["items"][0]
    cluster.call_api("POST", f"{path}/_refresh")


def list_resource_paths(cluster):
    """Return the API paths of all data streams, indices, templates and pipelines, in a valid deletion order."""
    resolved = cluster.call_api("GET", "/_resolve/index/*")
    templates = cluster.call_api("GET", "/_index_template", params={"filter_path": "*.name"}, ignore=[404])
    return [
        *(f"/_data_stream/{encode_index_path(stream['name'])}" for stream in resolved["data_streams"]),
        *(f"/{encode_index_path(index['name'])}" for index in resolved["indices"] if "data_stream" not in index),
        *(
            f"/_index_template/{encode_index_path(template['name'])}"
            for template in templates.get("index_templates", [])
        ),
        *(
            f"/_ingest/pipeline/{encode_index_path(name)}"
            for name in cluster.call_api("GET", "/_ingest/pipeline", ignore=[404])
        ),
    ]


def is_user_resource(path):
    """Return whether `path` names user data or a Molehill resource, rather than a server's built-in resource."""
    name = path.rpartition("/")[2]
    is_data = not path.startswith(("/_index_template/", "/_ingest/")) and not name.startswith(".")
    return is_data or name.startswith("molehill")


@contextmanager
def cleanup_cluster(cluster):
    """On exit, delete every resource created inside the block, except the server's system indices."""
    existing_paths = set(list_resource_paths(cluster))
    try:
        yield
    finally:
        for path in list_resource_paths(cluster):
            if path not in existing_paths and "/." not in path:
                cluster.call_api("DELETE", path, ignore=[404])
