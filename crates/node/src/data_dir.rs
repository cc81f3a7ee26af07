//! A node's data directory: its lock and its layout.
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

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use lockstep_consensus::GroupId;
use lockstep_model::{Error, Result, quoted};

use crate::files::{create_dir, io_error, remove_dir, sync_parent};
use crate::identity::Identity;
use crate::sealed;

/// Locked against other processes for as long as it lives.
pub(crate) struct DataDir {
    root: PathBuf,
    lock: File,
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

    /// Locks a directory, which is made if it is new.
    pub fn open(root: &Path) -> Result<Self> {
        create_dir(root)?;
        Self::lock(root)
    }

    /// Readies the directory for the node `name`, which is drawn if it is new.
    pub fn prepare(&self, name: &str) -> Result<Identity> {
        let root = &self.root;
        let identity = match self.identity()? {
            Some(identity) if identity.is_recovering() => {
                let root = root.display();
                return Err(Error::invalid_argument(format!("the recovery of {root} was interrupted; run it again")));
            }
            Some(identity) if identity.name == name && identity.has_leftovers => {
                [self.shards(), self.log(), self.catalog()].iter().try_for_each(|path| self.discard(path))?;
                let identity = Identity { has_leftovers: false, ..identity };
                self.store_identity(&identity)?;
                identity
            }
            Some(identity) if identity.name == name => identity,
            Some(identity) if identity.cluster.is_some() => {
                let (root, own, name) = (root.display(), quoted(&identity.name), quoted(name));
                return Err(Error::invalid_argument(format!("{root} belongs to node {own}, but --name is {name}")));
            }
            None if self.log().exists() || self.shards().exists() => {
                return Err(Error::internal(format!("{} is missing", self.identity_path().display())));
            }
            _ => {
                let identity = Identity::draw(name);
                self.store_identity(&identity)?;
                identity
            }
        };
        remove_dir(&root.join("scratch"))?;
        create_dir(&self.shards())?;
        Ok(identity)
    }

    pub fn has_lost_its_identity(&self) -> bool {
        sealed::is_lost(&self.identity_path())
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

    /// Removes a directory or a file, if it exists, so that a crash leaves all of it or none.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_identity_lasts_and_a_directory_has_one_owner() {
        let root = tempfile::tempdir().unwrap();
        let dir = DataDir::open(root.path()).unwrap();
        let identity = dir.prepare("n1").unwrap();
        assert!(DataDir::open(root.path()).err().unwrap().message.contains("in use"));
        dir.unlock();
        assert_eq!(DataDir::open(root.path()).unwrap().prepare("n1").unwrap(), identity);
    }

    #[test]
    fn leftovers_go_once_however_many_of_them_a_crash_has_left() {
        for left in 0..=3 {
            let root = tempfile::tempdir().unwrap();
            let (dir, identity) = (DataDir::open(root.path()).unwrap(), Identity::draw("n1"));
            dir.store_identity(&Identity { has_leftovers: true, ..identity.clone() }).unwrap();
            let paths = [dir.catalog(), dir.log(), dir.shard(GroupId(1))];
            paths[..left].iter().for_each(|path| create_dir(path).unwrap());
            assert_eq!(dir.prepare("n1").unwrap(), identity);
            assert!(!paths.iter().any(|path| path.exists()));
            create_dir(&dir.log()).unwrap();
            assert_eq!(dir.prepare("n1").unwrap(), identity);
            assert!(dir.log().exists());
        }
    }
}
