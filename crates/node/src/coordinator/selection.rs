//! The rows that a filter can match, and the shards that can hold them.

use std::sync::Arc;

use lockstep_filter::Filter;
use lockstep_model::{ColumnId, Result, ShardId, TextQuery};
use lockstep_shard::query::{FilterText, Scope};

pub(super) struct Selection {
    pub filter: Option<FilterText>,
    pub shards: Vec<ShardId>,
    /// What the names in the filter stand for. A name that is dropped and added again is another column.
    pub columns: Vec<ColumnId>,
}

impl Selection {
    pub fn new(scope: &mut Scope<'_>, sql: Option<&str>) -> Result<Self> {
        let compiled = sql.map(|sql| scope.main_filter(sql)).transpose()?;
        Ok(Self::of(scope, compiled))
    }

    /// The rows that a text query's `statistics` names, if it has any.
    pub fn of_statistics(scope: &mut Scope<'_>, query: Option<&TextQuery>) -> Result<Option<Self>> {
        let compiled = query.and_then(|query| query.statistics.as_deref()).map(|sql| scope.filter(sql));
        Ok(compiled.transpose().map_err(|error| error.at("text.statistics"))?.map(|it| Self::of(scope, Some(it))))
    }

    /// Those of its rows that are also in `outer`.
    pub fn within(mut self, outer: Option<&Self>) -> Self {
        let Some(Self { filter: Some(filter), shards, columns }) = outer else { return self };
        let mut both = filter.clone();
        if let Some(own) = self.filter {
            // Each has compiled by itself, so its parentheses pair up. The line breaks end any comment.
            both.sql = format!("({}\n) AND ({}\n)", own.sql, filter.sql);
            both.params.extend(own.params);
        }
        self.filter = Some(both);
        self.shards.retain(|shard| shards.contains(shard));
        self.columns.extend(columns);
        self
    }

    pub fn of(scope: &Scope<'_>, compiled: Option<(Arc<Filter>, FilterText)>) -> Self {
        let (table, (compiled, filter)) = (scope.table, compiled.unzip());
        Self {
            filter,
            columns: compiled.iter().flat_map(|filter| filter.columns()).map(|column| column.id).collect(),
            shards: compiled.and_then(|filter| filter.shards(table)).unwrap_or_else(|| table.shard_ids().collect()),
        }
    }
}
