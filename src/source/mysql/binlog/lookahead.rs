//! Finds the DDL between the stream's position and the end of the log. The catalog reflects all of that DDL already.

use std::{collections::VecDeque, sync::Arc};

use super::{dump::BinlogDump, event::Event, schema::LogLocation, statement::StatementDecoder};
use crate::{
    error::Result,
    model::{Cascade, Offset, TableName},
    source::mysql::{
        ddl::{Ddl, NameComparison, Operation, Statement, changes_reference},
        server::MySql,
    },
};

/// Caches the DDL and the offset that it has scanned to, so that a backlog is scanned only once.
#[derive(Default)]
pub struct DdlLookahead {
    scanned_to: Option<(Arc<str>, Offset)>,
    statements: VecDeque<(Offset, Ddl)>,
}

/// The statements after the stream's position that change the definition of one table.
#[derive(Default)]
pub struct LaterStatements<'a> {
    pub operations: Vec<&'a [Operation]>,
    /// The end offset of the last one.
    pub end: Option<Offset>,
}

impl DdlLookahead {
    /// Collects the DDL statements after `current_offset` in `file`, up to at least `end`.
    pub async fn scan_log(
        &mut self,
        source: &MySql,
        decoder: &mut StatementDecoder,
        (file, current_offset): LogLocation<'_>,
        end: Offset,
    ) -> Result<()> {
        while self.statements.front().is_some_and(|(offset, _)| *offset <= current_offset) {
            self.statements.pop_front();
        }
        let (file, mut offset) = self
            .scanned_to
            .clone()
            .filter(|(_, scanned_offset)| *scanned_offset > current_offset)
            .unwrap_or((file.clone(), current_offset));
        if offset >= end {
            return Ok(());
        }
        let mut dump = BinlogDump::open(source, source.connect().await?, &file, offset.minor, false).await?;
        while offset < end || dump.is_inside_payload() {
            let frame = dump.next().await?;
            let statement = match frame.parse() {
                Event::Statement(statement) => statement,
                Event::EncodedStatement(encoded) => decoder.decode_statement(&encoded).await?,
                Event::Unreadable(_) => Statement::Ddl(Ddl::Unknown),
                _ => Statement::Ignored,
            };
            if let Statement::Ddl(ddl) = statement {
                self.statements.push_back((frame.end, ddl));
            }
            offset = frame.end;
            self.scanned_to = Some((frame.file, offset));
        }
        Ok(())
    }

    /// Lists the collected statements that change the definition of the table `name`. DDL on a parent does that too, if
    /// it changes what a foreign key refers to. The table has `cascades`, and those that its current `operations` add.
    pub fn list_statements<'a>(
        &'a self,
        name: &TableName,
        cascades: &'a [Cascade],
        operations: &'a [Operation],
        name_comparison: NameComparison,
    ) -> LaterStatements<'a> {
        let mut references: Vec<_> =
            cascades.iter().map(|cascade| (&cascade.parent, &*cascade.parent_columns)).collect();
        references.extend(list_added_references(operations));
        let mut statements = LaterStatements::default();
        for (offset, ddl) in &self.statements {
            let is_reference_changed = references.iter().any(|(parent, columns)| {
                name_comparison
                    .find_operations(ddl, parent)
                    .is_some_and(|operations| changes_reference(operations, columns))
            });
            let ddl = if is_reference_changed { &Ddl::Unknown } else { ddl };
            if let Some(operations) = name_comparison.find_operations(ddl, name)
                && operations.iter().any(Operation::changes_definition)
            {
                references.extend(list_added_references(operations));
                statements.operations.push(operations);
                statements.end = Some(*offset);
            }
        }
        statements
    }
}

fn list_added_references(operations: &[Operation]) -> impl Iterator<Item = (&TableName, &[String])> {
    operations.iter().filter_map(|operation| match operation {
        Operation::AddForeignKey(foreign_key) => Some((&foreign_key.parent, &*foreign_key.parent_columns)),
        _ => None,
    })
}
