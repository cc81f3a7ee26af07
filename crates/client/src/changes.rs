//! Following a table's changes.
//!
//! Invariant: a named feed is never moved past a page that the caller has not finished with. After a crash, a
//! consumer may see changes again, and misses none.

use std::time::{Duration, Instant};

use lockstep_model::{ChangesReply, ChangesRequest, Code, Error, FeedInfo, Result};
use lockstep_proto::{FOLLOW_WAIT, v1};

use crate::Client;
use crate::retry::{Attempts, method};

/// Recording a place is a replicated write, so a busy consumer does it only this often.
const RECORD_INTERVAL: Duration = Duration::from_secs(1);

/// Where [`Client::change_pages`] begins and ends.
#[derive(Clone, Debug, Default)]
pub struct ChangeOptions {
    /// A token or a snapshot's name. Default: the place of `feed` if that exists, and else an empty table.
    pub since: Option<String>,
    /// The most changes in a page.
    pub limit: Option<u64>,
    /// Go on for ever, where the pages would end at the present.
    pub follow: bool,
    /// A named feed in which to record the place.
    pub feed: Option<String>,
}

impl Client {
    /// One page of the changes since a snapshot.
    pub async fn changes(&self, table: &str, request: ChangesRequest) -> Result<ChangesReply> {
        Attempts::new(self).run(&v1::ChangesRequest::new(table, request), method!(changes)).await?.try_into()
    }

    /// Every page of changes. If a node fails, they go on through another.
    ///
    /// ```no_run
    /// # async fn example(client: lockstep_client::Client) -> lockstep_client::Result<()> {
    /// let options = lockstep_client::ChangeOptions { follow: true, feed: Some("mirror".into()), ..Default::default() };
    /// let mut pages = client.change_pages("notes", options).await?;
    /// while let Some(page) = pages.next().await? {
    ///     println!("{} changes", page.rows.num_rows());
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub async fn change_pages(&self, table: &str, mut options: ChangeOptions) -> Result<ChangePages> {
        let mut is_recorded = false;
        if let (None, Some(name)) = (&options.since, &options.feed) {
            match self.get_feed(table, name).await {
                Ok(feed) => (options.since, is_recorded) = (Some(feed.since), true),
                Err(error) if error.code == Code::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        let (client, table) = (self.clone(), table.to_owned());
        Ok(ChangePages { client, table, options, more: None, is_recorded, recorded_at: None })
    }

    /// Records a consumer's place, by default the present, and keeps the table's history from there on.
    pub async fn set_feed(&self, table: &str, name: &str, since: Option<&str>) -> Result<FeedInfo> {
        let request = v1::SetFeedRequest { table: table.into(), name: name.into(), since: since.map(Into::into) };
        feed_in(Attempts::new(self).run(&request, method!(set_feed)).await?.feed)
    }

    /// A consumer's place.
    pub async fn get_feed(&self, table: &str, name: &str) -> Result<FeedInfo> {
        let request = v1::GetFeedRequest { table: table.into(), name: name.into() };
        feed_in(Attempts::new(self).run(&request, method!(get_feed)).await?.feed)
    }

    /// A table's named feeds.
    pub async fn list_feeds(&self, table: &str) -> Result<Vec<FeedInfo>> {
        let reply = Attempts::new(self).run(&v1::ListFeedsRequest { table: table.into() }, method!(list_feeds)).await?;
        Ok(reply.feeds.into_iter().map(Into::into).collect())
    }

    /// Forgets a consumer, and releases the history that it held.
    pub async fn drop_feed(&self, table: &str, name: &str) -> Result<()> {
        self.remove(v1::DropFeedRequest { table: table.into(), name: name.into() }, method!(drop_feed)).await
    }
}

fn feed_in(reply: Option<v1::Feed>) -> Result<FeedInfo> {
    reply.map(Into::into).ok_or_else(|| Error::internal("the reply has no feed"))
}

/// The pages of a table's changes: see [`Client::change_pages`].
pub struct ChangePages {
    client: Client,
    table: String,
    /// Its `since` moves on with each page.
    options: ChangeOptions,
    /// Of the last page, if there was one.
    more: Option<bool>,
    /// Whether the feed has passed every change that was given out.
    is_recorded: bool,
    recorded_at: Option<Instant>,
}

impl ChangePages {
    /// The next page, which may be empty. Asking for it says that the caller has finished with the earlier ones, so
    /// that the feed may move past them. After an error, or if this is dropped, another call asks for the same page.
    pub async fn next(&mut self) -> Result<Option<ChangesReply>> {
        let is_caught_up = self.more == Some(false);
        if is_caught_up && !self.options.follow {
            return self.record().await.map(|()| None);
        }
        if self.recorded_at.is_none_or(|at| at.elapsed() >= RECORD_INTERVAL) {
            self.record().await?;
        }
        let wait = match is_caught_up {
            false => Duration::ZERO,
            true if self.must_record() => RECORD_INTERVAL,
            true => FOLLOW_WAIT,
        };
        let request = ChangesRequest { since: self.options.since.clone(), limit: self.options.limit, wait };
        let page = self.client.changes(&self.table, request).await?;
        // An empty page moves no feed, so that an idle table stays idle.
        self.is_recorded &= page.deleted.is_empty() && self.more != Some(true);
        (self.options.since, self.more) = (Some(page.next.clone()), Some(page.more));
        Ok(Some(page))
    }

    /// Where the pages go on. `None` before the first page of a copy that starts empty.
    pub fn since(&self) -> Option<&str> {
        self.options.since.as_deref()
    }

    /// Moves the feed past every page so far. Call it before stopping early; otherwise [`Self::next`] does.
    pub async fn record(&mut self) -> Result<()> {
        if let Some(name) = self.options.feed.as_ref().filter(|_| self.must_record()) {
            self.client.set_feed(&self.table, name, self.since()).await?;
            (self.is_recorded, self.recorded_at) = (true, Some(Instant::now()));
        }
        Ok(())
    }

    fn must_record(&self) -> bool {
        self.options.feed.is_some() && self.options.since.is_some() && !self.is_recorded
    }
}
