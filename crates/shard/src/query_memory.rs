//! The memory that a node's running queries share.
//!
//! Invariant: nothing waits for it. A query that finds none is refused and gives back what it had, so the others finish.
//!
//! Queries that grow side by side would refuse one another for as long as their clients retry. So the end of the pool is
//! kept for one at a time, which then gets its answer, or learns that it is too large.

use std::sync::Arc;

use lockstep_model::{Error, Result};
use parking_lot::Mutex;

/// Memory is reserved in whole steps. Less than one is free, so small queries pass while large ones fill the pool.
const STEP_BYTES: usize = 256 << 10;
/// One part in this many of the pool is headroom: it lets one query grow on while the others are refused.
const HEADROOM_PARTS: usize = 8;

pub(crate) struct QueryPool {
    size: usize,
    usage: Mutex<Usage>,
}

#[derive(Default)]
struct Usage {
    reserved: usize,
    is_headroom_taken: bool,
}

impl QueryPool {
    pub fn new(size: usize) -> Arc<Self> {
        Arc::new(Self { size, usage: Mutex::default() })
    }

    pub fn reserved(&self) -> usize {
        self.usage.lock().reserved
    }
}

/// What one query has reserved on this node, in all its shards and steps. A clone is a handle on the same account.
#[derive(Clone)]
pub struct QueryMemory(Arc<Account>);

struct Account {
    pool: Arc<QueryPool>,
    /// Locked before the pool's.
    usage: Mutex<Usage>,
}

impl QueryMemory {
    pub(crate) fn new(pool: Arc<QueryPool>) -> Self {
        Self(Arc::new(Account { pool, usage: Mutex::default() }))
    }

    pub fn reservation(&self) -> Reservation {
        Reservation { account: self.0.clone(), bytes: 0, reserved: 0 }
    }
}

/// Given back on drop.
pub struct Reservation {
    account: Arc<Account>,
    bytes: usize,
    reserved: usize,
}

impl Reservation {
    /// Makes room for `bytes` more.
    pub fn add(&mut self, bytes: usize) -> Result<()> {
        self.cover(self.bytes.saturating_add(bytes))
    }

    /// Makes room for `bytes` in all. It never shrinks.
    #[inline]
    pub fn cover(&mut self, bytes: usize) -> Result<()> {
        if bytes >= self.reserved + STEP_BYTES {
            self.reserve(bytes - bytes % STEP_BYTES - self.reserved)?;
        }
        self.bytes = self.bytes.max(bytes);
        Ok(())
    }

    fn reserve(&mut self, more: usize) -> Result<()> {
        let pool = &self.account.pool;
        let (mut own, mut all) = (self.account.usage.lock(), pool.usage.lock());
        let share = || format!("the {} MiB that --memory-bytes leaves for a node's queries", pool.size >> 20);
        if more > pool.size - own.reserved {
            let remedy = "narrow the filter, or ask for fewer rows, columns, facets or groups";
            return Err(Error::too_large(format!("the query needs more than {}; {remedy}", share())));
        }
        let needs_headroom = all.reserved + more > pool.size - pool.size / HEADROOM_PARTS;
        if more > pool.size - all.reserved || needs_headroom && all.is_headroom_taken && !own.is_headroom_taken {
            return Err(Error::overloaded(format!("{} are in use; retry later, or ask for less", share())));
        }
        for usage in [&mut own, &mut all] {
            usage.reserved += more;
            usage.is_headroom_taken |= needs_headroom;
        }
        self.reserved += more;
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.reserved > 0 {
            let (mut own, mut all) = (self.account.usage.lock(), self.account.pool.usage.lock());
            own.reserved -= self.reserved;
            all.reserved -= self.reserved;
            if own.reserved == 0 && std::mem::take(&mut own.is_headroom_taken) {
                all.is_headroom_taken = false;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use lockstep_model::Code;
    use rand::prelude::*;

    use super::*;

    #[test]
    fn a_query_is_too_large_by_itself_and_overloaded_by_others() {
        let pool = QueryPool::new(8 << 20);
        let [first, second] = [(); 2].map(|()| QueryMemory::new(pool.clone()));
        let mut held = first.reservation();
        held.add(8 << 20).unwrap();
        assert_eq!(first.reservation().add(1 << 20).unwrap_err().code, Code::TooLarge);
        assert_eq!(second.reservation().add(1 << 20).unwrap_err().code, Code::Overloaded);
        second.reservation().add(STEP_BYTES - 1).unwrap();
        drop(held);
        second.reservation().add(8 << 20).unwrap();
        assert_eq!(pool.reserved(), 0);
    }

    #[test]
    fn queries_that_retry_at_once_each_learn_that_they_are_too_large() {
        let pool = QueryPool::new(64 << 20);
        let attempt = || QueryMemory::new(pool.clone()).reservation();
        let (mut growing, rng) = (Vec::from_iter((0..4).map(|_| attempt())), &mut StdRng::seed_from_u64(0));
        // Alone, each would take 257 steps.
        for _ in 0..4000 {
            let number = rng.random_range(0..growing.len());
            match growing[number].add(STEP_BYTES).map_err(|error| error.code) {
                Ok(()) => assert!(pool.reserved() <= 64 << 20),
                Err(Code::TooLarge) => drop(growing.remove(number)),
                Err(_) => growing[number] = attempt(),
            }
            if growing.is_empty() {
                return;
            }
        }
        panic!("{} queries still refuse one another", growing.len());
    }
}
