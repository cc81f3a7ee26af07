"""Compares every kind of BM25 query in Lockstep's shard engine with Lucene, in-process, on dict-gcide and a million sentences.

    python -m bench lucene [--publish]

The sides take turns on one thread, and each reports its median round. They must agree on every number of hits.
"""

import re
from collections.abc import Callable

from bench.data import sentence_data, text_data
from bench.peers import lucene
from bench.shared import driver, report

TARGET = 1.3
DATA: dict[str, Callable[[], list[str]]] = {
    # Reduced to plain words, so that both analyzers find the same.
    "gcide": lambda: [" ".join(re.findall("[a-z]+", text.lower())) for text in text_data.entries()],
    "sentences": lambda: sentence_data.texts()[: sentence_data.ROWS],
}
KINDS = [
    ("four words, OR", "or", [4], False),
    ("twelve words, OR", "or", [12], False),
    ("two or three words, AND", "and", [2, 3], False),
    ("a phrase of two or three words", "phrase", [2, 3], False),
    ("four words, OR, with an exact count", "or", [4], True),
    ("two or three words, AND, with an exact count", "and", [2, 3], True),
]
PAGES = [("top 10", 10, False), ("top 100", 100, False), ("top 10 under a 10% filter", 10, True)]


def works(texts: list[str], count: int) -> list[object]:
    """By kind, and then by page."""
    found: list[object] = []
    for _, operator, lengths, counts in KINDS:
        draw = text_data.phrases if operator == "phrase" else text_data.queries
        queries = [query for words in lengths for query in draw(texts, count // len(lengths), words)]
        for _, k, is_filtered in PAGES:
            found.append({"kind": {"operator": operator, "k": k, "counts": counts, "is_filtered": is_filtered}, "queries": queries})
    return found


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--data", choices=list(DATA), nargs="+", default=list(DATA))
    parser.add_argument("--queries", type=int, default=500, help="of each kind")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    peer, command = lucene.name_and_command()
    for name in arguments.data:
        report.progress(f"{name}, beside {peer}")
        texts = DATA[name]()
        race = {"lucene": command, "texts": texts, "works": works(texts, arguments.queries), "rounds": arguments.rounds}
        cells = (
            f"{ours:,.0f}; {theirs:,.0f} ({ours / theirs:.2f}×{report.missed(ours >= TARGET * theirs)})"
            for ours, theirs in driver.race_text({"kinds": race})
        )
        rows = [[kind[0], *(next(cells) for _ in PAGES)] for kind in KINDS]
        report.show(f"lucene-{name}", [f"queries a second: Lockstep; {peer}", *(page[0] for page in PAGES)], rows, arguments.publish)


if __name__ == "__main__":
    main()
