//! How nodes tell each other who and where they are without the catalog: before they have one, or at a new address.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::join_all;
use lockstep_consensus::{Call, CallError, ClusterId, Host};
use lockstep_model::{Error, NodeId, Result, codec, quoted};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::catalog::Member;
use crate::identity::Identity;
use crate::peer::method;
use crate::{Bootstrap, Node};

const GREETING_TIMEOUT: Duration = Duration::from_secs(2);

/// The only calls that are answered for a node outside the cluster.
#[derive(Serialize, Deserialize)]
pub(crate) enum Knock {
    /// Gives a [`Greeting`].
    Hello { node: NodeId, address: String },
    /// Asks to become a member.
    Join { node: NodeId, member: Member, replace: bool, only_as_replacement: bool },
    /// Asks to take the place of the member at this name and address, whose log or identity is damaged.
    StartOver { node: NodeId, member: Member },
}

#[derive(Serialize, Deserialize)]
pub(super) struct Greeting {
    pub node: NodeId,
    pub member: Member,
    /// Its `--peers`.
    pub peers: BTreeSet<String>,
    pub cluster: Option<ClusterId>,
    pub founders: BTreeMap<NodeId, Member>,
    pub catalog_index: u64,
    /// Whether the caller is a member as of `catalog_index`.
    pub knows_caller: bool,
}

impl Node {
    /// Tells every node that this one knows of where it is, and learns where they are.
    /// It fails if one of them shows that this node was removed.
    pub(crate) async fn greet_members(&self) -> Result<()> {
        let Identity { addresses, cluster, admitted_at, recovery, .. } = self.identity();
        let mut addresses: BTreeSet<String> = addresses.into_values().collect();
        match &self.config().bootstrap {
            _ if recovery.is_some() => {}
            Bootstrap::Alone => {}
            Bootstrap::Peers(peers) => addresses.extend(peers.iter().cloned()),
            Bootstrap::Join(address) => drop(addresses.insert(address.clone())),
        }
        addresses.remove(&self.inner.address);
        for (address, answer) in addresses.iter().zip(join_all(addresses.iter().map(|a| self.hello(a))).await) {
            match answer {
                Ok(greeting) if greeting.cluster == cluster => {
                    if !greeting.knows_caller && greeting.catalog_index > admitted_at {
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
            Knock::StartOver { node, member } => codec::encode(&self.admit_again(node, member).await),
        }
    }

    pub(super) fn listed_peers(&self) -> BTreeSet<String> {
        match &self.config().bootstrap {
            Bootstrap::Peers(peers) => peers.iter().cloned().collect(),
            _ => BTreeSet::new(),
        }
    }

    pub(super) async fn hello(&self, address: &str) -> Result<Greeting, CallError> {
        let knock = Knock::Hello { node: self.id(), address: self.inner.address.clone() };
        knock.send(self.host(), address, GREETING_TIMEOUT).await
    }
}

impl Knock {
    pub async fn send<T: DeserializeOwned>(&self, host: &Host, address: &str, wait: Duration) -> Result<T, CallError> {
        let call = Call { method: method::KNOCK, body: codec::encode(self).into(), trace: None };
        let silent = |_| CallError::Unknown(format!("{address} does not answer"));
        let reply = timeout(wait, host.call_address(address, call)).await.map_err(silent)??;
        codec::decode(&reply).map_err(|error| CallError::Unknown(error.message))
    }
}
