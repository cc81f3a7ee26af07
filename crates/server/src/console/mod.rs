//! The console: static files, built into the binary, that call the public HTTP API from the browser.
//!
//! They hold no data, so they need no token. Their policy lets the page load and call this node only.

use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY};
use http::{HeaderValue, Response};
use tonic::body::Body;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

const FILES: [(&str, &str, &str); 9] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/console/style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("/console/icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("/console/main.js", SCRIPT, include_str!("main.js")),
    ("/console/api.js", SCRIPT, include_str!("api.js")),
    ("/console/dom.js", SCRIPT, include_str!("dom.js")),
    ("/console/cluster.js", SCRIPT, include_str!("cluster.js")),
    ("/console/table.js", SCRIPT, include_str!("table.js")),
    ("/console/search.js", SCRIPT, include_str!("search.js")),
];

#[derive(Clone, Copy)]
pub struct File {
    content_type: &'static str,
    text: &'static str,
}

impl File {
    pub fn at(path: &str) -> Option<Self> {
        FILES.iter().find(|file| file.0 == path).map(|&(_, content_type, text)| Self { content_type, text })
    }

    pub fn reply(self) -> Response<Body> {
        let mut response = crate::http::reply(self.content_type, self.text);
        response.headers_mut().insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static(POLICY));
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        response
    }
}
