//! The hides of all generations, as a chain of files: one with all of them, then one for each flush since.

use std::io::Write;

use bytes::Bytes;
use lockstep_model::{Blob, Corrupt, Position, codec};
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::dir::Lease;
use super::file::{FIRST_FORMAT, FileEntry};
use super::generation::Generation;
use crate::StorageError;
use crate::source::hides::Hide;
use crate::state::State;

/// A position as a `u64`, then a row as a `u32`.
const HIDE_BYTES: usize = 12;
/// In MessagePack, it starts a list, whose length follows as a big-endian `u32`.
const LIST_MARKER: u8 = 0xdd;

/// A file is a list of these. A generation may have several, in position order.
#[derive(Serialize, Deserialize)]
struct Section {
    /// The name of the generation's Arrow file.
    generation: String,
    /// Rows that no readable position shows, as a portable Roaring bitmap.
    settled: Bytes,
    recent: Bytes,
}

/// Writes the hides up to `state` that each generation got after its given position, if there are any. The history may
/// hold millions, so only one section is in memory at a time.
pub fn write<'a>(
    lease: &mut Lease,
    generations: impl Iterator<Item = (&'a Generation, Position)>,
    state: &State,
) -> Result<Option<FileEntry>, StorageError> {
    let (oldest, mut all, mut sections) = (state.retention.oldest(), Vec::new(), 0);
    for (generation, saved) in generations {
        let hides = &generation.source.hides;
        let settled = match saved {
            Position(0) => hides.bitmap(oldest),
            _ => hides.pieces_between(saved, oldest).flatten().map(|hide| hide.row).collect(),
        };
        let recent = hides.pieces_between(saved.max(oldest), state.position);
        let count = recent.len().max(usize::from(!settled.is_empty()));
        sections += count as u32;
        all.push((generation, settled, recent, count));
    }
    if sections == 0 {
        return Ok(None);
    }
    let mut file = lease.create("hides")?;
    let mut put = |bytes: &[u8]| file.write_all(bytes).map_err(|error| StorageError::io(file.path(), &error));
    put(&[&[LIST_MARKER][..], &sections.to_be_bytes()].concat())?;
    for (generation, mut settled, mut recent, count) in all {
        for _ in 0..count {
            let section = Section::new(generation, &std::mem::take(&mut settled), &recent.next().unwrap_or_default());
            put(&codec::encode(&section))?;
        }
    }
    file.seal(&[], FIRST_FORMAT).map(Some)
}

impl Section {
    fn new(generation: &Generation, settled: &RoaringBitmap, recent: &[Hide]) -> Self {
        let mut bitmap = Vec::with_capacity(settled.serialized_size());
        settled.serialize_into(&mut bitmap).expect("a vector takes any bytes");
        let recent =
            recent.iter().flat_map(|hide| hide.position.0.to_le_bytes().into_iter().chain(hide.row.to_le_bytes()));
        Self { generation: generation.files.rows.name.clone(), settled: bitmap.into(), recent: recent.collect() }
    }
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
