//! Who a node is and where it belongs: all that it must know before it can read the catalog.

use std::collections::BTreeMap;

use lockstep_catalog::Member;
use lockstep_consensus::ClusterId;
use lockstep_env::Env;
use lockstep_model::{FeatureLevel, NodeId};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub node: NodeId,
    pub name: String,
    /// `None` until the node has founded or joined one.
    pub cluster: Option<ClusterId>,
    /// A catalog index at which it was a member. If a later catalog lacks it, it was removed.
    pub admitted_at: u64,
    /// The cluster's first members, if this node is one of them.
    pub founders: BTreeMap<NodeId, Member>,
    /// The feature level at which they founded it.
    #[serde(default, skip_serializing_if = "FeatureLevel::is_first")]
    pub founding_level: FeatureLevel,
    /// The cluster's feature level, and so this file's format: a build below it refuses the directory untouched.
    #[serde(default, skip_serializing_if = "FeatureLevel::is_first")]
    pub level: FeatureLevel,
    /// The members' peer addresses, for when the catalog has not arrived or is damaged.
    pub addresses: BTreeMap<NodeId, String>,
    pub recovery: Option<RecoveryStage>,
    /// The other files in the directory are those of the node that this one replaces, and must go.
    #[serde(default)]
    pub has_leftovers: bool,
}

/// How far a forced recovery of this node has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RecoveryStage {
    /// What the survivors' logs hold is being written into this node's files.
    Gathering,
    /// The files hold everything, and are becoming the start of new logs.
    Refounding,
    /// The node is cut off from the cluster that its command line names.
    Done,
}

impl Identity {
    pub fn draw(env: &Env, name: &str) -> Self {
        Self {
            node: NodeId(env.random::<u64>().max(1)),
            name: name.to_owned(),
            cluster: None,
            admitted_at: 0,
            founders: BTreeMap::new(),
            founding_level: FeatureLevel::FIRST,
            level: FeatureLevel::FIRST,
            addresses: BTreeMap::new(),
            recovery: None,
            has_leftovers: false,
        }
    }

    pub fn is_recovering(&self) -> bool {
        self.recovery.is_some_and(|stage| stage != RecoveryStage::Done)
    }
}
