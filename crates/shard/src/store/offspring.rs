//! Writes the directory of a shard that shares another's files.

use std::sync::Arc;

use lockstep_model::Corrupt;
use roaring::RoaringBitmap;

use super::dir::Dir;
use super::file::FileEntry;
use super::generation::{Generation, GenerationFiles};
use super::{CommitError, Durable};
use crate::state::State;
use crate::{Mark, Source, StorageError};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Offspring {
    /// It keeps the history and the remembered requests, and rewrites the shared generations when it can.
    Child,
    /// It keeps neither, and shares for as long as it can.
    Clone,
}

impl Durable {
    /// Makes `to` a shard in `state` that has these generations, less the rows that are `left_out` of each. The files
    /// in `from` must be leased.
    pub fn write_offspring(
        &self,
        from: &Dir,
        to: &Arc<Dir>,
        offspring: Offspring,
        state: State,
        mark: Mark,
        left_out: impl Fn(&Source) -> Result<RoaringBitmap, Corrupt>,
    ) -> Result<(), StorageError> {
        let link = |file: &FileEntry| {
            let source = from.folder().path.join(&file.name);
            let linked = from.folder().files.hard_link(&source, &to.folder().path.join(&file.name));
            linked.map_err(|error| StorageError::io(&source, &error))
        };
        let mut made = Self { mark: Some(mark), state, ..Self::default() };
        let (oldest, is_child) = (made.state.retention.oldest(), offspring == Offspring::Child);
        for Generation { files, source } in &self.generations {
            let left_out = left_out(source)?;
            if left_out.len() == source.rows() as u64 {
                continue;
            }
            files.entries().try_for_each(link)?;
            let has_foreign_rows = files.has_foreign_rows || is_child && !left_out.is_empty();
            let shared = Generation::open(to.folder(), GenerationFiles { has_foreign_rows, ..files.clone() })?;
            shared.source.hides.settle(&left_out);
            if is_child {
                shared.source.hides.settle(&source.hides.bitmap(oldest));
                shared.source.hides.extend(source.hides.between(oldest, made.state.position));
            }
            made.generations.push(shared);
        }
        if is_child {
            made.requests.clone_from(&self.requests);
        }
        let mut lease = to.lease();
        made.codebooks.clone_from(&self.codebooks);
        made.save_codebooks(&mut lease)?;
        let codebooks = made.codebooks.iter().map(|codebook| &codebook.file);
        made.requests.iter().map(|(file, _)| file).chain(codebooks).try_for_each(link)?;
        made.save_hides(&mut lease, &Self::default())?;
        made.commit(to).map_err(|(CommitError::Before(error) | CommitError::InDoubt(error))| error)
    }
}
