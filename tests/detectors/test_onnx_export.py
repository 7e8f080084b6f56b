from contextlib import nullcontext

import numpy as np
import pytest

from molehill.detectors.onnx_export import Graph, verify_export
from molehill.errors import MolehillError

ROWS = np.arange(10, dtype=np.float32).reshape(10, 1)


def build_identity_graph():
    graph = Graph(1)
    return graph.finish((graph("Identity", "input"), (1,)))


@pytest.mark.parametrize(("max_mismatch_rate", "is_rejected"), [(0, True), (0.05, True), (0.1, False)])
def test_an_export_is_rejected_above_the_max_mismatch_rate(max_mismatch_rate, is_rejected):
    with pytest.raises(MolehillError, match="differs from its fitted model") if is_rejected else nullcontext():
        verify_export(build_identity_graph(), lambda rows: rows.clip(1), ROWS, max_mismatch_rate)


def test_an_export_with_another_output_shape_is_rejected():
    with pytest.raises(MolehillError, match=r"shape \(10, 1\); expected \(10,\)"):
        verify_export(build_identity_graph(), np.ravel, ROWS)
