"""Ranking that a request shapes, and a result page in one request."""

import json
import math
import threading
from collections import Counter

import pytest

import model
from harness import text_index, vector_index
from operating import refusal

NEAR = [0.5, 0.5, 0.5, 0.5]


@pytest.fixture
def shop(cluster, rng):
    columns = {"id": "int64", "body": "string", "brand": "string", "sales": "int64", "emb": 4}
    table = cluster.create(columns, indexes=[text_index(), vector_index()], shards=3)
    return table, model.churn(table, rng, lambda key: {"id": key, "body": model.sentence(rng), "brand": f"b{rng.randrange(30)}",
                                                       "sales": rng.choice([0, 1, 5, 20, 10**6]), "emb": model.point(rng, 4)})


def bm25(rows, words):
    return model.bm25({key: row["body"] for key, row in rows.items()}, words)


def by_score(scores):
    return sorted(scores.items(), key=lambda hit: (-hit[1], hit[0]))


def test_a_score_expression_ranks_every_match(shop):
    table, rows = shop
    ranking = by_score({key: score * math.log(2 + rows[key]["sales"]) for key, score in bm25(rows, "w1 w7")})
    model.assert_top(table.scores("w1 w7", score="_score * ln(2 + sales)", limit=25), ranking, 25)


def test_collapse_pages_through_the_best_of_each_group(shop):
    table, rows = shop
    seen, kept = Counter(), []
    for key, _ in table.scores("w5", limit=10_000):
        seen[rows[key]["brand"]] += 1
        kept += [key] * (seen[rows[key]["brand"]] <= 2)
    request = {"text": {"query": "w5"}, "collapse": {"column": "brand", "rows": 2}, "limit": 7}
    assert table.query(**request, count=True)["total"] == len(kept)
    page = table.query(**request)
    paged = page["rows"]
    while page["cursor"]:
        page = table.query(**request, cursor=page["cursor"])
        paged += page["rows"]
    assert [row["id"] for row in paged] == kept


def test_one_request_fills_a_shops_sidebar(shop):
    table, rows = shop
    matches = [rows[key] for key, _ in bm25(rows, "w2")]
    facets = table.query(text={"query": "w2"}, filter="brand = 'b1'", facets=[
        {"column": "brand", "filter": "true", "limit": 100}, {"name": "sold", "column": "sales", "bounds": [0, 5]}])["facets"]
    assert {one["value"]: one["count"] for one in facets["brand"]} == Counter(row["brand"] for row in matches)
    low = [row["sales"] < 5 for row in matches if row["brand"] == "b1"]
    assert facets["sold"] == [{"from": 0, "to": 5, "count": low.count(True)}, {"from": 5, "to": None, "count": low.count(False)}]


def test_a_hybrid_search_can_be_weighed_cut_and_filled(shop):
    table, rows = shop
    near = [0.5, 0.5, 0.5, 0.5]
    both = {"text": {"query": "w1"}, "vector": {"near": near, "exact": True}}
    nearest = table.nearest(near, exact=True)
    weighed = table.rows(**both, fusion={"method": "rrf", "text": 0, "vector": 1})
    assert [(row["id"], row["_distance"]) for row in weighed] == nearest
    cut = (nearest[3][1] + nearest[4][1]) / 2
    assert table.ids(vector={"near": near, "exact": True, "max_distance": cut}, limit=10) == [key for key, far in nearest if far <= cut]
    assert len(table.rows(**both, fusion={"method": "rrf"}, limit=250)) == 250
    some = min(rows)
    neighbours = [key for key, _ in table.nearest(rows[some]["emb"], limit=6, exact=True)]
    assert table.ids(vector={"like": {"id": some}, "exact": True}, limit=5) == neighbours[1:]


def every_page(table, **request):
    pages = [table.query(**request)]
    while pages[-1]["cursor"]:
        pages.append(table.query(**request, cursor=pages[-1]["cursor"]))
    return [row for page in pages for row in page["rows"]]


def test_no_layout_or_shard_count_moves_a_bit(cluster, shop):
    table, rows = shop
    columns = {"id": "int64", "body": "string", "brand": "string", "sales": "int64", "emb": 4}
    fresh = cluster.create(columns, indexes=[text_index(), vector_index()], shards=1)
    fresh.upsert(rows.values())
    text, vector = {"query": "w3 w9"}, {"near": NEAR, "exact": True, "k": 80}
    facets = [{"column": "sales", "bounds": [1, 20], "filter": "id % 2 = 0"}, {"column": "substr(brand, 1, 2)"}]
    collapse = {"column": "nullif(brand, 'b1')", "rows": 2}
    requests = [{"text": text, "score": "_score / sqrt(sales)", "collapse": collapse}, {"collapse": collapse},
                {"order_by": [{"column": "sales % 3", "descending": True}], "collapse": collapse, "offset": 30},
                {"vector": vector, "score": "ln(1 + sales) - _distance", "collapse": collapse},
                {"text": text, "vector": vector, "fusion": {"method": "linear", "text": 0.3}, "order_by": [{"column": "-_score * id"}]}]

    def answers(table, **options):
        replies = [table.query(**request, facets=facets, count=True, limit=25, select=["id"], **options) for request in requests]
        return [([{**row, "_version": 0} for row in reply["rows"]], reply["total"], reply["facets"]) for reply in replies]

    expected = answers(fresh)
    assert all(len(page) == 25 for page, _, _ in expected)
    for label, replica in cluster.layouts(table):
        assert answers(table, replica=replica) == expected, label


def test_a_score_ranks_a_scan_with_null_last_and_a_vector_search_within_its_k(shop):
    table, rows = shop
    scores = {key: math.log(row["sales"]) if row["sales"] else None for key, row in rows.items()}
    paged = every_page(table, score="ln(sales)", limit=400)
    assert [row["id"] for row in paged] == sorted(rows, key=lambda key: (-rows[key]["sales"], key))
    assert [row["_score"] for row in paged] == pytest.approx([scores[row["id"]] for row in paged])
    nearest = dict(table.nearest(NEAR, limit=40, exact=True))
    ranked = table.rows(vector={"near": NEAR, "exact": True, "k": 40}, score="id - _distance", limit=40)
    assert [(row["id"], row["_score"], row["_distance"]) for row in ranked] == [
        (key, score, nearest[key]) for key, score in by_score({key: key - far for key, far in nearest.items()})]


def test_linear_fusion_scales_each_list_and_gives_both_scores(shop):
    table, _ = shop
    by_text, by_vector = dict(table.scores("w4", limit=30)), dict(table.nearest(NEAR, limit=30, exact=True))

    def scaled(hits):
        best, *_, worst = hits.values()
        return Counter({key: (value - worst) / (best - worst) for key, value in hits.items()})

    text, vector = scaled(by_text), scaled(by_vector)
    fused = table.rows(text={"query": "w4"}, vector={"near": NEAR, "exact": True, "k": 30}, fusion={"method": "linear", "text": 3}, limit=60)
    assert [(row["id"], row["_score"]) for row in fused] == by_score({key: vector[key] + 3 * text[key] for key in by_text | by_vector})
    assert all((row["_text_score"], row["_distance"]) == (by_text.get(row["id"]), by_vector.get(row["id"])) for row in fused)


def test_a_facet_of_a_vector_search_counts_the_nearest_under_its_own_filter(shop):
    table, rows = shop
    facets = table.query(vector={"near": NEAR, "exact": True, "k": 20}, filter="sales = 5", facets=[
        {"column": "sales"}, {"name": "any", "column": "sales", "filter": "true"}])["facets"]
    assert facets["sales"] == [{"value": 5, "count": 20}]
    unfiltered = Counter(rows[key]["sales"] for key, _ in table.nearest(NEAR, limit=20, exact=True))
    assert {one["value"]: one["count"] for one in facets["any"]} == unfiltered


def test_no_facet_reaches_beyond_a_tenant_and_explain_names_every_shard_that_was_asked(shop):
    table, rows = shop
    facets = table.query(text={"query": "w1", "statistics": "brand = $b"}, params={"b": "b2"}, filter="sales = 5",
                         facets=[{"column": "brand", "filter": "true"}])["facets"]
    assert facets["brand"] == [{"value": "b2", "count": sum(rows[key]["brand"] == "b2" for key, _ in bm25(rows, "w1"))}]

    def limits(**text):
        return Counter(shard["limit"] for shard in table.query(text={"query": "w1", **text}, filter="id = 7", explain=True)["plan"]["shards"])

    assert (limits(), limits(statistics="id = 7")) == ({10: 1, None: 2}, {10: 1})


def test_groups_are_ordered_limited_and_counted_distinctly(shop):
    table, rows = shop
    metrics = ["count(distinct sales * (id % 7))", "sum(sales / 5)"]
    reply = table.call("POST", "/aggregate", {"group_by": ["upper(brand)"], "metrics": metrics, "limit": 8,
                                              "order_by": [{"column": metrics[0], "descending": True}]})
    statement = f"SELECT upper(brand), {', '.join(metrics)} FROM t GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 8"
    assert [tuple(row.values()) for row in reply["rows"]] == model.sql(rows.values(), ["id", "brand", "sales"], statement)


def test_the_queries_of_a_batch_see_one_snapshot(cluster):
    table, done = cluster.create({"id": "int64"}, shards=3), threading.Event()

    def write():
        key = 0
        while not done.is_set():
            table.upsert([{"id": (key := key + 1)}])

    writer = threading.Thread(target=write)
    writer.start()
    try:
        totals = set()
        while len(totals) < 20 and writer.is_alive():
            results = table.via(cluster.nodes[1]).call("POST", "/queries", {"queries": [{"count": True, "limit": 1}] * 30})["results"]
            (total, snapshot), = {(result["total"], result["snapshot"]) for result in results}
            totals.add(total)
    finally:
        done.set()
        writer.join()
    assert len(totals) == 20 and table.query(count=True, snapshot=snapshot)["total"] == total


def test_a_bad_option_is_refused_with_its_place_and_cause(shop):
    table, _ = shop
    hybrid = {"text": {"query": "w1"}, "vector": {"near": NEAR}}
    for request, cause in [
        ({"score": "_score * 2"}, "score: expression, position 1: there is no _score here"),
        ({"score": "brand"}, 'score: "brand" is string, which is not a number'),
        ({"order_by": [{"column": "abs(sale)"}]}, 'order_by: expression, position 5: unknown column "sale"; did you mean "sales"?'),
        ({"collapse": {"column": "brand", "rows": 0}}, "collapse: rows must be at least 1"),
        ({"collapse": {"column": "emb"}}, "which has no order"),
        ({"facets": [{"column": "sales", "bounds": [5, 5]}]}, "number 2 is not"),
        ({"facets": [{"column": "sales", "bounds": list(range(1001))}]}, "the most is 1000"),
        ({"facets": [{"column": "brand", "bounds": [1]}]}, "only numbers and timestamps have ranges"),
        ({"facets": [{"column": "sales"}, {"column": "sales", "bounds": [1]}]}, 'give one another "name"'),
        ({"facets": [{"column": "sales", "filter": "1"}]}, 'facets: "sales": filter, position 1'),
        ({"text": {"query": "w1"}, "fusion": {}}, "fusion: it weighs a hybrid search"),
        ({**hybrid, "fusion": {"text": -1}}, "the weight of text must be from 0"),
        ({"vector": {"near": NEAR, "like": {"id": 1}}}, "not both"),
        ({"vector": {"like": {"id": "1"}}}, 'like: key column "id": expected int64'),
        ({"vector": {"like": {}}}, "missing or NULL"),
    ]:
        error = refusal(table.query, **request)
        assert error.code == "invalid_argument" and cause in error.message, (request, error.message)
    assert refusal(table.query, vector={"like": {"id": -1}}).code == "not_found"
    cursor = table.query(score="sales")["cursor"]
    assert "another query" in refusal(table.query, score="-sales", cursor=cursor).message
    for queries, cause in [([{}] * 65, "the most is 64"), ([{}, {"filter": "x"}], "query 1: filter"), ([{"cursor": cursor}], "query 0: a cursor"),
                           ([{"consistency": "local"}, {"replica": "n2"}], "query 1: the queries read together")]:
        assert cause in refusal(table.call, "POST", "/queries", {"queries": queries}).message


def test_the_command_line_asks_the_same(shop):
    table, rows = shop

    def cli(command, *arguments):
        run = table.node.cli(command, table.name, *arguments, "--format", "json")
        assert run.returncode == 0, run.stderr
        return {name: value for name, value in json.loads(run.stdout).items() if name not in ("snapshot", "cursor")}

    expected = table.query(text={"query": "w1"}, vector={"like": {"id": min(rows)}, "max_distance": 3}, filter="id > 9", score="_score * $n",
                           params={"n": 2}, fusion={"method": "linear", "vector": 2}, collapse={"column": "brand", "rows": 2},
                           order_by=[{"column": "least(sales, 5)", "descending": True}, {"column": "_score"}],
                           facets=[{"column": "brand", "filter": "true", "limit": 3}, {"column": "sales", "bounds": [0, 5]}])
    printed = cli("query", "--text", "w1", "--like", f"id={min(rows)}", "--max-distance", "3", "--filter", "id > 9", "--score", "_score * $n",
                  "--param", "n=2", "--fusion", "linear", "--vector-weight", "2", "--collapse", "brand:2", "--facet", "brand:3",
                  "--order-by", "least(sales, 5):desc,_score", "--facet-filter", "brand=true", "--ranges", "sales=0,5")
    assert printed == {"rows": expected["rows"], "facets": expected["facets"]}
    assert cli("queries", '{"queries": [{"count": true, "limit": 0}]}') == {"rows": [], "total": len(rows)}
    groups = cli("aggregate", "count(distinct sales)", "--group-by", "least(sales, 5)", "--order-by", "count(distinct sales):desc", "--limit", "1")
    assert groups == {"rows": [{"least(sales, 5)": 5, "count(distinct sales)": 3}]}
