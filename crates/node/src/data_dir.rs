//! A node's data directory: its lock, its layout and the identity that it holds.
//!
//! | path | holds |
//! |---|---|
//! | `identity` | the node's id and name, and its cluster |
//! | `catalog` | the applied catalog |
//! | `raft/` | the log and the votes of every group |
//! | `shards/<group>/` | one replica's files |
//! | `scratch/` | work in progress; emptied at each start |
//!
//! Invariant: nothing is written before the lock is held and the identity's format is known to this build.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use lockstep_consensus::{ClusterId, GroupId};
use lockstep_model::{Error, NodeId, Result, quoted};
use serde::{Deserialize, Serialize};

use crate::catalog::Member;

/// Locked against other processes for as long as it lives.
pub(crate) struct DataDir {
    root: PathBuf,
    lock: File,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub node: NodeId,
    pub name: String,
    /// `None` until the node has founded or joined one.
    pub cluster: Option<ClusterId>,
    /// The cluster's first members, if this node is one of them.
    pub founders: BTreeMap<NodeId, Member>,
    /// The members' peer addresses, for when the catalog has not arrived or is damaged.
    pub addresses: BTreeMap<NodeId, String>,
    /// A forced recovery cut it off from the cluster that its command line names.
    pub recovered: bool,
    /// A forced recovery has begun to change the files, and has not ended.
    pub recovering: bool,
}

/// A new, empty directory that is removed when this is dropped.
pub(crate) struct Scratch(PathBuf);

impl DataDir {
    /// Locks an existing directory, and changes nothing in it.
    pub fn lock(root: &Path) -> Result<Self> {
        let lock = File::open(root).map_err(|error| io_error(root, &error))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { root: root.to_owned(), lock }),
            Err(TryLockError::WouldBlock) => {
                Err(Error::invalid_argument(format!("{} is in use by another lockstep process", root.display())))
            }
            Err(TryLockError::Error(error)) => Err(io_error(root, &error)),
        }
    }

    /// Locks the directory of the node `name`, making both if they are new.
    pub fn open(root: &Path, name: &str) -> Result<(Self, Identity)> {
        create_dir(root)?;
        let dir = Self::lock(root)?;
        let identity = match dir.identity()? {
            Some(identity) if identity.recovering => {
                let root = root.display();
                return Err(Error::invalid_argument(format!("the recovery of {root} was interrupted; run it again")));
            }
            Some(identity) if identity.name == name => identity,
            Some(identity) if identity.cluster.is_some() => {
                let (root, own, name) = (root.display(), quoted(&identity.name), quoted(name));
                return Err(Error::invalid_argument(format!("{root} belongs to node {own}, but --name is {name}")));
            }
            None if dir.log().exists() || dir.shards().exists() => {
                return Err(Error::internal(format!("{} is missing", dir.identity_path().display())));
            }
            _ => {
                let identity = Identity::draw(name);
                dir.store_identity(&identity)?;
                identity
            }
        };
        remove_dir(&root.join("scratch"))?;
        create_dir(&dir.shards())?;
        Ok((dir, identity))
    }

    /// Lets another node open the directory, although handles to this one remain.
    pub fn unlock(&self) {
        if let Err(error) = self.lock.unlock() {
            tracing::warn!(%error, "cannot unlock the data directory");
        }
    }

    pub fn identity(&self) -> Result<Option<Identity>> {
        sealed::read(&self.identity_path())
    }

    pub fn store_identity(&self, identity: &Identity) -> Result<()> {
        sealed::write(&self.identity_path(), identity)
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn catalog(&self) -> PathBuf {
        self.root.join("catalog")
    }

    pub fn log(&self) -> PathBuf {
        self.root.join("raft")
    }

    pub fn shard(&self, group: GroupId) -> PathBuf {
        self.shards().join(group.to_string())
    }

    /// The groups that have a directory here.
    pub fn stored_shards(&self) -> Vec<GroupId> {
        let entries = fs::read_dir(self.shards()).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(GroupId)).collect()
    }

    pub fn scratch(&self) -> Result<Scratch> {
        let path = self.root.join("scratch").join(format!("{:016x}", rand::random::<u64>()));
        fs::create_dir_all(&path).map_err(|error| io_error(&path, &error))?;
        Ok(Scratch(path))
    }

    /// Makes the files in `fresh` a replica's, in place of any that it has.
    pub fn replace_shard(&self, group: GroupId, fresh: Scratch) -> Result<()> {
        let path = self.shard(group);
        self.discard(&path)?;
        fs::rename(fresh.path(), &path).map_err(|error| io_error(&path, &error))?;
        sync_parent(&path)
    }

    /// Removes a directory, if it exists, so that a crash leaves all of it or none.
    pub fn discard(&self, path: &Path) -> Result<()> {
        // On a full disk there may be no room for a scratch directory, and the space matters more.
        let Ok(bin) = self.scratch() else { return remove_dir(path) };
        match fs::rename(path, bin.path().join("discarded")) {
            Ok(()) => sync_parent(path),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Err(error) => Err(io_error(path, &error)),
        }
    }

    fn shards(&self) -> PathBuf {
        self.root.join("shards")
    }

    fn identity_path(&self) -> PathBuf {
        self.root.join("identity")
    }
}

impl Identity {
    fn draw(name: &str) -> Self {
        Self {
            node: NodeId(rand::random_range(1..=u64::MAX)),
            name: name.to_owned(),
            cluster: None,
            founders: BTreeMap::new(),
            addresses: BTreeMap::new(),
            recovered: false,
            recovering: false,
        }
    }
}

impl Scratch {
    /// Takes charge of a directory that exists.
    pub fn adopt(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Err(error) = remove_dir(&self.0) {
            tracing::warn!(%error, "cannot remove a scratch directory");
        }
    }
}

pub(crate) fn io_error(path: &Path, error: &io::Error) -> Error {
    let message = format!("{}: {error}", path.display());
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Error::disk_full(message),
        _ => Error::internal(message),
    }
}

/// Makes a directory whose name survives a power loss.
fn create_dir(path: &Path) -> Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    fs::create_dir_all(path).map_err(|error| io_error(path, &error))?;
    sync_parent(path)
}

fn remove_dir(path: &Path) -> Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(io_error(path, &error)),
        _ => Ok(()),
    }
}

pub(crate) fn sync_parent(path: &Path) -> Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    File::open(parent).and_then(|dir| dir.sync_all()).map_err(|error| io_error(parent, &error))
}

/// Small records that are written whole: a magic word, a format version, a checksum, and the record.
pub(crate) mod sealed {
    use std::fs::{self, File};
    use std::io::{ErrorKind, Write};
    use std::path::Path;

    use lockstep_model::{Corrupt, Error, Result, codec};
    use serde::Serialize;
    use serde::de::DeserializeOwned;
    use xxhash_rust::xxh3::xxh3_64;

    use super::{io_error, sync_parent};

    const MAGIC: &[u8; 8] = b"LOCKSTEP";
    const FORMAT: u32 = 1;

    pub fn encode(record: &impl Serialize) -> Vec<u8> {
        let body = codec::encode(record);
        [MAGIC.as_slice(), &FORMAT.to_le_bytes(), &xxh3_64(&body).to_le_bytes(), &body].concat()
    }

    pub fn decode<T: DeserializeOwned>(file: &str, bytes: &[u8]) -> Result<T> {
        let damaged = |reason: &str| Error::from(Corrupt { file: file.to_owned(), reason: reason.to_owned() });
        let rest = bytes.strip_prefix(MAGIC).ok_or_else(|| damaged("it does not start as Lockstep's files do"))?;
        let (format, rest) = rest.split_first_chunk().ok_or_else(|| damaged("it is cut short"))?;
        let format = u32::from_le_bytes(*format);
        if format != FORMAT {
            return Err(Error::internal(format!(
                "{file} has format {format}, and this build reads format {FORMAT}: it is from a newer build, or damaged"
            )));
        }
        match rest.split_first_chunk() {
            Some((checksum, body)) if u64::from_le_bytes(*checksum) == xxh3_64(body) => {
                codec::decode(body).map_err(|error| error.at(file))
            }
            _ => Err(damaged("its checksum does not match")),
        }
    }

    /// `None` if there is no such file.
    pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
        match fs::read(path) {
            Ok(bytes) => decode(&path.display().to_string(), &bytes).map(Some),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(io_error(path, &error)),
        }
    }

    /// Replaces the file atomically and durably.
    pub fn write(path: &Path, record: &impl Serialize) -> Result<()> {
        let next = path.with_extension("next");
        let replace = || {
            let mut file = File::create(&next)?;
            file.write_all(&encode(record))?;
            file.sync_all()?;
            fs::rename(&next, path)
        };
        replace().map_err(|error| io_error(path, &error))?;
        sync_parent(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_identity_lasts_and_a_directory_has_one_owner() {
        let root = tempfile::tempdir().unwrap();
        let (dir, identity) = DataDir::open(root.path(), "n1").unwrap();
        assert!(DataDir::open(root.path(), "n1").err().unwrap().message.contains("in use"));
        dir.unlock();
        assert_eq!(DataDir::open(root.path(), "n1").unwrap().1, identity);
    }

    #[test]
    fn every_flipped_bit_and_every_cut_of_a_sealed_file_is_noticed() {
        let bytes = sealed::encode(&Identity::draw("n1"));
        for place in 0..bytes.len() {
            assert!(sealed::decode::<Identity>("file", &bytes[..place]).is_err());
            for bit in 0..8 {
                let mut flipped = bytes.clone();
                flipped[place] ^= 1 << bit;
                assert!(sealed::decode::<Identity>("file", &flipped).unwrap_err().message.contains("file"));
            }
        }
    }
}
