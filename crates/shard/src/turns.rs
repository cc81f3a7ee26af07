//! Lets jobs run side by side for as long as their sizes come to no more than a limit. Alone, one of any size may run.

use std::time::Duration;

use lockstep_env::Instant;
use parking_lot::{Condvar, Mutex};

/// A job that was refused keeps its place for this long without asking again. Its shard may have gone.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Turns {
    limit: usize,
    taken: Mutex<usize>,
    /// The size of the largest job that was refused, and when it last asked. Smaller ones wait for it, since a steady
    /// stream of them would never leave it room. Locked before `taken`.
    refused: Mutex<Option<(usize, Instant)>>,
    freed: Condvar,
}

/// Ends on drop.
pub struct Turn<'a> {
    turns: &'a Turns,
    bytes: usize,
}

impl Turns {
    pub fn new(limit: usize) -> Self {
        Self { limit, taken: Mutex::new(0), refused: Mutex::new(None), freed: Condvar::new() }
    }

    /// For a thread that has other work to do meanwhile.
    pub fn try_take(&self, bytes: usize, now: Instant) -> Option<Turn<'_>> {
        let (mut refused, mut taken) = (self.refused.lock(), self.taken.lock());
        if refused.is_some_and(|(larger, asked)| larger > bytes && now < asked + PATIENCE) {
            return None;
        }
        let fits = self.fits(*taken, bytes);
        *refused = (!fits).then_some((bytes, now));
        fits.then(|| self.begin(&mut taken, bytes))
    }

    pub fn take(&self, bytes: usize) -> Turn<'_> {
        let mut taken = self.taken.lock();
        self.freed.wait_while(&mut taken, |taken| !self.fits(*taken, bytes));
        self.begin(&mut taken, bytes)
    }

    fn fits(&self, taken: usize, bytes: usize) -> bool {
        taken == 0 || taken + bytes <= self.limit
    }

    fn begin(&self, taken: &mut usize, bytes: usize) -> Turn<'_> {
        *taken += bytes;
        Turn { turns: self, bytes }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        *self.turns.taken.lock() -= self.bytes;
        self.turns.freed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_jobs_share_and_a_large_one_waits_to_be_alone() {
        let (turns, now) = (Turns::new(10), lockstep_env::Env::real().now());
        let small = [6, 4].map(|bytes| turns.try_take(bytes, now).unwrap());
        assert!(turns.try_take(1, now).is_none());
        std::thread::scope(|scope| {
            let large = scope.spawn(|| {
                let _turn = turns.take(99);
                *turns.taken.lock()
            });
            drop(small);
            assert_eq!(large.join().unwrap(), 99);
        });
        assert!(turns.try_take(10, now).is_some());
    }

    #[test]
    fn small_jobs_make_way_for_a_large_one_while_it_keeps_asking() {
        let (turns, now) = (Turns::new(10), lockstep_env::Env::real().now());
        let small = turns.try_take(1, now).unwrap();
        assert!(turns.try_take(99, now).is_none() && turns.try_take(1, now).is_none());
        drop(small);
        assert!(turns.try_take(1, now).is_none());
        drop(turns.try_take(99, now).unwrap());

        let _small = turns.try_take(1, now).unwrap();
        assert!(turns.try_take(99, now).is_none());
        assert!(turns.try_take(1, now + PATIENCE).is_some());
    }
}
