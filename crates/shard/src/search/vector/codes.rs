//! The side index that holds a source's vector codes under one codebook.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use lockstep_env::give_way;
use lockstep_model::{Blob, ColumnId, Corrupt, IndexId, Position, RowMask};
use lockstep_vector::{Codebook, Codes};

use super::thinning::OpenCodes;
use super::{VectorIndex, visit_vectors};
use crate::source::Family;
use crate::{AnySideIndex, DROPPED, MergeInput, ReadError, SideIndex, SideKey, SideKind, Source, StoredCodebook, View};

/// How far encoding may lag behind apply, in a shard that is being searched. A search must first catch up on that.
const MOST_UNENCODED_BYTES: usize = if cfg!(test) { 64 << 10 } else { 4 << 20 };

pub(super) struct CodesIndex {
    stored: Arc<StoredCodebook>,
    column: ColumnId,
    dimensions: usize,
}

/// Codes for each active codebook, and for each staged one, so that they are ready when it is switched on.
pub(crate) fn side_indexes(view: &View) -> Vec<Box<dyn AnySideIndex>> {
    let Some(table) = view.table() else { return Vec::new() };
    let mut wanted = Vec::<Box<dyn AnySideIndex>>::new();
    for id in table.indexes.iter().map(|index| index.id) {
        for stored in [view.active_codebook(id), view.staged_codebook(id)].into_iter().flatten() {
            if let Ok(index) = VectorIndex::of(table, id) {
                wanted.push(Box::new(CodesIndex::new(stored, &index)));
            }
        }
    }
    wanted
}

/// Encodes the runs that were written after `earlier`, if the background is too far behind. A flood of writes is then
/// slowed to the speed of encoding, where it would otherwise make the next search wait for seconds.
pub(crate) fn keep_up(view: &View, earlier: Position) {
    let Some(table) = view.table() else { return };
    let codebooks = table.indexes.iter().filter_map(|index| view.active_codebook(index.id));
    for stored in codebooks.filter(|stored| stored.is_searched.load(Relaxed)) {
        let Ok(index) = VectorIndex::of(table, stored.index).map(|index| CodesIndex::new(stored, &index)) else {
            continue;
        };
        let runs = view.sources.iter().filter(|source| source.family == Family::Rows && source.is_run());
        let unencoded = runs.filter(|run| run.stores(index.column) && !run.sides.has(index.key()));
        if unencoded.clone().map(|run| run.bytes()).sum::<usize>() > MOST_UNENCODED_BYTES {
            // Codes are a cache, and whoever needs these next will meet the same failure.
            unencoded.filter(|run| *run.keys.versions().start() > earlier).for_each(|run| drop(index.ensure(run)));
        }
    }
}

/// Whether every generation has its codes for this epoch. Runs are small enough to encode on demand.
pub fn is_encoded(view: &View, index: IndexId, epoch: u64) -> bool {
    let mut generations = view.sources.iter().filter(|source| source.family == Family::Rows && !source.is_run());
    generations.all(|source| source.sides.has(side_key(index, epoch)))
}

fn side_key(index: IndexId, epoch: u64) -> SideKey {
    SideKey { kind: SideKind::Codes, index, variant: epoch }
}

impl CodesIndex {
    pub fn new(stored: &Arc<StoredCodebook>, index: &VectorIndex) -> Self {
        Self { stored: stored.clone(), column: index.column, dimensions: index.dimensions }
    }

    pub fn note_search(&self) {
        self.stored.is_searched.store(true, Relaxed);
    }

    pub fn codebook(&self) -> Result<&Codebook, Corrupt> {
        let reason = match self.stored.parsed() {
            Ok(codebook) if codebook.dimensions() == self.dimensions => return Ok(codebook),
            Err(error) => error.to_string(),
            Ok(_) => "it does not fit its column".to_owned(),
        };
        Err(Corrupt { file: format!("{:?}", self.stored), reason })
    }
}

impl SideIndex for CodesIndex {
    type Open = OpenCodes;

    fn key(&self) -> SideKey {
        side_key(self.stored.index, self.stored.epoch)
    }

    fn build(&self, source: &Source) -> Result<Vec<u8>, ReadError> {
        let (mut encoder, every_row) = (self.codebook()?.encoder(), RowMask::all(source.rows()));
        for block in 0..source.blocks() {
            visit_vectors(source, self.column, block, &every_row, |row, vector| {
                give_way();
                encoder.push(row, &vector.widened());
            })?;
        }
        Ok(encoder.finish())
    }

    fn merge(&self, inputs: &[MergeInput<'_, OpenCodes>], _output: &Source) -> Result<Vec<u8>, ReadError> {
        let codes: Vec<&Codes> = inputs.iter().map(|input| &input.index.all).collect();
        let new_row =
            |input: usize, row: u32| inputs[input].mapping.get(row as usize).copied().filter(|&row| row != DROPPED);
        Ok(Codes::merge(&codes, &new_row)?)
    }

    fn open(&self, blob: Blob) -> Result<OpenCodes, Corrupt> {
        self.codebook()?.open_codes(blob).map(OpenCodes::new)
    }
}
