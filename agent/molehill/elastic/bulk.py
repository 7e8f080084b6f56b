"""Index or delete documents in bulk, and check the result of each."""

from concurrent.futures import ThreadPoolExecutor

import polars as pl

from molehill.elastic.client import Cluster, ClusterError, Json

REQUEST_BYTES = 2_000_000  # exceeded by at most one document
REQUESTS_IN_FLIGHT = 2

# Every item keeps its status, so that its position identifies the document.
_RESPONSE_FILTER = "items.*.status,items.*.error.type,items.*.error.reason,items.*.failure_store"
_REJECTED_SCHEMA = pl.Schema({"id": pl.String, "error": pl.String})


def index_documents(
    cluster: Cluster, documents: pl.DataFrame, *, create: bool, version: int | None = None
) -> pl.DataFrame:
    """Index `documents` (index, id, json), in no set order, and return those not accepted (id, error).

    With `create`, a document whose id exists is left as it is and counts as accepted; otherwise it is replaced.
    With `version`, a replacement keeps that version. Kibana promotes each version of an alert, so pass 1 to amend one.
    If ClusterError is raised some may have been written; sending all of them again is safe.
    """
    versioning = {"version": pl.lit(version), "version_type": pl.lit("external_gte")} if version else {}
    target: dict[str, pl.Expr] = {"_index": pl.col("index"), "_id": pl.col("id"), **versioning}
    action = pl.struct(
        pl.struct(expr.alias(key) for key, expr in target.items()).alias("create" if create else "index")
    )
    lines = documents.select("id", lines=pl.concat_str(action.struct.json_encode(), pl.lit("\n"), "json", pl.lit("\n")))
    request = pl.col("lines").str.len_bytes().cast(pl.Int64).cum_sum() // REQUEST_BYTES
    requests = lines.with_columns(request=request).partition_by("request")
    with ThreadPoolExecutor(REQUESTS_IN_FLIGHT) as pool:
        rejected = pool.map(lambda batch: _send_with_retries(cluster, batch, create), requests)
        return pl.DataFrame([row for rows in rejected for row in rows], _REJECTED_SCHEMA, orient="row")


def delete_documents(cluster: Cluster, indices: str, query: Json) -> None:
    """Delete the documents that match `query`, including those written since the last refresh."""
    cluster.call_api("POST", f"/{indices}/_refresh")
    response = cluster.call_api(
        "POST", f"/{indices}/_delete_by_query", {"query": query}, {"conflicts": "proceed", "refresh": True}
    )
    if response["failures"] or response["timed_out"]:
        raise ClusterError(
            f"{cluster.url}/{indices}: delete by query failed: {response['failures'][:1] or 'it timed out'}"
        )


def _send_with_retries(cluster: Cluster, pending: pl.DataFrame, create: bool) -> list[tuple[str, str]]:
    """Send `pending`, retrying items with status 429 or 5xx. Return the (id, error) of each rejected document."""
    rejected = []

    def send_pending() -> list[tuple[str, str]]:
        """Return the transient failures, and keep only their documents in `pending`."""
        nonlocal pending
        transient_by_row = {}
        for row, item in enumerate(_post_bulk(cluster, pending)):
            status = item["status"]
            if item.get("failure_store") == "used":
                rejected.append((pending["id"][row], "the index refused it, and it went to the failure store"))
            elif status == 429 or status >= 500:
                transient_by_row[row] = pending["id"][row], _format_item_error(item)
            elif status >= 300 and not (create and status == 409):
                rejected.append((pending["id"][row], _format_item_error(item)))
        pending = pending[list(transient_by_row)]
        return list(transient_by_row.values())

    transient = cluster.retry_until(send_pending, lambda failures: not failures)
    return rejected + transient


def _format_item_error(item: Json) -> str:
    error = item.get("error", {})
    return f"{item['status']} {error.get('type')}: {error.get('reason')}"


def _post_bulk(cluster: Cluster, documents: pl.DataFrame) -> list[Json]:
    """Send one bulk request, and return one result per row of `documents`."""
    body = documents["lines"].str.join().cast(pl.Binary).item()
    items = cluster.call_api("POST", "/_bulk", body, {"filter_path": _RESPONSE_FILTER}).get("items", [])
    if len(items) != documents.height:
        raise ClusterError(f"{cluster.url} was sent {documents.height} documents but returned results for {len(items)}")
    return [outcome for item in items for outcome in item.values()]
