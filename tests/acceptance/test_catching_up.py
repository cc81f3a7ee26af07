"""A node that was away comes back: by the log if its entries are still kept, and else by a copy of the files."""

import time

import pytest

import model
from harness import Cluster, text_index
from operating import stop
from wire import metric


@pytest.mark.parametrize(("kept_entries", "copies"), [(10_000, False), (2, True)])
def test_a_node_that_was_away_catches_up(tmp_path, rng, kept_entries, copies):
    index = {"name": "p", "kind": "value", "column": "meta", "path": "p"}
    with Cluster(tmp_path, flags=["--log-slack-entries", str(kept_entries)]) as cluster:
        table = cluster.create({"id": "int64", "body": "string", "meta": "json"}, indexes=[text_index(), index])
        table.upsert({"id": key, "body": "w0 stale", "meta": {"p": key}} for key in range(600))
        table.wait_indexed()
        away = cluster.nodes[2]
        stop(away)
        visible = model.churn(table, rng, lambda key: {"id": key, "body": model.sentence(rng), "meta": {"p": "text"}}, 600)
        once = [{"upsert": {"id": 600}, "if_version": 0}]
        first = table.write(once, request_id="once")["results"]
        table.flush()
        # A leader purges nothing while it waits for a member that is down: up to twice, for two seconds each.
        time.sleep(6)
        away.start()
        away.wait_ready()

        here = table.via(away)
        ranking = model.bm25({600: None, **{key: row["body"] for key, row in visible.items()}}, "w0 stale")
        model.assert_top(here.scores("w0 stale", replica=away.name), ranking, 10)
        assert here.scores("w0 stale", replica=away.name) == table.scores("w0 stale", replica="n1")
        assert here.write(once, request_id="once")["results"] == first
        assert here.describe()["indexes"][1]["value_type"] == "int64"
        assert table.verify() == "identical"
        installed = metric(away, "lockstep_raft_snapshots_installed_total")
        assert installed >= 2 if copies else installed == 0
