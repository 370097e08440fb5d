//! Recognizes a MariaDB server under a new host name or port.
//!
//! MariaDB has no UUID, so a session's identity contains its address. A position therefore also stores the creation time
//! of one trigger or table. A server with the same `server_id` and an object from that time is the same server.

use mysql_async::prelude::Queryable;
use serde::{Deserialize, Serialize};

use super::{PollingConfig, StatusTable, installation::Installation, schema::MonitoredSchema};
use crate::{
    error::{Error, Result},
    model::Position,
    source::{
        FormatV1Padding,
        mysql::server::{Session, parse_server_id},
    },
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TriggerResumeState {
    #[serde(flatten)]
    padding: FormatV1Padding,
    /// On MariaDB, the creation time of the oldest trigger or, with a user-defined status table, of the oldest table.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    object_created: Option<String>,
}

/// How a server relates to the one that a position is from.
pub enum ServerRelation {
    Same,
    /// It is the same server under another address.
    Moved,
    /// It has replicated from that server.
    Replica,
    Unrelated(Error),
}

impl TriggerResumeState {
    pub async fn fetch(session: &mut Session, config: &PollingConfig, schema: &MonitoredSchema) -> Result<Self> {
        let object_created = match &schema.installation {
            _ if !session.is_mariadb => None,
            Some(installation) => installation.list_creation_times().into_iter().min(),
            None => fetch_table_creation_times(session, config).await?.into_iter().min(),
        };
        Ok(Self { padding: FormatV1Padding {}, object_created })
    }
}

impl PollingConfig {
    pub(super) async fn relate_server(&self, session: &mut Session, position: &Position) -> Result<ServerRelation> {
        if session.server_identity == position.history_id {
            return Ok(ServerRelation::Same);
        }
        if session.is_mariadb
            && parse_server_id(&session.server_identity) == parse_server_id(&position.history_id)
            && let Some(time) = &position.resume_state.decode::<TriggerResumeState>()?.object_created
        {
            let fetch_times = async {
                match &self.status_table {
                    StatusTable::Managed(names) => {
                        Ok(Installation::fetch(&mut session.conn, names).await?.list_creation_times())
                    }
                    StatusTable::External { .. } => fetch_table_creation_times(session, self).await,
                }
            };
            if self.server.metadata_timeout().await_response("the source", fetch_times).await?.contains(time) {
                return Ok(ServerRelation::Moved);
            }
        }
        let error = self.server.check_source_identity(session, &position.history_id).await?;
        Ok(error.map_or(ServerRelation::Replica, ServerRelation::Unrelated))
    }
}

async fn fetch_table_creation_times(session: &mut Session, config: &PollingConfig) -> Result<Vec<String>> {
    const TIMES_SQL: &str = "SELECT CAST(create_time AS CHAR) FROM information_schema.tables \
        WHERE table_schema LIKE ? AND table_name LIKE ? AND create_time IS NOT NULL";
    let Some(pattern) = config.tables.first() else { return Ok(Vec::new()) };
    let [database, table] = [&pattern.0.database, &pattern.0.table].map(|name| name.replace('*', "%"));
    Ok(session.conn.exec(TIMES_SQL, (database, table)).await?)
}
