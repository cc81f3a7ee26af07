//! What a seed chooses before it starts.
//!
//! Each seed leaves most faults and workloads out, and has its own rates for the others (swarm testing). Using all of
//! them every time would keep the cluster from ever reaching the states that take a long run of one or two. Half of
//! the seeds go further, and run one kind of outage and one kind of change hard, with little else.

use std::net::Ipv4Addr;
use std::time::Duration;

use lockstep_node::{Bootstrap, MemoryBudget, NodeConfig};
use rand::prelude::*;

use crate::operator::SAFE_COPIES;
use crate::workload::Shape;
use crate::workload::documents::LARGE_TABLE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Crash,
    CrashAll,
    Restart,
    Pause,
    Partition,
    OneWay,
    Bridge,
    Delay,
    Drop,
    Drift,
    ClockJump,
    Flush,
    Compact,
    Index,
    Column,
    Replicas,
    Split,
    Join,
    Remove,
    Replace,
}

impl Kind {
    /// Each with its name, the share of seeds that use it, and how many of it may overlap.
    const ALL: [(Self, &str, f64, usize); 20] = [
        (Self::Crash, "crash", 0.5, 3),
        (Self::CrashAll, "crash-all", 0.1, 1),
        (Self::Restart, "restart", 0.2, 1),
        (Self::Pause, "pause", 0.4, 3),
        (Self::Partition, "partition", 0.3, 2),
        (Self::OneWay, "one-way", 0.2, 2),
        (Self::Bridge, "bridge", 0.15, 1),
        (Self::Delay, "delay", 0.25, 2),
        (Self::Drop, "drop", 0.2, 1),
        (Self::Drift, "drift", 0.25, 2),
        (Self::ClockJump, "clock-jump", 0.15, 1),
        (Self::Flush, "flush", 0.5, 1),
        (Self::Compact, "compact", 0.4, 1),
        (Self::Index, "index", 0.3, 1),
        (Self::Column, "column", 0.3, 1),
        (Self::Replicas, "replicas", 0.5, 1),
        (Self::Split, "split", 0.4, 1),
        (Self::Join, "join", 0.3, 1),
        (Self::Remove, "remove", 0.3, 1),
        (Self::Replace, "replace", 0.3, 1),
    ];

    pub fn name(self) -> &'static str {
        Self::ALL.iter().find(|(kind, ..)| *kind == self).map_or("", |&(_, name, ..)| name)
    }

    fn is_chore(self) -> bool {
        matches!(self, Self::Flush | Self::Compact | Self::Index | Self::Column | Self::Replicas | Self::Split)
    }
}

/// Faults of one kind that follow each other. Those of different lanes overlap.
#[derive(Debug)]
pub struct Lane {
    pub kind: Kind,
    /// The means of the calm before a fault, and of its length.
    pub rest: Duration,
    pub lasts: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkloadKind {
    Registers,
    Ledger,
    Documents,
    Sequences,
    Names,
    Backups,
    Stock,
}

#[derive(Debug)]
pub struct Plan {
    pub founders: usize,
    pub tick: Duration,
    pub jitter: Duration,
    /// How long the faults go on.
    pub span: Duration,
    pub lanes: Vec<Lane>,
    /// Whether faults may take a majority of the nodes out at once.
    pub spares_a_majority: bool,
    /// By how much a monotonic clock may gain or lose, as a share of the time that passes.
    pub drift: f64,
    /// The fewest replicas that a table is given. With too few, no node may be lost for good.
    pub fewest_replicas: u32,
    pub workloads: Vec<(WorkloadKind, Shape)>,
    /// How many times longer than in the harness of processes a client rests.
    pub slowness: u32,
    log_slack_entries: u64,
    memtable_bytes: usize,
    zones: usize,
}

fn pick<T: Copy, const N: usize>(rng: &mut StdRng, choices: [T; N]) -> T {
    choices[rng.random_range(0..N)]
}

impl Plan {
    pub fn draw(rng: &mut StdRng) -> Self {
        let founders = pick(rng, [3, 3, 3, 3, 4, 4, 5, 5, 5, 5, 6, 7]);
        let fewest_replicas = pick(rng, [1, SAFE_COPIES]);
        let lanes = draw_lanes(rng);
        let workloads = draw_workloads(rng, fewest_replicas..=founders.min(5));
        let drifts = lanes.iter().any(|lane| lane.kind == Kind::Drift);
        Self {
            founders: founders as usize,
            // Short ticks cost the most, since an idle runtime is stepped too.
            tick: Duration::from_millis(pick(rng, [1, 2, 3, 5, 5, 5, 7, 7, 10, 10, 10, 10, 10, 10, 10, 10])),
            jitter: Duration::from_millis(pick(rng, [0, 0, 5, 20])),
            span: Duration::from_millis(rng.random_range(11_000..22_000)),
            lanes,
            spares_a_majority: rng.random(),
            drift: if drifts { pick(rng, [0.02, 0.2, 0.8]) } else { 0.0 },
            fewest_replicas,
            slowness: pick(rng, [10, 20, 20, 40]) * founders * workloads.len() as u32,
            workloads,
            // Short logs and small memtables bring purges, snapshot installs and flushes into a run of seconds.
            log_slack_entries: pick(rng, [0, 0, 8, 10_000]),
            memtable_bytes: pick(rng, [256 << 20, 256 << 20, 64 << 10]),
            zones: pick(rng, [0, 0, 2, 3]),
        }
    }

    pub fn config(&self, number: usize, bootstrap: Bootstrap) -> NodeConfig {
        NodeConfig {
            bootstrap,
            zone: number.checked_rem(self.zones).map(|zone| format!("z{zone}")),
            log_slack_entries: Some(self.log_slack_entries),
            memory: MemoryBudget { memtables: self.memtable_bytes, ..MemoryBudget::default() },
            // A simulated node opens no socket.
            ..NodeConfig::new(format!("n{number}"), "/data", (Ipv4Addr::LOCALHOST, 0).into())
        }
    }
}

fn draw_lanes(rng: &mut StdRng) -> Vec<Lane> {
    let mut lanes = if rng.random() { draw_focus(rng) } else { Vec::new() };
    let thinning = if lanes.is_empty() { 1.0 } else { 0.25 };
    for (kind, _, share, most) in Kind::ALL {
        if rng.random_bool(share * thinning) {
            // The lengths straddle the election timeout of 1 s, and the time that a move takes.
            let (rest, lasts) = match kind {
                Kind::CrashAll => (5000, 200),
                Kind::Split => (pick(rng, [1500, 4000]), 0),
                _ if kind.is_chore() => (pick(rng, [400, 1000, 3000]), 0),
                _ => (pick(rng, [800, 2500, 6000]), pick(rng, [200, 1200, 4000])),
            };
            let [rest, lasts] = [rest, lasts].map(Duration::from_millis);
            lanes.extend((0..rng.random_range(1..=most)).map(|_| Lane { kind, rest, lasts }));
        }
    }
    lanes
}

/// Two outages at nearly all times, each long enough for several changes to begin and end during it.
fn draw_focus(rng: &mut StdRng) -> Vec<Lane> {
    use Kind::*;
    let outage = pick(rng, [Crash, Crash, Pause, Pause, Partition, OneWay]);
    let changes: [&[Kind]; 8] = [
        &[Split],
        &[Split, Replicas],
        &[Replicas],
        &[Replicas],
        &[Join, Remove],
        &[Replace],
        &[Flush, Compact],
        &[Index, Column],
    ];
    let lane =
        |kind, rest, lasts| Lane { kind, rest: Duration::from_millis(rest), lasts: Duration::from_millis(lasts) };
    let changes = pick(rng, changes).iter().map(|&kind| lane(kind, if kind == Split { 2500 } else { 500 }, 200));
    changes.chain([2000, 4000].map(|lasts| lane(outage, 400, lasts))).collect()
}

fn draw_workloads(rng: &mut StdRng, replicas: std::ops::RangeInclusive<u32>) -> Vec<(WorkloadKind, Shape)> {
    use WorkloadKind::*;
    let mut kinds: Vec<_> = (0..pick(rng, [1, 1, 2, 2, 3]))
        .map(|_| pick(rng, [Registers, Registers, Ledger, Ledger, Documents, Sequences, Names, Backups, Stock, Stock]))
        .collect();
    kinds.sort_by_key(|&kind| kind as u8);
    kinds.dedup();
    let shape = |rng: &mut StdRng| Shape {
        shards: Some(pick(rng, [1, 1, 1, 2, 2, 3])),
        replicas: rng.random_bool(0.4).then(|| rng.random_range(replicas.clone())),
        documents: Some(if rng.random_ratio(1, 50) { LARGE_TABLE } else { 60 }),
    };
    kinds.into_iter().map(|kind| (kind, shape(rng))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seeds_reach_every_fault_and_every_size_of_cluster() {
        let plans: Vec<_> = (0..100).map(|seed| Plan::draw(&mut StdRng::seed_from_u64(seed))).collect();
        for (kind, ..) in Kind::ALL {
            assert!(plans.iter().flat_map(|plan| &plan.lanes).any(|lane| lane.kind == kind), "{kind:?}");
        }
        assert!((3..=7).all(|size| plans.iter().any(|plan| plan.founders == size)));
    }
}
