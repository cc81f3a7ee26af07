//! The node's own calls between hosts.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use bytes::Bytes;
use futures::future::{BoxFuture, join_all};
use futures::{FutureExt, TryFutureExt};
use lockstep_consensus::{
    Accepted, Acceptor, Call, CallError, ClusterId, Config, Error, Handler, Hello, Host, Incoming, Network, Packets,
};
use lockstep_env::Env;
use lockstep_model::FeatureLevel;

use crate::harness::{Cluster, id, item, loopback, soon, until};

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
async fn a_large_reply_is_announced_and_without_room_fails_only_its_call() {
    let (cluster, _) = pair(|_| {}).await;
    let echo = async |bytes: usize| {
        let admit = Box::new(move |announced| announced == bytes && bytes < 5 << 20);
        cluster.host(0).call_admitting(id(1), call(ECHO, vec![7; bytes]), Some(admit)).await.map(|reply| reply.len())
    };
    let (refused, admitted) = tokio::join!(echo(5 << 20), echo(4 << 20));
    assert!(matches!(refused, Err(CallError::Unknown(why)) if why.contains("no room")));
    assert_eq!((admitted.unwrap(), echo(3 << 20).await.unwrap()), (4 << 20, 3 << 20));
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
    let stranger = Host::open(Config::new(id(8), dir.path()), Env::real(), loopback().await).await.unwrap();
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

#[tokio::test]
async fn a_call_to_an_address_fails_once_the_peer_freezes() {
    let (cluster, echo) = pair(|_| {}).await;
    let (host, address) = (cluster.host(0).clone(), cluster.nodes[1].address.to_string());
    let hanging = tokio::spawn(async move { host.call_address(&address, call(HANG, "")).await });
    echo.until_hanging(1).await;
    let _frozen = cluster.freeze(1).await;
    assert!(matches!(soon("the call", hanging).await.unwrap(), Err(CallError::Unknown(_))));
}

/// Makes the host that uses it take its peers for builds of the first level, or the other way round.
struct Aged {
    network: Arc<dyn Network>,
    says: FeatureLevel,
    hears: FeatureLevel,
}

impl Network for Aged {
    fn address(&self) -> String {
        self.network.address()
    }

    fn dial(&self, address: &str, hello: Hello, packets: Packets) -> BoxFuture<'static, Result<Accepted, CallError>> {
        let (dialling, level) = (self.network.dial(address, Hello { level: self.says, ..hello }, packets), self.hears);
        dialling.map_ok(move |accepted| Accepted { level, ..accepted }).boxed()
    }

    fn is_vacant(&self, address: &str) -> BoxFuture<'static, bool> {
        self.network.is_vacant(address)
    }

    fn serve(&self, acceptor: Acceptor) -> Result<BoxFuture<'static, ()>, Error> {
        self.network.serve(acceptor)
    }
}

#[tokio::test]
async fn an_older_build_is_refused_both_ways_once_the_level_is_required() {
    let (old, new) = (FeatureLevel::FIRST, FeatureLevel::SECOND);
    for (says, hears) in [(old, new), (new, old)] {
        let ((cluster, echo), dir) = (pair(|_| {}).await, tempfile::tempdir().unwrap());
        let (network, address) =
            (Aged { network: loopback().await, says, hears }, cluster.nodes[1].address.to_string());
        let caller = Host::open(Config::new(id(8), dir.path()), Env::real(), Arc::new(network)).await.unwrap();
        caller.set_address(id(1), &address);
        assert_eq!(caller.call(id(1), call(ECHO, "old")).await.unwrap(), "old");
        assert_eq!([caller.peer_level(id(1)), caller.peer_level(id(2))], [Some(hears), None]);

        if says == old { cluster.host(1) } else { &caller }.require_level(new);
        let (on_open, on_new) =
            (caller.call(id(1), call(ECHO, "")).await, caller.call_address(&address, call(ECHO, "")).await);
        for outcome in [on_open, on_new] {
            let says_why = |why: &str| why.contains("runs an older build") && why.ends_with("is at feature level 2");
            assert!(matches!(&outcome, Err(CallError::Refused(why)) if says_why(why)), "{outcome:?}");
        }
        assert_eq!(echo.calls.load(SeqCst), 1);
        until("the peer to be down", || caller.peer_level(id(1)).is_none().then_some(())).await;
        assert_eq!(cluster.host(0).call(id(1), call(ECHO, "new")).await.unwrap(), "new");
        assert_eq!(cluster.host(0).peer_level(id(1)), Some(FeatureLevel::NEWEST));
        caller.shutdown().await;
    }
}
