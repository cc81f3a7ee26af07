"""The rate and the delay of `lockstep follow`, beside those of PostgreSQL's own logical subscriber, from one source.

    python -m bench follow [--publish]
"""

import http.client
import json
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from bench.peers import postgres
from bench.shared import driver, report
from bench.shared.nodes import BINARY, Cluster, Node, wait_until

TABLE = "CREATE TABLE items (id bigint PRIMARY KEY, n bigint, price float8, seen timestamptz, body text)"
VALUES = "k, k, k / 100.0, now(), md5(k::text) || repeat(' of words', 19)"
# A subscription's worker is otherwise started only every five seconds.
SETTINGS = {"wal_level": "logical", "shared_buffers": "512MB", "max_wal_size": "4GB", "wal_retrieve_retry_interval": "10ms"}
ROUNDS = 3
# The row whose `n` says how far a mirror has come.
SENTINEL = 0


class Mirror(Protocol):
    def start(self) -> None: ...
    def stop(self) -> None: ...
    def remove(self) -> None: ...
    def has_copied(self) -> bool: ...
    def sentinel(self) -> int: ...
    def totals(self) -> tuple[int, int]: ...


def connect(port: int) -> Any:
    import psycopg

    return psycopg.connect(host="127.0.0.1", port=port, user="bench", dbname="postgres", autocommit=True)


def totals(connection: Any) -> tuple[int, int]:
    rows, total = connection.execute("SELECT count(*), sum(n) FROM items").fetchone()
    return rows, int(total)


class Subscriber:
    """A second PostgreSQL server, with a subscription's default options."""

    def __init__(self, connection: Any, source_url: str) -> None:
        self.connection = connection
        connection.execute(TABLE)
        connection.execute(f"CREATE SUBSCRIPTION items CONNECTION '{source_url}' PUBLICATION items WITH (enabled = false)")

    def start(self) -> None:
        self.connection.execute("ALTER SUBSCRIPTION items ENABLE")

    def stop(self) -> None:
        self.connection.execute("ALTER SUBSCRIPTION items DISABLE")
        wait_until(lambda: not self.connection.execute("SELECT count(pid) FROM pg_stat_subscription").fetchone()[0], "the worker to end")

    def remove(self) -> None:
        self.connection.execute("DROP SUBSCRIPTION items")
        self.connection.execute("DROP TABLE items")

    def has_copied(self) -> bool:
        return self.connection.execute("SELECT srsubstate FROM pg_subscription_rel").fetchone()[0] in "fsr"

    def sentinel(self) -> int:
        return int(self.connection.execute(f"SELECT n FROM items WHERE id = {SENTINEL}").fetchone()[0])

    def totals(self) -> tuple[int, int]:
        return totals(self.connection)


class Follower:
    process: subprocess.Popen[bytes]

    def __init__(self, node: Node, source_url: str) -> None:
        self.command = [str(BINARY), "follow", "items", source_url, "--url", node.url]
        self.log, self.connection = node.log.with_name("follow.log"), http.client.HTTPConnection(node.address)

    def start(self) -> None:
        self.connection.close()
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(self.command, stderr=log)

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()

    def remove(self) -> None:
        self.call("DELETE", "", {})

    def has_copied(self) -> bool:
        report.require(self.process.poll() is None, self.log.read_text())
        return "copied" in self.log.read_text()

    def sentinel(self) -> int:
        return int(self.call("POST", "/get", {"keys": [{"id": SENTINEL}], "select": ["n"]})["rows"][0]["n"])

    def totals(self) -> tuple[int, int]:
        [row] = self.call("POST", "/aggregate", {"metrics": ["count(*)", "sum(n)"]})["rows"]
        return row["count(*)"], row["sum(n)"]

    def call(self, method: str, route: str, body: object) -> Any:
        self.connection.request(method, f"/v1/tables/items{route}", json.dumps(body), {"content-type": "application/json"})
        return json.load(self.connection.getresponse())


class Bench:
    def __init__(self, source: Any, rows: int) -> None:
        self.source, self.rows = source, rows
        source.execute(f"{TABLE}; CREATE PUBLICATION items FOR TABLE items")

    def fill(self) -> None:
        self.source.execute(f"TRUNCATE items; INSERT INTO items SELECT {VALUES} FROM generate_series(0, {self.rows - 1}) k")

    def backlog(self, statement: str, transactions: int) -> None:
        """Runs `statement` for each `i`, in a transaction of its own."""
        self.source.execute("SET synchronous_commit = off")
        self.source.execute(f"DO $$ BEGIN FOR i IN 1..{transactions} LOOP {statement}; COMMIT; END LOOP; END $$")
        self.source.execute("RESET synchronous_commit")

    def raise_sentinel(self) -> int:
        return int(self.source.execute(f"UPDATE items SET n = n + 1 WHERE id = {SENTINEL} RETURNING n").fetchone()[0])

    def seconds_until(self, mirror: Mirror, done: Callable[[Mirror], bool]) -> float:
        """From the mirror's start, with the other one stopped."""
        started = time.perf_counter()
        mirror.start()
        try:
            wait_until(lambda: done(mirror), "a mirror to catch up")
            seconds = time.perf_counter() - started
            wait_until(lambda: mirror.totals() == totals(self.source), "a mirror to equal the source", seconds=10)
            # So that the next start has nothing to replay.
            position = self.source.execute("SELECT pg_current_wal_flush_lsn()").fetchone()[0]
            confirmed = f"SELECT bool_or(confirmed_flush_lsn >= '{position}') FROM pg_replication_slots WHERE active"
            wait_until(lambda: self.source.execute(confirmed).fetchone()[0], "the slot to move")
        finally:
            mirror.stop()
        return seconds

    def catch_up(self, mirrors: Sequence[Mirror]) -> list[float]:
        value = self.raise_sentinel()
        return [self.seconds_until(mirror, lambda mirror: mirror.sentinel() == value) for mirror in mirrors]

    def delays(self, mirror: Mirror, samples: int) -> list[float]:
        """Milliseconds from sending an update until a read of the mirror has it. The first, which waits for the start, is left out."""
        delays = []
        mirror.start()
        try:
            for _ in range(samples + 1):
                started, value = time.perf_counter(), self.raise_sentinel()
                while mirror.sentinel() != value:
                    report.require(time.perf_counter() - started < 60, "a change never arrived")
                    time.sleep(0.0001)
                delays.append(1000 * (time.perf_counter() - started))
                time.sleep(0.005)
        finally:
            mirror.stop()
        return delays[1:]


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--rows", type=int, default=300_000)
    arguments = parser.parse_args()
    rows, small = arguments.rows, arguments.rows // 3
    driver.build(["lockstep"])
    inserted = f"generate_series({rows} + i * 1000, {rows} + i * 1000 + 999)"
    backlogs = [
        (f"{small:,} transactions that update one row", small, f"UPDATE items SET n = n + i WHERE id = 1 + i * 7919::int8 % {rows - 1}", small),
        (f"{rows // 1000:,} transactions that insert 1,000 rows", rows, f"INSERT INTO items SELECT {VALUES} FROM {inserted} k", rows // 1000),
        (f"one transaction that deletes {small:,} rows", small, f"DELETE FROM items WHERE id BETWEEN 1 AND {small}", 1),
    ]
    with ExitStack() as stack:
        scratch, ports = Path(stack.enter_context(TemporaryDirectory(prefix="lockstep-bench-"))), []
        for name in ("source", "subscriber"):
            postgres.initialize(scratch / name)
            ports.append(stack.enter_context(postgres.serve(scratch / name, SETTINGS)))
        source, subscriber = (stack.enter_context(connect(port)) for port in ports)
        node, url = stack.enter_context(Cluster(1)).nodes[0], f"postgres://bench@127.0.0.1:{ports[0]}/postgres"
        bench, mirrors = Bench(source, rows), list[Mirror]()
        rounds: list[list[list[float]]] = []
        for number in range(ROUNDS):
            report.progress(f"round {number + 1} of {ROUNDS}")
            for mirror in mirrors:
                mirror.remove()
            bench.fill()
            mirrors = [Follower(node, url), Subscriber(subscriber, url)]
            rounds.append([[bench.seconds_until(mirror, lambda mirror: mirror.has_copied()) for mirror in mirrors]])
            # A subscription hands its table over from the copy's worker only once it streams.
            bench.catch_up(mirrors)
            for _, _, statement, transactions in backlogs:
                bench.backlog(statement, transactions)
                rounds[-1].append(bench.catch_up(mirrors))
        delays = [statistics.quantiles(bench.delays(mirror, min(500, rows // 100)), n=100) for mirror in mirrors]

    table: list[Sequence[str]] = []
    for place, (label, changes, *_) in enumerate([(f"the first copy of {rows:,} rows", rows, "", 0), *backlogs]):
        ours, theirs = (changes / statistics.median(seconds[place][side] for seconds in rounds) for side in range(2))
        table.append((label, f"{ours:,.0f} rows/s", f"{theirs:,.0f} rows/s", f"{ours / theirs:.2f}×", "0.5×" + report.missed(ours >= theirs / 2)))
    for label, cut in (("median", 49), ("p99", 98)):
        table.append((f"delay of one update, {label}", *(f"{side[cut]:.1f} ms" for side in delays), "", ""))
    report.show("follow", ("work", "`lockstep follow`", "PostgreSQL's subscriber", "ratio", "target"), table, arguments.publish)
