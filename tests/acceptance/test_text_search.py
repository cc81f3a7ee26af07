"""Finding what people type, in any script."""

import json

import pytest

import model
from harness import Cluster, Table, text_index
from operating import refusal, restart
from searching import assert_finds, corpus, natural_index, search

both_modes = pytest.mark.parametrize("mode", ["bm25", "search"])


@pytest.mark.parametrize(("texts", "expected"), [
    (["mara.quill@birchmill.example", "tom@elm.example"], {"quill": [1], "birchmill": [1], "example": [1, 2], "tom@elm.example": [2]}),
    (["l'horloge du village", "storia dell'arte"], {"horloge": [1], "arte": [2], "d'horloge": [1]}),
    (["don't wait", "don’t wait", "can't wait"], {"don't": [1, 2], "don’t": [1, 2]}),
    (["İzmir", "crème brûlée", "Köln"], {"izmir": [1], "İZMİR": [1], "creme": [2], "koln": [3]}),
    (["كِتَاب", "שָׁלוֹם", "काम", "कम"], {"كتاب": [1], "שלום": [2], "काम": [3]}),
    (["launch day 🚀", "lunch day 🍕"], {"🚀": [1]}),
    (["C developer", "C# developer", "C++ developer"], {"c": [1], "c#": [2], "c++": [3]}),
    (["ワイヤレス イヤホン", "ワイヤレスイヤホン", "首都東京"], {"イヤホン": [1, 2], "京都": []}),
    (["แมวกินปลา", "หมากัดแมว"], {"แมว": [1, 2], "กิน": [1]}),
    (["red kettle", "kettle in red"], {'"red kettle"': [1]}),
])
def test_words_are_found_as_a_reader_sees_them(cluster, texts, expected):
    table = corpus(cluster, texts)
    assert_finds(table, expected, mode="bm25")
    assert_finds(table, expected, mode="search")


def test_signs_and_any_quotes(cluster):
    assert_finds(corpus(cluster, ["emacs editor", "vim editor", "x-ray editor", "editor of vim"]), {
        "editor -emacs": [2, 3, 4], "editor +vim": [2, 4], 'editor -"vim editor"': [1, 3, 4], "x-ray": [3], "“vim editor”": [2]})


@pytest.mark.parametrize(("texts", "query", "first"), [
    (["senior C developer", "senior C# developer", "senior C++ developer"], "C++", 3),
    (["senior C++ developer", "senior C# developer", "senior C developer"], "C", 3),
    (["首都東京", "京都の古い寺を歩く"], "京都", 2),
    (["git git hooks for git", "git tools", "Git"], "git", 3),
    (["editor for any text", "text editor for any"], "text editor", 2),
    (["a plain battle", *["a plain bottle"] * 20], "bottle", 2),
    (["the libreoffice suite", "an unrelated row"], "libre office", 1),
])
def test_the_row_that_was_meant_comes_first(cluster, texts, query, first):
    assert search(corpus(cluster, texts), query)[0] == first


@both_modes
def test_a_language_adds_stems_and_loses_nothing(cluster, mode):
    english = corpus(cluster, ["vitamin A tablets", "vitamin D tablets", "to be or not to be", "organization chart"], "english")
    assert_finds(english, {'"vitamin A"': [1], '"to be or not to be"': [3], "tablet": [1, 2]}, mode=mode)
    assert_finds(english, {"organization"[:length]: [4] for length in range(3, 13)}, prefix=True, mode=mode)
    assert_finds(english, {"tablet d": [2]}, operator="and", mode=mode)
    assert english.rows(text={"query": "tablet", "mode": mode}, highlight={})[0]["_highlights"]["body"]["matches"] == [[10, 17]]
    assert search(corpus(cluster, ["ein Spiel dort", "zwei Spiele dort"], "german"), "Spiele", typos=False, mode=mode) == [2, 1]


def test_a_finished_word_outranks_those_that_continue_it(cluster):
    assert search(corpus(cluster, ["red carpet", "red cardigan", "red car"]), "car", prefix=True)[0] == 3


@pytest.mark.parametrize("shards", [1, 3])
def test_typos(cluster, shards):
    table = corpus(cluster, ["firefox browser", "postgresql server", "order 123456", "cat food"], shards=shards)
    found = {query: search(table, query) for query in ("firefx", "fierfox", "postgersqll", "123457", "cut", '"firefx browser"')}
    assert found == {"firefx": [1], "fierfox": [1], "postgersqll": [2], "123457": [], "cut": [], '"firefx browser"': []}
    text = {"query": "firefx sevrer", "mode": "search"}
    page = table.query(text=text, count=True, highlight={}, order_by=[{"column": "id"}])
    assert (page["total"], [row["_highlights"]["body"]["matches"] for row in page["rows"]]) == (2, [[[0, 7]], [[11, 17]]])
    assert table.call("POST", "/aggregate", {"text": text, "metrics": ["count(*)"]})["rows"] == [{"count(*)": 2}]


def test_synonyms_apply_at_once_on_every_node_and_end_a_searchs_cursors(cluster):
    table = corpus(cluster, ["a television set", "a tv set", "a flat screen set", "a radio set"])
    searching, plain = {"query": "set", "mode": "search"}, {"query": "set"}
    before, plain_before = table.query(text=searching, limit=1), table.query(text=plain, limit=1)
    body = {"synonyms": [["TV", "television", "flat screen"]]}
    table.call("PUT", "/synonyms", body)
    assert [search(table.via(node), "tv") for node in cluster.nodes] == [[2, 1, 3]] * 3
    assert table.call("GET", "/synonyms") == body == {"synonyms": table.describe()["synonyms"]}
    assert (search(table, "flat screen", operator="and"), search(table, "tv", mode="bm25")) == ([3, 1, 2], [2])
    rows = table.rows(text={"query": "tv", "mode": "search"}, snapshot=before["snapshot"], highlight={})
    assert [row["_highlights"]["body"]["matches"] for row in rows] == [[[2, 4]], [[2, 12]], [[2, 6], [7, 13]]]

    assert refusal(table.query, text=searching, cursor=before["cursor"]).code == "snapshot_expired"
    assert len(table.ids(text=plain, cursor=plain_before["cursor"])) == 3
    cursor = table.query(text=searching, limit=1)["cursor"]
    table.call("PUT", "/synonyms", body)
    assert len(table.ids(text=searching, cursor=cursor)) == 3
    table.call("PUT", "/synonyms", {"synonyms": []})
    assert search(table, "tv") == [2]


@pytest.mark.parametrize(("groups", "cause"), [
    ([["a", "b"], ["c"]], "synonyms[1]: a group has 2 to 100"),
    ([["a", " "]], "must be 1 to 8 words"),
    ([["a" * 200, "b" * 200]] * 3000, "the most is 1048576"),
])
def test_bad_synonyms_are_refused(cluster, groups, cause):
    error = refusal(corpus(cluster, ["a"]).call, "PUT", "/synonyms", {"synonyms": groups})
    assert (error.code, cause in error.message) == ("invalid_argument", True), error.message


def test_synonyms_from_the_command_line_outlast_a_backup_and_a_restart(tmp_path):
    (tmp_path / "backups").mkdir()
    with Cluster(tmp_path, size=1, flags=["--backup-url", (tmp_path / "backups").as_uri()]) as cluster:
        table, [node] = corpus(cluster, ["a couch"], synonyms=[["settee", "couch"]]), cluster.nodes
        assert search(table, "settee") == [1]
        assert node.cli("synonyms", "set", table.name, "sofa, couch", "tv,telly").returncode == 0
        node.call("POST", f"/v1/backups/{table.call('POST', '/backups', {})['backup']}/restore", {"table": "copy"})
        assert node.cli("synonyms", "clear", table.name).returncode == 0
        restart(node)
        assert (search(table, "sofa"), search(Table(node, "copy"), "sofa")) == ([], [1])
        assert node.cli("synonyms", "list", "copy").stdout == '["sofa","couch"]\n["tv","telly"]\n'


def test_hidden_rows_and_shards_never_move_an_expansion(cluster, rng):
    def sentence():
        return " ".join("".join(rng.choices("abc", k=rng.randint(5, 9))) for _ in range(rng.randint(1, 6)))

    def answers(table, **request):
        return [[(row["id"], row["_score"]) for row in table.rows(text=text, limit=20, **request)] for text in queries]

    def counts(table):
        return [table.call("POST", "/aggregate", {"text": text, "metrics": ["count(*)"]})["rows"][0]["count(*)"] for text in queries]

    columns = {"id": "int64", "body": "string"}
    table = cluster.create(columns, indexes=[natural_index(language="english")], shards=5, auto_compact=False, history_seconds=0)
    visible = model.churn(table, rng, lambda key: {"id": key, "body": sentence()})
    fresh = cluster.create(columns, indexes=[natural_index(language="english")], shards=1)
    fresh.upsert(visible.values())
    queries = [{"query": sentence(), "mode": "search", "prefix": rng.random() < 0.5} for _ in range(15)]
    expected = answers(fresh)
    assert all(expected)
    assert counts(table) == counts(fresh) == [table.query(text=text, count=True)["total"] for text in queries]
    for label, replica in cluster.layouts(table):
        assert answers(table, replica=replica) == expected, label


def test_a_tree_of_text_queries(cluster, rng):
    table = cluster.create({"id": "int64", "body": "string"}, indexes=[text_index()], shards=3)
    bodies = {key: row["body"] for key, row in model.churn(table, rng, lambda key: {"id": key, "body": model.sentence(rng)}).items()}
    must, should, must_not = (dict(model.bm25(bodies, word)) for word in ("w3", "w10", "w20"))
    text = {"must": [{"query": "w3"}], "should": [{"query": "w10", "boost": 2}], "must_not": [{"query": "w20"}]}
    scores = {key: score + 2 * should.get(key, 0) for key, score in must.items() if key not in must_not}
    first = table.query(text=text, limit=15, count=True)
    rows = first["rows"] + table.rows(text=text, limit=15, cursor=first["cursor"])
    model.assert_top([(row["id"], row["_score"]) for row in rows], sorted(scores.items(), key=lambda hit: (-hit[1], hit[0])), 30)
    assert first["total"] == len(scores)


@pytest.mark.parametrize("shards", [1, 3])
def test_a_tenant_is_scored_as_if_it_were_alone(cluster, rng, shards):
    def sentence():
        return " ".join("".join(rng.choices("ab", k=rng.choice([2, 5, 9]))) for _ in range(rng.randint(1, 6)))

    def answers(table, options, **request):
        texts = [{"query": query, "mode": mode, **options} for query in queries for mode in ("bm25", "search")]
        pages = [table.query(text=text, count=True, **request) for text in texts]
        counts = [table.call("POST", "/aggregate", {"text": text, "metrics": ["count(*)"], **request})["rows"] for text in texts]
        return [(page["total"], [(row["id"], row["_score"]) for row in page["rows"]]) for page in pages], counts

    columns, indexes = {"id": "int64", "body": "string", "tenant": "int64"}, [natural_index()]
    table, alone = cluster.create(columns, indexes=indexes, shards=shards), cluster.create(columns, indexes=indexes, shards=1)
    rows = model.churn(table, rng, lambda key: {"id": key, "body": sentence(), "tenant": rng.randrange(5)}, keys=500)
    alone.upsert(row for row in rows.values() if row["tenant"] == 2)
    queries = [f"ab {sentence()}" for _ in range(4)]
    for condition in (None, "id < 100 OR id > 300 -- a comment"):
        expected = answers(alone, {}, filter=condition)
        assert all(total for total, _ in expected[0])
        assert answers(table, {"statistics": "tenant = $t"}, filter=condition, params={"t": 2}) == expected


def test_a_tenants_search_needs_no_other_shard(own_cluster):
    columns = {"tenant": "int64", "id": "int64", "body": "string"}
    table = own_cluster.create(columns, key=["tenant", "id"], shard_by=["tenant"], shards=3, replicas=1, indexes=[natural_index()])
    table.upsert({"tenant": key, "id": key, "body": "steel kettle"} for key in range(20))
    text = {"query": "ketle", "mode": "search", "statistics": "tenant = 7"}
    [plan] = table.query(text=text, explain=True)["plan"]["shards"]
    holder = own_cluster.node(plan["node"])
    other = next(replica["node"] for replica in table.describe()["layout"] if replica["node"] != holder.name)
    own_cluster.node(other).kill()
    assert table.via(holder).ids(text=text) == [7]
    assert json.loads(holder.cli("search", table.name, "ketle", "--statistics", "tenant = $t", "--param", "t=7").stdout)["id"] == 7


def test_each_part_highlights_its_own_columns(cluster):
    table = cluster.create({"id": "int64", "a": "string", "b": "string", "c": "string"}, indexes=[natural_index(name) for name in "abc"])
    table.upsert([{"id": 1, "a": "red pan", "b": "red pan", "c": "red pan"}])
    [row] = table.rows(text={"should": [{"query": "red", "columns": ["a"]}, {"query": "pan", "columns": ["b"]}]}, highlight={})
    assert {name: snippet["matches"] for name, snippet in row["_highlights"].items()} == {"a": [[0, 3]], "b": [[4, 7]]}


@pytest.mark.parametrize(("text", "cause"), [
    ({"must": []}, "missing field `query`"),
    ({"query": "a", "mode": "fuzzy"}, "`bm25` or `search`"),
    ({"query": "a", "should": [{"query": "b"}]}, 'text: "query" cannot stand beside'),
    ({"should": [{"query": "a"}, {"query": "b", "columns": ["bdy"]}]}, 'text.should[1]: unknown column "bdy"'),
    ({"query": "a", "statistics": "idd = 1"}, 'text.statistics: filter, position 1: unknown column "idd"'),
    ({"must": [{"query": "a"}] * 300}, "at most 256 text objects"),
])
def test_a_bad_text_object_is_refused(cluster, text, cause):
    error = refusal(corpus(cluster, ["a"]).query, text=text)
    assert (error.code, cause in error.message) == ("invalid_argument", True), error.message


def test_the_command_line_searches(cluster):
    table = corpus(cluster, ["steel kettle", "glass kettle", "steel pan"])

    def ids(command, *arguments):
        done = table.node.cli(command, table.name, *arguments)
        assert done.returncode == 0, done.stderr
        return [json.loads(line)["id"] for line in done.stdout.splitlines()]

    assert ids("search", "glass", "ketle") == ids("query", "--text", "glass ketle", "--mode", "search") == [2, 1]
    assert ids("search", "-steel ketle", "--highlight") == ids("search", "ketle", "--filter", "id > 1") == [2]
    assert ids("search", "ketle", "--no-typos") == ids("query", "--text", "ketle", "--mode", "search", "--no-typos") == []
    assert ids("query", "--text-json", '{"must": [{"query": "steel"}], "must_not": [{"query": "pan"}]}', "--highlight") == [1]


@pytest.mark.parametrize(("index", "cause"), [
    (natural_index(language="germn"), 'did you mean "german"'),
    ({**natural_index(language="german"), "analyzer": "english"}, 'needs the analyzer "natural"'),
])
def test_a_bad_language_is_refused(cluster, index, cause):
    error = refusal(cluster.create, {"id": "int64", "body": "string"}, indexes=[index])
    assert (error.code, cause in error.message) == ("invalid_argument", True), error.message


def test_load_makes_natural_indexes(cluster, tmp_path):
    node, file = cluster.nodes[0], tmp_path / "games.csv"
    file.write_text("id,name,summary\n1,Schach,Ein Spiel für zwei\n2,Skat,Karten für drei\n")
    for _ in range(2):
        assert node.cli("load", "games", str(file), "--search", "name,summary", "--language", "german").returncode == 0
    indexes = Table(node, "games").describe()["indexes"]
    assert [(index["name"], index["analyzer"], index["language"]) for index in indexes] == [
        ("name", "natural", "german"), ("summary", "natural", "german")]
    assert json.loads(node.cli("query", "games", "--text", "Spiele").stdout)["id"] == 1
    assert "another analyzer or language" in node.cli("load", "games", str(file), "--search", "name").stderr


def test_load_searches_inside_arrays_and_search_takes_exclusions_as_further_words(cluster, tmp_path):
    node, file = cluster.nodes[0], tmp_path / "baskets.jsonl"
    rows = [{"id": key, "doc": {"my items": [{"name": name}]}} for key, name in enumerate(["hot mug", "mug and kettle", "tall mug"], 1)]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    for _ in range(2):
        assert node.cli("load", "baskets", file, "--search", "doc.my items[*].name").returncode == 0
    found = node.cli("search", "baskets", "mug", "-hot", "-kettle", "--text-columns", 'doc."my items"[*].name')
    assert json.loads(found.stdout)["id"] == 3


@both_modes
def test_a_word_without_its_accents_finds_its_other_forms(cluster, mode):
    table = corpus(cluster, ["les activités du jour", "un jour"], language="french")
    assert [table.ids(text={"query": query, "mode": mode, "typos": False}) for query in ("activité", "activite")] == [[1], [1]]
