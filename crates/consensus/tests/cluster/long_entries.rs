//! Reads while a long entry is being applied.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::timeout;

use crate::harness::{Cluster, item, items, soon, until};

const LONG: Bytes = Bytes::from_static(b"long");
/// Only a wrong answer can come within it, so a slow machine fails no test.
const A_WHILE: Duration = Duration::from_millis(200);

/// Node 0 leads. Every replica has applied one item, and is stuck on a long one, with `after` committed behind it.
async fn stuck_before(after: Bytes) -> Cluster {
    let cluster = Cluster::of_three(|config| config.election_timeout = Duration::from_secs(600)).await;
    cluster.write(&[0], items(1)).await;
    (0..3).for_each(|node| cluster.list(node).is_stuck.store(true, SeqCst));
    for item in [LONG, after] {
        let (leader, before) = (cluster.group(0), cluster.group(0).status().committed);
        tokio::spawn(async move { leader.propose(item).await });
        until("a commit", || (cluster.group(0).status().committed > before).then_some(())).await;
    }
    cluster
}

async fn read(cluster: &Cluster, node: usize) -> Vec<Bytes> {
    let (list, group) = (cluster.list(node), cluster.group(node));
    loop {
        if let Ok(items) = list.read(&group).await {
            return items;
        }
    }
}

fn release(cluster: &Cluster, node: usize) {
    cluster.list(node).is_stuck.store(false, SeqCst);
}

#[tokio::test]
async fn reads_pass_it_until_the_leader_has_applied_it_and_never_go_back() {
    let (cluster, all) = (stuck_before(item(1)).await, [item(0), LONG, item(1)]);
    for node in 0..3 {
        assert_eq!(soon("a read", read(&cluster, node)).await, items(1));
    }
    assert!(timeout(A_WHILE, cluster.group(0).read_barrier()).await.is_err());

    release(&cluster, 1);
    until("a follower to get ahead", || (cluster.list(1).items() == all).then_some(())).await;
    assert!(timeout(A_WHILE, read(&cluster, 1)).await.is_err(), "it showed what the leader does not");
    assert_eq!(soon("a read", read(&cluster, 0)).await, items(1));

    release(&cluster, 0);
    assert!(soon("a read", read(&cluster, 1)).await.starts_with(&all[..2]));
    assert!(timeout(A_WHILE, read(&cluster, 2)).await.is_err(), "it went back");
    release(&cluster, 2);
    assert!(soon("a read", read(&cluster, 2)).await.starts_with(&all[..2]));
}

#[tokio::test]
async fn no_read_passes_an_urgent_entry() {
    let cluster = stuck_before("urgent".into()).await;
    assert!(timeout(A_WHILE, read(&cluster, 0)).await.is_err());
    (0..3).for_each(|node| release(&cluster, node));
    assert_eq!(soon("a read", read(&cluster, 0)).await.len(), 3);
}

#[tokio::test]
async fn a_new_leader_waits_for_what_the_old_one_may_have_acknowledged() {
    let mut cluster = stuck_before(item(1)).await;
    release(&cluster, 0);
    until("the leader to apply it", || (cluster.list(0).items().len() == 3).then_some(())).await;
    cluster.kill(0).await;
    let leader = cluster.leader_among(&[1, 2]).await;
    assert!(timeout(A_WHILE, read(&cluster, leader)).await.is_err());
    [1, 2].into_iter().for_each(|node| release(&cluster, node));
    assert_eq!(soon("a read", read(&cluster, leader)).await.len(), 3);
}
