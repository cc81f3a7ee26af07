"""Compares the time without writes after the leader is lost with etcd, three nodes each.

    python -m bench failover [--publish]

A killed process closes its connections. A frozen one leaves them open, as a machine that loses power does.
Every acknowledged write is read back at the end.
"""

import base64
import itertools
import os
import random
import signal
import statistics
import time
from collections.abc import Sequence
from http.client import HTTPException

from bench.peers.etcd import Etcd, Member
from bench.shared import driver, report
from bench.shared.driver import http
from bench.shared.nodes import Cluster, Node, wait_until

FAULTS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}
# etcd holds a write that it forwarded to a lost leader for seven seconds, so a client does better to try again.
ATTEMPT_SECONDS = 0.05
STEADY_SECONDS = (0.5, 0.7)


class LockstepSide:
    def __init__(self, cluster: Cluster) -> None:
        self.nodes, self.table = cluster.nodes, cluster.urls[0] + driver.TABLE
        http("PUT", self.table, driver.KEY_TABLE)

    def leaders(self) -> Sequence[Node]:
        names = {replica["node"] for replica in http("GET", self.table)["layout"] if replica["leader"]}
        return [node for node in self.nodes if node.name in names]

    def put(self, url: str, key: str) -> None:
        http("POST", f"{url}{driver.TABLE}/write", {"ops": [{"upsert": {"key": key, "value": key}}]}, ATTEMPT_SECONDS)

    def holds(self, key: str) -> bool:
        return http("POST", f"{self.table}/get", {"keys": [{"key": key}]})["rows"][0] is not None


class EtcdSide:
    def __init__(self, cluster: Etcd) -> None:
        self.nodes = cluster.nodes

    def leaders(self) -> Sequence[Member]:
        return [node for node in self.nodes if node.leads()]

    def put(self, url: str, key: str) -> None:
        encoded = base64.b64encode(key.encode()).decode()
        http("POST", f"{url}/v3/kv/put", {"key": encoded, "value": encoded}, ATTEMPT_SECONDS)

    def holds(self, key: str) -> bool:
        return "kvs" in http("POST", f"{self.nodes[0].url}/v3/kv/range", {"key": base64.b64encode(key.encode()).decode()})


def write(side: LockstepSide | EtcdSide, urls: Sequence[str], acknowledged: list[str]) -> None:
    """Tries the nodes in turn until one takes a new key."""
    key, deadline = str(len(acknowledged)), time.monotonic() + 60
    for url in itertools.cycle(urls):
        try:
            side.put(url, key)
            return acknowledged.append(key)
        except (OSError, HTTPException) as error:
            if time.monotonic() > deadline:
                raise SystemExit(f"no write for a minute: {error}") from error
            time.sleep(0.002)


def outage(side: LockstepSide | EtcdSide, fault: signal.Signals, acknowledged: list[str]) -> float:
    """Milliseconds from the fault to the first write that is acknowledged after it."""
    # The random length keeps the fault out of step with the heartbeats.
    steady_until = time.monotonic() + random.uniform(*STEADY_SECONDS)
    while time.monotonic() < steady_until:
        write(side, [node.url for node in side.nodes], acknowledged)
        time.sleep(0.01)
    wait_until(lambda: len(side.leaders()) == 1, "one leader")
    leader = side.leaders()[0]
    survivors = [node.url for node in side.nodes if node is not leader]
    started = time.perf_counter()
    leader.process.send_signal(fault)
    # A signal takes a moment, in which the leader could still commit the write.
    os.waitid(os.P_PID, leader.process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    write(side, survivors, acknowledged)
    elapsed = time.perf_counter() - started
    leader.kill()
    leader.start()
    leader.wait_ready()
    return 1000 * elapsed


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    driver.build()
    rows, bars = [], []
    with Cluster() as ours, Etcd() as theirs:
        sides: dict[LockstepSide | EtcdSide, list[str]] = {LockstepSide(ours): [], EtcdSide(theirs): []}
        for name, fault in FAULTS.items():
            rounds = [[outage(side, fault, acknowledged) for side, acknowledged in sides.items()] for _ in range(arguments.rounds)]
            by_side = list(zip(*rounds, strict=True))
            ratio = statistics.median(by_side[1]) / statistics.median(by_side[0])
            cells = [f"{statistics.median(times):,.0f} ms ({min(times):,.0f} to {max(times):,.0f})" for times in by_side]
            rows.append([name, *cells, f"{ratio:.2f}×", report.at_least(1, ratio)])
            bars.append((f"time without writes, leader {name}", ratio, 1.0))
        for side, acknowledged in sides.items():
            report.require(all(map(side.holds, acknowledged)), f"{type(side).__name__} lost an acknowledged write")
    report.show("failover", ["leader", "Lockstep, median (range)", theirs.name, "ratio", "target"], rows, arguments.publish)
    if arguments.publish:
        report.plot("failover", bars)
