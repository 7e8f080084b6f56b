"""Install the rules and saved objects in Kibana, or write them to files for manual import."""

from collections.abc import Iterable
from pathlib import Path

import orjson

from molehill.elastic.client import Json
from molehill.errors import MolehillError
from molehill.kibana.client import RULES_PATH, KibanaSpace
from molehill.kibana.objects import build_saved_objects
from molehill.kibana.rules import build_rules

_TYPE_LABELS = {"index-pattern": "data view", "search": "saved search", "dashboard": "dashboard"}

ALERT_TAGS_SETTING = "securitySolution:alertTags"
KIBANA_ALERT_TAGS = ["Duplicate", "False Positive", "Further investigation required"]  # the setting's default
VERDICT_TAGS = ["False Positive", "Benign Positive", "True Positive"]


def describe_saved_object(saved_object: Json) -> str:
    return f"{_TYPE_LABELS[saved_object['type']]} {saved_object['id']}"


def list_kibana_components(sources: list[str]) -> list[str]:
    """Return a label for each component that `install_kibana_components` creates."""
    return [
        *(f'rule "{rule["name"]}"' for rule in build_rules().values()),
        *map(describe_saved_object, build_saved_objects(sources)),
    ]


def install_kibana_components(space: KibanaSpace, sources: list[str]) -> None:
    """Create or update the space, rules and saved objects. Idempotent. Rules go first: alert delivery needs them."""
    if not space.exists():
        body = {"id": space.id, "name": space.id.capitalize(), "description": "Molehill's alerts, for its analysts"}
        space.call_api("POST", "/api/spaces/space", body, ignore=[409])
    for rule in build_rules().values():
        if space.get_rule(rule["rule_id"]):
            # An import would remove the notifications and exceptions that people have added to it.
            space.call_api("PATCH", space.path + RULES_PATH, rule)
        else:
            # The import route would first install Elastic's prebuilt rules package, which can take minutes.
            space.create_rule(rule)
    response = space.import_ndjson("/api/saved_objects/_import", _encode_ndjson(build_saved_objects(sources)))
    if remapped_ids := [item["id"] for item in response.get("successResults", []) if "destinationId" in item]:
        raise MolehillError(
            f"Kibana gave new ids to {', '.join(remapped_ids)}, since another space holds them, "
            "so the links in alerts would "
            f"not work. Set kibana.space to that space, or delete Molehill's rules and saved objects there and its "
            f"saved objects in {space.id}, and run `molehill setup` again."
        )
    _add_verdict_tags(space)


def write_import_files(output_directory: Path, sources: list[str], space: str) -> str:
    """Write the rules and saved objects to `output_directory`, and return instructions for importing them."""
    output_directory.mkdir(parents=True, exist_ok=True)
    (rules_file := output_directory / "rules.ndjson").write_bytes(_encode_ndjson(build_rules().values()))
    (objects_file := output_directory / "saved-objects.ndjson").write_bytes(
        _encode_ndjson(build_saved_objects(sources))
    )
    return (
        "No alert reaches Elastic Security until these files are imported. Set kibana.url and run `molehill setup` "
        "again, or in Kibana:\n"
        f"  1. Under Stack Management, Spaces, create a space with the identifier {space}, and enter it.\n"
        f"  2. Under Security, Rules, Detection rules, import {rules_file}\n"
        f"  3. Under Stack Management, Saved Objects, import {objects_file}\n"
        '     with "Check for existing objects", not as new objects with random IDs.\n'
        "Then run `molehill check --end-to-end`."
    )


def _add_verdict_tags(space: KibanaSpace) -> None:
    """Before Kibana 9.2 only a tag can carry a verdict. The setting may be locked, and serverless lacks the route."""
    path, unavailable = f"{space.path}/api/kibana/settings", [400, 403, 404]
    settings = space.call_api("GET", path, ignore=unavailable).get("settings")
    if settings is None:
        return
    tags = settings.get(ALERT_TAGS_SETTING, {}).get("userValue") or KIBANA_ALERT_TAGS
    if missing_tags := [tag for tag in VERDICT_TAGS if tag not in tags]:
        space.call_api("POST", path, {"changes": {ALERT_TAGS_SETTING: [*tags, *missing_tags]}}, ignore=unavailable)


def _encode_ndjson(objects: Iterable[Json]) -> bytes:
    return b"".join(orjson.dumps(item) + b"\n" for item in objects)
