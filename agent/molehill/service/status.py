"""Report the agent's status from its data directory alone, read-only."""

import math
from datetime import UTC, datetime, timedelta
from typing import Any

from molehill.config import Settings
from molehill.detectors.bundle import Bundle, BundleRegistry
from molehill.documents import AlertDocument, Document
from molehill.errors import MolehillError
from molehill.publishing.rate_limit import get_daily_limit, rank_alerts
from molehill.storage.data_directory import DataDirectory
from molehill.storage.metadata import MetadataKey

BUDGET_WEEKS = 4
LATEST_ALERT_COUNT = 10


def list_config_mismatches(settings: Settings, bundle: Bundle) -> list[str]:
    """Return a warning for each config section that differs from the one `bundle` was trained with."""
    manifest = bundle.manifest
    is_unchanged = {
        "budget": math.isclose(
            manifest.false_alerts_per_person_week, settings.budget.get_rate_per_person(manifest.people)
        ),
        "detectors": {entry.name for entry in manifest.detectors}
        == {name.strip().lower() for name in settings.detectors},
        "escalation": manifest.escalation == settings.escalation,
        "methods": manifest.options == settings.methods,
    }
    hint = "The change takes effect at the next retraining, or with `molehill train`."
    return [
        f"The config's `{key}` differs from that of bundle {bundle.name}. {hint}"
        for key in is_unchanged
        if not is_unchanged[key]
    ]


def get_status(settings: Settings, data_directory: DataDirectory) -> dict[str, Any]:
    with data_directory.translate_storage_errors():
        try:
            bundle, bundle_error = BundleRegistry(data_directory.bundle_directory).load_active(), None
        except MolehillError as error:
            bundle, bundle_error = None, str(error)
        state_database, person_count = data_directory.state_database, bundle.manifest.people if bundle else 1
        checkpoint = state_database.checkpoint
        now = datetime.now(UTC)
        last_run = state_database.get_metadata(MetadataKey.LAST_RUN)
        checkpoint_time = checkpoint.scored_until or checkpoint.read_until
        since = max((checkpoint.scored_until or now) - timedelta(weeks=BUDGET_WEEKS), checkpoint.live_from or now)
        weeks = max(((checkpoint.scored_until or since) - since) / timedelta(weeks=1), 0)
        recent_alerts = [
            alert
            for alert in state_database.get_prior_alerts(shadow=True)
            if datetime.fromisoformat(alert["@timestamp"]) > since
        ]
        retraining, deferred = (
            state_database.get_metadata(MetadataKey.RETRAINING),
            rank_alerts(state_database.get_alerts("held")),
        )
        sent = [alert for alert in state_database.get_alerts("passed") if not alert["molehill"].get("test")]
        warnings = [
            bundle_error,
            *(last_run["warnings"] if last_run else []),
            *(list_config_mismatches(settings, bundle) if bundle else []),
            retraining and retraining["error"],
            deferred and f"Alerts held past the daily ceiling: {len(deferred)}. `molehill held` lists them.",
        ]
        return {
            "data_dir": str(data_directory.path.absolute()),
            "scored_until": checkpoint.scored_until and checkpoint.scored_until.isoformat(),
            "lag_hours": checkpoint_time and round((now - checkpoint_time) / timedelta(hours=1), 2),
            "bundle": bundle and {"name": bundle.name, **bundle.manifest.model_dump(mode="json", exclude={"signals"})},
            "bundle_error": bundle_error,
            "retraining": retraining,
            "shadow": settings.shadow,
            "outbox": len(data_directory.outbox.get_pending()),
            "outbox_errors": sorted(set(data_directory.outbox.get_rejection_errors())),
            "alerts": {
                "weeks": round(weeks, 1),
                "raised": len(recent_alerts),
                "budget": round(settings.budget.get_rate_per_person(person_count) * person_count * weeks, 2),
                "daily_ceiling": get_daily_limit(settings.budget, person_count),
            },
            "latest_alerts": [
                summarize_alert(alert)
                for alert in sorted(sent, key=lambda alert: alert["@timestamp"])[-LATEST_ALERT_COUNT:]
            ],
            "held": [summarize_alert(alert) for alert in deferred],
            "quiet_sources": last_run["quiet_sources"] if last_run else [],
            "would_have_alerted": [summarize_alert(alert) for alert in state_database.get_alerts("shadow")],
            "warnings": list(dict.fromkeys(filter(None, warnings))),
            "last_run": last_run,
        }


def summarize_alert(alert: AlertDocument) -> Document:
    return {
        "id": alert["event"]["id"],
        "time": alert["@timestamp"],
        "person": alert["user"]["name"],
        "risk_score": alert["event"]["risk_score"],
        "message": alert["message"],
    }
