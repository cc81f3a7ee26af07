//! The Rust client for Lockstep: every operation over gRPC, with failover and safe retries.
//!
//! Give a [`Client`] the addresses of several nodes. It stays with one until that node is dead, frozen or
//! overloaded, and then repeats the request on the next. A write carries a request id, so a repeat never
//! applies twice. Rows are Arrow batches in both directions.
//!
//! The types follow the API, so a later release may add fields and variants. Build a request with
//! `..Default::default()`, and end patterns with `..` and matches with `_`.
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use lockstep_client::arrow::{ArrayRef, Int64Array, RecordBatch, StringArray};
//! use lockstep_client::{Client, QueryRequest, TextQuery};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::new("http://127.0.0.1:7400,http://127.0.0.1:7410")?;
//! let rows = RecordBatch::try_from_iter([
//!     ("id", Arc::new(Int64Array::from(vec![1, 2])) as ArrayRef),
//!     ("body", Arc::new(StringArray::from(vec!["raft log", "delete bitmap"]))),
//! ])?;
//! client.upsert("notes", rows).await?;
//!
//! let text = TextQuery { query: "bitmap".into(), ..Default::default() };
//! let mut pages = client.pages("notes", QueryRequest { text: Some(text), ..Default::default() });
//! while let Some(page) = pages.next().await? {
//!     println!("{} more rows", page.rows.num_rows());
//! }
//! # Ok(())
//! # }
//! ```

mod admin;
mod changes;
mod connection;
mod retry;
mod rows;

/// The version of Arrow in which rows are passed.
pub use arrow_array as arrow;
pub use changes::{ChangeOptions, ChangePages};
pub use connection::{Client, Options};
pub use lockstep_model::{
    AggregateReply, AggregateRequest, Analyzer, BackupInfo, ChangesReply, ChangesRequest, ClusterStatus, Code,
    CodebookInfo, Collapse, ColumnSpec, ColumnType, Consistency, ContainsRequest, Error, Event, Facet, FacetCounts,
    FacetQuery, FeedInfo, Fusion, FusionMethod, GetReply, GetRequest, Highlight, IndexKindSpec, IndexSpec, IndexStatus,
    Language, Metric, NodeState, NodeStatus, Op, OpResult, Operator, OrderBy, Outcome, Params, Position, QueryBatch,
    QueryReply, QueryRequest, RangeCount, ReadOptions, Recall, ReplicaDigest, ReplicaLayout, Result, ScanChunk,
    ScanRequest, ShardId, ShardPlan, ShardVerdict, SnapshotInfo, TableChange, TableDescription, TableSettings,
    TableSpec, TableSummary, TableWarning, TextMode, TextQuery, Value, ValueType, VectorQuery, Verdict, VerifyReport,
    Work, WriteReply, WriteRequest,
};
pub use rows::{Pages, Scan};
