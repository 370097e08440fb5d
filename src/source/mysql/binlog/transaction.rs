//! Converts the events of a transaction into changes.

use std::{collections::BTreeSet, fmt::Display, sync::Arc};

use hashbrown::HashMap;

use super::{
    dump::Frame,
    event::{self, Event},
    schema::SchemaTracker,
};
use crate::{
    codec::binary::MalformedData,
    error::Result,
    model::{Change, ChangeKind, EventMetadata, RowChanges, SchemaChange, Table, TableName},
    source::mysql::{
        ddl::{Ddl, Statement},
        rows,
        rows::{Decoder, TableMap},
    },
};

/// The number of cached table maps above which the cache is cleared.
const MAX_CACHED_TABLE_MAPS: usize = 10_000;

/// The changes of the open transaction that have not been delivered.
#[derive(Default)]
pub struct Transaction {
    pub changes: Vec<Change>,
    pub row_count: usize,
    pub byte_count: usize,
    /// The number of row events read so far, for all tables.
    pub event_count: u64,
    /// The number of row events that were delivered before this connection was opened.
    pub delivered_event_count: u64,
    /// The tables with changes that are already delivered and cannot be retracted.
    delivered_tables: BTreeSet<TableName>,
}

impl Transaction {
    pub fn take_changes(&mut self) -> Vec<Change> {
        self.row_count = 0;
        self.byte_count = 0;
        std::mem::take(&mut self.changes)
    }

    /// Takes the buffered changes for delivery before the commit, and records their tables in `delivered_tables`.
    pub fn take_partial_changes(&mut self) -> Vec<Change> {
        for change in &self.changes {
            if let Change::Rows(rows) = change
                && !self.delivered_tables.contains(&rows.table.name)
            {
                self.delivered_tables.insert(rows.table.name.clone());
            }
        }
        self.take_changes()
    }

    /// Marks the buffered rows for rereading, and the tables with delivered changes as stale. A rollback is logged
    /// only if it could not undo everything, so the outcome must be read from the source.
    pub fn mark_for_reread(&mut self) {
        for change in &mut self.changes {
            if let Change::Rows(rows) = change {
                rows.requires_reread = true;
            }
        }
        let delivered_tables = std::mem::take(&mut self.delivered_tables);
        self.mark_tables_stale(delivered_tables);
    }

    pub fn mark_tables_stale(&mut self, tables: impl IntoIterator<Item = TableName>) {
        for name in tables {
            // A large statement has many rows events, and one refresh covers all of them.
            if !matches!(self.changes.last(), Some(Change::Stale(last_name)) if *last_name == name) {
                self.changes.push(Change::Stale(name));
            }
        }
    }
}

/// How to handle the rows events that follow a table map.
enum RowHandling {
    Ignore,
    Decode(Arc<Table>, Arc<Decoder>),
    SchemaUnconfirmed(TableName),
    /// The rows cannot be decoded, for example because the account cannot see the definition of a cascade's parent.
    Undecodable(TableName),
}

pub struct EventInterpreter {
    pub schema: SchemaTracker,
    /// For each table id, the body of its table map and the handling derived from it.
    table_maps: HashMap<u64, (Vec<u8>, RowHandling)>,
}

impl EventInterpreter {
    pub fn new(schema: SchemaTracker) -> Self {
        Self { schema, table_maps: HashMap::new() }
    }

    /// Bounds the table map cache, because some workloads never reuse table ids. Clearing it between transactions is
    /// safe: every transaction repeats the table maps that it needs.
    pub fn trim_table_map_cache(&mut self) {
        if self.table_maps.len() > MAX_CACHED_TABLE_MAPS {
            self.table_maps.clear();
        }
    }

    pub async fn interpret_event(&mut self, event: Event, frame: Frame, transaction: &mut Transaction) -> Result<()> {
        let statement = match event {
            Event::TableMap => return self.handle_table_map(&frame, transaction).await,
            Event::Rows(kind) => {
                self.handle_rows_event(kind, frame, transaction);
                return Ok(());
            }
            Event::Statement(Statement::Begin | Statement::Commit)
            | Event::NewFile
            | Event::Gtid { .. }
            | Event::Commit
            | Event::XaPrepare { .. }
            | Event::Ignored => return Ok(()),
            Event::Statement(statement) => statement,
            Event::EncodedStatement(encoded) => {
                Box::pin(self.schema.statement_decoder.decode_statement(&encoded)).await?
            }
            Event::Incident => Statement::UnknownWrite,
            Event::Unreadable(reason) => {
                report_unreadable_event(frame.event_type(), &frame.metadata(), "all tables", reason);
                Statement::Ddl(Ddl::Unknown)
            }
        };
        Box::pin(self.handle_statement(statement, &frame, transaction)).await
    }

    async fn handle_statement(
        &mut self,
        statement: Statement,
        frame: &Frame,
        transaction: &mut Transaction,
    ) -> Result<()> {
        match statement {
            Statement::Ddl(ddl) => {
                let changes = self.schema.apply_ddl(&ddl, (&frame.file, frame.end)).await?;
                self.push_schema_changes(changes, transaction);
                self.table_maps.clear();
            }
            Statement::Write { tables, identifiers } => {
                if self.schema.may_write_indirectly(&identifiers, &tables, frame.timestamp()).await? {
                    self.mark_all_tables_stale(transaction);
                } else {
                    transaction
                        .mark_tables_stale(tables.iter().filter_map(|name| self.schema.resolve_table_name(name)));
                }
            }
            Statement::UnknownWrite => self.mark_all_tables_stale(transaction),
            Statement::Rollback | Statement::RollbackToSavepoint => transaction.mark_for_reread(),
            Statement::GrantChange => {
                let changes = self.schema.apply_grant_change((&frame.file, frame.end)).await?;
                self.push_schema_changes(changes, transaction);
                self.table_maps.clear();
            }
            Statement::Ignored => self.schema.invalidate_indirect_write_detector(),
            // These statements only delimit transactions.
            Statement::Begin
            | Statement::Commit
            | Statement::XaStart
            | Statement::XaEnd(_)
            | Statement::XaCommit(_)
            | Statement::XaRollback(_) => {}
        }
        Ok(())
    }

    pub fn mark_all_tables_stale(&self, transaction: &mut Transaction) {
        transaction.mark_tables_stale(self.schema.definitions.0.keys().cloned());
    }

    fn push_schema_changes(&mut self, changes: Vec<SchemaChange>, transaction: &mut Transaction) {
        if !changes.is_empty() {
            transaction.changes.push(Change::SchemaChange(changes));
        }
    }

    async fn handle_table_map(&mut self, frame: &Frame, transaction: &mut Transaction) -> Result<()> {
        let body = frame.as_ref();
        // Without a table map, the rows events that follow are unreadable, and they cause the refresh.
        let Ok(table_id) = rows::parse_table_id(body) else { return Ok(()) };
        if self.table_maps.get(&table_id).is_some_and(|(cached_body, _)| cached_body == body) {
            return Ok(());
        }
        let Ok(map) = TableMap::parse(body) else {
            self.table_maps.remove(&table_id);
            return Ok(());
        };
        let handling = match self.select_row_handling(&map) {
            Ok(handling @ (RowHandling::Ignore | RowHandling::Decode(..) | RowHandling::SchemaUnconfirmed(_))) => {
                handling
            }
            Ok(RowHandling::Undecodable(_)) | Err(_) => {
                let changes = Box::pin(self.schema.reload_table(&map.name, (&frame.file, frame.end))).await?;
                self.push_schema_changes(changes, transaction);
                self.table_maps.retain(|_, (_, handling)| !handling.is_for_table(&map.name));
                // A remaining mismatch means that these rows precede DDL that was not logged.
                self.select_row_handling(&map).unwrap_or_else(|mismatch| {
                    tracing::warn!(
                        "the definition of {} does not match its rows in the binary log; refreshing it: {mismatch}",
                        map.name
                    );
                    RowHandling::Undecodable(map.name.clone())
                })
            }
        };
        self.table_maps.insert(table_id, (body.to_vec(), handling));
        Ok(())
    }

    fn select_row_handling(&self, map: &TableMap) -> Result<RowHandling, rows::SchemaMismatch> {
        let Some(definition) = self.schema.definitions.0.get(&map.name) else {
            let is_tracked = self.schema.is_tracked(&map.name);
            return Ok(if is_tracked { RowHandling::Undecodable(map.name.clone()) } else { RowHandling::Ignore });
        };
        Ok(match &definition.table {
            Some(table) if definition.is_confirmed => {
                RowHandling::Decode(table.clone(), Arc::new(Decoder::new(map, table.clone(), &self.schema.charsets)?))
            }
            _ => RowHandling::SchemaUnconfirmed(map.name.clone()),
        })
    }

    fn handle_rows_event(&mut self, kind: ChangeKind, frame: Frame, transaction: &mut Transaction) {
        /// A rows event with this table id has no rows, and only marks the end of a statement.
        const DUMMY_TABLE_ID: u64 = 0x00ff_ffff;
        transaction.event_count += 1;
        let table_id = rows::parse_table_id(frame.as_ref()).ok();
        let (table, decoder) = match table_id.and_then(|table_id| self.table_maps.get(&table_id)) {
            Some((_, RowHandling::Decode(table, decoder))) => (table, decoder),
            // The table is refreshed once its schema is confirmed, but its cascades must be handled immediately.
            Some((_, RowHandling::SchemaUnconfirmed(_))) if kind == ChangeKind::Insert => return,
            Some((_, RowHandling::SchemaUnconfirmed(name) | RowHandling::Undecodable(name))) => {
                return transaction.mark_tables_stale([name.clone()]);
            }
            Some((_, RowHandling::Ignore)) => return,
            None if table_id == Some(DUMMY_TABLE_ID) => return,
            None => {
                report_unreadable_event(frame.event_type(), &frame.metadata(), "all tables", "it has no table map");
                return self.mark_all_tables_stale(transaction);
            }
        };
        if transaction.event_count <= transaction.delivered_event_count {
            transaction.delivered_tables.insert(table.name.clone());
            return;
        }
        let event_type = frame.event_type();
        let metadata = frame.metadata();
        let decoded = match event::decompress_rows_event(event_type, frame.as_ref()) {
            Ok(Some((uncompressed_type, body))) => decoder.decode(uncompressed_type, body),
            Ok(None) => decoder.decode(event_type, frame.into_body()),
            Err(_) => Err(MalformedData("the rows cannot be decompressed")),
        };
        let images = match decoded {
            Ok(images) => images,
            Err(reason) => {
                report_unreadable_event(event_type, &metadata, &table.name, reason);
                return transaction.mark_tables_stale([table.name.clone()]);
            }
        };
        let rows = RowChanges { table: table.clone(), kind, images, metadata, requires_reread: false };
        transaction.row_count += rows.row_count();
        transaction.byte_count += rows.images.size_in_bytes();
        transaction.changes.push(Change::Rows(rows));
    }
}

fn report_unreadable_event(event_type: u8, metadata: &EventMetadata, tables: impl Display, reason: impl Display) {
    tracing::warn!("cannot read the binlog event of type {event_type} at {metadata}: {reason}; refreshing {tables}");
}

impl RowHandling {
    fn is_for_table(&self, name: &TableName) -> bool {
        match self {
            Self::Decode(table, _) => table.name == *name,
            Self::SchemaUnconfirmed(table_name) | Self::Undecodable(table_name) => table_name == name,
            Self::Ignore => false,
        }
    }
}
