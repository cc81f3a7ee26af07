//! Copies a machine's checkpoint from one node to another, for a follower behind the log or for a repair.
//!
//! The receiver pulls: it borrows a checkpoint, reads its files in checksummed chunks, and ends the loan.
//!
//! Invariant: a staged checkpoint is whole and synced, and lies inside its own directory.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use lockstep_env::files::FileSystem;
use lockstep_env::{Env, Instant};
use lockstep_proto::peer::{self as pb, request::Kind};
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::storage;
use crate::group::{HostContext, RaftReplica};
use crate::raft::wire;
use crate::transport::{Lane, Route, Transport};
use crate::{Checkpoint, Error, GroupId, MachineError, Mark};

const CHUNK_BYTES: u32 = 1 << 20;
const CHUNKS_IN_FLIGHT: usize = 3;
/// A loan that nobody reads for this long has lost its borrower.
const LOAN_IDLE: Duration = Duration::from_secs(30);

fn staging_dir(host_dir: &Path) -> PathBuf {
    host_dir.join("incoming")
}

fn staged_name(group: GroupId, nonce: u64) -> String {
    format!("{group}-{nonce:016x}")
}

fn is_staged_name(name: &str) -> bool {
    let parts =
        name.split_once('-').and_then(|(group, nonce)| group.parse().ok().zip(u64::from_str_radix(nonce, 16).ok()));
    parts.is_some_and(|(group, nonce)| staged_name(GroupId(group), nonce) == name)
}

/// Removes the checkpoints that a crash left half copied, and nothing that this code would not have made.
pub fn clear_staging(files: &dyn FileSystem, host_dir: &Path) -> Result<(), Error> {
    let root = staging_dir(host_dir);
    let names = match files.list(&root) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        names => names.map_err(|error| storage(&root, error))?,
    };
    for dir in names.iter().filter(|name| is_staged_name(name)).map(|name| root.join(name)) {
        match files.remove_dir(&dir) {
            Err(error) if error.kind() != io::ErrorKind::NotADirectory => return Err(storage(&dir, error)),
            _ => {}
        }
    }
    Ok(())
}

/// Spaces out the chunks that a node sends.
pub struct Throttle {
    env: Env,
    bytes_per_second: Option<u64>,
    free_at: Mutex<Instant>,
}

impl Throttle {
    pub fn new(env: Env, bytes_per_second: Option<u64>) -> Self {
        Self { bytes_per_second: bytes_per_second.filter(|&rate| rate > 0), free_at: Mutex::new(env.now()), env }
    }

    async fn admit(&self, bytes: u32) {
        let Some(rate) = self.bytes_per_second else { return };
        let turn = {
            let mut free_at = self.free_at.lock();
            let turn = self.env.now().max(*free_at);
            *free_at = turn + Duration::from_secs_f64(f64::from(bytes) / rate as f64);
            turn
        };
        self.env.sleep_until(turn).await;
    }
}

/// The checkpoints that one replica has lent, each with the time of its last use.
#[derive(Default)]
pub struct Loans(Mutex<BTreeMap<u64, (Arc<Checkpoint>, Instant)>>);

impl Loans {
    pub fn end(&self, id: u64) {
        self.0.lock().remove(&id);
    }

    pub fn end_idle(&self, env: &Env) {
        let in_use = |checkpoint: &Arc<Checkpoint>| Arc::strong_count(checkpoint) > 1;
        self.0.lock().retain(|_, (checkpoint, used)| in_use(checkpoint) || env.elapsed(*used) < LOAN_IDLE);
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }

    fn touch(&self, id: u64, now: Instant) -> Result<Arc<Checkpoint>, MachineError> {
        let mut loans = self.0.lock();
        let (checkpoint, used) = loans.get_mut(&id).ok_or("the checkpoint is no longer on loan")?;
        *used = now;
        Ok(checkpoint.clone())
    }
}

pub async fn lend(replica: &RaftReplica, min_index: u64) -> Result<pb::Loan, MachineError> {
    let applied = *replica.machine.applied.borrow();
    if applied < min_index {
        return Err(format!("this replica has applied {applied} entries, not yet {min_index}").into());
    }
    let (env, disk) = (replica.env(), replica.env().files().clone());
    let described = replica.machine.run(move |machine| {
        let checkpoint = machine.checkpoint()?;
        let describe = |(name, path): &(String, PathBuf)| {
            let size = disk.size(path).map_err(|error| storage(path, error))?;
            Ok::<_, Error>(pb::loan::File { name: name.clone(), size })
        };
        let files = checkpoint.files.iter().map(describe).collect::<Result<_, _>>()?;
        Ok((checkpoint, files))
    });
    let (checkpoint, files) = described.await?;
    let loan = pb::Loan { id: env.random(), mark: checkpoint.mark.bytes.clone(), files };
    replica.loans.0.lock().insert(loan.id, (Arc::new(checkpoint), env.now()));
    Ok(loan)
}

pub async fn read_chunk(replica: &RaftReplica, request: pb::ReadChunk) -> Result<pb::Chunk, MachineError> {
    let (env, size) = (replica.env(), request.size.min(CHUNK_BYTES));
    let checkpoint = replica.loans.touch(request.loan, env.now())?;
    replica.context.throttle.admit(size).await;
    replica.loans.touch(request.loan, env.now())?;
    metrics::counter!("lockstep_raft_snapshot_sent_bytes_total").increment(size.into());
    let files = env.files().clone();
    let read = move || {
        let (_, path) = checkpoint.files.get(request.file as usize).ok_or("the checkpoint has no such file")?;
        let mut data = vec![0; size as usize];
        files.read_at(path, request.offset, &mut data).map_err(|error| storage(path, error))?;
        Ok(pb::Chunk { xxh3: xxh3_64(&data), data: data.into() })
    };
    env.blocking(read).await?
}

/// A peer's checkpoint on this node's disk. Dropping it removes whatever is left of it.
pub struct Staged {
    files: Arc<dyn FileSystem>,
    dir: PathBuf,
    pub mark: Mark,
}

impl Staged {
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn keep(mut self) -> (PathBuf, Mark) {
        (std::mem::take(&mut self.dir), self.mark.clone())
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        if !self.dir.as_os_str().is_empty() {
            // The next start clears whatever this cannot.
            self.files.remove_dir(&self.dir).ok();
        }
    }
}

/// A loan as its borrower holds it. Dropping it tells the lender.
struct Borrowed {
    transport: Arc<Transport>,
    route: Route,
    loan: u64,
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        let (transport, route, end) = (self.transport.clone(), self.route, Kind::EndLoan(self.loan));
        self.env().spawn(async move { transport.ask::<pb::Done>(route, Lane::Calls, end).await });
    }
}

/// Borrows from whichever replica of the group runs on the node that `route` leads to.
pub async fn fetch(context: &HostContext, route: Route, min_index: u64) -> Result<Staged, Error> {
    let (transport, group, lender) = (context.transport.clone(), route.group, route.to.node);
    transport.wait_up(lender, context.config.peer_timeout).await;
    let loan: pb::Loan = transport.ask(route, Lane::Calls, Kind::Borrow(pb::Borrow { min_index })).await?;
    let borrowed = Borrowed { transport, route, loan: loan.id };
    let unfit = |why: &str| Error::Unavailable(format!("node {lender}'s checkpoint of group {group} {why}"));
    let applied = wire::get_mark(loan.mark.clone()).ok().and_then(|meta| meta.last_log_id);
    let index = applied.ok_or_else(|| unfit("has a malformed mark"))?.index;
    if index < min_index {
        return Err(unfit("is older than this node's log"));
    }

    let (env, root) = (&context.env, staging_dir(&context.config.dir));
    let dir = root.join(staged_name(group, env.random()));
    let staged = Staged { files: env.files().clone(), dir: dir.clone(), mark: Mark { index, bytes: loan.mark } };
    on_disk(env, &dir, |files, dir| files.create_dir(dir)).await?;
    let mut dirs = BTreeSet::from([dir.clone()]);
    for (number, file) in (0..).zip(loan.files) {
        let name = Path::new(&file.name);
        if file.name.is_empty() || !name.components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(unfit("names a file outside its directory"));
        }
        let path = dir.join(name);
        dirs.extend(path.ancestors().skip(1).take_while(|parent| *parent != root).map(PathBuf::from));
        borrowed.copy(number, file.size, &path).await?;
    }
    for dir in dirs {
        on_disk(env, &dir, |files, dir| files.sync_dir(dir)).await?;
    }
    Ok(staged)
}

impl Borrowed {
    fn env(&self) -> &Env {
        &self.transport.local.env
    }

    async fn copy(&self, file: u32, size: u64, path: &Path) -> Result<(), Error> {
        let create = |files: &dyn FileSystem, path: &Path| {
            path.parent().map_or(Ok(()), |parent| files.create_dir(parent))?;
            if files.exists(path) { Err(io::ErrorKind::AlreadyExists.into()) } else { files.create(path) }
        };
        let mut copy = on_disk(self.env(), path, create).await?;
        let read = |offset: u64| async move {
            let size = (size - offset).min(CHUNK_BYTES.into()) as u32;
            let request = Kind::ReadChunk(pb::ReadChunk { loan: self.loan, file, offset, size });
            let chunk: pb::Chunk = self.transport.ask(self.route, Lane::Calls, request).await?;
            if chunk.data.len() != size as usize || xxh3_64(&chunk.data) != chunk.xxh3 {
                return Err(Error::Unavailable(format!("a chunk from node {} arrived damaged", self.route.to.node)));
            }
            Ok(chunk.data)
        };
        let mut chunks = stream::iter((0..size).step_by(CHUNK_BYTES as usize)).map(read).buffered(CHUNKS_IN_FLIGHT);
        while let Some(data) = chunks.next().await.transpose()? {
            copy = on_disk(self.env(), path, move |_, _| copy.write_all(&data).map(|()| copy)).await?;
        }
        on_disk(self.env(), path, move |_, _| copy.sync()).await
    }
}

async fn on_disk<T: Send + 'static>(
    env: &Env,
    path: &Path,
    work: impl FnOnce(&dyn FileSystem, &Path) -> io::Result<T> + Send + 'static,
) -> Result<T, Error> {
    let (files, owned) = (env.files().clone(), path.to_owned());
    let done = env.blocking(move || work(&*files, &owned)).await;
    done.map_err(io::Error::other).flatten().map_err(|error| storage(path, error))
}
