"""Format amounts, counts and times for alerts and pages."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from markupsafe import Markup

from molehill.documents import AlertDocument, truncate_name
from molehill.signals.catalog import Signal
from molehill.times import HOUR

# These reorder or hide the text around them, so that "report\u202efdp.exe" would read as a PDF.
INVISIBLE_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069]")

TRAIT_CAVEAT = "The score also weighs the person's"
COMPROMISE_CAVEAT = "The account may be in other hands:"


def format_amount(signal: Signal, observed: float) -> str:
    if signal.measure == "bytes":
        return f"{format_size(observed)} {signal.plural_label}"
    return f"{observed:,.0f} {signal.singular_label if observed == 1 else signal.plural_label}"


def format_daily_mean(signal: Signal, rate: float) -> str:
    if not rate:
        return "none"
    if signal.measure == "bytes":
        return f"{format_size(rate)} a day"
    if rate < 0.001:
        return "almost none"
    return f"{rate:,.0f} a day" if rate >= 10 else f"{rate:.{2 if rate >= 1 else 1}g} a day"


def format_size(byte_count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if byte_count < 999.5:
            return f"{byte_count:.3g} {unit}"
        byte_count /= 1000
    return f"{byte_count:,.1f} TB"


def format_time_range(start: datetime, end: datetime, zone: ZoneInfo) -> str:
    """Format a range within one local day in 24-hour time. Around a DST change, both times get their UTC offset."""
    start, end = start.astimezone(zone), end.astimezone(zone)
    start_text, end_text = f"{start:%H:%M}", f"{end:%H:%M}"
    if end_text == "00:00" and end.date() > start.date():
        end_text = "24:00"
    if start.utcoffset() != end.utcoffset() or is_ambiguous_time(start) or is_ambiguous_time(end):
        start_text, end_text = f"{start_text} (UTC{start:%:z})", f"{end_text} (UTC{end:%:z})"
    return f"between {start_text} and {end_text} {zone.key} on {start:%Y-%m-%d}"


def is_ambiguous_time(local_time: datetime) -> bool:
    """Return whether `local_time` occurs twice because daylight saving time ends."""
    return local_time.replace(fold=0).utcoffset() != local_time.replace(fold=1).utcoffset()


def format_count(number: int, singular: str, plural: str = "") -> str:
    """Return `number` followed by `singular` or `plural`, which defaults to `singular` plus "s"."""
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"


def format_rate(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:.2g}"


def format_percent(part: int, total: int) -> str:
    """Format `part` as a percentage of `total`, rounded down so that 100% means all."""
    return f"{1000 * part // max(total, 1) / 10:g}%"


def format_date(timestamp: datetime) -> str:
    timestamp = timestamp.astimezone(UTC)
    return f"{timestamp.day} {timestamp:%b %Y}"


def format_local_time(timestamp: datetime, zone: str) -> str:
    timestamp = timestamp.astimezone(ZoneInfo(zone))
    offset = f" (UTC{timestamp:%:z})" if is_ambiguous_time(timestamp) else ""
    return f"{timestamp:%a} {timestamp.day} {timestamp:%b %Y, %H:%M}{offset} {zone}"


def format_duration(duration: timedelta) -> str:
    hours = abs(duration) / timedelta(hours=1)
    if hours < 1:
        return "under an hour"
    return format_count(round(hours), "hour") if hours < 48 else format_count(round(hours / 24), "day")


def escape_invisible_characters(value: object) -> object:
    """Replace control and bidirectional characters in a plain string with their escape sequences."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return INVISIBLE_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", value)
    return value


def describe_context(alert: AlertDocument) -> Iterator[str]:
    """Yield the sentences of `event.reason` that describe the context fields of `alert`."""
    molehill_fields, zone = alert["molehill"], ZoneInfo(alert["event"].get("timezone") or "UTC")
    for logon in molehill_fields.get("other_hands", ()):
        hour = datetime.fromisoformat(logon["hour"])
        visitor, host, owner = map(truncate_name, (logon["name"], logon["host"], alert["user"]["name"]))
        yield (
            f"{COMPROMISE_CAVEAT} {visitor} signed in on {host}, {owner}'s own machine, "
            f"{format_time_range(hour, hour + HOUR, zone)}."
        )
    if hosts := sorted({host for reason in molehill_fields["reasons"] for host in reason.get("hosts", ())}):
        yield f"Done on {', '.join(map(truncate_name, hosts))}."
    for novelty in molehill_fields.get("new", ()):
        omitted_count = novelty["count"] - len(novelty["names"])
        names = ", ".join(map(truncate_name, novelty["names"]))
        yield f"New {novelty['kind']}: {names}{f' and {omitted_count:,} more' if omitted_count else ''}."
    coverage_gaps = molehill_fields.get("blind", {})
    if coverage_gaps.get("quiet"):
        yield f"Logs that were silent in usually busy hours of this period: {', '.join(coverage_gaps['quiet'])}."
    if coverage_gaps.get("absent"):
        yield f"Molehill has had no logs of: {', '.join(coverage_gaps['absent'])}."
