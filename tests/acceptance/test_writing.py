"""Small writes that would cost much, and what a refusal says about earlier attempts."""

from concurrent.futures import ThreadPoolExecutor

from harness import Cluster, eventually
from operating import refusal
from wire import metric


def test_a_repeat_that_a_dropped_column_makes_invalid_is_not_called_unapplied(cluster):
    table = cluster.create({"id": "int64", "old": "string"})
    ops = [{"upsert": {"id": 1, "old": "x"}}]
    assert refusal(lambda: table.write([{"upsert": {"id": "x"}}], request_id="bad")).outcome == "not_applied"
    table.write(ops, request_id="once")
    table.call("DELETE", "/columns/old")
    assert refusal(lambda: table.write(ops, request_id="once")).outcome == "unknown"
    assert refusal(lambda: table.write(ops)).outcome == "not_applied"


def test_the_rows_that_one_request_patches_are_bounded(tmp_path):
    with Cluster(tmp_path, size=1) as cluster:
        table = cluster.create({"id": "int64", "n": "int64", "big": "string", "more": "string"}, shards=1, auto_compact=False)
        for key in range(75):
            eventually(lambda key=key: table.write([{"upsert": {"id": key, "big": "x" * (7 << 20)}}]))
        table.flush()
        error = refusal(lambda: table.write([{"patch": {"id": key, "n": 1}} for key in range(75)]))
        assert (error.code, "patch fewer" in error.message) == ("too_large", True)
        error = refusal(lambda: table.write([{"patch": {"id": 1, "more": "x" * (2 << 20)}}]))
        assert (error.code, '"more"' in error.message) == ("too_large", True)
        assert table.ids(filter="n IS NULL AND more IS NULL", select=["id"]) == list(range(75))


def test_the_filters_of_one_request_are_bounded_and_unused_parameters_cost_nothing(cluster):
    table = cluster.create({"id": "int64", "s": "string"}, shards=4)
    table.upsert({"id": key, "s": str(key)} for key in range(10))
    params = {"big": "x" * (1 << 20), "one": "1"}
    error = refusal(lambda: table.write([{"delete_where": "s != $big"}] * 20, params=params))
    assert (error.code, error.outcome) == ("too_large", "not_applied")
    assert [result["deleted"] for result in table.write([{"delete_where": "s = $one"}] * 20, params=params)["results"]] == [1] + [0] * 19


def test_concurrent_small_writes_share_entries_and_keep_their_own_outcomes(cluster):
    table, writers, rounds = cluster.create({"id": "int64", "n": "int64"}, shards=1), 48, 20
    table.upsert([{"id": 0, "n": 0}])

    def shared_writes():
        return sum(metric(node, "lockstep_batched_writes_total") for node in cluster.nodes)

    def write(number):
        own, versions = table.via(cluster.nodes[number % 3]), []
        for turn in range(rounds):
            ops = [{"update": {"id": 0}, "set": {"n": "n + 1"}}, {"upsert": {"id": 1 + turn, "n": number}, "if_version": 0}]
            reply = own.write(ops, request_id=f"{table.name}-{number}-{turn}")
            assert own.write(ops, request_id=f"{table.name}-{number}-{turn}")["results"] == reply["results"]
            counted, created = reply["results"]
            versions.append((counted["version"], created["status"]))
            elsewhere = table.via(cluster.nodes[(number + 1) % 3])
            assert elsewhere.get(0, consistency="local", after=reply["after"])["_version"] >= counted["version"]
        return versions

    shared_before = shared_writes()
    with ThreadPoolExecutor(writers) as pool:
        outcomes = [outcome for versions in pool.map(write, range(writers)) for outcome in versions]
    assert len({version for version, _ in outcomes}) == table.get(0)["n"] == writers * rounds
    assert sum(status == "applied" for _, status in outcomes) == rounds
    assert eventually(table.verify) == "identical"
    assert shared_writes() > shared_before
