"""Finding what people type, in any script."""

import json

import pytest

from harness import Table
from operating import refusal
from searching import assert_finds, corpus, natural_index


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
    assert_finds(corpus(cluster, texts), expected)


def test_a_language_adds_stems_and_loses_nothing(cluster):
    english = corpus(cluster, ["vitamin A tablets", "vitamin D tablets", "to be or not to be", "organization chart"], "english")
    assert_finds(english, {'"vitamin A"': [1], '"to be or not to be"': [3], "tablet": [1, 2]})
    assert_finds(english, {"organization"[:length]: [4] for length in range(3, 13)}, prefix=True)
    assert_finds(english, {"tablet d": [2]}, operator="and")
    assert english.rows(text={"query": "tablet"}, highlight={})[0]["_highlights"]["body"]["matches"] == [[10, 17]]
    assert corpus(cluster, ["ein Spiel dort", "zwei Spiele dort"], "german").ids(text={"query": "Spiele"}) == [2, 1]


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
