//! A simulated source with a real server's failure modes: delayed commit visibility, split transactions and log resets.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::foreign_keys::ForeignKey;
use super::schema::{Database, ID, RowValues, TABLES, USERS};
use crate::model::{
    AffectedColumns, Change, Chunk, Datum, Offset, PageQuery, Position, ResumeState, RowBlock, RowFilter, SchemaChange,
    Segment, Selection, Table, TableDefinition, TableDefinitions, Unavailable, Value, Watermark,
};

/// The resume state of the simulated source. A reset reuses the history id and the offsets, as a real server does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct LogGeneration {
    #[serde(default)]
    reset_count: u32,
}

/// A log event, as a closure that creates a new `Change` for each lane that reads the log.
pub type Event = Box<dyn Fn() -> Change>;

#[derive(Default)]
pub struct Source {
    pub latest: Database,
    pub foreign_keys: Vec<ForeignKey>,
    /// True between two DDL statements on `users`, during which its row events cannot be decoded.
    pub is_schema_unconfirmed: bool,
    visible: Database,
    /// The database state after each transaction that is logged but not yet visible to queries.
    invisible_commits: VecDeque<Database>,
    /// The events of each transaction. A log offset is an index into this list.
    log: Vec<Vec<Event>>,
    reset_count: u32,
}

impl Source {
    /// Logs `events` as the transaction that produced `latest`.
    pub fn commit(&mut self, events: Vec<Event>) {
        self.log.push(events);
        self.invisible_commits.push_back(self.latest.clone());
    }

    pub fn make_commit_visible(&mut self) {
        if let Some(database) = self.invisible_commits.pop_front() {
            self.visible = database;
        }
    }

    /// Discards the log. The new log reuses the offsets of the old one.
    pub fn reset_log(&mut self) {
        *self = Self {
            latest: self.latest.clone(),
            foreign_keys: self.foreign_keys.clone(),
            visible: self.latest.clone(),
            is_schema_unconfirmed: self.is_schema_unconfirmed,
            reset_count: self.reset_count + 1,
            ..Self::default()
        };
    }

    pub fn newest_position(&self) -> Position {
        let offset = Offset { major: 1, minor: self.log.len() as u64 };
        let resume_state = ResumeState::new(LogGeneration { reset_count: self.reset_count });
        Position { history_id: "model".into(), offset, resume_state, ..Position::default() }
    }

    pub fn high_watermark(&self) -> Watermark {
        self.newest_position().to_watermark()
    }

    pub fn contains_position(&self, position: &Position) -> bool {
        position.resume_state.decode::<LogGeneration>().unwrap().reset_count == self.reset_count
    }

    pub fn is_visible(&self, position: &Position) -> bool {
        let required_count = position.offset.minor as usize + usize::from(position.sequence > 0);
        !self.contains_position(position) || required_count <= self.log.len() - self.invisible_commits.len()
    }

    /// Returns the first segment of a connection that resumes at `position` with `known_definitions`.
    pub fn connect(&self, position: &Position, known_definitions: &TableDefinitions) -> Segment {
        let build_current_schemas = || {
            (0..TABLES.len())
                .map(|index| {
                    build_schema_change(&self.foreign_keys, index, index != USERS || !self.is_schema_unconfirmed)
                })
                .collect()
        };
        match (self.contains_position(position), known_definitions.0.is_empty()) {
            (true, false) => {
                Segment { changes: vec![Change::SchemaChange(Vec::new())], end_position: position.clone() }
            }
            // Later log events report any unconfirmed schema, which simulates the real source's lookahead.
            (true, true) => {
                Segment { changes: vec![Change::SchemaChange(build_current_schemas())], end_position: position.clone() }
            }
            (false, _) => Segment {
                changes: vec![
                    Change::LogDiscontinuity { data_loss_reason: Some("reset".into()) },
                    Change::SchemaChange(build_current_schemas()),
                ],
                end_position: self.newest_position(),
            },
        }
    }

    /// Returns up to three transactions after `position`, the last of which may be incomplete.
    pub fn read_segment(&self, position: &Position, rng: &mut Rng) -> Option<Segment> {
        let mut changes = Vec::new();
        let mut end_position = position.clone();
        for events in self.log.iter().skip(position.offset.minor as usize).take(rng.usize(1..=3)) {
            let remaining_events = &events[end_position.sequence as usize..];
            if remaining_events.len() > 1 && rng.u8(..8) == 0 {
                changes.push(remaining_events[0]());
                end_position.sequence += 1;
                break;
            }
            changes.extend(remaining_events.iter().map(|event| event()));
            end_position.offset.minor += 1;
            end_position.sequence = 0;
        }
        (end_position != *position).then_some(Segment { changes, end_position })
    }

    pub fn read_page(&self, query: &PageQuery, limit: usize) -> Chunk {
        let get_key = |row: &RowValues| vec![Datum::Int(row[ID].unwrap())];
        let matches_filter = |row: &&RowValues| match &query.filter {
            RowFilter::All => true,
            RowFilter::Matching { path, columns, values } => {
                self.matches_join_path(&query.selection, row, path, &|leaf_row| {
                    let key: Option<Vec<_>> = columns.iter().map(|column| leaf_row[*column].map(Datum::Int)).collect();
                    key.is_some_and(|key| values.contains(&key))
                })
            }
            RowFilter::Where(_) => unreachable!("no request has a condition"),
            RowFilter::Joining { .. } => unreachable!("every join compares integers"),
        };
        let remaining_rows = self
            .visible_rows(&query.selection)
            .filter(|row| query.after_key.as_ref().is_none_or(|after_key| get_key(row) > *after_key));
        let rows: Vec<_> = remaining_rows.filter(matches_filter).take(limit).collect();
        let next_key = rows.get(limit - 1).map(|row| get_key(row));
        Chunk { rows: Arc::new(self.select_rows(&query.selection, rows)), next_key }
    }

    fn visible_rows(&self, selection: &Selection) -> impl Iterator<Item = &RowValues> {
        self.visible[TABLES.iter().position(|table| table.name == selection.table.name).unwrap()].values()
    }

    fn find_joined_rows(&self, selection: &Selection, parent: &RowValues, join: usize) -> Vec<&RowValues> {
        let join = &selection.joins[join];
        let matches_parent = |row: &&RowValues| {
            join.on.iter().all(|&(join_column, parent_column)| {
                row[join_column].is_some() && row[join_column] == parent[parent_column]
            })
        };
        self.visible_rows(&join.selection).filter(matches_parent).collect()
    }

    fn matches_join_path(
        &self,
        selection: &Selection,
        row: &RowValues,
        path: &[usize],
        matches_leaf: &dyn Fn(&RowValues) -> bool,
    ) -> bool {
        let Some((&join, remaining_path)) = path.split_first() else { return matches_leaf(row) };
        let joined_selection = &selection.joins[join].selection;
        self.find_joined_rows(selection, row, join)
            .into_iter()
            .any(|row| self.matches_join_path(joined_selection, row, remaining_path, matches_leaf))
    }

    fn select_rows(&self, selection: &Selection, rows: Vec<&RowValues>) -> Block {
        let is_selected = |column| selection.columns.contains(&column) || selection.table.key.contains(&column);
        let build_image = |row: &RowValues| {
            let joins = selection.joins.iter().enumerate();
            Image {
                values: row.clone(),
                is_known: (0..row.len()).map(is_selected).collect(),
                is_included: (0..row.len()).map(is_selected).collect(),
                joins: joins
                    .map(|(index, join)| {
                        self.select_rows(&join.selection, self.find_joined_rows(selection, row, index))
                    })
                    .collect(),
            }
        };
        Block(rows.into_iter().map(build_image).collect())
    }
}

/// Builds a schema change for `table`. If `is_confirmed` is set, it reports that all columns may have changed.
pub fn build_schema_change(foreign_keys: &[ForeignKey], table: usize, is_confirmed: bool) -> SchemaChange {
    let foreign_keys = foreign_keys.iter().filter(|foreign_key| foreign_key.child == table);
    let cascades = foreign_keys.map(ForeignKey::to_cascade).collect();
    let definition =
        Some(TableDefinition { table: Some(Arc::new(Table { cascades, ..(*TABLES[table]).clone() })), is_confirmed });
    let affected_columns = if is_confirmed { AffectedColumns::All } else { AffectedColumns::NONE };
    SchemaChange { name: TABLES[table].name.clone(), definition, affected_columns }
}

pub struct Block(pub Vec<Image>);

pub struct Image {
    pub values: RowValues,
    pub is_known: Vec<bool>,
    pub is_included: Vec<bool>,
    pub joins: Vec<Block>,
}

impl RowBlock for Block {
    fn image_count(&self) -> usize {
        self.0.len()
    }

    fn size_in_bytes(&self) -> usize {
        0
    }

    fn value(&self, image: usize, column: usize) -> Result<Value<'_>, Unavailable> {
        let Image { values, is_known, .. } = &self.0[image];
        if is_known[column] { Ok(values[column].map_or(Value::Null, Value::Int)) } else { Err(Unavailable::Absent) }
    }

    fn has_column(&self, image: usize, column: usize) -> bool {
        self.0[image].is_included[column]
    }

    fn joined_rows(&self, image: usize, join: usize) -> Result<(&dyn RowBlock, Range<usize>), Unavailable> {
        let rows = self.0[image].joins.get(join).ok_or(Unavailable::Absent)?;
        Ok((rows, 0..rows.image_count()))
    }
}
