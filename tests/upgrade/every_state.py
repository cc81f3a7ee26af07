"""What must hold before the upgrade, in each mix of builds, and after it.

A check is made once, while every node is old, and then run in each state. Add a new one to `CHECKS`.
"""

import itertools
import json
import random
import time
from typing import Any

import lockstep

import model
from harness import Node, Table, columns_of, eventually, text_index
from load import DIMENSIONS
from mixed_cluster import MixedCluster
from operating import filled, holders, settle

TEXT, NEAR = {"query": 'w1 w5 "w0 w1"'}, {"column": "emb", "near": [0.5] * DIMENSIONS}
QUESTIONS = [
    ("notes", "/query", {"text": TEXT, "limit": 50, "count": True}),
    ("notes", "/query", {"text": {"query": "w2", "prefix": True}, "filter": "id > 100", "highlight": {}}),
    ("notes", "/query", {"filter": "body LIKE 'w1 %'", "order_by": [{"column": "body"}], "limit": 50}),
    ("points", "/query", {"vector": {**NEAR, "exact": True}}),
    ("points", "/query", {"vector": {**NEAR, "effort": 0.1}, "filter": "id > 100"}),
    ("feed", "/aggregate", {"metrics": ["count(*)", "sum(seq)", "max(id)"]}),
]
TABLES = sorted({name for name, *_ in QUESTIONS})


class Check:
    def __init__(self, cluster: MixedCluster) -> None:
        self.cluster = cluster

    def run(self) -> None:
        raise NotImplementedError


class SameAnswers(Check):
    """Every replica, asked through every build, gives the same bits: for the present, and for each earlier state."""

    def __init__(self, cluster: MixedCluster) -> None:
        super().__init__(cluster)
        self.earlier: list[tuple[dict[str, str], list[str]]] = []

    def ask(self, node: Node, snapshots: dict[str, str], replica: str | None = None) -> list[str]:
        answers = []
        for name, path, body in QUESTIONS:
            # No node has every shard of `feed`.
            place = {"replica": replica} if name != "feed" else {}
            reply = Table(node, name).call("POST", path, {**body, **place, "snapshot": snapshots[name]})
            assert reply["rows"], body
            answers.append(json.dumps([reply["rows"], reply.get("total")]))
        return answers

    def run(self) -> None:
        builds, name = self.cluster.one_of_each_build(), f"state{len(self.earlier)}"
        tokens = {table: Table(builds[-1], table).call("PUT", f"/snapshots/{name}", {})["token"] for table in TABLES}
        answers = self.ask(builds[0], tokens)
        for table in TABLES:
            # The replicas' files differ, and the next build to run this node finds files of this one.
            Table(builds[0], table).call("POST", "/compact", {"node": builds[-1].name})
        for through, replica in itertools.product(builds, self.cluster.nodes):
            assert self.ask(through, tokens, replica.name) == answers, f"{replica.name} through {through.name}"
        self.earlier.append((dict.fromkeys(TABLES, name), answers))
        for (names, expected), through in itertools.product(self.earlier, builds):
            assert self.ask(through, names, through.name) == expected, f"{names} through {through.name}"
        assert {Table(through, table).verify() for through in builds for table in TABLES} == {"identical"}


class HandedOut(Check):
    """Cursors, tokens and request ids from either build stay good with both."""

    # Nodes remember a request for ten minutes.
    REMEMBERED_SECONDS = 540

    def __init__(self, cluster: MixedCluster) -> None:
        super().__init__(cluster)
        self.table = filled(cluster, random.Random(1), history_seconds=3600)
        self.reads: list[tuple[dict[str, Any], Any]] = []
        self.writes: list[tuple[float, dict[str, Any], dict[str, Any]]] = []

    def hand_out(self, node: Node) -> None:
        table, key = self.table.via(node), 1000 + len(self.writes)
        for request in [{"text": TEXT}, {"filter": "body LIKE 'w%'"}]:
            page = table.query(**request)
            self.reads.append(({**request, "snapshot": page["snapshot"]}, page["rows"]))
            self.reads.append(({**request, "cursor": page["cursor"]}, table.rows(**request, offset=10)))
        # Applied again, it would be a conflict.
        write = {"request_id": f"write{key}", "ops": [{"upsert": {"id": key, "body": "w1 w5"}, "if_version": 0}]}
        self.writes.append((time.monotonic(), write, table.call("POST", "/write", write)))

    def run(self) -> None:
        builds = self.cluster.one_of_each_build()
        for node in builds:
            self.hand_out(node)
        for table in map(self.table.via, builds):
            for request, rows in self.reads:
                assert table.rows(**request) == rows != [], (request, table.node.name)
            for at, write, reply in self.writes:
                assert table.get(write["ops"][0]["upsert"]["id"], after=reply["after"], consistency="local")
                if time.monotonic() - at < self.REMEMBERED_SECONDS:
                    assert table.call("POST", "/write", write)["results"] == reply["results"], (write, table.node.name)


class SchemaChanges(Check):
    """A table that either build makes and changes is the same to both. It stays for the states that follow."""

    def __init__(self, cluster: MixedCluster) -> None:
        super().__init__(cluster)
        self.made: list[Table] = []

    def make(self, through: Node) -> Table:
        table = Table(through, f"changed{len(self.made)}")
        columns = [{"name": "id", "type": "int64"}, {"name": "gone", "type": "bool"}]
        table.call("PUT", "", {"columns": columns, "key": ["id"], "shards": 2})
        table.call("POST", "/columns", {"name": "body", "type": "string"})
        table.upsert({"id": key, "body": model.VOCABULARY[key % 10], "gone": key < 50} for key in range(100))
        table.call("POST", "/indexes", text_index())
        assert table.call("POST", "/delete", {"filter": "gone"})["deleted"] == 50
        table.call("DELETE", "/columns/gone")
        table.call("PATCH", "", {"history_seconds": 77})
        through.call("PUT", "/v1/aliases/latest", {"table": table.name})
        return table

    def run(self) -> None:
        builds = self.cluster.one_of_each_build()
        for through in builds:
            self.made.append(self.make(through))
        for table, through in itertools.product(self.made, builds):
            assert columns_of(table.via(through).rows(text={"query": "w3"})) == [{"id": key, "body": "w3"} for key in range(53, 100, 10)]
            assert (table.via(through).describe()["history_seconds"], table.via(through).verify()) == (77, "identical")
        assert {Table(through, "latest").describe()["name"] for through in builds} == {self.made[-1].name}


class Moves(Check):
    """`replicas` shrinks and grows again, so that each build sends files to the other, and gets back shards that it gave up."""

    def __init__(self, cluster: MixedCluster) -> None:
        super().__init__(cluster)
        self.table, self.rows = filled(cluster, random.Random(2), shards=4, replicas=3), 300

    def run(self) -> None:
        for table in map(self.table.via, self.cluster.one_of_each_build()):
            for replicas in (1, 4, 3):
                table.call("PATCH", "", {"replicas": replicas})
                table.upsert([{"id": self.rows, "body": "w1"}])
                self.rows += 1
                settle(table.node)
                eventually(lambda table=table, replicas=replicas: [len(nodes) for nodes in holders(table)] == [replicas] * 4)
                assert (table.ids(), table.verify()) == (list(range(self.rows)), "identical")


class Backups(Check):
    """Either build restores what either backed up, now or before the upgrade."""

    def __init__(self, cluster: MixedCluster) -> None:
        super().__init__(cluster)
        self.table = filled(cluster, random.Random(3))
        self.first = self.back_up(cluster.nodes[0])

    def back_up(self, through: Node) -> tuple[str, Any]:
        table = self.table.via(through)
        table.delete(table.ids(limit=1))
        return table.call("POST", "/backups", {})["backup"], table.scores("w1 w5", limit=300)

    def run(self) -> None:
        builds = self.cluster.one_of_each_build()
        fresh = [self.back_up(through) for through in builds]
        for (backup, scores), through in itertools.product([self.first, *fresh], builds):
            through.call("POST", f"/v1/backups/{backup}/restore", {"table": "restored"})
            assert all(Table(node, "restored").scores("w1 w5", limit=300) == scores for node in builds)
            Table(through, "restored").call("DELETE", "")
        for (backup, _), through in zip(fresh, reversed(builds), strict=True):
            through.call("DELETE", f"/v1/backups/{backup}")


class Clients(Check):
    """Either command line, and this build's Python client, work with either server."""

    def run(self) -> None:
        for node in self.cluster.one_of_each_build():
            level = node.call("GET", "/v1/cluster").get("feature_level", 1)
            for binary in (self.cluster.old, self.cluster.new):
                status = json.loads(node.cli("cluster", "status", "--format", "json", binary=binary).stdout)
                assert [member["state"] for member in status["nodes"]] == ["up"] * len(self.cluster.nodes)
                assert len(node.cli("query", "notes", "--text", "w1", binary=binary).stdout.splitlines()) == 10
            assert status["feature_level"] == level
            with lockstep.Client(f"http://{node.address}") as client:
                assert client.cluster()["feature_level"] == level
        if upgraded := self.cluster.running(self.cluster.new):
            with lockstep.Client([f"http://{node.address}" for node in self.cluster.running(self.cluster.old) + upgraded]) as client:
                assert "start" in {event["kind"] for event in client.events()}


CHECKS = [SameAnswers, HandedOut, SchemaChanges, Moves, Backups, Clients]
