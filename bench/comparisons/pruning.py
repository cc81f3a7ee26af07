"""What zone maps, pushed-down limits, cursors and a JSON index save, on a million rows of which 30% were overwritten."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import lockstep
import numpy as np
import pyarrow as pa

from bench.shared import report
from bench.shared.nodes import Cluster

ROWS, OVERWRITTEN, SKUS = 1_000_000, 0.3, 100_000
ROUNDS = 45

Row = tuple[str, str, str]


def load(table: lockstep.Table) -> np.ndarray[Any, Any]:
    """Gives each row's visible sku. `meta.indexed` and `meta.plain` both hold it, and only the first has an index."""
    columns: dict[str, Any] = {"id": "int64", "follows": "int64", "meta": "json"}
    table.create(columns, key="id", indexes=[lockstep.ValueIndex("meta", path="indexed")], auto_compact=False)
    rng, skus = np.random.default_rng(0), np.zeros(ROWS, dtype=np.int64)
    for ids in (np.arange(ROWS), rng.permutation(ROWS)[: int(ROWS * OVERWRITTEN)]):
        skus[ids] = rng.integers(SKUS, size=len(ids))
        meta = pa.array([f'{{"indexed":{sku},"plain":{sku}}}' for sku in skus[ids].tolist()])
        table.upsert({"id": ids, "follows": ids * 10 + rng.integers(10, size=len(ids)), "meta": meta})
        table.flush()
    table.wait_indexed()
    return skus


def total(page: lockstep.Page, field: str) -> int:
    return sum(shard[field] for shard in page.plan)


def blocks(table: lockstep.Table) -> list[Row]:
    full = table.query(filter="follows % 10 >= 0", count=True, explain=True)
    report.require(full.total == ROWS, "the full scan missed rows")
    all_blocks = total(full, "blocks_read")
    rows = [("blocks read by a full scan", f"{all_blocks} of {total(full, 'blocks')}", "at least 192" + report.missed(all_blocks >= 192))]
    for label, where, matches, target in [
        ("a key range", "id >= 500000 AND id < 520000", 20_000, "at most 1/16"),
        ("a value that follows the key", "follows >= 5000000 AND follows < 5200000", 20_000, "at most 1/16"),
        ("a value that matches nothing", "follows = -1", 0, "none"),
    ]:
        page = table.query(filter=where, count=True, explain=True)
        report.require(page.total == matches, f"{where} matched {page.total} rows")
        read = total(page, "blocks_read")
        is_met = read <= (all_blocks / 16 if matches else 0)
        rows.append((f"blocks read for {label}, `{where}`", f"{read} (1/{all_blocks / read:.0f})" if read else "0", target + report.missed(is_met)))
    first = table.query(limit=10, explain=True)
    report.require([row["id"] for row in first] == list(range(10)), "limit 10 gave other rows")
    read = total(first, "rows_read")
    return [*rows, ("rows read for `limit 10`", f"{read:,} ({read / ROWS:.3%})", "under 1%" + report.missed(read < ROWS / 100))]


def milliseconds(*sides: Callable[[int], None]) -> list[float]:
    """Each side's median, taking turns."""

    def timed(side: Callable[[int], None], number: int) -> float:
        start = time.perf_counter()
        side(number)
        return 1000 * (time.perf_counter() - start)

    rounds = [[timed(side, number) for side in sides] for number in range(ROUNDS)]
    return [statistics.median(turns) for turns in zip(*rounds, strict=True)]


def json_index(table: lockstep.Table, skus: np.ndarray[Any, Any]) -> Row:
    expected = [np.flatnonzero(skus == sku).tolist() for sku in range(ROUNDS)]

    def through(path: str) -> Callable[[int], None]:
        def find(sku: int) -> None:
            found = table.query(filter=f"meta.{path} = {sku}", select="id", limit=1000)
            report.require(found.to_numpy("id").tolist() == expected[sku], f"meta.{path} = {sku} gave other rows")

        return find

    indexed, plain = milliseconds(through("indexed"), through("plain"))
    target = "at least 20×" + report.missed(plain >= 20 * indexed)
    return ("a JSON equality, with and without its index", f"{indexed:.2f} ms; {plain:.1f} ms ({plain / indexed:.0f}×)", target)


def deep_page(table: lockstep.Table) -> Row:
    cursor = None
    for _ in range(999):
        cursor = table.query(limit=100, cursor=cursor).cursor

    def page(start: str | None, first_id: int) -> Callable[[int], None]:
        return lambda _: report.require(table.query(limit=100, cursor=start).to_numpy("id")[0] == first_id, "a page began elsewhere")

    first, deep = milliseconds(page(None, 0), page(cursor, 99_900))
    return ("pages 1 and 1,000 of a scan, 100 rows each", f"{first:.2f} ms; {deep:.2f} ms", "about the same")


def main() -> None:
    arguments = report.parser(__doc__).parse_args()
    with Cluster() as cluster, lockstep.Client(cluster.urls) as client:
        table = client.table("pruning")
        skus = load(table)
        rows = [*blocks(table), json_index(table, skus), deep_page(table)]
    report.show("pruning", ["measure", "result", "target"], rows, arguments.publish)
