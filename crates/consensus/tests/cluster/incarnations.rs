//! A replica that is destroyed, and whose node later holds the same group again.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use lockstep_consensus::{Error, Start, StateMachine};
use lockstep_model::{Incarnation, ReplicaId};

use crate::harness::{Cluster, GROUP, List, first, id, item, items, soon, until};

/// Nodes 1 and 2 shrink the group to node 2, and write on, while node 0 hears nothing of it. Node 1 then gets a new
/// replica, which is empty: with it, node 0 would have a majority of the voters that it knows.
async fn move_on_without_node_0(cluster: &mut Cluster) {
    let others = [1, 2];
    let leader = cluster.group(cluster.leader_among(&others).await);
    soon("the change", leader.set_voters(&[first(2)])).await.unwrap();
    cluster.write(&[2], [item(1)]).await;
    cluster.reincarnate(1, 7).await;
}

/// Node 0 reaches node 1 alone, for several election timeouts, and must get nothing from it.
async fn assert_node_0_has_no_majority(cluster: &Cluster) {
    assert!(matches!(cluster.group(0).read_barrier().await, Err(Error::Unavailable(_))), "a stale read");
    assert!(soon("the write", cluster.group(0).propose("lost".into())).await.is_err());
    assert!(cluster.host(0).is_up(id(1)));
    assert_eq!(cluster.group(0).leader(), None);
    let newcomer = cluster.group(1).status();
    assert_eq!((newcomer.term, newcomer.last_index), (0, 0), "it has voted, or taken entries");
    assert_eq!(cluster.read(2).await, items(2));
}

#[tokio::test]
async fn a_new_incarnation_does_not_elect_a_stale_member() {
    let mut cluster = Cluster::of_three(|_| {}).await;
    cluster.write(&[0], items(1)).await;
    cluster.lead(2).await;
    cluster.host(0).stop_group(GROUP).await;
    move_on_without_node_0(&mut cluster).await;
    cluster.cut(0, 2);
    cluster.start(0, GROUP, Start::Join).await;
    assert_node_0_has_no_majority(&cluster).await;
}

#[tokio::test]
async fn a_new_incarnation_does_not_vouch_for_a_paused_leader() {
    let mut cluster = Cluster::of_three(|_| {}).await;
    cluster.write(&[0], items(1)).await;
    let frozen = cluster.freeze(0).await;
    cluster.cut(0, 2);
    cluster.cut(2, 0);
    cluster.cut(1, 0);
    move_on_without_node_0(&mut cluster).await;
    assert!(cluster.group(0).is_leader(), "it has no way to know");
    drop(frozen);
    assert_node_0_has_no_majority(&cluster).await;
}

#[tokio::test]
async fn a_new_incarnation_joins_and_leads_beside_its_predecessor() {
    let mut cluster = Cluster::new(4, |config| config.log_slack_entries = 0).await;
    cluster.found(GROUP, &[0, 1, 2, 3]).await;
    cluster.lead(0).await;
    cluster.write(&[0], items(3)).await;
    cluster.list(0).request_flush();
    let (leader, second) = (cluster.group(0), cluster.reincarnate(1, 7).await);
    leader.add_learner(second).await.unwrap();
    assert_eq!(cluster.read(1).await, items(3));
    assert_eq!(cluster.list(1).installs.load(SeqCst), 1);
    soon("the change", leader.set_voters(&[first(0), first(1), second, first(2), first(3)])).await.unwrap();

    cluster.lead(1).await;
    cluster.write(&[1], [item(3)]).await;
    assert_eq!(cluster.read(2).await, items(4));
    let (leader, voters) = (cluster.group(1), [first(0), second, first(2)]);
    soon("the change", leader.set_voters(&voters)).await.unwrap();
    until("the last membership", || (leader.status().voters == voters).then_some(())).await;

    // A handle would keep the killed host's log open.
    drop(leader);

    // Its log, its vote and its marks all name it after a restart.
    cluster.list(1).request_flush();
    cluster.kill(1).await;
    cluster.kill(0).await;
    cluster.boot(1).await;
    cluster.write(&[1, 2], [item(4)]).await;
    assert_eq!(cluster.read(1).await, items(5));
}

#[tokio::test]
async fn a_checkpoint_from_its_predecessors_term_does_not_make_a_replica_the_leader() {
    let mut cluster = Cluster::of_three(|config| config.election_timeout *= 600).await;
    cluster.write(&[0], items(2)).await;
    cluster.read(1).await;
    let (host, list) = (cluster.host(0).clone(), Arc::new(List::default()));
    let (dir, mark) = host.fetch_checkpoint(GROUP, id(1)).await.unwrap();
    cluster.reincarnate(0, 7).await;
    host.stop_group(GROUP).await;
    list.install(&dir, &mark).unwrap();
    let group = host.start_group(GROUP, Incarnation(7), Start::Join, list).await.unwrap();
    assert_eq!((group.leader(), group.status().applied), (None, mark.index));
}

#[tokio::test]
async fn a_log_starts_only_as_its_own_incarnation_and_a_founder_has_the_first() {
    let mut cluster = Cluster::new(1, |_| {}).await;
    let host = cluster.host(0).clone();
    let start = |incarnation, start| host.start_group(GROUP, incarnation, start, Arc::new(List::default()));
    let found = Start::Found { voters: vec![id(0)], leader: id(0) };
    assert!(matches!(start(Incarnation(7), found).await, Err(Error::Invalid(_))));
    assert_eq!(host.stored_incarnation(GROUP), None);

    let ReplicaId { incarnation, .. } = cluster.reincarnate(0, 7).await;
    host.stop_group(GROUP).await;
    assert!(matches!(start(Incarnation(0), Start::Join).await, Err(Error::Invalid(_))));
    assert_eq!(host.stored_incarnation(GROUP), Some(incarnation));
    start(incarnation, Start::Join).await.unwrap();
}
