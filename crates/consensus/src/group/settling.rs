//! Lets reads pass a long entry, such as a delete of a million rows, while it is being applied.
//!
//! Nobody has been told of such an entry yet, so a read may come before it. It *settles* once the leader has applied it.
//! Any other entry settles once it is committed and all before it have settled. A read must show every settled entry.
//! A follower may finish a long entry first, and then holds its answer back until the leader has, or else a later
//! read could go back in time.
//!
//! Invariant: an entry that has settled stays so, under every later leader too.

use std::collections::VecDeque;
use std::ops::Range;

use crate::EntryKind;

/// What a leader has found among the entries that it has committed and not yet applied.
#[derive(Default)]
pub struct Unsettled {
    examined: u64,
    /// The indexes of long entries, ascending.
    long: VecDeque<u64>,
}

impl Unsettled {
    /// The last settled index. `kinds` gives the kind of each entry in a range, if they are at hand. Raft's own entries
    /// must count as urgent: a leader begins with one, which settles whatever its predecessors may have acknowledged.
    pub fn settled(
        &mut self,
        applied: u64,
        committed: u64,
        kinds: impl FnOnce(Range<u64>) -> Option<Vec<EntryKind>>,
    ) -> u64 {
        let new = self.examined.max(applied) + 1..committed + 1;
        if !new.is_empty() {
            self.examined = committed;
            for (index, kind) in new.clone().zip(kinds(new).unwrap_or_else(|| vec![EntryKind::Urgent])) {
                match kind {
                    EntryKind::Ordinary => {}
                    EntryKind::Long => self.long.push_back(index),
                    EntryKind::Urgent => self.long.clear(),
                }
            }
        }
        self.long.drain(..self.long.partition_point(|&index| index <= applied));
        self.long.front().map_or(committed, |first| committed.min(first - 1))
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;
    use EntryKind::{Long, Ordinary, Urgent};

    #[test]
    fn it_finds_what_a_scan_of_the_whole_log_does() {
        for seed in 0..200 {
            let rng = &mut StdRng::seed_from_u64(seed);
            let log = Vec::from_iter((0..100).map(|_| *[Ordinary, Ordinary, Long, Long, Urgent].choose(rng).unwrap()));
            let (mut unsettled, mut applied, mut committed) = (Unsettled::default(), 0, 0);
            while committed < 90 {
                committed += rng.random_range(0..6);
                applied = committed.min(applied + rng.random_range(0..5));
                let holds_up = |&index: &usize| log[index] == Long && !log[index..=committed].contains(&Urgent);
                let obvious = (applied + 1..=committed).find(holds_up).map_or(committed, |index| index - 1);
                let kinds = |range: Range<u64>| Some(log[range.start as usize..range.end as usize].to_vec());
                assert_eq!(unsettled.settled(applied as u64, committed as u64, kinds), obvious as u64, "seed {seed}");
            }
        }
    }

    #[test]
    fn entries_that_are_not_at_hand_settle_for_good() {
        let mut unsettled = Unsettled::default();
        assert_eq!(unsettled.settled(0, 2, |_| Some(vec![Ordinary, Long])), 1);
        assert_eq!(unsettled.settled(0, 4, |_| None), 4);
        assert_eq!(unsettled.settled(3, 5, |range| Some(range.map(|_| Long).collect())), 4);
    }
}
