//! Tracks the table definition under which each row event was written.
//!
//! Row events need not contain column names, and the catalog has only the current definitions. At each DDL statement
//! the tracker therefore reads the catalog, and looks ahead in the log for the DDL that the catalog already reflects.
//!
//! - If none of it changes the table's definition, the catalog has the definition for this position.
//! - Otherwise the statement is applied to the previous definition. The result is accepted if the later statements turn
//!   it into the catalog's definition, and it is compared with the table map of every row event.
//! - If that fails, the definition is unconfirmed until the last of those statements. The table's row events are not
//!   decoded, and the table is refreshed afterwards.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    catalog_snapshot::{CatalogSnapshot, TableOperations},
    indirect_writes::IndirectWriteDetector,
    lookahead::{DdlLookahead, LaterStatements},
    statement::StatementDecoder,
};
use crate::{
    error::{Error, Result},
    model::{
        AffectedColumns, Catalog, Offset, SchemaChange, Table, TableDefinition, TableDefinitions, TableName,
        TablePattern,
    },
    source::mysql::{
        catalog,
        charset::Charsets,
        ddl::{Ddl, DeclarationContext, NameComparison, Operation, Replay, changes_reference, find_affected_columns},
        server::{MySql, Session},
    },
    util::AdaptiveTimeout,
};

/// Catalog timeouts grow linearly with the table count, by one base timeout per this many tables.
const TABLES_PER_TIMEOUT_STEP: f32 = 500.0;
/// The number of times that the catalog is read while concurrent DDL changes it.
const MAX_SNAPSHOT_ATTEMPTS: usize = 20;

/// The name of a binary log file, and an offset in it.
pub type LogLocation<'a> = (&'a Arc<str>, Offset);

pub struct SchemaTracker {
    source: MySql,
    server_identity: Arc<str>,
    name_comparison: NameComparison,
    patterns: Arc<[TablePattern]>,
    pub definitions: Arc<TableDefinitions>,
    pub charsets: Charsets,
    pub statement_decoder: StatementDecoder,
    /// For each table whose definition is not the catalog's, the offset of the DDL from which the catalog applies.
    catalog_offsets: BTreeMap<TableName, Offset>,
    /// The account's grants at the last logged change of grants, or an empty list before the first.
    grants: Vec<String>,
    lookahead: DdlLookahead,
    /// A cached detector with its connection, valid until the next DDL statement.
    indirect_write_detector: Option<(IndirectWriteDetector, Session)>,
}

impl SchemaTracker {
    /// Creates the tracker. Also returns the changes from the stored `definitions` to those in effect at `location`.
    pub async fn open(
        source: &MySql,
        server_identity: Arc<str>,
        patterns: Arc<[TablePattern]>,
        definitions: Arc<TableDefinitions>,
        location: LogLocation<'_>,
    ) -> Result<(Self, Vec<SchemaChange>)> {
        let mut schema = Self {
            source: source.clone(),
            server_identity,
            name_comparison: NameComparison::CaseSensitive,
            patterns,
            definitions,
            charsets: Charsets::default(),
            statement_decoder: StatementDecoder::new(source.clone()),
            catalog_offsets: BTreeMap::new(),
            grants: Vec::new(),
            lookahead: DdlLookahead::default(),
            indirect_write_detector: None,
        };
        let mut session = schema.connect().await?;
        if session.has_case_insensitive_names {
            schema.name_comparison = NameComparison::CaseInsensitive;
        }
        let current_catalog = schema.load_catalog(&mut session).await?;

        let stored_definitions = schema.definitions.clone();
        let untracked_tables =
            stored_definitions.0.keys().filter(|name| !schema.is_tracked(name) && !current_catalog.contains_key(name));
        let mut changes: Vec<_> = untracked_tables
            .map(|name| SchemaChange { name: name.clone(), definition: None, affected_columns: AffectedColumns::NONE })
            .collect();
        Arc::make_mut(&mut schema.definitions).apply_changes(&changes);

        let names = current_catalog.keys().chain(schema.definitions.0.keys());
        let needs_reload = |name: &&TableName| {
            stored_definitions.0.get(name).is_none_or(|definition| {
                !definition.is_confirmed || definition.table.as_ref() != current_catalog.get(name)
            })
        };
        let effects = names.filter(needs_reload).map(|name| (name.clone(), Vec::new())).collect();
        changes.extend(schema.update_definitions(&mut session, effects, location).await?);
        for table in schema.definitions.to_catalog().values() {
            schema.load_charsets(&mut session, table).await?;
        }
        Ok((schema, changes))
    }

    async fn connect(&self) -> Result<Session> {
        let session = self.source.connect().await?;
        if session.server_identity != self.server_identity {
            return Err(Error::transient(format!(
                "the source's address now reaches server {} instead of {}",
                session.server_identity, self.server_identity
            )));
        }
        Ok(session)
    }

    async fn load_catalog(&self, session: &mut Session) -> Result<Catalog> {
        let load = async { Ok(catalog::load_with_parents(&mut session.conn, &self.patterns).await?) };
        self.catalog_timeout().await_response("the source", load).await
    }

    async fn load_charsets(&mut self, session: &mut Session, table: &Table) -> Result<()> {
        let mut timeout = self.catalog_timeout();
        let load = async { Ok(self.charsets.load_for_table(&mut session.conn, table).await?) };
        timeout.await_response("the source", load).await
    }

    /// Returns the timeout for catalog queries, which scales with the number of tracked tables.
    fn catalog_timeout(&self) -> AdaptiveTimeout {
        let factor = 2.0 + self.definitions.0.len() as f32 / TABLES_PER_TIMEOUT_STEP;
        AdaptiveTimeout::new(self.source.stall_timeout.mul_f32(factor))
    }

    fn iter_tables(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.definitions.0.values().filter_map(|definition| definition.table.as_ref())
    }

    /// Returns `name`, followed by all tables that a cascade from it can reach.
    fn list_cascade_tables<'a>(&'a self, name: &'a TableName) -> Vec<&'a TableName> {
        let mut tables = vec![name];
        let mut next_index = 0;
        while let Some(&parent) = tables.get(next_index) {
            for child in self.iter_tables() {
                if child.cascades.iter().any(|cascade| cascade.parent == *parent) && !tables.contains(&&child.name) {
                    tables.push(&child.name);
                }
            }
            next_index += 1;
        }
        tables
    }

    /// Returns whether the table `name` is mapped, or a cascade from it can reach a mapped table.
    pub fn is_tracked(&self, name: &TableName) -> bool {
        let is_mapped = |name: &TableName| self.patterns.iter().any(|pattern| pattern.matches(name));
        is_mapped(name) || self.list_cascade_tables(name).into_iter().any(is_mapped)
    }

    /// Returns the tracked table that `name`, as written in a statement, refers to.
    pub fn resolve_table_name(&self, name: &TableName) -> Option<TableName> {
        if let Some(known) = self.definitions.0.keys().find(|known| self.name_comparison.is_same_table(known, name)) {
            return Some(known.clone());
        }
        [self.name_comparison.normalize_name(name), name.clone()].into_iter().find(|name| self.is_tracked(name))
    }

    /// Returns the operations of `ddl` on each tracked table, including those that it implies for child tables.
    fn resolve_effects(&self, ddl: &Ddl) -> TableOperations {
        let names: Vec<_> = match ddl {
            Ddl::Tables(effects) => {
                effects.iter().filter_map(|effect| self.resolve_table_name(&effect.table)).collect()
            }
            Ddl::DropDatabase(_) | Ddl::Unknown => self.definitions.0.keys().cloned().collect(),
        };
        let find_operations = |name: &TableName| self.name_comparison.find_operations(ddl, name);
        let mut effects = TableOperations::new();
        for name in names {
            if let Some(operations) = find_operations(&name) {
                effects.insert(name, operations.to_vec());
            }
        }
        for child in self.iter_tables() {
            for cascade in &child.cascades {
                let operations = find_operations(&cascade.parent).unwrap_or_default();
                if changes_reference(operations, &cascade.parent_columns) {
                    effects.entry(child.name.clone()).or_default().push(Operation::Replace);
                } else if operations.contains(&Operation::ChangeRows) {
                    effects.entry(child.name.clone()).or_default().push(Operation::ChangeRows);
                }
            }
        }
        effects
    }

    /// Applies `ddl`, whose event ends at `location`, and returns the resulting schema changes.
    pub async fn apply_ddl(&mut self, ddl: &Ddl, location: LogLocation<'_>) -> Result<Vec<SchemaChange>> {
        self.indirect_write_detector = None;
        let mut effects = self.resolve_effects(ddl);
        for (name, _) in self.catalog_offsets.iter().filter(|(_, offset)| **offset <= location.1) {
            effects.entry(name.clone()).or_default();
        }
        if effects.is_empty() && *ddl != Ddl::Unknown {
            return Ok(Vec::new());
        }
        let mut session = self.connect().await?;
        if *ddl == Ddl::Unknown {
            effects.extend(
                self.load_catalog(&mut session).await?.into_keys().map(|name| (name, vec![Operation::Replace])),
            );
        }
        self.update_definitions(&mut session, effects, location).await
    }

    /// Loads the tables and columns that a change of grants at `location` has made visible. Those that it has hidden
    /// are kept until the next connection, because a REVOKE is often followed by a GRANT at once.
    pub async fn apply_grant_change(&mut self, location: LogLocation<'_>) -> Result<Vec<SchemaChange>> {
        self.indirect_write_detector = None;
        let mut session = self.connect().await?;
        let fetch_grants = async { Ok(catalog::fetch_grants(&mut session.conn).await?) };
        let grants = self.catalog_timeout().await_response("the source", fetch_grants).await?;
        if grants == self.grants {
            return Ok(Vec::new());
        }
        self.grants = grants;
        let is_incomplete = |name: &TableName| match self.definitions.0.get(name) {
            Some(definition) => definition.table.as_ref().is_some_and(|table| table.storage.limitation.is_some()),
            None => true,
        };
        let names = self.load_catalog(&mut session).await?.into_keys();
        let effects = names.filter(is_incomplete).map(|name| (name, Vec::new())).collect();
        self.update_definitions(&mut session, effects, location).await
    }

    /// Reloads a table whose events do not match its definition. Unlogged DDL may have changed any of its values.
    pub async fn reload_table(&mut self, name: &TableName, location: LogLocation<'_>) -> Result<Vec<SchemaChange>> {
        let mut session = self.connect().await?;
        self.update_definitions(&mut session, [(name.clone(), vec![Operation::Replace])].into(), location).await
    }

    pub fn invalidate_indirect_write_detector(&mut self) {
        self.indirect_write_detector = None;
    }

    /// Calls `IndirectWriteDetector::may_write_indirectly`, loading the detector if it is not cached.
    pub async fn may_write_indirectly(
        &mut self,
        identifiers: &[String],
        tables: &[TableName],
        time: u32,
    ) -> Result<bool> {
        let (detector, mut session) = match self.indirect_write_detector.take() {
            Some(cached) => cached,
            None => {
                let mut session = self.connect().await?;
                let load = IndirectWriteDetector::load(&mut session);
                (self.catalog_timeout().await_response("the source", load).await?, session)
            }
        };
        let is_indirect = self
            .catalog_timeout()
            .await_response("the source", detector.may_write_indirectly(&mut session, identifiers, tables, time))
            .await?;
        self.indirect_write_detector = Some((detector, session));
        Ok(is_indirect)
    }

    /// Applies `effects` to the definitions, and adds the cascade parents that are not tracked yet.
    async fn update_definitions(
        &mut self,
        session: &mut Session,
        mut effects: TableOperations,
        location: LogLocation<'_>,
    ) -> Result<Vec<SchemaChange>> {
        let previous_definitions = self.definitions.clone();
        let mut changes = Vec::new();
        let mut loaded_tables = BTreeSet::new();
        while !effects.is_empty() {
            let snapshot = self.load_snapshot(session, &effects, location).await?;
            loaded_tables.extend(effects.keys().cloned());
            let mut parents = BTreeSet::new();
            for (name, operations) in effects {
                let change = self.compute_schema_change(name, &operations, &snapshot, session.is_mariadb).await?;
                if let Some(table) = change.definition.as_ref().and_then(|definition| definition.table.as_ref()) {
                    self.load_charsets(session, table).await?;
                    parents.extend(table.cascades.iter().map(|cascade| cascade.parent.clone()));
                }
                Arc::make_mut(&mut self.definitions).apply_changes(std::slice::from_ref(&change));
                changes.push(change);
            }
            parents.retain(|name| !loaded_tables.contains(name) && !self.definitions.0.contains_key(name));
            effects = parents.into_iter().map(|name| (name, Vec::new())).collect();
        }
        self.add_missed_cascades(&previous_definitions, &mut changes);
        Ok(changes)
    }

    /// Reads the catalog for the tables in `effects`, and scans the log for the DDL that the result reflects.
    async fn load_snapshot(
        &mut self,
        session: &mut Session,
        effects: &TableOperations,
        location: LogLocation<'_>,
    ) -> Result<CatalogSnapshot> {
        let factor = 1.0 + effects.len() as f32 / TABLES_PER_TIMEOUT_STEP;
        let mut timeout = AdaptiveTimeout::new(self.catalog_timeout().timeout().mul_f32(factor));
        let mut attempt_count = 0;
        loop {
            let snapshot = timeout.await_response("the source", CatalogSnapshot::load(session, effects)).await?;
            self.lookahead.scan_log(&self.source, &mut self.statement_decoder, location, snapshot.end).await?;
            attempt_count += 1;
            // A replay fails if the snapshot lacks one of its statements. No other use of the snapshot depends on that.
            let is_consistent =
                effects.iter().filter(|(_, operations)| !operations.is_empty()).all(|(name, operations)| {
                    let later = self.lookahead.list_statements(name, &[], operations, self.name_comparison);
                    later.end.is_none_or(|end| end <= snapshot.start)
                });
            if is_consistent || attempt_count == MAX_SNAPSHOT_ATTEMPTS {
                return Ok(snapshot);
            }
        }
    }

    /// Computes the definition of the table `name` after `operations`, and the columns whose values they affect.
    async fn compute_schema_change(
        &mut self,
        name: TableName,
        operations: &[Operation],
        snapshot: &CatalogSnapshot,
        is_mariadb: bool,
    ) -> Result<SchemaChange> {
        let stored_definition = self.definitions.0.get(&name);
        let last_known_table = stored_definition.and_then(|definition| definition.table.clone());
        let is_confirmed = stored_definition.is_some_and(|definition| definition.is_confirmed);
        let previous_table = if is_confirmed { last_known_table.as_ref() } else { None };
        let live_table = snapshot.tables.get(&name);

        // Unless the foreign keys at this position are known, those of the live table may exist already.
        let known_table = if operations.contains(&Operation::Replace) { None } else { previous_table };
        let cascades = known_table.or(live_table).map(|table| &*table.cascades).unwrap_or_default();
        let LaterStatements { operations: later, end } =
            self.lookahead.list_statements(&name, cascades, operations, self.name_comparison);
        match end {
            Some(end) => self.catalog_offsets.insert(name.clone(), end),
            None => self.catalog_offsets.remove(&name),
        };
        let table = match (previous_table, live_table) {
            (_, None) if later.is_empty() => {
                return Ok(SchemaChange { name, definition: None, affected_columns: AffectedColumns::All });
            }
            (_, Some(live_table)) if later.is_empty() => Some(live_table.clone()),
            (Some(table), _) if !operations.iter().any(Operation::changes_definition) => Some(table.clone()),
            (Some(table), Some(live_table)) => {
                let context = DeclarationContext {
                    collations: self.statement_decoder.load_collations().await?,
                    default_collation: snapshot.default_collations.get(&name).map(String::as_str),
                    is_mariadb,
                };
                let replay = Replay { live_table, context, name_comparison: self.name_comparison };
                replay.compute_definition(table, operations, &later).map(Arc::new)
            }
            _ => None,
        };
        let affected_columns = match (previous_table, &table) {
            (Some(old), Some(new)) => find_affected_columns(old, new, operations),
            (None, Some(_)) => AffectedColumns::All,
            (_, None) => AffectedColumns::NONE,
        };
        let definition = TableDefinition { is_confirmed: table.is_some(), table: table.or(last_known_table) };
        Ok(SchemaChange { name, definition: Some(definition), affected_columns })
    }

    /// Adds the descendants of each table that `changes` confirm. While its foreign keys were unknown, a cascade may
    /// have passed through it unnoticed.
    fn add_missed_cascades(&self, previous_definitions: &TableDefinitions, changes: &mut Vec<SchemaChange>) {
        let is_unconfirmed = |definitions: &TableDefinitions, name: &TableName| {
            definitions.0.get(name).is_some_and(|definition| !definition.is_confirmed)
        };
        let mut descendants = BTreeSet::new();
        for SchemaChange { name, .. } in changes.iter() {
            if is_unconfirmed(previous_definitions, name) && !is_unconfirmed(&self.definitions, name) {
                descendants.extend(self.list_cascade_tables(name).into_iter().cloned());
            }
        }
        for change in changes.iter().filter(|change| change.affected_columns == AffectedColumns::All) {
            descendants.remove(&change.name);
        }
        for name in descendants {
            let definition = self.definitions.0.get(&name).cloned();
            changes.push(SchemaChange { name, definition, affected_columns: AffectedColumns::All });
        }
    }
}
