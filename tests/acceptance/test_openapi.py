"""`/openapi.json` against the server that gives it, by Schemathesis."""

import subprocess
import sys

from harness import Cluster, text_index, vector_index
from wire import refusal

# Whether a well-formed request is accepted depends on the table, so `positive_data_acceptance` is not among them.
CHECKS = ["not_a_server_error", "status_code_conformance", "content_type_conformance", "response_schema_conformance",
          "negative_data_rejection", "unsupported_method"]


def test_the_server_keeps_to_its_openapi_document(tmp_path):
    (tmp_path / "backups").mkdir()
    with Cluster(tmp_path, size=1, flags=["--backup-url", (tmp_path / "backups").as_uri()]) as cluster:
        table = cluster.create({"id": "int64", "body": "string", "meta": "json", "emb": 2}, indexes=[text_index(), vector_index()])
        table.upsert([{"id": 1, "body": "raft", "meta": {"a": 1}, "emb": [1, 2]}])
        (tmp_path / "schemathesis.toml").write_text(f'headers = {{Lockstep-Timeout-Ms = "5000"}}\n[parameters]\n"path.table" = "{table.name}"\n')
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"http://{table.node.address}/openapi.json",
                   "--checks", ",".join(CHECKS), "--phases", "coverage,fuzzing", "--max-examples", "10", "--seed", "1",
                   "--generation-database", "none", "--suppress-health-check", "all"]
        # The table goes last, so that every other operation meets a real one. A rename would take it away too.
        stages = [["--exclude-operation-id", "drop_table", "--exclude-operation-id", "rename_table"],
                  ["--include-operation-id", "rename_table"], ["--include-operation-id", "drop_table"]]
        for stage in stages:
            if table.name not in [each["name"] for each in table.node.call("GET", "/v1/tables")["tables"]]:
                cluster.create({"id": "int64"}, name=table.name)
            run = subprocess.run([*command, *stage], cwd=tmp_path, capture_output=True, text=True, timeout=600, check=False)
            assert run.returncode == 0, run.stdout[-9000:] + run.stderr
        assert refusal(table.describe).code == "not_found"
