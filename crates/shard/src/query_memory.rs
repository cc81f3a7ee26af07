//! The memory that a node's running queries share.
//!
//! Invariant: nothing waits for it. A query that finds none is refused and gives back what it had, so the others finish.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use lockstep_model::{Error, Result};

/// Memory is reserved in whole steps. Less than one is free, so small queries pass while large ones fill the pool.
const STEP_BYTES: usize = 256 << 10;

pub(crate) struct QueryPool {
    size: usize,
    reserved: AtomicUsize,
}

impl QueryPool {
    pub fn new(size: usize) -> Arc<Self> {
        Arc::new(Self { size, reserved: AtomicUsize::new(0) })
    }

    pub fn reserved(&self) -> usize {
        self.reserved.load(Relaxed)
    }
}

/// What one query has reserved on this node, in all its shards and steps. A clone is a handle on the same account.
#[derive(Clone)]
pub struct QueryMemory(Arc<Account>);

struct Account {
    pool: Arc<QueryPool>,
    reserved: AtomicUsize,
}

impl QueryMemory {
    pub(crate) fn new(pool: Arc<QueryPool>) -> Self {
        Self(Arc::new(Account { pool, reserved: AtomicUsize::new(0) }))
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
        let Account { pool, reserved } = &*self.account;
        let fits = |held: usize| held.checked_add(more).filter(|&all| all <= pool.size);
        let share = || format!("the {} MiB that --memory-bytes leaves for a node's queries", pool.size >> 20);
        // The account is charged first and credited last, so a query never takes its own shards for other queries.
        if reserved.try_update(Relaxed, Relaxed, fits).is_err() {
            let remedy = "narrow the filter, or ask for fewer rows, columns, facets or groups";
            return Err(Error::too_large(format!("the query needs more than {}; {remedy}", share())));
        }
        if pool.reserved.try_update(Relaxed, Relaxed, fits).is_err() {
            reserved.fetch_sub(more, Relaxed);
            return Err(Error::overloaded(format!("{} are in use; retry later, or ask for less", share())));
        }
        self.reserved += more;
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.reserved > 0 {
            self.account.pool.reserved.fetch_sub(self.reserved, Relaxed);
            self.account.reserved.fetch_sub(self.reserved, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use lockstep_model::Code;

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
}
