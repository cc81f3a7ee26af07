"""The alert rules and the dashboard in `cluster/` parse, and name only metrics that a node exports."""

import json
import re
import subprocess
from pathlib import Path

from harness import Cluster, eventually, text_index

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "cluster/alerts.yml"
DASHBOARD = ROOT / "cluster/dashboard.json"


def promtool(action, path):
    result = subprocess.run(["promtool", action, "rules", path], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_alerts_parse_and_each_has_its_advice():
    promtool("check", ALERTS)
    alerts = set(re.findall(r"alert: (\w+)", ALERTS.read_text()))
    assert alerts and alerts <= set(re.findall(r"Lockstep\w+", (ROOT / "docs/operations.md").read_text()))


def test_a_node_that_stops_answering_raises_an_alert_with_no_peer_to_report_it(tmp_path):
    series = {'up{job="db", instance="n1"}': "1 1 0x9", 'lockstep_build_info{job="db", instance="n1", version="1"}': "1 1 stale",
              'up{job="web", instance="other"}': "1 1 0x9"}
    firing = {"exp_labels": {"severity": "warning", "job": "db", "instance": "n1"},
              "exp_annotations": {"summary": "Prometheus cannot scrape n1."}}
    case = {"interval": "1m", "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "alert_rule_test": [{"eval_time": "10m", "alertname": "LockstepUnreachable", "exp_alerts": [firing]}]}
    (tmp_path / "case.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [case]}))
    promtool("test", tmp_path / "case.yml")


def test_the_dashboards_queries_parse(tmp_path):
    queries = [target["expr"] for panel in json.loads(DASHBOARD.read_text())["panels"] for target in panel["targets"]]
    rules = [{"record": f"panel{number}", "expr": query.replace("$__rate_interval", "1m")} for number, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", tmp_path / "rules.yml")


def test_every_metric_that_they_name_is_exported(cluster):
    table = cluster.create({"id": "int64", "body": "string"}, indexes=[text_index()])
    table.upsert([{"id": 1, "body": "word"}])
    table.scores("word")
    named = set(re.findall(r"lockstep_\w+", ALERTS.read_text() + DASHBOARD.read_text()))

    def missing():
        return named - set(re.findall(r"^lockstep_\w+", cluster.nodes[0].send("GET", "/metrics")[1].decode(), re.MULTILINE))

    try:
        eventually(lambda: not missing(), 10)
    finally:
        assert missing() == set()


def test_an_election_is_counted_once(tmp_path):
    with Cluster(tmp_path, size=1) as cluster:
        cluster.create({"id": "int64"}, shards=3).upsert({"id": key} for key in range(100))
        # Long enough for the gauges' round, which must add nothing.
        eventually(lambda: b"\nlockstep_leaders 3\n" in cluster.nodes[0].send("GET", "/metrics")[1])
        assert b"\nlockstep_raft_elections_total 4\n" in cluster.nodes[0].send("GET", "/metrics")[1]
