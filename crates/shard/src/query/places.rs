//! The hash table of [`Counts`](super::Counts): from a value's hash to the place of its entry.
//!
//! With millions of values, each look-up misses the processor's caches, and a general table cannot be asked for many slots
//! at once. This one never grows: its owner has the values, and fills a larger one from those.

use std::hint::black_box;

/// A tag from the hash, which is zero only if the slot is empty, and then the place.
type Slot = [u8; 5];

#[derive(Clone, Default)]
pub struct Places {
    /// None, or a power of two of them. Probing is linear.
    slots: Vec<Slot>,
    len: usize,
}

impl Places {
    /// About what a place takes, with its share of the empty slots.
    pub const BYTES: usize = 2 * size_of::<Slot>();

    pub fn with_room_for(places: usize) -> Self {
        Self { slots: vec![[0; 5]; (places + places / 3 + 1).next_power_of_two()], len: 0 }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn has_room(&self) -> bool {
        4 * (self.len + 1) <= 3 * self.slots.len()
    }

    /// Reads the slots where these hashes will be looked up, so that their cache misses overlap.
    #[inline]
    pub fn warm(&self, hashes: impl Iterator<Item = u64>) {
        black_box(
            hashes.filter_map(|hash| self.slots.get(self.wrap(hash as usize))).fold(0, |all, slot| all ^ slot[0]),
        );
    }

    #[inline]
    pub fn find(&self, hash: u64, is_wanted: impl Fn(u32) -> bool) -> Option<u32> {
        let mut at = self.wrap(hash as usize);
        while let Some(&[tag @ 1..=u8::MAX, place @ ..]) = self.slots.get(at) {
            if tag == tag_of(hash) && is_wanted(u32::from_le_bytes(place)) {
                return Some(u32::from_le_bytes(place));
            }
            at = self.wrap(at + 1);
        }
        None
    }

    /// There must be room.
    #[inline]
    pub fn insert(&mut self, hash: u64, place: u32) {
        debug_assert!(self.has_room());
        let (mut at, [a, b, c, d]) = (self.wrap(hash as usize), place.to_le_bytes());
        while self.slots[at][0] != 0 {
            at = self.wrap(at + 1);
        }
        self.slots[at] = [tag_of(hash), a, b, c, d];
        self.len += 1;
    }

    #[inline]
    fn wrap(&self, at: usize) -> usize {
        at & self.slots.len().wrapping_sub(1)
    }
}

fn tag_of(hash: u64) -> u8 {
    ((hash >> 56) as u8).max(1)
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn it_finds_what_a_list_does_where_hashes_collide_and_probes_wrap_around() {
        assert_eq!(Places::default().find(7, |_| true), None);
        for room in 1..100 {
            let rng = &mut StdRng::seed_from_u64(room as u64);
            let (mut places, mut hashes) = (Places::with_room_for(room), Vec::new());
            for place in 0..room {
                let hash = [rng.random(), rng.random_range(0..4), u64::MAX - rng.random_range(0..4)][place % 3];
                let wanted = rng.random_range(0..=place);
                let asked = hashes.get(wanted).copied().unwrap_or(hash);
                let found = places.find(asked, |other| other as usize == wanted);
                assert_eq!(found, (wanted < place).then_some(wanted as u32), "room {room}");
                assert!(places.has_room());
                places.insert(hash, place as u32);
                hashes.push(hash);
            }
        }
    }
}
