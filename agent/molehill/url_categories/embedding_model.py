"""A local ONNX embedding model: a site gets the label that is more similar than the other topics by MIN_MARGIN."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from molehill.config.models import SiteSettings
from molehill.errors import MolehillError
from molehill.url_categories.categories import OTHER, get_enabled_labels, load_packaged_yaml

ONNX_PATHS = ("onnx/model.onnx", "model.onnx")
MAX_TOKENS = 128
NEAREST_TOPIC_COUNT = 3  # a label is compared with the mean similarity of this many other topics
MIN_MARGIN = 0.15


class EmbeddingModel:
    def __init__(self, settings: SiteSettings) -> None:
        try:
            from tokenizers import Tokenizer, Truncation

            onnx_path, tokenizer_path = _locate_model_files(settings)
        except ImportError as error:
            raise MolehillError(f"{error}. Install molehill[sites].") from error
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(onnx_path, options, ["CPUExecutionProvider"])
        self._input_names = [model_input.name for model_input in self._session.get_inputs()]
        tokenizer = Tokenizer.from_file(tokenizer_path)
        tokenizer.padding, tokenizer.truncation = None, Truncation(MAX_TOKENS)
        self._tokenizer = tokenizer.compile()

        topics = {label: np.stack([*map(self._embed, texts)]) for label, texts in load_packaged_yaml("topics").items()}
        self._label_centroids = {
            label: _normalize_vector(topics.pop(label).mean(0))
            for label in get_enabled_labels(settings)
            if label != OTHER
        }
        self._other_topic_vectors = np.concatenate([*topics.values()])

    def classify(self, page: str) -> str:
        margins = self.compute_margins(page)
        best_label = max(margins, key=margins.__getitem__)
        return best_label if margins[best_label] >= MIN_MARGIN else OTHER

    def compute_margins(self, page: str) -> dict[str, float]:
        """Return each label's cosine similarity to `page`, minus the mean of the nearest other topics."""
        vector = self._embed(extract_page_text(page))
        topic_similarity = np.sort(self._other_topic_vectors @ vector)[-NEAREST_TOPIC_COUNT:].mean()
        return {label: float(centroid @ vector - topic_similarity) for label, centroid in self._label_centroids.items()}

    def _embed(self, text: str) -> NDArray[np.float32]:
        """Return the unit embedding of `text`. Without batching there is no padding to affect the result."""
        token_ids = np.array([self._tokenizer.encode(text).ids], np.int64)
        inputs = {
            "input_ids": token_ids,
            "attention_mask": np.ones_like(token_ids),
            "token_type_ids": np.zeros_like(token_ids),
        }
        [output] = self._session.run(None, {name: inputs[name] for name in self._input_names})[0]
        return _normalize_vector(np.atleast_2d(output).mean(0))


def extract_page_text(page: str) -> str:
    """Return the text to embed for `page`, without `www.` and the TLD, which would make all addresses similar."""
    address, _, text = page.partition("\n")
    site, _, path = address.partition("/")
    name = site.removeprefix("www.").rsplit(".", 1)[0]
    return " ".join([*re.findall(r"[^\W_]+", f"{name} {path}"), text]).strip()


def _normalize_vector(vector: NDArray[np.float32]) -> NDArray[np.float32]:
    return (vector / np.linalg.norm(vector)).astype(np.float32)


def _locate_model_files(settings: SiteSettings) -> tuple[Path, Path]:
    """Return the paths of the ONNX model and its tokenizer."""
    if not (directory := settings.folder):
        return _download_model_file(str(settings.model), ONNX_PATHS[0]), _download_model_file(
            str(settings.model), "tokenizer.json"
        )
    onnx_path = next((directory / name for name in ONNX_PATHS if (directory / name).is_file()), None)
    if onnx_path is None or not (directory / "tokenizer.json").is_file():
        raise MolehillError(f"it must be a folder with tokenizer.json and {' or '.join(ONNX_PATHS)}")
    return onnx_path, directory / "tokenizer.json"


def _download_model_file(model: str, name: str) -> Path:
    """Return the local path of the file `name` of `model`. The hub is contacted only if it is not cached."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached_path = try_to_load_from_cache(model, name)
    return Path(cached_path if isinstance(cached_path, str) else hf_hub_download(model, name))
