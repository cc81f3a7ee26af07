//! One attempt to get an entry into a shard's log: here, or through a call to the node that is thought to lead.

use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use lockstep_consensus::{CallError, ProposeError};
use lockstep_model::{Applied, Error, NodeId, ShardId, TableId, codec};
use serde::{Deserialize, Serialize};

use crate::peers::{Peers, method};
use crate::replica::Replicas;

const ADDRESS_BYTES: usize = 8 + 4 + 1;

/// Whether an entry needs disk space and memory for good. One that frees them is never held back. Deletes count as
/// freeing, unless a leader that is short of either finds that they would add tombstones of absent keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Growth {
    Adds,
    Frees,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Address {
    pub table: TableId,
    pub shard: ShardId,
    pub growth: Growth,
}

impl Address {
    /// The address follows the entry, so that the entry need not be copied.
    pub fn message(self, mut entry: Vec<u8>) -> Bytes {
        entry.put_u64_le(self.table.0);
        entry.put_u32_le(self.shard.0);
        entry.put_u8(u8::from(self.growth == Growth::Adds));
        entry.into()
    }

    /// Leaves the entry.
    fn take_from(message: &mut Bytes) -> Option<Self> {
        let mut trailer = message.split_off(message.len().checked_sub(ADDRESS_BYTES)?);
        let (table, shard) = (TableId(trailer.get_u64_le()), ShardId(trailer.get_u32_le()));
        Some(Self { table, shard, growth: if trailer.get_u8() == 0 { Growth::Frees } else { Growth::Adds } })
    }
}

/// Why one attempt gave no reply.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum ProposeFailure {
    /// It is in no log. The node names the leader, if it knows one.
    Elsewhere(Option<NodeId>),
    /// It is in no log, for this reason; another node may take it.
    Unserved(String),
    /// It is in no log, and trying again at once would not help.
    Refused(Error),
    /// It may apply.
    Unknown(String),
}

pub(super) type Delivered = Result<Applied, ProposeFailure>;

pub(super) struct Courier {
    pub peers: Arc<Peers>,
    pub replicas: Arc<Replicas>,
}

impl Courier {
    /// Takes an [`Address::message`], and has no deadline.
    pub async fn deliver(&self, leader: NodeId, message: Bytes) -> Delivered {
        let unreadable = |error: Error| ProposeFailure::Unknown(error.message);
        let reply = match leader == self.peers.own_id() {
            true => self.propose_here(message).await?,
            false => match self.peers.call(leader, method::PROPOSE, message).await {
                Ok(reply) => codec::decode::<Result<Bytes, _>>(&reply).map_err(unreadable)??,
                Err(CallError::NotDelivered(why) | CallError::Refused(why)) => Err(ProposeFailure::Unserved(why))?,
                Err(CallError::Unknown(why)) => Err(ProposeFailure::Unknown(why))?,
            },
        };
        codec::decode(&reply).map_err(unreadable)
    }

    pub async fn propose_here(&self, mut entry: Bytes) -> Result<Bytes, ProposeFailure> {
        let short = || ProposeFailure::Refused(Error::internal("a forwarded entry is cut short"));
        let Address { table, shard, growth } = Address::take_from(&mut entry).ok_or_else(short)?;
        let Some(replica) = self.replicas.get(table, shard) else {
            let outage = self.replicas.outage(table, shard);
            return Err(outage.map_or(ProposeFailure::Elsewhere(None), ProposeFailure::Unserved));
        };
        if !replica.is_leader() {
            return Err(ProposeFailure::Elsewhere(replica.group().leader()));
        }
        let Replicas { disks, back_pressure, .. } = &*self.replicas;
        let is_short = || disks.check_space(table, shard).is_err() || back_pressure.check(table, shard).is_err();
        if growth == Growth::Adds || is_short() && replica.adds_tombstones(entry.clone()).await {
            disks.check_space(table, shard).map_err(ProposeFailure::Refused)?;
            back_pressure.wait(table, shard).await.map_err(ProposeFailure::Refused)?;
        }
        replica.propose(entry.into()).await.map_err(|error| match error {
            ProposeError::NotLeader { hint } => ProposeFailure::Elsewhere(hint),
            ProposeError::Overloaded => ProposeFailure::Refused(Error::overloaded(error.to_string())),
            ProposeError::Unknown => ProposeFailure::Unknown(error.to_string()),
        })
    }
}
