//! The way back from the loss of a majority: a stopped node's data directory becomes a new cluster of one.
//!
//! Each replica here applies all of its log, committed or not, and then founds a new group. What only the
//! lost nodes had is gone, so nothing from before may be mistaken for what comes after: the cluster gets a
//! new id, each table a new token salt, and each shard positions above any that it can have given out.
//!
//! Invariant: a node refuses to start on a recovery that was interrupted, and running it again ends it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use lockstep_consensus::{ClusterId, Entry, GroupId, Mark, OfflineLog, StateMachine};
use lockstep_model::{Command, Error, Result, ShardId, Table, codec, quoted};
use lockstep_shard::{Resources, Restore, Settings, Shard};

use crate::catalog::{CATALOG_GROUP, Catalog, CatalogMachine, Member, Placement, TableRecord};
use crate::cluster::admission::addresses_of;
use crate::data_dir::{DataDir, Identity};
use crate::replica::seeded_mark;

/// Each era has this many positions. It leaves room for 8,191 recoveries below 2^53.
const ERA_POSITIONS: u64 = 1 << 40;
const REPLAY_BYTES: usize = 16 << 20;

/// A recovery that has changed nothing yet. It holds the directory's lock.
pub struct Recovery {
    dir: Arc<DataDir>,
    identity: Identity,
    log: Option<OfflineLog>,
    catalog: Catalog,
    plan: RecoveryPlan,
}

/// What a recovery would do, and what it may lose.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecoveryPlan {
    pub node: String,
    /// The other members, which can never come back.
    pub abandoned_nodes: Vec<String>,
    pub shards: Vec<ShardRecovery>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShardRecovery {
    pub table: String,
    pub shard: ShardId,
    pub loss: ShardLoss,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ShardLoss {
    /// Every majority of the shard's replicas includes this node.
    Nothing,
    /// The writes after this log index, which the other replicas may have acknowledged without this one.
    WritesAfter(u64),
    /// This node has no replica, so the shard begins again empty.
    Everything,
}

/// Plans the recovery of a stopped node's data directory.
pub fn recover(data_dir: &Path) -> Result<Recovery> {
    let dir = Arc::new(DataDir::lock(data_dir)?);
    let identity = dir.identity()?.filter(|identity| identity.cluster.is_some());
    let identity = identity
        .ok_or_else(|| Error::invalid_argument(format!("{} holds no member of a cluster", data_dir.display())))?;
    let log = dir.log().exists().then(|| OfflineLog::open(&dir.log())).transpose()?;

    let machine = CatalogMachine::new(dir.clone());
    machine.load()?;
    let mut catalog = Catalog::clone(&machine.applied());
    replay(log.as_ref(), CATALOG_GROUP, machine.durable().map_or(0, |mark| mark.index), |entries| {
        for payload in entries.iter().filter_map(|entry| entry.payload.as_ref()) {
            // A refusal was the proposer's answer, and changed nothing.
            catalog.apply(codec::decode(payload)?).ok();
        }
        Ok(())
    })?;

    let loss = |placement: &Placement| -> Result<ShardLoss> {
        if !placement.is_held_by(identity.node) || !dir.shard(placement.group).exists() {
            return Ok(ShardLoss::Everything);
        }
        if placement.nodes.len() <= 2 && !placement.is_moving() {
            return Ok(ShardLoss::Nothing);
        }
        let log = log.as_ref().filter(|log| log.groups().contains(&placement.group));
        Ok(ShardLoss::WritesAfter(
            log.map(|log| log.summary(placement.group)).transpose()?.map_or(0, |log| log.last_index),
        ))
    };
    let mut shards = Vec::new();
    for record in catalog.live_tables() {
        for (shard, placement) in record.placements() {
            shards.push(ShardRecovery { table: record.table.name.clone(), shard, loss: loss(placement)? });
        }
    }
    let others = catalog.members.iter().filter(|&(&node, _)| node != identity.node);
    let mut abandoned_nodes: Vec<String> = others.map(|(_, member)| member.name.clone()).collect();
    abandoned_nodes.sort();
    let plan = RecoveryPlan { node: identity.name.clone(), abandoned_nodes, shards };
    Ok(Recovery { dir, identity, log, catalog, plan })
}

impl Recovery {
    pub fn plan(&self) -> &RecoveryPlan {
        &self.plan
    }

    pub fn apply(self) -> Result<()> {
        let Self { dir, identity, log, mut catalog, .. } = self;
        let (node, resources) = (identity.node, Resources::new(Settings::default()));
        // Damage stops the recovery here, while the directory is still as it was.
        for placement in catalog.live_tables().flat_map(|record| &record.shards) {
            if placement.is_held_by(node) && dir.shard(placement.group).exists() {
                with_shard(&dir, placement.group, &resources, |shard| Ok(shard.scrub()?))?;
            }
        }
        dir.store_identity(&Identity { recovering: true, ..identity.clone() })?;

        // First everything that the log holds is made durable, so that the log can go.
        for record in catalog.tables.values_mut().map(Arc::make_mut) {
            for placement in record.shards.clone() {
                let held = placement.is_held_by(node);
                if !held {
                    dir.discard(&dir.shard(placement.group))?;
                }
                let log = log.as_ref().filter(|_| held);
                with_shard(&dir, placement.group, &resources, |shard| catch_up(shard, log, placement.group, record))?;
            }
        }
        let (machine, mark) = (CatalogMachine::new(dir.clone()), Mark::seeded(&[node]));
        let applied = log.as_ref().map(|log| log.summary(CATALOG_GROUP)).transpose()?.map_or(0, |log| log.last_index);
        machine.store(Arc::new(catalog.clone()), Mark { index: applied, ..mark.clone() })?;
        drop(log);
        dir.discard(&dir.log())?;

        let recorded = catalog.members.get(&node).cloned();
        let (address, zone) = recorded.map(|member| (member.address, member.zone)).unwrap_or_default();
        let member = Member { name: identity.name.clone(), address, zone, draining: false };
        let catalog = catalog.recovered(node, member.clone(), rand::random_range(1..=u64::MAX));
        for record in catalog.live_tables() {
            for placement in &record.shards {
                let position = with_shard(&dir, placement.group, &resources, |shard| Ok(shard.view().position()))?;
                let gap = (record.era * ERA_POSITIONS).saturating_sub(position.0);
                let restore = Restore { table: Some(record.table.as_ref().clone()), gap, mark: seeded_mark(&[node]) };
                Shard::restore(&dir.shard(placement.group), resources.clone(), restore)?.close();
            }
        }
        machine.store(Arc::new(catalog), mark)?;
        let founders = BTreeMap::from([(node, member)]);
        let (cluster, addresses) = (Some(ClusterId(rand::random())), addresses_of(&founders));
        dir.store_identity(&Identity { cluster, founders, addresses, recovered: true, recovering: false, ..identity })
    }
}

/// Applies the rest of a shard's log and flushes. Whichever of the shard and the catalog has the newer
/// definition of the table gives it to the other.
fn catch_up(shard: &Shard, log: Option<&OfflineLog>, group: GroupId, record: &mut TableRecord) -> Result<()> {
    let apply = |entries: Vec<Entry>| -> Result<()> {
        let mark = lockstep_shard::Mark { index: entries.last().map_or(0, |entry| entry.index), bytes: Bytes::new() };
        shard.apply(entries.into_iter().map(|entry| (entry.index, entry.payload)), mark).map_err(|halt| halt.0)?;
        while shard.maintain()? {}
        Ok(())
    };
    replay(log, group, shard.view().index(), apply)?;
    match shard.view().table() {
        Some(table) if table.version > record.table.version => record.table = table.clone(),
        Some(_) => {}
        None => {
            let schema = Command::SetSchema(Box::new(Table::clone(&record.table))).encode()?;
            apply(vec![Entry { index: shard.view().index() + 1, payload: Some(schema.into()) }])?;
        }
    }
    Ok(shard.flush()?)
}

fn replay(
    log: Option<&OfflineLog>,
    group: GroupId,
    mut after: u64,
    mut apply: impl FnMut(Vec<Entry>) -> Result<()>,
) -> Result<()> {
    let Some(log) = log.filter(|log| log.groups().contains(&group)) else { return Ok(()) };
    loop {
        let entries = log.entries(group, after, REPLAY_BYTES)?;
        let Some(last) = entries.last() else { return Ok(()) };
        after = last.index;
        apply(entries)?;
    }
}

fn with_shard<T>(
    dir: &DataDir,
    group: GroupId,
    resources: &Arc<Resources>,
    work: impl FnOnce(&Shard) -> Result<T>,
) -> Result<T> {
    let shard = Shard::open(&dir.shard(group), resources.clone())?;
    let result = work(&shard);
    shard.close();
    result
}

impl fmt::Display for RecoveryPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Node {} becomes a new cluster of one.", quoted(&self.node))?;
        if !self.abandoned_nodes.is_empty() {
            let nodes = self.abandoned_nodes.join(", ");
            writeln!(f, "These nodes can come back only with empty data directories, by --join: {nodes}.")?;
        }
        writeln!(f, "What may be lost:")?;
        writeln!(f, "  changes to tables and aliases that this node had not received")?;
        writeln!(f, "  every token, cursor, named snapshot and remembered request id")?;
        for ShardRecovery { table, shard, loss } in &self.shards {
            write!(f, "  table {}, shard {shard}: ", quoted(table))?;
            match loss {
                ShardLoss::Nothing => writeln!(f, "no acknowledged write")?,
                ShardLoss::WritesAfter(index) => writeln!(f, "any write after log entry {index}, the last one here")?,
                ShardLoss::Everything => writeln!(f, "ALL ROWS, since this node has no replica")?,
            }
        }
        write!(f, "Writes in this node's log that were never acknowledged are applied.")
    }
}
