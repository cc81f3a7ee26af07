//! Every kind of read through the client, on one table of the ids 0 to 29.

use lockstep_client::{
    AggregateRequest, Client, Code, Consistency, Facet, GetRequest, IndexKindSpec, Op, OpResult, Operator, OrderBy,
    Params, Position, QueryReply, QueryRequest, ReadOptions, TableChange, TextQuery, Value, VectorQuery, Verdict,
    WriteRequest,
};

use crate::cluster::{Cluster, until};
use crate::notes::{self, TABLE, integers};

#[tokio::test]
async fn every_read_crosses_the_wire() {
    let cluster = Cluster::start().await;
    let client = cluster.client();
    notes::create(&client, 1, 0..30).await;
    searches(&client).await;
    a_search_page(&client).await;
    aggregates(&client).await;
    an_index_added_live_shows_in_the_plan(&client).await;
    snapshots_outlive_a_replacement(&client).await;
    assert_eq!(client.verify(TABLE).await.unwrap().status, Verdict::Identical);
}

fn text(query: &str) -> TextQuery {
    TextQuery { query: query.into(), ..Default::default() }
}

async fn query(client: &Client, request: QueryRequest) -> QueryReply {
    client.query(TABLE, request).await.unwrap()
}

async fn searches(client: &Client) {
    let near = |k| Some(VectorQuery { near: vec![10.25, 0.0], k: Some(k), ..Default::default() });
    let both = TextQuery { operator: Operator::And, prefix: true, ..text("log bit") };
    let cases = [
        (Some(text("\"raft log\"")), None, vec![0, 3, 6, 9, 12, 15, 18, 21, 24, 27]),
        (Some(both), None, vec![2, 5, 8, 11, 14, 17, 20, 23, 26, 29]),
        (None, near(5), vec![10, 11, 9, 12, 8]),
        (Some(text("delete")), near(4), vec![10, 1, 4, 11, 7, 9, 12]),
    ];
    for (text, vector, expected) in cases {
        let mut pages = client.pages(TABLE, QueryRequest { text, vector, limit: Some(3), ..Default::default() });
        let mut ids = Vec::new();
        while let Some(page) = pages.next().await.unwrap() {
            ids.extend(integers(&page.rows, "id"));
        }
        assert_eq!(ids, expected);
    }
}

async fn a_search_page(client: &Client) {
    let request = QueryRequest {
        text: Some(text("bitmap")),
        filter: Some("id IN $ids".into()),
        params: [("ids".into(), Value::List([0, 1, 2, 4].map(Value::Int).into()))].into(),
        order_by: vec![OrderBy { column: "id".into(), descending: true }],
        count: true,
        facets: vec![Facet { column: "body".into(), limit: Some(1) }],
        highlight: Some(vec!["body".into()]),
        offset: 1,
        ..Default::default()
    };
    let page = query(client, request).await;
    assert_eq!((integers(&page.rows, "id"), page.total), (vec![2, 1], Some(3)));
    assert_eq!(page.facets[0].counts, [(Value::String("delete bitmap".into()), 2)]);
    assert_eq!(page.highlights.unwrap()[0]["body"].matches, [(4, 10)]);

    let misspelt = QueryRequest { filter: Some("bdoy = 'x'".into()), ..Default::default() };
    let error = client.query(TABLE, misspelt).await.unwrap_err();
    assert!(error.code == Code::InvalidArgument && error.message.contains("\"body\""), "{error}");
}

async fn aggregates(client: &Client) {
    let (group_by, metrics) = (vec!["body".into()], vec!["sum(id)".into()]);
    let request = AggregateRequest { text: Some(text("log")), group_by, metrics, ..Default::default() };
    assert_eq!(integers(&client.aggregate(TABLE, request).await.unwrap().rows, "sum(id)"), [155, 135]);
}

async fn an_index_added_live_shows_in_the_plan(client: &Client) {
    let index = notes::index("exact", "body", IndexKindSpec::Value { value_type: None });
    client.alter_table(TABLE, TableChange::AddIndex(index)).await.unwrap();
    client.flush(TABLE, None).await.unwrap();
    until(async || client.describe_table(TABLE).await.unwrap().indexes.iter().all(|index| index.ready)).await;
    let (filter, options) =
        (Some("body = 'raft log'".into()), ReadOptions { replica: Some("n3".into()), ..Default::default() });
    let page = query(client, QueryRequest { filter, options, explain: true, ..Default::default() }).await;
    let [plan] = &page.plan.unwrap()[..] else { panic!("one shard has one plan") };
    assert_eq!((page.rows.num_rows(), &plan.node[..], &plan.work.indexes[..]), (10, "n3", &["exact".to_owned()][..]));
}

async fn snapshots_outlive_a_replacement(client: &Client) {
    let token = query(client, QueryRequest::default()).await.snapshot;
    client.create_snapshot(TABLE, "before").await.unwrap();
    let replace = async |if_version| {
        let ops = vec![Op::DeleteWhere { filter: "id < 3".into(), sequence: None }, Op::Upsert { if_version }];
        client.write(TABLE, WriteRequest { all_or_nothing: true, ..notes::write(ops, &[40]) }).await.unwrap()
    };
    assert_eq!(replace(Some(Position(1))).await.results, [OpResult::Aborted, OpResult::Conflict]);
    let written = replace(None).await;
    assert_eq!(written.results[0], OpResult::Deleted(3));
    assert_eq!(notes::contains(client, &[0, 5, 40], Some(&token)).await, [true, false, true]);

    client.set_alias("live", TABLE).await.unwrap();
    let found = async |options| {
        client.get("live", GetRequest { keys: notes::keys(&[0, 40]), select: None, options }).await.unwrap().found
    };
    let local = ReadOptions { consistency: Consistency::Local, after: Some(written.after), ..Default::default() };
    assert_eq!(found(local).await, [false, true]);
    assert_eq!(client.delete_where(TABLE, "true", Params::new()).await.unwrap(), 28);
    client.compact(TABLE, None).await.unwrap();
    for snapshot in [token, "before".into()] {
        assert_eq!(found(ReadOptions { snapshot: Some(snapshot), ..Default::default() }).await, [true, false]);
    }
}
