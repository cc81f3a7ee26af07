//! The best hits so far: a bounded number in all and, in a collapsed search, of each value.
//!
//! Invariant: once it is full, its last hit only gets better. So a hit that was turned away or pushed out could never
//! return, and nothing needs to be remembered of it, however many values there are.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use lockstep_model::{Result, Value};

use super::{Hit, ReplyBytes, SortKey};

pub struct Best<'a> {
    order: &'a [SortKey],
    limit: usize,
    /// The most hits of one value, which is the last of their rank.
    per_value: Option<usize>,
    hits: BTreeSet<Ranked<'a>>,
    by_value: BTreeMap<Value, BTreeSet<Ranked<'a>>>,
    bytes: ReplyBytes,
}

impl<'a> Best<'a> {
    pub(super) fn new(order: &'a [SortKey], limit: usize, per_value: Option<usize>, bytes: ReplyBytes) -> Self {
        Self { order, limit, per_value, hits: BTreeSet::new(), by_value: BTreeMap::new(), bytes }
    }

    /// The hit that a row must beat, once there are enough.
    pub fn last(&self) -> Option<&Hit> {
        self.hits.last().filter(|_| self.hits.len() >= self.limit).map(|ranked| &*ranked.hit)
    }

    pub fn offer(&mut self, hit: Hit) -> Result<()> {
        let (mut beaten, bytes) = (None, hit.bytes());
        let ranked = Ranked { hit: Rc::new(hit), order: self.order };
        if let Some((most, value)) = self.per_value.zip(ranked.hit.rank.last()) {
            let peers = self.by_value.entry(value.clone()).or_default();
            peers.insert(ranked.clone());
            beaten = peers.last().filter(|_| peers.len() > most).cloned();
        }
        self.hits.insert(ranked);
        let beaten = beaten.or_else(|| self.hits.last().filter(|_| self.hits.len() > self.limit).cloned());
        let freed = beaten.map_or(0, |beaten| self.remove(&beaten));
        self.bytes.remove(freed.saturating_sub(bytes));
        self.bytes.add(bytes.saturating_sub(freed), "order_by values")
    }

    /// Gives the bytes that it held.
    fn remove(&mut self, beaten: &Ranked<'a>) -> usize {
        self.hits.remove(beaten);
        if let Some(value) = beaten.hit.rank.last()
            && let Some(peers) = self.by_value.get_mut(value)
            && peers.remove(beaten)
            && peers.is_empty()
        {
            self.by_value.remove(value);
        }
        beaten.hit.bytes()
    }

    pub fn into_sorted(self) -> Vec<Hit> {
        drop(self.by_value);
        self.hits.into_iter().map(|ranked| Rc::unwrap_or_clone(ranked.hit)).collect()
    }
}

#[derive(Clone)]
struct Ranked<'a> {
    hit: Rc<Hit>,
    order: &'a [SortKey],
}

impl Ord for Ranked<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.hit.cmp_by(&other.hit, self.order)
    }
}

impl PartialOrd for Ranked<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Ranked<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Ranked<'_> {}
