//! One-row writes and linearizable reads. A value is a function of its key, so every read can be checked.

use std::sync::Arc;

use lockstep_bench::{Fault, drive};
use serde_json::{Value, json};

use crate::{Arguments, Nodes};

const VALUE_BYTES: usize = 256;

pub trait KeyStore: Send + Sync + 'static {
    /// Returns once a majority has the value on disk.
    fn put(&self, key: &str, value: &str) -> impl Future<Output = Result<(), Fault>> + Send;

    /// Whether the key has this value.
    fn holds(&self, key: &str, value: &str) -> impl Future<Output = Result<bool, Fault>> + Send;
}

pub async fn put(arguments: &Arguments, nodes: Nodes<impl KeyStore>) -> Value {
    let (nodes, order) = (Arc::new(nodes), arguments.order(arguments.keys));
    let put = move |number| {
        let (nodes, (key, value)) = (nodes.clone(), row(order(number)));
        async move { ("put", nodes.for_request(number).put(&key, &value).await) }
    };
    json!(drive("put", arguments.pace(arguments.keys), put).await)
}

pub async fn get(arguments: &Arguments, nodes: Nodes<impl KeyStore>) -> Value {
    let (nodes, order) = (Arc::new(nodes), arguments.order(arguments.keys));
    let get = move |number| {
        let (nodes, (key, value)) = (nodes.clone(), row(order(number)));
        async move {
            let holds = nodes.for_request(number).holds(&key, &value).await;
            let wrong = || Fault::Wrong(format!("key {key} does not have its value"));
            ("get", holds.and_then(|holds| holds.then_some(()).ok_or_else(wrong)))
        }
    };
    json!(drive("get", arguments.pace(arguments.keys), get).await)
}

fn row(number: u64) -> (String, String) {
    let key = format!("{number:08}");
    let value = format!("{:016x}", xxhash_rust::xxh3::xxh3_64(key.as_bytes())).repeat(VALUE_BYTES / 16);
    (key, value)
}
