//! Converts between `openraft`'s types and our own messages, which alone are stored or sent.

use bytes::Bytes;
use lockstep_model::{Incarnation, NodeId, ReplicaId};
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

fn member(node: u64, incarnation: u64) -> ReplicaId {
    ReplicaId { node: NodeId(node), incarnation: Incarnation(incarnation) }
}

pub fn put_id(id: LogId) -> pb::LogId {
    let LeaderId { term, node_id: leader } = id.leader_id;
    pb::LogId { term, leader: leader.node.0, incarnation: leader.incarnation.0, index: id.index }
}

pub fn get_id(id: pb::LogId) -> LogId {
    LogId::new(LeaderId { term: id.term, node_id: member(id.leader, id.incarnation) }, id.index)
}

pub fn put_vote(vote: Vote) -> pb::Vote {
    let LeaderId { term, node_id: leader } = vote.leader_id;
    pb::Vote { term, node: leader.node.0, incarnation: leader.incarnation.0, committed: vote.committed }
}

pub fn get_vote(vote: pb::Vote) -> Vote {
    let leader_id = LeaderId { term: vote.term, node_id: member(vote.node, vote.incarnation) };
    Vote { leader_id, committed: vote.committed }
}

/// The members' nodes, and their incarnations unless all are 0.
fn put_members(members: impl Iterator<Item = ReplicaId>) -> (Vec<u64>, Vec<u64>) {
    let (nodes, mut incarnations): (_, Vec<u64>) = members.map(|member| (member.node.0, member.incarnation.0)).unzip();
    if incarnations.iter().all(|&incarnation| incarnation == 0) {
        incarnations.clear();
    }
    (nodes, incarnations)
}

fn get_members(nodes: Vec<u64>, incarnations: Vec<u64>) -> impl Iterator<Item = ReplicaId> {
    let incarnations = incarnations.into_iter().chain(std::iter::repeat(0));
    nodes.into_iter().zip(incarnations).map(|(node, incarnation)| member(node, incarnation))
}

fn put_membership(membership: &Membership) -> pb::Membership {
    let sets = membership.get_joint_config().iter().map(|set| put_members(set.iter().copied()));
    let voters = sets.map(|(nodes, incarnations)| pb::Voters { nodes, incarnations }).collect();
    let (learners, learner_incarnations) = put_members(membership.non_write_voter_ids());
    pb::Membership { voters, learners, learner_incarnations }
}

fn get_membership(membership: pb::Membership) -> Membership {
    let sets = membership.voters.into_iter().map(|set| get_members(set.nodes, set.incarnations).collect());
    Membership::new_with_defaults(sets.collect(), get_members(membership.learners, membership.learner_incarnations))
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

/// The result's entries go on from `prev_log_id` with no gap, which the log asserts.
pub fn get_append(append: pb::Append) -> Result<AppendEntriesRequest<Types>, Malformed> {
    let (prev_log_id, leader_commit) = (append.previous.map(get_id), append.committed.map(get_id));
    let entries: Vec<Entry> = append.entries.into_iter().map(get_entry).collect::<Result<_, _>>()?;
    let mut previous = prev_log_id;
    for Entry { log_id, .. } in &entries {
        if log_id.index.checked_sub(1) != previous.map(|id| id.index) || Some(*log_id) < previous {
            return Err(Malformed(format!("entry {} does not follow the one before it", log_id.index)));
        }
        previous = Some(*log_id);
    }
    Ok(AppendEntriesRequest { vote: get_vote(required(append.vote, "vote")?), prev_log_id, leader_commit, entries })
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

#[cfg(test)]
mod tests {
    use super::*;

    fn mark_of(leader: ReplicaId, voters: &[ReplicaId], learner: ReplicaId) -> (SnapshotMeta, Bytes) {
        let id = LogId::new(LeaderId { term: 3, node_id: leader }, 9);
        let membership = Membership::new_with_defaults(vec![voters.iter().copied().collect()], [learner]);
        let membership = StoredMembership::new(None, membership);
        let bytes = put_mark(id, &membership).bytes;
        (SnapshotMeta { last_log_id: Some(id), last_membership: membership }, bytes)
    }

    #[test]
    fn incarnation_0_has_the_bytes_of_feature_level_1() {
        let node = |node: u8| [node, 0, 0, 0, 0, 0, 0, 0];
        let (meta, bytes) = mark_of(member(1, 0), &[member(1, 0)], member(2, 0));
        let applied = [&[0x0a, 13, 0x08, 3, 0x11][..], &node(1), &[0x18, 9]].concat();
        let membership = [&[0x1a, 22, 0x0a, 10, 0x0a, 8][..], &node(1), &[0x12, 8], &node(2)].concat();
        assert_eq!(bytes, [applied, membership].concat());
        assert_eq!(get_mark(bytes).unwrap(), meta);
        let vote = encode(&put_vote(Vote::new_committed(3, member(1, 0))));
        assert_eq!(vote, [&[0x08, 3, 0x11][..], &node(1), &[0x18, 1]].concat());
    }

    #[test]
    fn an_append_with_a_gap_is_malformed() {
        let is_taken = |previous: Option<u64>, indexes: &[u64]| {
            let id = |index| pb::LogId { index, ..Default::default() };
            let entries = indexes.iter().map(|&index| pb::Entry { id: Some(id(index)), content: None }).collect();
            let vote = Some(pb::Vote::default());
            get_append(pb::Append { vote, previous: previous.map(id), committed: None, entries }).is_ok()
        };
        assert!(is_taken(None, &[0, 1]) && is_taken(Some(4), &[5, 6]) && is_taken(Some(4), &[]));
        assert!(!is_taken(None, &[1]) && !is_taken(Some(4), &[5, 7]) && !is_taken(Some(u64::MAX), &[0]));
    }

    #[test]
    fn several_incarnations_of_one_node_stay_apart() {
        let (meta, bytes) = mark_of(member(1, 7), &[member(1, 0), member(1, 7), member(2, 0)], member(2, 8));
        assert_eq!(get_mark(bytes).unwrap(), meta);
        let vote = Vote::new(3, member(1, 7));
        assert_eq!(get_vote(put_vote(vote)), vote);
    }
}
