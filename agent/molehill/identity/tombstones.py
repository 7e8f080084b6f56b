"""Tombstones record who was erased, and up to when. They hold digests of accounts, never names."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import polars as pl

from molehill.activity import TIME_DTYPE
from molehill.crypto.keys import PseudonymKey, require_same_key
from molehill.elastic.client import Cluster
from molehill.errors import MolehillError
from molehill.identity.accounts import parse_account

TOMBSTONE_FILE, TOMBSTONE_FORMAT = "forgotten.json", 1
FORGET_ACTION, ERASED_PLACEHOLDER = "forget", "forgotten"
AUDIT_INDEX, MAX_SEARCH_HITS = "molehill-audit", 10_000  # the limit of one search
ACCOUNT_TARGET_ACTIVITIES = ["email_sent", "email_read", "email_rule", "privilege_use", "account_change"]


@dataclass(frozen=True)
class Tombstones:
    key: PseudonymKey | None = None
    erased_until: dict[str, datetime] = field(default_factory=dict)  # by digest

    @classmethod
    def load(cls, data_dir: Path, key: PseudonymKey | None, cluster: Cluster | None = None) -> Self:
        """Load tombstones from `data_dir` and from the cluster's audit index, as `data_dir` may be new or restored."""
        try:
            stored = json.loads((data_dir / TOMBSTONE_FILE).read_bytes())["until"]
        except FileNotFoundError, NotADirectoryError, PermissionError:  # another user may run a backtest
            stored = {}
        except ValueError, KeyError:
            if cluster is None:
                raise MolehillError(f"{data_dir / TOMBSTONE_FILE} is damaged. `molehill run` recovers it.") from None
            stored = {}
        tombstones = cls(key, {digest: datetime.fromisoformat(until) for digest, until in stored.items()})
        if cluster is None:
            return tombstones
        body = {
            "size": MAX_SEARCH_HITS,
            "sort": [{"@timestamp": {"order": "desc", "unmapped_type": "date"}}],
            "query": {"term": {"event.action": FORGET_ACTION}},
            "_source": ["molehill.detail"],
        }
        params = {"allow_partial_search_results": False}
        response = cluster.call_api(
            "POST", f"/{AUDIT_INDEX}/_search", body, params, ignore=[403, 404]
        )  # a backtest may lack access
        details = [hit["_source"]["molehill"]["detail"] for hit in response.get("hits", {}).get("hits", [])]
        for detail in details:
            require_same_key(f"{cluster.url}/{AUDIT_INDEX}", detail["key"], key)
        return tombstones.with_erasures(details)

    def with_erasures(self, details: Iterable[dict[str, Any]]) -> Self:
        """Return a copy that includes the `details` of `forget` decisions."""
        until = dict(self.erased_until)
        for detail in details:
            cutoff = datetime.fromisoformat(detail["until"])
            until |= {digest: max(cutoff, until.get(digest, cutoff)) for digest in detail["digests"]}
        return type(self)(self.key, until)

    def to_json(self) -> str:
        return json.dumps(
            {
                "format": TOMBSTONE_FORMAT,
                "until": {d: timestamp.isoformat() for d, timestamp in sorted(self.erased_until.items())},
            }
        )

    def hash_account(self, raw_account: str) -> str:
        return self._hash_text(repr(tuple(parse_account(raw_account))))

    def hash_person(self, person_key: str) -> str:
        return self._hash_text(repr(person_key))

    def is_erased_at(self, person_key: str, timestamp: datetime) -> bool:
        until = self.erased_until.get(self.hash_person(person_key))
        return until is not None and timestamp <= until

    def may_affect(self, activity: pl.DataFrame) -> bool:
        """Return True if any row of `activity` precedes the latest erasure cutoff."""
        return bool(self.erased_until) and bool((activity["time"] < max(self.erased_until.values())).any())

    def get_erasure_cutoffs(self, identified: pl.DataFrame) -> pl.Expr:
        """Return the erasure cutoff of each row's account, SID or `person`; null if none was erased."""

        def hash_clear_person(person: str) -> str:
            return self.hash_person(self.key.tokenize("person", person) if self.key else person)

        hash_functions = {"account": self.hash_account, "sid": self.hash_account, "person": hash_clear_person}
        return pl.max_horizontal(
            self._look_up_cutoffs(identified[name], hash_function) for name, hash_function in hash_functions.items()
        )

    def match_erased_rows(self, identified: pl.DataFrame) -> pl.Expr:
        """Return an expression that is true for the rows of `identified` that precede their erasure cutoff."""
        return (
            (pl.col("time") < self.get_erasure_cutoffs(identified)).fill_null(False)
            if self.may_affect(identified)
            else pl.lit(False)
        )

    def redact_targets(self, activity: pl.DataFrame, exempt: pl.Expr | None = None) -> pl.DataFrame:
        """Redact erased people in the `target` of other people's activity, except in `exempt` rows.

        The domain is retained, because it shows whether data left the organization.
        """
        if not self.may_affect(activity):
            return activity
        target = pl.col("target")
        rows = activity.with_row_index().filter(pl.col("activity").is_in(ACCOUNT_TARGET_ACTIVITIES))
        rows = rows if exempt is None else rows.filter(~exempt)
        targets = rows.drop_nulls("target").select("index", "time", target.str.split(";")).explode("target")
        targets = targets.with_columns(
            is_gone=pl.col("time") < self._look_up_cutoffs(targets["target"], self.hash_account)
        )
        redacted = (
            pl.when("is_gone").then(target.str.replace(r"^[^@]*", ERASED_PLACEHOLDER)).otherwise(target).alias("target")
        )
        changed = targets.filter(pl.col("is_gone").any().over("index")).group_by("index").agg(redacted.str.join(";"))
        if changed.is_empty():
            return activity
        return activity.with_columns(activity["target"].clone().scatter(changed["index"], changed["target"]))

    def _hash_text(self, text: str) -> str:
        secret = self.key.secret if self.key else b""
        return hashlib.blake2b(text.encode(), key=secret, digest_size=8, person=b"forgotten").hexdigest()

    def _look_up_cutoffs(self, values: pl.Series, hash_function: Callable[[str], str]) -> pl.Expr:
        distinct = values.drop_nulls().unique()
        cutoffs = pl.Series([self.erased_until.get(hash_function(value)) for value in distinct], dtype=TIME_DTYPE)
        return pl.col(values.name).replace_strict(distinct, cutoffs, default=None, return_dtype=TIME_DTYPE)
