//! One request's way to the node, shared by both protocols.
//!
//! Invariant: a token that is limited to some tables reaches no other, and learns no other's name, whether by
//! an alias, a listing, a warning or a backup. Its role was checked before the request's body was read.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arrow_array::RecordBatch;
use lockstep_env::Cost;
use lockstep_model::{
    AggregateReply, AggregateRequest, BackupInfo, ChangesReply, ChangesRequest, ClusterStatus, Code, ContainsRequest,
    Error, Event, EventKind, FeedInfo, GetReply, GetRequest, QueryBatch, QueryReply, QueryRequest, Result, ScanRequest,
    SnapshotInfo, Table, TableChange, TableDescription, TableSpec, TableSummary, VerifyReport, WriteReply,
    WriteRequest, quoted,
};
use lockstep_node::{Node, Scan};
use lockstep_proto::FOLLOW_WAIT;
use parking_lot::Mutex;

use crate::admission::{Admission, Claim, SMALL_BYTES, Waiting};
use crate::tokens::Grant;
use crate::waiting::{TIME_TO_ANSWER, WaitLimit};

const NOTE_BYTES: usize = 256;

/// Runs work on `bytes` of data. If that is much, this thread's other tasks first move to another thread.
pub fn compute<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if Cost::Body(bytes).is_heavy() { tokio::task::block_in_place(work) } else { work() }
}

pub struct Call {
    node: Node,
    grant: Grant,
    admission: Arc<Admission>,
    claim: Mutex<Option<Claim>>,
    wait_limit: WaitLimit,
    pub notes: Notes,
}

/// What the log and the journal say about a slow request. Bound parameters, search words and rows are never
/// part of it.
#[derive(Default)]
pub struct Notes {
    pub table: OnceLock<String>,
    pub search: OnceLock<&'static str>,
    pub filter: OnceLock<String>,
    /// How long it asked to wait for changes, which does not make it slow.
    pub wait: OnceLock<Duration>,
}

fn note(slot: &OnceLock<String>, text: Option<&str>) {
    if let Some(text) = text {
        slot.get_or_init(|| text[..text.floor_char_boundary(NOTE_BYTES)].to_owned());
    }
}

fn denied(name: &str) -> Error {
    Error::permission_denied(format!("the token is not for {}", quoted(name)))
}

impl Call {
    pub fn new(node: Node, grant: Grant, admission: Arc<Admission>, wait_limit: WaitLimit) -> Self {
        Self { node, grant, admission, claim: Mutex::default(), wait_limit, notes: Notes::default() }
    }

    /// Counts the rows of a large reply against the node's bounds, before encoding doubles them.
    fn claim(&self, batches: &[&RecordBatch]) -> Result<()> {
        // This is quick, and counts a buffer again for each column that shares it.
        if batches.iter().map(|rows| rows.get_array_memory_size()).sum::<usize>() > SMALL_BYTES {
            let sizes =
                batches.iter().flat_map(|rows| rows.columns()).map(|column| column.to_data().get_slice_memory_size());
            *self.claim.lock() = Some(self.admission.claim(sizes.sum::<Result<usize, _>>()?)?);
        }
        Ok(())
    }

    pub fn take_claim(&self) -> Option<Claim> {
        self.claim.lock().take()
    }

    /// Takes out of an error the hint at a similar name, which could be that of a table outside the grant.
    pub fn redact(&self, mut error: Error) -> Error {
        if self.grant.is_limited()
            && error.code == Code::NotFound
            && let Some(hint) = error.message.find("; did you mean")
        {
            error.message.truncate(hint);
        }
        error
    }

    /// The name to give the node. For a limited token it is the table's own, so that an alias that moves after
    /// the check cannot redirect the request.
    async fn table<'a>(&self, name: &'a str) -> Result<Cow<'a, str>> {
        note(&self.notes.table, Some(name));
        if !self.grant.is_limited() {
            return Ok(name.into());
        }
        let table = self.node.resolve_name(name).await?;
        if self.grant.covers(&table) { Ok(table.into()) } else { Err(denied(name)) }
    }

    /// Checks a name that is about to be made, moved or removed: the name itself, and what it stands for now.
    async fn own_name(&self, name: &str) -> Result<()> {
        if self.grant.covers(name) { self.table(name).await.map(drop) } else { Err(denied(name)) }
    }

    async fn own_backup(&self, id: &str) -> Result<()> {
        if self.grant.is_limited() && !self.list_backups().await?.iter().any(|backup| backup.backup == id) {
            return Err(Error::permission_denied(format!("the token's tables have no backup {}", quoted(id))));
        }
        Ok(())
    }

    pub async fn write(
        &self,
        table: &str,
        request_id: Option<&str>,
        build: impl Fn(&Table) -> Result<WriteRequest> + Send + Sync,
    ) -> Result<WriteReply> {
        self.node.write(&self.table(table).await?, request_id, &build).await
    }

    pub async fn get(
        &self,
        table: &str,
        build: impl Fn(&Table) -> Result<GetRequest> + Send + Sync,
    ) -> Result<GetReply> {
        let reply = self.node.get(&self.table(table).await?, &build).await?;
        self.claim(&[&reply.rows]).map(|()| reply)
    }

    pub async fn contains(
        &self,
        table: &str,
        build: impl Fn(&Table) -> Result<ContainsRequest> + Send + Sync,
    ) -> Result<Vec<bool>> {
        self.node.contains(&self.table(table).await?, &build).await
    }

    pub async fn query(&self, table: &str, request: QueryRequest) -> Result<QueryReply> {
        note(&self.notes.filter, request.filter.as_deref());
        self.notes.search.get_or_init(|| match (&request.text, &request.vector) {
            (None, None) => "scan",
            (Some(_), None) => "text",
            (None, Some(_)) => "vector",
            (Some(_), Some(_)) => "hybrid",
        });
        let reply = self.node.query(&self.table(table).await?, request).await?;
        self.claim(&[&reply.rows]).map(|()| reply)
    }

    pub async fn queries(&self, table: &str, batch: QueryBatch) -> Result<Vec<QueryReply>> {
        let replies = self.node.queries(&self.table(table).await?, batch).await?;
        self.claim(&Vec::from_iter(replies.iter().map(|reply| &reply.rows))).map(|()| replies)
    }

    pub async fn aggregate(&self, table: &str, request: AggregateRequest) -> Result<AggregateReply> {
        note(&self.notes.filter, request.filter.as_deref());
        let reply = self.node.aggregate(&self.table(table).await?, request).await?;
        self.claim(&[&reply.rows]).map(|()| reply)
    }

    pub async fn scan(&self, table: &str, request: ScanRequest) -> Result<Scan> {
        note(&self.notes.filter, request.filter.as_deref());
        self.node.scan(&self.table(table).await?, request).await
    }

    /// A wait that is cut short gives what there is, as one that ran out does.
    pub async fn changes(&self, table: &str, request: ChangesRequest) -> Result<ChangesReply> {
        if request.wait.is_zero() {
            return self.read_changes(table, request).await;
        }
        self.notes.wait.get_or_init(|| request.wait);
        let _waiting = self.admission.step_aside()?;
        tokio::select! {
            biased;
            reply = self.read_changes(table, request.clone()) => reply,
            () = self.wait_limit.cuts(request.wait) => {
                let read = self.read_changes(table, ChangesRequest { wait: Duration::ZERO, ..request });
                let late = |_| Err(Error::unavailable("the wait was cut short, and a shard did not answer in time"));
                tokio::time::timeout(TIME_TO_ANSWER, read).await.unwrap_or_else(late)
            }
        }
    }

    async fn read_changes(&self, table: &str, request: ChangesRequest) -> Result<ChangesReply> {
        let reply = self.node.changes(&self.table(table).await?, request).await?;
        self.claim(&[&reply.rows]).map(|()| reply)
    }

    /// The first page, which does not wait, and the rest.
    pub async fn stream_changes(
        self: &Arc<Self>,
        table: String,
        since: Option<String>,
        limit: Option<u64>,
    ) -> Result<(ChangesReply, ChangeStream)> {
        let waiting = self.admission.step_aside()?;
        let first = self.read_changes(&table, ChangesRequest { since, limit, wait: Duration::ZERO }).await?;
        let request = ChangesRequest { since: Some(first.next.clone()), limit, wait: FOLLOW_WAIT };
        Ok((first, ChangeStream { call: self.clone(), table, request, _waiting: waiting }))
    }

    pub async fn set_feed(&self, table: &str, name: &str, since: Option<&str>) -> Result<FeedInfo> {
        self.node.set_feed(&self.table(table).await?, name, since).await
    }

    pub async fn get_feed(&self, table: &str, name: &str) -> Result<FeedInfo> {
        self.node.get_feed(&self.table(table).await?, name).await
    }

    pub async fn list_feeds(&self, table: &str) -> Result<Vec<FeedInfo>> {
        self.node.list_feeds(&self.table(table).await?).await
    }

    pub async fn drop_feed(&self, table: &str, name: &str) -> Result<()> {
        self.node.drop_feed(&self.table(table).await?, name).await
    }

    pub async fn create_table(&self, name: &str, spec: TableSpec) -> Result<()> {
        self.own_name(name).await?;
        self.node.create_table(name, spec).await
    }

    pub async fn describe_table(&self, table: &str) -> Result<TableDescription> {
        self.node.describe_table(&self.table(table).await?).await
    }

    pub async fn list_tables(&self) -> Result<Vec<TableSummary>> {
        let mut tables = self.node.list_tables().await?;
        tables.retain(|table| self.grant.covers(&table.name));
        Ok(tables)
    }

    pub async fn alter_table(&self, table: &str, change: TableChange) -> Result<()> {
        self.node.alter_table(&self.table(table).await?, change).await
    }

    pub async fn drop_table(&self, name: &str) -> Result<()> {
        self.own_name(name).await?;
        self.node.drop_table(name).await
    }

    pub async fn clone_table(&self, table: &str, new_name: &str) -> Result<()> {
        let table = self.table(table).await?;
        self.own_name(new_name).await?;
        self.node.clone_table(&table, new_name).await
    }

    pub async fn rename_table(&self, name: &str, new_name: &str) -> Result<()> {
        self.own_name(name).await?;
        self.own_name(new_name).await?;
        self.node.rename_table(name, new_name).await
    }

    pub async fn set_alias(&self, alias: &str, table: &str) -> Result<()> {
        self.own_name(alias).await?;
        self.node.set_alias(alias, &self.table(table).await?).await
    }

    pub async fn drop_alias(&self, alias: &str) -> Result<()> {
        self.own_name(alias).await?;
        self.node.drop_alias(alias).await
    }

    pub async fn flush(&self, table: &str, node: Option<&str>) -> Result<()> {
        self.node.flush(&self.table(table).await?, node).await
    }

    pub async fn compact(&self, table: &str, node: Option<&str>) -> Result<()> {
        self.node.compact(&self.table(table).await?, node).await
    }

    pub async fn verify(&self, table: &str) -> Result<VerifyReport> {
        self.node.verify(&self.table(table).await?).await
    }

    pub async fn create_snapshot(&self, table: &str, name: &str) -> Result<SnapshotInfo> {
        self.node.create_snapshot(&self.table(table).await?, name).await
    }

    pub async fn list_snapshots(&self, table: &str) -> Result<Vec<SnapshotInfo>> {
        self.node.list_snapshots(&self.table(table).await?).await
    }

    pub async fn drop_snapshot(&self, table: &str, name: &str) -> Result<()> {
        self.node.drop_snapshot(&self.table(table).await?, name).await
    }

    pub async fn describe_cluster(&self) -> Result<ClusterStatus> {
        let mut status = self.node.cluster_status().await?;
        status.warnings.retain(|warning| self.grant.covers(&warning.table));
        for node in &mut status.nodes {
            node.needed_by.retain(|table| self.grant.covers(table));
        }
        Ok(status)
    }

    /// An event's message may name any table, and quote any user's filter.
    pub async fn list_events(&self, limit: Option<u32>) -> Result<Vec<Event>> {
        self.grant.require_unlimited()?;
        let limit = limit.unwrap_or(Event::DEFAULT_LIMIT);
        if !(1..=Event::MAX_LIMIT).contains(&limit) {
            return Err(Error::invalid_argument(format!("limit must be from 1 to {}, not {limit}", Event::MAX_LIMIT)));
        }
        self.node.events(limit as usize).await
    }

    /// Puts this request in the node's journal. `summary` says what it was and how it ended.
    pub fn record_as_slow(&self, summary: String) {
        let Notes { table, search, filter, .. } = &self.notes;
        let details = [
            ("table", table.get().map(String::as_str)),
            ("search", search.get().copied()),
            ("filter", filter.get().map(String::as_str)),
        ];
        let details: String =
            details.iter().filter_map(|(name, text)| Some(format!("; {name}: {}", (*text)?))).collect();
        self.node.record_event(EventKind::SlowQuery, summary + &details);
    }

    pub async fn remove_node(&self, name: &str) -> Result<()> {
        self.grant.require_unlimited()?;
        self.node.remove_node(name).await
    }

    pub async fn create_backup(&self, table: &str) -> Result<BackupInfo> {
        self.node.create_backup(&self.table(table).await?).await
    }

    pub async fn list_backups(&self) -> Result<Vec<BackupInfo>> {
        let mut backups = self.node.list_backups().await?;
        backups.retain(|backup| self.grant.covers(&backup.table));
        Ok(backups)
    }

    pub async fn delete_backup(&self, id: &str) -> Result<()> {
        self.own_backup(id).await?;
        self.node.delete_backup(id).await
    }

    pub async fn restore_backup(&self, id: &str, table: &str) -> Result<()> {
        self.own_name(table).await?;
        self.own_backup(id).await?;
        self.node.restore_backup(id, table).await
    }
}

/// The pages of a stream of changes after its first.
pub struct ChangeStream {
    call: Arc<Call>,
    table: String,
    request: ChangesRequest,
    _waiting: Waiting,
}

impl ChangeStream {
    /// The next page, and the claim on its bytes.
    pub async fn next(&mut self) -> Result<(ChangesReply, Option<Claim>)> {
        let page = tokio::select! {
            biased;
            () = self.call.wait_limit.ended() => Err(Error::unavailable(
                "the node is stopping or has reloaded its tokens; go on from the last message's next",
            )),
            page = self.call.read_changes(&self.table, self.request.clone()) => page,
        };
        let page = page.map_err(|error| self.call.redact(error))?;
        self.request.since = Some(page.next.clone());
        Ok((page, self.call.take_claim()))
    }
}
