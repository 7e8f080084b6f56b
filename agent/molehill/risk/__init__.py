"""Turn the detectors' scores into risk, cases and alerts."""
