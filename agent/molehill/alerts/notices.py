"""Notices: documents in the shape of an alert that tell the operator about the agent itself."""

from datetime import datetime

from molehill.alerts.truncation import limit_document
from molehill.documents import (
    DOCUMENT_FORMAT,
    MEDIUM,
    NoticeDocument,
    build_event_header,
    build_header,
)


def build_notice(kind: str, key: str, timestamp: datetime, message: str) -> NoticeDocument:
    """Build a notice whose id derives from `kind` and `key`, so that posting it again is idempotent."""
    notice: NoticeDocument = {
        **build_header(timestamp),
        "event": {
            **build_event_header("molehill.notice", f"{kind}-{key}", "alert"),
            "severity": MEDIUM,
            "reason": message,
        },
        "molehill": {"format": DOCUMENT_FORMAT, "kind": kind},
        "message": message,
    }
    return limit_document(notice)
