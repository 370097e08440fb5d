//! Finds the writers of a lane whose writes could still be applied.
//!
//! A write can only arrive on the connection that sent it, so the server's connection list identifies these writers. In
//! a sharded cluster, each router lists only its own connections, and a shard continues a write after its router has
//! exited, so all routers and shards are queried. An unresponsive router may have an unread write in its socket
//! buffer, so it counts as a writer until it responds.
//!
//! Some hosted servers do not list connections. A writer that may have left a write in flight is then reported for
//! `UNLISTED_WRITER_LIFETIME`, after which the lane repairs whatever it wrote.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use bson::{Document, doc};
use futures_util::future::join_all;
use tokio_util::task::AbortOnDropHandle;

use super::client::ReconnectingClient;
use crate::error::{Disposition, Error, ErrorKind, Result};

const ROUTER_PROBE_INTERVAL: Duration = Duration::from_millis(100);
/// The time for which a write in flight is assumed to remain applicable, on a server that does not list connections.
const UNLISTED_WRITER_LIFETIME: Duration = Duration::from_secs(10);

/// Writer names, each with whether the server is executing one of that writer's writes.
type WriterStatuses = Vec<(String, bool)>;

pub struct UnfencedWriters {
    /// The common prefix of the `appName` of this lane's writers.
    app_name_prefix: String,
    routers: Vec<Router>,
    unlisted_writer: UnlistedWriter,
}

/// The writer that is reported if the server does not list connections.
enum UnlistedWriter {
    Absent,
    /// A write may be in flight, and the server has not been queried since.
    Suspected,
    Reported {
        name: String,
        since: Instant,
    },
}

struct Router {
    address: String,
    client: ReconnectingClient,
    /// Set while the router is unresponsive: a probe task that finishes when it responds, and whether the router
    /// process may still be running.
    outage: Option<(AbortOnDropHandle<()>, bool)>,
}

impl UnfencedWriters {
    pub fn new(database: &str, lane: &str) -> Self {
        // The lane is hashed because `appName` is limited to 128 bytes.
        let digest = xxhash_rust::xxh3::xxh3_64(format!("{database}:{lane}").as_bytes());
        Self {
            app_name_prefix: format!("replicate-writer-{digest:016x}-"),
            routers: Vec::new(),
            unlisted_writer: UnlistedWriter::Absent,
        }
    }

    pub fn generate_app_name(&self) -> String {
        format!("{}{:016x}", self.app_name_prefix, fastrand::u64(..))
    }

    /// Records that an earlier writer may have a write in flight.
    pub fn suspect_writer(&mut self) {
        match &mut self.unlisted_writer {
            UnlistedWriter::Reported { since, .. } => *since = Instant::now(),
            unlisted_writer => *unlisted_writer = UnlistedWriter::Suspected,
        }
    }

    fn report_unlisted_writer(&mut self) -> BTreeMap<String, bool> {
        if matches!(self.unlisted_writer, UnlistedWriter::Suspected) {
            self.unlisted_writer = UnlistedWriter::Reported { name: self.generate_app_name(), since: Instant::now() };
        }
        if let UnlistedWriter::Reported { name, since } = &self.unlisted_writer
            && since.elapsed() < UNLISTED_WRITER_LIFETIME
        {
            return BTreeMap::from([(name.clone(), false)]);
        }
        self.unlisted_writer = UnlistedWriter::Absent;
        BTreeMap::new()
    }

    /// Returns the lane's writers other than `own_name`, each with whether one of its writes is executing.
    pub async fn list_other_writers(
        &mut self,
        own_name: &str,
        client: &mut ReconnectingClient,
    ) -> Result<BTreeMap<String, bool>> {
        let other_writers_filter =
            doc! { "appName": { "$regex": format!("^{}", self.app_name_prefix), "$ne": own_name } };
        // Listing the user's own connections requires no privilege.
        let is_writing = doc! { "$in": ["$op", ["insert", "update", "remove"]] };
        let connections_query = build_current_op_query(
            doc! { "idleConnections": true, "localOps": true },
            &other_writers_filter,
            is_writing.into(),
        );
        if !client.is_sharded().await? {
            return match query_writers(client, &connections_query).await {
                Ok(writers) => {
                    self.unlisted_writer = UnlistedWriter::Absent;
                    Ok(writers.into_iter().collect())
                }
                Err(error) if is_query_denied(&error) => Ok(self.report_unlisted_writer()),
                Err(error) => Err(error),
            };
        }

        let addresses = client.resolve_addresses().await?;
        let mut writers = match addresses.len() {
            1 => query_writers(client, &connections_query).await?,
            _ => {
                self.routers.retain(|router| addresses.iter().any(|address| address.to_string() == router.address));
                for address in addresses {
                    let address_text = address.to_string();
                    if self.routers.iter().all(|router| router.address != address_text) {
                        self.routers.push(Router {
                            address: address_text,
                            client: client.with_direct_address(address),
                            outage: None,
                        });
                    }
                }
                join_all(self.routers.iter_mut().map(|router| router.query_writers(&connections_query))).await.concat()
            }
        };
        // The shards are queried last, because a write moves from a router to a shard.
        writers.extend(
            query_writers(
                client,
                &build_current_op_query(doc! { "allUsers": true }, &other_writers_filter, true.into()),
            )
            .await?,
        );
        // `true` sorts last, so the map keeps the busy entry if a name occurs twice.
        writers.sort();
        Ok(writers.into_iter().collect())
    }
}

impl Router {
    async fn query_writers(&mut self, query: &Document) -> WriterStatuses {
        if self.outage.as_ref().is_none_or(|(task, _)| task.is_finished()) {
            self.outage = None;
            let is_connection_refused = |error: &Error| error.kind == ErrorKind::ConnectionRefused;
            let mut result = query_writers(&mut self.client, query).await;
            // Only a new connection distinguishes a terminated router from an unresponsive one.
            if result.as_ref().is_err_and(|error| !is_connection_refused(error)) {
                result = query_writers(&mut self.client, query).await;
            }
            let error = match result {
                Ok(writers) => return writers,
                Err(error) => error,
            };
            tracing::warn!("the MongoDB router at {} is not responding: {error}", self.address);
            let mut client = self.client.clone_disconnected();
            let probe_task = tokio::spawn(async move {
                while client.is_sharded().await.is_err() {
                    tokio::time::sleep(ROUTER_PROBE_INTERVAL).await;
                }
            });
            self.outage = Some((AbortOnDropHandle::new(probe_task), !is_connection_refused(&error)));
        }
        let is_unresponsive = self.outage.as_ref().is_some_and(|(_, may_be_running)| *may_be_running);
        if is_unresponsive { vec![(format!("router {}", self.address), false)] } else { Vec::new() }
    }
}

/// Returns whether the server rejected a query with `error` for a reason that is not known to be temporary.
fn is_query_denied(error: &Error) -> bool {
    match error.kind {
        ErrorKind::PermissionDenied | ErrorKind::Query => true,
        ErrorKind::Other => error.disposition == Disposition::Configuration,
        _ => false,
    }
}

fn build_current_op_query(current_op_options: Document, filter: &Document, is_busy: bson::Bson) -> Document {
    let stages = vec![
        doc! { "$currentOp": current_op_options },
        doc! { "$match": filter },
        doc! { "$group": { "_id": "$appName", "busy": { "$max": is_busy } } },
    ];
    doc! { "aggregate": 1, "pipeline": stages, "cursor": {} }
}

async fn query_writers(client: &mut ReconnectingClient, query: &Document) -> Result<WriterStatuses> {
    let documents = client.run_cursor_command("admin", query.clone()).await?;
    Ok(documents
        .iter()
        .filter_map(|document| Some((document.get_str("_id").ok()?.into(), document.get_bool("busy").ok()?)))
        .collect())
}
