//! Converts between `openraft`'s types and our own messages, which alone are stored or sent.

use bytes::Bytes;
use lockstep_proto::peer as pb;
use openraft::EntryPayload;
use openraft::raft::AppendEntriesRequest;
use prost::Message;

use super::{Entry, LeaderId, LogId, Membership, Payload, SnapshotMeta, StoredMembership, Types, Vote};
use crate::Mark;

/// A message that does not decode, or lacks a field that it needs.
#[derive(Debug, thiserror::Error)]
#[error("malformed Raft message: {0}")]
pub struct Malformed(String);

pub fn decode<M: Message + Default>(bytes: Bytes) -> Result<M, Malformed> {
    M::decode(bytes).map_err(|error| Malformed(error.to_string()))
}

pub fn encode(message: &impl Message) -> Bytes {
    message.encode_to_vec().into()
}

pub fn required<T>(field: Option<T>, name: &str) -> Result<T, Malformed> {
    field.ok_or_else(|| Malformed(format!("no {name}")))
}

pub fn put_id(id: LogId) -> pb::LogId {
    pb::LogId { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
}

pub fn get_id(id: pb::LogId) -> LogId {
    LogId::new(LeaderId { term: id.term, node_id: id.leader }, id.index)
}

pub fn put_vote(vote: Vote) -> pb::Vote {
    pb::Vote { term: vote.leader_id.term, node: vote.leader_id.node_id, committed: vote.committed }
}

pub fn get_vote(vote: pb::Vote) -> Vote {
    Vote { leader_id: LeaderId { term: vote.term, node_id: vote.node }, committed: vote.committed }
}

fn put_membership(membership: &Membership) -> pb::Membership {
    let sets = membership.get_joint_config().iter();
    pb::Membership {
        voters: sets.map(|set| pb::Voters { nodes: set.iter().copied().collect() }).collect(),
        learners: membership.learner_ids().collect(),
    }
}

fn get_membership(membership: pb::Membership) -> Membership {
    let sets = membership.voters.into_iter().map(|set| set.nodes.into_iter().collect());
    Membership::new_with_defaults(sets.collect(), membership.learners)
}

pub fn put_entry(entry: &Entry) -> pb::Entry {
    let content = match &entry.payload {
        EntryPayload::Blank => None,
        EntryPayload::Normal(payload) => Some(pb::entry::Content::Payload(payload.0.clone())),
        EntryPayload::Membership(membership) => Some(pb::entry::Content::Membership(put_membership(membership))),
    };
    pb::Entry { id: Some(put_id(entry.log_id)), content }
}

pub fn get_entry(entry: pb::Entry) -> Result<Entry, Malformed> {
    let payload = match entry.content {
        None => EntryPayload::Blank,
        Some(pb::entry::Content::Payload(bytes)) => EntryPayload::Normal(Payload(bytes)),
        Some(pb::entry::Content::Membership(membership)) => EntryPayload::Membership(get_membership(membership)),
    };
    Ok(Entry { log_id: get_id(required(entry.id, "log id")?), payload })
}

pub fn put_append(append: &AppendEntriesRequest<Types>) -> pb::Append {
    pb::Append {
        vote: Some(put_vote(append.vote)),
        previous: append.prev_log_id.map(put_id),
        committed: append.leader_commit.map(put_id),
        entries: append.entries.iter().map(put_entry).collect(),
    }
}

pub fn get_append(append: pb::Append) -> Result<AppendEntriesRequest<Types>, Malformed> {
    Ok(AppendEntriesRequest {
        vote: get_vote(required(append.vote, "vote")?),
        prev_log_id: append.previous.map(get_id),
        leader_commit: append.committed.map(get_id),
        entries: append.entries.into_iter().map(get_entry).collect::<Result<_, _>>()?,
    })
}

pub fn put_mark(applied: LogId, membership: &StoredMembership) -> Mark {
    let mark = pb::Mark {
        applied: Some(put_id(applied)),
        membership_id: membership.log_id().map(put_id),
        membership: Some(put_membership(membership.membership())),
    };
    Mark { index: applied.index, bytes: encode(&mark) }
}

/// The result always has a `last_log_id`.
pub fn get_mark(bytes: Bytes) -> Result<SnapshotMeta, Malformed> {
    let mark: pb::Mark = decode(bytes)?;
    let membership = get_membership(required(mark.membership, "membership")?);
    Ok(SnapshotMeta {
        last_log_id: Some(get_id(required(mark.applied, "log id")?)),
        last_membership: StoredMembership::new(mark.membership_id.map(get_id), membership),
    })
}
