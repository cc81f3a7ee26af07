//! Named consumers of the change feed.
//!
//! A feed is a place in each shard's replicated state, and nothing in the catalog. So recording progress costs the
//! catalog nothing, and a shard's children inherit it. A call that fails may have reached only some shards. The feed
//! exists if any shard has it, and its token covers only those, so it can be seen and deleted but not followed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::join_all;
use lockstep_model::{
    Applied, Command, Consistency, Error, FeedInfo, FeedPlace, Result, ShardId, check_name, nearest_hint, quoted,
};
use lockstep_shard::query::{Feeds, ShardRead};

use super::Coordinator;
use super::attempt::{Attempt, TableRef};
use super::changes::open_for_feed;
use super::session::{Session, expecting};
use super::token::{Places, places_at};
use crate::peers::Step;

/// What each shard has.
type ShardFeeds = BTreeMap<ShardId, Feeds>;

impl Coordinator {
    /// Without `since`, the feed goes on from the present.
    pub async fn set_feed(self: &Arc<Self>, table: &str, name: &str, since: Option<&str>) -> Result<FeedInfo> {
        check_name("feed", name)?;
        self.with_session(table, |mut session| async move {
            let places = match since {
                Some(since) => session.places_of(since).await?,
                None => {
                    read_feeds(&mut session, |_| None).await?;
                    places_at(session.positions())
                }
            };
            // Every shard is asked first, so that a place which one of them refuses changes none.
            let shards = read_feeds(&mut session, |shard| Some((name.to_owned(), places.get(&shard)?.clone()))).await?;
            tell_shards(&session, name, |shard| places.get(&shard).cloned()).await?;
            Ok(info(&session, name, &places, &shards))
        })
        .await
    }

    pub async fn get_feed(self: &Arc<Self>, table: &str, name: &str) -> Result<FeedInfo> {
        let feeds = self.list_feeds(table).await?;
        let feed = feeds.iter().find(|feed| feed.name == name).cloned();
        feed.ok_or_else(|| unknown(name, feeds.iter().map(|feed| feed.name.as_str())))
    }

    /// In the order of their names.
    pub async fn list_feeds(self: &Arc<Self>, table: &str) -> Result<Vec<FeedInfo>> {
        self.with_session(table, |mut session| async move {
            let shards = read_feeds(&mut session, |_| None).await?;
            let describe = |name| {
                let places = shards.iter().filter_map(|(&shard, feeds)| Some((shard, feeds.places.get(name)?.clone())));
                info(&session, name, &places.collect(), &shards)
            };
            Ok(names(&shards).into_iter().map(describe).collect())
        })
        .await
    }

    pub async fn drop_feed(self: &Arc<Self>, table: &str, name: &str) -> Result<()> {
        // An attempt that seems to fail may have deleted it, and the next must not call that an error.
        let was_found = &AtomicBool::new(false);
        self.with_session(table, |mut session| async move {
            let shards = read_feeds(&mut session, |_| None).await?;
            if !names(&shards).contains(name) && !was_found.load(Ordering::Relaxed) {
                return Err(unknown(name, names(&shards)).into());
            }
            was_found.store(true, Ordering::Relaxed);
            tell_shards(&session, name, |_| None).await
        })
        .await
    }

    async fn with_session<T, F: Future<Output = Step<T>>>(
        self: &Arc<Self>,
        table: &str,
        run: impl Fn(Session) -> F,
    ) -> Result<T> {
        let run = &run;
        let attempt = |attempt: Attempt| async move { run(open_for_feed(attempt).await?).await };
        self.attempt(|| (TableRef::Name(table), Consistency::Linearizable), attempt).await
    }
}

/// Fails if a shard would refuse the feed that is `proposed` for it.
async fn read_feeds(
    session: &mut Session,
    proposed: impl Fn(ShardId) -> Option<(String, FeedPlace)>,
) -> Step<ShardFeeds> {
    let table = session.table().clone();
    let reads = table.shard_ids().map(|shard| (shard, Arc::new(ShardRead::Feeds { proposed: proposed(shard) })));
    let reads = reads.collect();
    let replies = session.ask(reads, expecting!(Feeds)).await?;
    Ok(table.shard_ids().zip(replies).collect())
}

/// Waits for every shard, so that no entry of a failed attempt is still on its way when the next begins.
async fn tell_shards(session: &Session, name: &str, place: impl Fn(ShardId) -> Option<FeedPlace>) -> Step<()> {
    let (router, table) = (&session.attempt.coordinator.router, session.table());
    let commands = table.shard_ids().map(|shard| (shard, Command::SetFeed { name: name.into(), place: place(shard) }));
    let told = commands.map(|(shard, command)| async move { router.tell_shard(table.id, shard, &command).await });
    let told: Vec<_> = told.collect();
    for answers in join_all(told).await {
        if answers?.iter().any(|(_, applied)| *applied == Applied::Dropped) {
            return Err(Error::not_found("the table was dropped").into());
        }
    }
    Ok(())
}

fn names(shards: &ShardFeeds) -> BTreeSet<&str> {
    shards.values().flat_map(|feeds| feeds.places.keys()).map(String::as_str).collect()
}

fn info(session: &Session, name: &str, places: &Places, shards: &ShardFeeds) -> FeedInfo {
    let lags = shards.iter().filter_map(|(shard, feeds)| Some(places.get(shard)?.entries_behind(feeds.newest_change)));
    FeedInfo { name: name.to_owned(), since: session.attempt.issuer().feed_token(places), lag_entries: lags.sum() }
}

fn unknown<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Error {
    Error::not_found(format!("unknown feed {}{}", quoted(name), nearest_hint(name, known)))
}
