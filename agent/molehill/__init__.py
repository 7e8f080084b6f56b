"""Molehill: an insider-threat agent that runs beside an Elastic stack. See docs/api.md for the names below.

Each is imported when it is first used, so that `import molehill` and `--help` load no numeric library.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Graph", "InputError", "Learner", "MolehillError", "Result", "add_detector", "backtest", "score"]

from molehill.errors import InputError, MolehillError

# Otherwise onnxruntime stores a device id and reports its use to Microsoft. Its API can turn off only part of that.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from molehill.api import Result, backtest, score
    from molehill.detectors.base import Learner
    from molehill.detectors.onnx_export import Graph
    from molehill.detectors.registry import add_detector
else:
    _EXPORT_MODULES = {
        "Graph": "detectors.onnx_export",
        "Learner": "detectors.base",
        "add_detector": "detectors.registry",
    }

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'molehill' has no attribute {name!r}")
        return getattr(import_module(f"molehill.{_EXPORT_MODULES.get(name, 'api')}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
