//! What a shard keeps on disk, and the manifest that names all of it.
//!
//! Invariant: `MANIFEST` describes the shard exactly as it was at one log entry, and every file that it names was
//! synced before it. It is replaced by write, sync, rename, sync; a crash leaves the old one or the new one.

pub mod checkpoint;
pub mod dir;
pub mod file;
pub mod generation;
mod hide_files;
pub mod offspring;

use std::sync::Arc;

use lockstep_env::give_way;
use lockstep_model::{Blob, IndexId, Position, codec};
use serde::{Deserialize, Serialize};

use self::dir::{Dir, Lease, is_drawn};
use self::file::{FileEntry, Folder};
use self::generation::{Generation, GenerationFiles};
use crate::apply::requests::{Bucket, Records};
use crate::state::State;
use crate::{Mark, StorageError, StoredCodebook};

pub const MANIFEST: &str = "MANIFEST";
/// A chain of hide files that has grown this long starts again.
const HIDE_FILES: usize = 32;

/// Whether a shard could have made a file of this name.
pub fn is_replica_file(name: &str) -> bool {
    name == MANIFEST || is_drawn(name)
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    mark: Option<Mark>,
    state: State,
    generations: Vec<GenerationFiles>,
    hides: Vec<FileEntry>,
    requests: Vec<FileEntry>,
    codebooks: Vec<CodebookFile>,
}

#[derive(Clone, Serialize, Deserialize)]
struct CodebookFile {
    index: IndexId,
    epoch: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    piece: Option<u32>,
    file: FileEntry,
}

/// A manifest with its files open.
#[derive(Clone, Default)]
pub struct Durable {
    pub mark: Option<Mark>,
    pub state: State,
    /// Their hides run ahead of `state`, as they are shared with the live shard.
    pub generations: Vec<Generation>,
    hides: Vec<FileEntry>,
    requests: Vec<(FileEntry, Bucket)>,
    codebooks: Vec<CodebookFile>,
}

/// Why a manifest was not replaced.
pub enum CommitError {
    /// The old one stands.
    Before(StorageError),
    /// Either may be the one that survives a crash.
    InDoubt(StorageError),
}

impl Durable {
    /// The shard in `dir`; an empty one if `dir` is new.
    pub fn open_or_create(dir: &Arc<Dir>) -> Result<Self, StorageError> {
        let Folder { files, path } = dir.folder();
        files.create_dir(path).map_err(|error| StorageError::io(path, &error))?;
        // Every other file comes after the first manifest, so with one of them a missing manifest is damage.
        let is_used = dir.list()?.iter().any(|name| name == MANIFEST || is_drawn(name) && !name.ends_with(".manifest"));
        let durable = if is_used { Self::load(dir.folder(), Purpose::Serve)? } else { Self::default() };
        if is_used {
            // The process before may have died between its rename and its sync.
            dir.sync()?;
            durable.keep_files(dir);
        } else {
            durable.commit(dir).map_err(|(CommitError::Before(error) | CommitError::InDoubt(error))| error)?;
        }
        dir.remove_orphans()?;
        Ok(durable)
    }

    fn load(folder: Folder<'_>, purpose: Purpose) -> Result<Self, StorageError> {
        Self::decode(&folder.sealed_by_name(MANIFEST)?, folder, purpose)
    }

    /// Opens the files in `folder` that the manifest `blob` names.
    fn decode(blob: &Blob, folder: Folder<'_>, purpose: Purpose) -> Result<Self, StorageError> {
        let Manifest { mark, mut state, generations, hides, mut requests, codebooks } =
            codec::decode(blob.read(0..blob.len())?).map_err(|error| blob.corrupt(error.message))?;
        if purpose == Purpose::Restore {
            requests.clear();
        }
        // A manifest may come from a peer or a backup, and its names become paths.
        let files = generations.iter().flat_map(GenerationFiles::entries).chain(&hides).chain(&requests);
        if let Some(file) =
            files.chain(codebooks.iter().map(|codebook| &codebook.file)).find(|file| !is_drawn(&file.name))
        {
            return Err(blob.corrupt(format!("it names the file {:?}", file.name)).into());
        }

        let generations = generations.into_iter().map(|files| Generation::open(folder, files));
        let generations = generations.collect::<Result<Vec<_>, _>>()?;
        for file in &hides {
            hide_files::load(&folder.sealed(file)?, &generations, state.position)?;
        }
        let buckets = requests.into_iter().map(|file| Ok((file.clone(), Bucket::open(folder.sealed(&file)?)?)));
        let requests = buckets.collect::<Result<_, StorageError>>()?;
        for codebook in state.codebooks.iter_mut() {
            let stored = codebooks.iter().find(|stored| stored.is_of(codebook));
            let bytes = folder.sealed(&stored.ok_or_else(|| blob.corrupt("a codebook has no file"))?.file)?;
            let bytes = bytes.read(0..bytes.len())?;
            *codebook = StoredCodebook::new(codebook.index, codebook.epoch, codebook.piece, bytes);
        }
        Ok(Self { mark, state, generations, hides, requests, codebooks })
    }

    pub fn files(&self) -> impl Iterator<Item = &FileEntry> {
        let generations = self.generations.iter().flat_map(|generation| generation.files.entries());
        let requests = self.requests.iter().map(|(file, _)| file);
        generations.chain(&self.hides).chain(requests).chain(self.codebooks.iter().map(|codebook| &codebook.file))
    }

    pub fn buckets(&self) -> Vec<Bucket> {
        self.requests.iter().map(|(_, bucket)| bucket.clone()).collect()
    }

    /// Writes the hides that `previous` lacks.
    pub fn save_hides(&mut self, lease: &mut Lease, previous: &Self) -> Result<(), StorageError> {
        let was_saved = |generation: &Generation| {
            previous.generations.iter().any(|saved| saved.source.id() == generation.source.id())
        };
        let restart = self.hides.len() >= HIDE_FILES || !self.generations.iter().any(was_saved);
        if restart {
            self.hides.clear();
        }
        let generations = self.generations.iter().map(|generation| {
            (generation, if !restart && was_saved(generation) { previous.state.position } else { Position(0) })
        });
        self.hides.extend(hide_files::write(lease, generations, &self.state)?);
        Ok(())
    }

    /// Adds a bucket for `fresh`, and lets go of those that have expired.
    pub fn save_requests(&mut self, lease: &mut Lease, fresh: &[Arc<Records>]) -> Result<(), StorageError> {
        if !fresh.is_empty() {
            let (bytes, taken_in) = Bucket::encode(&self.buckets(), fresh, self.state.clock)?;
            let file = lease.write("requests", &bytes)?;
            let bucket = Bucket::open(lease.folder().sealed(&file)?)?;
            self.requests.truncate(self.requests.len() - taken_in);
            self.requests.push((file, bucket));
        }
        self.requests.retain(|(_, bucket)| !bucket.is_expired(self.state.clock));
        Ok(())
    }

    /// Leaves exactly one file for each codebook of the state.
    pub fn save_codebooks(&mut self, lease: &mut Lease) -> Result<(), StorageError> {
        self.codebooks.retain(|stored| self.state.codebooks.iter().any(|codebook| stored.is_of(codebook)));
        for codebook in self.state.codebooks.iter() {
            if !self.codebooks.iter().any(|stored| stored.is_of(codebook)) {
                let file = lease.write("codebook", codebook.bytes())?;
                self.codebooks.push(CodebookFile {
                    index: codebook.index,
                    epoch: codebook.epoch,
                    piece: codebook.piece,
                    file,
                });
            }
        }
        Ok(())
    }

    /// Makes this the shard's manifest, and removes the files that only the old one named.
    pub fn commit(&self, dir: &Arc<Dir>) -> Result<(), CommitError> {
        let Folder { files, path } = dir.folder();
        let mut lease = dir.lease();
        let draft = lease.write("manifest", &self.encode()).map_err(CommitError::Before)?;
        dir.sync().map_err(CommitError::Before)?;
        let target = path.join(MANIFEST);
        if let Err(error) = files.rename(&path.join(draft.name), &target).and_then(|()| files.sync_dir(path)) {
            dir.freeze();
            let (file, reason) = (target.display().to_string(), format!("it may not have been replaced: {error}"));
            return Err(CommitError::InDoubt(match StorageError::io(&target, &error) {
                exhausted @ StorageError::Exhausted { .. } => exhausted,
                _ => StorageError::Io { file, reason },
            }));
        }
        self.keep_files(dir);
        Ok(())
    }

    /// Opens every file afresh and checks every page, asking `proceed` between files. The files must be leased.
    pub fn scrub(
        &self,
        folder: Folder<'_>,
        proceed: impl Fn() -> Result<(), StorageError>,
    ) -> Result<(), StorageError> {
        for generation in &self.generations {
            proceed()?;
            Generation::open(folder, generation.files.clone())?.source.scrub()?;
        }
        let others = self.hides.iter().chain(self.requests.iter().map(|(file, _)| file));
        for file in others.chain(self.codebooks.iter().map(|codebook| &codebook.file)) {
            folder.sealed(file)?.scrub(give_way)?;
        }
        Ok(folder.sealed_by_name(MANIFEST)?.scrub(give_way)?)
    }

    fn keep_files(&self, dir: &Dir) {
        dir.keep(self.files().map(|file| file.name.clone()).collect());
    }

    fn encode(&self) -> Vec<u8> {
        codec::encode(&Manifest {
            mark: self.mark.clone(),
            state: self.state.clone(),
            generations: self.generations.iter().map(|generation| generation.files.clone()).collect(),
            hides: self.hides.clone(),
            requests: self.requests.iter().map(|(file, _)| file.clone()).collect(),
            codebooks: self.codebooks.clone(),
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Serve,
    /// Remembered requests are left out; their files need not be there.
    Restore,
}

impl CodebookFile {
    fn is_of(&self, codebook: &StoredCodebook) -> bool {
        (self.index, self.epoch, self.piece) == (codebook.index, codebook.epoch, codebook.piece)
    }
}
