"""More work than a node can do: it sheds what does not fit, and stops what nobody waits for."""

import json
import re
import subprocess
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import grpc
import pyarrow as pa
import pytest

from harness import BINARY, Cluster, eventually, text_index, vector_index
from wire import Rpc, cpu_seconds, fetch, half_sent, ipc, metric, peak_mebibytes, refusal, samples

MIB = 1 << 20
ROWS = 200_000
# No row passes, and only testing each clause on each row shows that.
COSTLY = " OR ".join(f"body LIKE '%absent_{i}%'" for i in range(2000))


def test_bytes_in_flight_are_bounded_and_small_requests_still_pass(tmp_path):
    with Cluster(tmp_path, size=1, flags=["--max-inflight-bytes", "8MiB"]) as small, Rpc(small.nodes[0]) as rpc:
        table, rows = small.create({"id": "int64", "body": "string"}), [{"id": 1, "body": "x" * 2 * MIB}]
        with half_sent(table.node, f"/v1/tables/{table.name}/write", b" " * 7 * MIB, 6 * MIB):
            eventually(lambda: metric(table.node, "lockstep_inflight_bytes") == 6 * MIB)
            shed = refusal(table.upsert, rows)
            assert (shed.status, shed.outcome) == (429, "not_applied")
            assert refusal(table.write, [{"upsert": rows[0]}], request_id="perhaps-sent-before").outcome == "unknown"
            assert refusal(rpc, "Write", table=table.name, rows=ipc(id=[1], body=[rows[0]["body"]])).code == "overloaded"
            assert table.ids() == []
        eventually(lambda: metric(table.node, "lockstep_inflight_bytes") == 0)
        table.upsert(rows)


def test_replies_that_nobody_reads_are_bounded(tmp_path):
    with Cluster(tmp_path, size=1, flags=["--max-inflight-bytes", "8MiB"]) as small, ExitStack() as stack:
        table, body = small.create({"id": "int64", "body": "string"}), json.dumps({"keys": [{"id": 1}] * 40}).encode()
        table.upsert([{"id": 1, "body": "x" * (MIB // 2)}])
        # All hundred arrive before the first reply exists. Together they would take 2 GiB.
        table.node.pause()
        waiting = [stack.enter_context(half_sent(table.node, f"/v1/tables/{table.name}/get", body, len(body))) for _ in range(100)]
        table.node.resume()
        responses = [connection.getresponse() for connection in waiting]
        assert {response.status for response in responses} == {200, 429}
        assert peak_mebibytes(table.node) < 700
        stack.close()
        eventually(lambda: metric(table.node, "lockstep_inflight_bytes") == 0)
        assert table.get(1)


def test_requests_are_bounded_and_end_with_their_deadline_or_their_client(tmp_path):
    with Cluster(tmp_path, flags=["--max-requests", "2"]) as cluster, Rpc(cluster.nodes[0]) as rpc:
        table, node = cluster.create({"id": "int64"}), cluster.nodes[0]
        # Without a majority, a request waits.
        for other in cluster.nodes[1:]:
            other.kill()
        path, write = f"/v1/tables/{table.name}", {"ops": [{"upsert": {"id": 1}}]}
        late = refusal(fetch, node, "POST", f"{path}/write", write, {"Lockstep-Timeout-Ms": "50"})
        assert (late.code, late.outcome, "deadline" in late.message) == ("unavailable", "unknown", True)

        with half_sent(node, f"{path}/query", b"{}", 2):
            waiting = rpc.channel.unary_unary("/lockstep.v1.Lockstep/Query").future(Rpc.encode("Query", table=table.name))
            eventually(lambda: metric(node, "lockstep_inflight_requests") == 2)
            assert refusal(table.ids, consistency="local").status == 429
            assert refusal(rpc, "ListTables").status == grpc.StatusCode.RESOURCE_EXHAUSTED
            assert fetch(node, "GET", "/healthz")
            waiting.cancel()
        for protocol in ("http", "grpc"):
            sample = f'lockstep_requests_total{{operation="query",protocol="{protocol}",code="cancelled"}}'
            eventually(lambda sample=sample: metric(node, sample) == 1)
        assert table.ids(consistency="local") == []


@pytest.fixture(scope="module")
def costly(tmp_path_factory):
    """A cluster, a table with a shard on each node, and the CPU seconds that `COSTLY` takes over all of its rows."""
    with Cluster(tmp_path_factory.mktemp("costly")) as cluster, Rpc(cluster.nodes[0]) as rpc:
        table = cluster.create({"id": "int64", "body": "string", "emb": 1}, shards=3, replicas=1, indexes=[text_index(), vector_index()])
        for start in range(0, ROWS, 50_000):
            ids = pa.array(range(start, start + 50_000))
            vectors = pa.FixedSizeListArray.from_arrays(ids.cast(pa.float32()), 1)
            rpc("Write", table=table.name, rows=ipc(id=ids, body=["some words that every row has"] * len(ids), emb=vectors))
        table.flush()
        table.wait_indexed()
        wait_idle(cluster)
        before = cpu_seconds(*cluster.nodes)
        assert table.ids(filter=f"id < {ROWS // 40} AND ({COSTLY})") == []
        yield cluster, table, 40 * (cpu_seconds(*cluster.nodes) - before)


def wait_idle(cluster):
    def idle():
        before = cpu_seconds(*cluster.nodes)
        time.sleep(0.5)
        return cpu_seconds(*cluster.nodes) - before < 0.05

    eventually(idle, 120)


@pytest.mark.parametrize("method, fields", [
    ("Query", {}), ("Query", {"text": {"query": "words"}}), ("Query", {"vector": {"near": [0], "exact": True}}),
    ("Aggregate", {"metrics": ["count(*)"]})], ids=["scan", "text", "vector", "aggregate"])
@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_search_stops_in_every_shard_when_its_client_leaves(costly, protocol, method, fields):
    cluster, table, whole = costly
    before = [cpu_seconds(node) for node in cluster.nodes]

    def wait_until_all_search():
        eventually(lambda: all(cpu_seconds(node) > used + 0.1 for node, used in zip(cluster.nodes, before, strict=True)))

    if protocol == "http":
        body = json.dumps({**fields, "filter": COSTLY}).encode()
        with half_sent(table.node, f"/v1/tables/{table.name}/{method.lower()}", body, len(body)):
            wait_until_all_search()
    else:
        with Rpc(table.node) as rpc:
            message = Rpc.encode(method, table=table.name, filter=COSTLY, **fields)
            call = rpc.channel.unary_unary(f"/lockstep.v1.Lockstep/{method}").future(message)
            wait_until_all_search()
            assert call.cancel()
    wait_idle(cluster)
    assert cpu_seconds(*cluster.nodes) - sum(before) < whole / 4


def test_a_search_stops_in_every_shard_at_its_deadline(costly):
    cluster, table, whole = costly
    with Rpc(table.node) as rpc:
        for attempt in [lambda: fetch(table.node, "POST", f"/v1/tables/{table.name}/query", {"filter": COSTLY}, {"Lockstep-Timeout-Ms": "300"}),
                        lambda: rpc.send("Scan", Rpc.encode("Scan", table=table.name, filter=COSTLY), timeout=0.3)]:
            before = cpu_seconds(*cluster.nodes)
            assert "deadline" in refusal(attempt).message.lower()
            wait_idle(cluster)
            assert cpu_seconds(*cluster.nodes) - before < whole / 4


def replies(cluster):
    """How many reads and writes have ended with each code."""
    counts = Counter()
    for node in cluster.nodes:
        for sample, count in samples(node).items():
            if match := re.fullmatch(r'lockstep_requests_total\{operation="(query|get|write)",.*code="(\w+)"\}', sample):
                counts[match.groups()] += count
    return counts


def elections(cluster):
    return sum(metric(node, "lockstep_raft_elections_total") for node in cluster.nodes)


def assert_unharmed(cluster, table, elected):
    assert {code for _, code in replies(cluster)} == {"ok", "overloaded"}
    assert elections(cluster) == elected
    assert max(map(peak_mebibytes, cluster.nodes)) < 512
    assert cluster.nodes[0].call("POST", f"/v1/tables/{table}/verify")["status"] == "identical"


def test_at_ten_times_the_sustainable_rate_a_node_sheds_load_and_keeps_its_leaders(tmp_path):
    """The searches are costly, so that one thread can send ten times as many as are served."""
    with Cluster(tmp_path, flags=["--max-requests", "64"]) as cluster, Rpc(cluster.nodes[0]) as rpc:
        table = cluster.create({"id": "int64", "body": "string"}, shards=3)
        table.upsert({"id": i, "body": "some words that every row has"} for i in range(10_000))
        search = Rpc.encode("Query", table=table.name, filter=" OR ".join(COSTLY.split(" OR ")[:250]))
        write = Rpc.encode("Write", table=table.name, rows=ipc(id=[0], body=["changed"]))
        query, upsert = (rpc.channel.unary_unary(f"/lockstep.v1.Lockstep/{method}").future for method in ("Query", "Write"))

        def send(number):
            return query(search) if number % 4 else upsert(write)

        started = time.monotonic()
        assert not any(call.exception() for call in [send(number) for number in range(40)])
        pause = (time.monotonic() - started) / 40 / 10
        elected, started, calls = elections(cluster), time.monotonic(), []
        for number in range(1500):
            time.sleep(max(0, started + number * pause - time.monotonic()))
            calls.append(send(number))
        assert {call.code().name for call in calls} == {"OK", "RESOURCE_EXHAUSTED"}
        assert_unharmed(cluster, table.name, elected)


def test_a_flood_of_small_requests_on_every_node_is_shed_too(own_cluster):
    """The load generator shares the machine, so it sends as many as it can, and fewer than it is asked to."""
    urls = ",".join(f"http://{node.address}" for node in own_cluster.nodes)
    command = [Path(BINARY).with_name("lockstep-bench"), "churn", "--url", urls, "--table", "flood", "--keep", "--rows", "5000",
               "--shards", "3", "--rate", "1000000", "--concurrency", "3000", "--seconds", "5", "--no-retries", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as flood:
        # The new table's groups have had their first elections by the time that it is read.
        eventually(lambda: replies(own_cluster)["query", "ok"], 120)
        elected = elections(own_cluster)
        assert json.loads(flood.communicate()[0])["run"]["wrong"] == 0
    assert_unharmed(own_cluster, "flood", elected)
