"""Compares durable one-row writes and linearizable reads with etcd, three nodes each.

    python -m bench keys [--publish]

The sides take turns, and each reports its median round. Every read is checked.
"""

import statistics

from bench.peers.etcd import Etcd
from bench.shared import driver, report
from bench.shared.nodes import Cluster, cpu_seconds

WORKS = [
    ("durable write, 1 in flight", "put", 1, 1.5),
    ("durable write, 128 in flight", "put", 128, 3.0),
    ("linearizable get, 128 in flight", "get", 128, 2.5),
]
CPU_TARGET = 5.0


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--keys", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3, help="of one round")
    arguments = parser.parse_args()
    driver.build()
    with Cluster() as ours, Etcd() as theirs:
        urls = {"lockstep": ours.urls, "etcd": theirs.urls}
        driver.http("PUT", ours.urls[0] + driver.TABLE, driver.KEY_TABLE)
        for store, nodes in urls.items():
            driver.run(store, "put", nodes, keys=arguments.keys, concurrency=128)

        pids = {"lockstep": [node.process.pid for node in ours.nodes], "etcd": [node.process.pid for node in theirs.nodes]}

        def race(work: str, concurrency: int) -> dict[str, list[driver.Figures]]:
            def measure(store: str, seed: int) -> driver.Figures:
                before = sum(map(cpu_seconds, pids[store]))
                figures = driver.run(store, work, urls[store], seed=seed, keys=arguments.keys, concurrency=concurrency, seconds=arguments.seconds)
                return figures | {"microseconds": 1e6 * (sum(map(cpu_seconds, pids[store])) - before) / figures["succeeded"]}

            return driver.alternate(arguments.rounds, list(urls), measure)

        rows, bars = [], []
        for label, work, concurrency, target in WORKS:
            report.progress(label)
            figures = race(work, concurrency)
            ratio = driver.speed(figures["lockstep"]) / driver.speed(figures["etcd"])
            rows.append([label, driver.cell(figures["lockstep"]), driver.cell(figures["etcd"]), f"{ratio:.2f}×", report.at_least(target, ratio)])
            bars.append((label, ratio, target))
            if work == "put" and concurrency > 1:
                own, other = (statistics.median(each["microseconds"] for each in figures[store]) for store in urls)
                label = "the nodes' CPU time for one such write"
                rows.append([label, f"{own:.0f} µs", f"{other:.0f} µs", f"{other / own:.2f}×", report.at_least(CPU_TARGET, other / own)])
                bars.append((label, other / own, CPU_TARGET))
    report.show("keys", ["work", "Lockstep", theirs.name, "ratio", "target"], rows, arguments.publish)
    if arguments.publish:
        report.plot("keys", bars)
