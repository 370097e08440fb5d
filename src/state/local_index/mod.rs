//! A lane's local index: a rebuildable cache in the state directory, which is used only while it is proved complete.
//!
//! Each batch that changes the index has a new revision, which its checkpoint names. The batch's additions are stored
//! before that checkpoint is committed, and its removals afterwards. After a crash, the target therefore has one of two
//! checkpoints, and the store holds a superset of the keys that either requires. For any other revision, the store is
//! deleted and the lane rebuilds it.
//!
//! No write waits for the disk. A power failure loses the last batches together with their revisions, which is detected
//! in the same way.

mod store;

use std::{fmt::Display, fs, io, path::PathBuf, sync::Arc};

use parking_lot::Mutex;

pub use self::store::IndexScan;
use self::store::Store;
use crate::{
    error::{Error, ErrorKind, Result},
    model::{IndexBatch, IndexManifest},
    util::map_io_error,
};

/// A shared handle to the local index. Only the process that holds the lane's lock may use it.
///
/// After an error of kind `ErrorKind::LocalIndex`, the lane must stop and call `delete_store`.
#[derive(Clone)]
pub struct LocalIndex {
    directory: Arc<PathBuf>,
    state: Arc<Mutex<StoreState>>,
}

enum StoreState {
    Closed,
    Open(Store),
    /// An operation has failed, so the files cannot be trusted.
    Failed,
}

impl LocalIndex {
    /// Does not access `directory`, which is created by the first batch.
    pub fn new(directory: PathBuf) -> Self {
        Self { directory: Arc::new(directory), state: Arc::new(Mutex::new(StoreState::Closed)) }
    }

    /// Prepares to continue from a checkpoint with `manifest`. Returns whether the index is complete for it.
    /// If it is not, it is now empty.
    pub async fn resume(&self, manifest: Option<&IndexManifest>) -> Result<bool> {
        if let Some(&IndexManifest { revision, .. }) = manifest {
            match self.run_on_store(move |store| store.resume(revision)).await {
                Ok(true) => return Ok(true),
                Ok(false) => tracing::info!("the local index does not match the target's checkpoint, so it is rebuilt"),
                Err(error) if error.kind == ErrorKind::LocalIndex => tracing::warn!("{error}"),
                Err(error) => return Err(error),
            }
        }
        self.delete_store().await?;
        Ok(false)
    }

    /// Must complete before any entry or the checkpoint of `batch` is written to the target.
    pub async fn stage_batch(&self, batch: Arc<IndexBatch>) -> Result<()> {
        self.run_on_store(move |store| store.stage_batch(&batch)).await
    }

    /// Completes the staged `batch`, once its checkpoint is committed. `manifest` is that of the checkpoint.
    pub async fn complete_batch(&self, batch: Arc<IndexBatch>, manifest: Option<&IndexManifest>) -> Result<()> {
        if manifest.is_none() {
            self.delete_store().await.map_err(|error| self.record_failure(error))
        } else if batch.removals.is_empty() {
            Ok(())
        } else {
            self.run_on_store(move |store| store.remove_keys(batch.revision, &batch.removals)).await
        }
    }

    /// Returns the next keys of `scan`, which may be none, and the remainder of the scan.
    pub async fn read_page(&self, mut scan: IndexScan) -> Result<(Vec<Vec<u8>>, IndexScan)> {
        self.run_on_store(move |store| Ok((store.read_page(&mut scan)?, scan))).await
    }

    async fn run_on_store<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&mut Store) -> fjall::Result<T> + Send + 'static,
    ) -> Result<T> {
        let Self { directory, state } = self.clone();
        let task = tokio::task::spawn_blocking(move || {
            let mut state = state.lock();
            if matches!(*state, StoreState::Closed) {
                *state = StoreState::Open(Store::open(&directory)?);
            }
            match &mut *state {
                StoreState::Open(store) => operation(store),
                StoreState::Closed | StoreState::Failed => Err(fjall::Error::Poisoned),
            }
        });
        match task.await {
            Ok(Ok(value)) => Ok(value),
            // A task of the lane's previous run has not ended yet.
            Ok(Err(fjall::Error::Locked)) => Err(Error::transient(format!("{} is in use", self.directory.display()))),
            Ok(Err(fjall::Error::Io(error))) => Err(self.record_failure(error)),
            Ok(Err(error)) => Err(self.record_failure(error)),
            Err(panic) => Err(self.record_failure(panic)),
        }
    }

    fn record_failure(&self, cause: impl Display) -> Error {
        *self.state.lock() = StoreState::Failed;
        let directory = self.directory.display();
        Error::fatal(format!("the local index in {directory} cannot be used, so it is rebuilt: {cause}"))
            .with_kind(ErrorKind::LocalIndex)
            .with_help("if this repeats, check the free space and the permissions of the state directory")
    }

    /// Deletes all keys and files. The next batch creates a new store.
    pub async fn delete_store(&self) -> Result<()> {
        let Self { directory, state } = self.clone();
        let task = tokio::task::spawn_blocking(move || {
            let mut state = state.lock();
            *state = StoreState::Failed;
            // The store is renamed first, so that a crash cannot leave some of its files in use.
            let deleted_directory = directory.with_added_extension("deleted");
            ignore_not_found(fs::remove_dir_all(&deleted_directory))?;
            ignore_not_found(fs::rename(&*directory, &deleted_directory))?;
            ignore_not_found(fs::remove_dir_all(&deleted_directory))?;
            *state = StoreState::Closed;
            Ok::<_, io::Error>(())
        });
        let result = task.await.map_err(|panic| Error::fatal(panic.to_string()))?;
        result.map_err(|error| map_io_error(&self.directory, &error))
    }
}

fn ignore_not_found(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
