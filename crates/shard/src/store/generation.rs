//! A source on disk: its Arrow file, its keys file, and a file for each side index.
//!
//! The keys file holds the encoded [`Keys`], a [`Layout`] in the codec, and the length of the former as a `u64`.

use std::sync::Arc;

use arrow_schema::ArrowError;
use lockstep_model::vectors::Form;
use lockstep_model::{Column, ColumnId, Corrupt, codec};
use serde::{Deserialize, Serialize};

use super::dir::Lease;
use super::file::{FIRST_FORMAT, FORMAT, FileEntry, Folder};
use crate::source::arrow_file::{ArrowFile, ArrowWriter};
use crate::source::gather::Gather;
use crate::source::keys::{Keys, word};
use crate::source::merge::Selection;
use crate::source::{Blocks, Family};
use crate::{AnySideIndex, SideKey, SideKind, Source, StorageError};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GenerationFiles {
    pub family: Family,
    pub rows: FileEntry,
    pub keys: FileEntry,
    pub sides: Vec<(SideKey, FileEntry)>,
    /// It was written before a split, and some of its rows now belong to other shards. They are hidden here.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_foreign_rows: bool,
}

/// What it takes to read the Arrow file.
#[derive(Serialize, Deserialize)]
struct Layout {
    columns: Vec<Column>,
    starts: Vec<u32>,
    checksums: Vec<u64>,
    /// The vector columns that have the packed form.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    packed: Vec<ColumnId>,
}

#[derive(Clone)]
pub struct Generation {
    pub files: GenerationFiles,
    pub source: Arc<Source>,
}

impl GenerationFiles {
    pub fn entries(&self) -> impl Iterator<Item = &FileEntry> {
        [&self.rows, &self.keys].into_iter().chain(self.sides.iter().map(|(_, file)| file))
    }
}

impl Generation {
    /// Writes the rows a block at a time, asking `proceed` before each. It has no side indexes and no hides yet.
    pub fn write(
        lease: &mut Lease,
        selection: &Selection<'_>,
        form: Form,
        block_rows: usize,
        proceed: impl Fn() -> Result<(), StorageError>,
    ) -> Result<Self, StorageError> {
        let family = selection.family();
        let packed = if form == Form::Packed { selection.columns_lacking_vectors()? } else { Vec::new() };
        let format = if packed.is_empty() { FIRST_FORMAT } else { FORMAT };
        let mut file = lease.create(if family == Family::Rows { "arrow" } else { "tombstones" })?;
        let path = file.path().to_owned();
        let failed = |error| match error {
            ArrowError::IoError(_, error) => StorageError::io(&path, &error),
            other => other.into(),
        };
        let mut writer = ArrowWriter::new(&mut file, &selection.columns, &packed, format).map_err(failed)?;
        let starts = Gather::new(selection.columns.clone(), form).cut_blocks(
            selection.rows(),
            block_rows,
            |gather, row| selection.cells(gather, row),
            |rows, block| {
                proceed()?;
                let versions = rows.map(|row| Ok(selection.version(row)?.0 as i64));
                writer.write(block, versions.collect::<Result<Vec<_>, Corrupt>>()?.into()).map_err(failed)
            },
        )?;
        writer.finish().map_err(failed)?;
        let (rows, checksums) = file.finish()?;

        let mut payload = selection.encode_keys()?;
        let keys_bytes = payload.len() as u64;
        codec::encode_into(&mut payload, &Layout { columns: selection.columns.clone(), starts, checksums, packed });
        payload.extend(keys_bytes.to_le_bytes());
        let keys = lease.create("keys")?.seal(&payload, format)?;
        Self::open(lease.folder(), GenerationFiles { family, rows, keys, sides: Vec::new(), has_foreign_rows: false })
    }

    pub fn open(folder: Folder<'_>, files: GenerationFiles) -> Result<Self, StorageError> {
        let payload = folder.sealed(&files.keys)?;
        let end = payload.len().saturating_sub(8);
        let keys_bytes = word(&payload.slice(end..payload.len())?, 0)? as usize;
        let keys = Keys::open(payload.slice(0..keys_bytes)?)?;
        let Layout { columns, starts, checksums, packed } =
            codec::decode(payload.read(keys_bytes..end)?).map_err(|error| payload.corrupt(error.message))?;
        if starts.first() != Some(&0) || starts.last() != Some(&(keys.rows() as u32)) || !starts.is_sorted() {
            return Err(payload.corrupt("its blocks do not cover its rows").into());
        }
        let rows = ArrowFile::open(folder.plain(&files.rows, &checksums)?, starts.len() - 1, &columns, &packed)?;
        let source = Source::new(files.family, columns, starts, Blocks::Mapped(rows), keys);
        for (key, file) in &files.sides {
            source.sides.put(*key, folder.sealed(file)?);
        }
        Ok(Self { files, source: Arc::new(source) })
    }

    pub fn has_side(&self, key: SideKey) -> bool {
        self.files.sides.iter().any(|(stored, _)| *stored == key) && self.source.sides.has(key)
    }

    pub fn lacks_any(&self, wanted: &[Box<dyn AnySideIndex>]) -> bool {
        self.files.family == Family::Rows && wanted.iter().any(|index| !self.has_side(index.side_key()))
    }

    /// Writes a side index, building it unless a read already has.
    pub fn build_side(&mut self, lease: &mut Lease, index: &dyn AnySideIndex) -> Result<(), StorageError> {
        let built = index.ensure(&self.source)?;
        self.write_side(lease, index.side_key(), built.read(0..built.len())?)
    }

    /// Writes a side index, which reads then take from its file.
    pub fn write_side(&mut self, lease: &mut Lease, key: SideKey, bytes: &[u8]) -> Result<(), StorageError> {
        let extension = match key.kind {
            SideKind::Zones => "zones",
            SideKind::Value => "values",
            SideKind::Versions => "versions",
            SideKind::Text => "text",
            SideKind::Codes => "codes",
        };
        let file = lease.write(extension, bytes)?;
        self.source.sides.put(key, lease.folder().sealed(&file)?);
        self.files.sides.retain(|(stored, _)| *stored != key);
        self.files.sides.push((key, file));
        Ok(())
    }
}
