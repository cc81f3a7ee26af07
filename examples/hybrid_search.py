"""Hybrid search over WordNet's definitions of animals: BM25 and sentence embeddings, fused in one query.

    apt-get install wordnet-base
    pip install ./clients/python onnxruntime huggingface_hub 'tokenizers<1'
    python examples/hybrid_search.py "a poisonous serpent with a rattle"
"""

import argparse
from pathlib import Path
from typing import Any

import lockstep
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL, DIMENSIONS = "Xenova/all-MiniLM-L6-v2", 384
NOUNS = Path("/usr/share/wordnet/data.noun")
ANIMALS = "05"  # WordNet's number for that group of nouns


class Embedder:
    def __init__(self) -> None:
        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self.tokenizer.enable_padding()
        self.model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))

    def embed(self, texts: list[str]) -> np.ndarray[Any, Any]:
        """The sum of each text's token vectors. Cosine distance ignores its length."""
        encoded = self.tokenizer.encode_batch(texts)
        ids, mask = np.array([text.ids for text in encoded]), np.array([text.attention_mask for text in encoded])
        tokens = self.model.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})[0]
        return np.asarray((tokens * mask[:, :, None]).sum(axis=1))


def animals() -> list[tuple[int, str, str]]:
    """(id, name, definition), shortest first so that a batch needs little padding."""
    found = []
    for line in NOUNS.read_text().splitlines():
        head, _, definition = line.partition(" | ")
        fields = head.split()
        if definition and fields[1] == ANIMALS:
            found.append((int(fields[0]), fields[4].replace("_", " "), definition.strip()))
    return sorted(found, key=lambda animal: len(animal[2]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:7400")
    arguments = parser.parse_args()
    embedder = Embedder()
    with lockstep.Client(arguments.url) as client:
        table = client.table("animals")
        table.create(
            {"id": "int64", "name": "string", "definition": "string", "emb": lockstep.Vector(DIMENSIONS)},
            key=["id"],
            indexes=[lockstep.TextIndex("definition", analyzer="english"), lockstep.VectorIndex("emb", metric="cosine")],
        )
        # Embedding is the slow part, so a second run skips the rows that are already there.
        everything = animals()
        stored = table.contains({"id": [animal[0] for animal in everything]})
        missing = [animal for animal, present in zip(everything, stored, strict=True) if not present]
        for start in range(0, len(missing), 128):
            ids, names, definitions = zip(*missing[start : start + 128], strict=True)
            table.upsert({"id": ids, "name": names, "definition": definitions, "emb": embedder.embed(list(definitions))})

        for row in table.query(text=arguments.question, near=embedder.embed([arguments.question])[0], limit=5):
            print(f"{row['_score']:.4f}  {row['name']}: {row['definition']}")


if __name__ == "__main__":
    main()
