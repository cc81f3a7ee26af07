"""The alert rules and the dashboard in `cluster/` parse, and name only metrics that a node exports."""

import json
import re
import subprocess
from pathlib import Path

from harness import eventually, text_index

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "cluster/alerts.yml"
DASHBOARD = ROOT / "cluster/dashboard.json"


def check_rules(path):
    result = subprocess.run(["promtool", "check", "rules", path], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_alerts_parse_and_each_has_its_advice():
    check_rules(ALERTS)
    alerts = set(re.findall(r"alert: (\w+)", ALERTS.read_text()))
    assert alerts and alerts <= set(re.findall(r"Lockstep\w+", (ROOT / "docs/operations.md").read_text()))


def test_the_dashboards_queries_parse(tmp_path):
    queries = [target["expr"] for panel in json.loads(DASHBOARD.read_text())["panels"] for target in panel["targets"]]
    rules = [{"record": f"panel{number}", "expr": query.replace("$__rate_interval", "1m")} for number, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    check_rules(tmp_path / "rules.yml")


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
