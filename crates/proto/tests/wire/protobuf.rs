use lockstep_model::{Code, Error, Op, Outcome, Position, QueryRequest, TableSpec, Value, WriteRequest};
use lockstep_proto::{from_status, json, to_status, v1};

use crate::{batch, every_type};

#[test]
fn a_definition_round_trips() {
    let spec = every_type().spec();
    assert_eq!(TableSpec::try_from(v1::CreateTableRequest::new("t", spec.clone())).unwrap(), spec);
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
    for (ops, on_the_wire) in [
        (vec![upsert.clone(), upsert.clone()], 0),
        (vec![upsert, Op::Upsert { if_version: Some(Position::ABSENT) }], 2),
        (vec![patch, sweep, Op::Delete { if_version: None }], 3),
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
