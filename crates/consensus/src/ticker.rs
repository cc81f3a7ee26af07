//! A host's periodic work. It is the only timer that runs while the node is idle, however many groups it has.

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::future::join_all;
use lockstep_env::Env;
use lockstep_model::{Incarnation, ReplicaId};
use lockstep_proto::peer::{self as pb, request::Kind};

use crate::group::RaftReplica;
use crate::host::HostCore;
use crate::transport::{Lane, Link, LocalNode, Route};

/// Logs are trimmed once in this many heartbeats.
const TRIM_TICKS: u32 = 5;

/// Pings each peer with the claims that concern it, and lets links and replicas count their silence.
pub async fn beat(host: Weak<HostCore>, env: Env, period: Duration) {
    let mut ticks = env.interval(period);
    loop {
        ticks.tick().await;
        let Some(host) = host.upgrade() else { return };
        let (config, links, replicas) = (&host.context.config, host.context.transport.links(), host.replicas());
        for link in &links {
            link.tick(config.ticks(config.peer_timeout));
        }
        for replica in &replicas {
            replica.tick();
            replica.trim_cache();
        }
        let led: Vec<_> = replicas.iter().filter_map(|replica| Some((replica, replica.claim()?))).collect();
        for link in links.into_iter().filter(|link| link.is_up()) {
            let (mut replicas, mut claims) = (Vec::new(), Vec::new());
            for &(replica, (claim, ref members)) in &led {
                for (member, _) in members.nodes().filter(|(member, _)| member.node == link.node) {
                    replicas.push(replica.clone());
                    claims.push(pb::ping::Claim { to_incarnation: member.incarnation.0, ..claim });
                }
            }
            env.spawn(ping(link, replicas, claims));
        }
    }
}

/// Lets the followers of a killed node campaign without waiting for the next beat.
pub async fn react_to_losses(host: Weak<HostCore>, local: Arc<LocalNode>) {
    loop {
        local.peer_lost.notified().await;
        let Some(host) = host.upgrade() else { return };
        host.replicas().iter().for_each(RaftReplica::review);
    }
}

/// `replicas` are the leaders that make the claims, in the same order.
async fn ping(link: Arc<Link>, replicas: Vec<Arc<RaftReplica>>, claims: Vec<pb::ping::Claim>) {
    let ping = Kind::Ping(pb::Ping { claims: claims.clone() });
    let Ok(pong) = link.ask::<pb::Pong>(Route::to_node(link.node), Lane::Control, ping).await else { return };
    link.heard();
    for (replica, pb::ping::Claim { group, to_incarnation: incarnation, .. }) in replicas.into_iter().zip(claims) {
        let is_absent = match incarnation {
            0 => pong.absent.contains(&group),
            _ => pong.absent_replicas.contains(&pb::pong::Replica { group, incarnation }),
        };
        replica.note_presence(ReplicaId { node: link.node, incarnation: Incarnation(incarnation) }, !is_absent);
        if !is_absent && pong.stale.contains(&group) {
            replica.raft.trigger().heartbeat().await.ok();
        }
    }
}

/// Purges what the machines have made durable, and frees the log's old files.
pub async fn trim(host: Weak<HostCore>, env: Env, heartbeat: Duration) {
    loop {
        env.sleep(heartbeat * TRIM_TICKS).await;
        let Some(host) = host.upgrade() else { return };
        let replicas = host.replicas();
        replicas.iter().for_each(|replica| replica.loans.end_idle(&env));
        join_all(replicas.iter().map(|replica| replica.trim_log())).await;
        match host.store.reclaim().await {
            Ok(pinning) => pinning.into_iter().filter_map(|id| host.replica(id)).for_each(|replica| replica.unpin()),
            Err(error) => {
                tracing::warn!(%error, "cannot free old log files");
                // An entry that is damaged cannot be rewritten, and one that is purged need not be.
                replicas.iter().for_each(|replica| replica.unpin());
            }
        }
    }
}
