"""A million real sentences from Debian's dictionaries and manuals, and their embeddings. Prepared once, then cached.

    python -m bench sentence_data    # takes about half an hour on two cores
"""

import gzip
import random
import re
import subprocess
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from bench.data.vector_data import QUERIES, embedder
from bench.shared import report
from bench.shared.cache import CACHE
from bench.shared.vectors import DataSet, Vectors

PACKAGES = ["dict-gcide", "wordnet-base", "dict-foldoc", "linux-doc-6.1", "python3.11-doc", "perl-doc"]
ROWS, DIMENSIONS = 1_000_000, 384
SHORTEST, LONGEST = 3, 24
"""In words. A longer sentence is cut into several."""
BATCH = 32


def load() -> DataSet:
    path = CACHE / "sentences.npy"
    if not path.exists():
        np.save(partial := CACHE / "sentences.partial.npy", _embed(texts()))
        partial.rename(path)
    vectors = np.load(path)
    return DataSet("sentences", "cosine", vectors[:ROWS], vectors[ROWS:])


def texts() -> list[str]:
    """The rows' sentences, and then the queries'."""
    return [text for _, text in _sentences()]


def sources() -> NDArray[np.int64]:
    """For each row and then each query, the place of its package in `PACKAGES`."""
    return np.array([PACKAGES.index(package) for package, _ in _sentences()])


def _documents(package: str) -> Iterator[str]:
    root = CACHE / package
    if not root.exists():
        subprocess.run(["apt-get", "download", "-qq", package], cwd=CACHE, check=True)
        subprocess.run(["dpkg", "-x", next(CACHE.glob(f"{package}_*.deb")), root], check=True)
    for path in sorted(path for path in root.rglob("*") if path.is_file()):
        if path.name.endswith(".dict.dz"):
            yield gzip.decompress(path.read_bytes()).decode("latin-1")
        elif path.name.endswith((".rst.txt", ".pod")):
            yield path.read_text(errors="replace")
        elif path.name.startswith("data."):
            yield "\n\n".join(line.partition(" | ")[2] for line in path.read_text("latin-1").splitlines())


def _sentences() -> list[list[str]]:
    """Distinct [package, sentence] pairs in a fixed random order: the rows, then the queries."""
    path = CACHE / "sentences.tsv"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        found: dict[str, str] = {}
        for package in PACKAGES:
            for piece in (piece for text in _documents(package) for piece in re.split(r"\n\s*\n|[.;:!?]\s", text)):
                words = re.findall("[a-z]+", piece.lower())
                for start in range(0, len(words) - SHORTEST + 1, LONGEST):
                    found.setdefault(" ".join(words[start : start + LONGEST]), package)
        chosen = random.Random(0).sample(sorted(found), ROWS + QUERIES)
        path.write_text("".join(f"{found[text]}\t{text}\n" for text in chosen))
    return [line.split("\t") for line in path.read_text().splitlines()]


def _embed(texts: list[str]) -> Vectors:
    """With the quantised model. Texts with as many tokens share a batch, so that none is padded."""
    tokenizer, embed = embedder("onnx/model_quantized.onnx")
    tokenizer.no_padding()
    by_length: dict[int, list[int]] = {}
    for row, text in enumerate(texts):
        by_length.setdefault(len(tokenizer.encode(text)), []).append(row)
    vectors = np.empty((len(texts), DIMENSIONS), np.float32)
    for length, rows in sorted(by_length.items()):
        report.progress(f"embedding {len(rows):,} sentences of {length} tokens")
        for batch in (rows[start : start + BATCH] for start in range(0, len(rows), BATCH)):
            vectors[batch] = embed([texts[row] for row in batch])
    return vectors


def main() -> None:
    report.plain_parser(__doc__).parse_args()
    print(load().rows.shape)
