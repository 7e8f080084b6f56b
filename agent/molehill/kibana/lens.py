"""Convert a chart in objects.yaml to the attributes of a Lens panel."""

from molehill.elastic.client import Json

LAYER_ID = "layer"
TOP_TERM_COUNT = 10


def build_kql_query(spec: Json) -> Json:
    return {"language": "kuery", "query": spec.get("query", "")}


def build_view_reference(spec: Json, name: str) -> Json:
    return {"type": "index-pattern", "id": f"molehill-{spec['view']}", "name": name}


def build_lens_attributes(chart: Json) -> Json:
    groups = {f"by{index}": _build_bucket_column(field) for index, field in enumerate(chart.get("by", []))}
    metrics = {
        f"show{index}": _build_metric_column(label, *metric.split())
        for index, (label, metric) in enumerate(chart["show"].items())
    }
    layer = {"columnOrder": [*groups, *metrics], "columns": groups | metrics, "incompleteColumns": {}}
    visualization_type, visualization = _build_visualization(chart["chart"], list(groups), list(metrics))
    return {
        "title": chart["title"],
        "type": "lens",
        "visualizationType": visualization_type,
        "references": [build_view_reference(chart, f"indexpattern-datasource-layer-{LAYER_ID}")],
        "state": {
            "adHocDataViews": {},
            "datasourceStates": {"formBased": {"layers": {LAYER_ID: layer}}},
            "filters": [],
            "internalReferences": [],
            "query": build_kql_query(chart),
            "visualization": visualization,
        },
    }


def _build_bucket_column(field: str) -> Json:
    column = {"label": field, "customLabel": True, "isBucketed": True, "sourceField": field}
    if field == "@timestamp":
        # Empty rows are kept, so that a gap in the data is visible.
        params: Json = {"interval": "auto", "includeEmptyRows": True, "dropPartials": False}
        return column | {"operationType": "date_histogram", "dataType": "date", "scale": "interval", "params": params}
    params = {
        "size": TOP_TERM_COUNT,
        "orderBy": {"type": "column", "columnId": "show0"},
        "orderDirection": "desc",
        "otherBucket": False,
        "missingBucket": False,
        "parentFormat": {"id": "terms"},
    }
    return column | {"operationType": "terms", "dataType": "string", "scale": "ordinal", "params": params}


def _build_metric_column(label: str, operation: str, field: str = "___records___") -> Json:
    return {
        "label": label,
        "customLabel": True,
        "isBucketed": False,
        "sourceField": field,
        "operationType": operation,
        "dataType": "number",
        "scale": "ratio",
        "params": {"emptyAsNull": False},
    }


def _build_visualization(chart_type: str, groups: list[str], metrics: list[str]) -> tuple[str, Json]:
    layer: Json = {"layerId": LAYER_ID, "layerType": "data"}
    if chart_type == "metric":
        return "lnsMetric", layer | {"metricAccessor": metrics[0]}
    if chart_type == "table":
        return "lnsDatatable", layer | {"columns": [{"columnId": column} for column in groups + metrics]}
    layer |= {"seriesType": chart_type, "accessors": metrics}
    layer |= dict(zip(("xAccessor", "splitAccessor"), groups, strict=False))
    legend = {"isVisible": True, "position": "right"}
    return "lnsXY", {"layers": [layer], "legend": legend, "preferredSeriesType": chart_type, "valueLabels": "hide"}
