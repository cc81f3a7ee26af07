//! A hash of a shard's logical content, to compare replicas by.
//!
//! Invariant: it is a sum of one hash for each visible row and lasting tombstone, so their order and their
//! sources do not matter, and a column that a source does not store hashes as its NULLs would.

use lockstep_model::Column;
use lockstep_model::rows::hash_cell;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::Digest;
use crate::{Part, ReadError, Reader};

pub fn digest(reader: &Reader) -> Result<Digest, ReadError> {
    let table = reader.table();
    let sequence = table.sequence_column().map_or(&[][..], std::slice::from_ref);
    let rows = hash_parts(reader, reader.parts(), &table.columns)?;
    let tombstones = hash_parts(reader, &reader.lasting_tombstones()?, sequence)?;
    Ok(Digest { rows: reader.rows(), hash: rows.wrapping_sub(tombstones) })
}

fn hash_parts(reader: &Reader, parts: &[Part], columns: &[Column]) -> Result<u128, ReadError> {
    let mut sum = 0_u128;
    for part in parts {
        let source = part.source();
        for block in 0..source.blocks() {
            reader.check_cancelled()?;
            let range = source.block_rows(block);
            let versions = part.mask().rows_in(range.clone()).map(|row| Ok((row, source.version(row)?.0)));
            let mut hashes = versions.collect::<Result<Vec<_>, ReadError>>()?;
            if hashes.is_empty() {
                continue;
            }
            for column in columns {
                let Some(array) = source.stored_column(block, column.id)? else { continue };
                for (row, hash) in &mut hashes {
                    let seed = hash.rotate_left(32) ^ u64::from(column.id.0);
                    *hash = hash_cell(array, column.ty, (*row - range.start) as usize, seed).unwrap_or(*hash);
                }
            }
            for (row, hash) in hashes {
                sum = sum.wrapping_add(xxh3_128_with_seed(source.key(row)?, hash));
            }
        }
    }
    Ok(sum)
}
