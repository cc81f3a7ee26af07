//! Compiled filters, cached. A query's filter is needed by its coordinator and by each of its shards, and comes again and again.
//!
//! Invariant: the key holds all that compiling reads. A table's id is never reused, and every change raises its version.

use std::sync::Arc;

use lockstep_filter::{Filter, NOW};
use lockstep_model::{Params, Result, Table, codec};

use crate::{CacheKey, Resources, SourceId};

/// A longer filter, with its parameters, is unlikely to come again.
pub(crate) const MOST_KEY_BYTES: usize = 4 << 10;
/// About the most that one byte of a filter becomes.
const BYTES_PER_BYTE: usize = 64;

impl Resources {
    /// What [`Filter::compile`] gives.
    pub fn filter(&self, table: &Table, sql: &str, params: &Params) -> Result<Arc<Filter>> {
        if sql.len() + params.iter().map(|(name, value)| name.len() + value.bytes()).sum::<usize>() > MOST_KEY_BYTES {
            return Filter::compile(table, sql, params).map(Arc::new);
        }
        // Every request has its own time, and few filters use it.
        let lasting = Vec::from_iter(params.iter().filter(|(name, _)| *name != NOW));
        let detail = codec::encode(&(table.id, table.version, sql, lasting));
        let key = CacheKey { source: SourceId::NONE, kind: "filter", detail };
        if let Some(known) = self.cache.get(&key) {
            return Ok(known);
        }
        let filter = Arc::new(Filter::compile(table, sql, params)?);
        if !filter.bound().names.contains(NOW) {
            let bytes = size_of::<Filter>() + BYTES_PER_BYTE * sql.len() + 8 * filter.bound().bytes;
            self.cache.insert(key, filter.clone(), bytes);
        }
        Ok(filter)
    }
}

#[cfg(test)]
mod tests {
    use lockstep_env::Env;
    use lockstep_model::{ColumnSpec, ColumnType, TableChange, TableId, Value};

    use super::*;
    use crate::Settings;
    use crate::tests::Fixture;

    #[test]
    fn a_cached_filter_is_the_one_that_compiling_gives() {
        let resources = Resources::new(Env::real(), Settings::default());
        let spec = Fixture::spec(&[("id", ColumnType::Int64), ("n", ColumnType::Int64), ("at", ColumnType::Timestamp)]);
        let first = Table::create(TableId(1), "t", &spec, 1).unwrap();
        let without = first.changed(&TableChange::DropColumn("n".into()), 1).unwrap();
        let column = ColumnSpec { name: "n".into(), ty: ColumnType::Float64 };
        let again = without.changed(&TableChange::AddColumn(column), 1).unwrap();
        for now in 0..3 {
            for table in [&first, &without, &again] {
                for (sql, value) in ["n = $x", "at < now()"].into_iter().flat_map(|sql| {
                    [Value::Int(1), Value::Float(1.0), Value::Int(2), Value::Timestamp(1)].map(|value| (sql, value))
                }) {
                    let params = Params::from([("x".into(), value), (NOW.into(), Value::Timestamp(now))]);
                    let (cached, fresh) = (resources.filter(table, sql, &params), Filter::compile(table, sql, &params));
                    assert_eq!(format!("{cached:?}"), format!("{fresh:?}"));
                }
            }
        }
        let filter = || resources.filter(&first, "n = 1", &Params::new()).unwrap();
        assert!(Arc::ptr_eq(&filter(), &filter()));
    }
}
