"""Suppressions, watchlists and declared leavers. Each has a reason and an expiry."""

from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time

from molehill.documents import Document
from molehill.errors import InputError
from molehill.feedback.audit import Decision
from molehill.feedback.conflicts import find_operator_people, reject_operator_group, reject_operator_subject
from molehill.feedback.decisions import LEAVER, SUPPRESS, WATCH, get_detail_time, get_effective_hour
from molehill.feedback.weights import get_group_members
from molehill.identity.organization import Organization
from molehill.signals.catalog import SIGNALS
from molehill.storage.data_directory import DataDirectory
from molehill.times import DAY, format_timestamp

DEFAULT_EXPIRY_DAYS, MAX_EXPIRY_DAYS, DAYS_AFTER_LEAVING = 30, 365, 90


@dataclass(frozen=True)
class ListEntryRequest:
    """The arguments of `suppress` or `watch`. An entry applies where `person`, `group` and `signals` all match."""

    person: str | None
    group: str | None
    signals: list[str]
    days: int | None
    until: datetime | None
    reason: str

    def add_suppression(self, data_directory: DataDirectory, organization: Organization, now: datetime) -> Decision:
        if self.person is None and self.group is None and not self.signals:
            raise InputError("Name a person, a --group or a --signal. To stop all alerts, set `shadow: true`.")
        decision = self._build_decision(SUPPRESS, data_directory, organization, now, now + DAY * DEFAULT_EXPIRY_DAYS)
        reject_operator_subject(decision.detail["person"], organization, data_directory)
        reject_operator_group(decision, get_detail_time(decision, "since"), organization, data_directory)
        # Without a person it would cover the operator: at once, or when they join the group.
        if self.person is None and (exempt := find_operator_people(organization, data_directory)):
            decision = replace(decision, detail=decision.detail | {"exempt": sorted(exempt)})
        decision.record(data_directory)
        return decision

    def add_to_watchlist(
        self, data_directory: DataDirectory, organization: Organization, now: datetime, leaving_date: date | None = None
    ) -> Decision:
        """Record a watchlist entry or, if `leaving_date` is given, a leaver."""
        if self.person is None and self.group is None:
            raise InputError("Name a person or a --group.")
        if leaving_date is None:
            decision = self._build_decision(WATCH, data_directory, organization, now, now + DAY * DEFAULT_EXPIRY_DAYS)
        else:
            if self.group or self.signals:
                raise InputError("--leaving is about one person, and goes with neither --group nor --signal.")
            left_at = datetime.combine(leaving_date, time(), UTC) + DAY
            default_expiry = min(max(left_at, now) + DAY * DAYS_AFTER_LEAVING, now + DAY * MAX_EXPIRY_DAYS)
            decision = self._build_decision(
                LEAVER, data_directory, organization, now, default_expiry, leaving=leaving_date.isoformat()
            )
            if (until := decision.detail["until"]) <= format_timestamp(left_at):
                raise InputError(f"--leaving is {leaving_date}, but this would expire before that, on {until[:10]}.")
        decision.record(data_directory)
        return decision

    def _build_decision(
        self,
        action: str,
        data_directory: DataDirectory,
        organization: Organization,
        now: datetime,
        default_expiry: datetime,
        **extra_detail: str,
    ) -> Decision:
        since = get_effective_hour(data_directory, now)
        detail: Document = {
            "person": None
            if self.person is None
            else organization.find_person(self.person, data_directory.activity_store.read_registry()),
            "group": None if self.group is None else validate_group(self.group, organization),
            "signals": parse_signal_names(self.signals),
            "since": format_timestamp(since),
            "until": format_timestamp(self._resolve_expiry(max(now, since), default_expiry)),
        }
        return Decision(action, [detail["person"]] if detail["person"] else [], self.reason, detail | extra_detail)

    def _resolve_expiry(self, now: datetime, default_expiry: datetime) -> datetime:
        if self.days is not None and self.until:
            raise InputError("Give either --days or --until.")
        if self.days is not None and not 1 <= self.days <= MAX_EXPIRY_DAYS:
            raise InputError(f"--days is {self.days}; it must be from 1 to {MAX_EXPIRY_DAYS}.")
        until = now + DAY * self.days if self.days else self.until or default_expiry
        if not now < until <= now + DAY * MAX_EXPIRY_DAYS:
            raise InputError(
                f"It would expire at {format_timestamp(until)}, which is not within the next {MAX_EXPIRY_DAYS} days."
            )
        return until


def validate_group(raw_input: str, organization: Organization) -> str:
    """Return `raw_input` stripped, or raise `InputError` if the directory has no such role or department."""
    if get_group_members(organization, group := raw_input.strip()).is_empty():
        known_groups = (
            organization.attribute_history.rows.unpivot(["role", "department"])["value"].drop_nulls().unique().sort()
        )
        hint = (
            f"It has {', '.join(known_groups.head(20))}{', ...' * (len(known_groups) > 20)}."
            if len(known_groups)
            else "Set people.directory."
        )
        raise InputError(f"The directory has no role or department {raw_input!r}. {hint}")
    return group


def parse_signal_names(raw_input: list[str]) -> list[str]:
    """Return the distinct names in the comma-separated `raw_input`. Raise `InputError` for an unknown signal."""
    names = [name.strip().lower().replace("-", "_") for names in raw_input for name in names.split(",")]
    if unknown := [name for name in names if name not in SIGNALS]:
        raise InputError(f"There is no signal {unknown[0]!r}; choose from {', '.join(SIGNALS)}.")
    return list(dict.fromkeys(names))
