"""Compares durable one-row writes and linearizable reads with etcd, three nodes each.

    python -m bench keys [--publish]

The sides take turns, and each reports its median round. Every read is checked.
"""

from bench.peers.etcd import Etcd
from bench.shared import driver, report
from bench.shared.nodes import Cluster

WORKS = [
    ("durable write, 1 in flight", "put", 1, 1.5),
    ("durable write, 128 in flight", "put", 128, 5.0),
    ("linearizable get, 128 in flight", "get", 128, 2.0),
]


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

        def race(work: str, concurrency: int) -> dict[str, list[driver.Figures]]:
            options = {"keys": arguments.keys, "concurrency": concurrency, "seconds": arguments.seconds}
            return driver.alternate(
                arguments.rounds, list(urls), lambda store, seed: driver.run(store, work, urls[store], seed=seed, **options)
            )

        rows, bars = [], []
        for label, work, concurrency, target in WORKS:
            report.progress(label)
            figures = race(work, concurrency)
            ratio = driver.speed(figures["lockstep"]) / driver.speed(figures["etcd"])
            rows.append([label, driver.cell(figures["lockstep"]), driver.cell(figures["etcd"]), f"{ratio:.2f}×", f"≥ {target:g}×"])
            bars.append((label, ratio, target))
    report.show("keys", ["work", "Lockstep", theirs.name, "ratio", "target"], rows, arguments.publish)
    if arguments.publish:
        report.plot("keys", bars)
