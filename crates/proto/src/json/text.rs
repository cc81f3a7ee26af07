//! The text object of a query or an aggregate.

use std::borrow::Cow;
use std::collections::BTreeMap;

use lockstep_model as model;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, de};

use super::Object;

/// A text object that has a `query` or some parts.
#[derive(Debug)]
pub struct Text(pub model::TextQuery);

/// Either a `query` with its options, or the lists `must`, `should` and `must_not`.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct TextQuery {
    /// Words; double quotes mark a phrase.
    query: Option<String>,
    /// `search` is for what a person types into a box: exact matches first, typos, `-word` and `+word`. Default: `bm25`.
    mode: Option<TextMode>,
    /// In `search` mode, whether words may have typos, or be run together or apart. Default: true.
    typos: Option<bool>,
    /// Default: all that have a text index.
    #[serde(default)]
    columns: Vec<String>,
    /// With `and`, each term is in some listed column. Default: `or`.
    operator: Option<Operator>,
    /// Multiplies a column's part of the score.
    #[serde(default)]
    weights: BTreeMap<String, f64>,
    /// The last word is unfinished.
    #[serde(default)]
    prefix: bool,
    /// A row must match each of these. Their scores are added.
    #[serde(default)]
    must: Vec<Text>,
    /// The scores of those that match are added.
    #[serde(default)]
    should: Vec<Text>,
    /// A row must match none of these.
    #[serde(default)]
    must_not: Vec<Text>,
    /// How many of `should` a row must match. Default: 0 if there is a `must`, else 1.
    minimum_should_match: Option<u32>,
    /// Multiplies the score. Default: 1.
    boost: Option<f64>,
    /// A filter, with the request's `params`. Only its rows match, and they are scored as if there were no others.
    /// For the outermost text object only.
    statistics: Option<String>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum TextMode {
    Bm25,
    Search,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Operator {
    Or,
    And,
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Object(text) = Object::<TextQuery>::deserialize(deserializer)?;
        if text.query.is_none() && [&text.must, &text.should, &text.must_not].iter().all(|parts| parts.is_empty()) {
            return Err(de::Error::custom("missing field `query`, or a part in `must`, `should` or `must_not`"));
        }
        let parts = |parts: Vec<Self>| parts.into_iter().map(|Self(part)| part).collect();
        Ok(Self(model::TextQuery {
            query: text.query.unwrap_or_default(),
            mode: match text.mode {
                Some(TextMode::Search) => model::TextMode::Search,
                Some(TextMode::Bm25) | None => model::TextMode::Bm25,
            },
            typos: text.typos,
            columns: text.columns,
            operator: match text.operator {
                Some(Operator::And) => model::Operator::And,
                Some(Operator::Or) | None => model::Operator::Or,
            },
            weights: text.weights,
            prefix: text.prefix,
            must: parts(text.must),
            should: parts(text.should),
            must_not: parts(text.must_not),
            minimum_should_match: text.minimum_should_match,
            boost: text.boost,
            statistics: text.statistics,
        }))
    }
}

impl JsonSchema for Text {
    fn schema_name() -> Cow<'static, str> {
        TextQuery::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        TextQuery::json_schema(generator)
    }
}
