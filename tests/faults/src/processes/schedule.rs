//! Which faults happen, and when: a function of the seed.
//!
//! Faults come in lanes. Those of one lane follow each other, and those of different lanes overlap.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::ValueEnum;
use rand::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Kind {
    /// SIGKILL one node, and start it again
    Kill,
    /// SIGKILL every node at once, and start them again
    KillAll,
    /// SIGSTOP one node
    Pause,
    /// SIGTERM one node, and start it again
    Restart,
    /// Cut one node off from all others
    Partition,
    /// Cut the links to or from one node, in that direction only
    OneWay,
    /// Split the cluster in two, with one node that reaches both sides
    Bridge,
    /// Delay what one node sends and receives
    Delay,
    /// Keep closing the connections of one node
    Drop,
    /// Move one node's wall clock
    ClockJump,
    /// Flush one node's replicas
    Flush,
    /// Compact one node's replicas
    Compact,
    /// Build or drop an index
    Index,
    /// Change how many replicas a table has
    Replicas,
    /// Give a table more shards
    Split,
    /// Add a node, unless there are five
    Join,
    /// Remove a node, alive or dead, once there is one to spare
    Remove,
}

struct Lane {
    kinds: &'static [Kind],
    rest_millis: Range<u64>,
}

const LANES: [Lane; 6] = {
    use Kind::*;
    [
        Lane { kinds: &[Kill, Kill, KillAll, Pause, Pause, Restart], rest_millis: 600..2200 },
        Lane { kinds: &[Partition, Partition, OneWay, OneWay, Bridge, Delay, Drop], rest_millis: 400..2000 },
        Lane { kinds: &[Flush, Flush, Compact, Compact, Index, ClockJump], rest_millis: 100..700 },
        Lane { kinds: &[Join, Remove], rest_millis: 1000..4000 },
        Lane { kinds: &[Replicas], rest_millis: 500..3000 },
        Lane { kinds: &[Split], rest_millis: 500..2500 },
    ]
};

impl Kind {
    /// The kinds that were asked for, or all that the cluster allows.
    pub fn choose(asked: &[Self], on_compose: bool) -> Result<Vec<Self>> {
        use Kind::*;
        let allowed = if on_compose {
            &[Kill, KillAll, Pause, Restart, Partition, Flush, Compact, Index, Replicas, Split]
        } else {
            Self::value_variants()
        };
        if let Some(kind) = asked.iter().find(|kind| !allowed.contains(kind)) {
            bail!("--faults {} does not work with --compose", kind.name());
        }
        if asked.contains(&Remove) && !asked.contains(&Join) {
            bail!("--faults remove needs join too");
        }
        Ok(if asked.is_empty() { allowed } else { asked }.to_vec())
    }

    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    /// The spans straddle the election timeout of 1 s, and the 1.5 s after which a peer counts as down.
    fn lasts_millis(self) -> Range<u64> {
        match self {
            Self::Kill | Self::Delay | Self::Drop => 100..1200,
            Self::KillAll | Self::Restart => 0..100,
            Self::Pause | Self::Partition | Self::OneWay | Self::Bridge => 400..2200,
            Self::ClockJump
            | Self::Flush
            | Self::Compact
            | Self::Index
            | Self::Replicas
            | Self::Split
            | Self::Join
            | Self::Remove => 0..1,
        }
    }
}

#[derive(Debug, PartialEq)]
pub struct Planned {
    pub kind: Kind,
    /// The calm before it.
    pub rest: Duration,
    pub lasts: Duration,
    /// Seeds the choice of its victim, and its other details.
    pub draw: u64,
}

/// For each lane, enough faults to fill `span`.
pub fn plan(seed: u64, allowed: &[Kind], span: Duration) -> Vec<Vec<Planned>> {
    let mut rng = StdRng::seed_from_u64(seed);
    let fill = |lane: &Lane| {
        let kinds: Vec<Kind> = lane.kinds.iter().copied().filter(|kind| allowed.contains(kind)).collect();
        let (mut faults, mut filled) = (Vec::<Planned>::new(), Duration::ZERO);
        while !kinds.is_empty() && filled < span {
            let takes_turns = kinds.contains(&Kind::Join);
            let kind = kinds[if takes_turns { faults.len() % kinds.len() } else { rng.random_range(0..kinds.len()) }];
            let [rest, lasts] = [lane.rest_millis.clone(), kind.lasts_millis()]
                .map(|span| Duration::from_millis(rng.random_range(span)));
            filled += rest + lasts;
            faults.push(Planned { kind, rest, lasts, draw: rng.random() });
        }
        faults
    };
    LANES.iter().map(fill).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_fixes_the_schedule_and_seeds_reach_every_kind() {
        let of = |seed| plan(seed, Kind::value_variants(), Duration::from_secs(8));
        assert_eq!(of(1), of(1));
        assert_ne!(of(1), of(2));
        let planned: Vec<_> = (1..=10).flat_map(of).flatten().map(|fault| fault.kind).collect();
        assert!(Kind::value_variants().iter().all(|kind| planned.contains(kind)));
    }
}
