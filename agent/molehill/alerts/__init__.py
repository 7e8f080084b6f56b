"""Build the document that explains an alert."""
