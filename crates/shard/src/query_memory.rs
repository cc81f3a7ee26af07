//! The memory that a node's running queries share.
//!
//! Invariant: nothing waits for it. A query that finds none is refused and gives back what it had, so the others finish.
//!
//! Queries that grow side by side would refuse one another for as long as their clients retry. So the end of the pool is
//! kept for one at a time, which then gets its answer, or learns that it is too large.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, Weak};

use lockstep_model::{Error, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// Memory is reserved in whole steps. Less than one is free, so small queries pass while large ones fill the pool.
const STEP_BYTES: usize = 256 << 10;
/// One part in this many of the pool is headroom: it lets one query grow on while the others are refused.
const HEADROOM_PARTS: usize = 8;

pub(crate) struct QueryPool {
    size: usize,
    usage: Mutex<Usage>,
    /// The accounts of queries that other nodes coordinate.
    by_query: Mutex<BTreeMap<QueryId, Weak<Account>>>,
}

/// Drawn at random by a query's coordinator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct QueryId(pub u64);

#[derive(Default)]
struct Usage {
    reserved: usize,
    is_headroom_taken: bool,
}

impl QueryPool {
    pub fn new(size: usize) -> Arc<Self> {
        Arc::new(Self { size, usage: Mutex::default(), by_query: Mutex::default() })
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
    query: Option<QueryId>,
    /// Locked before the pool's.
    usage: Mutex<Usage>,
}

impl Drop for Account {
    fn drop(&mut self) {
        let Some(query) = self.query else { return };
        // The query's next step may have opened another already.
        if let Entry::Occupied(entry) = self.pool.by_query.lock().entry(query)
            && entry.get().strong_count() == 0
        {
            entry.remove();
        }
    }
}

impl QueryMemory {
    pub(crate) fn new(pool: Arc<QueryPool>) -> Self {
        Self(Arc::new(Account { pool, query: None, usage: Mutex::default() }))
    }

    /// The one account for all that `query` asks of this node at a time. With one each, its shards would refuse one
    /// another as `overloaded` at every retry, and it would never learn that it is too large.
    pub(crate) fn of(query: QueryId, pool: &Arc<QueryPool>) -> Self {
        let mut by_query = pool.by_query.lock();
        Self(by_query.get(&query).and_then(Weak::upgrade).unwrap_or_else(|| {
            let account = Arc::new(Account { pool: pool.clone(), query: Some(query), usage: Mutex::default() });
            by_query.insert(query, Arc::downgrade(&account));
            account
        }))
    }

    pub fn reservation(&self) -> Reservation {
        Reservation { account: self.0.clone(), bytes: 0, reserved: 0 }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Charge {
    Whole,
    /// For the rows of a scan or a feed, whose user cannot ask for fewer. They count for at most half of the pool, so they
    /// are never too large. They may be held for long, so they take no headroom.
    Capped,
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
        self.charge(Charge::Whole, bytes)
    }

    pub fn charge(&mut self, charge: Charge, bytes: usize) -> Result<()> {
        self.cover_as(charge, self.bytes.saturating_add(bytes))
    }

    /// Makes room for `bytes` in all. It never shrinks.
    #[inline]
    pub fn cover(&mut self, bytes: usize) -> Result<()> {
        self.cover_as(Charge::Whole, bytes)
    }

    #[inline]
    pub fn cover_as(&mut self, charge: Charge, bytes: usize) -> Result<()> {
        if bytes >= self.reserved + STEP_BYTES {
            self.reserve(charge, bytes - bytes % STEP_BYTES - self.reserved)?;
        }
        self.bytes = self.bytes.max(bytes);
        Ok(())
    }

    fn reserve(&mut self, charge: Charge, mut more: usize) -> Result<()> {
        let pool = &self.account.pool;
        let (mut own, mut all) = (self.account.usage.lock(), pool.usage.lock());
        if charge == Charge::Capped {
            more = more.min((pool.size / 2).saturating_sub(own.reserved));
        }
        let share = || format!("the {} MiB that --memory-bytes leaves for a node's queries", pool.size >> 20);
        if more > pool.size - own.reserved {
            let remedy = "narrow the filter, or ask for fewer rows, columns, facets or groups";
            return Err(Error::too_large(format!("the query needs more than {}; {remedy}", share())));
        }
        let needs_headroom = all.reserved + more > pool.size - pool.size / HEADROOM_PARTS;
        let may_use_headroom = charge == Charge::Whole && (own.is_headroom_taken || !all.is_headroom_taken);
        if more > pool.size - all.reserved || needs_headroom && !may_use_headroom {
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
    fn a_scan_is_never_too_large_and_leaves_the_headroom_to_queries() {
        let pool = QueryPool::new(8 << 20);
        let [mut first, mut second, mut query] = [(); 3].map(|()| QueryMemory::new(pool.clone()).reservation());
        (0..3).for_each(|_| first.charge(Charge::Capped, 100 << 20).unwrap());
        assert_eq!(pool.reserved(), 4 << 20);
        assert_eq!(second.charge(Charge::Capped, 4 << 20).unwrap_err().code, Code::Overloaded);
        second.charge(Charge::Capped, 3 << 20).unwrap();
        query.add(1 << 20).unwrap();
        drop((first, second, query));
        assert_eq!(pool.reserved(), 0);
    }

    #[test]
    fn the_steps_of_a_peers_query_share_an_account_that_goes_with_the_last() {
        let pool = QueryPool::new(8 << 20);
        let step = |query| QueryMemory::of(QueryId(query), &pool).reservation();
        let mut held = step(1);
        held.add(5 << 20).unwrap();
        assert_eq!(step(1).add(5 << 20).unwrap_err().code, Code::TooLarge);
        assert_eq!(step(2).add(5 << 20).unwrap_err().code, Code::Overloaded);
        drop(held);
        assert_eq!((pool.reserved(), pool.by_query.lock().len()), (0, 0));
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
