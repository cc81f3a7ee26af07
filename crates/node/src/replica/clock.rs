//! The clock with which a shard's leader stamps entries.
//!
//! Invariant: two stamps in the log are never further apart than the real times at which they were made. The clock
//! starts from the last entry of another leader when this replica applies it, which is after it was stamped, and a
//! leader stamps nothing before it has applied all such entries.

use lockstep_env::{Env, Instant};
use lockstep_model::{Moment, ShardTime, Stamp};
use lockstep_shard::View;

pub(super) struct Clock {
    env: Env,
    start: ShardTime,
    started: Instant,
    applied: Moment,
}

impl Clock {
    pub fn starting_at(env: &Env, view: &View) -> Self {
        let start = view.clock();
        Self { env: env.clone(), start, started: env.now(), applied: Moment { time: start, position: view.position() } }
    }

    /// For entries that only this clock stamped. To start it again would lose the time that they took to commit.
    pub fn note_applied(&mut self, view: &View) {
        self.applied = Moment { time: self.now(), position: view.position() };
    }

    pub fn stamp(&self) -> Stamp {
        Stamp { now: self.now(), applied: self.applied }
    }

    fn now(&self) -> ShardTime {
        ShardTime(self.start.0.saturating_add(self.env.elapsed(self.started).as_millis() as u64))
    }
}
