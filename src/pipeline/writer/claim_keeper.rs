//! Keeps the lease holder's claims in the ownership registries equal to the outputs of its checkpoint.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{WriterError, WriterTask};
use crate::{
    pipeline::{
        PipelineSpec,
        ownership::{ClaimClient, ClaimOutcome, OutputRecords},
        retry::retry_until_ok,
    },
    state::Claim,
};

/// Interval at which the claims are verified, because a registry can be evicted, deleted or rolled back.
const VERIFICATION_INTERVAL: Duration = Duration::from_secs(10);
/// Maximum time for which a verification may delay the next batch.
const VERIFICATION_TIMEOUT: Duration = Duration::from_secs(1);

pub struct ClaimKeeper {
    /// `None` if the target stores no entries.
    client: Option<ClaimClient>,
    /// `None` until the first batch.
    held_claims: Option<Vec<Claim>>,
    verified_at: Instant,
}

impl ClaimKeeper {
    pub fn new(pipeline: &Arc<PipelineSpec>) -> Self {
        Self { client: ClaimClient::new(pipeline), held_claims: None, verified_at: Instant::now() }
    }
}

impl WriterTask {
    /// Claims the scopes of `records`, and releases all others. Call it before `records` are saved or committed.
    pub(super) async fn claim_outputs(&mut self, records: &OutputRecords) -> Result<(), WriterError> {
        let ClaimKeeper { client: Some(client), held_claims, .. } = &mut self.writer.claim_keeper else {
            return Ok(());
        };
        let claims = Some(client.build_claims(records));
        if claims == *held_claims {
            return Ok(());
        }
        let committed = &self.writer.lease_guard.committed.checkpoint.outputs;
        require_held(retry_until_ok!(self.retry, client.update_claims(records, committed).await))?;
        *held_claims = claims;
        Ok(())
    }

    /// Restores the claims if a verification is due and they are missing. Fails if another pipeline has them now.
    pub(super) async fn verify_claims(&mut self) -> Result<(), WriterError> {
        let keeper = &mut self.writer.claim_keeper;
        if keeper.held_claims.is_none() || keeper.verified_at.elapsed() < VERIFICATION_INTERVAL {
            return Ok(());
        }
        let Some(client) = &mut keeper.client else { return Ok(()) };
        keeper.verified_at = Instant::now();
        let committed = &self.writer.lease_guard.committed.checkpoint.outputs;
        // A failure is not retried here, because that would prevent the lease from being renewed.
        match tokio::time::timeout(VERIFICATION_TIMEOUT, client.update_claims(committed, committed)).await {
            Ok(Ok(outcome)) => return require_held(outcome),
            Ok(Err(error)) => tracing::debug!("cannot verify the ownership registry: {error}"),
            Err(_) => keeper.client = client.reconnect(),
        }
        Ok(())
    }
}

fn require_held(outcome: ClaimOutcome) -> Result<(), WriterError> {
    match outcome {
        ClaimOutcome::Held => Ok(()),
        // The supervisor deletes the records of revoked outputs when it acquires the lease again.
        ClaimOutcome::Revoked => Err(WriterError::Superseded),
        ClaimOutcome::Refused(error) => Err(WriterError::Failed(error)),
    }
}
