//! The client when a reply is lost, and when its node dies or freezes.

use std::net::SocketAddr;
use std::sync::Arc;

use lockstep_client::arrow::{RecordBatch, StringArray};
use lockstep_client::{
    Client, Code, ColumnSpec, ColumnType, Op, OpResult, Outcome, Position, QueryRequest, ScanRequest, TableChange,
};
use tokio::io::{copy, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;

use crate::cluster::{Cluster, until};
use crate::notes::{self, TABLE, integers};

/// Carries one connection to `node`. From `mute` on it carries requests only.
async fn relay(listener: TcpListener, node: SocketAddr, mute: oneshot::Receiver<()>) {
    let (mut near, mut far) = (listener.accept().await.unwrap().0, TcpStream::connect(node).await.unwrap());
    tokio::select! {
        biased;
        _ = mute => {}
        _ = copy_bidirectional(&mut near, &mut far) => {}
    }
    _ = copy(&mut near, &mut far).await;
}

#[tokio::test]
async fn a_write_whose_reply_is_lost_applies_once() {
    let cluster = Cluster::start().await;
    let direct = cluster.client();
    notes::create(&direct, 1, 0..1).await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = Client::new(&format!("{},{}", listener.local_addr().unwrap(), cluster.nodes[1].address)).unwrap();
    let (mute, muted) = oneshot::channel();
    let relay = tokio::spawn(relay(listener, cluster.nodes[0].address, muted));
    client.list_tables().await.unwrap();

    mute.send(()).unwrap();
    let insert = notes::write(vec![Op::Upsert { if_version: Some(Position::ABSENT) }], &[7]);
    let (reply, ()) = tokio::join!(client.write(TABLE, insert.clone()), async {
        until(async || notes::contains(&direct, &[7], None).await[0]).await;
        relay.abort();
    });
    assert!(matches!(reply.unwrap().results[..], [OpResult::Applied(_)]));
    // That is what the repeat would have got without its id.
    assert_eq!(client.write(TABLE, insert).await.unwrap().results, [OpResult::Conflict]);
}

#[tokio::test]
async fn pages_go_on_from_their_snapshot_when_their_node_freezes() {
    let cluster = Cluster::start().await;
    let client = cluster.client();
    notes::create(&client, 2, 0..50).await;
    let mut pages = client.pages(TABLE, QueryRequest { limit: Some(7), ..Default::default() });
    let mut ids = integers(&pages.next().await.unwrap().unwrap().rows, "id");

    cluster.nodes[0].freeze();
    client.delete(TABLE, notes::keys(&[3, 20])).await.unwrap();
    client.compact(TABLE, Some("n2")).await.unwrap();
    while let Some(page) = pages.next().await.unwrap() {
        ids.extend(integers(&page.rows, "id"));
    }
    assert_eq!(ids, Vec::from_iter(0..50));
}

#[tokio::test]
async fn a_scan_goes_on_when_its_node_dies() {
    let mut cluster = Cluster::start().await;
    let client = cluster.client();
    notes::create(&client, 1, 0..1).await;
    let column = ColumnSpec { name: "filler".into(), ty: ColumnType::String };
    client.alter_table(TABLE, TableChange::AddColumn(column)).await.unwrap();
    // More than the connection's buffers hold, so that the node dies with rows unsent.
    for first in (0..3000).step_by(500) {
        let ids = Arc::clone(&notes::keys(&Vec::from_iter(first..first + 500))["id"]);
        let filler = Arc::new(StringArray::from(vec!["x".repeat(10_000); 500]));
        client.upsert(TABLE, RecordBatch::try_from_iter([("id", ids), ("filler", filler)]).unwrap()).await.unwrap();
    }
    let mut scan = client.scan(TABLE, ScanRequest::default());
    let mut ids = integers(&scan.next().await.unwrap().unwrap().rows, "id");
    assert!(ids.len() < 1000);

    let dead = cluster.nodes.remove(0).address;
    client.delete(TABLE, notes::keys(&[2999])).await.unwrap();
    while let Some(chunk) = scan.next().await.unwrap() {
        ids.extend(integers(&chunk.rows, "id"));
    }
    assert_eq!(ids, Vec::from_iter(0..3000));

    let error = Client::new(&dead.to_string()).unwrap().upsert(TABLE, notes::rows(&[1])).await.unwrap_err();
    assert_eq!((error.code, error.outcome), (Code::Unavailable, Some(Outcome::NotApplied)));
}
