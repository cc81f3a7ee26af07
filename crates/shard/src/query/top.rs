//! The first matches in any order but the key's or a text query's own.
//!
//! Blocks are visited by the best rank that their zone maps allow. The walk ends at the first block that
//! cannot beat the last of the best so far, and leaves out those that lie wholly before a cursor.
//!
//! Invariant: a block that ties on the first sort key is still read, unless its keys lose as well.

use std::cmp::Ordering;

use lockstep_filter::{Rank, Ranks, Scalar, Zone};
use lockstep_model::{Corrupt, Key, Value};
use lockstep_text::Hit as Scored;

use super::best::Best;
use super::field::{self, Field};
use super::selector::{Selected, Selector};
use super::zones::ZoneMaps;
use super::{Hit, Operand, ReplyBytes, Search, SortKey};
use crate::ReadError;

/// For each part, the score of each match, by ascending row.
pub type Scores = [Vec<Scored>];

/// The request's page and one more hit, in order.
pub fn top(selector: &mut Selector<'_>, scores: Option<&Scores>, request: &Search) -> Result<Vec<Hit>, ReadError> {
    let (reader, Search { order, collapse, .. }) = (selector.reader, request);
    let field = |operand: Option<&Operand>| operand.map(|operand| Field::new(reader.table(), operand)).transpose();
    let ranked_by = order.iter().map(|by| by.target.as_ref()).chain(collapse.iter().map(|collapse| Some(&collapse.by)));
    let mut top = Top {
        order,
        fields: ranked_by.map(field).collect::<Result<_, _>>()?,
        score: field(request.score.as_ref())?,
        after: request.after.as_ref(),
        best: Best::new(
            order,
            request.lookahead(),
            collapse.as_ref().map(|collapse| collapse.rows),
            ReplyBytes::of(reader),
        ),
    };
    for block in top.plan(selector)? {
        let source = reader.parts()[block.part].source();
        let rows = source.block_rows(block.number);
        if top.excludes(&block) {
            break;
        }
        let selected = selector.select(block.part, rows)?;
        top.offer(&selected, scores.map_or(&[], |scores| &scores[block.part]))?;
    }
    Ok(top.best.into_sorted())
}

struct Top<'a> {
    order: &'a [SortKey],
    /// One for each value of a hit's rank; `None` for the score.
    fields: Vec<Option<Field>>,
    score: Option<Field>,
    after: Option<&'a Hit>,
    best: Best<'a>,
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
        let column = self.order.first().and_then(|_| self.fields[0].as_ref()?.stored_in());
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
        if self.order.is_empty() {
            return key.cmp(&hit.key.0);
        }
        let Some((rank, other)) = rank.zip(hit.rank.first()) else { return Ordering::Equal };
        let by_key = if self.order.len() == 1 { key.cmp(&hit.key.0) } else { Ordering::Equal };
        self.cmp_first(rank, other).then(by_key)
    }

    fn is_behind(&self, worst: Option<&Value>, last_key: &[u8]) -> bool {
        self.after.is_some_and(|after| self.cmp_bound(worst, last_key, after).is_lt())
    }

    fn excludes(&self, block: &Block<'_>) -> bool {
        self.best.last().is_some_and(|last| self.cmp_bound(block.best.as_ref(), block.first_key, last).is_gt())
    }

    fn offer(&mut self, selected: &Selected<'_>, scores: &[Scored]) -> Result<(), ReadError> {
        let (source, block) = (selected.source, selected.block);
        let opened = self.fields.iter().map(|field| field.as_ref().map(|field| field.open(source, block)).transpose());
        let fields = opened.collect::<Result<Vec<_>, _>>()?;
        let score = self.score.as_ref().map(|score| score.open(source, block)).transpose()?;
        let mut places: Vec<u32> = selected.places.rows().collect();
        // Values often follow the key, and meeting the best first spares copying all the others.
        if self.order.first().is_some_and(|by| by.descending) {
            places.reverse();
        }
        for place in places {
            let row = selected.row(place);
            let found = scores.binary_search_by_key(&row, |scored| scored.row).ok();
            let mut ranks = Ranks::NONE.with(Rank::Score, found.map(|at| scores[at].score.into()));
            if let Some(score) = &score {
                ranks = ranks.with(Rank::Score, score.get(place as usize, &ranks).as_float());
            }
            let rank = || {
                fields.iter().map(|field| match field {
                    Some(field) => field.get(place as usize, &ranks),
                    None => ranks.get(Rank::Score).map_or(Scalar::Null, Scalar::Float),
                })
            };
            let versus = |hit: &Hit| -> Result<Ordering, Corrupt> {
                let pairs = rank().zip(&hit.rank).zip(self.order);
                let mut orderings = pairs.map(|((value, other), by)| field::cmp_directed(&value, other, by.descending));
                orderings.find(|ordering| ordering.is_ne()).map_or_else(|| Ok(source.key(row)?.cmp(&hit.key.0)), Ok)
            };
            if self.best.last().map(versus).transpose()?.is_some_and(Ordering::is_gt)
                || self.after.map(versus).transpose()?.is_some_and(Ordering::is_le)
            {
                continue;
            }
            let (key, rank) = (Key(source.key(row)?.to_vec()), rank().map(field::to_value).collect());
            self.best.offer(Hit { key, rank, score: ranks.get(Rank::Score) })?;
        }
        Ok(())
    }
}
