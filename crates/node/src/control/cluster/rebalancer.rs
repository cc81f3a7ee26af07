//! What the catalog's leader does for the cluster: it keeps the catalog's own group in shape, raises the feature
//! level, starts moves, and lets drained nodes go.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use lockstep_catalog::{Catalog, Change, Membership, Planner, VoterCandidate, throttle};
use lockstep_consensus::{Group, Status};
use lockstep_env::{Env, Instant};
use lockstep_model::limits::PATIENCE;
use lockstep_model::{EventKind, NodeId, ReplicaId, Result, quoted};

use crate::env::Process;
use crate::metadata::Metadata;
use crate::peers::Peers;
use crate::replica::members::{Progress, change_members};

const ROUND: Duration = Duration::from_millis(250);
/// A voter of the catalog that is down for this long gives its vote to a node that is up.
const VOTER_ABSENCE: Duration = Duration::from_secs(30);

pub struct Rebalancer {
    pub env: Env,
    pub process: Arc<Process>,
    pub peers: Arc<Peers>,
    pub metadata: Arc<Metadata>,
}

/// What it remembers for as long as this node leads.
#[derive(Default)]
struct Tenure {
    term: u64,
    down_since: BTreeMap<NodeId, Instant>,
    /// The catalog index and the nodes that were down when the last plan was made.
    planned: Option<(u64, Vec<NodeId>)>,
}

impl Rebalancer {
    pub async fn run(self) {
        let (mut tenure, mut changes) = (Tenure::default(), self.metadata.changes());
        loop {
            if let Some(group) = self.metadata.led_group().filter(|_| !self.process.is_leaving()) {
                if let Ok(Err(error)) = self.env.timeout(2 * PATIENCE, self.round(&mut tenure, group)).await {
                    tracing::debug!(%error, "the rebalancer's round failed");
                }
            } else {
                tenure = Tenure::default();
            }
            self.env.timeout(ROUND, changes.changed()).await.ok();
        }
    }

    async fn round(&self, tenure: &mut Tenure, group: &Group) -> Result<()> {
        let (catalog, term) = (self.metadata.catalog(), group.term());
        if std::mem::replace(&mut tenure.term, term) != term {
            self.process.record(EventKind::Election, format!("leads the catalog in term {term}"));
        }
        let down = catalog.members.keys().filter(|&&peer| !self.peers.is_up(peer));
        let since = |peer| tenure.down_since.get(peer).copied().unwrap_or_else(|| self.env.now());
        tenure.down_since = down.map(|peer| (*peer, since(peer))).collect();
        self.raise_level(&catalog).await?;
        self.shape_group(tenure, group).await.and(self.start_moves(tenure).await)
    }

    /// A member that is down may come back with any build, so it holds the level back as an old one does.
    async fn raise_level(&self, catalog: &Catalog) -> Result<()> {
        let lowest = catalog.members.keys().map(|&member| self.peers.level_of(member)).min().flatten();
        let Some(level) = lowest.filter(|&level| level > catalog.level) else { return Ok(()) };
        let members = catalog.members.keys().copied().collect();
        if self.metadata.commit(Change::RaiseLevel { level, members }).await?.level == level {
            tracing::info!(%level, "the cluster's feature level has risen");
            self.process.record(EventKind::Upgrade, format!("the feature level has risen to {level}"));
        }
        Ok(())
    }

    /// Every member has a replica of the catalog, and a few of them vote.
    async fn shape_group(&self, tenure: &Tenure, group: &Group) -> Result<()> {
        let (status, catalog, here) = (group.status(), self.metadata.catalog(), self.peers.own_id());
        // A new leader may not have applied the admission of a node that is in its group already.
        if catalog.index < status.last_index {
            return Ok(());
        }
        let goal = self.goal(tenure, &catalog, &status);
        if change_members(&self.peers, group, ReplicaId::first(here), &goal, here).await? != Progress::Done {
            return Ok(());
        }
        for (&peer, member) in catalog.members.iter().filter(|(_, member)| member.draining) {
            if !catalog.holds_anything(peer) {
                self.metadata.commit(Change::Dismiss(peer)).await?;
                tracing::info!(node = member.name, "a drained node has left the cluster");
                self.process.record(EventKind::Membership, format!("node {} has left", quoted(&member.name)));
            }
        }
        Ok(())
    }

    fn goal(&self, tenure: &Tenure, catalog: &Catalog, status: &Status) -> Membership {
        let voters = catalog.choose_voters(|peer| {
            let is_voter = status.voters.contains(&ReplicaId::first(peer));
            let down_for = tenure.down_since.get(&peer).map(|&since| self.env.elapsed(since));
            let is_absent = down_for.is_some_and(|time| !is_voter || time > VOTER_ABSENCE);
            VoterCandidate { is_absent, is_voter, is_leader: peer == self.peers.own_id() }
        });
        let members = catalog.members.keys().copied().map(ReplicaId::first);
        let (voters, learners) = members.partition(|member| voters.contains(&member.node));
        Membership { voters, learners }
    }

    async fn start_moves(&self, tenure: &mut Tenure) -> Result<()> {
        let catalog = self.metadata.catalog();
        let inputs = Some((catalog.index, tenure.down_since.keys().copied().collect()));
        if tenure.planned != inputs {
            let planner = Planner::new(&catalog, |peer| !tenure.down_since.contains_key(&peer));
            let goals = throttle(&catalog, planner.plan());
            if !goals.is_empty() {
                self.metadata.commit(Change::SetGoals(goals)).await?;
            }
            tenure.planned = inputs;
        }
        Ok(())
    }
}
