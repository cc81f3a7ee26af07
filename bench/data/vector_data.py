"""The vector data sets of the benchmarks, prepared once and cached as raw little-endian f32 rows."""

import gzip
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bench.data import text_data
from bench.shared.cache import CACHE, install
from bench.shared.vectors import DataSet, Vectors

IMAGES = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
MODEL = "Xenova/all-MiniLM-L6-v2"
QUERIES = 1000
GLOSSES = 40_000


def load(name: str) -> DataSet:
    metric, dimensions, prepare = SOURCES[name]
    path = CACHE / f"{name}.f32"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        prepare().astype("<f4").tofile(partial)
        partial.rename(path)
    vectors = np.fromfile(path, dtype=np.float32).reshape(-1, dimensions)
    return DataSet(name, metric, vectors[:-QUERIES], vectors[-QUERIES:])


def _images() -> Vectors:
    def read(name: str) -> Vectors:
        pixels = gzip.decompress((IMAGES / f"{name}-images-idx3-ubyte.gz").read_bytes())
        return np.frombuffer(pixels, dtype=np.uint8, offset=16).reshape(-1, 784).astype(np.float32)

    return np.concatenate([read("train"), read("t10k")[:QUERIES]])


def _glosses() -> Vectors:
    everything = sorted({gloss.strip() for _, gloss in text_data.synsets()})
    glosses = random.Random(0).sample(everything, GLOSSES + QUERIES)
    # Texts of like length share a batch, so that little time goes to padding.
    glosses.sort(key=lambda gloss: (len(gloss), gloss))
    tokenizer, embed = embedder("onnx/model.onnx")
    tokenizer.enable_padding()
    vectors = np.concatenate([embed(glosses[start : start + 32]) for start in range(0, len(glosses), 32)])
    return vectors[np.random.default_rng(0).permutation(len(vectors))]


def embedder(weights: str) -> tuple[Any, Callable[[list[str]], Vectors]]:
    """The tokenizer, and what embeds a batch with it: mean-pooled and normalised, as the model's card prescribes."""
    install("onnxruntime", "huggingface_hub", "tokenizers")
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    model = onnxruntime.InferenceSession(hf_hub_download(MODEL, weights), options)

    def embed(texts: list[str]) -> Vectors:
        encoded = tokenizer.encode_batch(texts)
        ids = np.array([text.ids for text in encoded], dtype=np.int64)
        mask = np.array([text.attention_mask for text in encoded], dtype=np.int64)
        tokens = model.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})[0]
        pooled = (tokens * mask[:, :, None].astype(np.float32)).sum(axis=1)
        vectors: Vectors = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
        return vectors

    return tokenizer, embed


SOURCES: dict[str, tuple[str, int, Callable[[], Vectors]]] = {
    "images": ("l2", 784, _images),
    "glosses": ("cosine", 384, _glosses),
}
