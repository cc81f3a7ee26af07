//! What a search box asks at each keystroke, as JSON over HTTP: the top 10 with typos, a prefix and highlights.

use lockstep_bench::Fault;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::json_http::JsonHttp;
use crate::text::{Hits, TOP, TextSearch};

pub struct LockstepBox(pub JsonHttp);
pub struct MeilisearchBox(pub JsonHttp);

#[derive(Deserialize)]
struct Reply {
    #[serde(alias = "rows")]
    hits: Vec<Hit>,
}

#[derive(Deserialize)]
struct Hit {
    id: i64,
    /// Meilisearch gives none unless it is asked to, which costs it time.
    #[serde(default, rename = "_score")]
    score: f64,
    /// A hit without them is a wrong answer.
    #[serde(alias = "_formatted")]
    _highlights: IgnoredAny,
}

impl Reply {
    fn into_hits(self) -> Hits {
        self.hits.iter().map(|hit| (hit.id, hit.score)).collect()
    }
}

impl TextSearch for LockstepBox {
    async fn search(&self, typed: &str) -> Result<Hits, Fault> {
        let text = json!({ "query": typed, "mode": "search", "prefix": true });
        let request = json!({ "text": text, "limit": TOP, "highlight": {} });
        self.0.post("/v1/tables/bench/query", request.to_string()).await.map(Reply::into_hits)
    }
}

impl TextSearch for MeilisearchBox {
    async fn search(&self, typed: &str) -> Result<Hits, Fault> {
        let request = json!({ "q": typed, "limit": TOP, "attributesToHighlight": ["name", "summary"] });
        self.0.post("/indexes/bench/search", request.to_string()).await.map(Reply::into_hits)
    }
}
