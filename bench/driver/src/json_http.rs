//! Posts JSON to one node over keep-alive HTTP.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use lockstep_bench::Fault;
use serde::de::DeserializeOwned;

use crate::failed;

pub struct JsonHttp {
    url: String,
    http: Client<HttpConnector, Full<Bytes>>,
}

impl JsonHttp {
    pub fn new(url: &str) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        Self { url: url.into(), http: Client::builder(TokioExecutor::new()).build(connector) }
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: String) -> Result<T, Fault> {
        let request = http::Request::post(format!("{}{path}", self.url)).header(CONTENT_TYPE, "application/json");
        let response = self.http.request(request.body(body.into()).map_err(failed)?).await.map_err(failed)?;
        let (status, body) = (response.status(), response.collect().await.map_err(failed)?.to_bytes());
        if !status.is_success() {
            return Err(failed(format_args!("{status}: {}", String::from_utf8_lossy(&body))));
        }
        serde_json::from_slice(&body).map_err(|error| Fault::Wrong(error.to_string()))
    }
}
