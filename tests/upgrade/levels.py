"""What must wait for the new feature level, and what holds once it is there.

A gate is made once, while every node is old. Add a new one to `GATES`.
"""

import random
import shutil
from pathlib import Path
from typing import ClassVar

import last_release
import model
from harness import Cluster, Node, Table, eventually, text_index, vector_index
from mixed_cluster import MixedCluster
from operating import filled, members, refusal, refused_start, restart

TEXTS = {"id": "int64", "body": "string"}


class Gate:
    def __init__(self, cluster: MixedCluster) -> None:
        self.cluster = cluster

    def while_mixed(self) -> None:
        """Runs in each state that has nodes of both builds."""

    def once_upgraded(self) -> None:
        """Runs once every node is new."""


class Level(Gate):
    """The level stays until the last node is upgraded, and then rises by itself."""

    def while_mixed(self) -> None:
        for node in self.cluster.running(self.cluster.new):
            status = node.call("GET", "/v1/cluster")
            behind = [member["name"] for member in status["nodes"] if member["feature_level"] == last_release.LEVEL]
            assert status["feature_level"] == last_release.LEVEL
            assert behind == [old.name for old in self.cluster.running(self.cluster.old)]

    def once_upgraded(self) -> None:
        for node in self.cluster.nodes:
            newest = members(node)[node.name]["feature_level"]
            assert newest > last_release.LEVEL
            eventually(lambda node=node, newest=newest: node.call("GET", "/v1/cluster")["feature_level"] == newest)
        eventually(lambda: any(event["kind"] == "upgrade" for event in node.call("GET", "/v1/cluster/events")["events"]))


class NewBackups(Gate):
    """A backup of a cluster at the new level is refused, with the names of the nodes that are behind."""

    def __init__(self, cluster: MixedCluster) -> None:
        super().__init__(cluster)
        self.store = cluster.root / "other-backups"
        other = Cluster(cluster.root / "other", size=1, flags=["--backup-url", self.store.as_uri()])
        other.nodes[0].binary = cluster.new
        with other:
            self.backup = filled(other, random.Random(4)).call("POST", "/backups", {})["backup"]

    def restore(self, through: Node) -> None:
        """The backup is in the cluster's store only meanwhile, since an old node that meets it frees no files."""
        shutil.copytree(self.store, self.cluster.store, dirs_exist_ok=True)
        try:
            through.call("POST", f"/v1/backups/{self.backup}/restore", {"table": "newer"})
        finally:
            (self.cluster.store / "backups" / self.backup).unlink()

    def while_mixed(self) -> None:
        old, new = self.cluster.one_of_each_build()
        assert "format" in refusal(self.restore, old).message
        message = refusal(self.restore, new).message.replace(self.backup, "")
        assert [node for node in self.cluster.nodes if node.name in message] == self.cluster.running(self.cluster.old), message
        assert refusal(Table(new, "newer").describe).code == "not_found"

    def once_upgraded(self) -> None:
        self.restore(self.cluster.nodes[0])
        assert Table(self.cluster.nodes[0], "newer").ids() == list(range(300))


class Expressions(Gate):
    """What an old shard cannot evaluate is refused, and every build rounds a large JSON integer until all can keep it."""

    QUERIES = ({"filter": "abs(id) = 1"}, {"score": "id"}, {"order_by": [{"column": "-id"}]}, {"collapse": {"column": "id"}},
               {"facets": [{"column": "id", "bounds": [0]}]})

    def __init__(self, cluster: MixedCluster) -> None:
        super().__init__(cluster)
        index = {"name": "n", "kind": "value", "column": "doc", "path": "n", "value_type": "float64"}
        self.table = cluster.create({"id": "int64", "doc": "json"}, name="expressions", indexes=[index], shards=1)
        self.table.upsert({"id": key, "doc": {"n": 2**63 + key}} for key in (1, 2))
        self.table.flush()

    def found(self, through: Node) -> set[tuple[int, ...]]:
        requests = ({"filter": f"doc.n = {2**63 + 1}"}, {"filter": "doc.n = $n", "params": {"n": 2**63 + 1}})
        return {tuple(self.table.via(through).ids(**request, replica=node.name)) for request in requests for node in self.cluster.nodes}

    def while_mixed(self) -> None:
        old, new = self.cluster.one_of_each_build()
        table = self.table.via(new)
        for request in self.QUERIES:
            assert "feature level" in refusal(table.query, **request).message
        assert "feature level" in refusal(table.call, "POST", "/delete", {"filter": "abs(id) = 1"}).message
        assert "feature level" in refusal(table.call, "POST", "/aggregate", {"metrics": ["count(distinct id)"]}).message
        assert self.found(old) == self.found(new) == {(1, 2)}

    def once_upgraded(self) -> None:
        for request in self.QUERIES:
            assert self.table.rows(**request)
        assert self.found(self.cluster.nodes[0]) == {(1,)}


class LiveTables(Gate):
    """Splits, clones, renames, feeds, updates and expiry wait for the level, and then work on a table of the old build."""

    REQUESTS = (("POST", "/write", {"ops": [{"update_where": "id < 50", "set": {"n": "n + 1"}}]}), ("POST", "/changes", {}),
                ("PUT", "/feeds/mirror", {}), ("PATCH", "", {"expires": "until"}), ("PATCH", "", {"max_shard_bytes": 1 << 30}),
                ("PATCH", "", {"shards": 3}), ("POST", "/clone", {"table": "cloned"}), ("POST", "/rename", {"table": "renamed"}))

    def __init__(self, cluster: MixedCluster) -> None:
        super().__init__(cluster)
        self.table = cluster.create({"id": "int64", "n": "int64", "until": "timestamp"}, name="live", shards=1)
        self.table.upsert({"id": key, "n": 0} for key in range(100))
        self.table.flush()
        self.token = self.table.call("PUT", "/snapshots/old", {})["token"]

    def while_mixed(self) -> None:
        _, new = self.cluster.one_of_each_build()
        for request in self.REQUESTS:
            assert "feature level" in refusal(self.table.via(new).call, *request).message, request

    def once_upgraded(self) -> None:
        for request in self.REQUESTS:
            self.table.call(*request)
        renamed = Table(self.table.node, "renamed")
        eventually(lambda: renamed.describe()["shards"] == 3)
        assert renamed.ids(filter="n = 1") == Table(renamed.node, "cloned").ids(filter="n = 1") == list(range(50))
        assert renamed.ids(filter="n = 0", snapshot=self.token) == list(range(100))
        assert len(renamed.call("POST", "/changes", {"since": self.token})["changes"]) == 50


class NaturalAnalyzer(Gate):
    """An old node could not read such an index from the catalog, in a new table or in one that it already holds."""

    def __init__(self, cluster: MixedCluster) -> None:
        super().__init__(cluster)
        cluster.create(TEXTS, name="unindexed").upsert([{"id": 1, "body": "crème brûlée"}])

    def create(self, through: Node) -> None:
        columns = [{"name": name, "type": kind} for name, kind in TEXTS.items()]
        through.call("PUT", "/v1/tables/natural", {"columns": columns, "key": ["id"], "indexes": [text_index(analyzer="natural")]})

    def add(self, through: Node) -> None:
        Table(through, "unindexed").call("POST", "/indexes", text_index(analyzer="natural"))

    def while_mixed(self) -> None:
        old, new = self.cluster.one_of_each_build()
        for request in (self.create, self.add):
            assert "unknown analyzer" in refusal(request, old).message
            assert "feature level" in refusal(request, new).message

    def once_upgraded(self) -> None:
        self.create(self.cluster.nodes[0])
        self.add(self.cluster.nodes[0])
        assert Table(self.cluster.nodes[0], "unindexed").ids(text={"query": "creme"}) == [1]


class JsonPaths(Gate):
    """An old node would skip the steps into arrays, and index something else."""

    INDEX: ClassVar = {"name": "names", "kind": "text", "column": "doc", "json_path": "items[*].name"}

    def __init__(self, cluster: MixedCluster) -> None:
        super().__init__(cluster)
        cluster.create({"id": "int64", "doc": "json"}, name="baskets").upsert([{"id": 1, "doc": {"items": [{"name": "mug"}]}}])

    def add(self, through: Node) -> None:
        Table(through, "baskets").call("POST", "/indexes", self.INDEX)

    def while_mixed(self) -> None:
        old, new = self.cluster.one_of_each_build()
        assert "json_path" in refusal(self.add, old).message
        assert "feature level" in refusal(self.add, new).message

    def once_upgraded(self) -> None:
        self.add(self.cluster.nodes[0])
        assert Table(self.cluster.nodes[0], "baskets").ids(text={"query": "mug"}) == [1]


class TextQueries(Gate):
    """An old replica would skip the new fields of a text query, and the synonyms of a table, and so answer otherwise."""

    QUERIES = ({"query": "ketle", "mode": "search"}, {"should": [{"query": "kettle"}]}, {"query": "kettle", "boost": 2},
               {"query": "kettle", "statistics": "id = 1"})
    SYNONYMS: ClassVar = {"synonyms": [["kettle", "boiler"]]}

    def __init__(self, cluster: MixedCluster) -> None:
        super().__init__(cluster)
        cluster.create(TEXTS, name="kettles", indexes=[text_index()]).upsert([{"id": 1, "body": "steel kettle"}])

    def while_mixed(self) -> None:
        table = Table(self.cluster.running(self.cluster.new)[0], "kettles")
        for text in self.QUERIES:
            assert "feature level" in refusal(table.ids, text=text).message
            assert "feature level" in refusal(table.call, "POST", "/aggregate", {"text": text, "metrics": ["count(*)"]}).message
        assert "feature level" in refusal(table.call, "PUT", "/synonyms", self.SYNONYMS).message
        assert table.ids(text={"query": "kettle", "mode": "bm25"}) == [1]

    def once_upgraded(self) -> None:
        table = Table(self.cluster.nodes[0], "kettles")
        assert [table.ids(text=text) for text in self.QUERIES] == [[1]] * len(self.QUERIES)
        table.call("PUT", "/synonyms", self.SYNONYMS)
        assert table.ids(text={"query": "boiler", "mode": "search"}) == [1]


class Vectors(Gate):
    """Old nodes read neither f16, nor packed NULLs, nor new codebooks. Whichever build trains, all must answer alike."""

    def __init__(self, cluster: MixedCluster) -> None:
        super().__init__(cluster)
        self.rng, self.tables = random.Random(5), 0

    def while_mixed(self) -> None:
        old, new = self.cluster.one_of_each_build()
        self.tables += 1
        columns, everywhere = {"id": "int64", "emb": 8}, {"replicas": len(self.cluster.nodes)}
        table = self.cluster.create(columns, f"vectors{self.tables}", indexes=[vector_index()], **everywhere).via(new)
        half = {"name": "half", "type": "vector", "dimensions": 2, "element": "f16"}
        assert "feature level" in refusal(table.call, "POST", "/columns", half).message
        table.upsert({"id": key, "emb": model.point(self.rng, 8) if key % 9 else None} for key in range(5000))
        table.wait_indexed()
        table.flush()
        request = {"vector": {"near": model.point(self.rng, 8), "effort": 0.05}, "limit": 20}
        assert table.rows(**request, replica=old.name) == table.rows(**request, replica=new.name)
        self.table, self.epoch = table, table.describe()["indexes"][0]["codebook"]["epoch"]

    def once_upgraded(self) -> None:
        assert eventually(lambda: self.table.describe()["indexes"][0]["recall"], 120)["all"] >= 0.95
        assert self.table.describe()["indexes"][0]["codebook"]["epoch"] > self.epoch


class OldBinary(Gate):
    """The old binary can neither join nor open an upgraded directory, which it leaves as it is."""

    def once_upgraded(self) -> None:
        joiner = Node(self.cluster.root, "late")
        joiner.binary, joiner.flags = self.cluster.old, ["--join", self.cluster.nodes[0].peer_address]
        assert "feature level" in refused_start(joiner)
        assert "late" not in members(self.cluster.nodes[0])

        node = self.cluster.nodes[-1]
        self.cluster.stop_safely(node)
        before, node.binary = contents(node.data_dir), self.cluster.old
        assert "format" in refused_start(node)
        assert contents(node.data_dir) == before
        node.binary = self.cluster.new
        restart(node)


def contents(folder: Path) -> dict[Path, bytes | None]:
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


GATES = [Level, NewBackups, NaturalAnalyzer, JsonPaths, TextQueries, Expressions, Vectors, LiveTables, OldBinary]
