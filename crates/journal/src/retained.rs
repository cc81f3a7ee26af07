//! Which events are kept. This is also the queue of those that are not on disk yet.
//!
//! Invariant: each kind has room of its own, so a flood of one kind pushes out no other. Order comes from sequence
//! numbers, never from the clock.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use lockstep_model::Event;

pub const BYTES_PER_KIND: usize = 256 << 10;
/// What an event counts for besides its message.
pub const EVENT_OVERHEAD: usize = 128;
/// Thirty days, in microseconds.
pub const MAX_AGE: i64 = 30 * 24 * 3600 * 1_000_000;

/// Events by their sequence numbers.
pub type Entries = BTreeMap<u64, Arc<Event>>;

#[derive(Default)]
pub struct Retained {
    kinds: BTreeMap<String, Queue>,
    next_sequence: u64,
    /// The time of the last event, from which ages are counted.
    now: i64,
}

#[derive(Default)]
struct Queue {
    /// Oldest first.
    events: VecDeque<(u64, Arc<Event>)>,
    bytes: usize,
}

pub fn size(event: &Event) -> usize {
    EVENT_OVERHEAD + event.message.len()
}

impl Retained {
    pub fn from_stored(entries: Entries) -> Self {
        let mut retained = Self::default();
        for (sequence, event) in entries {
            retained.next_sequence = sequence;
            retained.push(event);
        }
        retained
    }

    pub fn push(&mut self, event: Arc<Event>) {
        self.now = event.at;
        let queue = self.kinds.entry(event.kind.clone()).or_default();
        queue.bytes += size(&event);
        queue.events.push_back((self.next_sequence, event));
        self.next_sequence = self.next_sequence.wrapping_add(1);
        while queue.bytes > BYTES_PER_KIND
            && let Some((_, oldest)) = queue.events.pop_front()
        {
            queue.bytes -= size(&oldest);
        }
    }

    /// Drops the events that are too old, and gives the rest in no order.
    pub fn unexpired(&mut self) -> Vec<(u64, Arc<Event>)> {
        let oldest = self.now.saturating_sub(MAX_AGE);
        for queue in self.kinds.values_mut() {
            queue.events.retain(|(_, event)| event.at >= oldest);
            queue.bytes = queue.events.iter().map(|(_, event)| size(event)).sum();
        }
        self.kinds.values().flat_map(|queue| queue.events.iter().cloned()).collect()
    }
}
