"""Convert objects.yaml to saved objects in the format of Kibana 8.9, since an import only migrates forward."""

import json

from molehill.elastic.client import Json
from molehill.kibana.lens import build_kql_query, build_lens_attributes, build_view_reference
from molehill.kibana.rules import load_packaged_yaml

CORE_VERSION = "8.8.0"
TYPE_VERSIONS = {"index-pattern": "8.0.0", "search": "8.0.0", "dashboard": "8.9.0"}
GRID_WIDTH = 48

_INDEX_REFERENCE = "kibanaSavedObjectMeta.searchSourceJSON.index"


def build_saved_objects(sources: list[str]) -> list[Json]:
    specs = load_packaged_yaml("objects")
    return [
        *(_build_data_view(id_, {"index": ",".join(sources)} | view) for id_, view in specs["views"].items()),
        *(_build_saved_search(id_, search) for id_, search in specs["searches"].items()),
        *(_build_dashboard(id_, dashboard) for id_, dashboard in specs["dashboards"].items()),
    ]


def _build_saved_object(object_type: str, id_: str, attributes: Json, references: list[Json]) -> Json:
    return {
        "type": object_type,
        "id": f"molehill-{id_}",
        "attributes": attributes,
        "references": references,
        "coreMigrationVersion": CORE_VERSION,
        "typeMigrationVersion": TYPE_VERSIONS[object_type],
    }


def _build_data_view(id_: str, view: Json) -> Json:
    links = {field: {"id": "url", "params": {"labelTemplate": label}} for field, label in view.get("links", {}).items()}
    attributes = {"name": view["name"], "title": view["index"], "fieldFormatMap": json.dumps(links)}
    time_field = {} if view.get("timeless") else {"timeFieldName": "@timestamp"}
    # There is no risk index before the first run.
    return _build_saved_object("index-pattern", id_, attributes | time_field | {"allowNoIndex": True}, [])


def _build_saved_search(id_: str, search: Json) -> Json:
    source = {"query": build_kql_query(search), "filter": [], "indexRefName": _INDEX_REFERENCE}
    attributes = {
        "title": search["title"],
        "description": "",
        "columns": search["columns"],
        "sort": [[search["sort"], "desc"]],
        "kibanaSavedObjectMeta": {"searchSourceJSON": json.dumps(source)},
    }
    return _build_saved_object("search", id_, attributes, [build_view_reference(search, _INDEX_REFERENCE)])


def _build_dashboard(id_: str, dashboard: Json) -> Json:
    panels: list[Json] = []
    references, top = [], 0
    for row in dashboard["rows"]:
        width = GRID_WIDTH // len(row["panels"])
        for column, panel in enumerate(row["panels"]):
            index = str(len(panels) + 1)
            content, panel_references = _build_panel(index, panel)
            grid = {"i": index, "x": column * width, "y": top, "w": width, "h": row["height"]}
            panels.append(content | {"panelIndex": index, "gridData": grid, "version": TYPE_VERSIONS["dashboard"]})
            references += [reference | {"name": f"{index}:{reference['name']}"} for reference in panel_references]
        top += row["height"]
    attributes = {
        "title": f"Molehill: {dashboard['title']}",
        "description": dashboard["description"],
        "version": 1,
        "panelsJSON": json.dumps(panels),
        "optionsJSON": json.dumps({"useMargins": True, "hidePanelTitles": False}),
        "kibanaSavedObjectMeta": {"searchSourceJSON": json.dumps({"query": build_kql_query({}), "filter": []})},
        "timeRestore": True,
        "timeFrom": dashboard["since"],
        "timeTo": "now",
    }
    if control_spec := dashboard.get("choose"):
        attributes["controlGroupInput"] = _build_control_group(control_spec)
        references.append(build_view_reference(control_spec, "controlGroup_choice:optionsListDataView"))
    return _build_saved_object("dashboard", id_, attributes, references)


def _build_panel(index: str, panel: Json) -> tuple[Json, list[Json]]:
    """Return the content of `panel` and its references to other saved objects."""
    if "text" in panel:
        markdown = {
            "type": "markdown",
            "title": "",
            "params": {"markdown": panel["text"], "fontSize": 12, "openLinksInNewTab": False},
            "uiState": {},
            "data": {"aggs": [], "searchSource": {"query": build_kql_query({}), "filter": []}},
        }
        return {"type": "visualization", "embeddableConfig": {"savedVis": markdown, "enhancements": {}}}, []
    if "search" in panel:
        reference = {"type": "search", "id": f"molehill-{panel['search']}", "name": f"panel_{index}"}
        content = {"type": "search", "panelRefName": reference["name"], "embeddableConfig": {"enhancements": {}}}
        return content, [reference]
    chart = build_lens_attributes(panel)
    content = {"type": "lens", "title": panel["title"], "embeddableConfig": {"attributes": chart, "enhancements": {}}}
    return content, chart["references"]


def _build_control_group(control_spec: Json) -> Json:
    """Return an options-list control. It applies a filter, so a name cannot inject syntax into a link or query."""
    options = {"id": "choice", "title": control_spec["title"], "fieldName": control_spec["field"], "singleSelect": True}
    control = {"type": "optionsListControl", "order": 0, "grow": False, "width": "large", "explicitInput": options}
    ignored = dict.fromkeys(("ignoreFilters", "ignoreQuery", "ignoreTimerange", "ignoreValidations"), False)
    return {
        "controlStyle": "oneLine",
        "chainingSystem": "HIERARCHICAL",
        "panelsJSON": json.dumps({"choice": control}),
        "ignoreParentSettingsJSON": json.dumps(ignored),
    }
