//! A shard's leader proposes to delete the rows whose time has passed.
//!
//! Invariant: a row is deleted only once the wall clocks of a majority have passed its time, so one wrong clock
//! deletes nothing early. The nodes that are asked are the shard's replicas, with others added to make three.
//!
//! A leader asks them once when its shard first has a row that will expire, and after that only when a row looks due.
//! It counts on from their answer by its monotonic clock, which shows a row to be due even if its own wall clock is
//! far behind.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use lockstep_env::{Env, Instant};
use lockstep_model::limits::PATIENCE;
use lockstep_model::{Applied, Command, Error, NodeId, Result, SchemaVersion, codec};

use super::Replica;
use crate::metadata::Metadata;
use crate::peers::Peers;

const POLL: Duration = Duration::from_secs(1);
/// One entry deletes at most this many rows, so that writes wait little behind it.
const ROWS_IN_AN_ENTRY: u32 = 10_000;
/// Among fewer clocks than this, a wrong one cannot be outvoted.
const FEWEST_CLOCKS: usize = 3;
const CLOCK_TIMEOUT: Duration = Duration::from_millis(1500);
/// Clocks that are further apart than this, in microseconds, disagree.
const CLOCK_TOLERANCE: i64 = 3_000_000;
const WARNING_PAUSE: Duration = Duration::from_secs(60);

struct Expirer<'a> {
    env: &'a Env,
    peers: &'a Peers,
    metadata: &'a Metadata,
    replica: &'a Arc<Replica>,
    /// The last time that a majority had reached, and when they said so.
    agreed: Option<(i64, Instant)>,
    warned: Option<Instant>,
}

/// Runs for as long as the replica does.
pub(super) async fn run(env: &Env, peers: &Peers, metadata: &Metadata, replica: &Arc<Replica>) {
    let mut leadership = replica.group().watch_leader();
    let mut expirer = Expirer { env, peers, metadata, replica, agreed: None, warned: None };
    while leadership.wait_for(|now| now.leader == Some(peers.own_id())).await.is_ok() {
        if let Err(error) = expirer.round().await {
            tracing::debug!(table = %replica.table, shard = %replica.shard_id, %error, "rows could not be expired");
        }
        env.sleep(POLL).await;
    }
    std::future::pending().await
}

impl Expirer<'_> {
    async fn round(&mut self) -> Result<()> {
        let Some((next, _)) = self.next_expiry().await? else { return Ok(()) };
        let counted_on = |(time, at): (i64, Instant)| time.saturating_add(self.env.elapsed(at).as_micros() as i64);
        if self.agreed.is_some_and(|agreed| next > counted_on(agreed).max(self.env.wall_clock())) {
            return Ok(());
        }
        let Some(before) = self.ask_the_time().await else { return Ok(()) };
        while let Some((_, schema)) = self.next_expiry().await?.filter(|&(next, _)| next <= before) {
            let command = Command::Expire { before, schema, most: ROWS_IN_AN_ENTRY };
            let committed = self.env.timeout(PATIENCE, self.replica.commit(&command)).await;
            let reply = committed.map_err(|_| Error::unavailable("the entry was not committed in time"))??;
            if !matches!(codec::decode(&reply)?, Applied::Done(_)) {
                break;
            }
        }
        Ok(())
    }

    /// The earliest time of a row, and the schema version that makes it one.
    async fn next_expiry(&self) -> Result<Option<(i64, SchemaVersion)>> {
        if self.replica.shard().view().table().is_none_or(|table| table.expires.is_none()) {
            return Ok(None);
        }
        let find = self.replica.work(|shard| {
            let view = shard.view();
            Ok(view.next_expiry()?.zip(view.table().map(|table| table.version)))
        });
        find.await
    }

    /// The time up to which rows may be deleted; `None` if too few nodes tell theirs.
    async fn ask_the_time(&mut self) -> Option<i64> {
        let (nodes, own_id) = (self.nodes_to_ask()?, self.peers.own_id());
        let own = self.env.wall_clock();
        let (env, peers) = (self.env, self.peers);
        let ask =
            |node| async move { Some((node, env.timeout(CLOCK_TIMEOUT, peers.wall_clock(node)).await.ok()?.ok()?)) };
        let others = Vec::from_iter(nodes.iter().copied().filter(|&node| node != own_id && peers.is_up(node)));
        let mut clocks: BTreeMap<NodeId, i64> =
            join_all(others.into_iter().map(ask)).await.into_iter().flatten().collect();
        clocks.insert(own_id, own);

        let time = safe_time(own, clocks.values().copied().collect(), nodes.len());
        let disagree = clocks.values().any(|clock| clock.abs_diff(own) > CLOCK_TOLERANCE as u64);
        // A node that is silent now may yet outvote a clock that is behind, so such a time is not counted on from.
        self.agreed = time.filter(|_| !disagree || clocks.len() == nodes.len()).map(|time| (time, self.env.now()));
        if time.is_none() {
            self.warn("rows do not expire, since too few nodes tell their time", &clocks, own);
        } else if disagree {
            self.warn("the nodes' clocks disagree; rows expire by the time that a majority has reached", &clocks, own);
        }
        time
    }

    /// This node is among them.
    fn nodes_to_ask(&self) -> Option<Vec<NodeId>> {
        let catalog = self.metadata.catalog();
        let mut placements = catalog.live_table(self.replica.table)?.placements();
        let mut nodes = placements.find(|&(shard, _)| shard == self.replica.shard_id)?.1.nodes.clone();
        if !nodes.contains(&self.peers.own_id()) {
            nodes.push(self.peers.own_id());
        }
        let mut others = Vec::from_iter(catalog.members.keys().copied().filter(|node| !nodes.contains(node)));
        others.sort_by_key(|&node| !self.peers.is_up(node));
        others.truncate(FEWEST_CLOCKS.saturating_sub(nodes.len()));
        Some([nodes, others].concat())
    }

    fn warn(&mut self, message: &str, clocks: &BTreeMap<NodeId, i64>, own: i64) {
        if self.warned.is_some_and(|at| self.env.elapsed(at) < WARNING_PAUSE) {
            return;
        }
        self.warned = Some(self.env.now());
        let catalog = self.metadata.catalog();
        let offset = |(&node, clock): (&NodeId, &i64)| {
            format!("{} {:+} s", catalog.node_name(node), clock.saturating_sub(own) / 1_000_000)
        };
        let clocks = clocks.iter().map(offset).collect::<Vec<_>>().join(", ");
        let shard = catalog.shard_name(self.replica.table, self.replica.shard_id);
        tracing::warn!(shard, clocks, "{message}");
    }
}

/// The latest time that a majority of `asked` nodes has reached, given the `clocks` of those that answered. The
/// leader's `own` is among them, and is waited for too unless it is far behind.
fn safe_time(own: i64, mut clocks: Vec<i64>, asked: usize) -> Option<i64> {
    clocks.sort_unstable();
    let majority = *clocks.iter().rev().nth(asked / 2)?;
    Some(if majority.saturating_sub(own) > CLOCK_TOLERANCE { majority } else { majority.min(own) })
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: i64 = 1_800_000_000_000_000;
    const YEAR: i64 = 365 * 86_400_000_000;

    /// The leader's clock comes first.
    fn time(offsets: &[i64], asked: usize) -> Option<i64> {
        let clocks = Vec::from_iter(offsets.iter().map(|offset| NOW + offset));
        safe_time(clocks[0], clocks, asked).map(|time| time - NOW)
    }

    #[test]
    fn one_wrong_clock_of_three_neither_hastens_nor_stops_expiry() {
        for offsets in [[YEAR, 0, 0], [0, YEAR, 0], [-YEAR, 0, 0], [0, 0, -YEAR], [YEAR, 0, -YEAR]] {
            assert_eq!(time(&offsets, 3), Some(0), "{offsets:?}");
        }
    }

    #[test]
    fn a_leader_that_is_a_little_behind_is_waited_for() {
        assert_eq!(time(&[0, 500, 900], 3), Some(0));
        assert_eq!(time(&[900, 500, 0], 3), Some(500));
    }

    #[test]
    fn a_silent_node_counts_as_behind() {
        assert_eq!(time(&[0, 0], 3), Some(0));
        assert_eq!(time(&[YEAR, 0], 3), Some(0));
        assert_eq!(time(&[YEAR, YEAR, 0], 5), Some(0));
        assert_eq!(time(&[YEAR], 3), None);
        assert_eq!(time(&[YEAR], 2), None);
        assert_eq!(time(&[7], 1), Some(7));
    }
}
