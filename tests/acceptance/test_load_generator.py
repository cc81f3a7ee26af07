"""Short runs of `lockstep-bench`, which checks every answer that it gets. Nothing here asserts a speed."""

import json
import subprocess
from pathlib import Path

import pytest

from harness import BINARY

KINDS = {
    "a": {"read", "update"},
    "b": {"read", "update"},
    "c": {"read"},
    "d": {"read", "insert"},
    "e": {"scan", "insert"},
    "f": {"read", "read-modify-write"},
    "write": {"update"},
    "text": {"text"},
    "vector": {"vector"},
    "hybrid": {"hybrid"},
    "churn": {"update", "text", "vector"},
}


def bench(cluster, *arguments):
    urls = ",".join(f"http://{node.address}" for node in cluster.nodes)
    command = [Path(BINARY).with_name("lockstep-bench"), *arguments, "--url", urls, "--rows", "2000", "--dimensions", "16", "--seconds", "1"]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


@pytest.mark.parametrize("workload", KINDS)
def test_each_workload_gets_right_answers(cluster, workload):
    result = bench(cluster, workload, "--json")
    assert result.returncode == 0, result.stderr
    run = json.loads(result.stdout)["run"]
    assert (run["failed"], run["wrong"], set(run["latency_ms"])) == (0, 0, KINDS[workload])
    assert sum(kind["count"] for kind in run["latency_ms"].values()) == run["succeeded"]


def test_a_fixed_rate_accounts_for_every_request_that_was_due(cluster):
    run = json.loads(bench(cluster, "a", "--json", "--rate", "200", "--keys", "uniform").stdout)["run"]
    assert run["succeeded"] + run["not_started"] == 200


def test_it_leaves_an_existing_table_alone(cluster):
    table = cluster.create({"id": "int64"})
    table.upsert([{"id": 1}])
    result = bench(cluster, "a", "--table", table.name)
    assert (result.returncode, "exists" in result.stderr, table.ids()) == (1, True, [1])
