//! The operator's view of the members and their events, and the request that removes one.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use lockstep_catalog::{Catalog, Change, Member, Planner, has_majority, voter_count};
use lockstep_model::{ClusterStatus, Event, EventKind, NodeId, NodeState, NodeStatus, Result, quoted};

use crate::env::Process;
use crate::metadata::Metadata;
use crate::peers::Peers;
use crate::replica::members::CLOSE_ENTRIES;

/// Status matters most when there is no majority, so it then goes by this node's own catalog.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct ClusterAdmin {
    pub process: Arc<Process>,
    pub peers: Arc<Peers>,
    pub metadata: Arc<Metadata>,
}

impl ClusterAdmin {
    pub async fn status(&self) -> Result<ClusterStatus> {
        let catalog = self.metadata.refresh_within(REFRESH_TIMEOUT).await.unwrap_or_else(|| self.metadata.catalog());
        let voters = self.metadata.group().map(|group| group.status().voters).unwrap_or_default();
        let voters: Vec<NodeId> = voters.iter().map(|voter| voter.node).collect();
        let survey = self.peers.survey(catalog.members.keys().copied(), None).await;

        let status_of = |(&node, member): (&NodeId, &Member)| {
            let majority_without = |group: &[NodeId], is_able: &dyn Fn(NodeId) -> bool| {
                !group.contains(&node) || has_majority(group, |peer| peer != node && is_able(peer))
            };
            let mut status = NodeStatus {
                name: member.name.clone(),
                state: match survey.node(node) {
                    _ if member.draining => NodeState::Draining,
                    Some(_) => NodeState::Up,
                    None => NodeState::Down,
                },
                peer_address: member.address.clone(),
                zone: member.zone.clone(),
                version: survey.node(node).map(|report| report.version.clone()),
                feature_level: self.peers.level_of(node).map(|level| level.0),
                needed_by: Vec::new(),
                catalog_voter: voters.contains(&node),
                replicas: 0,
                leaders: 0,
                lag: 0,
                safe_to_stop: majority_without(&voters, &|peer| survey.node(peer).is_some_and(|report| report.ready)),
            };
            for record in catalog.live_tables() {
                let mut can_spare_it = true;
                for (shard, placement) in record.placements().filter(|(_, placement)| placement.is_held_by(node)) {
                    let replicas = survey.shard(record.table.id, shard, placement);
                    let is_able =
                        |peer| replicas.of(peer).is_some_and(|own| own.caught_up && replicas.lag(own) <= CLOSE_ENTRIES);
                    status.replicas += 1;
                    status.leaders += u64::from(replicas.leader() == Some(node));
                    status.lag = status.lag.max(replicas.of(node).map_or(0, |own| replicas.lag(own)));
                    can_spare_it &=
                        majority_without(&placement.nodes, &is_able) && majority_without(&placement.goal, &is_able);
                }
                status.needed_by.extend((!can_spare_it).then(|| record.table.name.clone()));
            }
            status.safe_to_stop &= status.needed_by.is_empty();
            status
        };
        let mut nodes: Vec<NodeStatus> = catalog.members.iter().map(status_of).collect();
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(ClusterStatus {
            nodes,
            moves: self.unfinished_moves(&catalog, &voters),
            feature_level: catalog.level.0,
            warnings: catalog.warnings(),
        })
    }

    /// Newest first. Each node's events keep their order, even where its clock has jumped back.
    pub async fn events(&self, limit: usize) -> Vec<Event> {
        let members = self.metadata.catalog().members.keys().copied().chain([self.peers.own_id()]).collect::<Vec<_>>();
        let journals = self.peers.events(members.into_iter(), limit).await;
        let mut journals: Vec<_> = journals.into_iter().map(Vec::into_iter).collect();
        let next = || journals.iter_mut().max_by_key(|rest| rest.as_slice().first().map(|event| event.at))?.next();
        std::iter::from_fn(next).take(limit).collect()
    }

    /// Starts to move a node's replicas away. It leaves the cluster once they have gone.
    pub async fn remove_node(&self, name: &str) -> Result<()> {
        let node = self.metadata.refresh().await?.node_named(name)?;
        self.metadata.commit(Change::Drain(node)).await?;
        self.process.record(EventKind::Membership, format!("node {} is being removed", quoted(name)));
        Ok(())
    }

    /// Those under way and those still to start, splits included. A change of the catalog's own voters counts as one.
    fn unfinished_moves(&self, catalog: &Catalog, voters: &[NodeId]) -> u64 {
        let mut shards = BTreeSet::new();
        for record in catalog.live_tables() {
            shards.extend(
                record.placements().filter(|(_, at)| at.is_moving()).map(|(shard, _)| (record.table.id, shard)),
            );
        }
        let planned = Planner::new(catalog, |node| self.peers.is_up(node)).plan().into_iter();
        let planned =
            planned.filter(|goal| goal.assignment.nodes != catalog.tables[&goal.table].placement(goal.shard).goal);
        shards.extend(planned.map(|goal| (goal.table, goal.shard)));
        let settled = catalog.members.values().all(|member| !member.draining)
            && voters.len() == voter_count(catalog.members.len())
            && voters.iter().all(|voter| catalog.members.contains_key(voter));
        let splits: u64 = catalog.live_tables().map(|record| record.unfinished_splits()).sum();
        shards.len() as u64 + splits + u64::from(!settled)
    }
}
