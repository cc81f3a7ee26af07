"""Runs rounds of the load driver in bench/driver, which treats Lockstep and its peers alike."""

import json
import os
import statistics
import subprocess
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from bench.shared import ROOT, report
from bench.shared.nodes import BINARY

TABLE = "/v1/tables/bench"
TEXT_TABLE = {
    "columns": [{"name": "id", "type": "int64"}, {"name": "body", "type": "string"}],
    "key": ["id"],
    "shards": 1,
    "indexes": [{"name": "body", "kind": "text", "column": "body"}],
}
KEY_TABLE = {"columns": [{"name": "key", "type": "string"}, {"name": "value", "type": "string"}], "key": ["key"], "shards": 1}

Figures = dict[str, Any]


def build(packages: Sequence[str] = ("lockstep", "lockstep-bench-peers")) -> None:
    """With LOCKSTEP_BIN set, the programs must have been built already."""
    if "LOCKSTEP_BIN" not in os.environ:
        subprocess.run(["cargo", "build", "--release", *(f"--package={name}" for name in packages)], cwd=ROOT, check=True)


def program(name: str) -> Path:
    """One of the benchmarks' own. It need not be built with the server's profile."""
    beside = BINARY.with_name(name)
    return beside if beside.exists() else ROOT / "target/release" / name


def http(method: str, url: str, body: object = None, seconds: float = 120) -> Any:
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(
        urllib.request.Request(url, data, {"content-type": "application/json"}, method=method), timeout=seconds
    ) as reply:
        return json.load(reply)


def run(store: str, work: str, urls: Sequence[str], **options: object) -> Figures:
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = [str(program("lockstep-bench-peers")), store, work, f"--urls={','.join(urls)}", *flags]
    figures: Figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    report.require(figures["first_fault"] is None, f"{store}, {figures['first_fault']}")
    return figures


def race_text(race: object) -> Any:
    """The figures of the program in bench/text-engine."""
    build([engine := "lockstep-bench-text-engine"])
    return json.loads(subprocess.run([program(engine)], input=json.dumps(race), text=True, stdout=subprocess.PIPE, check=True).stdout)


def alternate(rounds: int, stores: Sequence[str], measure: Callable[[str, int], Figures]) -> dict[str, list[Figures]]:
    """Each store's figures, by round. The stores take turns to go first."""
    figures: dict[str, list[Figures]] = {store: [] for store in stores}
    for number in range(rounds):
        for store in reversed(stores) if number % 2 else stores:
            figures[store].append(measure(store, number))
        report.progress(", ".join(f"{store} {figures[store][-1]['per_second']:,.0f}/s" for store in stores))
    return figures


def speed(rounds: Sequence[Figures]) -> float:
    return float(statistics.median(figures["per_second"] for figures in rounds))


def latency(rounds: Sequence[Figures], percentile: str) -> float:
    """The median round's, in milliseconds."""
    return float(statistics.median(kind[percentile] for figures in rounds for kind in figures["latency_ms"].values()))


def cell(rounds: Sequence[Figures]) -> str:
    return f"{speed(rounds):,.0f}/s, p99 {latency(rounds, 'p99'):.1f} ms"
