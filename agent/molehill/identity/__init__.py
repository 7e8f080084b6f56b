"""Resolve accounts to people, and decide who is monitored."""
