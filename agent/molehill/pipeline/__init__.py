"""The stages from events to scores: ingest, aggregate, train and score."""
