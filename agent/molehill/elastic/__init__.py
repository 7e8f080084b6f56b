"""Requests to Elasticsearch or OpenSearch, and Molehill's own indices and roles."""
