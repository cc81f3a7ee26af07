//! Tells when even a few keys are too slow to apply on Raft's own threads.
//!
//! Applying them there saves two wake-ups. But a node that is short of memory reads keys from disk, and meanwhile the thread
//! answers no ping. That befalls all of a node's groups at once, so they share what they find.

use std::time::Duration;

use lockstep_env::Instant;
use parking_lot::Mutex;

const STALL: Duration = Duration::from_millis(20);
const REMEMBERED_FOR: Duration = Duration::from_secs(60);

/// When the last one ended.
#[derive(Default)]
pub struct Stalls(Mutex<Option<Instant>>);

impl Stalls {
    /// For work that should have been quick, wherever it ran.
    pub fn note(&self, started: Instant, ended: Instant) {
        if ended >= started + STALL {
            *self.0.lock() = Some(ended);
        }
    }

    pub fn are_recent(&self, now: Instant) -> bool {
        self.0.lock().is_some_and(|last| now < last + REMEMBERED_FOR)
    }
}
