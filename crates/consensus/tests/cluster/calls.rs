//! The node's own calls between hosts.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use lockstep_consensus::{Call, CallError, ClusterId, Config, Handler, Host, Incoming};

use crate::harness::{Cluster, id, item, soon, until};

const ECHO: u32 = 0;
const HANG: u32 = 1;
const DESCRIBE: u32 = 2;
const PANIC: u32 = 3;

#[derive(Default)]
struct Echo {
    /// Each hanging call holds a handle.
    hanging: Arc<()>,
    calls: AtomicU32,
}

impl Handler for Echo {
    fn handle(&self, Incoming { from, same_cluster, call }: Incoming) -> BoxFuture<'static, Bytes> {
        self.calls.fetch_add(1, SeqCst);
        let hanging = (call.method == HANG).then(|| self.hanging.clone());
        async move {
            let _hanging = hanging;
            match call.method {
                ECHO => call.body,
                HANG => std::future::pending().await,
                DESCRIBE => format!("{from} {same_cluster} {:?}", call.trace).into(),
                _ => panic!("as asked"),
            }
        }
        .boxed()
    }
}

impl Echo {
    async fn until_hanging(&self, calls: usize) {
        until("hanging calls", || (Arc::strong_count(&self.hanging) == calls + 1).then_some(())).await;
    }
}

fn call(method: u32, body: impl Into<Bytes>) -> Call {
    Call { method, body: body.into(), trace: None }
}

async fn pair(tune: impl Fn(&mut Config)) -> (Cluster, Arc<Echo>) {
    let (cluster, echo) = (Cluster::new(2, tune).await, Arc::new(Echo::default()));
    cluster.host(1).set_handler(echo.clone());
    until("a connection", || cluster.host(0).is_up(id(1)).then_some(())).await;
    (cluster, echo)
}

fn hang(cluster: &Cluster) -> tokio::task::JoinHandle<Result<Bytes, CallError>> {
    let host = cluster.host(0).clone();
    tokio::spawn(async move { host.call(id(1), call(HANG, "")).await })
}

#[tokio::test]
async fn small_calls_and_one_over_256_mib_each_get_their_own_reply() {
    let (cluster, _) = pair(|config| config.peer_timeout *= 10).await;
    let large = Bytes::from((0..=250).collect::<Vec<u8>>().repeat(1_100_000));
    let bodies: Vec<Bytes> = std::iter::once(large).chain((0..500).map(item)).collect();
    let replies = join_all(bodies.iter().map(|body| cluster.host(0).call(id(1), call(ECHO, body.clone())))).await;
    assert!(replies.into_iter().map(Result::unwrap).eq(bodies));
}

#[tokio::test]
async fn dropping_a_call_cancels_its_handler_and_a_panic_fails_only_its_call() {
    let (cluster, echo) = pair(|_| {}).await;
    let hanging = hang(&cluster);
    echo.until_hanging(1).await;
    assert!(matches!(cluster.host(0).call(id(1), call(PANIC, "")).await, Err(CallError::Unknown(_))));
    assert!(!hanging.is_finished());
    hanging.abort();
    echo.until_hanging(0).await;
}

#[tokio::test]
async fn a_killed_peer_leaves_a_sent_call_unknown_and_later_ones_undelivered_until_it_moves() {
    let (mut cluster, echo) = pair(|_| {}).await;
    let hanging = hang(&cluster);
    echo.until_hanging(1).await;
    cluster.kill(1).await;
    assert!(matches!(soon("the call", hanging).await.unwrap(), Err(CallError::Unknown(_))));
    assert!(matches!(cluster.host(0).call(id(1), call(ECHO, "")).await, Err(CallError::NotDelivered(_))));
    until("the peer to be down", || (!cluster.host(0).is_up(id(1))).then_some(())).await;

    cluster.boot(1).await;
    until("the peer to be up", || cluster.host(0).is_up(id(1)).then_some(())).await;
    let unhandled = cluster.host(0).call(id(1), call(ECHO, "")).await;
    assert!(matches!(unhandled, Err(CallError::NotDelivered(_))), "it has no handler yet");
    cluster.host(1).set_handler(echo);
    assert_eq!(cluster.host(0).call(id(1), call(ECHO, "back")).await.unwrap(), "back");
}

#[tokio::test]
async fn a_frozen_peer_fails_its_calls_and_is_up_again_when_it_thaws() {
    let (cluster, _) = pair(|_| {}).await;
    let frozen = cluster.freeze(1).await;
    assert!(matches!(soon("the call", hang(&cluster)).await.unwrap(), Err(CallError::Unknown(_))));
    assert!(!cluster.host(0).is_up(id(1)));
    drop(frozen);
    until("the peer to be up", || cluster.host(0).is_up(id(1)).then_some(())).await;
}

#[tokio::test]
async fn a_newcomer_is_heard_but_another_cluster_or_node_is_not() {
    let (cluster, echo) = pair(|_| {}).await;
    let (dir, address) = (tempfile::tempdir().unwrap(), cluster.nodes[1].address.to_string());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let stranger = Host::open(Config::new(id(8), dir.path()), listener).await.unwrap();
    let describe = Call { trace: Some("t".into()), ..call(DESCRIBE, "") };
    assert_eq!(stranger.call_address(&address, describe.clone()).await.unwrap(), "9 false Some(\"t\")");
    assert_eq!(cluster.host(0).call(id(1), describe.clone()).await.unwrap(), "1 true Some(\"t\")");

    stranger.set_address(id(5), &address);
    assert!(matches!(stranger.call(id(5), describe.clone()).await, Err(CallError::NotDelivered(_))));
    stranger.set_cluster(ClusterId(7));
    assert!(matches!(stranger.call_address(&address, describe).await, Err(CallError::Refused(_))));
    assert_eq!(echo.calls.load(SeqCst), 2);
    assert_eq!(cluster.host(1).call_address(&address, call(ECHO, "me")).await.unwrap(), "me");
    stranger.shutdown().await;
}
