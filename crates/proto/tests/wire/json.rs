use lockstep_model::{Code, ColumnType, Error, Op, Result, Table, TableId, Value, WriteRequest, timestamp};
use lockstep_proto::json::{self, RowReader, Rows};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::{batch, every_type, spec};

fn random_value(rng: &mut StdRng, ty: ColumnType) -> Value {
    let text = |rng: &mut StdRng| -> String {
        let letters = ['a', '"', '\\', '\n', '\0', ' ', 'é', '東', '🦀', '{', '['];
        (0..rng.random_range(0..5)).map(|_| letters[rng.random_range(0..letters.len())]).collect()
    };
    let finite = |x: f64| Value::Float(if x.is_finite() { x } else { -0.0 });
    match ty {
        _ if rng.random_bool(0.3) => Value::Null,
        ColumnType::Bool => Value::Bool(rng.random()),
        ColumnType::Int64 => Value::Int(rng.random()),
        ColumnType::Float64 => finite(f64::from_bits(rng.random())),
        ColumnType::String => text(rng).into(),
        ColumnType::Binary => Value::Binary((0..rng.random_range(0..5)).map(|_| rng.random()).collect()),
        ColumnType::Timestamp => Value::Timestamp(rng.random_range(timestamp::RANGE)),
        ColumnType::StringList => Value::List((0..rng.random_range(0..3)).map(|_| text(rng).into()).collect()),
        ColumnType::Json => Value::Json(serde_json::json!({text(rng): [rng.random::<i64>(), text(rng)]}).to_string()),
        ColumnType::Vector { dimensions } => {
            Value::List((0..dimensions).map(|_| finite(f32::from_bits(rng.random()).into())).collect())
        }
        ColumnType::HalfVector { dimensions } => Value::List(
            (0..dimensions).map(|_| finite(lockstep_model::vectors::f16::from_bits(rng.random()).into())).collect(),
        ),
    }
}

#[test]
fn rows_round_trip_bit_for_bit_among_refused_ones() {
    let table = every_type();
    for seed in 0..64 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let values: Vec<Vec<_>> =
            (0..40).map(|_| table.columns.iter().map(|c| random_value(rng, c.ty)).collect()).collect();
        let expected = batch(&table, &values);
        let mut reader = RowReader::new(&table.columns);
        for row in Rows::new(&expected).unwrap().iter() {
            let text = serde_json::to_string(&row).unwrap();
            reader.push(&text[..text.floor_char_boundary(rng.random_range(0..text.len()))]).unwrap_err();
            reader.push(&text).unwrap();
        }
        assert_eq!(reader.finish().unwrap(), expected, "seed {seed}");
    }
}

fn write(table: &Table, ops: &str) -> Result<WriteRequest> {
    json::parse::<json::WriteRequest>(format!(r#"{{"ops": [{ops}]}}"#).as_bytes())?.to_model(table)
}

#[test]
fn json_columns_keep_their_digits_and_floats_are_shortest() {
    let row = r#"{"meta": {"n": 123456789012345678901234567890, "x": [1.0, "a b"]}, "emb": [0.1, 1e-45], "f": 0.1}"#;
    let rows = write(&every_type(), &format!(r#"{{"upsert": {row}}}"#)).unwrap().rows;
    let text = serde_json::to_string(&Rows::new(&rows).unwrap().iter().next()).unwrap();
    assert_eq!(text, r#"{"f":0.1,"meta":{"n":123456789012345678901234567890,"x":[1.0,"a b"]},"emb":[0.1,1e-45]}"#);
}

#[test]
fn a_patch_lists_the_columns_that_it_sets_to_null() {
    let request = write(&every_type(), r#"{"patch": {"s": null, "id": 1, "b": true}, "create": true}"#).unwrap();
    assert_eq!(request.ops, [Op::Patch { columns: vec!["s".into(), "b".into()], create: true, if_version: None }]);
}

#[test]
fn a_refusal_names_the_op_and_the_column() {
    let deep = format!(r#""meta": {}{}"#, "[".repeat(100_000), "]".repeat(100_000));
    let long = format!(r#""b": "{}""#, "x".repeat(100_000));
    for (cell, cause) in [
        (r#""id": 9223372036854775808"#, r#"column "id": invalid value"#),
        (r#""id": 1.5"#, r#"column "id": invalid type"#),
        (r#""f": 1e999"#, r#"column "f": number out of range"#),
        (r#""emb": [1e39, 1]"#, r#"column "emb""#),
        (r#""emb": [1, 2, 3]"#, r#"column "emb": expected a vector of 2 numbers, got 3"#),
        (r#""tags": ["a", null]"#, r#"column "tags""#),
        (r#""raw": "!""#, r#"column "raw": expected padded base64"#),
        (r#""at": "today""#, r#"column "at": "today" is not an RFC 3339"#),
        (r#""s": "\ud800""#, r#"column "s""#),
        (r#""tag": []"#, r#"unknown column "tag"; did you mean "tags"?"#),
        (r#""s": "a", "s": "b""#, r#"column "s" is given twice"#),
        (&deep, r#"column "meta": JSON is nested more than 128"#),
        (&long, r#"column "b""#),
    ] {
        let Error { code, message, .. } =
            write(&every_type(), &format!(r#"{{"delete": {{}}}}, {{"upsert": {{{cell}}}}}"#)).unwrap_err();
        assert!(message.starts_with(&format!("op 1: {cause}")) && message.len() < 1000, "{message}");
        assert_eq!(code, Code::InvalidArgument);
    }
}

#[test]
fn unknown_fields_and_arrays_for_objects_are_refused_with_their_path() {
    for (body, place) in [
        (r#"{"limt": 1}"#, "limt"),
        (r#"{"order_by": [{"column": "a"}, {"column": "b", "desc": true}]}"#, "order_by[1].desc"),
        (r#"{"text": ["raft"]}"#, "text: invalid type"),
        (r#"{"params": {"a": [[1]]}}"#, "params.a: element 0: invalid type"),
        ("[]", "invalid type"),
        ("{} {}", "the body is not valid JSON"),
    ] {
        let message = json::parse::<json::QueryRequest>(body.as_bytes()).unwrap_err().message;
        assert!(message.starts_with(place), "{message}");
    }
}

#[test]
fn null_vectors_cannot_make_a_small_request_huge() {
    let columns = r#"[{"name": "id", "type": "int64"}, {"name": "emb", "type": "vector", "dimensions": 16384}]"#;
    let table =
        Table::create(TableId(1), "t", &spec(&format!(r#"{{"key": ["id"], "columns": {columns}}}"#)), 1).unwrap();
    let nulls = vec![r#"{"upsert": {"id": 1, "emb": null}}"#; 5000].join(",");
    let full = format!(r#"{{"upsert": {{"id": 1, "emb": [{}]}}}}"#, vec!["1"; 16384].join(","));
    assert!(write(&table, &nulls).unwrap().rows.get_array_memory_size() < 1 << 20);
    for ops in [format!("{nulls},{full}"), format!("{full},{nulls}")] {
        assert_eq!(write(&table, &ops).unwrap_err().code, Code::TooLarge);
    }
}
