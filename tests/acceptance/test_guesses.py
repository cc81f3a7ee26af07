"""What `lockstep load` guesses about text: each guess has evidence and a notice, and a flag overrides it."""

import gzip
import pickle
import random
import sqlite3

import numpy as np
import pandas as pd
import pytest

from loading import load, piped, refusal_of, rows_of, text, types_of


@pytest.fixture
def csv(single, tmp_path):
    return lambda content, *flags, **options: load(single, text(tmp_path / "file.csv", content), *flags, **options)


@pytest.mark.parametrize("value", ["£5", "µm", "naïve “x”"])
def test_a_short_western_file_is_named_with_a_notice(csv, value):
    table, result = csv(f"id,x\n1,{value}\n".encode("cp1252"))
    assert rows_of(table, result) == [{"id": 1, "x": value}] and "Windows-1252" in result.stderr


def test_the_whole_file_names_its_encoding(csv):
    table, _ = csv(gzip.compress((f"id,x\n1,{'a' * 600_000}\n2,Zoë\n").encode("cp1252")))
    assert table.get(2)["x"] == "Zoë"


def test_a_mark_that_contradicts_the_flag_is_pointed_out(csv):
    table, result = csv("id,x\n1,Zoë\n".encode("utf-8-sig"), "--encoding", "latin1")
    assert rows_of(table, result) == [{"id": 1, "x": "Zoë"}] and "mark says UTF-8" in result.stderr


def test_a_replacement_character_in_utf16_loads_with_a_notice(csv):
    table, result = csv("id,x\n1,a\ufffdb\n".encode("utf-16"))
    assert rows_of(table, result) == [{"id": 1, "x": "a\ufffdb"}] and "U+FFFD" in result.stderr


@pytest.mark.parametrize("content, flags", [(f"id,x\n1,{'Zoë' * 9000}\n".encode() + b"2,\xe9\n", []),
                                            ("id,x\n1,Zoë\n".encode() + b"2,\xe9\n", ["--encoding", "utf-8"]),
                                            (b"id,x\n1,a\n2,\x82\n", ["--encoding", "shift_jis"])], ids=["named", "utf-8", "shift_jis"])
def test_bytes_that_are_not_text_break_their_line(csv, content, flags):
    message = refusal_of(*csv(content, *flags))
    assert "file.csv:3" in message and "--encoding" in message, message


def test_a_live_stream_is_utf8_unless_a_flag_says_otherwise(single):
    table, line = single.create({"id": "int64", "x": "string"}), '{"id": 1, "x": "Zoë"}\n'.encode("cp1252")
    assert piped(table, line) == 1 and table.ids() == []
    assert piped(table, line, flags=["--encoding", "latin1"]) == 0 and table.get(1)["x"] == "Zoë"


@pytest.mark.parametrize("encoding, name", [("utf-16-be", "UTF-16BE"), ("utf-16-le", "UTF-16LE")])
def test_utf16_without_a_mark_is_named_in_a_file_and_needs_its_flag_in_a_stream(csv, single, encoding, name):
    content = "id,x\n1,Zoë 京都\n".encode(encoding)
    table, result = csv(content)
    assert rows_of(table, result) == [{"id": 1, "x": "Zoë 京都"}] and name in result.stderr
    table = single.create({"id": "int64", "x": "string"})
    assert piped(table, content) == 1 and table.ids() == []
    assert piped(table, content, flags=["--encoding", name]) == 0 and table.get(1)["x"] == "Zoë 京都"


def test_a_binary_file_is_never_read_as_csv(single, csv, tmp_path):
    sqlite3.connect(tmp_path / "shop.db").execute("CREATE TABLE t (id)").connection.close()
    np.save(tmp_path / "emb.npy", np.ones(9))
    for content, cause in [((tmp_path / "shop.db").read_bytes(), "SQLite"), ((tmp_path / "emb.npy").read_bytes(), "NumPy"),
                           (pickle.dumps(["id", 1]), "pickle"), (b"id,x\n" + random.Random(1).randbytes(2000), "binary"),
                           (b"<!DOCTYPE html>\n<p>", "web page"), (b"PK\3\4 and so on", "zip")]:
        assert cause in refusal_of(*csv(content, "--row-number", "n"))


@pytest.mark.parametrize("content", ["state,name\nAL,Alabama\nID,Idaho\nIL,Illinois\n", "state,name\n\nAL,Alabama\n\nID,Idaho\n\nIL,Illinois\n",
                                     "States\n\nstate,name\nID,Idaho\nAL,\nIL,Illinois\n", ",name\nID,Idaho\nAL,Alabama\nIL,Illinois\n"])
def test_a_value_never_makes_its_row_the_header(csv, content):
    assert "--row-number" in refusal_of(*csv(content))
    assert len(rows_of(*csv(content, "--row-number", "n"))) == 3


@pytest.mark.parametrize("frame", [pd.DataFrame({"a": ["x", "y"]}), pd.DataFrame({"a": ["x", "y"], "b": [1, 2]}, index=["p", "q"]),
                                   pd.DataFrame([[5, 6], [7, 8]])], ids=["one column", "labels", "numbered"])
def test_pandas_csv_keeps_its_header(csv, frame):
    expected = frame.rename(columns=str).reset_index(names="column_1").to_dict("records")
    assert rows_of(*csv(frame.to_csv(), "--key", "column_1")) == expected


@pytest.mark.parametrize("content", ["a,b\nx,y,\nz,w,\n", ",,b\np,q,y\np,r,w\n", "A:,b\nx,y\nz,w\n"])
def test_a_header_that_is_narrower_than_its_rows(csv, content):
    assert [row["b"] for row in rows_of(*csv(content, "--row-number", "n"))] == ["y", "w"]


@pytest.mark.parametrize("content, flags, settling, count", [
    ("city,,state,pop\nBoise,x,ID,5\nSeattle,y,WA,6\n", [], ["--skip", 0], 2),
    ("name,,city\nAda,x,London\nBob,y,Paris\n", ["--row-number", "n"], ["--skip", 0], 2),
    ("tags\na|b\nc|d\ne|f\n", ["--row-number", "n"], ["--delimiter", "tab"], 3),
    ("name\nSmith, John\nDoe, Jane\nRoe, Jim\n", ["--row-number", "n"], ["--delimiter", "tab"], 3),
    ("Report\nname,city\nAda,London\nBob,Paris\n", ["--row-number", "n"], ["--skip", 1], 2),
])
def test_a_row_that_could_be_headings_is_not_taken_for_a_title(csv, content, flags, settling, count):
    assert " ".join(map(str, settling)).removesuffix(" tab") in refusal_of(*csv(content, *flags))
    assert len(rows_of(*csv(content, "--row-number", "n", *settling))) == count


@pytest.mark.parametrize("content", ["Sales,,Q1\nID,a,b\n1,x,y\n", "Sales,,Q1\nid,a,b\nk,x,y\n", "Sales,,Q1\n\nID,a,b\nk,x,y\n", "Sales\nID,a,b\nk,x,y\n"],
                         ids=["typed column", "exact name", "blank line", "narrow"])
def test_a_header_that_is_confirmed_may_have_a_title(csv, content):
    assert [row["b"] for row in rows_of(*csv(content))] == ["y"]


def test_a_first_row_of_values_is_not_spent_on_names(csv):
    assert "--columns" in refusal_of(*csv("7,a\n8,b\n", "--row-number", "n"))
    assert len(rows_of(*csv("7,a\n8,b\n", "--row-number", "n", "--columns", "x,y"))) == 2
    assert rows_of(*csv("land,2024\nDE,5\n", "--row-number", "n", "--skip", 0)) == [{"n": 1, "land": "DE", "2024": 5}]


@pytest.mark.parametrize("content, flags, count", [("id,word\na,b\nid,word\n", [], 2), ("id,word\na,b\nid,word\n", ["--repeated-header", "skip"], 1),
                                                   ("id,n\na,1\nid,n\nb,2\n", [], 2), ("id,n\na,1\nid,n\nb,2\n", ["--repeated-header", "keep"], 3)])
def test_a_row_that_equals_the_header_goes_only_with_evidence(csv, content, flags, count):
    table, result = csv(content, *flags)
    assert len(rows_of(table, result)) == count and ("--repeated-header" in result.stderr) == (not flags)


@pytest.mark.parametrize("cells, flags, values, notice", [
    (["3.1", "3.10"], [], ["3.1", "3.10"], '"3.10"'),
    (["3.1", "3.10"], ["--type", "x=float64"], [3.1, 3.1], '"3.10" loses'),
    (["3.9", "3.10"], [], [3.9, 3.1], '"3.10" loses'),
    (["1", "n/a"], [], [1, None], "read as NULL"),
    (["1", "12E3"], [], [1, 12000], "exponent"),
    (['"2,5"', "3"], [], [2.5, 3], "--decimal"),
    (['"38,40"', '"42,44"'], ["--decimal", "point"], ["38,40", "42,44"], "is a string"),
    (["01.02.2024"], [], ["2024-02-01T00:00:00Z"], "--dates"),
    (["01.02.2024", "01.31.2024"], [], ["2024-01-02T00:00:00Z", "2024-01-31T00:00:00Z"], "--dates"),
    (["31.01.2024"], ["--dates", "mdy"], ["31.01.2024"], "is a string"),
    (["45322"], [], [45322], "dates"),
    (["9007199254740993"], ["--type", "x=float64"], [2**53], "rounded"),
    ([" a"], [], ["a"], "--keep-spaces"),
    (["{a}", "{b}"], [], ["{a}", "{b}"], "x string"),
    (['"{a,""b c""}"', "{}", "{1}"], [], [["a", "b c"], [], ["1"]], "read as a list"),
    (['"{1,2}"', "{}"], [], [[1, 2], []], "read as a list"),
    (["{a}", "{b}", "{}"], [], ["{a}", "{b}", "{}"], "string_list"),
    (["{'1'}", "\"{'b','c'}\"", "\"{'d', 'e'}\"", "set()"], [], [["1"], ["b", "c"], ["d", "e"], []], "read as a list"),
    (["99999999999999.99"], [], ["99999999999999.99"], "would round"),
    (["9007199254740993.0"], [], ["9007199254740993.0"], "would round"),
    (["0.10000000000000001", "0.30000000000000004"], [], [0.1, 0.1 + 0.2], "x float64"),
    (["1e-400"], [], [0], "rounded"),
    (["(1.5)"], [], [-1.5], "negative"),
    (["2023.1.2"], [], ["2023-01-02T00:00:00Z"], "version"),
    (["2024-01-01 00:00:00.123456789"], [], ["2024-01-01T00:00:00.123456Z"], "nanoseconds"),
    (['""', ""], [], [None, None], 'both ""'),
])
def test_a_guess_that_changes_a_value_is_pointed_out(csv, cells, flags, values, notice):
    table, result = csv("id,x\n" + "".join(f"{key},{cell}\n" for key, cell in enumerate(cells)), *flags)
    assert [row["x"] for row in rows_of(table, result)] == values and notice in result.stderr, result.stderr


def test_versions_stay_apart_across_files_and_with_a_decimal_comma(csv, tmp_path):
    def versions(content, *flags):
        table, result = csv(content, *flags)
        assert '"3.10"' in result.stderr.replace(",", "."), result.stderr
        return [row["v"] for row in rows_of(table, result)]

    other = text(tmp_path / "other.csv", "id,v\n2,3.10\n")
    assert versions("id,v\n1,3.1\n", other) == ["3.1", "3.10"]
    assert versions("id,v\n1,3.9\n", other) == [3.9, 3.1]
    assert versions("id;v\n1;3,1\n2;3,10\n") == ["3,1", "3,10"]


def test_a_blank_line_in_one_column_is_pointed_out(csv):
    table, result = csv("name\nAda\n\nBob\n", "--row-number", "id")
    assert len(rows_of(table, result)) == 2 and "blank lines" in result.stderr


def test_prices_are_numbers_without_a_word(csv):
    table, result = csv("id,x\n1,24.90\n2,5.00\n")
    assert [row["x"] for row in rows_of(table, result)] == [24.9, 5] and result.stderr.count("\n") == 1


def test_a_list_in_quotes_yields_to_a_decimal_point(csv):
    assert rows_of(*csv('id,sizes,kg\n1,"38,40",1.5\n')) == [{"id": 1, "sizes": "38,40", "kg": 1.5}]
    assert "--decimal" in refusal_of(*csv("id\tsizes\tkg\n1\t38,40\t1.250\n"))


def test_lists_as_pandas_prints_them(csv):
    tags = ["it's", 'a "b"', "é\n\\"]
    frame = pd.DataFrame({"id": [1], "tags": [tags], "array": [np.array(tags)], "meta": [{"a": None, "b": [True]}],
                          "emb": [np.array([1, 0.5])], "scalars": [list(np.float32([1, 0.5]))]})
    table, _ = csv(frame.to_csv(index=False), "--vector", "emb,scalars")
    row = table.get(1)
    assert [row[name] for name in frame.columns] == [1, tags, tags, {"a": None, "b": [True]}, [1, 0.5], [1, 0.5]]
    assert types_of(table)["tags"] == "string_list"


def test_row_numbers_run_through_the_files_and_past_broken_records(single, csv, tmp_path):
    table, result = csv("x,y\na,1\nb,2,2\nc,3\n", text(tmp_path / "more.jsonl", '{"x": "d"}'), "--row-number", "id", "--rejects", tmp_path / "bad")
    assert [(row["id"], row["x"]) for row in rows_of(table, result)] == [(1, "a"), (3, "c"), (4, "d")]
    assert "replace" in csv("x\nz\n", "--row-number", "id", table=table)[1].stderr
    assert rows_of(*csv("x\nb\na\n", "--row-number", "n", "--key", "x")) == [{"n": 2, "x": "a"}, {"n": 1, "x": "b"}]
    assert "another name" in refusal_of(*csv("id\n5\n", "--row-number", "id"))
