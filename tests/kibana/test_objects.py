"""The rules and saved objects, as files."""

import json
import re

import jsonschema
import pytest

from molehill.cli.app import PANEL_BY_COMMAND
from molehill.elastic.indices import get_field_mappings
from molehill.kibana.objects import build_saved_objects
from molehill.kibana.rules import build_rules
from molehill.signals.catalog import SIGNALS

OBJECTS = build_saved_objects(["logs-*", "-logs-noise"])
VIEWS = {
    saved_object["id"]: saved_object["attributes"]
    for saved_object in OBJECTS
    if saved_object["type"] == "index-pattern"
}
DASHBOARDS = [saved_object for saved_object in OBJECTS if saved_object["type"] == "dashboard"]


def decode_nested_json(value):
    """Return `value` with the JSON strings that Kibana stores under `*JSON` keys parsed."""
    if isinstance(value, dict):
        return {
            k: decode_nested_json(json.loads(v) if k.endswith("JSON") and isinstance(v, str) else v)
            for k, v in value.items()
        }
    return [decode_nested_json(item) for item in value] if isinstance(value, list) else value


def iter_leaves(value, path=()):
    """Yield the path and value of each scalar. Layer and column ids are arbitrary, so they become `*`."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from iter_leaves(item, (*path, "*" if path[-1:] in [("layers",), ("columns",)] else key))
    elif isinstance(value, list):
        for item in value:
            yield from iter_leaves(item, (*path, "[]"))
    else:
        yield path, value


def get_panels(dashboard):
    return decode_nested_json(dashboard)["attributes"]["panelsJSON"]


def iter_used_fields(value):
    for path, leaf in iter_leaves(value):
        if re.search(r"\b(sourceField|fieldName|field|(columns|field_names|sort)( \[\])+)$", " ".join(path)):
            if leaf != "desc":
                yield leaf
        elif path[-1] == "query":
            yield from re.findall(r"(\w+\.[\w.]+)(?::| ==)", leaf)


@pytest.mark.parametrize("version", ["8.19", "9.2"])
def test_the_rules_conform_to_elastics_schemas(shared, version):
    schema = json.loads((shared / f"elastic/spec/rules/{version}.query.json").read_text())
    for rule in build_rules().values():
        # There is only the schema of query rules. An ES|QL rule has the same keys, less `index`.
        assert ("index" in rule) == (rule["type"] == "query")
        jsonschema.validate(rule | {"type": "query"}, schema)


def test_the_rule_maps_exactly_the_techniques_of_the_signals():
    techniques = [technique for threat in build_rules()["alerts"]["threat"] for technique in threat["technique"]]
    mapped = {entry["id"] for technique in techniques for entry in [technique, *technique["subtechnique"]]}
    signal_techniques = {signal.attack for signal in SIGNALS.values()}
    assert mapped == signal_techniques | {id_.partition(".")[0] for id_ in signal_techniques}


def test_rules_use_only_mapped_fields():
    for rule in build_rules().values():
        [index] = rule.get("index") or re.findall(r"FROM (\S+)", rule["query"])
        used = {*iter_used_fields(rule), rule["timestamp_override"], rule.get("rule_name_override", "message")}
        assert len(used) > 3
        assert used <= get_field_mappings(index).keys()


def test_guides_name_commands_that_exist_and_no_text_is_a_template():
    text = json.dumps([build_rules(), OBJECTS])
    assert {"explain", "verdict"} <= set(re.findall(r"`molehill (\w+)", text)) <= set(PANEL_BY_COMMAND)
    assert not re.search(r"\{\{|!\{", text)


def test_the_views_that_links_rely_on_have_fixed_ids():
    events = VIEWS["molehill-events"]
    assert (events["title"], events["timeFieldName"]) == ("logs-*,-logs-noise", "@timestamp")
    assert VIEWS["molehill-alerts"]["title"] == "molehill-alerts"


def test_every_reference_and_link_resolves():
    known = {(saved_object["type"], saved_object["id"]) for saved_object in OBJECTS}
    assert len(known) == len(OBJECTS)
    assert {(ref["type"], ref["id"]) for saved_object in OBJECTS for ref in saved_object["references"]} <= known
    assert {("dashboard", id_) for id_ in re.findall(r"#/view/([\w-]+)", json.dumps(OBJECTS))} <= known
    for dashboard in DASHBOARDS:
        controls = decode_nested_json(dashboard)["attributes"].get("controlGroupInput", {}).get("panelsJSON", {})
        expected = [f"controlGroup_{id_}:optionsListDataView" for id_ in controls]
        for panel in get_panels(dashboard):
            if panel["type"] == "search":
                expected.append(f"{panel['panelIndex']}:{panel['panelRefName']}")
            elif panel["type"] == "lens":
                state = panel["embeddableConfig"]["attributes"]["state"]
                [(id_, layer)] = state["datasourceStates"]["formBased"]["layers"].items()
                expected.append(f"{panel['panelIndex']}:indexpattern-datasource-layer-{id_}")
                plotted_columns = {
                    leaf for path, leaf in iter_leaves(state) if re.search("ccessor|columnId", "".join(path[-2:]))
                }
                assert plotted_columns == set(layer["columnOrder"]) == set(layer["columns"])
        assert sorted(expected) == sorted(ref["name"] for ref in dashboard["references"])


def test_searches_panels_and_controls_use_only_mapped_fields():
    consumers = [
        (decode_nested_json(saved_object), saved_object["references"][0])
        for saved_object in OBJECTS
        if saved_object["type"] == "search"
    ]
    for dashboard in DASHBOARDS:
        charts = [panel["embeddableConfig"]["attributes"] for panel in get_panels(dashboard) if panel["type"] == "lens"]
        consumers += [(chart, chart["references"][0]) for chart in charts]
        if control := decode_nested_json(dashboard)["attributes"].get("controlGroupInput"):
            consumers += [(control, ref) for ref in dashboard["references"] if ref["type"] == "index-pattern"]
    for consumer, view in consumers:
        assert (
            set()
            < set(iter_used_fields(consumer))
            <= {*get_field_mappings(VIEWS[view["id"]]["title"]), "___records___"}
        )


def test_nested_json_is_stored_as_strings():
    for dashboard in DASHBOARDS:
        assert {type(dashboard["attributes"][key]) for key in ("panelsJSON", "optionsJSON")} == {str}
    assert all(isinstance(leaf, str) for path, leaf in iter_leaves(OBJECTS) if "searchSourceJSON" in path)


def test_dashboards_and_searches_have_only_the_keys_and_types_of_elastics_exports(shared):
    def iter_shapes(saved):
        """Yield (path, type) pairs. A panel's paths start with its type, so only like charts are compared."""
        saved = decode_nested_json(saved)
        for panel in saved["attributes"].pop("panelsJSON", []):
            kind = panel["embeddableConfig"].get("attributes", {}).get("visualizationType", panel["type"])
            for path, leaf in iter_leaves(panel):
                yield (kind if "visualization" in path else panel["type"], *path), type(leaf)
        yield from (((saved["type"], *path), type(leaf)) for path, leaf in iter_leaves(saved))

    examples = [json.loads(file.read_text()) for file in (shared / "elastic/spec/kibana").glob("*/*.json")]
    known = {shape for example in examples for shape in iter_shapes(example)}
    actual = {
        shape
        for saved_object in OBJECTS
        if saved_object["type"] != "index-pattern"
        for shape in iter_shapes(saved_object)
    }
    # The examples have no control, no stored time range, and their searches come from before 8.8.
    exempt_keys = {"controlGroupInput", "timeFrom", "timeTo", "typeMigrationVersion"}
    assert {shape for shape in actual - known if not exempt_keys.intersection(shape[0])} == set()
    versions = {(example["coreMigrationVersion"], example.get("typeMigrationVersion")) for example in examples}
    assert {
        (saved_object["coreMigrationVersion"], saved_object["typeMigrationVersion"]) for saved_object in DASHBOARDS
    } <= versions
