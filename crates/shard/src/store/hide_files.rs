//! The hides of all generations, as a chain of files: one with all of them, then one for each flush since.

use bytes::Bytes;
use lockstep_model::{Blob, Corrupt, Position, codec};
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::generation::Generation;
use crate::source::hides::Hide;
use crate::state::State;

/// A position as a `u64`, then a row as a `u32`.
const HIDE_BYTES: usize = 12;

#[derive(Serialize, Deserialize)]
struct Section {
    /// The name of the generation's Arrow file.
    generation: String,
    /// Rows that no readable position shows, as a portable Roaring bitmap.
    settled: Bytes,
    recent: Bytes,
}

/// The hides up to `state` that each generation got after its given position; `None` if there are none.
pub fn encode<'a>(generations: impl Iterator<Item = (&'a Generation, Position)>, state: &State) -> Option<Vec<u8>> {
    let oldest = state.retention.oldest();
    let sections = generations.filter_map(|(generation, saved)| {
        let hides = &generation.source.hides;
        let settled = match saved {
            Position(0) => hides.bitmap(oldest),
            _ => hides.between(saved, oldest).iter().map(|hide| hide.row).collect(),
        };
        let recent = hides.between(saved.max(oldest), state.position);
        if settled.is_empty() && recent.is_empty() {
            return None;
        }
        let mut bitmap = Vec::with_capacity(settled.serialized_size());
        settled.serialize_into(&mut bitmap).expect("a vector takes any bytes");
        let recent =
            recent.iter().flat_map(|hide| hide.position.0.to_le_bytes().into_iter().chain(hide.row.to_le_bytes()));
        Some(Section {
            generation: generation.files.rows.name.clone(),
            settled: bitmap.into(),
            recent: recent.collect(),
        })
    });
    let sections: Vec<_> = sections.collect();
    (!sections.is_empty()).then(|| codec::encode(&sections))
}

/// Applies one file of the chain of a manifest at `latest`. It may speak of generations that are gone.
pub fn load(file: &Blob, generations: &[Generation], latest: Position) -> Result<(), Corrupt> {
    let sections: Vec<Section> =
        codec::decode(file.read(0..file.len())?).map_err(|error| file.corrupt(error.message))?;
    for section in sections {
        let Some(found) = generations.iter().find(|found| found.files.rows.name == section.generation) else {
            continue;
        };
        let settled =
            RoaringBitmap::deserialize_from(&section.settled[..]).map_err(|error| file.corrupt(error.to_string()))?;
        let recent = section.recent.as_chunks::<HIDE_BYTES>().0.iter().map(|bytes| Hide {
            position: Position(u64::from_le_bytes(bytes.as_chunks().0[0])),
            row: u32::from_le_bytes(bytes.as_chunks().0[2]),
        });
        if recent.clone().map(|hide| hide.row).chain(settled.max()).any(|row| row as usize >= found.source.rows()) {
            return Err(file.corrupt(format!("it hides a row that {} lacks", section.generation)));
        }
        let goes_back = recent.clone().next().is_some_and(|first| found.source.hides.counts(first.position).later > 0);
        if goes_back || !recent.clone().map(|hide| hide.position).chain([latest]).is_sorted() {
            return Err(file.corrupt(format!("its hides of {} are out of order", section.generation)));
        }
        found.source.hides.settle(&settled);
        found.source.hides.extend(recent);
    }
    Ok(())
}
