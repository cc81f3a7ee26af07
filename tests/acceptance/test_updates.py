"""`update` and `update_where`: every column type, refusals, sequences and repeats."""

import json

import pytest

from harness import ApiError, columns_of, vector_index

NUMBERS = {"id": "int64", "n": "int64"}


def refusal(table, ops, **options):
    with pytest.raises(ApiError) as caught:
        table.write(ops, **options)
    return caught.value


def test_every_type_is_set_from_a_parameter_and_from_a_column(cluster):
    values = {"bool": True, "int64": -5, "float64": 0.1, "string": "it's", "binary": "AP8=", "string_list": ["a", ""],
              "timestamp": "2024-05-31T12:00:00Z", "json": {"a": [1, None]}, "f32": [0.25, -1.0], "f16": [0.5, 2.0]}
    types = {name: name for name in values} | {"f32": 2, "f16": (2, "f16")}
    table = cluster.create({"id": "int64"} | {f"{side}_{name}": kind for side in "ab" for name, kind in types.items()})
    table.upsert([{"id": 1}])
    from_params = {f"a_{name}": f"${name}" for name in values} | {"a_json": "$json::json"}
    table.write([{"update": {"id": 1}, "set": from_params}], params=values | {"json": json.dumps(values["json"])})
    table.flush()
    swap = {f"{to}_{name}": f"{source}_{name}" for to, source in ("ab", "ba") for name in values}
    table.write([{"update_where": "true", "set": swap}])
    assert columns_of(table.rows(select=["id", *swap])) == [
        {"id": 1} | {f"a_{name}": None for name in values} | {f"b_{name}": value for name, value in values.items()}]


def test_a_bad_row_refuses_its_shard_whole_and_is_named_whatever_the_layout(cluster):
    table = cluster.create(NUMBERS, shards=1)
    table.upsert({"id": key, "n": key % 40} for key in range(50, 100))
    table.call("POST", "/flush", {"node": "n1"})
    table.upsert({"id": key, "n": key % 40} for key in range(1, 50))
    before = table.rows(limit=100)
    for sql, cause in [("100 / n", 'id = 40: column "n": division by zero'),
                       ("coalesce(n * 9223372036854775807, 0)", 'id = 2: column "n": overflow'),
                       ("n / 2.0", 'id = 1: column "n": 0.5 is not a whole number')]:
        error = refusal(table, [{"delete": {"id": 99}}, {"update_where": "true", "set": {"n": sql}}])
        assert (error.code, error.outcome) == ("invalid_argument", "not_applied") and cause in error.message
    assert table.rows(limit=100) == before and table.verify() == "identical"


@pytest.mark.parametrize(("assignments", "cause"), [
    ({"id": "2"}, 'key column "id"'), ({"m": "1"}, 'unknown column "m"'), ({}, "set"), ({"n": "'one'"}, "expected int64"),
    ({"n": "$by"}, 'parameter "by"'), ({"emb": "[1, 2, 3]"}, "2 dimensions"), ({"emb": "[0, 0]"}, "cosine")])
def test_what_can_never_apply_is_refused_without_a_row(cluster, assignments, cause):
    table = cluster.create(NUMBERS | {"emb": 2}, indexes=[vector_index("cosine")], shards=1)
    error = refusal(table, [{"upsert": {"id": 1}}, {"update_where": "false", "set": assignments}])
    assert error.code == "invalid_argument" and "op 1" in error.message and cause in error.message
    assert table.ids() == []


def test_updates_check_and_store_the_sequence(cluster):
    table, add = cluster.create(NUMBERS | {"seq": "int64"}, sequence="seq"), {"n": "n + 1"}
    table.upsert({"id": key, "n": 0, "seq": key} for key in range(6))
    assert "sequence" in refusal(table, [{"update": {"id": 1}, "set": add}]).message
    assert table.write([{"update_where": "true", "set": add, "sequence": 3}])["results"][0]["updated"] == 4
    assert table.statuses([{"update": {"id": 0}, "set": add, "sequence": 2}, {"update": {"id": 1}, "set": add, "sequence": 9},
                           {"update": {"id": 4}, "set": add, "if_version": table.get(4)["_version"]},
                           {"update": {"id": 5}, "set": add, "if_version": 0}]) == ["stale", "applied", "applied", "conflict"]
    assert [(row["n"], row["seq"]) for row in table.rows()] == [(1, 3), (2, 9), (1, 3), (1, 3), (1, 4), (0, 5)]


def test_a_repeat_applies_once_and_keeps_its_first_time(cluster):
    table = cluster.create(NUMBERS | {"at": "timestamp"}, shards=3)
    table.upsert({"id": key, "n": 0} for key in range(30))
    ops = [{"update_where": "id < 20", "set": {"n": "n + 1", "at": "now()"}}, {"update_where": "n = 0", "set": {"n": "7"}}]
    first, rows = table.write(ops, request_id="once")["results"], table.rows(limit=30)
    assert [result["updated"] for result in first] == [20, 10] and len({row["at"] for row in rows[:20]}) == 1
    assert table.via(cluster.nodes[1]).write(ops, request_id="once")["results"] == first
    assert table.rows(limit=30) == rows
