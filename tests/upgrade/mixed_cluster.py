"""Four nodes, each of which runs the old binary or the new one. Three of them vote in the catalog's group."""

from pathlib import Path

from harness import Cluster, Node, eventually
from operating import members, restart, stop


class MixedCluster(Cluster):
    def __init__(self, root: Path, old: str, new: str) -> None:
        self.old, self.new, self.store = old, new, root / "backups"
        super().__init__(root, size=4, flags=["--backup-url", self.store.as_uri()])
        for node in self.nodes:
            node.binary = old

    def running(self, binary: str) -> list[Node]:
        return [node for node in self.nodes if node.binary == binary]

    def one_of_each_build(self) -> list[Node]:
        return [nodes[0] for nodes in (self.running(self.old), self.running(self.new)) if nodes]

    def builds(self) -> str:
        return ", ".join(f"{node.name} {'old' if node.binary == self.old else 'new'}" for node in self.nodes)

    def voters_first(self) -> list[Node]:
        status = members(self.nodes[0])
        return sorted(self.nodes, key=lambda node: not status[node.name]["catalog_voter"])

    def stop_safely(self, node: Node) -> None:
        """As the manual says, with the new command line whatever the node's build."""
        asked = node.cli("cluster", "safe-to-stop", node.name, "--wait", binary=self.new)
        assert asked.returncode == 0, asked.stderr
        stop(node)

    def swap(self, node: Node, binary: str) -> None:
        self.stop_safely(node)
        node.binary = binary
        restart(node)

    def wait_until_every_node_leads(self) -> None:
        """Then each build leads shards that the other follows."""
        eventually(lambda: all(member["leaders"] for member in members(self.nodes[0]).values()), 120)
