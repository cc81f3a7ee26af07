//! Builds a node from its layers, hands each call from a peer to its layer, and shows the public face.
//!
//! Invariant: a node outside this cluster can only greet it and ask to join.

use std::sync::Arc;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use lockstep_consensus::{Handler, Incoming};
use lockstep_env::{Cost, Env};
use lockstep_journal::Journal;
use lockstep_model::{
    AggregateReply, AggregateRequest, BackupInfo, ChangesReply, ChangesRequest, ClusterStatus, ContainsRequest, Error,
    Event, EventKind, FeedInfo, GetReply, GetRequest, NodeId, QueryBatch, QueryReply, QueryRequest, Result,
    ScanRequest, SnapshotInfo, Table, TableChange, TableDescription, TableSpec, TableSummary, VerifyReport, WriteReply,
    WriteRequest, check_name, codec,
};
use serde::Serialize;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, Span};

use crate::config::{NodeConfig, Simulated};
use crate::control::backup::{Backups, Repository};
use crate::control::cleanup::Cleanup;
use crate::control::cluster::{Admission, ClusterAdmin, Health, Joiner, Rebalancer, gauges};
use crate::control::inference::TypeInference;
use crate::control::splitting::Splitter;
use crate::control::tables::Tables;
use crate::control::training::Trainer;
use crate::coordinator::{Coordinator, Scan};
use crate::env::{DataDir, Identity, Process, blocking};
use crate::metadata::Metadata;
use crate::peers::{ControlRequest, Peers, method};
use crate::replica::{ReadService, Replicas, maintenance, reconcile};
use crate::routing::Router;
use crate::startup::{Started, Startup};

/// A handle, cheap to clone. The node runs until [`Node::shutdown`].
#[derive(Clone)]
pub struct Node(Arc<Layers>);

/// An `async fn` is compiled anew, with all that it awaits, by each crate that calls it. Behind a box, the node is
/// compiled once.
type Reply<'a, T> = BoxFuture<'a, Result<T>>;

/// Makes a request under a schema, and is called again if that schema was out of date.
type Build<'a, T> = &'a (dyn Fn(&Table) -> Result<T> + Send + Sync);

struct Layers {
    env: Env,
    process: Arc<Process>,
    peers: Arc<Peers>,
    metadata: Arc<Metadata>,
    replicas: Arc<Replicas>,
    reads: Arc<ReadService>,
    router: Arc<Router>,
    coordinator: Arc<Coordinator>,
    inference: Arc<TypeInference>,
    trainer: Arc<Trainer>,
    tables: Arc<Tables>,
    backups: Arc<Backups>,
    admission: Admission,
    cluster: ClusterAdmin,
}

/// Builds a part from fields that are clones of the variables of the same names, and any others after a `;`.
macro_rules! part {
    ($part:ident { $($shared:ident),* $(; $($field:ident: $value:expr),*)? }) => {
        $part { $($shared: $shared.clone(),)* $($($field: $value),*)? }
    };
}

impl Node {
    /// Opens the data directory and listens for peers. The node then finds its cluster in the background:
    /// watch [`Node::is_ready`] and [`Node::failure`].
    pub fn start(config: NodeConfig) -> Reply<'static, Self> {
        Self::start_real(config).boxed()
    }

    /// As [`Node::start`], on a simulated machine. The addresses, TLS files and backup URL in `config` are not used.
    pub fn start_simulated(config: NodeConfig, simulated: Simulated) -> Reply<'static, Self> {
        let repository = Repository::on(simulated.env.clone(), simulated.backups.clone());
        async move { Self::start_on(simulated.env.clone(), config, Some(repository), Some(&simulated)).await }.boxed()
    }

    async fn start_real(config: NodeConfig) -> Result<Self> {
        check_name("node", &config.name)?;
        if config.peer_listen.ip().is_unspecified() && config.peer_advertise.is_none() {
            let listen = config.peer_listen;
            return Err(Error::invalid_argument(format!("peers cannot dial {listen}; pass --peer-advertise too")));
        }
        let env = Env::real();
        let repository = config.backup_url.as_deref().map(|url| Repository::open(&env, url)).transpose()?;
        Self::start_on(env, config, repository, None).await
    }

    async fn start_on(
        env: Env,
        config: NodeConfig,
        repository: Option<Repository>,
        simulated: Option<&Simulated>,
    ) -> Result<Self> {
        let (opener, root) = (env.clone(), config.data_dir.clone());
        let dir = Arc::new(blocking(&env, move || DataDir::open(&opener, &root)).await?);
        let Started { identity, peers, rebuilt_for } =
            Startup { env: &env, config: &config, dir: &dir, simulated }.open().await?;
        let (events, name) = (dir.events(), config.name.clone());
        let journal = match simulated {
            Some(_) => Journal::none(),
            None => blocking(&env, move || Ok(Journal::open(&events, &name))).await?,
        };
        let process = Process::new(env.clone(), config, dir, journal);
        process.record(EventKind::Start, format!("started with version {}", env!("CARGO_PKG_VERSION")));
        if let Some(damage) = rebuilt_for {
            process.record(EventKind::Repair, format!("started over, to be rebuilt from its peers: {damage}"));
        }
        let layers = Arc::new(Layers::new(env, process, peers, identity, repository));
        layers.peers.host.set_handler(Arc::new(Dispatcher(layers.clone())));
        let running = layers.clone();
        layers.process.spawn(async move {
            if let Err(error) = running.run().await {
                running.process.fail(error);
            }
        });
        Ok(Self(layers))
    }

    pub fn name(&self) -> &str {
        self.0.process.name()
    }

    /// Whether it can serve linearizable requests, and its own replicas have caught up since it started.
    pub fn is_ready(&self) -> bool {
        self.0.process.is_ready()
    }

    /// Waits until the node has become ready, or has stopped being so, apart from its own stop.
    pub async fn until_readiness_is(&self, wanted: bool) {
        self.0.process.until_readiness_is(wanted).await;
    }

    /// Waits until the node cannot go on: its cluster refused or removed it, or its log failed.
    pub async fn failure(&self) -> Error {
        self.0.process.failure().await
    }

    /// Stops being ready and gives its leaderships away. It still serves requests.
    pub async fn hand_over(&self) {
        self.0.process.leave();
        self.0.peers.host.hand_over().await;
    }

    /// Gives its leaderships away, stops all work and unlocks the data directory.
    pub async fn shutdown(&self) {
        let Layers { env, process, peers, metadata, replicas, .. } = &*self.0;
        metadata.stop_waiting();
        process.stop().await;
        peers.host.shutdown().await;
        replicas.close().await;
        process.join_threads().await;
        let journal = process.journal.clone();
        env.blocking(move || journal.close()).await.ok();
        process.dir.unlock();
    }

    pub fn write<'a>(
        &'a self,
        table: &'a str,
        request_id: Option<&'a str>,
        build: Build<'a, WriteRequest>,
    ) -> Reply<'a, WriteReply> {
        self.0.coordinator.write(table, request_id, build).boxed()
    }

    pub fn get<'a>(&'a self, table: &'a str, build: Build<'a, GetRequest>) -> Reply<'a, GetReply> {
        self.0.coordinator.get(table, build).boxed()
    }

    pub fn contains<'a>(&'a self, table: &'a str, build: Build<'a, ContainsRequest>) -> Reply<'a, Vec<bool>> {
        self.0.coordinator.contains(table, build).boxed()
    }

    pub fn query<'a>(&'a self, table: &'a str, request: QueryRequest) -> Reply<'a, QueryReply> {
        self.0.coordinator.query(table, request).boxed()
    }

    pub fn queries<'a>(&'a self, table: &'a str, batch: QueryBatch) -> Reply<'a, Vec<QueryReply>> {
        self.0.coordinator.queries(table, batch).boxed()
    }

    pub fn aggregate<'a>(&'a self, table: &'a str, request: AggregateRequest) -> Reply<'a, AggregateReply> {
        self.0.coordinator.aggregate(table, request).boxed()
    }

    pub fn scan<'a>(&'a self, table: &'a str, request: ScanRequest) -> Reply<'a, Scan> {
        self.0.coordinator.scan(table, request).boxed()
    }

    pub fn changes<'a>(&'a self, table: &'a str, request: ChangesRequest) -> Reply<'a, ChangesReply> {
        self.0.coordinator.changes(table, request).boxed()
    }

    /// Without `since`, the feed stands at the present.
    pub fn set_feed<'a>(&'a self, table: &'a str, name: &'a str, since: Option<&'a str>) -> Reply<'a, FeedInfo> {
        self.0.coordinator.set_feed(table, name, since).boxed()
    }

    pub fn get_feed<'a>(&'a self, table: &'a str, name: &'a str) -> Reply<'a, FeedInfo> {
        self.0.coordinator.get_feed(table, name).boxed()
    }

    pub fn list_feeds<'a>(&'a self, table: &'a str) -> Reply<'a, Vec<FeedInfo>> {
        self.0.coordinator.list_feeds(table).boxed()
    }

    pub fn drop_feed<'a>(&'a self, table: &'a str, name: &'a str) -> Reply<'a, ()> {
        self.0.coordinator.drop_feed(table, name).boxed()
    }

    pub fn verify<'a>(&'a self, table: &'a str) -> Reply<'a, VerifyReport> {
        self.0.coordinator.verify(table).boxed()
    }

    pub fn create_table<'a>(&'a self, name: &'a str, spec: TableSpec) -> Reply<'a, ()> {
        self.0.tables.create_table(name, spec).boxed()
    }

    pub fn describe_table<'a>(&'a self, name: &'a str) -> Reply<'a, TableDescription> {
        self.0.tables.describe_table(name).boxed()
    }

    pub fn list_tables(&self) -> Reply<'_, Vec<TableSummary>> {
        self.0.tables.list_tables().boxed()
    }

    pub fn alter_table<'a>(&'a self, name: &'a str, change: TableChange) -> Reply<'a, ()> {
        self.0.tables.alter_table(name, change).boxed()
    }

    pub fn clone_table<'a>(&'a self, name: &'a str, new_name: &'a str) -> Reply<'a, ()> {
        self.0.tables.clone_table(name, new_name).boxed()
    }

    pub fn rename_table<'a>(&'a self, name: &'a str, new_name: &'a str) -> Reply<'a, ()> {
        self.0.tables.rename_table(name, new_name).boxed()
    }

    pub fn drop_table<'a>(&'a self, name: &'a str) -> Reply<'a, ()> {
        self.0.tables.drop_table(name).boxed()
    }

    pub fn set_alias<'a>(&'a self, alias: &'a str, table: &'a str) -> Reply<'a, ()> {
        self.0.tables.set_alias(alias, table).boxed()
    }

    pub fn drop_alias<'a>(&'a self, alias: &'a str) -> Reply<'a, ()> {
        self.0.tables.drop_alias(alias).boxed()
    }

    /// The table that an alias stands for. Any other name stands for itself.
    pub fn resolve_name<'a>(&'a self, name: &'a str) -> Reply<'a, String> {
        self.0.tables.resolve_name(name).boxed()
    }

    /// On `node`, or on every node that is up.
    pub fn flush<'a>(&'a self, table: &'a str, node: Option<&'a str>) -> Reply<'a, ()> {
        self.0.tables.flush(table, node, false).boxed()
    }

    /// On `node`, or on every node that is up.
    pub fn compact<'a>(&'a self, table: &'a str, node: Option<&'a str>) -> Reply<'a, ()> {
        self.0.tables.flush(table, node, true).boxed()
    }

    pub fn create_snapshot<'a>(&'a self, table: &'a str, name: &'a str) -> Reply<'a, SnapshotInfo> {
        self.0.tables.create_snapshot(table, name).boxed()
    }

    pub fn list_snapshots<'a>(&'a self, table: &'a str) -> Reply<'a, Vec<SnapshotInfo>> {
        self.0.tables.list_snapshots(table).boxed()
    }

    pub fn drop_snapshot<'a>(&'a self, table: &'a str, name: &'a str) -> Reply<'a, ()> {
        self.0.tables.drop_snapshot(table, name).boxed()
    }

    pub fn create_backup<'a>(&'a self, table: &'a str) -> Reply<'a, BackupInfo> {
        self.0.backups.create_backup(table).boxed()
    }

    pub fn list_backups(&self) -> Reply<'_, Vec<BackupInfo>> {
        self.0.backups.list_backups().boxed()
    }

    pub fn delete_backup<'a>(&'a self, id: &'a str) -> Reply<'a, ()> {
        self.0.backups.delete_backup(id).boxed()
    }

    pub fn restore_backup<'a>(&'a self, id: &'a str, table: &'a str) -> Reply<'a, ()> {
        self.0.backups.restore_backup(id, table).boxed()
    }

    pub fn cluster_status(&self) -> Reply<'_, ClusterStatus> {
        self.0.cluster.status().boxed()
    }

    /// From every node that answers, newest first.
    pub fn events(&self, limit: usize) -> Reply<'_, Vec<Event>> {
        self.0.cluster.events(limit).map(Ok).boxed()
    }

    pub fn record_event(&self, kind: EventKind, message: String) {
        self.0.process.record(kind, message);
    }

    pub fn remove_node<'a>(&'a self, name: &'a str) -> Reply<'a, ()> {
        self.0.cluster.remove_node(name).boxed()
    }
}

impl Layers {
    fn new(env: Env, process: Process, peers: Peers, identity: Identity, repository: Option<Repository>) -> Self {
        let (process, peers) = (Arc::new(process), Arc::new(peers));
        let metadata = Arc::new(Metadata::new(env.clone(), process.dir.clone(), peers.clone(), identity));
        let replicas = Arc::new(Replicas::new(env.clone(), process.clone(), peers.clone(), metadata.clone()));
        let reads = Arc::new(ReadService::new(env.clone(), replicas.clone()));
        let router = Arc::new(Router::new(env.clone(), peers.clone(), metadata.clone(), replicas.clone()));
        let coordinator =
            Arc::new(part!(Coordinator { env, peers, metadata, reads, router; memory: process.config.memory }));
        let inference = Arc::new(part!(TypeInference { env, metadata, replicas, coordinator }));
        let trainer =
            Arc::new(part!(Trainer { env, peers, metadata, replicas, router; memory: process.config.memory }));
        let tables = Arc::new(
            part!(Tables { env, process, peers, metadata, replicas, router, inference, trainer; seedings: Default::default() }),
        );
        let backups = Arc::new(part!(Backups {
            env, process, peers, metadata, replicas, router, tables;
            repository: repository
        }));
        let admission = part!(Admission { process, peers, metadata });
        let cluster = part!(ClusterAdmin { process, peers, metadata });
        Self {
            env,
            process,
            peers,
            metadata,
            replicas,
            reads,
            router,
            coordinator,
            inference,
            trainer,
            tables,
            backups,
            admission,
            cluster,
        }
    }

    /// Enters the cluster, starts the background work, and waits for what the node cannot outlive.
    async fn run(&self) -> Result<()> {
        let Self { env, process, peers, metadata, replicas, tables, .. } = self;
        Joiner { env, process, peers, metadata }.enter_cluster().await?;
        let catalog_group = metadata.start().await?;

        maintenance::start(replicas)?;
        let watched = replicas.clone();
        process.spawn(async move { watched.disks.watch().await });
        let watched = replicas.clone();
        process.spawn(async move { watched.back_pressure.watch().await });
        process.spawn(reconcile::run(replicas.clone()));
        process.spawn(self.reads.clone().expire_leases());
        process.spawn(self.inference.clone().run());
        process.spawn(self.trainer.clone().run());
        process.spawn(part!(Rebalancer { env, process, peers, metadata }).run());
        process.spawn(part!(Splitter { env, process, peers, metadata }).run());
        process.spawn(part!(Cleanup { env, peers, metadata, tables }).run());
        process.spawn(part!(Health { env, process, peers, metadata, replicas }).run());
        process.spawn(gauges::run(env.clone(), process.clone(), peers.clone(), metadata.clone(), replicas.clone()));
        tokio::select! {
            biased;
            error = peers.host.log_failure() => Err(error.into()),
            Some(why) = catalog_group.halted() => {
                Err(Error::internal(format!("the catalog has halted on this node: {why}")))
            }
        }
    }

    async fn answer_control(&self, from: NodeId, request: &[u8]) -> Vec<u8> {
        fn reply<T: Serialize>(result: Result<T>) -> Vec<u8> {
            codec::encode(&result)
        }
        let Self { process, peers, metadata, replicas, backups, .. } = self;
        match codec::decode(request) {
            Ok(ControlRequest::Commit(proposal)) => reply(metadata.commit_here(proposal).await),
            Ok(ControlRequest::Survey(table)) => reply(Ok(replicas.report(table).await)),
            Ok(ControlRequest::Refresh) => reply(metadata.refresh().await.map(drop)),
            Ok(ControlRequest::WallClock) => reply(Ok(self.env.wall_clock())),
            Ok(ControlRequest::MiddleHash { table, shard }) => reply(replicas.middle_hash(table, shard).await),
            Ok(ControlRequest::PrepareSplit { table, shard, cuts }) => {
                reply(replicas.prepare_split(table, shard, &cuts).await)
            }
            Ok(ControlRequest::FillClone { table, clone, shard, position }) => {
                reply(replicas.fill_clone(table, clone, shard, position).await)
            }
            Ok(ControlRequest::CanLead { table, shard }) => reply(Ok(replicas.can_lead(table, shard))),
            Ok(ControlRequest::DiskFull(full)) => {
                replicas.disks.note(from, full);
                reply(Ok(()))
            }
            Ok(ControlRequest::FlushesBehind(behind)) => {
                replicas.back_pressure.note(from, behind);
                reply(Ok(()))
            }
            Ok(ControlRequest::Flush { table, compact }) => reply(replicas.flush(table, compact).await),
            Ok(ControlRequest::Upload { table, shard }) => reply(backups.upload_here(table, shard).await),
            Ok(ControlRequest::Download { table, shard, files }) => {
                reply(backups.download_here(table, shard, &files).await)
            }
            Ok(ControlRequest::Events { limit }) => reply(Ok(process.journal.newest(limit))),
            Ok(ControlRequest::Address(address)) => {
                peers.host.set_address(from, &address);
                reply(Ok(()))
            }
            Err(error) => reply::<()>(Err(error)),
        }
    }
}

struct Dispatcher(Arc<Layers>);

impl Handler for Dispatcher {
    /// A call arrives on Raft's threads, and is answered on those of requests.
    fn handle(&self, incoming: Incoming) -> BoxFuture<'static, Bytes> {
        // A short proposal only waits for Raft, and would wake a thread each way to do so.
        if incoming.call.method == method::PROPOSE && !Cost::Bytes(incoming.call.body.len()).is_heavy() {
            return self.answer(incoming);
        }
        let (env, answer) = (self.0.env.clone(), self.answer(incoming));
        let answer = async move { AbortOnDropHandle::new(env.spawn(answer)).await };
        answer.map(|answer| answer.unwrap_or_else(|failure| std::panic::resume_unwind(Box::new(failure)))).boxed()
    }
}

impl Dispatcher {
    fn answer(&self, Incoming { from, same_cluster, call }: Incoming) -> BoxFuture<'static, Bytes> {
        let node = self.0.clone();
        let span = match (&call.trace, node.process.config.trace_hooks) {
            (Some(parent), Some(hooks)) => {
                let span = tracing::info_span!("peer_call", node = node.process.name());
                (hooks.adopt)(&span, parent);
                span
            }
            _ => Span::none(),
        };
        let body = call.body;
        match call.method {
            method::JOIN => async move {
                let Ok(request) = codec::decode(&body) else { return Bytes::new() };
                node.admission.answer(request, same_cluster).await.into()
            }
            .boxed(),
            method::CONTROL if same_cluster => {
                async move { node.answer_control(from, &body).await.into() }.instrument(span).boxed()
            }
            method::PROPOSE if same_cluster => {
                async move { node.router.serve_proposal(body).await }.instrument(span).boxed()
            }
            method::READ if same_cluster => {
                async move { node.reads.serve_peer(body, &*node.router).await }.instrument(span).boxed()
            }
            method::TRAINING if same_cluster => {
                async move { node.trainer.serve_peer(body).await }.instrument(span).boxed()
            }
            // No reply is empty, so the caller takes this for a failure.
            _ => async { Bytes::new() }.boxed(),
        }
    }
}
