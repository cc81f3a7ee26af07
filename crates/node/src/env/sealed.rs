//! Small records that are written whole: a magic word, a format version, a checksum, and the record.
//!
//! The format version is the feature level at which the record was made, so a cluster that is part way through an
//! upgrade writes what its older build reads.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use lockstep_env::files::FileSystem;
use lockstep_model::{Corrupt, Error, FeatureLevel, Result, codec};
use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_64;

use super::files::{io_error, sync_parent};

const MAGIC: &[u8; 8] = b"LOCKSTEP";
const NEWEST_FORMAT: u32 = FeatureLevel::NEWEST.0;

pub fn encode(record: &impl Serialize, level: FeatureLevel) -> Vec<u8> {
    let body = codec::encode(record);
    [MAGIC.as_slice(), &level.0.to_le_bytes(), &xxh3_64(&body).to_le_bytes(), &body].concat()
}

pub fn decode<T: DeserializeOwned>(file: &str, bytes: &[u8]) -> Result<T> {
    match unseal(bytes) {
        Ok(body) => codec::decode(body).map_err(|error| error.at(file)),
        Err(Flaw::Damage(reason)) => Err(Corrupt { file: file.to_owned(), reason: reason.to_owned() }.into()),
        Err(Flaw::Format(format)) => Err(Error::internal(format!(
            "{file} has format {format}, and this build reads up to format {NEWEST_FORMAT}: it is from a newer build, or damaged"
        ))),
    }
}

enum Flaw {
    Damage(&'static str),
    Format(u32),
}

fn unseal(bytes: &[u8]) -> Result<&[u8], Flaw> {
    let rest = bytes.strip_prefix(MAGIC).ok_or(Flaw::Damage("it does not start as Lockstep's files do"))?;
    let (format, rest) = rest.split_first_chunk().ok_or(Flaw::Damage("it is cut short"))?;
    match (u32::from_le_bytes(*format), rest.split_first_chunk()) {
        (1..=NEWEST_FORMAT, Some((checksum, body))) if u64::from_le_bytes(*checksum) == xxh3_64(body) => Ok(body),
        (1..=NEWEST_FORMAT, _) => Err(Flaw::Damage("its checksum does not match")),
        (format, _) => Err(Flaw::Format(format)),
    }
}

/// Whether the file is certainly missing or damaged, and not merely unreadable or of another format.
pub fn is_lost(files: &dyn FileSystem, path: &Path) -> bool {
    match files.read(path) {
        Ok(bytes) => matches!(unseal(&bytes), Err(Flaw::Damage(_))),
        Err(error) => error.kind() == ErrorKind::NotFound,
    }
}

/// `None` if there is no such file.
pub fn read<T: DeserializeOwned>(files: &dyn FileSystem, path: &Path) -> Result<Option<T>> {
    match files.read(path) {
        Ok(bytes) => decode(&path.display().to_string(), &bytes).map(Some),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(io_error(path, &error)),
    }
}

/// Where the file's next contents are written, before they take its name.
pub fn draft_path(path: &Path) -> PathBuf {
    path.with_extension("next")
}

/// Whether the file is somebody else's. One of ours that a crash tore still starts as ours do, up to where its zeros begin.
pub fn is_foreign(files: &dyn FileSystem, path: &Path) -> bool {
    let differs = |(byte, expected): (&u8, &u8)| byte != expected && *byte != 0;
    files.read(path).is_ok_and(|bytes| bytes.iter().zip(MAGIC).any(differs))
}

/// Replaces the file atomically and durably.
pub fn write(files: &dyn FileSystem, path: &Path, record: &impl Serialize, level: FeatureLevel) -> Result<()> {
    let next = draft_path(path);
    let replace = || {
        let mut file = files.create(&next)?;
        file.write_all(&encode(record, level))?;
        file.sync()?;
        files.rename(&next, path)
    };
    replace().map_err(|error| io_error(path, &error))?;
    sync_parent(files, path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flipped_bit_and_every_cut_is_noticed() {
        let bytes = encode(&"a record", FeatureLevel::NEWEST);
        assert_eq!(decode::<String>("file", &bytes).unwrap(), "a record");
        for place in 0..bytes.len() {
            assert!(decode::<String>("file", &bytes[..place]).is_err());
            for bit in 0..8 {
                let mut flipped = bytes.clone();
                flipped[place] ^= 1 << bit;
                assert!(decode::<String>("file", &flipped).unwrap_err().message.contains("file"));
            }
        }
    }
}
