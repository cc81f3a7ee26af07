"""Two tables hold the same visible rows and differ in all else. Random requests must not tell them apart."""

import base64
import json

import pytest

import model
from harness import ApiError, text_index, vector_index

COLUMNS = {"tenant": "string", "id": "int64", "flag": "bool", "n": "int64", "x": "float64", "s": "string", "raw": "binary",
           "at": "timestamp", "tags": "string_list", "meta": "json", "body": "string", "emb": 5}
TENANTS = ["", "a", "a\0", "ab", "é"]
STRINGS = ["", "a", "A", "a%", "ab", "é", "a\nb", "z" * 1500]
INTEGERS = [0, 1, -1, 7, 2**53, 2**53 + 1, 2**63 - 1, -2**63]
FLOATS = [0.0, -0.0, 1.0, 1.5, -7.25, 2.0**53, 1e300, -1e300, 5e-324]
TIMES = ["1969-12-31T23:59:59.999999Z", "2024-02-29T12:00:00Z", "2024-02-29T13:00:00+01:00", "9999-01-01T00:00:00Z"]
BYTES = [base64.b64encode(raw).decode() for raw in (b"", b"\0", b"\xff\0", b"a")]
LOOSE = [*INTEGERS[:6], *FLOATS[:6], *STRINGS, True, False, None, [], [1, 1.0, "a"], {"q": 1}]
DOMAINS = {"tenant": TENANTS, "id": range(60), "flag": [True, False], "n": INTEGERS, "x": FLOATS, "s": STRINGS, "raw": BYTES,
           "at": TIMES, "meta.p": [value for value in LOOSE if not isinstance(value, list | dict)], "meta.d.q": INTEGERS}
SEARCH_INDEXES = [text_index(), {**text_index("meta", "english"), "name": "note", "path": "note"}, vector_index("cosine")]
VALUE_INDEXES = [*({"name": f"by_{column}", "kind": "value", "column": column} for column in ("flag", "n", "x", "s", "raw", "at", "tags")),
                 {"name": "p", "kind": "value", "column": "meta", "path": "p"},
                 {"name": "q", "kind": "value", "column": "meta", "path": "d.q", "value_type": "float64"}]


def random_row(rng, tenant, key):
    cells = {column: rng.choice(DOMAINS[column]) for column in ("flag", "n", "x", "s", "raw", "at")}
    meta = {"p": rng.choice(LOOSE), "d": {"q": rng.choice(INTEGERS)}, "note": rng.choice([model.sentence(rng, 5), 3])}
    cells |= {"tags": rng.choices(STRINGS[:5], k=rng.randrange(4)), "meta": dict(rng.sample(sorted(meta.items()), rng.randint(0, 3))),
              "body": model.sentence(rng, 6), "emb": [rng.choice([-1, 0.5, 1]) for _ in range(5)]}
    return {"tenant": tenant, "id": key, **{column: cell for column, cell in cells.items() if rng.random() > 0.15}}


def random_filter(rng, params, depth=2):
    if depth and rng.random() < 0.6:
        left, right = (random_filter(rng, params, depth - 1) for _ in range(2))
        return rng.choice([f"({left} AND {right})", f"({left} OR {right})", f"({left} AND NOT ({right}))"])

    def bound(value):
        params[name := f"p{len(params)}"] = value
        return f"${name}"

    column = rng.choice(list(DOMAINS))
    one, other = (rng.choice(DOMAINS[column]) for _ in range(2))
    return rng.choice([
        lambda: f"{column} {rng.choice(['=', '!=', '<', '<=', '>', '>='])} {bound(one)}",
        lambda: f"{column} {rng.choice(['IN', 'NOT IN'])} {bound([one, other])}",
        lambda: f"{column} BETWEEN {bound(one)} AND {bound(other)}",
        lambda: f"{rng.choice([column, 'tags'])} IS {rng.choice(['NULL', 'NOT NULL'])}",
        lambda: f"array_has_any({rng.choice(['tags', 'meta.p'])}, {bound(rng.sample(STRINGS, 2))})",
        lambda: f"{rng.choice(['s', 'tenant', 'meta.p'])} LIKE {bound(rng.choice(['a%', '%', 'a_b', 'zz%']))}",
        lambda: f"n {rng.choice('+-*/%')} id {rng.choice(['<', '='])} x",
    ])()


def random_selection(rng):
    request = {}
    if rng.random() < 0.7:
        request["params"] = {}
        request["filter"] = random_filter(rng, request["params"])
    if rng.random() < 0.4:
        words = rng.choice([model.sentence(rng, 4), '"w0 w1" w2', "w1 w1"])
        request["text"] = {"query": words, "operator": rng.choice(["or", "or", "and"]), "prefix": rng.random() < 0.3,
                           "weights": {"body": rng.choice([1, 0.3])}}
    return request


def random_query(rng):
    request = {**random_selection(rng), "limit": rng.choice([7, 40]), "count": True, "select": list(COLUMNS)}
    if rng.random() < 0.3:
        request["vector"] = {"column": "emb", "near": model.point(rng, 5), "k": 50, "exact": True}
    if rng.random() < 0.5:
        request["order_by"] = [{"column": column, "descending": rng.random() < 0.5} for column in rng.sample(list(DOMAINS), 2)]
    if "text" in request:
        request["highlight"] = {"columns": ["body"]}
    return {**request, "facets": [{"column": rng.choice([*DOMAINS, "tags"]), "limit": 3}]}


def random_aggregate(rng):
    metrics = ["count(*)", "count(meta.p)", "sum(x)", "avg(x)", "avg(n)", "sum(meta.p)", "min(x)", "max(x)", "max(s)", "min(meta.p)", "max(at)"]
    return {**random_selection(rng), "group_by": rng.sample([*DOMAINS, "tags"], rng.randrange(3)), "metrics": rng.sample(metrics, 4)}


def answer(table, operation, request, pages=3):
    """The first pages as text, which tells 0.0 from -0.0 and 1 from 1.0, without what describes history."""
    texts, cursor = [], {}
    for _ in range(pages):
        reply = table.call("POST", operation, {**request, **cursor})
        reply.pop("snapshot", None)
        cursor = {"cursor": reply.pop("cursor", None)}
        for row in reply["rows"]:
            row.pop("_version", None)
        texts.append(json.dumps(reply))
        if cursor["cursor"] is None:
            break
    return texts


def churn(table, rng):
    visible = {}
    for step in ("/flush", "/compact", "/flush", None):
        ops = []
        for _ in range(300):
            tenant, key = rng.choice(TENANTS), rng.randrange(60)
            row, choice = random_row(rng, tenant, key), rng.random()
            if choice < 0.15:
                ops.append({"delete": {"tenant": tenant, "id": key}})
                visible.pop((tenant, key), None)
            elif choice < 0.4:
                ops.append({"patch": row, "create": True})
                visible[tenant, key] = {**visible.get((tenant, key), {}), **row}
            else:
                ops.append({"upsert": row})
                visible[tenant, key] = row
        table.write(ops)
        if step:
            table.call("POST", step, {"node": rng.choice(["n1", "n2"])})
    return list(visible.values())


@pytest.mark.parametrize("shard_by", [["tenant"], ["tenant", "id"]])
def test_history_layout_indexes_and_shards_never_show_in_an_answer(cluster, rng, shard_by):
    key = ["tenant", "id"]
    churned = cluster.create(COLUMNS, key=key, shard_by=shard_by, shards=8, indexes=SEARCH_INDEXES + VALUE_INDEXES, auto_compact=False)
    fresh = cluster.create(COLUMNS, key=key, shards=1, indexes=SEARCH_INDEXES)
    fresh.upsert(churn(churned, rng))
    churned.wait_indexed()
    with_rows = 0
    for _ in range(250):
        operation, request = ("/query", random_query(rng)) if rng.random() < 0.7 else ("/aggregate", random_aggregate(rng))
        through, replica = rng.choice(cluster.nodes), rng.choice(cluster.nodes).name
        try:
            expected = answer(fresh, operation, request)
        except ApiError as error:
            pytest.fail(f"{error} for {request}")
        assert answer(churned.via(through), operation, {**request, "replica": replica}) == expected, request
        with_rows += '"rows": []' not in expected[0]
    assert with_rows > 120
