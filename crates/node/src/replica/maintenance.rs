//! The threads that flush, compact, build indexes and scrub, at a lower priority than requests.

use std::thread;
use std::time::{Duration, Instant};

use lockstep_model::{Error, Result};

use crate::Node;

const IDLE_PAUSE: Duration = Duration::from_millis(100);
/// After a failure, so that a full disk is not filled again at once.
const FAILURE_PAUSE: Duration = Duration::from_secs(1);
const FIRST_SCRUB: Duration = Duration::from_secs(5);
const SCRUB_PAUSE: Duration = Duration::from_secs(60);

pub(crate) fn start(node: &Node) -> Result<()> {
    // Two more than the cores that they should keep busy, so that a flush can pass long compactions.
    let workers = thread::available_parallelism().map_or(1, usize::from) / 2 + 2;
    (0..workers).try_for_each(|_| spawn(node, "maintain", maintain))?;
    if node.config().scrub_bytes_per_second > 0 {
        spawn(node, "scrub", scrub)?;
    }
    Ok(())
}

fn spawn(node: &Node, name: &str, work: fn(&Node)) -> Result<()> {
    let own = node.clone();
    let thread = thread::Builder::new().name(format!("lockstep-{name}")).spawn(move || {
        // Elsewhere this would lower the whole process.
        #[cfg(target_os = "linux")]
        rustix::process::nice(5).ok();
        work(&own);
    });
    let thread = thread.map_err(|error| Error::internal(format!("cannot start a thread: {error}")))?;
    node.inner.replicas.threads.lock().push(thread);
    Ok(())
}

/// One step for each replica in turn, so that none waits for all of another's work.
fn maintain(node: &Node) {
    while !node.is_stopped() {
        let (mut worked, mut failed) = (false, false);
        for replica in node.inner.replicas.running() {
            match replica.shard().maintain() {
                Ok(did) => worked |= did,
                Err(error) => {
                    replica.note_failure(&error);
                    failed = true;
                }
            }
        }
        if !worked {
            rest(node, if failed { FAILURE_PAUSE } else { IDLE_PAUSE });
        }
    }
}

fn scrub(node: &Node) {
    let rate = node.config().scrub_bytes_per_second as f64;
    rest(node, FIRST_SCRUB);
    while !node.is_stopped() {
        if let Err(error) = node.scrub_records() {
            tracing::error!(%error, "a damaged file cannot be written again");
        }
        // By key, since a replica that is held through a rest would keep its files after a drop.
        let keys: Vec<_> =
            node.inner.replicas.running().iter().map(|replica| (replica.table, replica.shard_id)).collect();
        for (table, shard) in keys {
            let Some(replica) = node.replica(table, shard) else { continue };
            if let Err(error) = replica.shard().scrub() {
                replica.note_failure(&error);
            }
            let bytes = replica.shard().stats().bytes;
            drop(replica);
            rest(node, Duration::from_secs_f64(bytes as f64 / rate));
        }
        rest(node, SCRUB_PAUSE);
    }
}

fn rest(node: &Node, pause: Duration) {
    let start = Instant::now();
    while let Some(left) = pause.checked_sub(start.elapsed()).filter(|_| !node.is_stopped()) {
        thread::park_timeout(left);
    }
}
