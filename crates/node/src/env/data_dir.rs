//! A node's data directory: its lock and its layout.
//!
//! | path | holds |
//! |---|---|
//! | `identity` | the node's id and name, and its cluster |
//! | `catalog` | the applied catalog |
//! | `raft/` | the log and the votes of every group |
//! | `shards/<group>/` | one replica's files |
//! | `events/` | the journal |
//! | `scratch/` | work in progress; emptied at each start |
//!
//! Invariant: nothing is written before the lock is held and the identity's format is known to this build.
//! A directory may hold other people's files too, so a new node refuses one in which its own names are taken, and
//! nothing outside `raft/`, `shards/` and what it made elsewhere is ever removed or replaced.

use std::any::Any;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lockstep_env::Env;
use lockstep_env::files::FileSystem;
use lockstep_model::{Error, GroupId, Result, quoted};
use lockstep_shard::is_replica_file;
use parking_lot::Mutex;

use super::files::{create_dir, io_error, is_hex, remove_dir, sync_parent};
use super::identity::Identity;
use super::sealed;

/// Locked against other processes for as long as it lives.
pub struct DataDir {
    env: Env,
    root: PathBuf,
    lock: Mutex<Option<Box<dyn Any + Send + Sync>>>,
}

/// A new, empty directory that is removed when this is dropped.
pub struct Scratch {
    files: Arc<dyn FileSystem>,
    path: PathBuf,
}

impl DataDir {
    /// Locks an existing directory, and changes nothing in it.
    pub fn lock(env: &Env, root: &Path) -> Result<Self> {
        match env.files().lock_dir(root) {
            Ok(lock) => Ok(Self { env: env.clone(), root: root.to_owned(), lock: Mutex::new(Some(lock)) }),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                Err(Error::invalid_argument(format!("{} is in use by another lockstep process", root.display())))
            }
            Err(error) => Err(io_error(root, &error)),
        }
    }

    /// Locks a directory, which is made if it is new.
    pub fn open(env: &Env, root: &Path) -> Result<Self> {
        create_dir(&**env.files(), root)?;
        Self::lock(env, root)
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
                let shards = self.stored_shards().into_iter().map(|group| self.shard(group));
                shards.chain([self.log(), self.catalog()]).try_for_each(|path| self.discard(&path))?;
                let identity = Identity { has_leftovers: false, ..identity };
                self.store_identity(&identity)?;
                identity
            }
            Some(identity) if identity.name == name => identity,
            Some(identity) if identity.cluster.is_some() => {
                let (root, own, name) = (root.display(), quoted(&identity.name), quoted(name));
                return Err(Error::invalid_argument(format!("{root} belongs to node {own}, but --name is {name}")));
            }
            None if let Some(path) = self.taken_path() => {
                let (identity, path) = (self.identity_path(), path.display());
                return Err(Error::internal(format!(
                    "{} is missing, although {path} exists; a new node needs a directory without it",
                    identity.display()
                )));
            }
            _ => {
                let identity = Identity::draw(&self.env, name);
                self.store_identity(&identity)?;
                identity
            }
        };
        let scratch = root.join("scratch");
        for name in self.files().list(&scratch).unwrap_or_default().iter().filter(|name| is_hex(name, 16)) {
            remove_dir(self.files(), &scratch.join(name))?;
        }
        create_dir(self.files(), &self.shards())?;
        Ok(identity)
    }

    pub fn has_lost_its_identity(&self) -> bool {
        sealed::is_lost(self.files(), &self.identity_path())
    }

    /// Lets another node open the directory, although handles to this one remain.
    pub fn unlock(&self) {
        self.lock.lock().take();
    }

    pub fn files(&self) -> &dyn FileSystem {
        &**self.env.files()
    }

    pub fn identity(&self) -> Result<Option<Identity>> {
        sealed::read(self.files(), &self.identity_path())
    }

    pub fn store_identity(&self, identity: &Identity) -> Result<()> {
        sealed::write(self.files(), &self.identity_path(), identity, identity.level)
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

    pub fn events(&self) -> PathBuf {
        self.root.join("events")
    }

    pub fn shard(&self, group: GroupId) -> PathBuf {
        self.shards().join(group.to_string())
    }

    /// The groups that have a directory here.
    pub fn stored_shards(&self) -> Vec<GroupId> {
        let names = self.files().list(&self.shards()).unwrap_or_default();
        let groups = names.iter().filter_map(|name| name.parse().ok().map(GroupId));
        let is_replica = |names: Vec<String>| names.is_empty() || names.iter().any(|name| is_replica_file(name));
        groups.filter(|&group| self.files().list(&self.shard(group)).is_ok_and(is_replica)).collect()
    }

    pub fn scratch(&self) -> Result<Scratch> {
        let path = self.root.join("scratch").join(format!("{:016x}", self.env.random::<u64>()));
        create_dir(self.files(), &path)?;
        Ok(self.adopt(path))
    }

    /// Some file systems have none.
    pub fn check_hard_links(&self) -> Result<()> {
        let scratch = self.scratch()?;
        let [file, link] = ["file", "link"].map(|name| scratch.path().join(name));
        let linked = self.files().create(&file).and_then(|_| self.files().hard_link(&file, &link));
        linked.map_err(|error| io_error(&link, &error).at("cannot make a hard link"))
    }

    /// Takes charge of a directory that exists, as scratch.
    pub fn adopt(&self, path: PathBuf) -> Scratch {
        Scratch { files: self.env.files().clone(), path }
    }

    /// Makes the files in `fresh` a replica's, in place of any that it has.
    pub fn replace_shard(&self, group: GroupId, fresh: Scratch) -> Result<()> {
        self.discard(&self.shard(group))?;
        self.add_shard(group, fresh)
    }

    /// As [`Self::replace_shard`], but it fails if the replica has files, which may be in use.
    pub fn add_shard(&self, group: GroupId, fresh: Scratch) -> Result<()> {
        let path = self.shard(group);
        self.files().rename(fresh.path(), &path).map_err(|error| io_error(&path, &error))?;
        sync_parent(self.files(), &path)
    }

    /// Removes a directory or a file, if it exists, so that a crash leaves all of it or none.
    pub fn discard(&self, path: &Path) -> Result<()> {
        // On a full disk there may be no room for a scratch directory, and the space matters more.
        let Ok(bin) = self.scratch() else { return remove_dir(self.files(), path) };
        match self.files().rename(path, &bin.path().join("discarded")) {
            Ok(()) => sync_parent(self.files(), path),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Err(error) => Err(io_error(path, &error)),
        }
    }

    /// Something that is already there under a name which a node would use.
    fn taken_path(&self) -> Option<PathBuf> {
        let paths = [self.log(), self.shards(), self.catalog(), sealed::draft_path(&self.catalog()), self.events()];
        // A first start that crashed may have left this one.
        let draft =
            Some(sealed::draft_path(&self.identity_path())).filter(|path| sealed::is_foreign(self.files(), path));
        paths.into_iter().find(|path| self.files().exists(path)).or(draft)
    }

    fn shards(&self) -> PathBuf {
        self.root.join("shards")
    }

    fn identity_path(&self) -> PathBuf {
        self.root.join("identity")
    }
}

impl Scratch {
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Err(error) = remove_dir(&*self.files, &self.path) {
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
        let dir = DataDir::open(&Env::real(), root.path()).unwrap();
        let identity = dir.prepare("n1").unwrap();
        assert!(DataDir::open(&Env::real(), root.path()).err().unwrap().message.contains("in use"));
        dir.unlock();
        assert_eq!(DataDir::open(&Env::real(), root.path()).unwrap().prepare("n1").unwrap(), identity);
    }

    #[test]
    fn leftovers_go_once_however_many_of_them_a_crash_has_left() {
        for left in 0..=3 {
            let root = tempfile::tempdir().unwrap();
            let (dir, identity) =
                (DataDir::open(&Env::real(), root.path()).unwrap(), Identity::draw(&Env::real(), "n1"));
            dir.store_identity(&Identity { has_leftovers: true, ..identity.clone() }).unwrap();
            let paths = [dir.catalog(), dir.log(), dir.shard(GroupId(1))];
            paths[..left].iter().for_each(|path| create_dir(dir.files(), path).unwrap());
            assert_eq!(dir.prepare("n1").unwrap(), identity);
            assert!(!paths.iter().any(|path| path.exists()));
            create_dir(dir.files(), &dir.log()).unwrap();
            assert_eq!(dir.prepare("n1").unwrap(), identity);
            assert!(dir.log().exists());
        }
    }
}
