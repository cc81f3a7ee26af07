//! etcd's `KV.Put` and `KV.Range` over tonic, which Lockstep's client uses too. A range is linearizable by default.

use bytes::Bytes;
use http::uri::PathAndQuery;
use lockstep_bench::Fault;
use prost::Message;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic_prost::ProstCodec;

use crate::failed;
use crate::keys::KeyStore;

pub struct Etcd(Grpc<Channel>);

#[derive(Message)]
struct PutRequest {
    #[prost(bytes = "vec", tag = "1")]
    key: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    value: Vec<u8>,
}

#[derive(Message)]
struct RangeRequest {
    #[prost(bytes = "vec", tag = "1")]
    key: Vec<u8>,
}

#[derive(Message)]
struct RangeResponse {
    #[prost(message, repeated, tag = "2")]
    found: Vec<KeyValue>,
}

#[derive(Message)]
struct KeyValue {
    #[prost(bytes = "bytes", tag = "5")]
    value: Bytes,
}

impl Etcd {
    pub fn new(url: &str) -> anyhow::Result<Self> {
        Ok(Self(Grpc::new(Endpoint::from_shared(url.to_owned())?.connect_lazy())))
    }

    async fn call<Q, R>(&self, method: &'static str, request: Q) -> Result<R, Fault>
    where
        Q: Message + 'static,
        R: Message + Default + 'static,
    {
        let (mut grpc, path) = (self.0.clone(), PathAndQuery::from_static(method));
        grpc.ready().await.map_err(failed)?;
        Ok(grpc.unary(tonic::Request::new(request), path, ProstCodec::default()).await.map_err(failed)?.into_inner())
    }
}

impl KeyStore for Etcd {
    async fn put(&self, key: &str, value: &str) -> Result<(), Fault> {
        self.call("/etcdserverpb.KV/Put", PutRequest { key: key.into(), value: value.into() }).await
    }

    async fn holds(&self, key: &str, value: &str) -> Result<bool, Fault> {
        let RangeResponse { found } = self.call("/etcdserverpb.KV/Range", RangeRequest { key: key.into() }).await?;
        Ok(matches!(&found[..], [only] if only.value == value))
    }
}
