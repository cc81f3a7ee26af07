//! Pages through the change feed, and waits for a change.
//!
//! Invariant: the token is all that is kept between pages, so any node serves the next one. Every page is a
//! linearizable read of every shard, so a page without `more` ends at a snapshot that has all earlier writes.

use std::sync::Arc;
use std::time::Duration;

use lockstep_model::{
    ChangesReply, ChangesRequest, Code, Consistency, Error, FeatureLevel, ReadOptions, Result, ShardId, codec, limits,
};
use lockstep_shard::query::{ChangePage, ChangesRead, ShardRead};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::Coordinator;
use super::attempt::{Attempt, TableRef};
use super::fetch::{interleave, row_schema};
use super::session::{Session, expecting};
use super::token::Places;
use crate::peers::Step;

/// A wait reads again after this long, in case a replica that it watches has been cut off from its leader.
const WATCH: Duration = Duration::from_secs(3);
/// After a wait was woken for nothing, so that a stream of entries that change no row cannot make it spin.
const PAUSE: Duration = Duration::from_millis(5);

impl Coordinator {
    pub async fn changes(self: &Arc<Self>, table: &str, request: ChangesRequest) -> Result<ChangesReply> {
        let (limit, deadline) = (checked_limit(&request)?, self.env.now() + request.wait);
        let (mut reply, session) = self.page(table, request.since.as_deref(), limit).await?;
        if reply.deleted.is_empty() && !request.wait.is_zero() {
            let wait = self.wait_for_changes(table, &mut reply, session, limit);
            self.env.timeout_at(deadline, wait).await.unwrap_or(Ok(()))?;
        }
        Ok(reply)
    }

    /// Replaces an empty `reply` by the next page until one has a change. It outlasts any outage, since the caller can
    /// give the last empty page whenever its time is up.
    async fn wait_for_changes(
        self: &Arc<Self>,
        table: &str,
        reply: &mut ChangesReply,
        mut session: Session,
        limit: usize,
    ) -> Result<()> {
        loop {
            session.until_a_shard_moves(WATCH).await;
            (*reply, session) = loop {
                match self.page(table, Some(&reply.next), limit).await {
                    Err(error) if error.code == Code::Unavailable => self.env.sleep(WATCH / 10).await,
                    page => break page?,
                }
            };
            if !reply.deleted.is_empty() {
                return Ok(());
            }
            self.env.sleep(PAUSE).await;
        }
    }

    async fn page(self: &Arc<Self>, table: &str, since: Option<&str>, limit: usize) -> Result<(ChangesReply, Session)> {
        let read = |attempt: Attempt| async move {
            let mut session = open_for_feed(attempt).await?;
            let mut places = match since {
                Some(since) => session.places_of(since).await?,
                None => Places::new(),
            };
            let (pages, more) = read_shards(&mut session, &mut places, limit).await?;
            Ok((join(&session, &pages, &places, more)?, session))
        };
        self.attempt(|| (TableRef::Name(table), Consistency::Linearizable), read).await
    }
}

/// A linearizable session, in a cluster whose nodes all know the change feed.
pub(super) async fn open_for_feed(attempt: Attempt) -> Step<Session> {
    attempt.coordinator.metadata.check_level(FeatureLevel::SECOND, "the change feed")?;
    Session::open(attempt, &ReadOptions::default()).await
}

/// Refuses a `wait` that is too long, too.
fn checked_limit(request: &ChangesRequest) -> Result<usize> {
    if request.wait > limits::CHANGES_WAIT {
        let (wait, most) = (request.wait.as_secs_f64(), limits::CHANGES_WAIT.as_secs());
        return Err(Error::invalid_argument(format!("wait_seconds is {wait}, and the most is {most}")));
    }
    match request.limit {
        None => Ok(limits::DEFAULT_CHANGES),
        Some(limit) if (1..=limits::CHANGES as u64).contains(&limit) => Ok(limit as usize),
        Some(limit) => Err(Error::invalid_argument(format!("limit must be 1 to {}, not {limit}", limits::CHANGES))),
    }
}

/// Takes up to `limit` changes and moves `places` past them. Tells too whether a shard has more.
///
/// The shards get equal shares of the rows and the bytes. What some leave unused goes to the others in another round.
async fn read_shards(session: &mut Session, places: &mut Places, limit: usize) -> Step<(Vec<ChangePage>, bool)> {
    // Where shares are uneven, the first shards gain. The order changes with the places, so each has its turn.
    let seed = xxh3_64(&codec::encode(places));
    let mut shards: Vec<ShardId> = session.table().shard_ids().collect();
    shards.sort_by_cached_key(|shard| xxh3_64_with_seed(&shard.0.to_le_bytes(), seed));

    let (mut pages, mut rows_left, mut bytes_left) = (Vec::new(), limit, limits::CHANGES_BYTES);
    loop {
        let asked = std::mem::take(&mut shards);
        let reads = asked.iter().enumerate().map(|(turn, &shard)| {
            let read = ChangesRead {
                since: places.get(&shard).cloned(),
                limit: rows_left.saturating_sub(turn).div_ceil(asked.len()),
                max_bytes: bytes_left / asked.len(),
                at_least_one: turn == 0 && rows_left == limit,
            };
            (shard, Arc::new(ShardRead::Changes(read)))
        });
        let reads = reads.collect();
        for (&shard, page) in asked.iter().zip(session.ask(reads, expecting!(Changes)).await?) {
            (rows_left, bytes_left) = (rows_left - page.deleted.len(), bytes_left.saturating_sub(page.bytes));
            places.insert(shard, page.next.clone());
            shards.extend(page.more.then_some(shard));
            pages.push(page);
        }
        if shards.is_empty() || shards.len() == asked.len() || rows_left == 0 {
            return Ok((pages, !shards.is_empty()));
        }
    }
}

fn join(session: &Session, pages: &[ChangePage], places: &Places, more: bool) -> Result<ChangesReply> {
    let (attempt, table) = (&session.attempt, session.table());
    let batches: Vec<_> = pages.iter().map(|page| &page.rows).collect();
    let picks = batches.iter().enumerate().flat_map(|(page, rows)| (0..rows.num_rows()).map(move |row| (page, row)));
    Ok(ChangesReply {
        rows: interleave(attempt.env(), row_schema(&table.columns), &batches, &picks.collect::<Vec<_>>())?,
        deleted: pages.iter().flat_map(|page| &page.deleted).copied().collect(),
        key: table.key_columns().map(|column| column.name.clone()).collect(),
        next: attempt.issuer().feed_token(places),
        more,
    })
}
