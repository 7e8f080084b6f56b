"""Score with an exported graph."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnxruntime
import polars as pl
from numpy.typing import NDArray

from molehill.detectors.inputs import Arrays

Matrix = NDArray[np.float32]


class Model:
    """An ONNX graph from named arrays, or from one matrix named `input`, to results for each sample."""

    MATRIX_BATCH_SIZE = 2048  # small enough for the CPU cache
    NETWORK_BATCH_SIZE = 256  # a network's inner layers are far larger than its input

    def __init__(self, content: bytes) -> None:
        self.content = content
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        self._input_names = [graph_input.name for graph_input in self._session.get_inputs()]

    def __reduce__(self) -> tuple[type[Model], tuple[bytes]]:
        """Pickle only `content`: a session cannot be pickled, so each Spark executor creates its own."""
        return Model, (self.content,)

    def __call__(self, samples: Matrix | Arrays) -> Matrix:
        return self.compute_outputs(samples)[0]

    def compute_outputs(self, samples: Matrix | Arrays) -> list[Matrix]:
        arrays, batch_size = (
            (samples, self.NETWORK_BATCH_SIZE)
            if isinstance(samples, dict)
            else ({"input": samples}, self.MATRIX_BATCH_SIZE)
        )
        batches = [
            {name: arrays[name][start : start + batch_size] for name in self._input_names}
            for start in range(0, len(arrays[self._input_names[0]]), batch_size)
        ]
        if len(batches) == 1:
            return list(self._session.run(None, batches[0]))
        # Parallel batches scale better than onnxruntime's own threads. Polars' pool size is the available core count.
        with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
            batch_outputs = list(pool.map(partial(self._session.run, None), batches))
        return [np.concatenate(output) for output in zip(*batch_outputs, strict=True)]
