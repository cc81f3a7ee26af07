//! A question about a snapshot, and how it is put to a replica.

use lockstep_client::{
    AggregateRequest, Code, Collapse, Error, Operator, OrderBy, QueryRequest, ReadOptions, TextMode, TextQuery,
    VectorQuery,
};
use rand::prelude::*;
use serde::Serialize;

use super::document::{TAGS, random_price, random_vector, random_word};
use super::{Answer, TABLE};
use crate::history::{Call, Recorder};
use crate::members::Node;
use crate::workload::cells;

/// How many rows of a ranking are read.
pub const DEPTH: u64 = 24;

#[derive(Clone, Debug, Serialize)]
pub struct Question {
    pub subject: Subject,
    pub filter: Filter,
}

#[derive(Clone, Debug, Serialize)]
pub enum Subject {
    Text(Text),
    /// In `search` mode, with a slip in each word that is long enough for one.
    Mistyped(Text),
    Nearest {
        near: Vec<f32>,
        exact: bool,
    },
    /// The count, sum, least and greatest of the prices, by tag.
    Totals,
    Dearest,
    /// By a `score` over the price and the key, with at most this many rows of each tag.
    BestOfEachTag(u64),
}

#[derive(Clone, Debug, Serialize)]
pub struct Text {
    pub column: &'static str,
    pub words: Vec<&'static str>,
    pub matching: Matching,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Matching {
    Any,
    All,
    Phrase,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub enum Filter {
    None,
    CheaperThan(f64),
    Tagged(&'static str),
}

impl Question {
    pub fn random(rng: &mut StdRng) -> Self {
        let text = Text {
            column: if rng.random_ratio(1, 4) { "title" } else { "body" },
            words: (0..rng.random_range(1..=3)).map(|_| random_word(rng)).collect(),
            matching: [Matching::Any, Matching::Any, Matching::All, Matching::Phrase][rng.random_range(0..4)],
        };
        let subject = match rng.random_range(0..13) {
            0..4 => Subject::Text(text),
            4..7 => Subject::Nearest { near: random_vector(rng), exact: rng.random() },
            7..9 => Subject::Totals,
            9..11 => Subject::Mistyped(text),
            11 => Subject::BestOfEachTag(rng.random_range(1..=6)),
            _ => Subject::Dearest,
        };
        let filter = match rng.random_range(0..4) {
            0 => Filter::CheaperThan(random_price(rng)),
            1 => Filter::Tagged(TAGS[rng.random_range(0..TAGS.len())]),
            _ => Filter::None,
        };
        Self { subject, filter }
    }

    /// Only the cursor of an approximate search may expire for that reason.
    pub fn is_ended_by_a_split(&self, error: &Error) -> bool {
        self.is_approximate() && error.message.starts_with("the table has been split")
    }

    fn is_approximate(&self) -> bool {
        matches!(self.subject, Subject::Nearest { exact: false, .. })
    }

    /// Says which column was searched, since only some indexes are ever dropped.
    fn locate(&self, error: Error) -> Error {
        match &self.subject {
            Subject::Text(text) | Subject::Mistyped(text) if error.code == Code::InvalidArgument => {
                error.at(format_args!("a search of {}", text.column))
            }
            _ => error,
        }
    }

    /// The answer of `replica` through `node`, or the call that failed.
    pub async fn ask(
        &self,
        recorder: &Recorder,
        node: Node,
        replica: usize,
        options: ReadOptions,
        page_size: u64,
    ) -> Result<Answer, Call> {
        let filter = match self.filter {
            Filter::None => None,
            Filter::CheaperThan(price) => Some(format!("price < {price}")),
            Filter::Tagged(tag) => Some(format!("tag = '{tag}'")),
        };
        let (select, limit) = (Some(vec!["id".into()]), Some(page_size));
        let mut query = QueryRequest { filter, select, limit, options, ..Default::default() };
        match &self.subject {
            Subject::Text(text) => query.text = Some(text.query()),
            Subject::Mistyped(text) => query.text = Some(text.mistyped()),
            Subject::BestOfEachTag(rows) => {
                query.score = Some("CASE WHEN id % 2 = 0 THEN price * 2 ELSE abs(price - 25) END".into());
                query.collapse = Some(Collapse { column: "tag".into(), rows: Some(*rows) });
            }
            Subject::Nearest { near, exact } => {
                query.vector =
                    Some(VectorQuery { near: near.clone(), k: Some(DEPTH), exact: *exact, ..Default::default() });
            }
            Subject::Dearest => query.order_by = vec![OrderBy { column: "price".into(), descending: true }],
            Subject::Totals => {
                let metrics = ["count(*)", "sum(price)", "min(price)", "max(price)"].map(String::from).into();
                let QueryRequest { filter, options, .. } = query;
                let request =
                    AggregateRequest { filter, group_by: vec!["tag".into()], metrics, options, ..Default::default() };
                let totals = async { cells(&node.client.aggregate(TABLE, request).await?.rows) };
                return match recorder.call(TABLE, &node, totals).await {
                    (call, Some(rows)) => Ok(Answer { replica, calls: vec![call], rows, shards: None }),
                    (call, None) => Err(call),
                };
            }
        }
        let mut answer = Answer { replica, calls: Vec::new(), rows: Vec::new(), shards: None };
        for _ in 0..DEPTH / page_size {
            let page = async {
                let page = node.client.query(TABLE, query.clone()).await.map_err(|error| self.locate(error))?;
                Ok((cells(&page.rows)?, page.cursor, page.snapshot))
            };
            let (call, page) = recorder.call(TABLE, &node, page).await;
            let Some((rows, cursor, token)) = page else { return Err(call) };
            answer.shards = self.is_approximate().then_some(token);
            answer.calls.push(call);
            answer.rows.extend(rows);
            query.cursor = cursor;
            if query.cursor.is_none() {
                break;
            }
        }
        Ok(answer)
    }
}

impl Text {
    fn query(&self) -> TextQuery {
        // A tree of single words means the same, so the longest questions are put that way.
        if self.words.len() == 3 && self.matching != Matching::Phrase {
            let parts = self.words.iter().map(|&word| Self { words: vec![word], ..*self }.query()).collect();
            return match self.matching {
                Matching::All => TextQuery { must: parts, ..Default::default() },
                _ => TextQuery { should: parts, ..Default::default() },
            };
        }
        self.leaf(self.words.join(" "))
    }

    /// No slip is within a typo of another word of the table, so the same rows match. A phrase forgives none.
    fn mistyped(&self) -> TextQuery {
        let slip = |word: &&str| {
            let mut letters: Vec<char> = word.chars().collect();
            if letters.len() >= 5 && self.matching != Matching::Phrase {
                letters.swap(2, 3);
            }
            String::from_iter(letters)
        };
        TextQuery { mode: TextMode::Search, ..self.leaf(Vec::from_iter(self.words.iter().map(slip)).join(" ")) }
    }

    fn leaf(&self, words: String) -> TextQuery {
        TextQuery {
            query: if self.matching == Matching::Phrase { format!("\"{words}\"") } else { words },
            columns: vec![self.column.into()],
            operator: if self.matching == Matching::All { Operator::And } else { Operator::Or },
            ..Default::default()
        }
    }
}
