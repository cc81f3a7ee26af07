//! What aggregates mean, by example, over rows that are spread over two shards.

use lockstep_model::{Code, ColumnType, Error, Value, codec, limits};

use super::{Groups, aggregation, groups};
use crate::tests::Fixture;

const COLUMNS: [(&str, ColumnType); 6] = [
    ("id", ColumnType::Int64),
    ("n", ColumnType::Int64),
    ("x", ColumnType::Float64),
    ("tags", ColumnType::StringList),
    ("meta", ColumnType::Json),
    ("emb", ColumnType::Vector { dimensions: 2 }),
];

fn shards(rows: &[Vec<Value>]) -> Vec<Fixture> {
    let shard = |rows| {
        let mut fixture = Fixture::new(&Fixture::spec(&COLUMNS), 2);
        fixture.upsert(rows);
        fixture
    };
    rows.chunks(rows.len().div_ceil(2)).map(shard).collect()
}

fn example() -> Vec<Fixture> {
    let row = |id: i64, n: i64, x: f64, tags: Option<&[&str]>, p: &str| {
        let tags = tags.map_or(Value::Null, |tags| tags.iter().map(|&tag| tag.into()).collect::<Vec<_>>().into());
        vec![id.into(), n.into(), x.into(), tags, Value::Json(format!("{{\"p\": {p}}}"))]
    };
    shards(&[
        row(1, i64::MAX, 1e16, Some(&["a", "b", "a"]), "1.0"),
        row(2, 2, 1.0, Some(&["b"]), "1"),
        row(3, -5, -1e16, Some(&[]), "\"x\""),
        row(4, 0, -0.0, None, "null"),
    ])
}

/// The rows of the reply, as text.
fn aggregate(shards: &[Fixture], sql: &str, group_by: &str, metrics: &str) -> Result<Vec<String>, Error> {
    let names = |list: &str| list.split_whitespace().map(String::from).collect::<Vec<_>>();
    let aggregation = aggregation(&shards[0].table, &names(group_by), &names(metrics))?;
    let mut merged = Groups::default();
    for shard in shards {
        merged.merge(codec::decode(&codec::encode(&groups(&shard.reader(), sql, &aggregation)?))?)?;
    }
    let reply = aggregation.finish(merged)?;
    let row = |row| {
        let columns = reply.columns().iter().zip(reply.schema_ref().fields());
        let cells =
            columns.map(|(array, field)| match Value::of_cell(array, ColumnType::of_field(field).unwrap(), row) {
                Value::Int(number) => number.to_string(),
                Value::Float(number) => format!("{number:?}"),
                Value::String(text) | Value::Json(text) => text,
                other => format!("{other:?}"),
            });
        cells.collect::<Vec<_>>().join(" ")
    };
    Ok((0..reply.num_rows()).map(row).collect())
}

#[test]
fn sums_are_exact_even_where_a_shard_alone_would_round_or_overflow() {
    let shards = example();
    assert_eq!(aggregate(&shards, "", "", "sum(n) sum(x) avg(x)").unwrap(), ["9223372036854775804 1.0 0.25"]);
    let overflow = aggregate(&shards, "id < 3", "", "sum(n)").unwrap_err();
    assert_eq!(overflow.message, r#""sum(n)": the total does not fit in int64"#);
}

#[test]
fn without_groups_there_is_always_one_row() {
    let shards = example();
    assert_eq!(aggregate(&shards, "id > 9", "", "count(*) count(n) sum(n) min(x)").unwrap(), ["0 0 Null Null"]);
    assert_eq!(aggregate(&shards, "", "", "").unwrap(), ["4"]);
    assert!(aggregate(&shards, "id > 9", "n", "count(*)").unwrap().is_empty());
}

#[test]
fn a_list_counts_once_under_each_element_and_equal_values_are_one_group() {
    let shards = example();
    assert_eq!(aggregate(&shards, "", "tags", "count(*) max(id)").unwrap(), ["a 1 1", "b 2 2", "Null 1 4"]);
    assert_eq!(aggregate(&shards, "", "meta.p", "count(*)").unwrap(), ["1 2", "\"x\" 1", "Null 1"]);
    assert_eq!(aggregate(&shards, "id = 4", "x", "min(x) sum(x)").unwrap(), ["0.0 0.0 0.0"]);
    let metrics = "count(meta.p) sum(meta.p) min(meta.p) max(meta.p)";
    assert_eq!(aggregate(&shards, "", "", metrics).unwrap(), ["3 2.0 1 \"x\""]);
}

#[test]
fn a_mistake_names_its_cause() {
    let shards = example();
    for (group_by, metrics, cause) in [
        ("emb", "", r#"group_by: "emb" is vector(2), which cannot be grouped"#),
        ("", "sum(tags)", r#"metric "sum(tags)": "tags" is string_list, which is not a number"#),
        ("", "min(tags)", r#"metric "min(tags)": "tags" is string_list, which has no order"#),
        ("", "max(mtea)", r#"metric "max(mtea)": unknown column "mtea"; did you mean "meta"?"#),
        ("", "count", r#"metric "count": expected a call such as count(*) or sum(price)"#),
        ("n n", "", r#""n" is asked for twice"#),
    ] {
        assert_eq!(aggregate(&shards, "", group_by, metrics), Err(Error::invalid_argument(cause)));
    }
}

#[test]
fn the_bound_on_groups_holds_within_a_shard_and_across_them() {
    let row = |id: i64, tags: std::ops::Range<usize>| {
        let tags: Vec<Value> = tags.map(|tag| format!("{tag:06}").into()).collect();
        vec![id.into(), Value::Null, Value::Null, tags.into()]
    };
    let shards = shards(&[row(1, 0..limits::GROUPS), row(2, 0..1), row(3, limits::GROUPS..limits::GROUPS + 1)]);
    assert_eq!(aggregate(&shards, "id = 1", "tags", "").unwrap().len(), limits::GROUPS);
    assert_eq!(aggregate(&shards, "", "tags", "").unwrap_err().code, Code::TooLarge);
    let aggregation = aggregation(&shards[0].table, &["tags".into(), "id".into()], &[]).unwrap();
    assert_eq!(Error::from(groups(&shards[0].reader(), "", &aggregation).unwrap_err()).code, Code::TooLarge);
}
