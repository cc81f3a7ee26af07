//! The first matches in an `order_by` order, kept in a bounded heap.
//!
//! Blocks are visited by the best rank that their zone maps allow. The walk ends at the first block that
//! cannot beat the heap's last row, and leaves out those that lie wholly before a cursor.
//!
//! Invariant: a block that ties on the first sort key is still read, unless its keys lose as well.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use lockstep_filter::{Scalar, Zone};
use lockstep_model::{Corrupt, Key, Value};
use lockstep_text::Hit as Scored;

use super::field::{self, Field};
use super::selector::{Selected, Selector};
use super::zones::ZoneMaps;
use super::{Hit, ReplyBytes, SortKey};
use crate::ReadError;

/// For each part, the score of each match, by ascending row.
pub type Scores = [Vec<Scored>];

/// The first `limit` matches that come after `after`, in order. `limit` is not 0.
pub fn top(
    selector: &mut Selector<'_>,
    scores: Option<&Scores>,
    order: &[SortKey],
    after: Option<&Hit>,
    limit: usize,
) -> Result<Vec<Hit>, ReadError> {
    let reader = selector.reader;
    let fields = order.iter().map(|by| by.target.as_ref().map(|target| Field::new(reader.table(), target)).transpose());
    let fields = fields.collect::<Result<_, _>>()?;
    let mut top = Top { order, fields, after, limit, heap: BinaryHeap::new(), bytes: ReplyBytes::default() };
    for block in top.plan(selector)? {
        let source = reader.parts()[block.part].source();
        let rows = source.block_rows(block.number);
        if top.excludes(&block) {
            break;
        }
        let selected = selector.select(block.part, rows)?;
        top.offer(&selected, scores.map_or(&[], |scores| &scores[block.part]))?;
    }
    Ok(top.heap.into_sorted_vec().into_iter().map(|ranked| ranked.hit).collect())
}

struct Top<'a> {
    order: &'a [SortKey],
    /// One for each of `order`; `None` for the score.
    fields: Vec<Option<Field>>,
    after: Option<&'a Hit>,
    limit: usize,
    /// The worst is on top.
    heap: BinaryHeap<Ranked<'a>>,
    bytes: ReplyBytes,
}

struct Block<'a> {
    part: usize,
    number: usize,
    /// No row's first sort value comes before this one.
    best: Option<Value>,
    first_key: &'a [u8],
}

impl<'a> Top<'a> {
    /// The blocks that may hold a match after the cursor, most promising first.
    fn plan<'r>(&self, selector: &Selector<'r>) -> Result<Vec<Block<'r>>, ReadError> {
        let column = self.fields.first().and_then(Option::as_ref).map(|field| field.column.id);
        let mut blocks = Vec::new();
        for (part, source) in selector.reader.parts().iter().map(|part| part.source()).enumerate() {
            let zones = if column.is_some() { selector.shortcuts.open(source, &ZoneMaps)? } else { None };
            for number in selector.blocks(part) {
                let zone = zones.as_ref().zip(column).and_then(|(zones, column)| zones.zone(number, column));
                let (best, worst) = zone.map_or((None, None), |zone| self.ends(zone));
                let rows = source.block_rows(number);
                if !self.is_behind(worst, source.key(rows.end - 1)?) {
                    blocks.push(Block { part, number, best: best.cloned(), first_key: source.key(rows.start)? });
                }
            }
        }
        blocks.sort_unstable_by(|a, b| {
            let by_rank = match (&a.best, &b.best) {
                (Some(a), Some(b)) => self.cmp_first(a, b),
                (a, b) => a.is_some().cmp(&b.is_some()),
            };
            by_rank.then_with(|| a.first_key.cmp(b.first_key))
        });
        Ok(blocks)
    }

    /// Bounds on the first and the last of a block's values, in the direction of the sort.
    fn ends<'z>(&self, zone: Zone<'z>) -> (Option<&'z Value>, Option<&'z Value>) {
        let (best, worst) = if self.order[0].descending { (zone.max, zone.min) } else { (zone.min, zone.max) };
        (
            if zone.has_values { best } else { Some(&Value::Null) },
            if zone.has_nulls { Some(&Value::Null) } else { worst },
        )
    }

    fn cmp_first(&self, a: &Value, b: &Value) -> Ordering {
        a.cmp_directed(b, self.order[0].descending)
    }

    /// How a bound on a block's first sort value and on its keys compares with a hit; a tie if that leaves it open.
    fn cmp_bound(&self, rank: Option<&Value>, key: &[u8], hit: &Hit) -> Ordering {
        let Some((rank, other)) = rank.zip(hit.rank.first()) else { return Ordering::Equal };
        let by_key = if self.order.len() == 1 { key.cmp(&hit.key.0) } else { Ordering::Equal };
        self.cmp_first(rank, other).then(by_key)
    }

    fn is_behind(&self, worst: Option<&Value>, last_key: &[u8]) -> bool {
        self.after.is_some_and(|after| self.cmp_bound(worst, last_key, after).is_lt())
    }

    fn excludes(&self, block: &Block<'_>) -> bool {
        self.last().is_some_and(|last| self.cmp_bound(block.best.as_ref(), block.first_key, last).is_gt())
    }

    /// The hit that a row must beat, once the heap is full.
    fn last(&self) -> Option<&Hit> {
        self.heap.peek().filter(|_| self.heap.len() >= self.limit).map(|ranked| &ranked.hit)
    }

    fn offer(&mut self, selected: &Selected<'_>, scores: &[Scored]) -> Result<(), ReadError> {
        let (source, block) = (selected.source, selected.block);
        let opened = self.fields.iter().map(|field| field.as_ref().map(|field| field.open(source, block)).transpose());
        let fields = opened.collect::<Result<Vec<_>, _>>()?;
        let mut places: Vec<u32> = selected.places.rows().collect();
        // Values often follow the key, and meeting the best first spares the heap all the others.
        if self.order.first().is_some_and(|by| by.descending) {
            places.reverse();
        }
        for place in places {
            let row = selected.row(place);
            let score =
                || scores.binary_search_by_key(&row, |scored| scored.row).ok().map(|at| scores[at].score.into());
            let rank = || {
                fields.iter().map(|field| match field {
                    Some(field) => field.get(place as usize),
                    None => score().map_or(Scalar::Null, Scalar::Float),
                })
            };
            let versus = |hit: &Hit| -> Result<Ordering, Corrupt> {
                let pairs = rank().zip(&hit.rank).zip(self.order);
                let mut orderings = pairs.map(|((value, other), by)| field::cmp_directed(&value, other, by.descending));
                orderings.find(|ordering| ordering.is_ne()).map_or_else(|| Ok(source.key(row)?.cmp(&hit.key.0)), Ok)
            };
            if self.last().map(versus).transpose()?.is_some_and(Ordering::is_gt)
                || self.after.map(versus).transpose()?.is_some_and(Ordering::is_le)
            {
                continue;
            }
            let hit = Hit {
                key: Key(source.key(row)?.to_vec()),
                rank: rank().map(field::to_value).collect(),
                score: score(),
            };
            if self.heap.len() >= self.limit {
                self.bytes.remove(self.heap.pop().map_or(0, |beaten| field::bytes_of(&beaten.hit.rank)));
            }
            self.bytes.add(field::bytes_of(&hit.rank), "order_by values")?;
            self.heap.push(Ranked { hit, order: self.order });
        }
        Ok(())
    }
}

struct Ranked<'a> {
    hit: Hit,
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
