//! Clocks and timers. They are tokio's, so a runtime whose clock is paused makes them virtual.

use std::time::{Duration, UNIX_EPOCH};

pub use tokio::time::Instant;
use tokio::time::{Interval, MissedTickBehavior, Sleep, Timeout};

use crate::Env;

impl Env {
    /// The monotonic clock.
    pub fn now(&self) -> Instant {
        Instant::now()
    }

    pub fn elapsed(&self, since: Instant) -> Duration {
        since.elapsed()
    }

    /// Microseconds since 1970, for what is shown to people and for `now()`. It may jump, so no timer goes by it.
    pub fn wall_clock(&self) -> i64 {
        match &self.0.simulation {
            Some(simulation) => (simulation.wall_clock)(),
            None => UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as i64),
        }
    }

    pub fn sleep(&self, pause: Duration) -> Sleep {
        tokio::time::sleep(pause)
    }

    pub fn sleep_until(&self, deadline: Instant) -> Sleep {
        tokio::time::sleep_until(deadline)
    }

    pub fn timeout<F: Future>(&self, patience: Duration, future: F) -> Timeout<F> {
        tokio::time::timeout(patience, future)
    }

    pub fn timeout_at<F: Future>(&self, deadline: Instant, future: F) -> Timeout<F> {
        tokio::time::timeout_at(deadline, future)
    }

    /// Ticks at once, and then each `period`. After a stall it does not hurry to make up for the ticks that it missed.
    pub fn interval(&self, period: Duration) -> Interval {
        let mut interval = tokio::time::interval(period);
        interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
        interval
    }

    /// Holds up the calling thread, for blocking work that waits for something outside the process. A simulated
    /// machine has no other thread that could end the wait, so there it is a bug.
    pub fn block_for(&self, pause: Duration) {
        assert!(self.0.simulation.is_none(), "blocking work waits on a simulated machine");
        std::thread::sleep(pause);
    }
}
