//! The threads that flush, compact, build indexes and scrub, at a lower priority than requests.
//!
//! A thread cannot raise its own priority again, so there are two sets. One takes the time that requests leave. The other
//! takes a shard over, with a larger share, once that has not been enough.

use std::sync::Arc;
use std::time::Duration;

use lockstep_env::Priority;
use lockstep_model::Result;

use super::registry::Replicas;

const IDLE_PAUSE: Duration = Duration::from_millis(100);
/// After a failure, so that a full disk is not filled again at once.
const FAILURE_PAUSE: Duration = Duration::from_secs(1);
const FIRST_SCRUB: Duration = Duration::from_secs(5);
const SCRUB_PAUSE: Duration = Duration::from_secs(60);

pub fn start(replicas: &Arc<Replicas>) -> Result<()> {
    let Replicas { env, process, .. } = &**replicas;
    // Two more than the cores that they should keep busy, so that a flush can pass long compactions.
    for _ in 0..env.cores() / 2 + 2 {
        process.spawn_thread("maintain", Priority::Spare, maintain(replicas.clone(), false))?;
        process.spawn_thread("catch-up", Priority::Background, maintain(replicas.clone(), true))?;
    }
    if process.config.scrub_bytes_per_second > 0 {
        process.spawn_thread("scrub", Priority::Spare, scrub(replicas.clone()))?;
    }
    Ok(())
}

/// One step for each replica in turn, so that none waits for all of another's work.
async fn maintain(replicas: Arc<Replicas>, serves_those_behind: bool) {
    loop {
        let (mut worked, mut failed) = (false, false);
        for replica in replicas.running().iter().filter(|replica| replica.shard().is_behind() == serves_those_behind) {
            match replica.shard().maintain() {
                Ok(did) => worked |= did,
                Err(error) => {
                    replica.note_failure(&error);
                    failed = true;
                }
            }
        }
        if worked {
            tokio::task::yield_now().await;
        } else {
            replicas.env.sleep(if failed { FAILURE_PAUSE } else { IDLE_PAUSE }).await;
        }
    }
}

async fn scrub(replicas: Arc<Replicas>) {
    let (env, rate) = (&replicas.env, replicas.process.config.scrub_bytes_per_second as f64);
    env.sleep(FIRST_SCRUB).await;
    loop {
        if let Err(error) = replicas.metadata.scrub() {
            tracing::error!(%error, "a damaged file cannot be written again");
        }
        // By key, since a replica that is held through a pause would keep its files after a drop.
        let keys: Vec<_> = replicas.running().iter().map(|replica| (replica.table, replica.shard_id)).collect();
        for (table, shard) in keys {
            let Some(replica) = replicas.get(table, shard) else { continue };
            if let Err(error) = replica.shard().scrub() {
                replica.note_failure(&error);
            }
            let bytes = replica.shard().stats().bytes;
            drop(replica);
            env.sleep(Duration::from_secs_f64(bytes as f64 / rate)).await;
        }
        env.sleep(SCRUB_PAUSE).await;
    }
}
