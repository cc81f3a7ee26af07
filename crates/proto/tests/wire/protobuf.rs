use lockstep_model::{Code, Error, Op, Outcome, Position, QueryRequest, TableChange, TableSpec, Value, WriteRequest};
use lockstep_proto::{from_status, json, to_status, v1};

use crate::{batch, every_type};

#[test]
fn a_definition_round_trips() {
    let spec = every_type().spec();
    assert_eq!(TableSpec::try_from(v1::CreateTableRequest::new("t", spec.clone())).unwrap(), spec);
}

#[test]
fn settings_round_trip_and_only_the_first_releases_travel_in_its_field() {
    for (body, is_old) in [
        (r#"{"replicas": 3, "auto_compact": false}"#, true),
        (r#"{"shards": 4, "history_seconds": 1}"#, false),
        (r#"{"expires": "at", "max_shard_bytes": 9}"#, false),
        (r#"{"expires": null}"#, false),
        (r#"{"max_shard_bytes": null}"#, false),
    ] {
        let change = TableChange::from(json::parse::<json::TableSettings>(body.as_bytes()).unwrap());
        let message = v1::AlterTableRequest::new("t", change.clone());
        assert_eq!(matches!(message.change, Some(v1::alter_table_request::Change::Settings(_))), is_old, "{body}");
        assert_eq!(TableChange::try_from(message), Ok(change));
    }
}

#[test]
fn a_query_round_trips() {
    let body = r#"{"text": {"must": [{"query": "a", "columns": ["s"], "operator": "and", "weights": {"s": 2}, "prefix": true}],
        "should": [{"query": "b", "mode": "search", "typos": false}], "must_not": [{"query": "c"}],
        "minimum_should_match": 1, "boost": 2, "statistics": "b"},
        "vector": {"column": "emb", "near": [1, 2], "k": 5, "exact": true, "effort": 2, "overfetch": 3,
            "like": {"id": 1}, "max_distance": 0.5},
        "score": "f", "fusion": {"method": "linear", "text": 2, "vector": 0}, "collapse": {"column": "s", "rows": 2},
        "filter": "id IN $ids", "params": {"ids": [1, 2.5, "x", null, true, -100000000000000000001]}, "count": true, "explain": true,
        "order_by": [{"column": "f", "descending": true}],
        "facets": [{"column": "s", "limit": 3}, {"column": "f", "name": "n", "filter": "b", "bounds": [0, 2.5]}],
        "highlight": {}, "select": [], "limit": 0, "offset": 4, "cursor": "c",
        "consistency": "local", "after": "a", "snapshot": "s", "replica": "n2"}"#;
    let query = QueryRequest::from(json::parse::<json::QueryRequest>(body.as_bytes()).unwrap());
    assert_eq!(QueryRequest::try_from(v1::QueryRequest::new("t", query.clone())).unwrap(), query);
}

#[test]
fn only_plain_upserts_travel_without_ops() {
    let table = every_type();
    let rows = batch(&table, &vec![vec![Value::Null; table.columns.len()]; 2]);
    let upsert = Op::Upsert { if_version: None };
    let patch = Op::Patch { columns: vec!["s".into()], create: true, if_version: Some(Position(7)) };
    let sweep = Op::DeleteWhere { filter: "b".into(), sequence: Some(-1) };
    let set = std::collections::BTreeMap::from([("f".to_owned(), "f + 1".to_owned())]);
    let update = Op::Update { set: set.clone(), if_version: Some(Position(7)), sequence: Some(2) };
    for (ops, on_the_wire) in [
        (vec![upsert.clone(), upsert.clone()], 0),
        (vec![upsert, Op::Upsert { if_version: Some(Position::ABSENT) }], 2),
        (vec![patch, sweep, Op::Delete { if_version: None }], 3),
        (vec![update.clone(), Op::UpdateWhere { filter: "b".into(), set, sequence: Some(3) }, update], 3),
    ] {
        let params = Default::default();
        let request =
            WriteRequest { request_id: None, ops: ops.clone(), rows: rows.clone(), params, all_or_nothing: false };
        let message = v1::WriteRequest::new("t", request).unwrap();
        assert_eq!(message.ops.len(), on_the_wire);
        let back = WriteRequest::try_from(message).unwrap();
        assert_eq!((back.ops, &back.rows), (ops, &rows));
    }
}

#[test]
fn an_error_keeps_its_code_and_outcome_through_the_headers() {
    for &code in Code::ALL {
        for outcome in [None, Some(Outcome::NotApplied), Some(Outcome::Unknown)] {
            let error = Error { code, message: "op 3: 東京 100%\n".into(), outcome };
            let response = to_status(error.clone()).into_http::<()>();
            assert_eq!(from_status(&tonic::Status::from_header_map(response.headers()).unwrap()), error);
        }
    }
}
