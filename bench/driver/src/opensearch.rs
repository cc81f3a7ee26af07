//! OpenSearch over keep-alive HTTP, asked in its fastest way: on the local copy, with no count and no stored fields.

use lockstep_bench::Fault;
use serde::Deserialize;
use serde_json::json;

use crate::failed;
use crate::json_http::JsonHttp;
use crate::text::{Hits, TOP, TextSearch, TextStore};

const BULK: &str = "/bench/_bulk?filter_path=errors";
const SEARCH: &str = "/bench/_search?preference=_local&filter_path=hits.hits._score,hits.hits.fields";

pub struct OpenSearch(pub JsonHttp);

#[derive(Deserialize)]
struct BulkReply {
    errors: bool,
}

/// A reply wraps its list in `hits` twice, and `filter_path` drops both if the list is empty.
#[derive(Default, Deserialize)]
struct Wrapped<T: Default> {
    #[serde(default)]
    hits: T,
}

#[derive(Deserialize)]
struct Hit {
    #[serde(rename = "_score")]
    score: f64,
    fields: Fields,
}

#[derive(Deserialize)]
struct Fields {
    id: [i64; 1],
}

impl TextStore for OpenSearch {
    async fn upsert(&self, rows: &[(i64, &str)]) -> Result<(), Fault> {
        let mut lines = String::new();
        for (id, text) in rows {
            let text = serde_json::to_string(text).map_err(failed)?;
            lines += &format!("{{\"index\":{{\"_id\":\"{id}\"}}}}\n{{\"id\":{id},\"body\":{text}}}\n");
        }
        let BulkReply { errors } = self.0.post(BULK, lines).await?;
        if errors { Err(failed("a bulk request reports errors")) } else { Ok(()) }
    }
}

impl TextSearch for OpenSearch {
    async fn search(&self, words: &str) -> Result<Hits, Fault> {
        let request = json!({
            "query": { "match": { "body": words } },
            "size": TOP,
            "track_total_hits": false,
            "stored_fields": "_none_",
            "docvalue_fields": ["id"],
        });
        let reply: Wrapped<Wrapped<Vec<Hit>>> = self.0.post(SEARCH, request.to_string()).await?;
        Ok(reply.hits.hits.iter().map(|hit| (hit.fields.id[0], hit.score)).collect())
    }
}
