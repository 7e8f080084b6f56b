"""The privacy filter: protected destinations and URL queries are never stored."""

import re
from dataclasses import dataclass
from functools import cached_property

import polars as pl

PROTECTED_LABEL = "protected"  # the label of a visit that `filter_activity` drops
EMAIL_ACTIVITIES = ["email_sent", "email_rule"]
TRANSFER_ACTIVITIES = {
    "dlp_match",
    "cloud_upload",
    "cloud_download",
}  # they have a destination that is not their target
PARAMETER_PATTERN = r"[^?#/\\\s]*="
AUTHORITY_PATTERN = r"(?:(?:[\w-]+\.)+[A-Za-z]{2,}|\d+(?:\.\d+){3}|localhost)(?::\d+)?"
# Only a URL has a query: in a file path, ? and # are part of a name. A URL has a scheme or starts with host/.
QUERY_PATTERN = (
    rf"(?s)^(?:(.*?://.*?)(?:\?|#{PARAMETER_PATTERN})|((?:[^/\\]*\s)?{AUTHORITY_PATTERN}/.*?)[?#]{PARAMETER_PATTERN}).*"
)
CREDENTIALS_PATTERN = r"://[^/?#\s]*@"
RELATIVE_QUERY_PATTERN = rf"(?s)[?#]{PARAMETER_PATTERN}.*"


def strip_query(text: pl.Expr) -> pl.Expr:
    """Remove the query and credentials of a URL. Any other text, such as a file path, is unchanged."""
    return text.str.replace(QUERY_PATTERN, "${1}${2}").str.replace_all(CREDENTIALS_PATTERN, "://")


def strip_query_from_text(text: str, *, is_path: bool = False) -> str:
    """Apply `strip_query` to one text. Unless it `is_path`, it may also be a relative URL such as /search?q=a."""
    if not re.search("[?#]|://", text):
        return text
    stripped = strip_query(pl.lit(text))
    return str(pl.select(stripped if is_path else stripped.str.replace(RELATIVE_QUERY_PATTERN, "")).item())


@dataclass(frozen=True)
class PrivacyFilter:
    destinations: tuple[str, ...] = ()

    def is_protected(self, target: pl.Expr) -> pl.Expr:
        """Return whether `target` is a protected site or address, or is in a protected domain, also as a URL."""
        if not self.destinations:
            return pl.lit(False)
        return target.str.contains(
            rf"(?i)(?:^(?:smtp:)?|://)(?:{self._destination_pattern})\.?(?:$|[/:?#\s])"
        ).fill_null(False)

    @cached_property
    def mention_pattern(self) -> re.Pattern[str]:
        """A pattern that matches protected destinations, with any path, in free text."""
        return re.compile(
            rf"(?i)(?:(?<![\w.+-])|(?<=%[0-9a-f]{{2}}))(?:\w+://)?(?:{self._destination_pattern})(?!\.?[\w-])(?:/[^\s,)\"]*)?"
        )

    @property
    def _destination_pattern(self) -> str:
        addresses = [pl.escape_regex(entry) for entry in self.destinations if "@" in entry]
        domains = "|".join(pl.escape_regex(entry) for entry in self.destinations if "@" not in entry)
        return "|".join(addresses + [rf"(?:[\w.+'=-]+@)?(?:[\w-]+\.)*(?:{domains})"] * bool(domains))

    def filter_activity(self, activity: pl.DataFrame) -> pl.DataFrame:
        """Remove protected destinations and URL queries from `activity`.

        Event counts are not adjusted: a count of protected events in a quiet hour could identify the person.
        """
        target = pl.col("target")
        if (is_marked := activity["detail"].eq_missing(PROTECTED_LABEL)).any():
            activity = activity.filter(~is_marked | (pl.col("activity") != "web"))
        if activity["target"].str.contains_any(["?", "#", "://"]).any():
            activity = activity.with_columns(strip_query(target))
        if not self.destinations:
            return activity
        # Keep an email's other recipients, or a copy to a protected address would hide exfiltration.
        unprotected = target.str.split(";").list.filter(~self.is_protected(pl.element())).list.join(";")
        targets = (
            activity.select(target.unique().drop_nulls())
            .with_columns(left=unprotected)
            .filter(target != pl.col("left"))
        )
        if targets.is_empty():
            return activity
        remaining = target.replace(targets["target"], targets["left"])
        is_affected = target.is_in(targets["target"].implode()).fill_null(False)
        return activity.filter(
            ~is_affected | (pl.col("activity").is_in(EMAIL_ACTIVITIES) & (remaining != ""))
        ).with_columns(remaining)
