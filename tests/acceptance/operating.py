"""What the tests of operations share: an operator's moves, and load to make them under."""

import contextlib
import itertools
import threading

import pytest

import model
from harness import ApiError, eventually, text_index

SCHEMA = {"id": "int64", "body": "string"}


def filled(cluster, rng, rows=300, **options):
    table = cluster.create(SCHEMA, indexes=[text_index()], **options)
    table.upsert({"id": i, "body": model.sentence(rng)} for i in range(rows))
    return table


def members(node):
    return {member["name"]: member for member in node.call("GET", "/v1/cluster")["nodes"]}


def events(node, kind=None, about=""):
    listed = node.call("GET", "/v1/cluster/events")["events"]
    return [event for event in listed if kind in (None, event["kind"]) and about in event["message"]]


def settle(node):
    eventually(lambda: node.call("GET", "/v1/cluster")["moves"] == 0, 60)


def holders(table):
    """The nodes of each shard."""
    shards = {}
    for replica in table.describe()["layout"]:
        shards.setdefault(replica["shard"], set()).add(replica["node"])
    return list(shards.values())


def refusal(call, *arguments, **request):
    with pytest.raises(ApiError) as caught:
        call(*arguments, **request)
    return caught.value


def refused_start(node):
    """What a node that must not start has to say."""
    already = node.log.stat().st_size if node.log.exists() else 0
    node.start()
    try:
        assert node.process.wait(20) != 0
    finally:
        node.kill()
    return node.log.read_bytes()[already:].decode()


def stop(node):
    node.process.terminate()
    assert node.process.wait(20) == 0


def restart(node, flags=None):
    node.kill()
    node.flags = node.flags if flags is None else flags
    node.start()
    node.wait_ready()


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def largest(root, pattern):
    return max((path for path in root.rglob(pattern) if path.is_file()), key=lambda path: path.stat().st_size)


@contextlib.contextmanager
def steady_writes(table):
    """Writes keys from 10,000 on, and fails if one write does or is lost."""
    done, written, failures = threading.Event(), [], []

    def write():
        try:
            for key in itertools.count(10_000):
                table.upsert([{"id": key, "body": "steady"}])
                written.append(key)
                if done.wait(0.02):
                    return
        except Exception as failure:  # noqa: BLE001 (the main thread asserts on it)
            failures.append(failure)

    writer = threading.Thread(target=write)
    writer.start()
    try:
        yield
    finally:
        done.set()
        writer.join()
    assert failures == []
    assert table.ids(filter="id >= 10000") == written
