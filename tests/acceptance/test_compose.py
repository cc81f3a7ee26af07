"""The Compose cluster, from an image that packs the binary under test, and the systemd unit."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from harness import BINARY, Node, Table, eventually, free_address

ROOT = Path(__file__).parents[2]


def run(*command, env=None):
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


class Compose:
    def __init__(self, root):
        self.project = f"lockstep-test-{os.getpid()}"
        self.nodes = [Node(root, f"n{number}") for number in (1, 2, 3)]
        for node in self.nodes:
            node.address, node.process = free_address(), self
        ports = {f"LOCKSTEP_PORT_{node.name[1]}": node.address.split(":")[1] for node in self.nodes}
        self.env = {**os.environ, **ports, "LOCKSTEP_IMAGE": self.project, "LOCKSTEP_IMAGE_TARGET": "local"}

    def __call__(self, *arguments):
        return run("docker-compose", "--project-name", self.project, *arguments, env=self.env)

    def containers(self):
        return json.loads(run("docker", "inspect", *self("ps", "--quiet").split()))

    def wait_healthy(self):
        eventually(lambda: [each["State"]["Health"]["Status"] for each in self.containers()] == ["healthy"] * 3, 90)


@pytest.fixture
def compose(tmp_path):
    run("cluster/pack.sh", BINARY)
    compose = Compose(tmp_path)
    try:
        compose("up", "--detach", "--build")
        compose.wait_healthy()
        yield compose
    finally:
        compose("down", "--volumes", "--rmi", "all")


def test_three_unprivileged_nodes_keep_their_data_through_new_containers(compose):
    for container in compose.containers():
        published = [binding["HostIp"] for bindings in container["HostConfig"]["PortBindings"].values() for binding in bindings]
        assert (container["Config"]["User"], published) == ("65532:65532", ["127.0.0.1"])
    table = Table(compose.nodes[0], "notes")
    table.call("PUT", "", {"columns": [{"name": "id", "type": "int64"}], "key": ["id"]})
    table.upsert({"id": key} for key in range(10))
    compose("stop", "n3")
    eventually(lambda: table.write([{"delete": {"id": 0}}]))
    compose("down")
    compose("up", "--detach")
    compose.wait_healthy()
    for node in compose.nodes:
        assert eventually(lambda node=node: table.via(node).ids(replica=node.name)) == list(range(1, 10))
    assert table.verify() == "identical"


def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "lockstep.service"
    unit.write_text((ROOT / "cluster/lockstep.service").read_text().replace("/usr/local/bin/lockstep", BINARY))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True, check=False)
    # An unknown setting is only a warning.
    assert result.returncode == 0 and unit.name not in result.stderr, result.stderr
