//! Finds the addresses of a peer's name, and keeps the last that it found.
//!
//! A resolver may take far longer than a dial may: glibc waits five seconds before it asks its second server. So a
//! look-up outlasts the dial that began it, and serves the next.

#![allow(clippy::disallowed_methods, reason = "only a real network has names")]

use std::collections::BTreeMap;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;

/// How long a dial waits for a fresh answer when it has an older one.
const FRESH_PATIENCE: Duration = Duration::from_millis(100);

type Found = Result<Vec<SocketAddr>, String>;

#[derive(Clone, Default)]
pub struct Resolver(Arc<Mutex<BTreeMap<String, Name>>>);

#[derive(Default)]
struct Name {
    last_good: Option<Vec<SocketAddr>>,
    under_way: Option<Shared<BoxFuture<'static, Found>>>,
}

impl Resolver {
    /// At least one address of `host:port`.
    pub async fn resolve(&self, address: &str) -> Found {
        if let Ok(literal) = address.parse() {
            return Ok(vec![literal]);
        }
        let (lookup, last_good) = {
            let mut names = self.0.lock();
            let name = names.entry(address.to_owned()).or_default();
            (
                name.under_way.get_or_insert_with(|| self.look_up(address.to_owned()).shared()).clone(),
                name.last_good.clone(),
            )
        };
        let Some(last_good) = last_good else { return lookup.await };
        Ok(tokio::time::timeout(FRESH_PATIENCE, lookup).await.ok().and_then(Result::ok).unwrap_or(last_good))
    }

    fn look_up(&self, address: String) -> BoxFuture<'static, Found> {
        let names = self.0.clone();
        let lookup = tokio::task::spawn_blocking(move || {
            let found = match address.to_socket_addrs().map(Vec::from_iter) {
                Ok(all) if all.is_empty() => Err("its name has no address".to_owned()),
                found => found.map_err(|error| error.to_string()),
            };
            let mut names = names.lock();
            let name = names.entry(address).or_default();
            *name = Name { last_good: found.clone().ok().or(name.last_good.take()), under_way: None };
            found
        });
        lookup.map(|ended| ended.unwrap_or_else(|error| Err(error.to_string()))).boxed()
    }
}
