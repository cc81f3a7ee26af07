//! Writing and reading rows.

use arrow_array::RecordBatch;
use lockstep_model::{
    AggregateReply, AggregateRequest, ContainsRequest, Error, GetReply, GetRequest, Op, OpResult, Outcome, Params,
    QueryBatch, QueryReply, QueryRequest, Result, ScanChunk, ScanRequest, WriteReply, WriteRequest, ipc, limits,
};
use lockstep_proto::v1;
use tonic::{Status, Streaming};

use crate::Client;
use crate::retry::{Attempts, method};

impl Client {
    /// Applies ops in order, once. A failure has an [`outcome`](Error::outcome) that covers every attempt.
    ///
    /// Set `request_id` only to repeat a write across calls; it is drawn at random otherwise.
    pub async fn write(&self, table: &str, mut request: WriteRequest) -> Result<WriteReply> {
        let callers_id = request.request_id.is_some();
        request.request_id.get_or_insert_with(|| format!("{:032x}", rand::random::<u128>()));
        let request = encode(table, request).map_err(|error| error.with_outcome(Outcome::NotApplied))?;
        let mut attempts = Attempts::new(self);
        match attempts.run(&request, method!(write)).await {
            Ok(reply) => WriteReply::try_from(reply).map_err(|error| error.with_outcome(Outcome::Unknown)),
            Err(error) => {
                // Only a node can say that no earlier call with the caller's id has applied.
                let unknown = attempts.may_have_applied() || (callers_id && error.outcome.is_none());
                Err(error.with_outcome(if unknown { Outcome::Unknown } else { Outcome::NotApplied }))
            }
        }
    }

    /// Inserts or replaces whole rows.
    pub async fn upsert(&self, table: &str, rows: RecordBatch) -> Result<WriteReply> {
        self.write(table, plain(vec![Op::Upsert { if_version: None }; rows.num_rows()], rows)).await
    }

    /// Deletes by key. In a table with a sequence column, `keys` has that too.
    pub async fn delete(&self, table: &str, keys: RecordBatch) -> Result<WriteReply> {
        self.write(table, plain(vec![Op::Delete { if_version: None }; keys.num_rows()], keys)).await
    }

    /// Deletes the rows that match a SQL filter, and gives their number.
    pub async fn delete_where(&self, table: &str, filter: &str, params: Params) -> Result<u64> {
        let op = Op::DeleteWhere { filter: filter.to_owned(), sequence: None };
        match self.write(table, WriteRequest { params, ..plain(vec![op], ipc::no_rows()) }).await?.results[..] {
            [OpResult::Deleted(rows)] => Ok(rows),
            _ => Err(Error::internal("the reply does not say how many rows were deleted")),
        }
    }

    /// Sets columns to SQL expressions in the rows that match a filter, and gives their number.
    pub async fn update_where(&self, table: &str, filter: &str, set: &[(&str, &str)], params: Params) -> Result<u64> {
        let set = set.iter().map(|&(column, sql)| (column.to_owned(), sql.to_owned())).collect();
        let op = Op::UpdateWhere { filter: filter.to_owned(), set, sequence: None };
        match self.write(table, WriteRequest { params, ..plain(vec![op], ipc::no_rows()) }).await?.results[..] {
            [OpResult::Updated(rows)] => Ok(rows),
            _ => Err(Error::internal("the reply does not say how many rows were updated")),
        }
    }

    /// Reads rows by key.
    pub async fn get(&self, table: &str, request: GetRequest) -> Result<GetReply> {
        Attempts::new(self).run(&v1::GetRequest::new(table, request)?, method!(get)).await?.try_into()
    }

    /// Tells, for each key, whether it is visible, or whether it changed since a snapshot.
    pub async fn contains(&self, table: &str, request: ContainsRequest) -> Result<Vec<bool>> {
        Ok(Attempts::new(self).run(&v1::ContainsRequest::new(table, request)?, method!(contains)).await?.contains)
    }

    /// One page of a scan, or of a text, vector or hybrid search.
    pub async fn query(&self, table: &str, request: QueryRequest) -> Result<QueryReply> {
        Attempts::new(self).run(&v1::QueryRequest::new(table, request), method!(query)).await?.try_into()
    }

    /// The first page of each of several queries, all from one snapshot.
    pub async fn queries(&self, table: &str, batch: QueryBatch) -> Result<Vec<QueryReply>> {
        let reply = Attempts::new(self).run(&v1::QueriesRequest::new(table, batch), method!(queries)).await?;
        reply.results.into_iter().map(TryInto::try_into).collect()
    }

    /// Every page of a query, all from the first page's snapshot. `limit` is the size of a page.
    pub fn pages(&self, table: &str, request: QueryRequest) -> Pages {
        Pages { client: self.clone(), table: table.to_owned(), next: Some(request) }
    }

    /// Groups the matching rows and computes exact metrics.
    pub async fn aggregate(&self, table: &str, request: AggregateRequest) -> Result<AggregateReply> {
        Attempts::new(self).run(&v1::AggregateRequest::new(table, request), method!(aggregate)).await?.try_into()
    }

    /// Streams every matching row of one snapshot, in key order. If the node fails, the scan goes on through another.
    pub fn scan(&self, table: &str, request: ScanRequest) -> Scan {
        Scan { attempts: Attempts::new(self), rest: Some(v1::ScanRequest::new(table, request)), stream: None }
    }
}

fn plain(ops: Vec<Op>, rows: RecordBatch) -> WriteRequest {
    WriteRequest { request_id: None, ops, rows, params: Params::new(), all_or_nothing: false }
}

fn encode(table: &str, request: WriteRequest) -> Result<v1::WriteRequest> {
    let request = v1::WriteRequest::new(table, request)?;
    if request.rows.len() > limits::REQUEST_BYTES {
        let (bytes, most) = (request.rows.len(), limits::REQUEST_BYTES >> 20);
        return Err(Error::too_large(format!(
            "the rows take {bytes} bytes, and a request at most {most} MiB; split them"
        )));
    }
    Ok(request)
}

/// The pages of a query: see [`Client::pages`].
pub struct Pages {
    client: Client,
    table: String,
    next: Option<QueryRequest>,
}

impl Pages {
    /// The next page. There is always a first one. After an error, another call asks for the same page.
    pub async fn next(&mut self) -> Result<Option<QueryReply>> {
        let Some(request) = &mut self.next else { return Ok(None) };
        let page = self.client.query(&self.table, request.clone()).await?;
        request.cursor.clone_from(&page.cursor);
        self.next.take_if(|request| request.cursor.is_none());
        Ok(Some(page))
    }
}

/// A stream of rows: see [`Client::scan`].
pub struct Scan {
    attempts: Attempts,
    /// The request for what has not been returned yet.
    rest: Option<v1::ScanRequest>,
    stream: Option<Streaming<v1::ScanResponse>>,
}

impl Scan {
    /// The next rows. There is always a first chunk, so the schema is known even if no row matches.
    pub async fn next(&mut self) -> Result<Option<ScanChunk>> {
        let Some(rest) = &mut self.rest else { return Ok(None) };
        self.attempts.progressed();
        loop {
            let mut stream = match self.stream.take() {
                Some(stream) => stream,
                None => self.attempts.run(rest, method!(scan)).await?,
            };
            match stream.message().await {
                Ok(Some(message)) => {
                    let chunk = ScanChunk::try_from(message)?;
                    rest.cursor.clone_from(&chunk.cursor);
                    self.rest.take_if(|rest| rest.cursor.is_none());
                    self.stream = Some(stream);
                    return Ok(Some(chunk));
                }
                Ok(None) => self.attempts.failed(&Status::unavailable("the scan ended early")).await?,
                Err(status) => self.attempts.failed(&status).await?,
            }
        }
    }
}
