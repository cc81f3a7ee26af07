"""What ten times the rows cost one node: load time, heap, restart time and kNN latency, on real sentences."""

import statistics
import time
from contextlib import ExitStack

import numpy as np

from bench.data import sentence_data
from bench.peers.vector_servers import LockstepServer
from bench.shared import report
from bench.shared.nodes import Cluster, memory_bytes
from bench.shared.vector_race import Entrant, Judge, Setting, race, seconds_of
from bench.shared.vectors import Vectors

QUERIES, RESTARTS = 500, 5
DEFAULTS = Setting(breadth=100)


def load(server: LockstepServer, rows: Vectors) -> None:
    """Ends with a flush, so that the smaller table is not still in memory when heap and restart are compared."""
    server.build(rows)
    server.table.flush()


def wait_measured(server: LockstepServer) -> None:
    """A node measures the recall of a new codebook, which would compete with the queries."""
    while "recall" not in server.table.describe()["indexes"][0]:
        time.sleep(0.5)


def restart_seconds(server: LockstepServer, query: Vectors) -> float:
    """From a start after SIGKILL until the first answer, which must be the one from before."""
    before = server.search(query, DEFAULTS).keys
    server.node.kill()

    def restart() -> None:
        server.node.start()
        server.node.wait_ready()
        report.require(np.array_equal(server.search(query, DEFAULTS).keys, before), "a restart changed an answer")

    return seconds_of(restart)


def main() -> None:
    arguments, data = report.parser(__doc__).parse_args(), sentence_data.load()
    queries, rows = data.queries[:QUERIES], data.rows
    sizes = [len(rows) // 10, len(rows)]
    with ExitStack() as cleanup:
        servers = [LockstepServer(cleanup.enter_context(Cluster(size=1)).nodes[0], data.metric) for _ in sizes]
        loads = [seconds_of(load, server, rows[:size]) for server, size in zip(servers, sizes, strict=True)]
        for server in servers:
            wait_measured(server)
        results = race([Entrant(server, DEFAULTS, Judge(rows[:size], queries)) for server, size in zip(servers, sizes, strict=True)])
        report.require(all(result.recall >= 0.95 and not result.short for result in results), f"the default effort gave {results}")
        heaps = [memory_bytes(server.node.process.pid, "RssAnon") / 2**20 for server in servers]
        turns = [[restart_seconds(server, queries[:1]) for server in servers] for _ in range(RESTARTS)]
    measures = [
        ("loaded, indexed and flushed, s", loads, 12),
        ("heap after the load and the queries, MiB", heaps, 3),
        ("restart until the first answer, s", [statistics.median(each) for each in zip(*turns, strict=True)], 3),
        ("kNN latency at the default effort, ms", [1000 / result.per_second for result in results], 4),
    ]
    table = [
        [label, f"{small:.3g}", f"{large:.3g}", f"{large / small:.2f}×", report.at_most(most, large / small)]
        for label, (small, large), most in measures
    ]
    table.append(["recall", *(f"{result.recall:.3f}" for result in results), "", "at least 0.95"])
    report.show("vector-scale", ["measure", *(f"{size:,} rows" for size in sizes), "ratio", "target"], table, arguments.publish)
