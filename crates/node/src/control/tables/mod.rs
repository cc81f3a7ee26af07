//! Creates, changes and drops tables and aliases.
//!
//! Invariant: a change returns only once it is in the catalog and in the log of every shard that it
//! concerns. From then on a node with an older catalog is refused by the shards, and refreshes. `fencing`
//! does that for a change that takes a name from a table, whose shards may be lost.

mod describe;
mod fencing;
mod flush;
mod seeding;
mod snapshots;

use std::sync::Arc;

use futures::future::try_join_all;
use lockstep_catalog::{Assignment, Catalog, Change, NewTable, Planner};
use lockstep_env::Env;
use lockstep_model::{
    Analyzer, Code, ColumnSpec, Error, EventKind, FeatureLevel, IndexKindSpec, IndexSpec, Result, Table, TableChange,
    TableId, TableSettings, TableSpec, TableSummary, check_name, check_synonyms, quoted,
};

use super::inference::TypeInference;
use super::training::Trainer;
use crate::env::Process;
use crate::metadata::Metadata;
use crate::peers::Peers;
use crate::replica::{Replicas, SchemaPublisher};
use crate::routing::Router;

const GROWTH_OR_EXPIRY: &str = "splitting shards, or expiry,";

pub struct Tables {
    pub env: Env,
    pub process: Arc<Process>,
    pub peers: Arc<Peers>,
    pub metadata: Arc<Metadata>,
    pub replicas: Arc<Replicas>,
    pub router: Arc<Router>,
    pub inference: Arc<TypeInference>,
    pub trainer: Arc<Trainer>,
    pub seedings: seeding::Seedings,
}

impl Tables {
    /// A repeat succeeds if all that `spec` states is true of the table.
    pub async fn create_table(&self, name: &str, spec: TableSpec) -> Result<()> {
        check_name("table", name)?;
        let mut catalog = self.metadata.refresh().await?;
        if catalog.resolve(name).is_err() {
            let table = Table::create(TableId::default(), name, &spec, catalog.staying().count() as u32)?;
            spec.columns.iter().try_for_each(|column| self.check_element(column))?;
            spec.indexes.iter().try_for_each(|index| self.check_level(index))?;
            if !spec.synonyms.is_empty() {
                self.check_synonyms(&spec.synonyms)?;
            }
            if table.expires.is_some() || table.max_shard_bytes.is_some() {
                self.metadata.check_level(FeatureLevel::SECOND, GROWTH_OR_EXPIRY)?;
            }
            let assignments = self.place(&catalog, &table)?;
            self.fence_name(&catalog, name).await?;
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
            TableChange::AddColumn(column) => self.check_element(column)?,
            TableChange::AddIndex(index) => self.check_level(index)?,
            TableChange::SetSynonyms(groups) => self.check_synonyms(groups)?,
            TableChange::Configure(_) => self.metadata.check_level(FeatureLevel::SECOND, GROWTH_OR_EXPIRY)?,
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

    fn check_element(&self, column: &ColumnSpec) -> Result<()> {
        column.ty.element().map_or(Ok(()), |_| self.metadata.check_level(FeatureLevel::SECOND, "an f16 vector"))
    }

    /// Refuses an index that a node of an older build could not read from the catalog.
    fn check_level(&self, index: &IndexSpec) -> Result<()> {
        match index.kind {
            _ if index.json_path().is_some() => self.metadata.check_level(FeatureLevel::SECOND, "a json_path"),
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
            Err(unknown) => return self.fence_name(&catalog, name).await.and(Err(unknown)),
        };
        check_is_own_name(&record.table, name, "drop")?;
        let catalog = self.metadata.commit(Change::DropTable(record.table.id)).await?;
        self.record(format!("table {} was dropped", quoted(name)));
        self.fence_name(&catalog, name).await
    }

    /// Its aliases, tokens and feeds stay with it.
    pub async fn rename_table(&self, name: &str, new_name: &str) -> Result<()> {
        check_name("table", new_name)?;
        let catalog = self.metadata.refresh().await?;
        self.metadata.check_level(FeatureLevel::SECOND, "renaming a table")?;
        let table = match catalog.resolve(name) {
            Ok(record) => &record.table,
            // As for a drop, this error says that the name leads nowhere.
            Err(unknown) => return self.fence_name(&catalog, name).await.and(Err(unknown)),
        };
        check_is_own_name(table, name, "rename")?;
        if name == new_name {
            return Ok(());
        }
        self.fence_name(&catalog, new_name).await?;
        let change = Change::RenameTable { table: table.id, from: name.to_owned(), to: new_name.to_owned() };
        let catalog = self.metadata.commit(change).await?;
        self.record(format!("table {} was renamed to {}", quoted(name), quoted(new_name)));
        self.fence_name(&catalog, name).await?;
        self.wait_for_members(table.id).await;
        Ok(())
    }

    pub async fn set_alias(&self, alias: &str, table: &str) -> Result<()> {
        check_name("alias", alias)?;
        let before = self.metadata.refresh().await?;
        let change = Change::SetAlias { alias: alias.to_owned(), table: before.resolve(table)?.table.id };
        self.change_alias(&before, alias, change, format!("alias {} now names {}", quoted(alias), quoted(table))).await
    }

    pub async fn drop_alias(&self, alias: &str) -> Result<()> {
        let before = self.metadata.refresh().await?;
        let event = format!("alias {} was dropped", quoted(alias));
        self.change_alias(&before, alias, Change::DropAlias(alias.to_owned()), event).await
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

    pub fn place(&self, catalog: &Catalog, table: &Table) -> Result<Vec<Assignment>> {
        let assignments = Planner::new(catalog, |node| self.peers.is_up(node)).place(table);
        assignments.ok_or_else(|| Error::unavailable("no node can take a replica"))
    }

    /// Publishes the schema, and waits a short while for the other nodes, so that even `local` reads have it.
    pub async fn announce(&self, table: TableId) -> Result<()> {
        self.router.publish_schema(table).await?;
        self.wait_for_members(table).await;
        Ok(())
    }

    async fn wait_for_members(&self, table: TableId) {
        let members: Vec<_> = self.metadata.catalog().members.keys().copied().collect();
        self.peers.survey(members, Some(table)).await;
    }

    /// The table that loses the alias gets a new version. Another request may have moved it since `before`.
    async fn change_alias(&self, before: &Catalog, alias: &str, change: Change, event: String) -> Result<()> {
        self.fence_name(before, alias).await?;
        let after = self.metadata.commit(change).await?;
        self.record(event);
        let is_revised =
            |table: &Table| before.live_table(table.id).is_none_or(|old| old.table.version < table.version);
        let revised = after.live_tables().filter(|record| is_revised(&record.table)).map(|record| async move {
            self.fence(record).await?;
            self.wait_for_members(record.table.id).await;
            Ok(())
        });
        try_join_all(Vec::from_iter(revised)).await.map(drop)
    }

    fn record(&self, message: String) {
        self.process.record(EventKind::Schema, message);
    }
}

fn check_is_own_name(table: &Table, name: &str, verb: &str) -> Result<()> {
    if table.name != name {
        let (alias, table) = (quoted(name), quoted(&table.name));
        return Err(Error::invalid_argument(format!("{alias} is an alias of {table}; {verb} one by its own name")));
    }
    Ok(())
}

fn describe_change(change: &TableChange) -> String {
    match change {
        TableChange::AddColumn(column) => format!("column {} was added", quoted(&column.name)),
        TableChange::DropColumn(name) => format!("column {} was dropped", quoted(name)),
        TableChange::AddIndex(index) => format!("index {} was added", quoted(&index.name)),
        TableChange::DropIndex(name) => format!("index {} was dropped", quoted(name)),
        TableChange::SetSynonyms(groups) => format!("synonyms were set; groups: {}", groups.len()),
        &TableChange::Settings { replicas, history_seconds, auto_compact } => {
            describe_change(&TableChange::Configure(TableSettings {
                replicas,
                history_seconds,
                auto_compact,
                ..TableSettings::default()
            }))
        }
        TableChange::Configure(TableSettings {
            replicas,
            history_seconds,
            auto_compact,
            shards,
            max_shard_bytes,
            expires,
        }) => {
            let settings = [
                shards.map(|value| format!("shards = {value}")),
                max_shard_bytes.map(|value| format!("max_shard_bytes = {value}")),
                expires.as_ref().map(|name| format!("expires = {}", name.as_deref().map_or("null".into(), quoted))),
                replicas.map(|value| format!("replicas = {value}")),
                history_seconds.map(|value| format!("history_seconds = {value}")),
                auto_compact.map(|value| format!("auto_compact = {value}")),
            ];
            format!("settings changed: {}", Vec::from_iter(settings.into_iter().flatten()).join(", "))
        }
    }
}
