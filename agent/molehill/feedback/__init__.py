"""Analysts' decisions, the audit trail that stores them, and their effect on scores."""
