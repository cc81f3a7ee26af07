//! Makes a table whose shards begin with files: those of a backup, or of the table that it is a clone of.
//!
//! The catalog reserves the name and places the shards. The replicas then get their files, and only after that does
//! the table become live and its groups start.

use std::collections::HashSet;
use std::sync::Arc;

use futures::future::{join_all, try_join_all};
use lockstep_catalog::{Assignment, Change, NewTable, TableRecord, has_majority};
use lockstep_model::{
    Applied, Code, Command, Error, FeatureLevel, IndexKind, Position, Result, ShardId, Table, TableId, check_name,
    quoted,
};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Tables;

/// How often a clone begins again because its table changed under it.
const CLONE_ATTEMPTS: usize = 5;

/// The token salts of the tables that this process is seeding.
#[derive(Default)]
pub struct Seedings(Mutex<HashSet<u64>>);

impl Tables {
    /// It goes on to its end even if the caller stops waiting.
    pub async fn clone_table(self: &Arc<Self>, name: &str, new_name: &str) -> Result<()> {
        check_name("table", new_name)?;
        let table = self.metadata.current_record(name).await?.table.id;
        self.metadata.check_level(FeatureLevel::SECOND, "cloning a table")?;
        let (tables, name, new_name) = (self.clone(), name.to_owned(), new_name.to_owned());
        self.to_its_end(async move {
            // What is on disk is shared. The clone has to write again whatever a replica flushes later.
            tables.flush(&name, None, false).await.ok();
            let clone = tables.clone_while_it_changes(table, &new_name).await?;
            tables.record(format!("table {} was cloned as {}", quoted(&name), quoted(&new_name)));
            tables.announce(clone).await
        })
        .await
    }

    pub async fn to_its_end(&self, work: impl Future<Output = Result<()>> + Send + 'static) -> Result<()> {
        let (done, result) = oneshot::channel();
        self.process.spawn(async move { drop(done.send(work.await)) });
        result.await.map_err(|_| Error::unavailable("the node is shutting down"))?
    }

    /// Gives the id of the new table, which has yet to be announced. Run it [to its end](Self::to_its_end).
    pub async fn seed<F: Future<Output = Result<()>>>(
        &self,
        table: Table,
        era: u64,
        assignments: Vec<Assignment>,
        fill: impl FnOnce(Arc<TableRecord>) -> F,
    ) -> Result<TableId> {
        self.fence_name(&self.metadata.catalog(), &table.name).await?;
        let token_salt = self.env.random();
        self.seedings.0.lock().insert(token_salt);
        let seeded = async {
            let new = NewTable { table, token_salt, era, assignments, restored_by: Some(self.peers.own_id()) };
            let catalog = self.metadata.commit(Change::CreateTable(Box::new(new))).await?;
            let record = catalog.tables.values().find(|record| record.token_salt == token_salt);
            let record = record.ok_or_else(|| Error::unavailable("the new table was abandoned"))?;
            if let Err(error) = fill(record.clone()).await {
                self.metadata.commit(Change::AbortRestore(record.table.id)).await.ok();
                return Err(error);
            }
            self.metadata.commit(Change::FinishRestore(record.table.id)).await.map(|_| record.table.id)
        };
        let seeded = seeded.await;
        self.seedings.0.lock().remove(&token_salt);
        seeded
    }

    pub fn is_seeding(&self, record: &TableRecord) -> bool {
        self.seedings.0.lock().contains(&record.token_salt)
    }

    async fn clone_while_it_changes(&self, table: TableId, name: &str) -> Result<TableId> {
        let current = async || {
            let record = self.metadata.refresh().await?.live_table(table).cloned();
            record.ok_or_else(|| Error::not_found("the table was dropped"))
        };
        let mut source = current().await?;
        for _ in 1..CLONE_ATTEMPTS {
            let error = match self.clone_once(&source, name).await {
                Err(error) if error.code == Code::Unavailable => error,
                done => return done,
            };
            let before = std::mem::replace(&mut source, current().await?);
            let has_moved = || before.shards.iter().zip(&source.shards).any(|(then, now)| then.nodes != now.nodes);
            if before.table == source.table && before.splitting.is_empty() && !has_moved() {
                return Err(error);
            }
        }
        self.clone_once(&source, name).await
    }

    async fn clone_once(&self, source: &TableRecord, name: &str) -> Result<TableId> {
        // Each shard is cloned as of this entry, which comes after every acknowledged write.
        let marks = self.router.tell_shards(source, &Command::SetSchema(Box::new(Table::clone(&source.table)))).await?;
        let position = |((told, applied), shard)| match applied {
            Applied::Done(position) if told == shard => Ok(position),
            _ => Err(Error::unavailable("the table was split or dropped meanwhile")),
        };
        let positions: Vec<Position> =
            marks.into_iter().zip(source.table.shard_ids()).map(position).collect::<Result<_>>()?;

        let mut table = Table::clone(&source.table);
        name.clone_into(&mut table.name);
        for index in &mut table.indexes {
            if let IndexKind::Vector { codebook: Some(codebook), .. } = &mut index.kind {
                // The clone's shards count their writes from nothing.
                codebook.rows_written = 0;
            }
        }
        let members = self.metadata.catalog().members.clone();
        let beside = |placement: &lockstep_catalog::Placement| {
            let nodes = Vec::from_iter(placement.nodes.iter().copied().filter(|node| members.contains_key(node)));
            let leader = nodes.iter().copied().max_by_key(|&node| (self.peers.is_up(node), node == placement.leader));
            Ok(Assignment { leader: leader.ok_or_else(|| Error::unavailable("a shard has no replica left"))?, nodes })
        };
        let assignments = source.shards.iter().map(beside).collect::<Result<_>>()?;
        let fill = |clone: Arc<TableRecord>| async move {
            let shards = clone.table.shard_ids().zip(positions);
            let fills = shards.map(|(shard, position)| self.fill_clone(source.table.id, &clone, shard, position));
            try_join_all(Vec::from_iter(fills)).await.map(drop)
        };
        self.seed(table, source.era, assignments, fill).await
    }

    /// A replica that fails, or is down, is filled by its leader later.
    async fn fill_clone(&self, table: TableId, clone: &TableRecord, shard: ShardId, position: Position) -> Result<()> {
        let nodes = &clone.placement(shard).nodes;
        let fill = |&node| async move {
            self.peers.fill_clone(node, table, clone.table.id, shard, position).await.map(|()| node)
        };
        let answers = join_all(Vec::from_iter(nodes.iter().filter(|&&node| self.peers.is_up(node)).map(fill))).await;
        if has_majority(nodes, |node| answers.contains(&Ok(node))) {
            return Ok(());
        }
        let too_few = Error::unavailable("a majority of its replicas must be up");
        Err(answers.into_iter().find_map(Result::err).unwrap_or(too_few).at(format_args!("shard {shard}")))
    }
}
