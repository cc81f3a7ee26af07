//! Answers the searches and highlights that take less time than handing them to another thread would.
//!
//! Invariant: an answer given here is the one that [`Reader::read`] gives. Any other is declined early.

use lockstep_env::Cost;
use lockstep_model::{TextMode, TextQuery, Value};

use super::selector::Shortcuts;
use super::{FilterText, HighlightSpec, Ranking, Search, ShardRead, ShardReply, search};
use crate::{ReadError, Reader};

const MOST_FILTER_BYTES: usize = 128;
const MOST_FILTERED_ROWS: u64 = 1 << 16;
const MOST_QUERY_BYTES: usize = 64;
const MOST_TEXT_ROWS: u64 = 1 << 18;
const MOST_TEXT_HITS: usize = 32;
const MOST_SNIPPETS: usize = 32;

impl Reader {
    /// `None` if the read may take long, or must first build an index.
    pub fn read_if_brief(&self, read: &ShardRead) -> Result<Option<ShardReply>, ReadError> {
        let reply = match read {
            ShardRead::Search(search) => self.search_if_brief(search),
            ShardRead::Fetch { keys, highlight: Some(HighlightSpec { text, indexes }), max_bytes, .. }
                if max_bytes.is_none_or(|bytes| !Cost::Bytes(bytes).is_heavy())
                    && keys.len() * indexes.len() <= MOST_SNIPPETS
                    && is_one_short_query(text) =>
            {
                self.clone().hurried().read(read).map(Some)
            }
            _ => Ok(None),
        };
        if matches!(reply, Err(ReadError::Cancelled)) { Ok(None) } else { reply }
    }

    fn search_if_brief(&self, request: &Search) -> Result<Option<ShardReply>, ReadError> {
        let is_short = |text: &FilterText| {
            text.sql.len() <= MOST_FILTER_BYTES
                && text.params.values().all(|value| !matches!(value, Value::List(_)))
                && self.rows() <= MOST_FILTERED_ROWS
        };
        let ranks_briefly = match &request.ranking {
            Ranking::None => false,
            Ranking::Text { query, .. } => self.rows() <= MOST_TEXT_ROWS && prunes_well(request, query),
            Ranking::Vector(_) => true,
        };
        if !ranks_briefly || !request.filter.as_ref().is_none_or(is_short) {
            return Ok(None);
        }
        let filter = request.filter.as_ref().map(|text| self.compiled(text)).transpose()?;
        // Strings, lists and documents can be of any size.
        if !filter.iter().flat_map(|filter| filter.columns()).all(|column| column.ty.data_type().is_primitive()) {
            return Ok(None);
        }
        let reader = self.clone().hurried();
        let hits = search::search(&reader, filter.as_deref(), Shortcuts::Built, request)?;
        Ok(Some(ShardReply::Hits(hits)))
    }
}

fn is_one_short_query(text: &TextQuery) -> bool {
    text.query.len() <= MOST_QUERY_BYTES && [&text.must, &text.should, &text.must_not].iter().all(|it| it.is_empty())
}

/// The first few hits for a few words. A phrase, a later page or the prefix of `bm25` mode reads every posting of a term.
fn prunes_well(request: &Search, text: &TextQuery) -> bool {
    let is_plain = !text.query.contains('"') && (text.mode == TextMode::Search || !text.prefix);
    let is_top = request.is_by_text_score() && request.after.is_none();
    is_plain && is_one_short_query(text) && is_top && request.limit <= MOST_TEXT_HITS && request.facets.is_empty()
}
