//! OpenSearch over keep-alive HTTP, asked in its fastest way: on the local copy, with no count and no stored fields.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use lockstep_bench::Fault;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::failed;
use crate::text::{Hits, TOP, TextStore};

const BULK: &str = "/bench/_bulk?filter_path=errors";
const SEARCH: &str = "/bench/_search?preference=_local&filter_path=hits.hits._score,hits.hits.fields";

pub struct OpenSearch {
    url: String,
    http: Client<HttpConnector, Full<Bytes>>,
}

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

impl OpenSearch {
    pub fn new(url: &str) -> anyhow::Result<Self> {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        Ok(Self { url: url.into(), http: Client::builder(TokioExecutor::new()).build(connector) })
    }

    async fn post<T: DeserializeOwned>(&self, path: &str, body: String) -> Result<T, Fault> {
        let request = http::Request::post(format!("{}{path}", self.url)).header(CONTENT_TYPE, "application/json");
        let response = self.http.request(request.body(body.into()).map_err(failed)?).await.map_err(failed)?;
        let (status, body) = (response.status(), response.collect().await.map_err(failed)?.to_bytes());
        if !status.is_success() {
            return Err(failed(format_args!("{status}: {}", String::from_utf8_lossy(&body))));
        }
        serde_json::from_slice(&body).map_err(|error| Fault::Wrong(error.to_string()))
    }
}

impl TextStore for OpenSearch {
    async fn upsert(&self, rows: &[(i64, &str)]) -> Result<(), Fault> {
        let mut lines = String::new();
        for (id, text) in rows {
            let text = serde_json::to_string(text).map_err(failed)?;
            lines += &format!("{{\"index\":{{\"_id\":\"{id}\"}}}}\n{{\"id\":{id},\"body\":{text}}}\n");
        }
        let BulkReply { errors } = self.post(BULK, lines).await?;
        if errors { Err(failed("a bulk request reports errors")) } else { Ok(()) }
    }

    async fn search(&self, words: &str) -> Result<Hits, Fault> {
        let request = json!({
            "query": { "match": { "body": words } },
            "size": TOP,
            "track_total_hits": false,
            "stored_fields": "_none_",
            "docvalue_fields": ["id"],
        });
        let reply: Wrapped<Wrapped<Vec<Hit>>> = self.post(SEARCH, request.to_string()).await?;
        Ok(reply.hits.hits.iter().map(|hit| (hit.fields.id[0], hit.score)).collect())
    }
}
