"""Detectors, their export to ONNX, their calibration, and bundles of them."""
