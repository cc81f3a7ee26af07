"""Request metrics, JSON logs, the slow-query log, and traces at an OTLP receiver that the test starts."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from harness import Cluster, eventually, text_index
from wire import Rpc, certificates, fetch, metric, refusal, samples

ROOT = Path(__file__).resolve().parents[2]
SCHEMA = {"id": "int64", "body": "string"}
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def attributes(holder):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in holder.attributes}


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, _context):
        self.spans += [{**attributes(group.resource), **attributes(span), "name": span.name, "trace": span.trace_id.hex(),
                        "id": span.span_id.hex(), "parent": span.parent_span_id.hex()}
                       for group in request.resource_spans for scope in group.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@contextmanager
def http_receiver(collector):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["Content-Length"]))
            collector.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@contextmanager
def grpc_receiver(collector, tls=None):
    server = grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    port = server.add_secure_port("127.0.0.1:0", tls) if tls else server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield port
    finally:
        server.stop(None)


@pytest.mark.parametrize("protocol, receiver", [("http/protobuf", http_receiver), ("grpc", grpc_receiver)])
def test_one_trace_follows_a_query_to_each_shard(tmp_path, monkeypatch, protocol, receiver):
    collector = Collector()
    with receiver(collector) as port:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "100")
        with Cluster(tmp_path) as cluster:
            table = cluster.create(SCHEMA, indexes=[text_index()], shards=6, replicas=1)
            table.upsert({"id": i, "body": "raft"} for i in range(50))
            reply = fetch(table.node, "POST", f"/v1/tables/{table.name}/query", {"text": {"query": "raft"}, "explain": True},
                          {"traceparent": f"00-{TRACE}-{PARENT}-01"})
            asked = {(str(shard["shard"]), shard["node"]) for shard in reply["plan"]["shards"]}
            assert len(asked) == 6 and len({node for _, node in asked}) == 3

            def whole_trace():
                spans = {span["id"]: span for span in collector.spans if span["trace"] == TRACE}
                read = {(str(span["shard"]), span["service.instance.id"]) for span in spans.values() if span["name"] == "shard.read"}
                roots = [span for span in spans.values() if span["parent"] not in spans]
                return read == asked and len(roots) == 1 and roots[0]

            root = eventually(whole_trace)
    expected = {"name": "query", "parent": PARENT, "table": table.name, "code": "ok", "service.name": "lockstep"}
    assert {name: root[name] for name in expected} == expected


@pytest.mark.parametrize("variables, exported", [
    ({}, True), ({"OTEL_SDK_DISABLED": "true"}, False), ({"OTEL_TRACES_EXPORTER": "none"}, False),
    ({"OTEL_TRACES_SAMPLER": "always_off"}, False), ({"OTEL_TRACES_EXPORTER": "console, OTLP"}, True)])
def test_the_last_spans_are_sent_at_a_stop_unless_tracing_is_off(tmp_path, monkeypatch, variables, exported):
    collector = Collector()
    with http_receiver(collector) as port:
        for name, value in {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "OTEL_SERVICE_NAME": "search",
                            "OTEL_BSP_SCHEDULE_DELAY": "600000", **variables}.items():
            monkeypatch.setenv(name, value)
        with Cluster(tmp_path, size=1) as cluster:
            cluster.create(SCHEMA)
            cluster.nodes[0].process.terminate()
            assert cluster.nodes[0].process.wait(30) == 0
    assert (("search", "create_table") in {(span["service.name"], span["name"]) for span in collector.spans}) == exported


@pytest.mark.parametrize("variables, warning", [
    ({"OTEL_TRACES_EXPORTER": "zipkin"}, '"zipkin" is ignored'),
    ({"OTEL_EXPORTER_OTLP_ENDPOINT": "not a url", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "no traces are sent")])
def test_a_variable_that_cannot_be_used_gives_a_warning_and_the_node_starts(tmp_path, monkeypatch, variables, warning):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with Cluster(tmp_path, size=1) as cluster:
        assert warning in cluster.nodes[0].log.read_text()


def test_spans_reach_a_grpc_receiver_over_tls(tmp_path, monkeypatch):
    collector, (authority, certificate, key) = Collector(), certificates(tmp_path / "tls")
    with grpc_receiver(collector, grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])) as port:
        for name, value in {"OTEL_EXPORTER_OTLP_ENDPOINT": f"https://127.0.0.1:{port}", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
                            "OTEL_BSP_SCHEDULE_DELAY": "100", "SSL_CERT_FILE": str(authority)}.items():
            monkeypatch.setenv(name, value)
        with Cluster(tmp_path, size=1) as cluster:
            cluster.create(SCHEMA)
            eventually(lambda: any(span["name"] == "create_table" for span in collector.spans))


def test_requests_are_counted_and_timed_by_operation_protocol_and_code(tmp_path):
    with Cluster(tmp_path, size=1) as cluster, Rpc(cluster.nodes[0]) as rpc:
        table = cluster.create(SCHEMA)
        for _ in range(3):
            table.query()
        refusal(table.query, filter="nope = 1")
        refusal(rpc, "Query", table="absent")
        refusal(table.node.call, "GET", "/made-up")
        for sample, count in [('requests_total{operation="query",protocol="http",code="ok"}', 3),
                              ('requests_total{operation="query",protocol="http",code="invalid_argument"}', 1),
                              ('requests_total{operation="query",protocol="grpc",code="not_found"}', 1),
                              ('request_seconds_bucket{operation="query",protocol="http",le="+Inf"}', 4)]:
            assert metric(table.node, f"lockstep_{sample}") == count, sample
        text = fetch(table.node, "GET", "/metrics")
    assert all(line.startswith(("lockstep_", "#")) for line in text.splitlines() if line)
    assert "made-up" not in text and "absent" not in text


def test_metrics_follow_what_happens_to_a_cluster(own_cluster):
    table = own_cluster.create(SCHEMA, indexes=[text_index()], shards=3, auto_compact=False, history_seconds=0)
    node = table.node
    for rows in (6000, 4000):
        table.upsert({"id": i, "body": "row"} for i in range(rows))
        table.flush()
    for _ in range(2):
        table.scores("row")
    eventually(lambda: metric(node, "lockstep_hidden_rows") == 4000)
    for name in ("cache_hits_total", "cache_misses_total", "compaction_debt_bytes", "disk_free_bytes", "stored_bytes", "ready"):
        eventually(lambda name=name: metric(node, f"lockstep_{name}") > 0)
    table.compact()
    eventually(lambda: metric(node, "lockstep_hidden_rows") == 0)
    for name in ("raft_fsync", "flush", "compaction"):
        assert metric(node, f'lockstep_{name}_seconds_bucket{{le="60"}}') > 0
    assert not any("quantile" in sample for sample in samples(node))

    def total(name):
        return sum(metric(survivor, f"lockstep_{name}") for survivor in own_cluster.nodes[:2])

    eventually(lambda: metric(own_cluster.nodes[2], "lockstep_leaders") > 0)
    elections = total("raft_elections_total")
    own_cluster.nodes[2].kill()
    eventually(lambda: table.write([{"delete": {"id": 1}}]))
    eventually(lambda: total("raft_elections_total") > elections and total("raft_lag_entries") > 0 and total("nodes_down") == 2)


def test_the_manual_lists_exactly_the_metrics_in_the_code():
    code = "".join(file.read_text() for file in ROOT.glob("crates/*/src/**/*.rs"))
    listed = re.findall(r"`(lockstep_\w+)`", (ROOT / "docs/monitoring.md").read_text())
    assert set(listed) == set(re.findall(r'(?:counter|gauge|histogram)!\(\s*"(\w+)"', code))


@pytest.mark.parametrize("threshold, logged", [("0", 1), ("600000", 0)])
def test_json_logs_name_a_slow_query_but_not_its_values(tmp_path, threshold, logged):
    with Cluster(tmp_path, size=1, flags=["--log-format", "json", "--slow-query-ms", threshold]) as cluster:
        table = cluster.create(SCHEMA, indexes=[text_index()])
        table.query(text={"query": "private words"}, filter="body != $body", params={"body": "private value"})
    text = table.node.log.read_text()
    events = [json.loads(line) for line in text.splitlines()]
    assert events and all({"timestamp", "level", "target", "message"} <= event.keys() for event in events)
    slow = [(event["operation"], event["table"], event["search"], event["filter"], event["code"])
            for event in events if event["target"] == "lockstep::slow_query"]
    assert slow == [("query", table.name, "text", "body != $body", "ok")] * logged
    assert "private" not in text
