"""Parquet, Arrow and xlsx from their real writers: values keep their types, and never go through the rules for text."""

import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import duckdb
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pytest

from loading import load, parquet, refusal_of, rows_of, text, types_of

KEY = uuid.UUID(int=77)
DAY = "2024-01-31T00:00:00Z"
ARROW = {
    "half": (pa.array([1.5], pa.float16()), "float64", 1.5),
    "whole": (pa.array([2.0]), "float64", 2),
    "huge": (pa.array([2**64 - 1], pa.uint64()), "string", str(2**64 - 1)),
    "kg": (pa.array([Decimal("1.250")], pa.decimal32(6, 3)), "float64", 1.25),
    "count": (pa.array([Decimal(2**60)], pa.decimal256(50, 0)), "int64", 2**60),
    "precise": (pa.array([Decimal("0.12345678901234567")]), "string", "0.12345678901234567"),
    "version": (pa.array(["3.10"], pa.string_view()), "string", "3.10"),
    "missing": (pa.array(["NA"], pa.large_string()).dictionary_encode(), "string", "NA"),
    "instant": (pa.array([DAY]), "string", DAY),
    "day": (pa.array([date(2024, 1, 31)], pa.date64()), "timestamp", DAY),
    "zoned": (pa.array([datetime(2024, 1, 31, tzinfo=UTC)], pa.timestamp("s", "Asia/Tokyo")), "timestamp", DAY),
    "clock": (pa.array([time(1, 2, 3)]), "string", "01:02:03"),
    "span": (pa.array([timedelta(seconds=1.5)]), "string", "PT1.5S"),
    "raw": (pa.array([b"ab"], pa.binary(2)), "binary", "YWI="),
    "flag": (pa.ExtensionArray.from_storage(pa.bool8(), pa.array([1], pa.int8())), "bool", True),
    "uuid": (pa.array([KEY.bytes], pa.uuid()), "string", str(KEY)),
    "doc": (pa.array(['"text"'], pa.json_(pa.large_string())), "json", "text"),
    "tags": (pa.array([["a"]], pa.large_list(pa.large_string())), "string_list", ["a"]),
    "numbers": (pa.array([[]], pa.list_(pa.int8())), "json", []),
    "pairs": (pa.array([[(1, Decimal("0.5"))]], pa.map_(pa.int8(), pa.decimal128(3, 1))), "json", {"1": 0.5}),
    "unset": (pa.array([None], pa.int16()), "int64", None),
}
ONLY_IPC = {
    "runs": (pa.RunEndEncodedArray.from_arrays([1], [7]), "int64", 7),
    "either": (pa.UnionArray.from_sparse(pa.array([1], pa.int8()), [pa.array(["a"]), pa.array([7])]), "int64", 7),
}


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_every_arrow_type(single, tmp_path, kind):
    cases = ARROW | (ONLY_IPC if kind == "arrow" else {})
    columns, path = {"id": [1]} | {name: case[0] for name, case in cases.items()}, tmp_path / f"types.{kind}"
    parquet(path, columns) if kind == "parquet" else pyarrow.feather.write_feather(pa.table(columns), path)
    table, result = load(single, path, "--decimal", "comma")
    assert rows_of(table, result) == [{"id": 1} | {name: case[2] for name, case in cases.items()}]
    assert types_of(table) == {"id": "int64"} | {name: case[1] for name, case in cases.items()}


def test_every_codec_and_nested_int96(single, tmp_path):
    codecs, end = ["none", "snappy", "gzip", "brotli", "lz4", "zstd"], pa.array([[253_402_214_400_000_000]], pa.list_(pa.timestamp("us")))
    for key, codec in enumerate(codecs):
        parquet(tmp_path / f"{codec}.parquet", {"id": [key], "ends": end}, compression=codec, use_deprecated_int96_timestamps=True)
    assert rows_of(*load(single, tmp_path)) == [{"id": key, "ends": ["9999-12-31T00:00:00Z"]} for key in range(len(codecs))]


def test_int96_says_that_it_is_cut(single, tmp_path):
    path = parquet(tmp_path / "spark.parquet", {"id": [1], "t": pa.array([1001], pa.timestamp("ns"))}, use_deprecated_int96_timestamps=True)
    assert "nanoseconds" in load(single, path)[1].stderr


def test_an_existing_table_points_out_each_column_that_it_changes_once(single, tmp_path):
    changed = {"wide": (Decimal("12345678901234567890.12"), "float64"), "odd": (2**53 + 1, "float64")}
    kept = {"price": (Decimal("19.90"), "float64"), "count": (7, "float64"), "digits": ("42", "int64"), "iso": (DAY, "timestamp")}
    cases = changed | kept
    table = single.create({"id": "int64"} | {name: ty for name, (_, ty) in cases.items()})
    path = parquet(tmp_path / "typed.parquet", {"id": [1, 2]} | {name: [value] * 2 for name, (value, _) in cases.items()})
    _, result = load(single, path, table=table)
    assert len(rows_of(table, result)) == 2
    assert [result.stderr.count(f'column "{name}"') for name in cases] == [name in changed for name in cases], result.stderr


@pytest.mark.parametrize("value, ty, flags, expected", [
    ("007", "int64", ["--decimal", "point"], 7), ("$5", "int64", ["--decimal", "point"], 5), ("1,5", "float64", ["--decimal", "comma"], 1.5),
    ("31.01.24", "timestamp", ["--dates", "dmy"], DAY), ("yes", "bool", None, None), ("{a,b}", "string_list", None, None),
])  # fmt: skip
def test_a_string_goes_through_the_rules_for_text_only_if_a_flag_asks(single, tmp_path, value, ty, flags, expected):
    table, path = single.create({"id": "int64", "x": ty}), parquet(tmp_path / "typed.parquet", {"id": [1], "x": [value]})
    message = refusal_of(*load(single, path, table=table))
    assert f'column "x": expected {ty}, found the string "{value}"' in message
    if flags:
        assert flags[0] in message and rows_of(*load(single, path, *flags, table=table)) == [{"id": 1, "x": expected}]


def test_duckdbs_logical_types(single, tmp_path):
    duckdb.sql(f"""COPY (SELECT 1 AS id, ['{KEY}'::UUID] AS keys, {{'doc': '[1]'::JSON}} AS nested, 'a'::ENUM('a') AS kind,
                   INTERVAL '14 months 3 days 1.5 seconds' AS span) TO '{tmp_path}/duck.parquet'""")
    assert rows_of(*load(single, tmp_path)) == [{"id": 1, "keys": [str(KEY)], "nested": {"doc": [1]}, "kind": "a", "span": "P14M3DT1.5S"}]


@pytest.mark.parametrize("value, cause", [("'infinity'::TIMESTAMP", "infinite"), ("{'a': ['inf'::DOUBLE]}", "finite"), ("1::VARIANT", "VARIANT")])
def test_what_no_column_holds_is_named(single, tmp_path, value, cause):
    duckdb.sql(f"COPY (SELECT 1 AS id, {value} AS x) TO '{tmp_path}/duck.parquet'")
    assert cause in refusal_of(*load(single, tmp_path))
    assert rows_of(*load(single, tmp_path, "--ignore", "x")) == [{"id": 1}]


def test_a_damaged_page_fails_its_checksum(single, tmp_path):
    path = parquet(tmp_path / "sum.parquet", {"id": [1], "x": ["intact"]}, compression="none", write_page_checksum=True, write_statistics=False)
    assert "checksum" in refusal_of(*load(single, text(path, path.read_bytes().replace(b"intact", b"broken"))))


@pytest.mark.parametrize("index, flags, name", [
    (pd.RangeIndex(10, 4, -3, name="id"), [], "id"), (pd.Index([3, 90], name="id"), [], "id"),
    (pd.Index(["a", "b"]), ["--key", "x"], "index"), (pd.RangeIndex(2), ["--key", "index"], "index"),
], ids=["range", "stored", "labels", "asked for"])
def test_pandas_index(single, tmp_path, index, flags, name):
    pd.DataFrame({"x": [1, 2]}, index).to_parquet(tmp_path / "frame.parquet")
    assert {row["x"]: row[name] for row in rows_of(*load(single, tmp_path, *flags))} == {1: index[0], 2: index[1]}


def test_the_positions_of_a_filtered_frame_are_left_out(single, tmp_path):
    pd.DataFrame({"id": [1, 2, 3, 4]}).iloc[[0, 1, 3]].to_parquet(tmp_path / "frame.parquet")
    table, result = load(single, tmp_path)
    assert rows_of(table, result) == [{"id": 1}, {"id": 2}, {"id": 4}] and "unnamed index" in result.stderr


def test_a_range_that_no_longer_fits_its_rows_is_pointed_out(single, tmp_path):
    sliced = pa.Table.from_pandas(pd.DataFrame({"id": [1, 2]}, pd.RangeIndex(10, 12, name="uid"))).slice(1)
    table, result = load(single, parquet(tmp_path / "frame.parquet", sliced))
    assert rows_of(table, result) == [{"id": 2}] and '"uid" is left out' in result.stderr


def test_values_from_paths_are_pointed_out_and_keep_their_digits(single, tmp_path):
    paths = [parquet(tmp_path / f"v={version}/x/a.parquet", {"id": [key]}) for key, version in enumerate(["3.1", "3.10"])]
    table, result = load(single, *paths)
    assert [row["v"] for row in rows_of(table, result)] == ["3.1", "3.10"] and '"v" is taken from' in result.stderr
    assert rows_of(*load(single, paths[0], "--ignore", "v")) == [{"id": 0}]
    assert "last zero" in load(single, *paths, table=single.create({"id": "int64", "v": "float64"}))[1].stderr


@pytest.mark.parametrize("writer", ["pandas", "polars", "duckdb"])
def test_partitioned_folders(single, tmp_path, writer):
    rows, folder = [{"id": 1, "city": "São Paulo/SP", "year": 2024}, {"id": 2, "city": None, "year": 2025}], tmp_path / "parts"
    frame = pd.DataFrame(rows)
    if writer == "pandas":
        frame.to_parquet(folder, partition_cols=["city", "year"])
    elif writer == "polars":
        pl.DataFrame(rows).write_parquet(folder, partition_by=["city", "year"])
    else:
        duckdb.from_df(frame).write_parquet(str(folder), partition_by=["city", "year"])
    text(folder / "_SUCCESS", "")
    parquet(folder / "_temporary/part-0.parquet", {"id": [9]})
    assert rows_of(*load(single, folder)) == rows_of(*load(single, *folder.glob("city*/*/*.parquet"))) == rows
    (folder / "_delta_log").mkdir()
    assert "Delta" in refusal_of(*load(single, folder))


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_sheets_cells_keep_their_types(single, tmp_path):
    rows = [["Stock"], [], [None, "ID", "Zip Code", "Price", "Added", "Opens", "OK", "SKU"],
            [None, 1, "01234", 1.25, date(2024, 1, 31), time(9, 30), True, 1001], [], [None, 2, "3.10", 2, None, None, None, "A-7"]]
    assert rows_of(*load(single, workbook(tmp_path / "stock.xlsx", cover=[["Read me"]], stock=rows))) == [
        {"id": 1, "zip_code": "01234", "price": 1.25, "added": DAY, "opens": "09:30:00", "ok": True, "sku": "1001"},
        {"id": 2, "zip_code": "3.10", "price": 2, "added": None, "opens": None, "ok": None, "sku": "A-7"}]


def test_a_moment_before_midnight_is_the_next_day(single, tmp_path):
    book = openpyxl.load_workbook(path := workbook(tmp_path / "late.xlsx", one=[["id", "at"], [1, 45321.99999999994]]))
    book["one"]["B2"].number_format = "yyyy-mm-dd hh:mm"
    book.save(path)
    assert rows_of(*load(single, path)) == [{"id": 1, "at": DAY}]


def test_numbers_among_mostly_text_cells_become_text_with_a_notice(single, tmp_path):
    path = workbook(tmp_path / "mixed.xlsx", one=[["id", "price"], [1, 24.9], [2, "1,249.5"], [3, "1,999.99"]])
    table, result = load(single, path)
    assert rows_of(table, result)[0]["price"] == "24.9" and '"1,249.5" is text in the sheet' in result.stderr
    assert [row["price"] for row in rows_of(*load(single, path, "--type", "price=float64"))] == [24.9, 1249.5, 1999.99]


def test_of_two_tables_in_a_workbook_one_must_be_named(single, tmp_path):
    path = workbook(tmp_path / "years.xlsx", old=[["id"], [1]], new=[["id"], [2]])
    assert '"old", "new"' in refusal_of(*load(single, path))
    assert rows_of(*load(single, path, "--sheet", "new")) == [{"id": 2}]


def test_a_cell_without_a_value_is_named(single, tmp_path):
    assert "formula" in refusal_of(*load(single, workbook(tmp_path / "sum.xlsx", one=[["id", "x"], [1, "=1+1"]])))
    path = workbook(tmp_path / "error.xlsx", one=[["id", "x"], [1, 5], [2, "#N/A"]])
    assert "row 3" in refusal_of(*load(single, path))
    assert rows_of(*load(single, path, "--null", "#N/A")) == [{"id": 1, "x": 5}, {"id": 2, "x": None}]
