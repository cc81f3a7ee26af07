"""The vector data sets of the benchmarks, prepared once and cached as raw little-endian f32 rows."""

import gzip
import importlib.util
import os
import random
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import report
import text_data
from numpy.typing import NDArray

Vectors = NDArray[np.float32]

CACHE = Path(os.environ.get("LOCKSTEP_BENCH_CACHE", Path.home() / ".cache" / "lockstep-bench"))
IMAGES = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
MODEL = "Xenova/all-MiniLM-L6-v2"
QUERIES = 1000
GLOSSES = 40_000


@dataclass(frozen=True)
class DataSet:
    name: str
    metric: str
    rows: Vectors
    queries: Vectors
    """Drawn like the rows, and not among them."""


def install(*modules: str) -> None:
    """Installs bench/requirements.txt into this interpreter's environment, if one of these modules is missing."""
    if not all(map(importlib.util.find_spec, modules)):
        subprocess.run([sys.executable, "-m", "pip", "install", "-r", Path(__file__).with_name("requirements.txt")], check=True)
        importlib.invalidate_caches()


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


def copy_of_cached(name: str, build: Callable[[Path], object], scratch: Path) -> Path:
    """A copy in `scratch` of the directory that `build` fills, which is cached. For builds whose time is not measured."""
    cached = CACHE / name
    if not cached.exists():
        report.progress(f"building {name}")
        with TemporaryDirectory(dir=CACHE) as partial:
            (directory := Path(partial) / name).mkdir()
            build(directory)
            directory.rename(cached)
    copy = shutil.copytree(cached, scratch / name)
    os.sync()
    return copy


def _images() -> Vectors:
    def read(name: str) -> Vectors:
        pixels = gzip.decompress((IMAGES / f"{name}-images-idx3-ubyte.gz").read_bytes())
        return np.frombuffer(pixels, dtype=np.uint8, offset=16).reshape(-1, 784).astype(np.float32)

    return np.concatenate([read("train"), read("t10k")[:QUERIES]])


def _glosses() -> Vectors:
    everything = sorted({gloss.strip() for _, gloss in text_data.synsets()})
    glosses = random.Random(0).sample(everything, GLOSSES + QUERIES)
    # Texts of like length share a batch, so that little time goes to padding.
    vectors = _embed(sorted(glosses, key=lambda gloss: (len(gloss), gloss)))
    return vectors[np.random.default_rng(0).permutation(len(vectors))]


def _embed(texts: list[str]) -> Vectors:
    """Mean-pooled and normalised, as the model's card prescribes."""
    install("onnxruntime", "huggingface_hub", "tokenizers")
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"), options)
    batches = []
    for start in range(0, len(texts), 32):
        encoded = tokenizer.encode_batch(texts[start : start + 32])
        ids = np.array([text.ids for text in encoded], dtype=np.int64)
        mask = np.array([text.attention_mask for text in encoded], dtype=np.int64)
        tokens = model.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})[0]
        pooled = (tokens * mask[:, :, None].astype(np.float32)).sum(axis=1)
        batches.append(pooled / np.linalg.norm(pooled, axis=1, keepdims=True))
    return np.concatenate(batches)


SOURCES: dict[str, tuple[str, int, Callable[[], Vectors]]] = {
    "images": ("l2", 784, _images),
    "glosses": ("cosine", 384, _glosses),
}
