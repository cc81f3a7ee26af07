use arrow_array::types::Float64Type;
use arrow_array::{
    Float64Array, Int32Array, Int64Array, LargeStringArray, ListArray, StringArray, TimestampNanosecondArray,
    TimestampSecondArray, UInt64Array,
};

use super::*;
use crate::{Code, ColumnSpec, ColumnType, IndexKindSpec, IndexSpec, TableId, TableSpec, Value, ipc};

fn table() -> Table {
    let columns = [
        ("id", ColumnType::String),
        ("n", ColumnType::Int64),
        ("x", ColumnType::Float64),
        ("at", ColumnType::Timestamp),
        ("meta", ColumnType::Json),
        ("emb", ColumnType::Vector { dimensions: 2 }),
    ];
    let cosine = IndexKindSpec::Vector { metric: None };
    let spec = TableSpec {
        columns: columns.map(|(name, ty)| ColumnSpec { name: name.into(), ty }).into(),
        key: vec!["id".into()],
        indexes: vec![IndexSpec { name: "emb".into(), column: "emb".into(), path: None, kind: cosine }],
        ..TableSpec::default()
    };
    Table::create(TableId(1), "t", &spec, 1).unwrap()
}

fn conformed(name: &str, array: impl Array + 'static) -> Result<Value> {
    let mut columns: Vec<(&str, ArrayRef)> = vec![(name, Arc::new(array))];
    if name != "id" {
        columns.push(("id", Arc::new(StringArray::from(vec!["a"]))));
    }
    let table = table();
    let rows = conform(&table, &RecordBatch::try_from_iter(columns).unwrap(), |row| format!("op {row}"))?;
    Ok(Value::of_cell(rows.column(0), table.column(name)?.ty, 0))
}

fn text(cell: &str) -> StringArray {
    StringArray::from(vec![cell])
}

fn vector(values: &[f64]) -> ListArray {
    ListArray::from_iter_primitive::<Float64Type, _, _>([Some(values.iter().copied().map(Some))])
}

fn nested(levels: usize) -> StringArray {
    text(&("[".repeat(levels) + &"]".repeat(levels)))
}

#[test]
fn narrower_types_are_widened() {
    assert_eq!(conformed("n", Int32Array::from(vec![-7])), Ok(Value::Int(-7)));
    assert_eq!(conformed("id", LargeStringArray::from(vec!["é"])), Ok("é".into()));
    assert_eq!(conformed("at", TimestampNanosecondArray::from(vec![-1])), Ok(Value::Timestamp(-1)));
    assert_eq!(conformed("emb", vector(&[0.5, 2.0])), Ok(Value::List(vec![0.5.into(), 2.0.into()])));
    assert_eq!(conformed("meta", text(" null")), Ok(Value::Null));
    assert!(conformed("meta", nested(128)).is_ok());
    assert!(conformed("id", text(&"k".repeat(4096))).is_ok());
}

#[test]
fn a_bad_value_is_refused_with_its_place() {
    let cases = [
        (conformed("n", UInt64Array::from(vec![u64::MAX])), "column \"n\""),
        (conformed("n", Float64Array::from(vec![1.5])), "column \"n\": expected int64"),
        (conformed("x", Float64Array::from(vec![f64::NAN])), "op 0: column \"x\""),
        (conformed("at", TimestampSecondArray::from(vec![i64::MAX])), "op 0: column \"at\""),
        (conformed("emb", vector(&[1.0])), "op 0: column \"emb\": expected 2 dimensions"),
        (conformed("emb", vector(&[1e39, 1.0])), "not finite"),
        (conformed("emb", vector(&[1e19, 1.0])), "above 1e18"),
        (conformed("emb", vector(&[0.0, 0.0])), "cosine"),
        (conformed("meta", text("1e999")), "op 0: column \"meta\""),
        (conformed("meta", text(r#""\ud800""#)), "op 0: column \"meta\""),
        (conformed("meta", nested(129)), "128 levels"),
        (conformed("id", StringArray::new_null(1)), "op 0: key column \"id\""),
        (conformed("mta", Int64Array::from(vec![1])), "did you mean \"meta\""),
    ];
    for (result, expected) in cases {
        let error = result.unwrap_err();
        assert!(error.code == Code::InvalidArgument && error.message.contains(expected), "{error:?} lacks {expected}");
    }
    assert_eq!(conformed("id", text(&"k".repeat(4097))).unwrap_err().code, Code::TooLarge);
    assert_eq!(conformed("meta", text(&format!("\"{}\"", "x".repeat(8 << 20)))).unwrap_err().code, Code::TooLarge);
}

#[test]
fn a_damaged_arrow_stream_is_refused_or_valid() {
    let columns: [(&str, ArrayRef); 2] = [("id", Arc::new(text("key"))), ("emb", Arc::new(vector(&[1.0, 2.0])))];
    let whole = ipc::encode(&RecordBatch::try_from_iter(columns).unwrap()).unwrap();
    let mut refused = 0;
    for at in 0..whole.len() {
        for byte in [0, 0x7F, 0xFF] {
            let mut damaged = whole.to_vec();
            damaged[at] = byte;
            match ipc::decode(damaged.into()).and_then(|rows| conform(&table(), &rows, |row| row.to_string())) {
                Ok(rows) => rows.columns().iter().for_each(|array| array.to_data().validate_full().unwrap()),
                Err(_) => refused += 1,
            }
        }
    }
    assert!(refused > whole.len() / 2);
}

#[test]
fn a_schema_may_be_as_wide_as_a_table_but_may_not_repeat_one_field() {
    use arrow_ipc::{FieldArgs, Message, MessageArgs, MessageHeader, Null, NullArgs, Schema, SchemaArgs, Type};

    let columns = (0..limits::COLUMNS).map(|number| (number.to_string(), Arc::new(vector(&[1.0])) as ArrayRef));
    let widest = RecordBatch::try_from_iter(columns).unwrap();
    assert_eq!(ipc::decode(ipc::encode(&widest).unwrap()), Ok(widest));

    let stream = |mentions: usize| {
        let builder = &mut flatbuffers::FlatBufferBuilder::new();
        let (name, ty) = (builder.create_string(&"x".repeat(10_000)), Null::create(builder, &NullArgs {}));
        let field = FieldArgs {
            name: Some(name),
            type_type: Type::Null,
            type_: Some(ty.as_union_value()),
            ..Default::default()
        };
        let field = arrow_ipc::Field::create(builder, &field);
        let fields = Some(builder.create_vector(&vec![field; mentions]));
        let header = Some(Schema::create(builder, &SchemaArgs { fields, ..Default::default() }).as_union_value());
        let message =
            Message::create(builder, &MessageArgs { header_type: MessageHeader::Schema, header, ..Default::default() });
        builder.finish(message, None);
        [&(builder.finished_data().len() as u32).to_le_bytes(), builder.finished_data()].concat()
    };
    assert!(ipc::decode(stream(1).into()).is_ok());
    assert!(ipc::decode(stream(1000).into()).unwrap_err().message.contains("repeats its parts"));
}
