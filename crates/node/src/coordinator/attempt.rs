//! Runs a request against a table, again and again while only this node's view of the cluster is at fault.
//!
//! Invariant: a name is never refused as unknown on the word of a catalog that could be behind, nor a request as
//! invalid unless the catalog cannot be refreshed. A request that cannot be served ends in time.

use std::sync::Arc;
use std::time::Duration;

use lockstep_catalog::{Catalog, TableRecord};
use lockstep_env::{Env, Instant};
use lockstep_model::{Code, Consistency, Error, Params, Result, Table, TableId, limits};
use lockstep_shard::query::Scope;

use super::Coordinator;
use super::token::Issuer;
use crate::peers::{Failure, Step};

const REFRESH_PATIENCE: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub(super) enum TableRef<'a> {
    Name(&'a str),
    Id(TableId),
}

/// What one attempt is planned against.
#[derive(Clone)]
pub(super) struct Attempt {
    pub coordinator: Arc<Coordinator>,
    pub catalog: Arc<Catalog>,
    pub record: Arc<TableRecord>,
    pub table: Arc<Table>,
    /// When to stop waiting for leaders and replicas. Work in progress is never cut off.
    pub deadline: Instant,
}

impl Attempt {
    pub fn env(&self) -> &Env {
        &self.coordinator.env
    }

    /// What `now()` stands for in a request that came with `cursor`.
    pub fn now(&self, cursor: Option<&str>) -> i64 {
        cursor.and_then(|cursor| self.issuer().time_of(cursor)).unwrap_or_else(|| self.env().wall_clock())
    }

    pub fn scope(&self, params: &Params, now: i64) -> Scope<'_> {
        Scope::new(self.coordinator.reads.resources(), &self.table, params, now)
    }

    pub fn issuer(&self) -> Issuer {
        Issuer::new(self.table.id, self.record.token_salt)
    }
}

impl TableRef<'_> {
    fn resolve(self, catalog: &Catalog) -> Result<&Arc<TableRecord>> {
        match self {
            Self::Name(name) => catalog.resolve(name),
            Self::Id(id) => catalog.live_table(id).ok_or_else(|| Error::not_found("the table was dropped")),
        }
    }
}

impl Coordinator {
    /// `aim` is asked again for each attempt, since a write must stay with the table that it began on.
    pub(super) async fn attempt<'a, T, F: Future<Output = Step<T>>>(
        self: &Arc<Self>,
        aim: impl Fn() -> (TableRef<'a>, Consistency),
        run: impl Fn(Attempt) -> F,
    ) -> Result<T> {
        let deadline = self.env.now() + limits::PATIENCE;
        // A name may have left its table while this node was stopped, with no word to the table's shards.
        if aim().1 != Consistency::Local {
            self.metadata.refresh_once().await?;
        }
        let mut catalog = self.metadata.catalog();
        let mut fresh = false;
        let mut replicas_schema: Option<Arc<Table>> = None;
        loop {
            let failure = match aim().0.resolve(&catalog).cloned() {
                Ok(record) => {
                    let table = replicas_schema.take().filter(|table| table.id == record.table.id);
                    let table =
                        table.map_or_else(|| record.table.clone(), |own| Arc::new(record.table.as_defined_by(&own)));
                    match run(Attempt { coordinator: self.clone(), catalog: catalog.clone(), record, table, deadline })
                        .await
                    {
                        Ok(reply) => return Ok(reply),
                        Err(failure) => failure,
                    }
                }
                Err(unknown) => Failure::Final(unknown),
            };
            let may_be_stale = |error: &Error| !fresh && matches!(error.code, Code::InvalidArgument | Code::NotFound);
            if matches!(&failure, Failure::Final(error) if !may_be_stale(error)) || self.env.now() >= deadline {
                return Err(failure.into_error());
            }
            let refreshed = self.metadata.refresh_within(REFRESH_PATIENCE).await;
            let moved_on = refreshed.as_ref().is_some_and(|newer| newer.index != catalog.index);
            fresh = refreshed.is_some();
            catalog = refreshed.unwrap_or_else(|| self.metadata.catalog());
            let (_, consistency) = aim();
            match failure {
                _ if moved_on => continue,
                Failure::Final(error) if fresh || error.code != Code::NotFound => return Err(error),
                Failure::Final(_)
                    if consistency == Consistency::Local
                        || self.env.now() + RETRY_PAUSE + REFRESH_PATIENCE >= deadline =>
                {
                    return Err(Error::unavailable("cannot tell whether the name exists: the catalog has no majority"));
                }
                // A local read needs no quorum, so without one it goes by the schema that its replica has.
                Failure::OtherSchema(table) if consistency == Consistency::Local => replicas_schema = Some(table),
                Failure::Passing(error) if self.env.now() + RETRY_PAUSE >= deadline => return Err(error),
                _ => {}
            }
            self.env.sleep(RETRY_PAUSE).await;
        }
    }
}
