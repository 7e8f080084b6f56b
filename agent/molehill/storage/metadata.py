"""The keys of the state database's metadata."""

from enum import StrEnum


class MetadataKey(StrEnum):
    """The values are stored, so changing one loses its entry."""

    CHECKPOINT = "progress"  # the Checkpoint
    LAST_RUN = "last_run"  # the LastRun
    RETRAINING = "retraining"  # the time and error of the last retraining
    PERSON_KEYS = "person_keys"  # the PersonKeyMap of the last cycle
    IDENTITY_HISTORY = "identity_history"  # which accounts each person key stood for
    STALE_RISK_KEYS = "stale_risk_keys"  # the person keys whose risk documents await migration
    FILES_ONLY = "files_only"  # only files or a partial backfill are stored, not the cluster's history
    INDICES = "indices"  # the patterns of the last run
    HISTORY_PENDING = "history_pending"  # the backfill of a new index is incomplete
    READER = "reader"  # a digest of the release and the profiles, and the time of its last change
    LAST_LEGACY_HOUR = "last_legacy_slot"  # the last hour read with format 1, which counted duplicates
    SITE_SETTINGS = "sites"  # the model and `job_search` setting with which stored activity was labeled
    REVIEWED_VERDICTS = "reviewed_verdicts"  # the false positives whose cases were searched for masked alerts
    RISK_DAYS = "risk_days"  # the days that had a risk index after the last cycle
    LATE_EVENTS = "late_events"  # the count of events that came too late, by arrival day
    CORRUPTION_SUSPECTED = "damage_suspected"  # set by training to request a repair
    DIRECTORY_ERASURE = "erased_in_folder"  # a digest of the erasures that were applied to the data directory
    CLUSTER_ERASURE = "erased_in_cluster"  # a digest of the redactions that were applied to the cluster
