"""Compares one Lockstep node with PostgreSQL and pgvector over loopback: kNN with and without filters, and durable overwrites."""

from collections.abc import Iterator

import numpy as np

from bench.data import vector_data
from bench.peers.vector_servers import LockstepServer, Server, pgvector
from bench.shared import cache, report
from bench.shared.nodes import Cluster
from bench.shared.vector_race import Comparison, Filter, Judge, Setting, race, seconds_of, show, shuffled, tuned
from bench.shared.vectors import DataSet

QUERIES = 500
# Each with the rows of which one matches, and the target.
FILTERS = {"no filter": (1, 3.0), "a 10% filter": (10, 2.0), "a 0.1% filter": (1000, 1.2)}
OVERWRITE_BATCH, OVERWRITE_BATCHES = 100, 20


def searches(data: DataSet, servers: list[Server]) -> Iterator[Comparison]:
    for label, (one_in, target) in FILTERS.items():
        for server in servers:
            server.one_in = one_in
        judge = Judge(data.rows, data.queries[:QUERIES], [Filter.one_in(one_in, len(data.rows))] * QUERIES)
        entrants = [tuned(server, judge, 0.95) for server in servers]
        ours, theirs = race(entrants)
        yield Comparison.of_searches(f"{data.name}, {label}", ours, "pgvector", theirs, target)


def overwrites(data: DataSet, servers: list[Server]) -> Comparison:
    """Each batch is followed by a search for its last vector, so that no side can put off its indexing."""
    keys, rows = shuffled(data.rows, OVERWRITE_BATCH * OVERWRITE_BATCHES / len(data.rows))
    seconds, found = np.zeros(len(servers)), np.zeros(len(servers))
    for batch in np.array_split(keys, OVERWRITE_BATCHES):
        for number, server in enumerate(servers):
            server.one_in = 1
            seconds[number] += seconds_of(server.overwrite, batch, rows[batch])
            answers = server.search(rows[batch[-1:]], Setting(breadth=100))
            seconds[number] += answers.seconds
            found[number] += batch[-1] in answers.keys
    report.require(found[0] == OVERWRITE_BATCHES, "an overwritten row was not found by its new vector")
    ours, theirs = len(keys) / seconds
    return Comparison(f"{data.name}, overwrites", f"{ours:,.0f} rows/s", "pgvector", f"{theirs:,.0f} rows/s", ours / theirs, 10)


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--data", nargs="+", choices=vector_data.SOURCES, default=list(vector_data.SOURCES))
    arguments = parser.parse_args()
    cache.install("psycopg")
    comparisons: list[Comparison] = []
    for data in map(vector_data.load, arguments.data):
        with pgvector(data) as peer, Cluster(size=1) as cluster:
            ours = LockstepServer(cluster.nodes[0], data.metric)
            report.progress(f"Lockstep loaded and indexed the {data.name} in {ours.seconds_to_build(data.rows):.1f} s")
            comparisons += [*searches(data, [ours, peer]), overwrites(data, [ours, peer])]
    show("vector-wire", comparisons, arguments.publish)
