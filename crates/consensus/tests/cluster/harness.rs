//! A cluster of hosts whose machines keep a list of payloads.

use std::collections::BTreeMap;
use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use bytes::Bytes;
use lockstep_consensus::{
    Checkpoint, ClusterId, Config, Entry, EntryKind, Error, Group, GroupId, GrpcNetwork, Host, MachineError, Mark,
    Network, ProposeError, Start, StateMachine,
};
use lockstep_env::Env;
use lockstep_model::{Incarnation, NodeId, ReplicaId, codec};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::runtime::Runtime;

pub const GROUP: GroupId = GroupId(1);

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct ListState {
    pub mark: Option<Mark>,
    pub items: Vec<Bytes>,
}

/// Replies with the list's length. Its durable state is in memory, and outlives a host.
#[derive(Default)]
pub struct List {
    pub live: Mutex<ListState>,
    pub flushed: Mutex<ListState>,
    pub installs: AtomicU64,
    pub fails: AtomicBool,
    pub is_slow: AtomicBool,
    /// While it is set, applying a long item does not end.
    pub is_stuck: AtomicBool,
    /// The batches that were applied on the async thread, which is the one that asks `is_quick`.
    pub applied_inline: AtomicU64,
    pub async_thread: Mutex<Option<std::thread::ThreadId>>,
}

impl List {
    pub fn items(&self) -> Vec<Bytes> {
        self.live.lock().items.clone()
    }

    fn has_long(&self, entries: &[Entry]) -> bool {
        entries.iter().filter_map(|entry| entry.payload.as_ref()).any(|item| self.kind(item) == EntryKind::Long)
    }

    /// A linearizable read that passes long items.
    pub async fn read(&self, group: &Group) -> Result<Vec<Bytes>, Error> {
        let read = group.begin_read(true).await?;
        let ListState { mark, items } = self.live.lock().clone();
        group.finish_read(read, mark.map_or(0, |mark| mark.index)).await?;
        Ok(items)
    }
}

impl StateMachine for List {
    fn durable(&self) -> Option<Mark> {
        self.flushed.lock().mark.clone()
    }

    fn apply(&self, entries: &[Entry], mark: &Mark) -> Result<Vec<Bytes>, MachineError> {
        if self.fails.load(SeqCst) {
            return Err("list.dat is damaged".into());
        }
        self.applied_inline
            .fetch_add(u64::from(*self.async_thread.lock() == Some(std::thread::current().id())), SeqCst);
        if self.is_slow.load(SeqCst) {
            std::thread::sleep(Duration::from_millis(25));
        }
        while self.is_stuck.load(SeqCst) && self.has_long(entries) {
            std::thread::sleep(Duration::from_millis(1));
        }
        let mut live = self.live.lock();
        let next = live.mark.as_ref().map_or(1, |mark| mark.index + 1);
        assert!(entries.iter().map(|entry| entry.index).eq(next..=mark.index), "a gap or a repeat after {next}");
        live.mark = Some(mark.clone());
        let apply = |entry: &Entry| {
            live.items.extend(entry.payload.clone());
            Bytes::from(live.items.len().to_string())
        };
        Ok(entries.iter().map(apply).collect())
    }

    fn is_quick(&self, entries: &[Entry]) -> bool {
        *self.async_thread.lock() = Some(std::thread::current().id());
        entries.first().is_some_and(|entry| entry.index.is_multiple_of(2)) && !self.has_long(entries)
    }

    fn kind(&self, payload: &Bytes) -> EntryKind {
        match payload {
            _ if payload.starts_with(b"long") => EntryKind::Long,
            _ if payload.starts_with(b"urgent") => EntryKind::Urgent,
            _ => EntryKind::Ordinary,
        }
    }

    fn request_flush(&self) {
        let live = self.live.lock();
        *self.flushed.lock() = live.clone();
    }

    fn checkpoint(&self) -> Result<Checkpoint, MachineError> {
        self.request_flush();
        let (state, dir) = (self.flushed.lock().clone(), tempfile::tempdir()?);
        let (list, empty) = (dir.path().join("a"), dir.path().join("b"));
        fs::write(&list, codec::encode(&state.items))?;
        fs::write(&empty, [])?;
        let files = vec![("data/list".into(), list), ("empty".into(), empty)];
        Ok(Checkpoint { mark: state.mark.ok_or("nothing is applied")?, files, guard: Box::new(dir) })
    }

    fn install(&self, dir: &Path, mark: &Mark) -> Result<(), MachineError> {
        assert!(fs::read(dir.join("empty"))?.is_empty());
        let items = codec::decode(&fs::read(dir.join("data/list"))?)?;
        *self.live.lock() = ListState { mark: Some(mark.clone()), items };
        self.request_flush();
        self.installs.fetch_add(1, SeqCst);
        Ok(())
    }
}

pub struct Node {
    pub config: Config,
    pub address: SocketAddr,
    pub lists: BTreeMap<GroupId, Arc<List>>,
    running: Option<(Host, Runtime)>,
}

pub struct Cluster {
    pub nodes: Vec<Node>,
    /// Accepts no connection, so whoever is sent there hears nothing.
    black_hole: TcpListener,
    _dir: TempDir,
}

pub fn id(node: usize) -> NodeId {
    NodeId(node as u64 + 1)
}

/// The replica that a node founds, or first joins with.
pub fn first(node: usize) -> ReplicaId {
    ReplicaId::first(id(node))
}

pub fn items(count: usize) -> Vec<Bytes> {
    (0..count).map(item).collect()
}

pub fn item(number: usize) -> Bytes {
    format!("item {number}").into()
}

pub async fn loopback() -> Arc<dyn Network> {
    Arc::new(GrpcNetwork::bind("127.0.0.1:0".parse().unwrap(), None).await.unwrap())
}

pub async fn until<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let poll = async {
        loop {
            match check() {
                Some(found) => return found,
                None => tokio::time::sleep(Duration::from_millis(2)).await,
            }
        }
    };
    soon(what, poll).await
}

/// The deadline only keeps a failing test from hanging.
pub async fn soon<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), future).await.unwrap_or_else(|_| panic!("gave up on: {what}"))
}

impl Cluster {
    pub async fn new(size: usize, tune: impl Fn(&mut Config)) -> Self {
        let (dir, black_hole) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
        let node = |node| {
            let mut config = Config::new(id(node), dir.path().join(format!("node{node}")));
            config.heartbeat = Duration::from_millis(40);
            tune(&mut config);
            Node { config, address: black_hole.local_addr().unwrap(), lists: BTreeMap::new(), running: None }
        };
        let mut cluster = Self { nodes: (0..size).map(node).collect(), black_hole, _dir: dir };
        for node in 0..size {
            cluster.boot(node).await;
        }
        cluster
    }

    /// Three hosts with [`GROUP`], led by node 0.
    pub async fn of_three(tune: impl Fn(&mut Config)) -> Self {
        let mut cluster = Self::new(3, tune).await;
        cluster.found(GROUP, &[0, 1, 2]).await;
        cluster.lead(0).await;
        cluster
    }

    /// Opens a host at a new address, and resumes its groups from their durable states.
    pub async fn boot(&mut self, node: usize) {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let config = self.nodes[node].config.clone();
        let open = async move {
            loop {
                let network = loopback().await;
                let address = network.address().parse().unwrap();
                match Host::open(config.clone(), Env::real(), network).await {
                    // A killed host's threads take a moment to let go of the log.
                    Err(error) if error.to_string().contains("lock") => {
                        tokio::time::sleep(Duration::from_millis(2)).await
                    }
                    host => return (host.unwrap(), address),
                }
            }
        };
        let (host, address) = soon("opening a host", runtime.spawn(open)).await.unwrap();
        host.set_cluster(ClusterId(42));
        (self.nodes[node].address, self.nodes[node].running) = (address, Some((host.clone(), runtime)));
        self.heal();
        for group in host.stored_groups() {
            self.start(node, group, Start::Join).await;
        }
    }

    pub async fn start(&mut self, node: usize, group: GroupId, start: Start) {
        let flushed = self.nodes[node].lists.get(&group).map(|list| list.flushed.lock().clone()).unwrap_or_default();
        let list =
            Arc::new(List { live: Mutex::new(flushed.clone()), flushed: Mutex::new(flushed), ..List::default() });
        self.nodes[node].lists.insert(group, list.clone());
        let incarnation = self.host(node).stored_incarnation(group).unwrap_or_default();
        self.host(node).start_group(group, incarnation, start, list).await.unwrap();
    }

    /// Destroys a node's replica of [`GROUP`], and starts an empty one in its place.
    pub async fn reincarnate(&mut self, node: usize, incarnation: u64) -> ReplicaId {
        let (incarnation, list) = (Incarnation(incarnation), Arc::new(List::default()));
        self.host(node).destroy_group(GROUP).await.unwrap();
        self.nodes[node].lists.insert(GROUP, list.clone());
        self.host(node).start_group(GROUP, incarnation, Start::Join, list).await.unwrap();
        ReplicaId { node: id(node), incarnation }
    }

    pub async fn found(&mut self, group: GroupId, voters: &[usize]) {
        let start = Start::Found { voters: voters.iter().map(|&node| id(node)).collect(), leader: id(voters[0]) };
        for &node in voters {
            if self.nodes[node].running.is_some() {
                self.start(node, group, start.clone()).await;
            }
        }
    }

    /// Drops the node's tasks and sockets, with no chance to say goodbye.
    pub async fn kill(&mut self, node: usize) {
        let (host, runtime) = self.nodes[node].running.take().unwrap();
        tokio::task::spawn_blocking(move || drop((runtime, host))).await.unwrap();
    }

    /// Blocks the node's only thread, with its sockets open, until the result is dropped.
    pub async fn freeze(&self, node: usize) -> mpsc::Sender<()> {
        let ((thaw, thawed), (frozen, is_frozen)) = (mpsc::channel(), tokio::sync::oneshot::channel());
        self.nodes[node].running.as_ref().unwrap().1.spawn(async move {
            frozen.send(()).unwrap();
            thawed.recv().ok();
        });
        is_frozen.await.unwrap();
        thaw
    }

    /// `from` can no longer call `to`. The other way still works.
    pub fn cut(&self, from: usize, to: usize) {
        self.host(from).set_address(id(to), &self.black_hole.local_addr().unwrap().to_string());
    }

    pub fn heal(&self) {
        for (host, _) in self.nodes.iter().filter_map(|node| node.running.as_ref()) {
            self.nodes.iter().for_each(|peer| host.set_address(peer.config.node, &peer.address.to_string()));
        }
    }

    pub fn host(&self, node: usize) -> &Host {
        &self.nodes[node].running.as_ref().unwrap().0
    }

    pub fn dir(&self, node: usize) -> PathBuf {
        self.nodes[node].config.dir.clone()
    }

    pub fn group(&self, node: usize) -> Group {
        self.host(node).group(GROUP).unwrap()
    }

    pub fn list(&self, node: usize) -> Arc<List> {
        self.nodes[node].lists[&GROUP].clone()
    }

    pub async fn leader_among(&self, nodes: &[usize]) -> usize {
        until("a leader", || nodes.iter().copied().find(|&node| self.group(node).is_leader())).await
    }

    /// Makes `node` the leader, whoever won the election.
    pub async fn lead(&self, node: usize) {
        let running = |&node: &usize| self.nodes[node].running.as_ref().is_some_and(|it| it.0.group(GROUP).is_some());
        let members: Vec<usize> = (0..self.nodes.len()).filter(running).collect();
        let transfer = async {
            while self.group(self.leader_among(&members).await).transfer_leader(id(node)).await.is_err() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        soon("a transfer", transfer).await;
        until("all to agree", || members.iter().all(|&it| self.group(it).leader() == Some(id(node))).then_some(()))
            .await;
    }

    /// Appends each item through whichever of `nodes` leads.
    pub async fn write(&self, nodes: &[usize], items: impl IntoIterator<Item = Bytes>) {
        for item in items {
            loop {
                let leader = self.group(self.leader_among(nodes).await);
                match soon("a write", leader.propose(item.clone())).await {
                    Ok(_) => break,
                    Err(ProposeError::NotLeader { .. }) => tokio::task::yield_now().await,
                    Err(error) => panic!("{error}"),
                }
            }
        }
    }

    /// A linearizable read on one replica.
    pub async fn read(&self, node: usize) -> Vec<Bytes> {
        soon("a read", async { while self.group(node).read_barrier().await.is_err() {} }).await;
        self.list(node).items()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.nodes.iter_mut().filter_map(|node| node.running.take()).for_each(|(_, it)| it.shutdown_background());
    }
}
