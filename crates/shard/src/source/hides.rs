//! Which rows of a source are hidden, and since when: the one part of a source that changes.
//!
//! Invariant: hides are only appended, in position order, and before the view of their position is published. So
//! every view shares them, publishing copies nothing, and what they say of a published position never changes.

use std::ops::Range;
use std::sync::Arc;

use lockstep_model::{Position, RowMask};
use parking_lot::{Mutex, RwLock};
use roaring::RoaringBitmap;

/// Up to this many later hides are searched for a row; beyond it, a mask is quicker.
const SHORT_TAIL: usize = 256;
const PIECE_HIDES: usize = if cfg!(test) { 5 } else { 1 << 16 };

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hide {
    /// The first position at which the row is not visible.
    pub position: Position,
    pub row: u32,
}

pub struct Hides {
    rows: usize,
    log: RwLock<Log>,
    /// The furthest mask that was asked for, then the last earlier one.
    masks: Mutex<[Option<CachedMask>; 2]>,
}

#[derive(Default)]
struct Log {
    /// Every hidden row.
    bitmap: RoaringBitmap,
    /// How many were hidden at every readable position when the source was opened, and so are not in `recent`.
    settled: usize,
    /// The other rows, in the order in which they were hidden.
    recent: Vec<u32>,
    /// Each position that hid some, and where its rows start in `recent`. One entry may hide millions, which stay for
    /// as long as the history does, so a row does not carry its own position.
    positions: Vec<Position>,
    starts: Vec<u32>,
}

#[derive(Clone)]
struct CachedMask {
    recent: usize,
    mask: Arc<RowMask>,
}

/// The hides of a source, as of one position.
pub struct Counts {
    pub hidden: usize,
    /// The part of `hidden` that has a recorded position.
    pub recent: usize,
    /// Those that come after the position.
    pub later: usize,
}

impl Log {
    fn positions_by(&self, position: Position) -> usize {
        match self.positions.last() {
            Some(&last) if last > position => self.positions.partition_point(|&other| other <= position),
            _ => self.positions.len(),
        }
    }

    fn start_of(&self, number: usize) -> usize {
        self.starts.get(number).map_or(self.recent.len(), |&start| start as usize)
    }

    fn recent_by(&self, position: Position) -> usize {
        self.start_of(self.positions_by(position))
    }

    /// Those at these places of `recent`.
    fn hides(&self, places: Range<usize>) -> Vec<Hide> {
        let mut started = self.starts.partition_point(|&start| start as usize <= places.start);
        let hide = |place: usize| {
            started += usize::from(self.start_of(started) == place);
            Hide { position: self.positions[started - 1], row: self.recent[place] }
        };
        places.map(hide).collect()
    }
}

impl Hides {
    pub fn new(rows: usize) -> Self {
        Self { rows, log: RwLock::default(), masks: Mutex::default() }
    }

    /// Hides rows at every position. Only for a source that nobody reads yet.
    pub fn settle(&self, rows: &RoaringBitmap) {
        let mut log = self.log.write();
        log.bitmap |= rows;
        log.settled = log.bitmap.len() as usize - log.recent.len();
    }

    /// `hides` are in position order, and none is before one that is already here.
    pub fn extend(&self, hides: impl IntoIterator<Item = Hide>) {
        let mut log = self.log.write();
        for hide in hides {
            debug_assert!(log.positions.last().is_none_or(|&last| last <= hide.position));
            if log.bitmap.insert(hide.row) {
                if log.positions.last() != Some(&hide.position) {
                    let start = log.recent.len() as u32;
                    log.positions.push(hide.position);
                    log.starts.push(start);
                }
                log.recent.push(hide.row);
            }
        }
    }

    pub fn counts(&self, position: Position) -> Counts {
        let log = self.log.read();
        let recent = log.recent_by(position);
        Counts { hidden: log.settled + recent, recent, later: log.recent.len() - recent }
    }

    pub fn is_hidden(&self, row: u32, position: Position) -> bool {
        let log = self.log.read();
        if !log.bitmap.contains(row) {
            return false;
        }
        let recent = log.recent_by(position);
        if log.recent.len() - recent <= SHORT_TAIL {
            return !log.recent[recent..].contains(&row);
        }
        drop(log);
        !self.mask(recent).contains(row)
    }

    /// The hides after `early` and by `late`, in position order.
    pub fn between(&self, early: Position, late: Position) -> Vec<Hide> {
        let log = self.log.read();
        log.hides(log.recent_by(early)..log.recent_by(late))
    }

    /// The same a piece at a time, for a caller that need not hold millions at once.
    pub fn pieces_between(&self, early: Position, late: Position) -> impl ExactSizeIterator<Item = Vec<Hide>> {
        let [start, end] = [early, late].map(|position| self.log.read().recent_by(position));
        (start..end).step_by(PIECE_HIDES).map(move |first| self.log.read().hides(first..end.min(first + PIECE_HIDES)))
    }

    /// The rows hidden by `position`.
    pub fn bitmap(&self, position: Position) -> RoaringBitmap {
        let log = self.log.read();
        let mut bitmap = log.bitmap.clone();
        for &row in &log.recent[log.recent_by(position)..] {
            bitmap.remove(row);
        }
        bitmap
    }

    /// The rows that are left after the first `recent` hides, whenever they were written.
    pub fn mask(&self, recent: usize) -> Arc<RowMask> {
        let mut masks = self.masks.lock();
        let [furthest, earlier] = &mut *masks;
        let log = self.log.read();
        let furthest = furthest.get_or_insert_with(|| {
            let mut mask = RowMask::all(self.rows);
            log.bitmap.iter().for_each(|row| mask.remove(row));
            CachedMask { recent: log.recent.len(), mask: Arc::new(mask) }
        });
        let cached = match earlier {
            _ if recent >= furthest.recent => furthest,
            Some(earlier) if earlier.recent.abs_diff(recent) < furthest.recent - recent => earlier,
            _ => earlier.insert(furthest.clone()),
        };
        if cached.recent != recent {
            let mask = Arc::make_mut(&mut cached.mask);
            log.recent.get(cached.recent..recent).unwrap_or_default().iter().for_each(|&row| mask.remove(row));
            log.recent.get(recent..cached.recent).unwrap_or_default().iter().for_each(|&row| mask.insert(row));
            cached.recent = recent;
        }
        cached.mask.clone()
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn masks_and_lookups_equal_a_list_of_positions() {
        for seed in 0..8 {
            let mut rng = StdRng::seed_from_u64(seed);
            let (hides, mut hidden_at) = (Hides::new(700), vec![u64::MAX; 700]);
            for now in 1..120 {
                for row in (0..8).map(|_| rng.random_range(0..700)) {
                    hidden_at[row] = hidden_at[row].min(now);
                    hides.extend([Hide { position: Position(now), row: row as u32 }]);
                }
                let at = if rng.random() { now } else { rng.random_range(0..now) };
                let obvious = RowMask::from_rows(700, (0..700).filter(|&row| hidden_at[row as usize] > at));
                let mut later = hides.between(Position(at), Position(now));
                assert_eq!(later, Vec::from_iter(hides.pieces_between(Position(at), Position(now)).flatten()));
                later.sort_unstable_by_key(|hide| hide.row);
                let all = (0..).zip(&hidden_at).map(|(row, &at)| Hide { position: Position(at), row });
                assert_eq!(later, Vec::from_iter(all.filter(|hide| (at + 1..=now).contains(&hide.position.0))));
                let counts = hides.counts(Position(at));
                assert_eq!(*hides.mask(counts.recent), obvious, "seed {seed}");
                assert_eq!(700 - counts.hidden, obvious.count(), "seed {seed}");
                assert!((0..700).step_by(9).all(|row| hides.is_hidden(row, Position(at)) != obvious.contains(row)));
            }
        }
    }
}
