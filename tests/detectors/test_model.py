import os
import subprocess
import sys

SCORING_SCRIPT = """
import numpy, onnx.parser
from molehill.detectors.onnx_model import Model
graph = '<ir_version: 8, opset_import: ["": 17]> g (float[N] input) => (float[N] output) {output = Neg(input)}'
print(Model(onnx.parser.parse_model(graph).SerializeToString())(numpy.ones(1, "float32")))
"""


def test_scoring_leaves_no_device_id_or_telemetry(tmp_path):
    environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    result = subprocess.run(
        [sys.executable, "-c", SCORING_SCRIPT], env=environment, capture_output=True, text=True, check=True
    )
    assert (result.stdout, list(tmp_path.iterdir())) == ("[-1.]\n", [])
