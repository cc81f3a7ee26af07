//! Describes a table: its definition from the catalog, and its state from every replica that answers.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use lockstep_catalog::{Placement, TableRecord};
use lockstep_model::{Error, Index, IndexKind, IndexStatus, ReplicaLayout, Result, TableDescription, quoted};

use super::Tables;

/// An index whose shards cannot say by then whether work is due counts as building.
const DUE_PATIENCE: Duration = Duration::from_secs(3);

impl Tables {
    pub async fn describe_table(&self, name: &str) -> Result<TableDescription> {
        self.metadata.despite_splits(name, |record| self.describe(record)).await
    }

    async fn describe(&self, record: Arc<TableRecord>) -> Result<TableDescription> {
        let table = &record.table;
        // Asked before the replicas are, so that work which ends in between is seen by one or the other.
        let is_due = |index| self.env.timeout(DUE_PATIENCE, self.is_due(&record, index));
        let due = join_all(table.indexes.iter().map(is_due)).await;
        let due = due.into_iter().map(|due| due.unwrap_or(true));
        let holders: Vec<_> = record.shards.iter().flat_map(Placement::holders).collect();
        let survey = self.peers.survey(holders, Some(table.id)).await;

        let catalog = self.metadata.catalog();
        let (mut rows, mut layout) = (0, Vec::new());
        let mut built = catalog.live_table(table.id).is_some_and(|now| now.table.version == table.version);
        for (shard, placement) in record.placements() {
            let replicas = survey.shard(table.id, shard, placement);
            let Some(furthest) = replicas.furthest() else {
                let why =
                    self.replicas.outage(table.id, shard).unwrap_or_else(|| "none of its replicas answers".into());
                return Err(Error::unavailable(format!("shard {shard} of table {}: {why}", quoted(&table.name))));
            };
            rows += furthest.stats.rows;
            for &node in placement.nodes.iter().filter(|node| catalog.members.contains_key(node)) {
                let mut entry = ReplicaLayout { shard, node: catalog.node_name(node).to_owned(), ..Default::default() };
                if let Some(report) = replicas.of(node) {
                    built &= report.schema == table.version && report.stats.pending_index_builds == 0;
                    entry = ReplicaLayout {
                        leader: replicas.leader() == Some(node),
                        reachable: true,
                        generations: report.stats.generations,
                        hidden_rows: report.stats.hidden_rows,
                        rows: report.stats.rows,
                        bytes: report.stats.bytes,
                        lag: replicas.lag(report),
                        ..entry
                    };
                }
                layout.push(entry);
            }
        }
        layout.sort_by(|a, b| (a.shard, &a.node).cmp(&(b.shard, &b.node)));
        let status = |(index, due): (&Index, bool)| {
            let codebook = if let IndexKind::Vector { codebook, .. } = &index.kind { codebook.clone() } else { None };
            IndexStatus {
                ready: built && !due,
                codebook,
                recall: record.recall(index.id).map(|measured| measured.recall),
            }
        };
        let indexes = table.indexes.iter().zip(due).map(status).collect();
        Ok(TableDescription { name: table.name.clone(), definition: table.spec(), indexes, rows, layout })
    }

    /// Whether the index is about to be given a codebook or a type.
    async fn is_due(&self, record: &TableRecord, index: &Index) -> bool {
        match index.kind {
            IndexKind::Text { .. } => false,
            IndexKind::Vector { .. } => self.trainer.is_due(record, index).await,
            IndexKind::Value { .. } => self.inference.is_due(record.table.id, index).await,
        }
    }
}
