//! What each entry of the catalog's log does.
//!
//! Invariant: applying is deterministic, and a refused change leaves the catalog as it was.

use std::collections::BTreeMap;
use std::sync::Arc;

use lockstep_model::{
    Error, FeatureLevel, GroupId, IndexId, IndexKind, NodeId, Position, Result, ShardId, SnapshotId, Table, TableId,
    quoted,
};

use crate::{
    Assignment, Catalog, Change, Goal, Member, NamedSnapshot, NewTable, Phase, Placement, Proposal, TableRecord,
};

const REMEMBERED_OUTCOMES: usize = 256;
const SNAPSHOTS_PER_TABLE: usize = 1024;

impl Catalog {
    /// A proposal that was applied before gives its first outcome.
    pub fn apply(&mut self, proposal: Proposal) -> Result<()> {
        if let Some((_, outcome)) = self.outcomes.iter().find(|(id, _)| *id == proposal.id) {
            return outcome.clone();
        }
        let outcome = self.change(proposal.change);
        self.update_tables();
        if self.outcomes.len() >= REMEMBERED_OUTCOMES {
            self.outcomes.pop_front();
        }
        self.outcomes.push_back((proposal.id, outcome.clone()));
        outcome
    }

    fn change(&mut self, change: Change) -> Result<()> {
        match change {
            Change::Admit { node, member, replace } => self.admit(node, member, replace)?,
            Change::Relocate { node, address, zone } => {
                if let Some(member) = self.members.get_mut(&node) {
                    (member.address, member.zone) = (address, zone);
                }
            }
            Change::Drain(node) => self.drain(node)?,
            Change::Dismiss(node) => {
                if self.members.get(&node).is_some_and(|member| member.draining) && !self.holds_anything(node) {
                    self.members.remove(&node);
                }
            }
            Change::RaiseLevel { level, members } => {
                if self.members.keys().all(|member| members.contains(member)) {
                    self.level = self.level.max(level);
                }
            }
            Change::CreateTable(new) => self.create_table(*new)?,
            Change::FinishRestore(table) => match self.record_mut(table) {
                Some(record) if record.phase != Phase::Dropping => record.phase = Phase::Live,
                _ => return Err(Error::unavailable("the restore was abandoned")),
            },
            Change::AbortRestore(table) => {
                if self.tables.get(&table).is_some_and(|record| matches!(record.phase, Phase::Restoring { .. })) {
                    self.names.retain(|_, id| *id != table);
                    self.tables.remove(&table);
                }
            }
            Change::AlterTable { table, change } => {
                let members = self.staying().count() as u32;
                let record = self.live_mut(table)?;
                record.table = Arc::new(record.table.changed(&change, members)?);
            }
            Change::DropTable(table) => {
                self.live_mut(table)?.phase = Phase::Dropping;
                self.names.retain(|_, id| *id != table);
                let aliases: Vec<_> = self.aliases.extract_if(.., |_, id| *id == table).collect();
                aliases.into_iter().for_each(|(alias, _)| self.note_former_alias(table, alias));
            }
            Change::ForgetTable(table) => {
                self.tables.retain(|&id, record| id != table || record.phase != Phase::Dropping)
            }
            Change::SetAlias { alias, table } => self.set_alias(alias, table)?,
            Change::DropAlias(alias) => match self.aliases.remove(&alias) {
                Some(table) => self.take_alias_from(table, alias)?,
                None => return Err(Error::not_found(format!("unknown alias {}", quoted(&alias)))),
            },
            Change::ForgetAliases { table, version } => {
                if let Some(record) = self.record_mut(table) {
                    record.former_aliases.retain(|_, left_at| *left_at > version);
                }
            }
            Change::RecordValueType { table, index, value_type } => {
                self.revise_index(table, index, |kind| match kind {
                    IndexKind::Value { value_type: recorded @ None } => recorded.replace(value_type).is_none(),
                    _ => false,
                })?
            }
            Change::RecordCodebook { table, index, codebook } => {
                self.revise_index(table, index, |kind| match kind {
                    IndexKind::Vector { codebook: old, .. }
                        if old.as_ref().is_none_or(|old| old.epoch < codebook.epoch) =>
                    {
                        *old = Some(codebook);
                        true
                    }
                    _ => false,
                })?
            }
            Change::RecordRecall { table, index, measured } => {
                let TableRecord { table, recalls, .. } = self.live_mut(table)?;
                recalls.insert(index, measured);
                recalls.retain(|&index, _| table.index_by_id(index).is_some());
            }
            Change::BeginSnapshot { table, name, created_at } => self.begin_snapshot(table, name, created_at)?,
            Change::FinishSnapshot { table, snapshot, positions, shards } => {
                let shards = shards.into_iter().chain((0..).map(ShardId));
                self.finish_snapshot(table, snapshot, &shards.zip(positions).collect())?
            }
            Change::DropSnapshot { table, name } => {
                if self.live_mut(table)?.snapshots.remove(&name).is_none() {
                    return Err(Error::not_found(format!("unknown snapshot {}", quoted(&name))));
                }
            }
            Change::SetGoals(goals) => goals.into_iter().for_each(|goal| self.set_goal(goal)),
            Change::FinishMove { table, shard, epoch } => {
                if let Some(placement) = self.placement_at(table, shard, epoch) {
                    placement.finish_move();
                }
            }
            Change::BeginSplit { table, shard, cuts, leader } => {
                let last_id = self.last_id;
                self.live_mut(table)?.split(shard, &cuts, leader, last_id)?;
                self.last_id += cuts.len() as u64 + 1;
            }
            Change::FinishSplit { table, shard } => drop(self.live_mut(table)?.splitting.remove(&shard)),
            Change::RecordSizes(sizes) => {
                for (table, shard, bytes) in sizes {
                    self.placement_mut(table, shard).into_iter().for_each(|placement| placement.bytes = bytes);
                }
            }
            Change::RenameTable { table, from, to } => self.rename_table(table, from, to)?,
        }
        Ok(())
    }

    /// Passes a change of the cluster on to its tables. One that is being restored waits until it is live, since each
    /// of its replicas must begin with the same definition.
    fn update_tables(&mut self) {
        let (level, members) = (self.level, self.staying().count() as u32);
        for record in self.tables.values_mut().filter(|record| record.phase == Phase::Live) {
            if let Some(table) = record.table.following_cluster(level, members) {
                Arc::make_mut(record).table = Arc::new(table);
            }
        }
    }

    fn admit(&mut self, node: NodeId, member: Member, replace: bool) -> Result<()> {
        match self.node_named(&member.name) {
            Ok(old) if old == node => return Ok(()),
            Ok(old) if replace => drop(self.members.remove(&old)),
            Ok(_) => {
                return Err(Error::already_exists(format!(
                    "the cluster already has a node named {}, and this data directory is not its own; \
                     pass --replace to take its place, or choose another --name",
                    quoted(&member.name)
                )));
            }
            Err(_) => {}
        }
        self.members.insert(node, member);
        Ok(())
    }

    fn drain(&mut self, node: NodeId) -> Result<()> {
        let name = quoted(self.node_name(node));
        let others = self.staying().filter(|&other| other != node).count();
        if others == 0 {
            return Err(Error::invalid_argument(format!("node {name} is the last one, so it must stay")));
        }
        if let Some(record) = self.live_tables().find(|record| record.table.replicas as usize > others) {
            return Err(Error::invalid_argument(format!(
                "the replicas of node {name} have nowhere to go: table {} keeps {} and {others} nodes would be left; \
                 add a node or lower \"replicas\" first",
                quoted(&record.table.name),
                record.table.replicas
            )));
        }
        self.members.entry(node).and_modify(|member| member.draining = true);
        Ok(())
    }

    fn check_name_is_free(&self, name: &str) -> Result<()> {
        if self.names.contains_key(name) || self.aliases.contains_key(name) {
            return Err(Error::already_exists(format!("the name {} is taken", quoted(name))));
        }
        if self.level >= FeatureLevel::SECOND && self.left_by(name).next().is_some() {
            return Err(Error::unavailable(format!("the name {} has yet to leave its last table", quoted(name))));
        }
        Ok(())
    }

    fn rename_table(&mut self, table: TableId, from: String, to: String) -> Result<()> {
        if self.live_mut(table)?.table.name != from {
            return Err(Error::not_found(format!("table {} has been renamed meanwhile", quoted(&from))));
        }
        self.check_name_is_free(&to)?;
        self.names.remove(&from);
        self.names.insert(to.clone(), table);
        Arc::make_mut(&mut self.live_mut(table)?.table).name = to;
        self.take_alias_from(table, from)
    }

    fn create_table(&mut self, new: NewTable) -> Result<()> {
        let NewTable { mut table, token_salt, era, assignments, restored_by } = new;
        self.check_name_is_free(&table.name)?;
        if !assignments.iter().all(|assignment| self.are_members(assignment)) {
            return Err(Error::unavailable("a node left while the table was being placed"));
        }
        table.id = TableId(self.next_id());
        table.follow_cluster(self.level, self.staying().count() as u32);
        let shards = assignments.iter().map(|assignment| Placement::new(GroupId(self.next_id()), assignment)).collect();
        self.names.insert(table.name.clone(), table.id);
        let record = TableRecord {
            table: Arc::new(table),
            token_salt,
            era,
            phase: restored_by.map_or(Phase::Live, |by| Phase::Restoring { by }),
            seeded: restored_by.is_some(),
            shards,
            splitting: BTreeMap::new(),
            snapshots: BTreeMap::new(),
            former_aliases: BTreeMap::new(),
            recalls: BTreeMap::new(),
        };
        self.tables.insert(record.table.id, Arc::new(record));
        Ok(())
    }

    fn set_alias(&mut self, alias: String, table: TableId) -> Result<()> {
        if self.names.contains_key(&alias) {
            return Err(Error::already_exists(format!("{} is the name of a table", quoted(&alias))));
        }
        self.live_mut(table)?;
        match self.aliases.insert(alias.clone(), table) {
            Some(old) if old != table => self.take_alias_from(old, alias),
            _ => Ok(()),
        }
    }

    /// The new version makes the table's shards refuse nodes that still resolve the alias to it.
    fn take_alias_from(&mut self, table: TableId, alias: String) -> Result<()> {
        self.revise(table, |_| true)?;
        self.note_former_alias(table, alias);
        Ok(())
    }

    fn note_former_alias(&mut self, table: TableId, alias: String) {
        if self.level >= FeatureLevel::SECOND
            && let Some(record) = self.record_mut(table)
        {
            record.former_aliases.insert(alias, record.table.version);
        }
    }

    fn begin_snapshot(&mut self, table: TableId, name: String, created_at: i64) -> Result<()> {
        let id = SnapshotId(self.last_id + 1);
        let snapshots = &mut self.live_mut(table)?.snapshots;
        if snapshots.len() >= SNAPSHOTS_PER_TABLE && !snapshots.contains_key(&name) {
            return Err(Error::too_large(format!("a table has at most {SNAPSHOTS_PER_TABLE} named snapshots")));
        }
        snapshots.entry(name).or_insert(NamedSnapshot { id, created_at, positions: None });
        self.last_id = id.0;
        Ok(())
    }

    /// Shards may have been split since they pinned it.
    fn finish_snapshot(&mut self, table: TableId, id: SnapshotId, pinned: &BTreeMap<ShardId, Position>) -> Result<()> {
        let TableRecord { table, snapshots, .. } = self.live_mut(table)?;
        let positions = table.shards.inherit(pinned).filter(|all| all.len() == table.shards.ids().len());
        let positions = positions.ok_or_else(|| Error::internal("a snapshot does not cover every shard"))?;
        if let Some(named) = snapshots.values_mut().find(|named| named.id == id) {
            named.positions.get_or_insert(positions.into_values().collect());
        }
        Ok(())
    }

    fn set_goal(&mut self, Goal { table, shard, epoch, assignment }: Goal) {
        if !self.are_members(&assignment) {
            return;
        }
        let level = self.level;
        if let Some(placement) = self.placement_at(table, shard, epoch) {
            placement.set_goal(assignment, level);
        }
    }

    /// The first catalog of a new cluster, made of `survivor` alone, that goes on with this one's tables.
    pub fn recovered(mut self, survivor: NodeId, member: Member, salt: u64) -> Self {
        (self.index, self.members) = (0, BTreeMap::from([(survivor, member)]));
        self.tables.retain(|_, record| record.phase == Phase::Live);
        self.names.retain(|_, id| self.tables.contains_key(id));
        let alone = Assignment { nodes: vec![survivor], leader: survivor };
        for record in self.tables.values_mut().map(Arc::make_mut) {
            record.era += 1;
            record.token_salt ^= salt;
            record.seeded = true;
            record.snapshots.clear();
            record.former_aliases.clear();
            record.splitting.clear();
            record.shards.iter_mut().for_each(|placement| *placement = Placement::new(placement.group, &alone));
        }
        self
    }

    /// Raises a table's version if `edit` says that it changed something.
    fn revise(&mut self, table: TableId, edit: impl FnOnce(&mut Table) -> bool) -> Result<()> {
        let table = Arc::make_mut(&mut self.live_mut(table)?.table);
        if edit(table) {
            table.version.0 += 1;
        }
        Ok(())
    }

    fn revise_index(&mut self, table: TableId, id: IndexId, edit: impl FnOnce(&mut IndexKind) -> bool) -> Result<()> {
        self.revise(table, |table| {
            table.indexes.iter_mut().find(|index| index.id == id).is_some_and(|index| edit(&mut index.kind))
        })
    }

    fn are_members(&self, assignment: &Assignment) -> bool {
        assignment.nodes.iter().all(|node| self.members.contains_key(node))
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn record_mut(&mut self, table: TableId) -> Option<&mut TableRecord> {
        self.tables.get_mut(&table).map(Arc::make_mut)
    }

    fn live_mut(&mut self, table: TableId) -> Result<&mut TableRecord> {
        let live = self.record_mut(table).filter(|record| record.phase == Phase::Live);
        live.ok_or_else(|| Error::not_found("the table was dropped"))
    }

    fn placement_at(&mut self, table: TableId, shard: ShardId, epoch: u64) -> Option<&mut Placement> {
        self.placement_mut(table, shard).filter(|placement| placement.epoch == epoch)
    }

    fn placement_mut(&mut self, table: TableId, shard: ShardId) -> Option<&mut Placement> {
        let record = self.record_mut(table)?;
        record.shards.get_mut(record.table.shards.place_of(shard)?)
    }
}
