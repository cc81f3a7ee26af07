//! A node's parts, and its life from start to shutdown.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use lockstep_consensus::{Group, Host};
use lockstep_env::Env;
use lockstep_model::{Error, NodeId, Result, check_name};
use lockstep_shard::{Resources, Settings};
use parking_lot::Mutex;
use tokio::sync::{SetOnce, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::backup::Repository;
use crate::catalog::CatalogMachine;
use crate::data_dir::DataDir;
use crate::disk::Disks;
use crate::identity::Identity;
use crate::propose::LeaderHints;
use crate::replica::Replicas;
use crate::startup::Opened;
use crate::{NodeConfig, cluster, coordinator, disk, peer, replica, startup, training};

/// A handle, cheap to clone. The node runs until [`Node::shutdown`].
#[derive(Clone)]
pub struct Node {
    pub(crate) inner: Arc<Inner>,
}

pub(crate) struct Inner {
    config: NodeConfig,
    /// Where peers reach this node.
    pub address: String,
    dir: Arc<DataDir>,
    identity: Mutex<Identity>,
    writing_identity: Mutex<()>,
    host: Host,
    pub catalog: Arc<CatalogMachine>,
    /// Set once the node has a cluster.
    pub catalog_group: OnceLock<Group>,
    pub resources: Arc<Resources>,
    pub replicas: Replicas,
    pub leader_hints: LeaderHints,
    pub disks: Disks,
    pub repository: Option<Repository>,
    /// The token salts of the tables that this process is restoring.
    pub restores: Mutex<HashSet<u64>>,
    coordinator: coordinator::State,
    pub ready: watch::Sender<bool>,
    leaving: AtomicBool,
    failure: SetOnce<Error>,
    stop: CancellationToken,
    tasks: TaskTracker,
}

impl Node {
    /// Opens the data directory and listens for peers. The node then finds its cluster in the background:
    /// watch [`Node::is_ready`] and [`Node::failure`].
    pub async fn start(config: NodeConfig) -> Result<Self> {
        check_name("node", &config.name)?;
        if config.peer_listen.ip().is_unspecified() && config.peer_advertise.is_none() {
            let listen = config.peer_listen;
            return Err(Error::invalid_argument(format!("peers cannot dial {listen}; pass --peer-advertise too")));
        }
        let repository = config.backup_url.as_deref().map(Repository::open).transpose()?;
        let root = config.data_dir.clone();
        let dir = Arc::new(blocking(move || DataDir::open(&root)).await?);
        let Opened { identity, host, address } = startup::open(&config, &dir).await?;

        let inner = Inner {
            address,
            identity: Mutex::new(identity),
            writing_identity: Mutex::new(()),
            host,
            catalog: Arc::new(CatalogMachine::new(dir.clone())),
            catalog_group: OnceLock::new(),
            resources: Resources::new(
                Env::real(),
                Settings { memtable_bytes: config.memtable_bytes, ..Settings::default() },
            ),
            replicas: Replicas::default(),
            leader_hints: LeaderHints::default(),
            disks: Disks::default(),
            repository,
            restores: Mutex::default(),
            coordinator: coordinator::State::default(),
            ready: watch::Sender::new(false),
            leaving: AtomicBool::new(false),
            failure: SetOnce::new(),
            stop: CancellationToken::new(),
            tasks: TaskTracker::new(),
            dir,
            config,
        };
        let node = Self { inner: Arc::new(inner) };
        node.host().set_handler(Arc::new(peer::Dispatcher(node.clone())));
        node.spawn(node.clone().run());
        Ok(node)
    }

    async fn run(self) {
        let group = match self.enter_cluster().await {
            Ok(group) => self.inner.catalog_group.get_or_init(|| group),
            Err(error) => return self.fail(error),
        };
        if let Err(error) = replica::maintenance::start(&self) {
            return self.fail(error);
        }
        self.spawn(disk::watch(self.clone()));
        self.spawn(replica::reconcile::run(self.clone()));
        self.spawn(cluster::steward::run(self.clone()));
        self.spawn(cluster::health::run(self.clone()));
        self.spawn(cluster::gauges::run(self.clone()));
        self.spawn(coordinator::run_background(self.clone()));
        self.spawn(training::run_background(self.clone()));
        tokio::select! {
            biased;
            error = self.host().log_failure() => self.fail(error.into()),
            Some(why) = group.halted() => {
                self.fail(Error::internal(format!("the catalog has halted on this node: {why}")));
            }
        }
    }

    pub fn name(&self) -> &str {
        &self.inner.config.name
    }

    /// Whether it can serve linearizable requests, and its own replicas have caught up since it started.
    pub fn is_ready(&self) -> bool {
        *self.inner.ready.borrow() && !self.is_leaving()
    }

    /// Waits until the node has become ready, or has stopped being so, apart from its own stop.
    pub async fn until_readiness_is(&self, wanted: bool) {
        self.inner.ready.subscribe().wait_for(|&ready| ready == wanted).await.ok();
    }

    /// Waits until the node cannot go on: its cluster refused or removed it, or its log failed.
    pub async fn failure(&self) -> Error {
        self.inner.failure.wait().await.clone()
    }

    /// Stops being ready and gives its leaderships away. It still serves requests.
    pub async fn hand_over(&self) {
        self.inner.leaving.store(true, Ordering::Relaxed);
        self.host().hand_over().await;
    }

    /// Gives its leaderships away, stops all work and unlocks the data directory.
    pub async fn shutdown(&self) {
        self.inner.leaving.store(true, Ordering::Relaxed);
        self.inner.stop.cancel();
        self.inner.catalog.stop_waiting();
        self.inner.tasks.close();
        self.inner.tasks.wait().await;
        self.host().shutdown().await;
        self.inner.replicas.close().await;
        self.dir().unlock();
    }

    pub(crate) fn id(&self) -> NodeId {
        self.inner.host.node()
    }

    pub(crate) fn is_up(&self, node: NodeId) -> bool {
        self.inner.host.is_up(node)
    }

    pub(crate) fn is_leaving(&self) -> bool {
        self.inner.leaving.load(Ordering::Relaxed)
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.inner.stop.is_cancelled()
    }

    /// Runs `task` until it ends or the node shuts down.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.inner.tasks.spawn(self.inner.stop.clone().run_until_cancelled_owned(task));
    }

    pub(crate) fn fail(&self, error: Error) {
        self.inner.leaving.store(true, Ordering::Relaxed);
        // The first failure is the cause of any others.
        self.inner.failure.set(error).ok();
    }

    pub(crate) fn coordinator(&self) -> &coordinator::State {
        &self.inner.coordinator
    }

    pub(crate) fn config(&self) -> &NodeConfig {
        &self.inner.config
    }

    pub(crate) fn dir(&self) -> &Arc<DataDir> {
        &self.inner.dir
    }

    pub(crate) fn host(&self) -> &Host {
        &self.inner.host
    }

    pub(crate) fn identity(&self) -> Identity {
        self.inner.identity.lock().clone()
    }

    pub(crate) async fn store_identity(&self, identity: Identity) -> Result<()> {
        let inner = self.inner.clone();
        blocking(move || {
            let _writing = inner.writing_identity.lock();
            inner.dir.store_identity(&identity).map(|()| *inner.identity.lock() = identity)
        })
        .await
    }

    /// Writes the identity and the catalog again from memory, if their files no longer hold them.
    pub(crate) fn scrub_records(&self) -> Result<()> {
        let _writing = self.inner.writing_identity.lock();
        if self.dir().identity().ok().flatten().is_none() {
            tracing::error!("writing the damaged identity file again");
            self.dir().store_identity(&self.identity())?;
        }
        self.inner.catalog.scrub()
    }
}

/// Runs work that blocks off the async threads.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::internal(error.to_string()))?
}

/// Microseconds since 1970, for what is shown to people. Nothing is decided by it.
pub(crate) fn wall_clock() -> i64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as i64)
}
