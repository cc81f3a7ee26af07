//! What nodes say to each other, apart from Raft's own messages. Serde names are part of the peer protocol.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use lockstep_catalog::Member;
use lockstep_consensus::ClusterId;
use lockstep_model::{Error, FeatureLevel, NodeId, Position, SchemaVersion, ShardId, Table, TableId};
use lockstep_shard::QueryId;
use serde::{Deserialize, Serialize};

use crate::env::Identity;

/// These numbers are part of the peer protocol.
pub mod method {
    pub const JOIN: u32 = 0;
    pub const CONTROL: u32 = 1;
    pub const PROPOSE: u32 = 2;
    pub const READ: u32 = 3;
    pub const TRAINING: u32 = 4;
}

/// The only calls that are answered for a node outside the cluster.
#[derive(Serialize, Deserialize)]
pub enum JoinRequest {
    /// Gives a [`Greeting`].
    Hello { node: NodeId, address: String },
    /// Asks to become a member. Gives a `Result` of [`Admitted`], as the next does.
    Join { node: NodeId, member: Member, replace: bool, only_as_replacement: bool },
    /// Asks to take the place of the member at this name and address, whose log or identity is damaged.
    StartOver { node: NodeId, member: Member },
}

#[derive(Serialize, Deserialize)]
pub struct Greeting {
    pub node: NodeId,
    pub member: Member,
    /// Its `--peers`.
    pub peers: BTreeSet<String>,
    pub cluster: Option<ClusterId>,
    pub founders: BTreeMap<NodeId, Member>,
    #[serde(default)]
    pub founding_level: FeatureLevel,
    /// The highest that its build has.
    #[serde(default)]
    pub build_level: FeatureLevel,
    pub catalog_index: u64,
    /// Whether the caller is a member as of `catalog_index`.
    pub knows_caller: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Admitted {
    pub cluster: ClusterId,
    pub catalog_index: u64,
    pub addresses: BTreeMap<NodeId, String>,
}

impl Admitted {
    pub fn grant(self, to: Identity) -> Identity {
        Identity { cluster: Some(self.cluster), admitted_at: self.catalog_index, addresses: self.addresses, ..to }
    }
}

/// A call off the data path. The method of `Peers` that sends each says what it gives.
#[derive(Debug, Serialize, Deserialize)]
pub enum ControlRequest {
    Commit(Bytes),
    /// Reports on the replicas of one table once they are current, or on all replicas as they are.
    Survey(Option<TableId>),
    CanLead {
        table: TableId,
        shard: ShardId,
    },
    DiskFull(bool),
    Flush {
        table: TableId,
        compact: bool,
    },
    Upload {
        table: TableId,
        shard: ShardId,
    },
    Download {
        table: TableId,
        shard: ShardId,
        files: Vec<StoredFile>,
    },
    /// Only for a peer whose build has the second feature level.
    Events {
        limit: usize,
    },
    /// Where the caller, who leads the catalog, can be reached. Only for such a peer too.
    Address(String),
    /// Succeeds once the peer has every change of the catalog so far. Only for such a peer too.
    Refresh,
    /// This and those that follow need the second feature level.
    WallClock,
    /// Whether the caller's memtables are over their budget.
    FlushesBehind(bool),
    MiddleHash {
        table: TableId,
        shard: ShardId,
    },
    PrepareSplit {
        table: TableId,
        shard: ShardId,
        cuts: Vec<u64>,
    },
    /// Fills a shard of `clone` with the rows that the same shard of `table` had at `position`.
    FillClone {
        table: TableId,
        clone: TableId,
        shard: ShardId,
        position: Position,
    },
}

/// One shard's part of a backup. It is stored in the backup's manifest too.
#[derive(Serialize, Deserialize)]
pub struct ShardBackup {
    pub node: NodeId,
    pub schema: SchemaVersion,
    pub rows: u64,
    pub files: Vec<StoredFile>,
    pub bytes_uploaded: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredFile {
    /// Its name in the replica's directory.
    pub name: String,
    /// Its name in the store, which stands for its content.
    pub object: String,
    pub bytes: u64,
}

/// Which rows one step of a read is about.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ReadTarget {
    pub table: TableId,
    pub schema: SchemaVersion,
    pub shard: ShardId,
    /// First catch up with everything that the leader has committed.
    pub linearizable: bool,
    /// First apply this position.
    pub floor: Position,
    /// Read at this position instead of the latest.
    pub exactly: Option<Position>,
    /// Keeps the rows readable on the replica between the steps of a long scan.
    pub lease: Option<LeaseId>,
    /// Has another node count its reply. The steps that name one query share an account there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub query: Option<QueryId>,
    /// How long the replica may take to catch up.
    pub patience: Duration,
}

/// Drawn at random for each scan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LeaseId(pub u64);

/// Why one step of a request gave no answer.
#[derive(Debug, Serialize, Deserialize)]
pub enum Failure {
    /// Trying again would give the same.
    Final(Error),
    /// Another replica, or a later attempt, may succeed.
    Passing(Error),
    /// A shard has this schema, and the attempt was planned for another.
    OtherSchema(Arc<Table>),
}

pub type Step<T> = Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl Failure {
    pub fn unavailable(cause: impl ToString) -> Self {
        Self::Passing(Error::unavailable(cause.to_string()))
    }

    pub fn into_error(self) -> Error {
        match self {
            Self::Final(error) | Self::Passing(error) => error,
            Self::OtherSchema(_) => Error::unavailable("the table's schema is changing"),
        }
    }
}
