//! The object store behind `--backup-url`.
//!
//! | path | holds |
//! |---|---|
//! | `backups/<id>` | the manifest of a complete backup |
//! | `files/<hash>` | a replica's file, shared by every backup that has it |
//! | `leases/…` | a backup or a sweep that is running |
//!
//! Invariant: the store may hold other people's files, even in these folders. Only a name of the form that Lockstep
//! gives is ever read or deleted, and under `files/`, where any digest would have that form, only Lockstep's content.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use lockstep_consensus::ClusterId;
use lockstep_env::Env;
use lockstep_model::{BackupInfo, Error, Result, Table, quoted, timestamp};
use lockstep_shard::{TRAILER_PROBE_BYTES, Trailer};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::buffered::BufWriter;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{BackoffConfig, ClientConfigKey, ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig};
use reqwest::Url;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::sync::Semaphore;

use crate::env::files::{CHUNK_BYTES, create_dir, io_error, is_hex, read_chunk, sync_parent};
use crate::env::{blocking, sealed};
use crate::peers::{ShardBackup, StoredFile};

const MANIFESTS: &str = "backups";
const FILES: &str = "files";
/// With two parts in flight for each, this bounds the memory of a node's transfers.
const TRANSFERS_AT_ONCE: usize = 4;
const PART_BYTES: usize = 8 << 20;
const REQUESTS_AT_ONCE: usize = 16;

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub info: BackupInfo,
    pub cluster: Option<ClusterId>,
    pub table: Table,
    pub era: u64,
    /// In the order of the table's shard ids.
    pub shards: Vec<ShardBackup>,
}

impl Manifest {
    pub fn files(&self) -> impl Iterator<Item = &StoredFile> {
        self.shards.iter().flat_map(|shard| &shard.files)
    }
}

pub struct Repository {
    pub(super) env: Env,
    pub(super) store: Arc<dyn ObjectStore>,
    /// Where a `file://` store is.
    directory: Option<PathBuf>,
    transfers: Semaphore,
}

impl Repository {
    pub fn on(env: Env, store: Arc<dyn ObjectStore>) -> Self {
        Self { env, store, directory: None, transfers: Semaphore::new(TRANSFERS_AT_ONCE) }
    }

    /// Makes no request.
    pub fn open(env: &Env, url: &str) -> Result<Self> {
        let open = || -> Result<Self, Box<dyn std::error::Error>> {
            let url = Url::parse(url)?;
            match (url.scheme(), url.host_str()) {
                ("file", _) => {
                    let path =
                        url.to_file_path().map_err(|()| "a file URL needs an absolute path, as in file:///backups")?;
                    env.files().create_dir(&path)?;
                    let store = Arc::new(LocalFileSystem::new_with_prefix(&path)?.with_fsync(true));
                    Ok(Self { directory: Some(path), ..Self::on(env.clone(), store) })
                }
                ("s3", Some(bucket)) => {
                    let s3 = configure_s3(AmazonS3Builder::from_env())?.with_bucket_name(bucket);
                    // It fails only if a provider is installed already.
                    #[allow(
                        deprecated,
                        reason = "ring has no post-quantum key exchange, but builds with only a C compiler"
                    )]
                    rustls::crypto::ring::default_provider().install_default().ok();
                    Ok(Self::on(env.clone(), Arc::new(PrefixStore::new(s3.build()?, Path::from_url_path(url.path())?))))
                }
                _ => Err("it must be file:///path or s3://bucket/prefix".into()),
            }
        };
        open().map_err(|error| Error::invalid_argument(format!("--backup-url: {error}")))
    }

    pub(super) async fn manifest(&self, id: &str) -> Result<Manifest> {
        let path = manifest_path(id)?;
        let bytes = async { self.store.get(&path).await?.bytes().await }.await.map_err(|error| unknown(id, error))?;
        sealed::decode(path.as_ref(), &bytes)
    }

    /// Each manifest, or why it cannot be read.
    pub(super) async fn manifests(&self) -> Result<Vec<Result<Manifest>>> {
        let read = |id: String| async move { self.manifest(&id).await };
        let ids: Vec<String> = self.list(MANIFESTS, is_backup_id).await?.into_iter().map(|(id, _)| id).collect();
        let mut manifests: Vec<_> = stream::iter(ids).map(read).buffered(REQUESTS_AT_ONCE).collect().await;
        // One may have been deleted since it was listed.
        manifests.retain(|read| !read.as_ref().is_err_and(|error| error.code == lockstep_model::Code::NotFound));
        Ok(manifests)
    }

    pub(super) async fn put_manifest(&self, manifest: &Manifest) -> Result<()> {
        let path = manifest_path(&manifest.info.backup)?;
        self.store
            .put(&path, sealed::encode(manifest, manifest.table.level).into())
            .await
            .map(drop)
            .map_err(store_error)
    }

    pub(super) async fn delete_manifest(&self, id: &str) -> Result<()> {
        let path = manifest_path(id)?;
        self.store.head(&path).await.map_err(|error| unknown(id, error))?;
        self.store.delete(&path).await.map_err(|error| unknown(id, error))
    }

    /// The names and sizes of the files that may be Lockstep's.
    pub(super) async fn objects(&self) -> Result<Vec<(String, u64)>> {
        let listed = self.list(FILES, |name| is_hex(name, 32)).await?;
        Ok(listed.into_iter().map(|(name, meta)| (name, meta.size)).collect())
    }

    /// Whether a file ends as a replica's files do.
    pub(super) async fn is_own_file(&self, object: &str, size: u64) -> Result<bool> {
        let path = &object_path(object);
        let end = |bytes: u64| async move {
            match self.store.get_range(path, size - bytes.min(size)..size).await {
                Err(object_store::Error::NotFound { .. }) => Ok(Default::default()),
                read => read.map_err(store_error),
            }
        };
        Ok(size >= TRAILER_PROBE_BYTES
            && match Trailer::of(&end(TRAILER_PROBE_BYTES).await?) {
                Trailer::Sealed => true,
                Trailer::Arrow { footer_bytes } => {
                    Trailer::is_own_footer(&end(footer_bytes.min(PART_BYTES as u64)).await?)
                }
                Trailer::Foreign => false,
            })
    }

    pub(super) async fn has_file(&self, file: &StoredFile) -> Result<bool> {
        Ok(self.head(&object_path(&file.object)).await?.is_some_and(|meta| meta.size == file.bytes))
    }

    /// Also catches nodes whose `--backup-url` is not the same store as this node's.
    pub(super) async fn check_complete(&self, manifest: &Manifest) -> Result<()> {
        let check = |file: StoredFile| async move {
            if self.has_file(&file).await? {
                return Ok(());
            }
            let (id, object) = (&manifest.info.backup, &file.object);
            Err(Error::internal(format!(
                "backup {id} lacks files/{object}, or it is cut short; all nodes must share one store"
            )))
        };
        let files: Vec<StoredFile> = manifest.files().cloned().collect();
        stream::iter(files).map(check).buffer_unordered(REQUESTS_AT_ONCE).try_collect().await
    }

    pub(super) async fn delete_file(&self, object: &str) -> Result<()> {
        match self.store.delete(&object_path(object)).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(store_error(error)),
        }
    }

    pub(super) async fn upload(&self, from: &std::path::Path, file: &StoredFile) -> Result<()> {
        let _turn = self.transfers.acquire().await;
        let writer = BufWriter::with_capacity(self.store.clone(), object_path(&file.object), PART_BYTES);
        let mut writer = writer.with_max_concurrency(2);
        let copy = async {
            for offset in (0..file.bytes).step_by(CHUNK_BYTES) {
                let (files, from, size) = (self.env.files().clone(), from.to_owned(), file.bytes);
                let chunk = blocking(&self.env, move || read_chunk(&*files, &from, offset, size)).await?;
                writer.put(chunk.into()).await.map_err(store_error)?;
            }
            Ok(())
        };
        if let Err(error) = copy.await {
            writer.abort().await.ok();
            return Err(error);
        }
        writer.shutdown().await.map_err(store_error)
    }

    /// The file and its name are on disk when this returns.
    pub(super) async fn download(&self, file: &StoredFile, to: &std::path::Path) -> Result<()> {
        let _turn = self.transfers.acquire().await;
        let (files, path) = (self.env.files().clone(), to.to_owned());
        let create = move || {
            path.parent().map_or(Ok(()), |folder| create_dir(&*files, folder))?;
            files.create(&path).map_err(|error| io_error(&path, &error))
        };
        let (mut target, object) = (blocking(&self.env, create).await?, object_path(&file.object));
        // `object_store` counts a request's retries and their time from its start, so a large file takes many requests.
        for offset in (0..file.bytes).step_by(PART_BYTES) {
            let part = self.store.get_range(&object, offset..file.bytes.min(offset + PART_BYTES as u64)).await;
            let part = part.map_err(store_error)?;
            let write = move || Ok(target.write_all(&part).map(|()| target));
            target = blocking(&self.env, write).await?.map_err(|error| io_error(to, &error))?;
        }
        let (files, path) = (self.env.files().clone(), to.to_owned());
        blocking(&self.env, move || {
            target.sync().map_err(|error| io_error(&path, &error))?;
            sync_parent(&*files, &path)
        })
        .await
    }

    /// What lies directly in `folder` under a name that passes the test, by name.
    pub(super) async fn list(&self, folder: &str, is_own: fn(&str) -> bool) -> Result<Vec<(String, ObjectMeta)>> {
        let listed = match &self.directory {
            Some(directory) => self.list_directory(directory, folder, is_own).await?,
            None => self.store.list_with_delimiter(Some(&folder.into())).await.map_err(store_error)?.objects,
        };
        let named = listed.into_iter().filter_map(|meta| Some((meta.location.filename()?.to_owned(), meta)));
        let mut own: Vec<_> = named.filter(|(name, _)| is_own(name)).collect();
        own.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(own)
    }

    /// `object_store` fails a whole listing for one name that is not UTF-8 or has a control character, such as the
    /// `Icon\r` that macOS leaves. So it is asked only about the names that pass the test.
    async fn list_directory(
        &self,
        root: &std::path::Path,
        folder: &str,
        is_own: fn(&str) -> bool,
    ) -> Result<Vec<ObjectMeta>> {
        let (files, path) = (self.env.files().clone(), root.join(folder));
        let list = move || match files.list(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            names => names.map_err(|error| store_error(io_error(&path, &error))),
        };
        let mut listed = Vec::new();
        for name in blocking(&self.env, list).await?.into_iter().filter(|name| is_own(name)) {
            listed.extend(self.head(&Path::from_iter([folder, &name])).await?);
        }
        Ok(listed)
    }

    async fn head(&self, path: &Path) -> Result<Option<ObjectMeta>> {
        match self.store.head(path).await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            found => found.map(Some).map_err(store_error),
        }
    }
}

/// Sorts by time, as in `20240531T120000-1a2b3c4d`.
pub(super) fn new_backup_id(created_at: i64, random: u32) -> String {
    let time: String = timestamp::format(created_at).chars().filter(char::is_ascii_alphanumeric).take(15).collect();
    format!("{time}-{random:08x}")
}

fn is_backup_id(name: &str) -> bool {
    let is_time = |time: &str| time.len() == 15 && time.bytes().all(|byte| byte.is_ascii_digit() || byte == b'T');
    name.split_once('-').is_some_and(|(time, random)| is_time(time) && is_hex(random, 8))
}

fn manifest_path(id: &str) -> Result<Path> {
    if is_backup_id(id) { Ok(Path::from_iter([MANIFESTS, id])) } else { Err(unknown_backup(id)) }
}

fn unknown_backup(id: &str) -> Error {
    Error::not_found(format!("unknown backup {}", quoted(id)))
}

/// Left alone, the builder would ask a cloud's metadata address for credentials. Here that must be asked for.
fn configure_s3(builder: AmazonS3Builder) -> Result<AmazonS3Builder, &'static str> {
    use AmazonS3ConfigKey as Key;
    let sources: [&[Key]; 5] = [
        &[Key::AccessKeyId, Key::SecretAccessKey],
        &[Key::WebIdentityTokenFile, Key::RoleArn],
        &[Key::ContainerCredentialsRelativeUri],
        &[Key::ContainerCredentialsFullUri, Key::ContainerAuthorizationTokenFile],
        &[Key::MetadataEndpoint],
    ];
    if !sources.iter().any(|keys| keys.iter().all(|key| builder.get_config_value(key).is_some())) {
        return Err(
            "S3 needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_METADATA_ENDPOINT for an instance's role",
        );
    }
    let endpoint = [Key::S3Endpoint, Key::Endpoint].iter().find_map(|key| builder.get_config_value(key));
    let plain = endpoint.is_some_and(|endpoint| Url::parse(&endpoint).is_ok_and(|url| url.scheme() == "http"));
    // A store that says `SlowDown` gets about half a minute. Retries reuse a signature, so they must end within five.
    let backoff =
        BackoffConfig { init_backoff: Duration::from_secs(1), max_backoff: Duration::from_secs(4), base: 2.0 };
    let retry = RetryConfig { backoff, max_retries: 15, retry_timeout: Duration::from_secs(240) };
    let builder = builder.with_retry(retry).with_config(Key::Client(ClientConfigKey::Timeout), "2m");
    // Files are deleted one at a time anyway, and not every store has the call for many.
    let builder = builder.with_disable_bulk_delete(true);
    Ok(if plain { builder.with_allow_http(true) } else { builder })
}

fn object_path(object: &str) -> Path {
    Path::from_iter([FILES, object])
}

fn unknown(id: &str, error: object_store::Error) -> Error {
    match error {
        object_store::Error::NotFound { .. } => unknown_backup(id),
        other => store_error(other),
    }
}

pub(super) fn store_error(error: impl std::fmt::Display) -> Error {
    Error::unavailable(format!("the backup store: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn s3_is_refused_without_a_stated_source_of_credentials() {
        assert!(configure_s3(AmazonS3Builder::new()).is_err());
        assert!(configure_s3(AmazonS3Builder::new().with_access_key_id("id")).is_err());
        assert!(configure_s3(AmazonS3Builder::new().with_access_key_id("id").with_secret_access_key("key")).is_ok());
    }
}
