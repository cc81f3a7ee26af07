//! The rows that a filter can match, and the shards that can hold them.

use lockstep_filter::Filter;
use lockstep_model::{ColumnId, Result, ShardId};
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

    pub fn of(scope: &Scope<'_>, compiled: Option<(Filter, FilterText)>) -> Self {
        let (table, (compiled, filter)) = (scope.table, compiled.unzip());
        Self {
            filter,
            columns: compiled.iter().flat_map(Filter::columns).map(|column| column.id).collect(),
            shards: compiled.and_then(|filter| filter.shards(table)).unwrap_or_else(|| table.shard_ids().collect()),
        }
    }
}
