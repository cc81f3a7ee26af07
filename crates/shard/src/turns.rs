//! Lets jobs run side by side for as long as their sizes come to no more than a limit. Alone, one of any size may run.
//!
//! Invariant: jobs that block start in the order in which they asked, and so do jobs that poll. So no stream of others of
//! its kind starves one, large or small.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::time::Duration;

use lockstep_env::Instant;
use parking_lot::{Condvar, Mutex};

/// A job in line may keep others waiting for this long without asking again. Its shard may have gone.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Turns {
    limit: usize,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    taken: usize,
    /// The threads that wait in [`Turns::take`]. A user or a write waits for each, so they go before the line.
    blocked: VecDeque<Ticket>,
    /// Each with the time when a later job first waited for it, since it last asked.
    line: VecDeque<(Ticket, Option<Instant>)>,
    tickets: u64,
}

impl State {
    fn next_ticket(&mut self) -> Ticket {
        self.tickets += 1;
        Ticket(self.tickets)
    }
}

/// A place in the line.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Ticket(u64);

/// Ends on drop.
pub struct Turn<'a> {
    turns: &'a Turns,
    bytes: usize,
}

impl Turns {
    pub fn new(limit: usize) -> Self {
        Self { limit, state: Mutex::default(), changed: Condvar::new() }
    }

    /// For a thread that has other work to do meanwhile. A job that is refused gets a `ticket`, to ask again with.
    pub fn try_take(&self, bytes: usize, ticket: &mut Option<Ticket>, now: Instant) -> Option<Turn<'_>> {
        let state = &mut *self.state.lock();
        let own = ticket.filter(|own| state.line.iter().any(|(other, _)| other == own)).unwrap_or_else(|| {
            let fresh = state.next_ticket();
            state.line.push_back((fresh, None));
            fresh
        });
        *ticket = Some(own);
        state.line.retain_mut(|(other, waited_for_since)| match other.0.cmp(&own.0) {
            Ordering::Less => now < *waited_for_since.get_or_insert(now) + PATIENCE,
            Ordering::Equal => {
                *waited_for_since = None;
                true
            }
            Ordering::Greater => true,
        });
        if state.line[0].0 != own {
            return None;
        }
        (state.blocked.is_empty() && self.fits(state, bytes)).then(|| {
            state.line.pop_front();
            *ticket = None;
            self.begin(state, bytes)
        })
    }

    /// Gives up the place of a job that is no longer due.
    pub fn leave(&self, ticket: Ticket) {
        self.state.lock().line.retain(|(other, _)| *other != ticket);
    }

    pub fn take(&self, bytes: usize) -> Turn<'_> {
        let mut state = self.state.lock();
        let own = state.next_ticket();
        state.blocked.push_back(own);
        self.changed.wait_while(&mut state, |state| state.blocked[0] != own || !self.fits(state, bytes));
        state.blocked.pop_front();
        // The next may fit beside this one.
        self.changed.notify_all();
        self.begin(&mut state, bytes)
    }

    fn fits(&self, state: &State, bytes: usize) -> bool {
        state.taken == 0 || state.taken + bytes <= self.limit
    }

    fn begin(&self, state: &mut State, bytes: usize) -> Turn<'_> {
        state.taken += bytes;
        Turn { turns: self, bytes }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.turns.state.lock().taken -= self.bytes;
        self.turns.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn small_jobs_share_and_a_large_one_waits_to_be_alone() {
        let (turns, now, mut ticket) = (Turns::new(10), lockstep_env::Env::real().now(), None);
        let small = [6, 4].map(|bytes| turns.try_take(bytes, &mut None, now).unwrap());
        assert!(turns.try_take(1, &mut ticket, now).is_none());
        std::thread::scope(|scope| {
            let large = scope.spawn(|| {
                let _turn = turns.take(99);
                turns.state.lock().taken
            });
            drop(small);
            assert_eq!(large.join().unwrap(), 99);
        });
        assert!(turns.try_take(10, &mut ticket, now).is_some());
    }

    #[test]
    fn a_small_job_does_not_pass_a_large_one_that_blocks() {
        let (turns, order) = (&Turns::new(10), &Mutex::new(Vec::new()));
        let running = turns.take(1);
        std::thread::scope(|scope| {
            for (earlier, bytes) in [99, 2].into_iter().enumerate() {
                scope.spawn(move || {
                    let _turn = turns.take(bytes);
                    order.lock().push(bytes);
                });
                while turns.state.lock().blocked.len() + order.lock().len() == earlier {
                    std::thread::yield_now();
                }
            }
            drop(running);
        });
        assert_eq!(*order.lock(), [99, 2]);
    }

    #[test]
    fn a_job_keeps_its_place_until_it_leaves_or_stops_asking() {
        let (turns, now) = (Turns::new(10), lockstep_env::Env::real().now());
        let (mut small, mut large) = (None, None);
        let running = turns.try_take(1, &mut small, now).unwrap();
        assert!(turns.try_take(99, &mut large, now).is_none() && turns.try_take(1, &mut small, now).is_none());
        drop(running);
        assert!(turns.try_take(1, &mut small, now).is_none());
        drop(turns.try_take(99, &mut large, now).unwrap());

        let _running = turns.try_take(1, &mut small, now).unwrap();
        // However many shards have gone, the wait for them is the same.
        assert!((0..32).all(|_| turns.try_take(99, &mut None, now).is_none()));
        assert!(turns.try_take(1, &mut small, now).is_none());
        assert!(turns.try_take(1, &mut small, now + PATIENCE).is_some());

        assert!(turns.try_take(99, &mut large, now).is_none());
        turns.leave(large.unwrap());
        assert!(turns.try_take(1, &mut small, now).is_some());
    }

    #[test]
    fn shards_that_always_have_work_take_turns_whatever_its_size() {
        for seed in 0..50 {
            let (rng, turns, now) = (&mut StdRng::seed_from_u64(seed), Turns::new(10), lockstep_env::Env::real().now());
            let mut shards = [1, 2, 9, 99, 99].map(|bytes| (bytes, None, None, 0));
            for _ in 0..5_000 {
                let (bytes, ticket, running, started) = shards.choose_mut(rng).unwrap();
                if running.take().is_none() {
                    *running = turns.try_take(*bytes, ticket, now);
                    *started += u32::from(running.is_some());
                }
            }
            assert!(shards.iter().all(|&(.., started)| started >= 50), "seed {seed}");
        }
    }
}
