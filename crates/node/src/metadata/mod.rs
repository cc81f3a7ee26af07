//! What this node knows of its cluster: its own identity, and its copy of the catalog.
//!
//! Every member has a replica of the catalog's Raft group. The data path reads the applied copy, which may lag. Shards
//! refuse a stale schema version, which makes the reader refresh.
//!
//! Invariant: a published catalog is already on this node's disk, so what a node acts on never goes back.

mod identity;
mod machine;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use lockstep_catalog::{CATALOG_GROUP, Catalog, Change, Proposal, TableRecord};
use lockstep_consensus::{Group, Mark, Start, StateMachine};
use lockstep_env::Env;
use lockstep_model::limits::PATIENCE;
use lockstep_model::{Error, FeatureLevel, Incarnation, NodeId, Result, codec, quoted};
use tokio::sync::watch;

use self::identity::IdentityStore;
pub use self::machine::CatalogMachine;
use crate::env::{DataDir, Identity, blocking};
use crate::peers::Peers;

const RETRY_PAUSE: Duration = Duration::from_millis(20);
const SPLIT_NEWS_PATIENCE: Duration = Duration::from_millis(500);
const REPAIR_PAUSE: Duration = Duration::from_millis(500);

pub struct Metadata {
    env: Env,
    dir: Arc<DataDir>,
    peers: Arc<Peers>,
    identity: Arc<IdentityStore>,
    machine: Arc<CatalogMachine>,
    /// Set once the node has a cluster.
    group: OnceLock<Group>,
    has_refreshed: AtomicBool,
}

impl Metadata {
    /// The catalog is empty until [`Self::start`].
    pub fn new(env: Env, dir: Arc<DataDir>, peers: Arc<Peers>, identity: Identity) -> Self {
        let host = peers.host.clone();
        host.require_level(identity.level);
        let identity = Arc::new(IdentityStore::new(dir.clone(), identity));
        let machine =
            Arc::new(CatalogMachine::new(env.clone(), dir.clone()).on_level(move |level| host.require_level(level)));
        Self { env, dir, peers, identity, machine, group: OnceLock::new(), has_refreshed: AtomicBool::new(false) }
    }

    pub fn identity(&self) -> Identity {
        self.identity.get()
    }

    pub async fn update_identity(&self, change: impl FnOnce(Identity) -> Identity + Send + 'static) -> Result<()> {
        let identity = self.identity.clone();
        blocking(&self.env, move || identity.update(change)).await
    }

    /// Stores the first catalog of a new cluster.
    pub async fn found(&self, catalog: Catalog) -> Result<()> {
        let (machine, voters) = (self.machine.clone(), Vec::from_iter(catalog.members.keys().copied()));
        blocking(&self.env, move || machine.store(Arc::new(catalog), Mark::seeded(&voters))).await
    }

    /// Starts this node's replica of the catalog. The node must have a cluster.
    pub async fn start(&self) -> Result<&Group> {
        let identity = self.identity();
        let voters: Vec<NodeId> = identity.founders.keys().copied().collect();
        let start = voters.first().copied().map_or(Start::Join, |leader| Start::Found { voters, leader });
        // A node keeps this log for as long as it keeps its id, so it never needs a second incarnation.
        let start = || self.peers.host.start_group(CATALOG_GROUP, Incarnation(0), start.clone(), self.machine.clone());
        // A node that has joined has no file until its first catalog arrives, perhaps after a crash. Its log then
        // refuses to start only if it shows that there was one.
        let may_be_new = identity.founders.is_empty() && !self.dir.files().exists(&self.dir.catalog());
        if may_be_new && let Ok(group) = start().await {
            return Ok(self.group.get_or_init(|| group));
        }
        self.load(&identity).await?;
        let group = start().await?;
        Ok(self.group.get_or_init(|| group))
    }

    /// Makes an apply that waits for disk space fail, so that the node can stop.
    pub fn stop_waiting(&self) {
        self.machine.stop_waiting();
    }

    /// Writes the identity and the catalog again from memory, if their files no longer hold them. It blocks.
    pub fn scrub(&self) -> Result<()> {
        self.identity.scrub()?;
        self.machine.scrub()
    }

    /// The applied copy, which may lag.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.machine.applied()
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.machine.changes()
    }

    /// A catalog with every change that was committed before the call.
    pub async fn refresh(&self) -> Result<Arc<Catalog>> {
        self.retry(|group| async move { group.read_barrier().await.ok() }).await?;
        self.has_refreshed.store(true, Ordering::Release);
        Ok(self.catalog())
    }

    /// `None` if that takes longer than `patience`.
    pub async fn refresh_within(&self, patience: Duration) -> Option<Arc<Catalog>> {
        self.env.timeout(patience, self.refresh()).await.ok()?.ok()
    }

    /// Learns what changed while the node was down, unless it already has.
    pub async fn refresh_once(&self) -> Result<()> {
        match self.has_refreshed.load(Ordering::Acquire) {
            true => Ok(()),
            false => self.refresh().await.map(drop),
        }
    }

    /// The live table with this name or alias, from a refreshed catalog.
    pub async fn current_record(&self, name: &str) -> Result<Arc<TableRecord>> {
        self.refresh().await?.resolve(name).cloned()
    }

    /// Runs `work` on the current record of a table, and again if it failed while one of its shards was split.
    pub async fn despite_splits<T, F: Future<Output = Result<T>>>(
        &self,
        name: &str,
        work: impl Fn(Arc<TableRecord>) -> F,
    ) -> Result<T> {
        let mut record = self.current_record(name).await?;
        loop {
            let error = match work(record.clone()).await {
                Err(error) => error,
                done => return done,
            };
            let catalog = self.refresh_within(SPLIT_NEWS_PATIENCE).await.unwrap_or_else(|| self.catalog());
            let has_grown = |now: &&Arc<TableRecord>| now.table.shards.count() > record.table.shards.count();
            record = catalog.live_table(record.table.id).filter(has_grown).ok_or(error)?.clone();
        }
    }

    /// Refuses `what`, which needs `level`, while the cluster is below that, and says which nodes hold it back.
    pub fn check_level(&self, level: FeatureLevel, what: &str) -> Result<()> {
        let catalog = self.catalog();
        if catalog.level >= level {
            return Ok(());
        }
        let behind = catalog.members.iter().filter_map(|(&node, member)| match self.peers.level_of(node) {
            Some(own) if own >= level => None,
            Some(_) => Some(format!("node {} runs an older build", quoted(&member.name))),
            None => Some(format!("node {} is down", quoted(&member.name))),
        });
        let mut behind: Vec<String> = behind.collect();
        behind.sort();
        let needs = format!("{what} needs feature level {level}, and the cluster is at {}", catalog.level);
        Err(match behind.is_empty() {
            true => Error::unavailable(format!("{needs}, which is about to rise")),
            false => Error::invalid_argument(format!("{needs}: {}", behind.join(", "))),
        })
    }

    /// Commits a change, once, and gives a catalog that includes it.
    pub async fn commit(&self, change: Change) -> Result<Arc<Catalog>> {
        let proposal = &Bytes::from(codec::encode(&Proposal { id: self.env.random(), change }));
        let attempt = |group: Group| async move {
            let (index, outcome) = self.peers.commit(group.leader()?, proposal.clone()).await.ok()?;
            group.wait_applied(index).await.ok().map(|()| outcome)
        };
        codec::decode::<Result<()>>(&self.retry(attempt).await?)??;
        Ok(self.catalog())
    }

    /// The leader's half of [`Self::commit`]: the entry's index and its encoded outcome.
    pub async fn commit_here(&self, proposal: Bytes) -> Result<(u64, Bytes)> {
        // An entry that cannot be decoded would halt the catalog on every node.
        codec::decode::<Proposal>(&proposal)?;
        let group = self.group().ok_or_else(no_catalog)?;
        let applied = group.propose(proposal).await.map_err(|error| Error::unavailable(error.to_string()))?;
        Ok((applied.index, applied.reply))
    }

    pub fn group(&self) -> Option<&Group> {
        self.group.get()
    }

    /// The catalog's group on one node of the cluster, except briefly around an election.
    pub fn led_group(&self) -> Option<&Group> {
        self.group().filter(|group| group.is_leader())
    }

    /// Reads the catalog's file, or takes a peer's in place of one that is damaged.
    async fn load(&self, identity: &Identity) -> Result<()> {
        let machine = self.machine.clone();
        let Err(damage) = blocking(&self.env, move || machine.load()).await else { return Ok(()) };
        for &peer in identity.addresses.keys().filter(|&&peer| peer != identity.node).cycle() {
            tracing::error!(%damage, "fetching the catalog from a peer");
            if let Ok((path, mark)) = self.peers.host.fetch_checkpoint(CATALOG_GROUP, peer).await {
                let (machine, files) = (self.machine.clone(), self.dir.adopt(path));
                let install = move || machine.install(files.path(), &mark).map_err(|e| Error::internal(e.to_string()));
                return blocking(&self.env, install).await;
            }
            self.env.sleep(REPAIR_PAUSE).await;
        }
        Err(damage)
    }

    /// Repeats `attempt` until it gives something, or patience runs out.
    async fn retry<T, F: Future<Output = Option<T>>>(&self, attempt: impl Fn(Group) -> F) -> Result<T> {
        let attempts = async {
            loop {
                if let Some(group) = self.group()
                    && let Some(value) = attempt(group.clone()).await
                {
                    return value;
                }
                self.env.sleep(RETRY_PAUSE).await;
            }
        };
        self.env.timeout(PATIENCE, attempts).await.map_err(|_| no_catalog())
    }
}

fn no_catalog() -> Error {
    Error::unavailable("the catalog has no leader that this node can reach; a majority of its voters must be up")
}
