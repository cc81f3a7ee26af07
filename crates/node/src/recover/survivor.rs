//! A stopped node's data directory, as a recovery reads it.

use std::path::Path;
use std::sync::Arc;

use lockstep_catalog::{CATALOG_GROUP, Catalog, Placement};
use lockstep_consensus::{Entry, GroupId, OfflineLog, StateMachine};
use lockstep_env::Env;
use lockstep_model::{Error, Result, codec};

use crate::env::{DataDir, Identity, RecoveryStage};
use crate::metadata::CatalogMachine;

const REPLAY_BYTES: usize = 16 << 20;

/// It holds the directory's lock.
pub(super) struct Survivor {
    pub dir: Arc<DataDir>,
    pub identity: Identity,
    log: Option<OfflineLog>,
}

/// The last entry of a log. As in an election, the log with the greatest has whatever the others know to be committed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LogEnd {
    term: u64,
    pub index: u64,
}

impl Survivor {
    pub fn open(env: &Env, root: &Path) -> Result<Self> {
        let dir = Arc::new(DataDir::lock(env, root)?);
        let identity = dir.identity()?.filter(|identity| identity.cluster.is_some());
        let identity = identity
            .ok_or_else(|| Error::invalid_argument(format!("{} holds no member of a cluster", root.display())))?;
        let has_log = dir.files().exists(&dir.log()) && identity.recovery != Some(RecoveryStage::Refounding);
        let log = has_log.then(|| OfflineLog::open(&dir.log(), env.clone())).transpose()?;
        Ok(Self { dir, identity, log })
    }

    pub fn holds(&self, placement: &Placement) -> bool {
        placement.is_held_by(self.identity.node) && self.dir.files().exists(&self.dir.shard(placement.group))
    }

    /// `None` if it has no log of the group.
    pub fn log_end(&self, group: GroupId) -> Result<Option<LogEnd>> {
        let summary = self.log_of(group).map(|log| log.summary(group)).transpose()?;
        Ok(summary.map(|summary| LogEnd { term: summary.last_term, index: summary.last_index }))
    }

    /// Its catalog with the whole of its log applied.
    pub fn catalog(&self, env: &Env) -> Result<Catalog> {
        let machine = CatalogMachine::new(env.clone(), self.dir.clone());
        machine.load()?;
        let mut catalog = Catalog::clone(&machine.applied());
        self.replay(CATALOG_GROUP, machine.durable().map_or(0, |mark| mark.index), |entries| {
            for payload in entries.iter().filter_map(|entry| entry.payload.as_ref()) {
                // A refusal was the proposer's answer, and changed nothing.
                catalog.apply(codec::decode(payload)?).ok();
            }
            Ok(())
        })?;
        Ok(catalog)
    }

    /// Gives `apply` every entry after an index, committed or not, in batches.
    pub fn replay(
        &self,
        group: GroupId,
        mut after: u64,
        mut apply: impl FnMut(Vec<Entry>) -> Result<()>,
    ) -> Result<()> {
        let Some(log) = self.log_of(group) else { return Ok(()) };
        loop {
            let entries = log.entries(group, after, REPLAY_BYTES)?;
            let Some(last) = entries.last() else { return Ok(()) };
            after = last.index;
            apply(entries)?;
        }
    }

    fn log_of(&self, group: GroupId) -> Option<&OfflineLog> {
        self.log.as_ref().filter(|log| log.groups().contains(&group))
    }
}

/// Of `survivors`, the first whose log of `group` goes furthest.
pub(super) fn furthest<'a>(
    survivors: impl IntoIterator<Item = &'a Survivor>,
    group: GroupId,
) -> Result<Option<(&'a Survivor, LogEnd)>> {
    let mut best = None;
    for survivor in survivors {
        let end = survivor.log_end(group)?.unwrap_or_default();
        if best.is_none_or(|(_, best)| end > best) {
            best = Some((survivor, end));
        }
    }
    Ok(best)
}
