//! What a text query needs before shards can run it: a cluster that understands it, and the table's statistics.

use lockstep_model::{Code, Error, Result, ShardId, TextQuery};
use lockstep_shard::query::ShardRead;
use lockstep_shard::search::text::{self, TextStats};

use super::attempt::Attempt;
use super::selection::Selection;
use super::session::{Session, expecting};
use super::token::Cursor;
use crate::peers::Step;

impl Attempt {
    /// A node of an older build would skip the fields that it does not know, and answer another query.
    pub fn check_text_level(&self, query: Option<&TextQuery>) -> Result<()> {
        let what = "a text query with a mode, typos, a boost, parts or statistics";
        query.map_or(Ok(()), |query| self.coordinator.metadata.check_level(text::feature_level(query), what))
    }

    /// `None` if synonyms play no part in the query.
    pub fn synonyms_revision(&self, query: Option<&TextQuery>) -> Option<u64> {
        query.is_some_and(text::uses_search_mode).then(|| self.table.synonyms.revision())
    }
}

impl Cursor {
    /// Other synonyms give other scores, among which the cursor's would mark the wrong place.
    pub fn check_synonyms(&self, revision: Option<u64>) -> Result<()> {
        if self.synonyms != revision {
            return Err(Error::new(
                Code::SnapshotExpired,
                "the table's synonyms have changed; start from the first page",
            ));
        }
        Ok(())
    }
}

impl Session {
    /// The sum over `rows`, or else over every shard, whatever the request's filter leaves of them. `None` if that is
    /// all of one shard, which can count alone.
    pub async fn text_stats(&mut self, query: &TextQuery, rows: Option<&Selection>) -> Step<Option<TextStats>> {
        let (shards, read): (Vec<ShardId>, _) = match rows {
            Some(Selection { filter: Some(filter), shards, .. }) => {
                (shards.clone(), ShardRead::FilteredTextStats { filter: filter.clone(), text: query.clone() })
            }
            _ if self.table().shards.count() == 1 => return Ok(None),
            _ => (self.table().shard_ids().collect(), ShardRead::TextStats(query.clone())),
        };
        let mut stats = TextStats::default();
        self.ask_all(&shards, read, expecting!(TextStats)).await?.iter().for_each(|share| stats.add(share));
        Ok(Some(stats))
    }
}
