"""Compares the answers of `search` mode, and its speed at each keystroke, with Meilisearch, on one node each.

    python -m bench relevance [--publish]

The `english` analyzer in `bm25` mode answers the same questions. No side is given weights.
"""

import json
import random
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence

from bench.data import relevance_data as data
from bench.data import text_data
from bench.peers.meilisearch import Meilisearch
from bench.shared import driver, report
from bench.shared.driver import http
from bench.shared.nodes import Cluster

TOP = 10
BATCH = 5000
EXACT_TARGET, TYPO_TARGET, KEYSTROKE_TARGET = 0.99, 0.97, 2.0
MOST_BLANK = 0.03
"""Of keystrokes. Some are a mistyped word that is still too short to be forgiven."""
ANALYZERS = {"search": {"analyzer": "natural", "language": "english"}, "bm25": {"analyzer": "english"}}
STOP_WORDS = ["a", "an", "and", "are", "as", "at", "be", "by", "for", "in", "is", "it", "of", "on", "or", "that", "the", "to", "with"]
"""Meilisearch reads ten words of a query, so these would crowd out the rest of a gloss."""

Search = Callable[[str], list[int]]


def load(url: str, theirs: Meilisearch, name: str, rows: Sequence[Mapping[str, str]], settings: Mapping[str, object]) -> list[Search]:
    """Gives the three ways to search the rows: Lockstep's two modes, and Meilisearch."""
    report.progress(f"loading {len(rows):,} rows")
    texts, numbered = list(rows[0]), [{"id": number, **row} for number, row in enumerate(rows)]

    def ours(table: str, mode: str) -> Search:
        columns = [{"name": "id", "type": "int64"}, *({"name": text, "type": "string"} for text in texts)]
        indexes = [{"name": text, "kind": "text", "column": text, **ANALYZERS[mode]} for text in texts]
        http("PUT", table, {"columns": columns, "key": ["id"], "shards": 1, "indexes": indexes})
        for first in range(0, len(rows), BATCH):
            http("POST", f"{table}/write", {"ops": [{"upsert": row} for row in numbered[first : first + BATCH]]})
        http("POST", f"{table}/compact", {})

        def search(query: str) -> list[int]:
            reply = http("POST", f"{table}/query", {"text": {"query": query, "mode": mode}, "select": ["id"], "limit": TOP})
            return [row["id"] for row in reply["rows"]]

        return search

    theirs.load(name, numbered, {"searchableAttributes": texts, **settings})
    tables = f"{url}/v1/tables"
    return [ours(f"{tables}/{name}", "search"), ours(f"{tables}/{name}_bm25", "bm25"), lambda query: theirs.search(name, query, TOP)]


def ranks(search: Search, questions: Sequence[data.Question]) -> list[float]:
    """Of the first right answer to each, from 1; infinite if it is not among the top rows."""
    found = (enumerate(search(question.query), 1) for question in questions)
    right = ([rank for rank, row in rows if row in question.answers] for rows, question in zip(found, questions, strict=True))
    return [min(own, default=float("inf")) for own in right]


def share_within(top: int, target: float, sides: Sequence[Search], questions: Sequence[data.Question]) -> list[str]:
    """A cell for each side, and one for the first side's target."""
    shares = [statistics.mean(rank <= top for rank in ranks(search, questions)) for search in sides]
    return [*(f"{share:.1%}" for share in shares), f"≥ {target:.0%}{report.missed(shares[0] >= target)}"]


def reciprocal_rank(sides: Sequence[Search], questions: Sequence[data.Question]) -> list[str]:
    """A cell for each side, and one for the first side's target."""
    means = [statistics.mean(1 / rank for rank in ranks(search, questions)) for search in sides]
    return [*(f"{mean:.3f}" for mean in means), f"ahead of both{report.missed(means[0] > max(means[1:]))}"]


def keystrokes(urls: Mapping[str, str], typed: Sequence[Sequence[str]], concurrency: int) -> list[str]:
    """A row of the table. Each round goes once through its own part of `typed`, so that no cache has seen it. The first does not count."""

    def measure(store: str, number: int) -> driver.Figures:
        with tempfile.NamedTemporaryFile("w", suffix=".json") as strings:
            json.dump(typed[number], strings)
            strings.flush()
            return driver.run(store, "keystrokes", [urls[store]], strings=strings.name, concurrency=concurrency)

    figures = driver.alternate(len(typed), list(urls), measure)
    blank = {store: statistics.mean(not hits for each in own for hits in each["answers"]) for store, own in figures.items()}
    report.progress(", ".join(f"{store} finds nothing at {share:.1%} of keystrokes" for store, share in blank.items()))
    report.require(blank["lockstep"] < MOST_BLANK, "Lockstep finds nothing too often")
    ours, theirs = figures["lockstep"][1:], figures["meilisearch"][1:]
    ratio = driver.speed(ours) / driver.speed(theirs)
    target = report.at_least(KEYSTROKE_TARGET, ratio)
    return [f"each keystroke, {concurrency} in flight", driver.cell(ours), driver.cell(theirs), f"{ratio:.2f}×", target]


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--questions", type=int, default=1000, help="of each kind")
    parser.add_argument("--typists", type=int, default=150, help="how many queries are typed in a round, a key at a time")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    driver.build()
    packages, count, rng = data.packages(), arguments.questions, random.Random(arguments.seed)
    with Meilisearch() as theirs, Cluster(size=1) as ours:
        sides = load(ours.urls[0], theirs, "bench", [vars(package) for package in packages], {})
        urls, speeds = {"lockstep": ours.urls[0], "meilisearch": theirs.url}, []
        for concurrency in (1, 8):
            typed = [data.keystrokes(packages, arguments.typists, rng) for _ in range(1 + arguments.rounds)]
            speeds.append(keystrokes(urls, typed, concurrency))
        rows = [
            ["a package's exact name finds it first", *share_within(1, EXACT_TARGET, sides, data.exact_names(packages, count, rng))],
            ["a name with one typo finds it in the top 5", *share_within(5, TYPO_TARGET, sides, data.mistyped_names(packages, count, rng))],
            ["words of its summary find it, MRR", *reciprocal_rank(sides, data.summary_words(packages, count, rng))],
        ]
        headwords, entries = zip(*text_data.headwords_and_entries(), strict=True)
        sides = load(ours.urls[0], theirs, "gcide", [{"entry": entry} for entry in entries], {"stopWords": STOP_WORDS})
        rows.append(["a gloss finds its word's entry, MRR", *reciprocal_rank(sides, data.glosses(headwords, count, rng))])
    report.show("relevance", ["work", "`search` mode", "`english` in `bm25` mode", theirs.name, "target"], rows, arguments.publish)
    report.show("keystrokes", ["work", "Lockstep", theirs.name, "advantage", "target"], speeds, arguments.publish)
