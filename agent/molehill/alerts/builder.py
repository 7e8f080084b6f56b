"""Build an alert's document: its headline, reasons, context, query and weights, within the length limits."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import cached_property
from typing import Self

import polars as pl

from molehill.alerts.context import AlertContext, AlertContextBuilder
from molehill.alerts.event_query import build_event_queries
from molehill.alerts.feature_attribution import AttributionInput
from molehill.alerts.formatting import (
    TRAIT_CAVEAT,
    describe_context,
    format_amount,
    format_daily_mean,
)
from molehill.alerts.link import build_link
from molehill.alerts.reasons import Reason, build_reasons, predict_pattern
from molehill.alerts.truncation import limit_document
from molehill.config import Settings
from molehill.detectors.bundle import Bundle
from molehill.detectors.inference import DetectorInput
from molehill.documents import (
    CRITICAL,
    DOCUMENT_FORMAT,
    HIGH,
    MEDIUM,
    AlertDocument,
    ReasonFields,
    UserFields,
    build_header,
    get_alert_hour,
    truncate_name,
)
from molehill.identity.organization import Organization
from molehill.identity.resolver import get_domain_at
from molehill.risk.leaver_rule import AFTER_LEAVING
from molehill.risk.step import Alert
from molehill.risk.weights import Weight
from molehill.signals.compute import Signals
from molehill.sources.profiles import Profiles, load_profiles
from molehill.storage.derived_store import DerivedStore
from molehill.times import HOUR, format_timestamp

MASKED_ALERT_REASON = "This was done during an earlier case, whose false-positive verdict does not cover it."

AlertCallback = Callable[[AlertDocument, AttributionInput], None]


def compute_alert_id(person: str, hour: datetime, sequence: int) -> str:
    return hashlib.sha256(f"{person}\n{format_timestamp(hour)}\n{sequence}".encode()).hexdigest()[:24]


def build_prior_alert_row(document: AlertDocument) -> tuple[str, str, datetime, float, int, date]:
    """Return an alert's row of escalation state. It needs only `document`, so the cluster can restore it."""
    event, molehill_fields = document["event"], document["molehill"]
    hour, start_day = get_alert_hour(document), datetime.fromisoformat(event["start"]).date()
    return (
        event["id"],
        molehill_fields["person"],
        hour,
        float(event["risk_score"]),
        molehill_fields["sequence"],
        start_day,
    )


def build_masked_alert(result: AlertDocument) -> AlertDocument:
    """Return the rescored `result` as the first alert of a new case, which a false-positive case had masked."""
    event, molehill_fields = result["event"], result["molehill"]
    case_id = compute_alert_id(molehill_fields["person"], get_alert_hour(result), 1)
    return {
        **result,
        "event": {**event, "id": case_id, "reason": f"{event['reason']} {MASKED_ALERT_REASON}"},
        "molehill": {**molehill_fields, "case": case_id, "sequence": 1},
    }


def finalize_alert(document: AlertDocument, weights: Sequence[Weight]) -> AlertDocument:
    """Add `weights` to `document` in place, and return a copy within the length limits."""
    if weights:
        document["event"]["reason"] += "".join(f" {weight.text}." for weight in weights)
        document["molehill"]["weights"] = [
            {"kind": kind, "factor": factor, "text": text} for kind, factor, text in weights
        ]
    limited = limit_document(document)
    # Escalation finds a person's earlier alerts by this key, so truncating it would make the alert repeat.
    limited["molehill"]["person"] = document["molehill"]["person"]
    return limited


@dataclass(frozen=True)
class AlertBuilder:
    settings: Settings
    organization: Organization
    names: pl.DataFrame
    registry: pl.DataFrame

    @classmethod
    def from_registry(cls, settings: Settings, organization: Organization, registry: pl.DataFrame) -> Self:
        return cls(settings, organization, organization.list_names(registry), registry)

    def build_documents(
        self,
        alerts: list[Alert],
        signals: Signals,
        derived_store: DerivedStore,
        bundle: Bundle,
        on_alert: AlertCallback | None = None,
    ) -> Iterator[AlertDocument]:
        """Yield the complete document of each of `alerts`, after passing it and its attribution input to `on_alert`."""
        manifests = {alert.detector.manifest.name: alert.detector.manifest for alert in alerts}
        detector_inputs = {
            name: DetectorInput.from_spec(manifest, derived_store, signals)
            for name, manifest in manifests.items()
            if manifest.is_learner
        }
        context_builder = AlertContextBuilder(derived_store, signals, [alert.person for alert in alerts])
        for alert in alerts:
            detector_input = detector_inputs.get(alert.detector.manifest.name)
            sample = detector_input.get_top_sample(alert.detector.evidence, alert.row) if detector_input else None
            reasons = build_reasons(alert, signals, derived_store, sample)
            context = context_builder.build_context(alert, reasons)
            document = self._build_document(
                alert,
                reasons,
                context,
                bundle,
                zone=signals.hours["zone"][alert.row],
                pattern=predict_pattern(alert.detector, sample) if sample else None,
                traits=bundle.manifest.options.traits if sample and "person" in sample else (),
            )
            self._add_query(document, context.windows)
            if on_alert and sample:
                on_alert(document, AttributionInput.from_learner(alert.detector, sample))
            elif on_alert:
                on_alert(document, AttributionInput.from_evidence(alert.detector, alert.evidence[None]))
            yield finalize_alert(document, alert.weights)

    def get_user_fields(self, person: str, timestamp: datetime) -> UserFields:
        """Return the ECS `user` of `person`, which may be a key that a new alias has just put out of use."""
        rows = self.names.filter(person=person).select("name", get_domain_at(pl.lit(timestamp.astimezone(UTC)))).rows()
        name, domain = rows[0] if rows else (person, None)
        return {"name": name, "domain": domain} if domain else {"name": name}

    def list_accounts(self, person: str, timestamp: datetime) -> list[str]:
        """Return the account spellings of `person` that were first seen before `timestamp`."""
        spellings = self.names.filter(person=person)["accounts"].explode().implode()
        registered = self.registry.filter(pl.col("account").is_in(spellings), pl.col("since") < timestamp)
        return sorted(set(registered["account"]))

    @cached_property
    def profiles(self) -> Profiles:
        return load_profiles(self.settings.reading.profiles)

    @cached_property
    def config_digest(self) -> str:
        """A digest of the settings that determine signals from stored activity. The bundle records the others."""
        keys = self.settings.model_dump(
            mode="json", include={"people", "files"}, exclude={"people": {"directory", "alias_file"}}
        )
        return hashlib.sha256(json.dumps(keys, sort_keys=True).encode()).hexdigest()[:12]

    def _build_document(
        self,
        alert: Alert,
        reasons: list[Reason],
        context: AlertContext,
        bundle: Bundle,
        *,
        zone: str,
        pattern: str | None,
        traits: Iterable[str],
    ) -> AlertDocument:
        """Return the document of `alert` without query and weights. `reasons` must be in descending order of share."""
        end, logons = alert.hour + HOUR, context.foreign_logons
        user = self.get_user_fields(alert.person, end)
        others = [*(logon.person for logon in logons), *context.takeover_victims]
        names = {person: self.get_user_fields(person, end)["name"] for person in others}
        sentences = [reason.text for reason in reasons]
        sentences += [f"{TRAIT_CAVEAT} {trait} record, which is nothing they did" for trait in traits]
        if pattern:
            examples = "invented drills of" if bundle.manifest.drill_stories else "past cases labelled"
            sentences.append(f"The pattern resembles {examples} {pattern}, which is no finding")
        document: AlertDocument = {
            **build_header(end),
            "message": _compose_headline(alert, user["name"], reasons[0], context),
            "event": {
                "kind": "alert",
                "module": "molehill",
                "dataset": "molehill.alerts",
                "id": compute_alert_id(alert.person, alert.hour, alert.sequence),
                "category": ["intrusion_detection"],
                "type": ["info"],
                "risk_score": alert.score,
                "severity": CRITICAL if alert.score >= 90 else HIGH if alert.score >= 70 else MEDIUM,
                "reason": " ".join(f"{text}." for text in sentences),
                "start": format_timestamp(min(reason.start for reason in reasons)),
                "end": format_timestamp(end),
                "timezone": zone,
            },
            "user": user,
            "related": {
                "user": list(dict.fromkeys([user["name"], *names.values()])),
                "hosts": sorted({logon.host for logon in logons}.union(*context.hosts.values())),
            },
            "rule": {"name": alert.detector.manifest.name},
            "threat": {
                "framework": "MITRE ATT&CK",
                "technique": {"id": list(dict.fromkeys(reason.signal.attack for reason in reasons))},
            },
            "molehill": {
                "format": DOCUMENT_FORMAT,
                "person": alert.person,
                "case": compute_alert_id(alert.person, alert.first, 1),
                "sequence": alert.sequence,
                "bundle": bundle.name,
                "reasons": [_build_reason_fields(reason, context.hosts[reason.signal.name]) for reason in reasons],
                "new": context.novelties,
                "blind": context.coverage_gaps,
                "other_hands": [
                    {
                        "person": logon.person,
                        "name": names[logon.person],
                        "host": logon.host,
                        "hour": format_timestamp(logon.hour),
                    }
                    for logon in logons
                ],
                "config": self.config_digest,
            },
        }
        if pattern:
            document["molehill"]["pattern"] = pattern
        document["event"]["reason"] += "".join(f" {sentence}" for sentence in describe_context(document))
        return document

    def _add_query(self, alert: AlertDocument, activity_rows: pl.DataFrame) -> None:
        """Add the event query and Kibana link to `alert`, unless pseudonyms are on: they identify the person."""
        if self.settings.privacy.pseudonyms:
            return
        accounts = self.list_accounts(alert["molehill"]["person"], datetime.fromisoformat(alert["event"]["end"]))
        activity_keys = activity_rows.select("activity", "host", "hour").rows()
        query, *other_queries = build_event_queries(
            alert, accounts, self.profiles, self.settings.privacy, activity_keys
        )
        if other_queries:
            alert["event"]["reason"] += " The account has more spellings than one query holds; an export finds all."
        alert["molehill"]["query"] = query
        if link := build_link(
            self.settings.kibana, alert, accounts, self.profiles, self.settings.privacy, activity_rows
        ):
            alert["event"]["url"] = link.url
            if not link.is_exact:
                alert["molehill"]["truncated"] = ["event.url"]


def _compose_headline(alert: Alert, name: str, reason: Reason, context: AlertContext) -> str:
    """Return the `message` of `alert` on one line. `reason` is its main reason."""
    parts = [
        f"{truncate_name(name)}:",
        "after the leaving date," if any(weight.kind == AFTER_LEAVING for weight in alert.weights) else "",
        format_amount(reason.signal, reason.observed),
        "in a day," if reason.days == 1 else f"in {reason.days} days,",
        f"usually {format_daily_mean(reason.signal, reason.baseline_mean)}",
        "(grown worse)" if alert.sequence > 1 else "",
        "(the account may be in other hands)" if context.foreign_logons else "",
    ]
    return " ".join(word for part in parts for word in part.split())


def _build_reason_fields(reason: Reason, hosts: list[str]) -> ReasonFields:
    return {
        "signal": reason.signal.name,
        "text": reason.text,
        "share": reason.share,
        "seen": reason.observed,
        "days": reason.days,
        "usual": round(reason.baseline_mean, 2),
        "peers": round(reason.peer_mean, 2),
        "examples": reason.examples,
        "hosts": hosts,
    }
