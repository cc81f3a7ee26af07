//! The way back from the loss of a majority: a stopped node's data directory becomes a new cluster of one.
//!
//! Each shard is taken from the survivor whose log goes furthest. It applies all of that log, committed or not, and
//! then founds a new group. What only the lost nodes had is gone, so nothing from before may be mistaken for what
//! comes after: the cluster and the node get new ids, each table a new token salt, and each shard positions above any that it
//! can have given out.
//!
//! Invariant: a node refuses to start on a recovery that was interrupted, and running it again ends it.

mod plan;
mod survivor;

use std::collections::BTreeMap;
use std::iter::once;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use lockstep_catalog::{CATALOG_GROUP, Catalog, Member, Placement, TableRecord, addresses_of};
use lockstep_consensus::{ClusterId, Entry, GroupId, Mark};
use lockstep_env::Env;
use lockstep_model::{Command, Error, Result, ShardId, Table};
use lockstep_shard::{Resources, Restore, Settings, Shard};

pub use self::plan::{RecoveryPlan, ShardLoss, ShardRecovery};
use self::survivor::{LogEnd, Survivor, furthest};
use crate::env::files::copy_files;
use crate::env::{DataDir, Identity, RecoveryStage};
use crate::metadata::CatalogMachine;
use crate::replica::seeded_mark;

/// Each era has this many positions. It leaves room for 8,191 recoveries below 2^53.
const ERA_POSITIONS: u64 = 1 << 40;

/// A recovery that has changed nothing yet. It holds the directories' locks.
pub struct Recovery {
    env: Env,
    /// The node that goes on.
    heir: Survivor,
    donors: Vec<Survivor>,
    catalog: Catalog,
}

/// Plans the recovery of a stopped node's data directory. `donors` are those of other stopped nodes of its
/// cluster, which are only read.
pub fn recover(data_dir: &Path, donors: &[PathBuf]) -> Result<Recovery> {
    let env = Env::real();
    let heir = Survivor::open(&env, data_dir)?;
    let mut opened: Vec<Survivor> = Vec::new();
    for path in donors.iter().filter(|_| heir.identity.recovery != Some(RecoveryStage::Refounding)) {
        let donor = Survivor::open(&env, path)?;
        let refuse = |why| Err(Error::invalid_argument(format!("{} {why}", path.display())));
        if donor.identity.cluster != heir.identity.cluster {
            return refuse("belongs to another cluster");
        } else if donor.identity.is_recovering() {
            return refuse("is part way through a recovery of its own; finish that one");
        } else if once(&heir).chain(&opened).any(|other| other.identity.node == donor.identity.node) {
            return refuse("is a second copy of a node's data directory");
        }
        opened.push(donor);
    }
    let newest = furthest(once(&heir).chain(&opened), CATALOG_GROUP)?.map_or(&heir, |(survivor, _)| survivor);
    Ok(Recovery { catalog: newest.catalog(&env)?, env, heir, donors: opened })
}

impl Recovery {
    pub fn plan(&self) -> Result<RecoveryPlan> {
        let (own, resumes) = (&self.heir.identity, self.has_gathered());
        let mut shards = Vec::new();
        for record in self.catalog.live_tables().filter(|_| !resumes) {
            for (shard, placement) in record.placements() {
                let origin = self.parent_to_make(record, shard).map_or(placement, |parent| &record.splitting[&parent]);
                shards.push(ShardRecovery { table: record.table.name.clone(), shard, loss: self.loss(origin)? });
            }
        }
        let others = self.catalog.members.iter().filter(|(_, member)| member.name != own.name);
        let mut abandoned_nodes: Vec<String> = others.map(|(_, member)| member.name.clone()).collect();
        abandoned_nodes.sort();
        Ok(RecoveryPlan { node: own.name.clone(), abandoned_nodes, shards, resumes })
    }

    pub fn apply(self) -> Result<()> {
        let resources = Resources::new(self.env.clone(), Settings::default());
        let catalog = if self.has_gathered() { self.catalog.clone() } else { self.gather(&resources)? };
        let (env, dir, identity) = (self.env.clone(), self.heir.dir.clone(), self.heir.identity.clone());
        // The log must be closed before it is removed.
        drop(self);
        refound(&env, &dir, identity, catalog, &resources)
    }

    fn has_gathered(&self) -> bool {
        self.heir.identity.recovery == Some(RecoveryStage::Refounding)
    }

    fn holders(&self, placement: &Placement) -> impl Iterator<Item = &Survivor> {
        once(&self.heir).chain(&self.donors).filter(move |survivor| survivor.holds(placement))
    }

    fn source(&self, placement: &Placement) -> Result<Option<(&Survivor, LogEnd)>> {
        furthest(self.holders(placement), placement.group)
    }

    /// The shard that `shard` must be made from, since its split was cut off before any survivor had made it.
    fn parent_to_make(&self, record: &TableRecord, shard: ShardId) -> Option<ShardId> {
        record.unfinished_parent(shard).filter(|_| self.holders(record.placement(shard)).next().is_none())
    }

    fn loss(&self, placement: &Placement) -> Result<ShardLoss> {
        let Some((_, end)) = self.source(placement)? else { return Ok(ShardLoss::Everything) };
        let mut lost = placement.nodes.len();
        for holder in self.holders(placement).filter(|holder| placement.nodes.contains(&holder.identity.node)) {
            lost -= usize::from(holder.log_end(placement.group)?.is_some());
        }
        let lost_could_commit = lost > placement.nodes.len() / 2 || placement.is_moving();
        Ok(if lost_could_commit { ShardLoss::WritesAfter(end.index) } else { ShardLoss::Nothing })
    }

    /// Makes everything that the logs hold durable in the heir's files, so that the logs can go.
    fn gather(&self, resources: &Arc<Resources>) -> Result<Catalog> {
        let Survivor { dir, identity, .. } = &self.heir;
        // Damage or a full disk stops the recovery here, while the directory is still as it was.
        let mut copies = BTreeMap::new();
        for (_, placement) in self.catalog.live_tables().flat_map(|record| record.groups()) {
            let Some((source, _)) = self.source(placement)? else { continue };
            let mut path = source.dir.shard(placement.group);
            if source.identity.node != identity.node {
                let copy = dir.scratch()?;
                copy_files(dir.files(), &path, copy.path())?;
                path = copy.path().to_owned();
                copies.insert(placement.group, copy);
            }
            let scrubbed = with_shard(&path, resources, |shard| Ok(shard.scrub()?));
            scrubbed.map_err(|error| error.at(format_args!("the replica of node {}", source.identity.name)))?;
        }
        dir.store_identity(&Identity { recovery: Some(RecoveryStage::Gathering), ..identity.clone() })?;

        let mut catalog = self.catalog.clone();
        for before in self.catalog.live_tables() {
            let mut record = TableRecord::clone(before);
            let unmade =
                before.table.shard_ids().filter_map(|child| Some((child, self.parent_to_make(before, child)?)));
            let unmade = BTreeMap::from_iter(unmade);
            for (_, placement) in before.groups().filter(|(shard, _)| !unmade.contains_key(shard)) {
                let (group, source) = (placement.group, self.source(placement)?.map(|(source, _)| source));
                match copies.remove(&group) {
                    Some(copy) => dir.replace_shard(group, copy)?,
                    None if source.is_none() => dir.discard(&dir.shard(group))?,
                    None => {}
                }
                with_shard(&dir.shard(group), resources, |shard| catch_up(shard, source, group, &mut record))?;
            }
            for (child, parent) in unmade {
                let (fresh, parent) = (dir.scratch()?, dir.shard(before.splitting[&parent].group));
                with_shard(&parent, resources, |parent| {
                    if !parent.view().is_split() {
                        apply(parent, vec![next_entry(parent, &Command::Split)?])?;
                    }
                    Ok(parent.write_child(fresh.path(), &before.table, child, seeded_mark(&[identity.node]))?)
                })?;
                dir.replace_shard(before.placement(child).group, fresh)?;
            }
            catalog.tables.insert(record.table.id, Arc::new(record));
        }
        let index = self.heir.log_end(CATALOG_GROUP)?.unwrap_or_default().index;
        let mark = Mark { index, ..Mark::seeded(&[identity.node]) };
        CatalogMachine::new(self.env.clone(), dir.clone()).store(Arc::new(catalog.clone()), mark)?;
        dir.store_identity(&Identity { recovery: Some(RecoveryStage::Refounding), ..identity.clone() })?;
        Ok(catalog)
    }
}

/// Makes the gathered files the start of new groups, whose only member is this node.
fn refound(
    env: &Env,
    dir: &Arc<DataDir>,
    identity: Identity,
    catalog: Catalog,
    resources: &Arc<Resources>,
) -> Result<()> {
    dir.discard(&dir.log())?;
    // Its logs begin again, so it is a new member. A repeat finds the record that this one stores by its name.
    let node = Identity::draw(env, &identity.name).node;
    let recorded = catalog.members.values().find(|member| member.name == identity.name).cloned();
    let (address, zone) = recorded.map(|member| (member.address, member.zone)).unwrap_or_default();
    let member = Member { name: identity.name.clone(), address, zone, draining: false };
    let level = catalog.level;
    let catalog = catalog.recovered(node, member.clone(), env.random::<u64>().max(1));
    for record in catalog.live_tables() {
        for path in record.shards.iter().map(|placement| dir.shard(placement.group)) {
            let position = with_shard(&path, resources, |shard| Ok(shard.view().position()))?;
            let gap = (record.era * ERA_POSITIONS).saturating_sub(position.0);
            let restore = Restore { table: Some(record.table.as_ref().clone()), gap, mark: seeded_mark(&[node]) };
            Shard::restore(&path, resources.clone(), restore)?.close();
        }
    }
    CatalogMachine::new(env.clone(), dir.clone()).store(Arc::new(catalog), Mark::seeded(&[node]))?;
    let founders = BTreeMap::from([(node, member)]);
    let (cluster, addresses) = (Some(ClusterId(env.random())), addresses_of(&founders));
    let recovery = Some(RecoveryStage::Done);
    dir.store_identity(&Identity {
        node,
        cluster,
        admitted_at: 0,
        founders,
        founding_level: level,
        level,
        addresses,
        recovery,
        ..identity
    })
}

/// Applies the rest of a shard's log and flushes. Whichever of the shard and the catalog has the newer
/// definition of the table gives it to the other.
fn catch_up(shard: &Shard, source: Option<&Survivor>, group: GroupId, record: &mut TableRecord) -> Result<()> {
    if let Some(source) = source {
        source.replay(group, shard.view().index(), |entries| apply(shard, entries))?;
    }
    match shard.view().table() {
        Some(table) if table.version > record.table.version => {
            // Names are the catalog's, which has not heard of a rename that the shard has.
            let mut newer = record.table.as_defined_by(table);
            newer.name.clone_from(&record.table.name);
            record.table = Arc::new(newer);
        }
        Some(_) => {}
        None => apply(shard, vec![next_entry(shard, &Command::SetSchema(Box::new(Table::clone(&record.table))))?])?,
    }
    Ok(shard.flush()?)
}

fn apply(shard: &Shard, entries: Vec<Entry>) -> Result<()> {
    let mark = lockstep_shard::Mark { index: entries.last().map_or(0, |entry| entry.index), bytes: Bytes::new() };
    shard.apply(entries.into_iter().map(|entry| (entry.index, entry.payload)), mark).map_err(|halt| halt.0)?;
    while shard.maintain()? {}
    Ok(())
}

fn next_entry(shard: &Shard, command: &Command) -> Result<Entry> {
    Ok(Entry { index: shard.view().index() + 1, payload: Some(command.encode()?.into()), is_own: false })
}

fn with_shard<T>(path: &Path, resources: &Arc<Resources>, work: impl FnOnce(&Shard) -> Result<T>) -> Result<T> {
    let shard = Shard::open(path, resources.clone())?;
    let result = work(&shard);
    shard.close();
    result
}
