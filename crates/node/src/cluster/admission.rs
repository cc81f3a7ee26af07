//! How a node founds a cluster, joins one, and is found again at a new address.
//!
//! Founders greet each other until all have answered. Each then derives the same cluster id and the same
//! first catalog from the same set of node ids, so founding needs no agreement of its own. Every later
//! node is admitted by a change to the catalog.
//!
//! Invariant: a node id that has lost its log never votes again, because the id is lost with the log.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use lockstep_consensus::{Call, CallError, ClusterId, Group, Mark, Start, StateMachine};
use lockstep_model::limits::PATIENCE;
use lockstep_model::{Code, Error, NodeId, Result, codec, quoted};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};
use xxhash_rust::xxh3::xxh3_64;

use crate::catalog::{CATALOG_GROUP, Catalog, Change, Member};
use crate::data_dir::{Identity, Scratch};
use crate::node::blocking;
use crate::peer::method;
use crate::{Bootstrap, Node};

const RETRY_PAUSE: Duration = Duration::from_millis(100);
const GREETING_TIMEOUT: Duration = Duration::from_secs(2);
const REMINDER: Duration = Duration::from_secs(10);

/// The only calls that are answered for a node outside the cluster.
#[derive(Serialize, Deserialize)]
pub(crate) enum Knock {
    /// Gives a [`Greeting`].
    Hello { node: NodeId, address: String },
    /// Gives an [`Admitted`].
    Join { node: NodeId, member: Member, replace: bool, only_as_replacement: bool },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Greeting {
    node: NodeId,
    member: Member,
    /// Its `--peers`.
    peers: BTreeSet<String>,
    cluster: Option<ClusterId>,
    founders: BTreeMap<NodeId, Member>,
    catalog_index: u64,
    /// Whether the caller is a member as of `catalog_index`.
    knows_caller: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Admitted {
    cluster: ClusterId,
    addresses: BTreeMap<NodeId, String>,
}

impl Node {
    /// Gets this node into its cluster, if it is in none yet, and starts its replica of the catalog.
    pub(crate) async fn enter_cluster(&self) -> Result<Group> {
        if self.identity().cluster.is_none() {
            match &self.config().bootstrap {
                Bootstrap::Alone => self.found(BTreeMap::from([(self.id(), self.as_member())])).await?,
                Bootstrap::Peers(peers) => self.meet_founders(peers).await?,
                Bootstrap::Join(address) => self.join(std::slice::from_ref(address), false).await?,
            }
        }
        let identity = self.identity();
        identity.cluster.into_iter().for_each(|cluster| self.host().set_cluster(cluster));
        identity.addresses.iter().for_each(|(&node, address)| self.host().set_address(node, address));
        if let Bootstrap::Join(address) = &self.config().bootstrap
            && !identity.recovered
            && let Err(CallError::Refused(why)) = self.hello(address).await
        {
            return Err(Error::invalid_argument(format!("--join {address} refuses this node: {why}")));
        }
        self.load_catalog(&identity).await?;
        let voters: Vec<NodeId> = identity.founders.keys().copied().collect();
        let start = voters.first().copied().map_or(Start::Join, |leader| Start::Found { voters, leader });
        Ok(self.host().start_group(CATALOG_GROUP, start, self.inner.catalog.clone()).await?)
    }

    /// Tells every node that this one knows of where it is, and learns where they are.
    /// It fails if one of them shows that this node was removed.
    pub(crate) async fn greet_members(&self) -> Result<()> {
        let mut addresses: BTreeSet<String> = self.identity().addresses.into_values().collect();
        match &self.config().bootstrap {
            Bootstrap::Alone => {}
            Bootstrap::Peers(peers) => addresses.extend(peers.iter().cloned()),
            Bootstrap::Join(address) => drop(addresses.insert(address.clone())),
        }
        addresses.remove(&self.inner.address);
        let (catalog, cluster) = (self.catalog(), self.identity().cluster);
        for (address, answer) in addresses.iter().zip(join_all(addresses.iter().map(|a| self.hello(a))).await) {
            match answer {
                Ok(greeting) if greeting.cluster == cluster => {
                    let was_member = catalog.members.contains_key(&self.id());
                    if was_member && !greeting.knows_caller && greeting.catalog_index > catalog.index {
                        return Err(self.removed());
                    }
                    self.host().set_address(greeting.node, &greeting.member.address);
                }
                Err(CallError::Refused(why)) => tracing::warn!(address, why, "a peer refuses this node"),
                _ => {}
            }
        }
        Ok(())
    }

    pub(crate) fn removed(&self) -> Error {
        Error::invalid_argument(format!(
            "node {} was removed from its cluster; to use it again, empty {} and pass --join",
            quoted(self.name()),
            self.dir().root().display()
        ))
    }

    pub(crate) fn as_member(&self) -> Member {
        let (name, zone) = (self.name().to_owned(), self.config().zone.clone());
        Member { name, address: self.inner.address.clone(), zone, draining: false }
    }

    pub(crate) async fn answer_knock(&self, knock: Knock, same_cluster: bool) -> Vec<u8> {
        match knock {
            Knock::Hello { node, address } => {
                let (identity, catalog) = (self.identity(), self.catalog());
                let knows_caller = catalog.members.contains_key(&node);
                if same_cluster && knows_caller {
                    self.host().set_address(node, &address);
                }
                codec::encode(&Greeting {
                    node: self.id(),
                    member: self.as_member(),
                    peers: self.listed_peers(),
                    cluster: identity.cluster,
                    founders: identity.founders,
                    catalog_index: catalog.index,
                    knows_caller,
                })
            }
            Knock::Join { node, member, replace, only_as_replacement } => {
                codec::encode(&self.admit(node, member, replace, only_as_replacement).await)
            }
        }
    }

    async fn admit(&self, node: NodeId, member: Member, replace: bool, only_as_replacement: bool) -> Result<Admitted> {
        let catalog = self.refresh_catalog().await?;
        let name = quoted(&member.name);
        match catalog.members.iter().find(|(_, old)| old.name == member.name) {
            None if only_as_replacement => {
                let message = format!("--peers names a cluster that exists and has no node {name}; use --join");
                return Err(Error::invalid_argument(message));
            }
            Some((&id, old)) if replace && id != node && old.address != member.address && self.is_up(id) => {
                let message = format!("node {name} is running at {}; stop it before it is replaced", old.address);
                return Err(Error::already_exists(message));
            }
            _ => {}
        }
        let catalog = self.commit(Change::Admit { node, member, replace }).await?;
        let cluster = self.identity().cluster.ok_or_else(|| Error::unavailable("this node has no cluster yet"))?;
        Ok(Admitted { cluster, addresses: addresses_of(&catalog.members) })
    }

    async fn meet_founders(&self, peers: &[String]) -> Result<()> {
        let mut reminder = Instant::now() + REMINDER;
        loop {
            let answers = join_all(peers.iter().map(|address| self.hello(address))).await;
            if let Some(member) = answers.iter().flatten().find(|greeting| greeting.founders.contains_key(&self.id())) {
                return self.found(member.founders.clone()).await;
            }
            if answers.iter().flatten().any(|greeting| greeting.cluster.is_some()) {
                return self.join(peers, true).await;
            }
            match answers.into_iter().collect::<Result<Vec<Greeting>, CallError>>() {
                Ok(greetings) => return self.found(self.founders_among(greetings)?).await,
                Err(error) if Instant::now() >= reminder => {
                    tracing::warn!(%error, "a new cluster is waiting for all of --peers to answer");
                    reminder += REMINDER;
                }
                Err(_) => {}
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    fn founders_among(&self, greetings: Vec<Greeting>) -> Result<BTreeMap<NodeId, Member>> {
        let (mut founders, peers) = (BTreeMap::<NodeId, Member>::new(), self.listed_peers());
        for Greeting { node, member, peers: theirs, .. } in greetings {
            let name = quoted(&member.name);
            if theirs != peers {
                return Err(Error::invalid_argument(format!("node {name} was started with other --peers")));
            }
            if founders.iter().any(|(&id, other)| id != node && other.name == member.name) {
                return Err(Error::invalid_argument(format!(
                    "two of --peers are named {name}; give each its own --name"
                )));
            }
            founders.insert(node, member);
        }
        if !founders.contains_key(&self.id()) {
            let own = &self.inner.address;
            return Err(Error::invalid_argument(format!("--peers must include this node's own address, {own}")));
        }
        Ok(founders)
    }

    async fn found(&self, founders: BTreeMap<NodeId, Member>) -> Result<()> {
        let voters: Vec<NodeId> = founders.keys().copied().collect();
        let cluster = ClusterId(xxh3_64(&codec::encode(&voters)));
        let (machine, catalog) = (self.inner.catalog.clone(), Arc::new(Catalog::founded_by(founders.clone())));
        blocking(move || machine.store(catalog, Mark::seeded(&voters))).await?;
        tracing::info!(%cluster, nodes = founders.len(), "founding a cluster");
        let addresses = addresses_of(&founders);
        self.store_identity(Identity { cluster: Some(cluster), founders, addresses, ..self.identity() }).await
    }

    async fn join(&self, through: &[String], only_as_replacement: bool) -> Result<()> {
        let (node, member, replace) = (self.id(), self.as_member(), self.config().replace);
        let knock = Knock::Join { node, member, replace, only_as_replacement };
        let others: Vec<&String> = through.iter().filter(|&address| *address != self.inner.address).collect();
        let mut reminder = Instant::now() + REMINDER;
        for address in others.into_iter().cycle() {
            let why = match self.knock::<Result<Admitted>>(address, &knock, 2 * PATIENCE).await {
                Ok(Ok(Admitted { cluster, addresses })) => {
                    tracing::info!(%cluster, "joined a cluster");
                    return self
                        .store_identity(Identity { cluster: Some(cluster), addresses, ..self.identity() })
                        .await;
                }
                Ok(Err(error)) if error.code != Code::Unavailable => return Err(error),
                Err(CallError::Refused(why)) => return Err(Error::invalid_argument(why).at(address)),
                Ok(Err(error)) => error.to_string(),
                Err(error) => error.to_string(),
            };
            if Instant::now() >= reminder {
                tracing::warn!(address, why, "waiting to join the cluster");
                reminder += REMINDER;
            }
            sleep(RETRY_PAUSE).await;
        }
        Err(Error::invalid_argument("--join must name another node"))
    }

    /// Reads the catalog's file, or takes a peer's in place of one that is damaged.
    async fn load_catalog(&self, identity: &Identity) -> Result<()> {
        let has_log = self.host().stored_groups().contains(&CATALOG_GROUP);
        if !has_log && identity.founders.is_empty() && !self.dir().catalog().exists() {
            return Ok(());
        }
        let machine = self.inner.catalog.clone();
        let damage = match blocking(move || machine.load()).await {
            Ok(()) if has_log || self.catalog().index == 0 => return Ok(()),
            Err(damage) if has_log => damage,
            _ => {
                return Err(Error::internal(format!(
                    "the log in {} is missing; empty the data directory and start with --replace",
                    self.dir().log().display()
                )));
            }
        };
        for &peer in identity.addresses.keys().filter(|&&peer| peer != self.id()).cycle() {
            tracing::error!(%damage, "fetching the catalog from a peer");
            if let Ok((path, mark)) = self.host().fetch_checkpoint(CATALOG_GROUP, peer).await {
                let (machine, files) = (self.inner.catalog.clone(), Scratch::adopt(path));
                let install = move || machine.install(files.path(), &mark).map_err(|e| Error::internal(e.to_string()));
                return blocking(install).await;
            }
            sleep(5 * RETRY_PAUSE).await;
        }
        Err(damage)
    }

    fn listed_peers(&self) -> BTreeSet<String> {
        match &self.config().bootstrap {
            Bootstrap::Peers(peers) => peers.iter().cloned().collect(),
            _ => BTreeSet::new(),
        }
    }

    async fn hello(&self, address: &str) -> Result<Greeting, CallError> {
        let knock = Knock::Hello { node: self.id(), address: self.inner.address.clone() };
        self.knock(address, &knock, GREETING_TIMEOUT).await
    }

    async fn knock<T: DeserializeOwned>(&self, address: &str, knock: &Knock, wait: Duration) -> Result<T, CallError> {
        let call = Call { method: method::KNOCK, body: codec::encode(knock).into(), trace: None };
        let silent = |_| CallError::Unknown(format!("{address} does not answer"));
        let reply = timeout(wait, self.host().call_address(address, call)).await.map_err(silent)??;
        codec::decode(&reply).map_err(|error| CallError::Unknown(error.message))
    }
}

pub(crate) fn addresses_of(members: &BTreeMap<NodeId, Member>) -> BTreeMap<NodeId, String> {
    members.iter().map(|(&node, member)| (node, member.address.clone())).collect()
}
