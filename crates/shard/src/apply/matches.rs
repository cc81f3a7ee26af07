//! The current rows, staged or stored, that pass a filter.

use std::sync::Arc;

use lockstep_model::{Corrupt, RowMask};

use super::ascending;
use super::staging::Place;
use crate::Source;

/// It takes a bit for each row of the shard, however many match.
pub struct Matches(pub Vec<SourceMatches>);

pub struct SourceMatches {
    pub source: Arc<Source>,
    pub rows: RowMask,
    pub holds: Holds,
}

pub enum Holds {
    /// It is this one of the writer's sources.
    Stored(usize),
    /// It is a copy of staged rows, and this is the record of each.
    Staged(Arc<[usize]>),
}

impl SourceMatches {
    pub fn place(&self, row: u32) -> Place {
        match &self.holds {
            Holds::Stored(source) => Place::Stored { source: *source, row },
            Holds::Staged(records) => Place::Staged(records[row as usize]),
        }
    }
}

impl Matches {
    /// In an order that depends on the layout.
    pub fn places(&self) -> impl Iterator<Item = Place> {
        self.0.iter().flat_map(|matches| matches.rows.rows().map(|row| matches.place(row)))
    }

    /// With their keys, and in that order.
    pub fn by_key(&self) -> impl Iterator<Item = Result<(&[u8], Place), Corrupt>> {
        let lists = self
            .0
            .iter()
            .map(|matches| matches.rows.rows().map(move |row| Ok((matches.source.key(row)?, matches.place(row)))));
        ascending::merge(lists.collect())
    }
}
