//! Changes a shard's files and mends their checksums, so that the change reaches the decoders behind them.

use std::collections::BTreeMap;

use lockstep_model::page_checksums;
use xxhash_rust::xxh3::xxh3_64;

const TRAILER_BYTES: usize = 24;

/// The content of each file, by name.
pub type Files = BTreeMap<String, Vec<u8>>;

/// `edit` gets the file without its trailer.
pub fn forge(files: &mut Files, name: &str, edit: &dyn Fn(&mut [u8])) {
    let bytes = files.get_mut(name).unwrap();
    let replaced: Vec<_> = if name.ends_with(".arrow") || name.ends_with(".tombstones") {
        let before = page_checksums(bytes);
        edit(bytes);
        before.into_iter().zip(page_checksums(bytes)).collect()
    } else {
        let length = u64::from_le_bytes(bytes[bytes.len() - TRAILER_BYTES..].as_chunks().0[0]);
        let (payload, tail) = bytes.split_at_mut(length as usize);
        edit(payload);
        for (stored, checksum) in tail.as_chunks_mut().0.iter_mut().zip(page_checksums(payload)) {
            *stored = checksum.to_le_bytes();
        }
        let (covered, stored) = tail.split_last_chunk_mut().unwrap();
        let checksum = xxh3_64(covered);
        vec![(u64::from_le_bytes(std::mem::replace(stored, checksum.to_le_bytes())), checksum)]
    };
    for (old, new) in replaced.into_iter().filter(|(old, new)| old != new) {
        replace_reference(files, old, new);
    }
}

/// Keys files and the manifest hold other files' checksums, in MessagePack and so big-endian.
fn replace_reference(files: &mut Files, old: u64, new: u64) {
    let mut holders = files.iter().filter(|(name, _)| name.ends_with(".keys") || *name == "MANIFEST");
    let found = holders.find_map(|(name, bytes)| {
        Some((name.clone(), bytes.array_windows().position(|window| *window == old.to_be_bytes())?))
    });
    if let Some((name, place)) = found {
        forge(files, &name, &|bytes| bytes[place..][..8].copy_from_slice(&new.to_be_bytes()));
    }
}
