"""The inputs of the neural detectors."""
