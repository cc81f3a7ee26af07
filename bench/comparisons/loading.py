"""The memory that `lockstep load` takes for a 1 GB CSV, and the Python client's rate of loading vectors beside the Rust client's."""

import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import lockstep
import numpy as np

from bench.shared import ROOT, report
from bench.shared.nodes import BINARY, Cluster

CSV_BYTES = 10**9
VECTORS, DIMENSIONS, ROUNDS = 100_000, 384, 5
RUST_LOADER = Path(os.environ.get("LOCKSTEP_LOAD_VECTORS", ROOT / "target/release/examples/load_vectors"))


def write_csv(path: Path) -> tuple[int, int]:
    """Gives the number of rows, and the sum of their `stock`."""
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{word}" for word in rng.integers(50_000, size=rng.integers(10, 50))) for _ in range(1000)]
    rows = stock = 0
    with path.open("w") as file:
        file.write("id,zip,price,stock,added,description\n")
        while file.tell() < CSV_BYTES:
            keys = range(rows, rows := rows + 10_000)
            file.writelines(f'{n},{n % 99_991:05},{n % 9973 / 4},{n % 97},2024-01-{n % 28 + 1:02},"{texts[n % 1000]}, new"\n' for n in keys)
            stock += sum(n % 97 for n in keys)
    return rows, stock


def memory(folder: Path, publishing: bool) -> None:
    report.progress("writing and loading the CSV")
    rows, stock = write_csv(path := folder / "rows.csv")
    with Cluster(size=1) as cluster, lockstep.Client(cluster.urls) as client:
        # A child's peak starts at that of the process that forked it, so the command is started by a small one.
        command = ["/usr/bin/time", "--format", "%M", "--output", str(folder / "peak"), str(BINARY), "load", "rows", str(path)]
        summary = json.loads(subprocess.check_output([*command, "--url", cluster.urls[0]]))
        totals = client.table("rows").aggregate(["count(*)", "sum(stock)"])[0]
    report.require([summary["written"], *totals.values()] == [rows, rows, stock], f"{summary} and {totals} for {rows} rows")
    peak = int((folder / "peak").read_text()) / 1024
    measured = [(f"{path.stat().st_size / 1e9:.2f} GB of CSV, {rows:,} rows", f"{peak:.0f} MiB", "under 300 MiB")]
    report.show("loading-memory", ["file", "peak memory of `lockstep load`", "target"], measured, publishing)
    path.unlink()


def rates(folder: Path, publishing: bool) -> None:
    if not RUST_LOADER.exists():
        raise SystemExit("first run: cargo build --release -p lockstep-client --example load_vectors")
    matrix = np.random.default_rng(0).normal(size=(VECTORS, DIMENSIONS)).astype("<f4")
    matrix.tofile(path := folder / "vectors.f32")
    seconds: dict[str, list[float]] = {"Rust": [], "Python": []}
    with Cluster() as cluster, lockstep.Client(cluster.urls) as client:
        for turn in range(2 * ROUNDS):
            # In the order ABBA, so that neither side always follows the other.
            side = "Rust" if turn % 4 in (0, 3) else "Python"
            table = client.table(f"vectors{turn}")
            table.create({"id": "int64", "emb": lockstep.Vector(DIMENSIONS)}, key="id")
            table.query()
            if side == "Rust":
                taken = float(subprocess.check_output([RUST_LOADER, cluster.urls[0], table.name, path, str(DIMENSIONS)]))
            else:
                started = time.perf_counter()
                table.upsert({"id": np.arange(VECTORS), "emb": matrix})
                taken = time.perf_counter() - started
            report.progress(f"{side}: {taken:.2f} s")
            seconds[side].append(taken)
            sample = table.query(filter="id % 1000 = 999", select=["emb"], limit=VECTORS // 1000).to_numpy("emb")
            whole = table.query(count=True).total == VECTORS and np.array_equal(sample, matrix[999::1000])
            report.require(whole, f"the {side} client's table differs from the matrix")
            table.drop()
    rate = {side: VECTORS / statistics.median(times) for side, times in seconds.items()}
    cells = [f"{rate[side]:,.0f} ({VECTORS / max(times):,.0f} to {VECTORS / min(times):,.0f})" for side, times in seconds.items()]
    headings = ["Rust, vectors/s (range)", "Python, vectors/s (range)", "Python ÷ Rust", "target"]
    share = rate["Python"] / rate["Rust"]
    report.show("loading-rates", headings, [[*cells, f"{share:.0%}", f"at least 80%{report.missed(share >= 0.8)}"]], publishing)


def main() -> None:
    parts = {"memory": memory, "rates": rates}
    parser = report.parser(__doc__)
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="lockstep-bench-") as folder:
        for name in [arguments.only] if arguments.only else parts:
            parts[name](Path(folder), arguments.publish)
