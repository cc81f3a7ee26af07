//! Creates, changes and drops tables and aliases.
//!
//! Invariant: a change returns only once it is in the catalog and in the log of every shard that it
//! concerns. From then on a node with an older catalog is refused by the shards, and refreshes. A change can be
//! cut off between the two, so whatever gives a name a meaning first finishes those that took one away.

mod describe;
mod flush;
mod snapshots;

use std::sync::Arc;

use futures::future::{join_all, try_join_all};
use lockstep_catalog::{Assignment, Catalog, Change, NewTable, Phase, Planner, TableRecord, has_majority};
use lockstep_env::Env;
use lockstep_model::{
    Analyzer, Code, Command, Error, EventKind, FeatureLevel, IndexKindSpec, IndexSpec, Result, SchemaVersion, Table,
    TableChange, TableId, TableSpec, TableSummary, check_name, check_synonyms, quoted,
};

use super::inference::TypeInference;
use super::training::Trainer;
use crate::env::Process;
use crate::metadata::Metadata;
use crate::peers::Peers;
use crate::replica::{Replicas, SchemaPublisher};
use crate::routing::Router;

pub struct Tables {
    pub env: Env,
    pub process: Arc<Process>,
    pub peers: Arc<Peers>,
    pub metadata: Arc<Metadata>,
    pub replicas: Arc<Replicas>,
    pub router: Arc<Router>,
    pub inference: Arc<TypeInference>,
    pub trainer: Arc<Trainer>,
}

impl Tables {
    /// A repeat succeeds if all that `spec` states is true of the table.
    pub async fn create_table(&self, name: &str, spec: TableSpec) -> Result<()> {
        check_name("table", name)?;
        let mut catalog = self.metadata.refresh().await?;
        if catalog.resolve(name).is_err() {
            let table = Table::create(TableId::default(), name, &spec, catalog.staying().count() as u32)?;
            spec.indexes.iter().try_for_each(|index| self.check_level(index))?;
            if !spec.synonyms.is_empty() {
                self.check_synonyms(&spec.synonyms)?;
            }
            let assignments = self.place(&catalog, &table)?;
            self.finish_interrupted_changes(&catalog).await?;
            let new = NewTable { table, token_salt: self.env.random(), era: 0, assignments, restored_by: None };
            catalog = match self.metadata.commit(Change::CreateTable(Box::new(new))).await {
                // Another request made it first.
                Err(error) if error.code == Code::AlreadyExists && self.metadata.catalog().resolve(name).is_ok() => {
                    self.metadata.catalog()
                }
                result => result.inspect(|_| self.record(format!("table {} was created", quoted(name))))?,
            };
        }
        let table = &catalog.resolve(name)?.table;
        table.check_satisfies(&spec)?;
        self.announce(table.id).await
    }

    pub async fn list_tables(&self) -> Result<Vec<TableSummary>> {
        let catalog = self.metadata.refresh().await?;
        let summary = |table: &Table| {
            let aliases = catalog.aliases.iter().filter(|&(_, &id)| id == table.id).map(|(alias, _)| alias.clone());
            TableSummary { name: table.name.clone(), aliases: aliases.collect() }
        };
        Ok(catalog.live_tables().map(|record| summary(&record.table)).collect())
    }

    pub async fn alter_table(&self, name: &str, change: TableChange) -> Result<()> {
        let (table, what) = (self.metadata.current_record(name).await?.table.clone(), describe_change(&change));
        match &change {
            TableChange::AddIndex(index) => self.check_level(index)?,
            TableChange::SetSynonyms(groups) => self.check_synonyms(groups)?,
            _ => {}
        }
        self.metadata.commit(Change::AlterTable { table: table.id, change }).await?;
        self.record(format!("table {}: {what}", quoted(&table.name)));
        self.announce(table.id).await
    }

    /// Keeps a list that is too large out of the catalog's log.
    fn check_synonyms(&self, groups: &[Vec<String>]) -> Result<()> {
        check_synonyms(groups)?;
        self.metadata.check_level(FeatureLevel::SECOND, "setting synonyms")
    }

    /// Refuses an index that a node of an older build could not read from the catalog.
    fn check_level(&self, index: &IndexSpec) -> Result<()> {
        match index.kind {
            IndexKindSpec::Text { analyzer: Some(Analyzer::Natural { .. }) } => {
                self.metadata.check_level(FeatureLevel::SECOND, "the analyzer \"natural\"")
            }
            _ => Ok(()),
        }
    }

    /// Drops the table's aliases with it.
    pub async fn drop_table(&self, name: &str) -> Result<()> {
        let catalog = self.metadata.refresh().await?;
        let record = match catalog.resolve(name) {
            Ok(record) => record,
            // To a caller who is trying again, this error says that the table is gone.
            Err(unknown) => return self.finish_drops(&catalog).await.and(Err(unknown)),
        };
        if record.table.name != name {
            let (alias, table) = (quoted(name), quoted(&record.table.name));
            return Err(Error::invalid_argument(format!("{alias} is an alias of {table}; drop one by its own name")));
        }
        self.metadata.commit(Change::DropTable(record.table.id)).await?;
        self.record(format!("table {} was dropped", quoted(name)));
        self.finish_drop(record).await
    }

    pub async fn set_alias(&self, alias: &str, table: &str) -> Result<()> {
        check_name("alias", alias)?;
        let before = self.metadata.refresh().await?;
        let change = Change::SetAlias { alias: alias.to_owned(), table: before.resolve(table)?.table.id };
        self.change_alias(&before, change, format!("alias {} now names {}", quoted(alias), quoted(table))).await
    }

    pub async fn drop_alias(&self, alias: &str) -> Result<()> {
        let before = self.metadata.refresh().await?;
        self.change_alias(&before, Change::DropAlias(alias.to_owned()), format!("alias {} was dropped", quoted(alias)))
            .await
    }

    /// The table that an alias stands for. Any other name stands for itself.
    pub async fn resolve_name(&self, name: &str) -> Result<String> {
        let mut catalog = self.metadata.catalog();
        // An alias may have been switched, and the answer decides who may use it.
        if !catalog.resolve(name).is_ok_and(|record| record.table.name == name) {
            catalog = self.metadata.refresh().await?;
        }
        Ok(catalog.resolve(name).map_or(name, |record| &record.table.name).to_owned())
    }

    /// Tells the shards of a table that is being dropped, and then lets their replicas go. A shard without a
    /// majority serves no linearizable request, and is not waited for.
    pub async fn finish_drop(&self, record: &TableRecord) -> Result<()> {
        let table = record.table.id;
        let alive =
            record.placements().filter(|(_, placement)| has_majority(&placement.nodes, |node| self.peers.is_up(node)));
        let shards: Vec<_> = alive.map(|(shard, _)| shard).collect();
        for result in
            join_all(shards.into_iter().map(|shard| self.router.propose_command(table, shard, &Command::Drop))).await
        {
            if let Err(error) = result {
                tracing::warn!(%error, "a shard of a dropped table was not told");
            }
        }
        self.metadata.commit(Change::ForgetTable(table)).await.map(drop)
    }

    /// Tells the shards what `catalog` knows and they do not. Until then a node with an older catalog could still
    /// reach them by a name that has since gone to another table, and its writes would be lost.
    pub async fn finish_interrupted_changes(&self, catalog: &Catalog) -> Result<()> {
        self.finish_drops(catalog).await?;
        let survey = self.peers.survey(catalog.members.keys().copied(), None).await;
        let is_behind = |record: &TableRecord| {
            record.placements().any(|(shard, placement)| {
                let reports = survey.shard(record.table.id, shard, placement);
                // Without a majority, or without any schema, a shard takes no writes.
                let is_old = |schema| schema != SchemaVersion::default() && schema < record.table.version;
                has_majority(&placement.nodes, |node| reports.of(node).is_some())
                    && reports.furthest().is_some_and(|report| is_old(report.schema))
            })
        };
        let behind = catalog.live_tables().filter(|record| is_behind(record)).map(|record| record.table.id);
        try_join_all(Vec::from_iter(behind.map(|table| self.router.publish_schema(table)))).await.map(drop)
    }

    async fn finish_drops(&self, catalog: &Catalog) -> Result<()> {
        let dropping = catalog.tables.values().filter(|record| record.phase == Phase::Dropping);
        try_join_all(Vec::from_iter(dropping.map(|record| self.finish_drop(record)))).await.map(drop)
    }

    pub fn place(&self, catalog: &Catalog, table: &Table) -> Result<Vec<Assignment>> {
        let assignments = Planner::new(catalog, |node| self.peers.is_up(node)).place(table);
        assignments.ok_or_else(|| Error::unavailable("no node can take a replica"))
    }

    /// Publishes the schema, and waits a short while for the other nodes, so that even `local` reads have it.
    pub async fn announce(&self, table: TableId) -> Result<()> {
        self.router.publish_schema(table).await?;
        let members: Vec<_> = self.metadata.catalog().members.keys().copied().collect();
        self.peers.survey(members, Some(table)).await;
        Ok(())
    }

    /// The table that loses the alias gets a new version. Another request may have moved it since `before`.
    async fn change_alias(&self, before: &Catalog, change: Change, event: String) -> Result<()> {
        self.finish_interrupted_changes(before).await?;
        let after = self.metadata.commit(change).await?;
        self.record(event);
        let is_revised =
            |table: &Table| before.live_table(table.id).is_none_or(|old| old.table.version < table.version);
        let revised: Vec<_> =
            after.live_tables().filter(|record| is_revised(&record.table)).map(|record| record.table.id).collect();
        try_join_all(revised.into_iter().map(|table| self.announce(table))).await.map(drop)
    }

    fn record(&self, message: String) {
        self.process.record(EventKind::Schema, message);
    }
}

fn describe_change(change: &TableChange) -> String {
    match change {
        TableChange::AddColumn(column) => format!("column {} was added", quoted(&column.name)),
        TableChange::DropColumn(name) => format!("column {} was dropped", quoted(name)),
        TableChange::AddIndex(index) => format!("index {} was added", quoted(&index.name)),
        TableChange::DropIndex(name) => format!("index {} was dropped", quoted(name)),
        TableChange::SetSynonyms(groups) => format!("synonyms were set; groups: {}", groups.len()),
        TableChange::Settings { replicas, history_seconds, auto_compact } => {
            let settings = [
                replicas.map(|value| format!("replicas = {value}")),
                history_seconds.map(|value| format!("history_seconds = {value}")),
                auto_compact.map(|value| format!("auto_compact = {value}")),
            ];
            format!("settings changed: {}", Vec::from_iter(settings.into_iter().flatten()).join(", "))
        }
    }
}
