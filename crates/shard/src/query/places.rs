//! The hash table of [`Counts`](super::Counts): from a value's hash to the place of its entry.
//!
//! With millions of values, each look-up misses the processor's caches. A general table cannot be asked for many slots
//! at once, and grows by hashing every value again. This one keeps each hash, and its slots are nearly in their order.

use std::hint::black_box;

/// A slot has the hash in its upper half, and the place plus one in its lower.
const EMPTY: u64 = 0;
const FEWEST_SLOTS: usize = 4;

#[derive(Clone, Default)]
pub struct Places {
    /// None, or a power of two of them, at most three quarters full. Probing is linear.
    slots: Vec<u64>,
    len: usize,
}

impl Places {
    /// About what a place takes, with its share of the empty slots.
    pub const BYTES: usize = 2 * size_of::<u64>();

    pub fn len(&self) -> usize {
        self.len
    }

    /// Reads the slots where these hashes will be looked up, so that their cache misses overlap.
    #[inline]
    pub fn warm(&self, hashes: impl Iterator<Item = u32>) {
        black_box(hashes.filter_map(|hash| self.slots.get(self.home(hash))).fold(0, |all, slot| all ^ slot));
    }

    #[inline]
    pub fn find(&self, hash: u32, is_wanted: impl Fn(u32) -> bool) -> Option<u32> {
        let mut at = self.home(hash);
        while let Some(&slot) = self.slots.get(at).filter(|&&slot| slot != EMPTY) {
            if hash_in(slot) == hash && is_wanted(slot as u32 - 1) {
                return Some(slot as u32 - 1);
            }
            at = self.next(at);
        }
        None
    }

    #[inline]
    pub fn insert(&mut self, hash: u32, place: u32) {
        self.len += 1;
        if 4 * self.len > 3 * self.slots.len() {
            self.grow();
        }
        self.put(u64::from(hash) << 32 | u64::from(place + 1));
    }

    #[cold]
    fn grow(&mut self) {
        let larger = vec![EMPTY; FEWEST_SLOTS.max(2 * self.slots.len())];
        let old = std::mem::replace(&mut self.slots, larger);
        old.into_iter().filter(|&slot| slot != EMPTY).for_each(|slot| self.put(slot));
    }

    #[inline]
    fn put(&mut self, slot: u64) {
        let mut at = self.home(hash_in(slot));
        while self.slots[at] != EMPTY {
            at = self.next(at);
        }
        self.slots[at] = slot;
    }

    #[inline]
    fn home(&self, hash: u32) -> usize {
        ((u64::from(hash) * self.slots.len() as u64) >> 32) as usize
    }

    #[inline]
    fn next(&self, at: usize) -> usize {
        (at + 1) & (self.slots.len() - 1)
    }
}

fn hash_in(slot: u64) -> u32 {
    (slot >> 32) as u32
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn it_finds_what_a_list_does_where_hashes_collide_and_probes_wrap_around() {
        for seed in 0..20 {
            let (rng, mut places, mut hashes) = (&mut StdRng::seed_from_u64(seed), Places::default(), Vec::new());
            for place in 0..300 {
                let hash = [rng.random(), rng.random_range(0..4), u32::MAX - rng.random_range(0..4)][place % 3];
                let wanted = rng.random_range(0..=place);
                let asked = hashes.get(wanted).copied().unwrap_or(hash);
                places.warm([asked].into_iter());
                let found = places.find(asked, |other| other as usize == wanted);
                assert_eq!(found, (wanted < place).then_some(wanted as u32), "seed {seed}");
                places.insert(hash, place as u32);
                hashes.push(hash);
            }
        }
    }
}
