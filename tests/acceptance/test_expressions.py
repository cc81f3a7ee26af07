"""The expression language: beside DuckDB on seeded random SQL, and where it goes beyond SQL."""

import re
import time
from datetime import UTC, datetime, timedelta

import duckdb
import pytest

from harness import ApiError, eventually

# A capital letter in braces stands for an expression of a type: integer, float, string, condition or time. The first
# line of each has no operands. Nothing here overflows or leaves a function's domain, where DuckDB fails and Lockstep gives NULL.
GRAMMAR = {
    "I": ["id; n; n; CAST(0 AS BIGINT); CAST(3 AS BIGINT); CAST(-2 AS BIGINT)",
          "({I} + {I}); ({I} - {I}); ({I} * {I} % 1000); ({I} / {I}); ({I} % {I}); abs({I}); length({S}); coalesce({I}, {I}); nullif({I}, {I})",
          "least({I}, {I}); greatest({I}, {I}, {I}); CASE WHEN {C} THEN {I} ELSE {I} END; CASE {S} WHEN {S} THEN {I} WHEN 'b' THEN {I} END",
          "CAST({F} AS BIGINT); CAST({C} AS BIGINT); round({I}, -1); extract(year FROM {T}); extract(quarter FROM {T}); extract(week FROM {T})",
          "extract(day FROM {T}); extract(dow FROM {T}); extract(doy FROM {T}); extract(hour FROM {T}); extract(second FROM {T})"],
    "F": ["x; x; 2.5e0; -0.25e0",
          "({F} + {I}); ({F} * {F}); ({I} - {F}); ({F} / 4); abs({F}); floor({F}); ceil({F}); round({F}); round({F}, 1); sqrt(abs({F}))",
          "coalesce({F}, {I}); least({F}, {I}); CAST({I} AS DOUBLE); CASE WHEN {C} THEN {I} ELSE {F} END"],
    "S": ["s; s; 'a'; ' Éb '; ''",
          "({S} || {S}); ({S} || {I}); upper({S}); lower({S}); trim({S}); ltrim({S}, 'a '); rtrim({S}); substr({S}, 2); substr({S}, 0, 3)",
          "substr({S}, 2, 1); coalesce({S}, {S}); nullif({S}, {S}); greatest({S}, {S}); CAST({I} AS VARCHAR); CASE WHEN {C} THEN {S} END"],
    "C": ["ok; (n > 0); (s IS NULL)",
          "({I} < {F}); ({I} = {I}); ({S} >= {S}); ({T} < {T}); ({I} BETWEEN {I} AND {I}); ({I} IN (1, {I}, NULL)); ({C} AND {C}); ({C} OR {C})",
          "(NOT {C}); ({I} IS DISTINCT FROM {I}); ({S} IS NOT DISTINCT FROM {S}); ({S} ILIKE '%é_%'); ({S} NOT ILIKE 'A%'); ({S} LIKE '_b%')",
          "starts_with({S}, {S}); starts_with({S}, 'a'); ends_with({S}, 'b'); coalesce({C}, {C}); ({T} > '2024-03-01 10:30:00')"],
    "T": ["made; made; TIMESTAMP '2024-01-31 23:59:59'; TIMESTAMP '1969-12-28 06:00:00.5'",
          "({T} + interval '1 month'); ({T} - interval '13 months 2 days'); ({T} + interval '90 minutes' * {I}); coalesce({T}, {T})",
          "least({T}, {T}); CAST(date_trunc('week', {T}) AS TIMESTAMP); CAST(date_trunc('quarter', {T}) AS TIMESTAMP); date_trunc('hour', {T})"],
}
# Libraries differ in the last bit of these, so nothing is compared with them or rounded from them.
INEXACT = ["ln(1 + abs({F}))", "exp(least({F}, 9))", "power(abs({F}), 1.5e0)", "log10(1 + abs({I}))", "extract(epoch FROM {T})"]


def expand(rng, shape, depth):
    def operand(found):
        leaves, *others = GRAMMAR[found[1]]
        choices = "; ".join(others) if depth and rng.random() < 0.85 else leaves
        return expand(rng, rng.choice(choices.split("; ")), depth - 1)

    return re.sub(r"\{(\w)\}", operand, shape)


def test_random_expressions_give_what_duckdb_gives(cluster, rng):
    start = datetime(2023, 12, 25, tzinfo=UTC)
    cells = {"n": lambda: rng.randint(-20, 20), "x": lambda: rng.randint(-40, 40) / 8, "ok": lambda: rng.random() < 0.5,
             "s": lambda: "".join(rng.choices("aAbé É", k=rng.randint(0, 4))), "made": lambda: start + timedelta(seconds=rng.uniform(0, 4e7))}
    rows = [{"id": key, **{name: cell() if rng.random() < 0.85 else None for name, cell in cells.items()}} for key in range(60)]
    table = cluster.create({"id": "int64", "n": "int64", "x": "float64", "ok": "bool", "s": "string", "made": "timestamp"})
    table.upsert({**row, "made": row["made"] and row["made"].isoformat()} for row in rows)
    duck = duckdb.connect(config={"integer_division": True, "error_on_division_by_zero": False})
    duck.execute("CREATE TABLE t (id BIGINT, n BIGINT, x DOUBLE, ok BOOLEAN, s VARCHAR, made TIMESTAMP)")
    duck.executemany("INSERT INTO t VALUES (?, ?, ?, ?, ?, ?)", [[*row.values()][:-1] + [row["made"] and row["made"].replace(tzinfo=None)] for row in rows])
    for _ in range(600):
        shape = rng.choice(["{I}", "{F}", "{S}", "{C}", "{C}", rng.choice(INEXACT)])
        sql = f"({expand(rng, shape, 3)})"
        expected = [value for value, in duck.execute(f"SELECT {sql} FROM t ORDER BY id").fetchall()]
        computed = [row[sql] for row in table.call("POST", "/aggregate", {"group_by": ["id", sql]})["rows"]]
        assert computed == [pytest.approx(value, rel=1e-12) if value and shape in INEXACT else value for value in expected], sql
        if shape == "{C}":
            assert table.ids(filter=sql) == [key for key, value in enumerate(expected) if value], sql


@pytest.mark.parametrize("condition", [
    "at > '2024-01-01 12:00:00'", "at > DATE '2024-01-01'", "at < now() - interval '7 days'", "extract(year FROM at) = 2024",
    "name ILIKE 'ZO%'", "upper(name) = 'ZOE'", "coalesce(n, 0) = -2", "abs(n) = 2", "CAST(n AS DOUBLE) = -2",
    "CASE WHEN n < 0 THEN 1 ELSE 0 END = 1", "n IS DISTINCT FROM 5", "(id, n) IN ((1, -2))", "geo_distance(n, 0, -1, 0) < 112000"])
def test_everyday_sql(cluster, condition):
    table = cluster.create({"id": "int64", "name": "string", "n": "int64", "at": "timestamp"}, shards=1)
    table.upsert([{"id": 1, "name": "Zoe", "n": -2, "at": "2024-06-01T00:00:00Z"}, {"id": 2, "name": "Bo", "n": 5}])
    assert table.ids(filter=condition) == [1]


def test_arrays_of_objects(cluster):
    table = cluster.create({"id": "int64", "doc": "json"})
    table.upsert([{"id": 1, "doc": {"items": [{"name": "kettle"}, {"name": "mug"}], "n-1": 7, "n": 2}},
                  {"id": 2, "doc": {"items": [{"name": "mug"}], "n-1": 5, "n": 3}}])
    assert [table.ids(filter="array_contains(doc.items[*].name, 'kettle')"), table.ids(filter="doc.items[0].name = 'mug'")] == [[1], [2]]
    facets = table.query(facets=[{"name": "names", "column": "(doc.items[*].name)"}])["facets"]
    assert facets["names"] == [{"value": "mug", "count": 2}, {"value": "kettle", "count": 1}]
    assert [table.ids(order_by=[{"column": column}]) for column in ("doc.n-1", "(doc.n-1)")] == [[2, 1], [1, 2]]


def test_indexes_on_paths_through_arrays(cluster):
    paths = {"names": "items[*].name", "sizes": "items[*].size", "first": "items[0].size"}
    indexes = [{"name": name, "kind": "value", "column": "doc", "json_path": path} for name, path in paths.items()]
    indexes[0] |= {"kind": "text", "analyzer": "natural"}
    table = cluster.create({"id": "int64", "doc": "json"}, indexes=indexes)
    table.upsert([{"id": 1, "doc": {"items": [{"name": "red kettle", "size": 2}, {"name": ["mug", "cup"], "size": 3}]}},
                  {"id": 2, "doc": {"items": [{"name": "mug", "size": 3.0}, {"size": "large"}]}},
                  {"id": 3, "doc": {"items": {"name": "mug", "size": 3}}}])
    assert {index["name"]: index["json_path"] for index in table.describe()["indexes"] if "path" not in index} == paths
    found = {query: sorted(table.ids(text={"query": query})) for query in ("kettle", "mug", "cup", '"kettle mug"')}
    assert found == {"kettle": [1], "mug": [1, 2], "cup": [1], '"kettle mug"': []}
    [row] = table.query(text={"query": "kettle", "columns": ["doc.items[*].name"]}, highlight={})["rows"]
    assert row["_highlights"] == {"doc.items[*].name": {"text": "red kettle", "matches": [[4, 10]]}}

    eventually(lambda: all(index["value_type"] for index in table.describe()["indexes"][1:]))
    table.flush()
    table.wait_indexed()
    for condition, index, expected in [("array_contains(doc.items[*].size, 3)", "sizes", [1, 2]),
                                       ("array_contains(doc.items[*].size, 'large')", "sizes", [2]),
                                       ("doc.items[0].size > 2", "first", [2])]:
        reply = table.query(filter=condition, explain=True)
        assert [row["id"] for row in reply["rows"]] == expected
        assert {name for shard in reply["plan"]["shards"] for name in shard["indexes"]} == {index}


@pytest.mark.parametrize(("place", "cause"), [({"json_path": "items[x]"}, "position 6"), ({"path": ".a"}, "not a path"),
                                              ({"path": "a", "json_path": "a"}, "not both")])
def test_a_bad_json_path_is_refused(cluster, place, cause):
    with pytest.raises(ApiError, match=cause):
        cluster.create({"id": "int64", "doc": "json"}, indexes=[{"name": "bad", "kind": "text", "column": "doc", **place}])


@pytest.mark.parametrize("value_type", [None, "int64", "float64"])
@pytest.mark.parametrize("base", [2**63, -(2**63) - 3, 10**30])
def test_json_integers_beyond_int64_stay_apart(cluster, base, value_type):
    indexes = [{"name": "n", "kind": "value", "column": "doc", "path": "n", "value_type": value_type}] if value_type else []
    table = cluster.create({"id": "int64", "doc": "json"}, indexes=indexes)
    table.upsert({"id": key, "doc": {"n": base + key}} for key in (0, 1, 2, 3))
    table.flush()
    table.wait_indexed()
    assert table.ids(filter="doc.n > $n", params={"n": base + 1}, order_by=[{"column": "doc.n", "descending": True}]) == [3, 2]
    assert table.query(facets=[{"column": "doc.n"}])["facets"]["doc.n"] == [{"value": base + key, "count": 1} for key in range(4)]
    assert table.call("POST", "/aggregate", {"metrics": ["max(doc.n)"]})["rows"] == [{"max(doc.n)": base + 3}]
    assert table.call("POST", "/delete", {"filter": f"doc.n = {base + 1}"})["deleted"] == 1
    assert table.ids() == [0, 2, 3]


def test_now_is_one_time_for_every_page_replica_and_repeat(cluster):
    table = cluster.create({"id": "int64", "at": "timestamp"}, shards=3)
    table.upsert({"id": key, "at": "2020-01-01T00:00:00Z"} for key in range(20))
    request = {"score": "extract(epoch FROM now())", "limit": 10}
    first = table.query(**request)
    second = table.via(cluster.nodes[1]).query(**request, cursor=first["cursor"])
    (now,) = {row["_score"] for row in first["rows"] + second["rows"]}
    assert [row["id"] for row in second["rows"]] == list(range(10, 20)) and abs(now - time.time()) < 600
    eventually(lambda: table.rows(**request)[0]["_score"] > now)

    delete = {"filter": "at < now() AND id < 5", "request_id": "once"}
    assert [table.via(node).call("POST", "/delete", delete)["deleted"] for node in cluster.nodes] == [5, 5, 5]
    assert table.verify() == "identical"
