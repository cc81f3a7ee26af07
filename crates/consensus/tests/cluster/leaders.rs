//! Elections, hand-overs and reads, while nodes die, freeze and lose each other.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use lockstep_consensus::{Config, Error, GroupId, ProposeError, Start};

use crate::harness::{Cluster, GROUP, id, item, items, soon, until};

/// Silence then never causes an election within a test, so one that happens has another cause.
fn patient(config: &mut Config) {
    (config.election_timeout, config.peer_timeout) = (Duration::from_secs(600), Duration::from_secs(600));
}

#[tokio::test]
async fn concurrent_proposals_get_their_own_replies_and_replicas_agree() {
    let cluster = Cluster::of_three(patient).await;
    let leader = cluster.group(0);
    let applied = join_all(items(300).into_iter().map(|item| leader.propose(item))).await;
    let list = cluster.read(0).await;
    for (number, applied) in applied.into_iter().enumerate() {
        let length: usize = std::str::from_utf8(&applied.unwrap().reply).unwrap().parse().unwrap();
        assert_eq!(list[length - 1], item(number));
    }
    assert_eq!([cluster.read(1).await, cluster.read(2).await], [list.clone(), list]);
    assert_eq!(cluster.group(1).propose(item(0)).await.unwrap_err(), ProposeError::NotLeader { hint: Some(id(0)) });
}

#[tokio::test]
async fn the_preferred_founder_leads_and_a_dead_one_is_not_waited_for() {
    let mut cluster = Cluster::new(3, patient).await;
    cluster.found(GroupId(5), &[2, 0, 1]).await;
    assert_eq!(until("a leader", || cluster.host(0).group(GroupId(5)).unwrap().leader()).await, id(2));

    cluster.kill(0).await;
    cluster.found(GROUP, &[0, 1, 2]).await;
    cluster.write(&[1, 2], items(3)).await;
    cluster.boot(0).await;
    cluster.start(0, GROUP, Start::Found { voters: vec![id(0), id(1), id(2)], leader: id(0) }).await;
    assert_eq!(cluster.read(0).await, items(3));
}

#[tokio::test]
async fn a_killed_leader_is_replaced_without_a_timeout_and_loses_nothing() {
    let mut cluster = Cluster::of_three(patient).await;
    for round in 0..4 {
        cluster.write(&[0, 1, 2], [item(2 * round)]).await;
        let leader = cluster.leader_among(&[0, 1, 2]).await;
        cluster.kill(leader).await;
        cluster.write(&[(leader + 1) % 3, (leader + 2) % 3], [item(2 * round + 1)]).await;
        cluster.boot(leader).await;
        assert_eq!(cluster.read(leader).await, items(2 * round + 2));
    }
}

#[tokio::test]
async fn a_frozen_leader_is_replaced_and_serves_no_stale_read_when_it_thaws() {
    let cluster = Cluster::of_three(|_| {}).await;
    cluster.write(&[0], items(1)).await;
    let frozen = cluster.freeze(0).await;
    cluster.write(&[1, 2], [item(1)]).await;
    assert!(cluster.group(0).is_leader(), "it has no way to know");
    assert_eq!(tokio::join!(cluster.read(0), async { drop(frozen) }).0, items(2));
}

#[tokio::test]
async fn a_leader_that_can_call_nobody_steps_aside_and_its_write_is_dropped() {
    let cluster = Cluster::of_three(|config| config.peer_timeout = config.election_timeout).await;
    cluster.write(&[0], items(1)).await;
    cluster.cut(0, 1);
    cluster.cut(0, 2);
    assert_eq!(soon("the write", cluster.group(0).propose("lost".into())).await.unwrap_err(), ProposeError::Unknown);
    cluster.write(&[1, 2], [item(1)]).await;
    assert!(matches!(cluster.group(0).read_barrier().await, Err(Error::Unavailable(_))));
    cluster.heal();
    assert_eq!(cluster.read(0).await, items(2));
}

#[tokio::test]
async fn a_leader_does_not_count_a_node_that_has_left_the_cluster() {
    let mut cluster = Cluster::of_three(|config| config.peer_timeout = config.election_timeout).await;
    cluster.write(&[0], items(1)).await;
    assert_eq!(cluster.read(1).await, items(1));
    cluster.cut(0, 1);
    cluster.host(0).forget(id(2));
    cluster.kill(2).await;
    // Node 1 needs the vote of node 0, which gives none while it believes that it has a majority.
    cluster.write(&[1], [item(1)]).await;
    assert_eq!(cluster.read(1).await, items(2));
}

#[tokio::test]
async fn a_follower_that_loses_the_leader_does_not_depose_it() {
    let cluster = Cluster::of_three(|_| {}).await;
    let term = cluster.group(0).status().term;
    cluster.cut(0, 2);
    cluster.cut(2, 0);
    until("the follower to give up", || cluster.group(2).leader().is_none().then_some(())).await;
    // Its log is as long as the others', so only their live leader stands in its way while it campaigns.
    assert!(cluster.group(2).read_barrier().await.is_err());
    cluster.heal();
    cluster.write(&[0], items(1)).await;
    assert_eq!(cluster.read(2).await, items(1));
    assert_eq!(cluster.group(2).status().term, term);
}

#[tokio::test]
async fn a_read_on_any_of_five_replicas_sees_every_write_before_it_while_leaders_move() {
    let mut cluster = Cluster::new(5, patient).await;
    let all = [0, 1, 2, 3, 4];
    cluster.found(GROUP, &all).await;
    let (cluster, seen) = (&cluster, &Arc::new(AtomicUsize::new(0)));
    let write = async {
        for number in 0..100 {
            cluster.write(&all, [item(number)]).await;
            seen.fetch_max(number + 1, SeqCst);
        }
    };
    let read = |node| async move {
        while let before @ ..100 = seen.load(SeqCst) {
            let length = cluster.read(node).await.len();
            assert!(length >= before, "node {node} saw {length} items after {before} were seen");
            seen.fetch_max(length, SeqCst);
        }
    };
    let move_leader = async {
        for node in [1, 2, 3, 4, 0] {
            until("writes", || (seen.load(SeqCst) > 15 * node).then_some(())).await;
            cluster.lead(node).await;
        }
    };
    tokio::join!(write, join_all(all.map(read)), move_leader);
    assert_eq!(cluster.read(3).await, items(100));
}

#[tokio::test]
async fn a_hand_over_that_fails_leaves_the_leader_writable() {
    let cluster = Cluster::of_three(|_| {}).await;
    cluster.host(1).stop_group(GROUP).await;
    assert!(matches!(cluster.group(0).transfer_leader(id(1)).await, Err(Error::Unavailable(_))));
    assert!(matches!(cluster.group(0).transfer_leader(id(7)).await, Err(Error::Invalid(_))));
    assert_eq!(cluster.group(0).propose(item(0)).await.unwrap().reply, "1");
}

#[tokio::test]
async fn shutting_down_hands_every_group_over_first() {
    let mut cluster = Cluster::new(3, patient).await;
    let groups = (1..=20).map(GroupId);
    for group in groups.clone() {
        cluster.found(group, &[0, 1, 2]).await;
        for node in 0..3 {
            cluster.host(node).group(group).unwrap().read_barrier().await.unwrap();
        }
    }
    let stopped = cluster.group(0);
    cluster.host(0).shutdown().await;
    for group in groups {
        let terms = [1, 2].map(|node| cluster.host(node).group(group).unwrap().status().term);
        assert!(terms.contains(&2), "group {group} is in terms {terms:?}");
    }
    assert_eq!(stopped.halted().await, None);
    assert_eq!(stopped.read_barrier().await, Err(Error::Stopped));
    assert!(matches!(stopped.propose(item(0)).await, Err(ProposeError::NotLeader { .. })));
}

#[tokio::test]
async fn proposals_past_the_budget_are_refused_even_if_their_callers_left() {
    let cluster = Cluster::of_three(|config| {
        patient(config);
        config.proposal_bytes = 100_000;
    })
    .await;
    let leader = cluster.group(0);
    let payload = Bytes::from(vec![0; 60_000]);
    leader.propose(vec![0; 200_000].into()).await.unwrap();
    let frozen = [cluster.freeze(1).await, cluster.freeze(2).await];
    assert!(futures::poll!(Box::pin(leader.propose(payload.clone()))).is_pending());
    assert_eq!(leader.propose(payload.clone()).await.unwrap_err(), ProposeError::Overloaded);
    drop(frozen);
    until("the abandoned write", || (cluster.list(0).items().len() == 2).then_some(())).await;
    leader.propose(item(0)).await.unwrap();
    assert_eq!(leader.propose(payload).await.unwrap().reply, "4");
}

#[tokio::test]
async fn a_machine_that_stalls_on_quick_entries_leaves_rafts_thread() {
    let cluster = Cluster::of_three(patient).await;
    let list = cluster.list(0);
    list.is_slow.store(true, SeqCst);
    for item in items(10) {
        cluster.group(0).propose(item).await.unwrap();
    }
    // Of the five that are quick, only the first stalled it. Raft's own first entry may have come before.
    assert!(list.applied_inline.load(SeqCst) <= 2);
}
