//! Keeps web pages from driving a node through their visitor's browser.
//!
//! A page on another origin is known by the `Origin` or `Sec-Fetch-Site` that the browser adds. A page that
//! points its own domain at the node (DNS rebinding) is same-origin, and is known by that domain in `Host`.
//! Programs send neither header, and name the node by its address, so they pass.

use std::net::IpAddr;

use http::header::{CONTENT_TYPE, HOST, ORIGIN};
use http::request::Parts;
use http::uri::{Authority, Uri};
use lockstep_model::{Error, Result, quoted};

use super::target::Target;
use crate::options::{ServeOptions, is_loopback};

pub struct BrowserGuard {
    allowed_hosts: Vec<String>,
    /// A rebound page has no token, so a node with tokens may go by any name.
    has_tokens: bool,
    /// Beyond loopback, a name without a dot is a container's or a neighbour's, and is no page's domain.
    allows_short_names: bool,
}

impl BrowserGuard {
    pub fn new(options: &ServeOptions) -> Self {
        Self {
            allowed_hosts: options.security.allowed_hosts.clone(),
            has_tokens: options.security.token_file.is_some(),
            allows_short_names: !is_loopback(options.listen),
        }
    }

    pub fn check(&self, head: &Parts, target: Target) -> Result<()> {
        if matches!(target, Target::Alive | Target::Ready) {
            return Ok(());
        }
        let header = |name| head.headers.get(name).map(|value| value.to_str().unwrap_or_default());
        let host = head.uri.authority().map(Authority::as_str).or_else(|| header(HOST.as_str()));
        let own_origin = header(ORIGIN.as_str()).is_none_or(|origin| self.is_own_origin(origin, host));
        let fetched_from_elsewhere = matches!(header("sec-fetch-site"), Some("cross-site" | "same-site"));
        if !own_origin || fetched_from_elsewhere && matches!(target, Target::Rest(_)) {
            return Err(Error::permission_denied("requests from a web page on another origin are refused"));
        }
        // Browsers speak HTTP/2 only over TLS, where a rebound name fails the certificate check.
        if target.is_grpc() {
            return Ok(());
        }
        if let Some(host) = host.filter(|host| !self.has_tokens && !self.is_own_host(host)) {
            return Err(Error::permission_denied(format!(
                "a node without tokens does not answer to the host {}; add it to --allowed-hosts",
                quoted(host)
            )));
        }
        // These are the types in which an HTML form can spell JSON. `curl -d` sends the third type of a form.
        let content_type = header(CONTENT_TYPE.as_str()).unwrap_or_default().split(';').next().unwrap_or_default();
        if ["text/plain", "multipart/form-data"].iter().any(|form| content_type.trim().eq_ignore_ascii_case(form)) {
            return Err(Error::invalid_argument(format!("send Content-Type: application/json, not {content_type}")));
        }
        Ok(())
    }

    fn is_own_origin(&self, origin: &str, host: Option<&str>) -> bool {
        let Ok(origin) = origin.parse::<Uri>() else { return false };
        let Some(authority) = origin.scheme().and(origin.authority()) else { return false };
        host.is_some_and(|host| authority == host) || self.is_listed(authority.host())
    }

    fn is_own_host(&self, host: &str) -> bool {
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let name = authority.host();
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || name.rsplit('.').next().is_some_and(|top| top.eq_ignore_ascii_case("localhost"))
            || self.allows_short_names && !name.contains('.')
            || self.is_listed(name)
    }

    fn is_listed(&self, name: &str) -> bool {
        self.allowed_hosts.iter().any(|allowed| allowed.eq_ignore_ascii_case(name))
    }
}
