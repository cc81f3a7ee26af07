//! The store for backups: `object_store`'s own in memory, but with requests that take time, and on the true clock.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use chrono::DateTime;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, ObjectStoreExt,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use parking_lot::Mutex;

use super::machine::Life;
use super::world::Clock;
use crate::history::Micros;

const LATENCY: Duration = Duration::from_millis(4);

#[derive(Clone, Debug)]
pub struct Bucket {
    objects: Arc<InMemory>,
    modified: Arc<Mutex<BTreeMap<Path, Micros>>>,
    clock: Clock,
}

/// The bucket as one process reaches it.
#[derive(Clone)]
pub struct Store {
    bucket: Bucket,
    life: Arc<Life>,
}

impl Bucket {
    pub fn new(clock: Clock) -> Self {
        Self { objects: Arc::default(), modified: Arc::default(), clock }
    }

    pub fn open(self, life: Arc<Life>) -> Store {
        Store { bucket: self, life }
    }

    fn touch(&self, path: &Path) {
        self.modified.lock().insert(path.clone(), self.clock.since_1970());
    }

    fn dated(&self, meta: ObjectMeta) -> ObjectMeta {
        let modified = self.modified.lock().get(&meta.location).copied();
        ObjectMeta { last_modified: modified.and_then(DateTime::from_timestamp_micros).unwrap_or_default(), ..meta }
    }
}

impl Store {
    async fn reach(&self) -> &Bucket {
        tokio::time::sleep(LATENCY).await;
        if self.life.is_over() {
            std::future::pending::<()>().await;
        }
        &self.bucket
    }
}

#[async_trait::async_trait]
impl ObjectStore for Store {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        let bucket = self.reach().await;
        bucket.objects.put_opts(path, payload, options).await.inspect(|_| bucket.touch(path))
    }

    async fn put_multipart_opts(&self, path: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        let bucket = self.reach().await;
        bucket.objects.put_multipart_opts(path, options).await.inspect(|_| bucket.touch(path))
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let bucket = self.reach().await;
        let result = bucket.objects.get_opts(path, options).await?;
        Ok(GetResult { meta: bucket.dated(result.meta), ..result })
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let store = self.clone();
        let delete = move |path| {
            let store = store.clone();
            async move { store.reach().await.objects.delete(&path).await.map(|()| path) }
        };
        paths.and_then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (store, prefix) = (self.clone(), prefix.cloned());
        let list = async move {
            let bucket = store.reach().await.clone();
            bucket.objects.list(prefix.as_ref()).map_ok(move |meta| bucket.dated(meta))
        };
        list.flatten_stream().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        let bucket = self.reach().await;
        let result = bucket.objects.list_with_delimiter(prefix).await?;
        Ok(ListResult { objects: result.objects.into_iter().map(|meta| bucket.dated(meta)).collect(), ..result })
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        let bucket = self.reach().await;
        bucket.objects.copy_opts(from, to, options).await.inspect(|()| bucket.touch(to))
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a simulated store")
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
