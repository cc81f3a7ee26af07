//! Answers the searches that take less time than handing them to another thread would.
//!
//! Invariant: an answer given here is the one that [`Reader::read`] gives. Any other search is declined early.

use lockstep_filter::Filter;
use lockstep_model::{TextMode, TextQuery, Value};

use super::selector::{Selector, Shortcuts};
use super::{FilterText, Ranking, Search, ShardReply, search};
use crate::{ReadError, Reader};

const MOST_FILTER_BYTES: usize = 128;
const MOST_FILTERED_ROWS: u64 = 1 << 16;
const MOST_QUERY_BYTES: usize = 64;
const MOST_TEXT_ROWS: u64 = 1 << 18;
const MOST_TEXT_HITS: usize = 32;

impl Reader {
    /// `None` if the search may take long, or must first build an index.
    pub fn search_if_brief(&self, request: &Search) -> Result<Option<ShardReply>, ReadError> {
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
        let filter = request.filter.as_ref().map(|text| Filter::compile(self.table(), &text.sql, &text.params));
        let filter = filter.transpose()?;
        // Strings, lists and documents can be of any size.
        if !filter.iter().flat_map(Filter::columns).all(|column| column.ty.data_type().is_primitive()) {
            return Ok(None);
        }
        let reader = self.clone().hurried();
        match search::search(Selector::new(&reader, filter.as_ref(), Shortcuts::Built)?, request) {
            Err(ReadError::Cancelled) => Ok(None),
            hits => Ok(Some(ShardReply::Hits(hits?))),
        }
    }
}

/// The first few hits for a few plain words. Anything else reads every posting of some term.
fn prunes_well(request: &Search, text: &TextQuery) -> bool {
    let is_plain = text.query.len() <= MOST_QUERY_BYTES && !text.query.contains('"') && !text.prefix;
    let is_one_query =
        text.mode == TextMode::Bm25 && [&text.must, &text.should, &text.must_not].iter().all(|it| it.is_empty());
    let is_top = request.is_by_text_score() && request.after.is_none();
    is_plain && is_one_query && is_top && request.limit <= MOST_TEXT_HITS && request.facets.is_empty()
}
