//! Replicas that restart, fall behind, join, leave, break and are repaired.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;
use lockstep_consensus::{Config, Error, GroupId, Mark, OfflineLog, Start, StateMachine};
use lockstep_env::Env;
use lockstep_model::Incarnation;

use crate::harness::{Cluster, GROUP, List, ListState, first, id, item, items, soon, until};

const ALL: [usize; 3] = [0, 1, 2];

fn no_slack(config: &mut Config) {
    config.log_slack_entries = 0;
}

async fn flush_and_purge(cluster: &Cluster, node: usize) {
    cluster.read(node).await;
    cluster.list(node).request_flush();
    let durable = cluster.list(node).durable().unwrap().index;
    until("a purge", || (cluster.group(node).status().purged == durable).then_some(())).await;
}

#[tokio::test]
async fn a_restart_of_all_replays_only_what_is_after_the_durable_mark() {
    let mut cluster = Cluster::of_three(no_slack).await;
    cluster.write(&ALL, items(10)).await;
    flush_and_purge(&cluster, 1).await;
    cluster.write(&ALL, (10..20).map(item)).await;
    cluster.read(1).await;
    cluster.kill(0).await;
    cluster.kill(2).await;
    cluster.host(1).shutdown().await;
    cluster.kill(1).await;

    cluster.boot(1).await;
    assert_eq!(cluster.list(1).items(), items(20), "it needs no leader to replay what it knew to be committed");
    cluster.boot(0).await;
    cluster.boot(2).await;
    for node in ALL {
        assert_eq!(cluster.read(node).await, items(20));
    }
}

#[tokio::test]
async fn a_follower_behind_the_purged_log_gets_a_checkpoint_of_several_chunks() {
    let mut cluster = Cluster::of_three(|config| {
        no_slack(config);
        config.checkpoint_bytes_per_second = Some(50 << 20);
    })
    .await;
    cluster.kill(2).await;
    let mut expected: Vec<Bytes> = (0..5).map(|byte| vec![byte; 700_000].into()).collect();
    cluster.write(&[0, 1], expected.clone()).await;
    flush_and_purge(&cluster, 0).await;
    flush_and_purge(&cluster, 1).await;
    // The checkpoint will be later than the mark that the leader offers.
    cluster.write(&[0, 1], items(3)).await;
    cluster.boot(2).await;
    cluster.write(&[0, 1], (3..6).map(item)).await;
    expected.extend(items(6));
    assert!(cluster.read(2).await == expected);
    assert_eq!(cluster.list(2).installs.load(SeqCst), 1);
    assert_eq!(std::fs::read_dir(cluster.dir(2).join("incoming")).unwrap().count(), 0);

    cluster.kill(2).await;
    cluster.boot(2).await;
    assert!(cluster.read(2).await == expected);
}

#[tokio::test]
async fn a_follower_within_the_slack_needs_no_checkpoint() {
    let mut cluster = Cluster::of_three(|config| config.log_slack_entries = 15).await;
    cluster.write(&ALL, items(20)).await;
    cluster.read(2).await;
    cluster.kill(2).await;
    cluster.write(&[0, 1], (20..30).map(item)).await;
    cluster.list(0).request_flush();
    until("a purge", || (cluster.group(0).status().purged > 0).then_some(())).await;
    cluster.boot(2).await;
    assert_eq!(cluster.read(2).await, items(30));
    assert_eq!(cluster.list(2).installs.load(SeqCst), 0);
}

#[tokio::test]
async fn a_log_over_its_size_makes_the_machine_flush() {
    let mut cluster = Cluster::new(1, |config| config.log_bytes = 64 << 10).await;
    cluster.found(GROUP, &[0]).await;
    cluster.write(&[0], (0..200).map(|_| vec![1; 1000].into())).await;
    until("a purge", || (cluster.group(0).status().purged > 0).then_some(())).await;
    assert!(cluster.list(0).durable().unwrap().index >= cluster.group(0).status().purged);
}

#[tokio::test]
async fn a_learner_joins_and_replaces_the_leader() {
    let mut cluster = Cluster::new(4, no_slack).await;
    cluster.found(GROUP, &ALL).await;
    cluster.lead(0).await;
    cluster.write(&ALL, items(10)).await;
    let leader = cluster.group(0);
    assert!(matches!(leader.set_voters(&[first(3)]).await, Err(Error::Invalid(_))), "it is no learner yet");
    leader.add_learner(first(3)).await.unwrap();
    leader.add_learner(first(3)).await.unwrap();
    assert_eq!(cluster.host(3).stored_groups(), [], "messages create no group");
    leader.remove_learner(first(3)).await.unwrap();
    assert_eq!(leader.status().learners, []);

    leader.add_learner(first(3)).await.unwrap();
    cluster.start(3, GROUP, Start::Join).await;
    assert_eq!(cluster.read(3).await, items(10));
    assert_eq!(leader.status().learners, [first(3)]);
    soon("the change", leader.set_voters(&[first(1), first(2), first(3)])).await.unwrap();
    cluster.write(&[1, 2, 3], [item(10)]).await;
    until("the old leader to step down", || (!leader.is_leader()).then_some(())).await;
    cluster.host(0).destroy_group(GROUP).await.unwrap();
    assert_eq!(cluster.host(0).stored_groups(), []);

    cluster.kill(1).await;
    cluster.write(&[2, 3], [item(11)]).await;
    assert_eq!(cluster.read(3).await, items(12));
    let status = cluster.group(3).status();
    assert_eq!((status.voters, status.learners, status.changing), (vec![first(1), first(2), first(3)], vec![], false));
}

#[tokio::test]
async fn a_change_of_voters_that_is_dropped_halfway_can_be_finished() {
    let cluster = Cluster::of_three(|_| {}).await;
    cluster.write(&[0], items(1)).await;
    // Dropping one voter would need no joint membership.
    let (leader, voters) = (cluster.group(0), [first(0)]);
    assert!(futures::poll!(Box::pin(leader.set_voters(&voters))).is_pending());
    until("the joint membership", || leader.status().changing.then_some(())).await;
    soon("the change", leader.set_voters(&voters)).await.unwrap();
    until("the last membership", || (!leader.status().changing).then_some(())).await;
    assert_eq!(leader.status().voters, voters);
}

#[tokio::test]
async fn a_seeded_group_gives_later_members_its_seed() {
    let mut cluster = Cluster::new(2, |_| {}).await;
    let seed = ListState { mark: Some(Mark::seeded(&[id(0)])), items: items(5) };
    cluster.nodes[0].lists.insert(GROUP, Arc::new(List { flushed: seed.into(), ..List::default() }));
    cluster.found(GROUP, &[0]).await;
    cluster.write(&[0], [item(5)]).await;
    cluster.start(1, GROUP, Start::Join).await;
    cluster.group(0).add_learner(first(1)).await.unwrap();
    assert_eq!(cluster.read(1).await, items(6));
}

#[tokio::test]
async fn a_failing_machine_halts_its_own_group_and_is_repaired_from_a_peer() {
    let mut cluster = Cluster::of_three(no_slack).await;
    cluster.found(GroupId(2), &[0]).await;
    cluster.write(&ALL, items(5)).await;
    flush_and_purge(&cluster, 0).await;
    cluster.list(0).fails.store(true, SeqCst);
    assert!(cluster.group(0).propose(item(5)).await.is_err());
    assert_eq!(cluster.group(0).halted().await.unwrap(), "list.dat is damaged");
    cluster.host(0).group(GroupId(2)).unwrap().propose(item(0)).await.unwrap();
    cluster.write(&[1, 2], [item(6)]).await;
    assert_eq!(cluster.read(1).await, items(7));

    let (host, wiped) = (cluster.host(0).clone(), Arc::new(List::default()));
    host.stop_group(GROUP).await;
    assert!(matches!(
        host.start_group(GROUP, Incarnation(0), Start::Join, wiped.clone()).await,
        Err(Error::Storage(_))
    ));
    let (dir, mark) = host.fetch_checkpoint(GROUP, id(1)).await.unwrap();
    wiped.install(&dir, &mark).unwrap();
    cluster.nodes[0].lists.insert(GROUP, wiped);
    cluster.start(0, GROUP, Start::Join).await;
    cluster.write(&ALL, [item(7)]).await;
    assert_eq!(cluster.read(0).await, items(8));
}

#[tokio::test]
async fn data_without_its_log_is_refused() {
    let mut cluster = Cluster::new(1, |_| {}).await;
    cluster.found(GROUP, &[0]).await;
    cluster.write(&[0], items(3)).await;
    cluster.list(0).request_flush();
    cluster.host(0).destroy_group(GROUP).await.unwrap();
    assert!(matches!(
        cluster.host(0).start_group(GROUP, Incarnation(0), Start::Join, cluster.list(0)).await,
        Err(Error::Storage(_))
    ));
}

#[tokio::test]
async fn a_survivors_log_gives_what_its_machine_had_not_flushed() {
    let cluster = Cluster::of_three(no_slack).await;
    cluster.write(&ALL, items(2)).await;
    flush_and_purge(&cluster, 1).await;
    cluster.write(&ALL, (2..5).map(item)).await;
    cluster.read(1).await;
    cluster.host(1).shutdown().await;

    let log = OfflineLog::open(&cluster.dir(1), Env::real()).unwrap();
    assert_eq!(log.groups(), [GROUP]);
    let summary = log.summary(GROUP).unwrap();
    assert!(summary.committed >= summary.purged + 3 && summary.last_index >= summary.committed, "{summary:?}");
    assert!(matches!(log.entries(GROUP, 0, 1), Err(Error::Storage(_))));
    let (mut after, mut replayed) = (summary.purged, items(2));
    while let [entry] = &log.entries(GROUP, after, 1).unwrap()[..] {
        after = entry.index;
        replayed.extend(entry.payload.clone());
    }
    assert_eq!((after, replayed), (summary.last_index, items(5)));
}

#[tokio::test]
async fn a_start_clears_half_copied_checkpoints_and_no_strangers_files() {
    let mut cluster = Cluster::new(1, |_| {}).await;
    cluster.kill(0).await;
    let incoming = cluster.dir(0).join("incoming");
    let (ours, strangers) = ("1-00000000000000ab/data", ["invoices/2026.pdf", "1-ab/a", "2-00000000000000ab"]);
    for path in strangers.iter().chain([&ours]).map(|name| incoming.join(name)) {
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, "text").unwrap();
    }
    cluster.boot(0).await;
    assert!(!incoming.join(ours).parent().unwrap().exists());
    assert!(strangers.iter().all(|name| incoming.join(name).exists()));
}
