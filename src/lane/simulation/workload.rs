//! Generates random transactions on a small set of rows, so that keys are frequently changed, released and reused.

use std::sync::Arc;

use fastrand::Rng;

use super::{
    foreign_keys::apply_cascades,
    schema::{ACTIVE, EMAIL, ID, NOTE, POSTS, RowValues, TABLES, TEAM_ID, TEAMS, USERS, VERSION},
    source::{Block, Event, Image, Source, build_schema_change},
};
use crate::model::{Change, ChangeKind, RowChanges};

/// Determines which columns the log's row images contain.
#[derive(Clone, Copy, PartialEq)]
pub enum RowImageMode {
    Full,
    /// The key of the old row, and the changed columns of the new one.
    Minimal,
    /// All columns except `NOTE`, which is included only if it changed.
    NoBlob,
    /// All columns, but an updated `NOTE` is logged as a partial update without its full value.
    PartialUpdate,
}

type RowPair = (Option<RowValues>, Option<RowValues>);

pub struct Workload {
    rng: Rng,
    max_rows: i64,
    version: i64,
}

impl Workload {
    pub fn new(mut rng: Rng) -> Self {
        Self { max_rows: rng.i64(2..=10), rng, version: 0 }
    }

    /// Commits a random transaction. If `rolls_back` is set, its last statements are logged and then rolled back.
    pub fn run_transaction(&mut self, source: &mut Source, mode: RowImageMode, rolls_back: bool) {
        let statement_count = self.rng.usize(1..=3);
        let savepoint_index = rolls_back.then(|| self.rng.usize(..statement_count));
        let mut events = Vec::new();
        let mut savepoint = None;
        for statement in 0..statement_count {
            if savepoint_index == Some(statement) {
                savepoint = Some(source.latest.clone());
            }
            let table = self.rng.choice([USERS, USERS, USERS, TEAMS, POSTS]).unwrap();
            let (kind, pairs) = self.run_statement(source, table);
            if !(pairs.is_empty() || table == USERS && source.is_schema_unconfirmed) {
                cascade_to_children(source, table, &pairs);
                let images = Arc::new(Block(pairs.into_iter().flat_map(|pair| build_images(pair, mode)).collect()));
                let rows = RowChanges {
                    table: TABLES[table].clone(),
                    kind,
                    images,
                    metadata: Default::default(),
                    requires_reread: rolls_back,
                };
                events.push(Box::new(move || Change::Rows(rows.clone())) as Event);
            }
        }
        if let Some(savepoint) = savepoint {
            source.latest = savepoint;
        }
        source.commit(events);
    }

    /// Commits a change that has no row events: a TRUNCATE, or a statement that is logged as text.
    pub fn run_unlogged_change(&mut self, source: &mut Source) {
        let table = self.rng.usize(..TABLES.len());
        if self.rng.bool() {
            source.latest[table].clear();
        } else {
            let (_, pairs) = self.run_statement(source, table);
            cascade_to_children(source, table, &pairs);
        }
        source.commit(vec![Box::new(move || Change::Stale(TABLES[table].name.clone()))]);
    }

    /// Commits DDL that rewrites the rows of `users` or leaves its schema unconfirmed.
    pub fn alter_table(&mut self, source: &mut Source) {
        let is_confirmed = source.is_schema_unconfirmed || self.rng.bool();
        source.is_schema_unconfirmed = !is_confirmed;
        self.run_statement(source, USERS);
        let foreign_keys = source.foreign_keys.clone();
        source.commit(vec![Box::new(move || {
            Change::SchemaChange(vec![build_schema_change(&foreign_keys, USERS, is_confirmed)])
        })]);
    }

    fn run_statement(&mut self, source: &mut Source, table: usize) -> (ChangeKind, Vec<RowPair>) {
        use ChangeKind::{Delete, Insert, Update};
        let kind = self.rng.choice([Insert, Insert, Update, Update, Update, Update, Delete]).unwrap();
        let rows = &mut source.latest[table];
        let column_count = TABLES[table].columns.len();
        let mut pairs = Vec::new();
        for _ in 0..self.rng.usize(1..=3) {
            let random_row = self.rng.choice(rows.values());
            let old = if kind == Insert { None } else { random_row.cloned() };
            let new = match (kind, &old) {
                (Insert, _) => Some((0..column_count).map(|column| self.generate_value(table, column)).collect()),
                (_, None) => continue,
                (Update, Some(old)) => {
                    let mut new = old.clone();
                    for column in [VERSION, self.rng.usize(..column_count), self.rng.usize(..column_count)] {
                        new[column] = self.generate_value(table, column);
                    }
                    Some(new)
                }
                (Delete, _) => None,
            };
            let collides = |new: &RowValues, other: &RowValues| {
                other[ID] == new[ID] || table == USERS && new[EMAIL].is_some() && other[EMAIL] == new[EMAIL]
            };
            let mut other_rows = rows.values().filter(|row| Some(*row) != old.as_ref());
            if new.as_ref().is_some_and(|new| other_rows.any(|row| collides(new, row))) {
                continue;
            }
            rows.retain(|_, row| Some(&*row) != old.as_ref());
            rows.extend(new.iter().map(|new| (new[ID].unwrap(), new.clone())));
            pairs.push((old, new));
        }
        (kind, pairs)
    }

    fn generate_value(&mut self, table: usize, column: usize) -> Option<i64> {
        match column {
            ID => Some(self.rng.i64(..).rem_euclid(if table == TEAMS { 3 } else { self.max_rows })),
            VERSION => {
                self.version += 1;
                Some(self.version)
            }
            _ if self.rng.u8(..8) == 0 => None,
            NOTE => Some(self.rng.i64(0..1_000)),
            ACTIVE => Some((self.rng.u8(..4) > 0).into()),
            TEAM_ID => Some(self.rng.i64(0..3)),
            _ => Some(self.rng.i64(0..self.max_rows)),
        }
    }
}

fn cascade_to_children(source: &mut Source, table: usize, pairs: &[RowPair]) {
    for (old, new) in pairs {
        if let Some(old) = old {
            let new_id = new.as_ref().and_then(|new| new[ID]);
            apply_cascades(&mut source.latest, &source.foreign_keys, table, old[ID].unwrap(), new_id);
        }
    }
}

/// Builds row images as the decoder returns them: a column omitted from the new image has the old image's value.
fn build_images((old, new): RowPair, mode: RowImageMode) -> impl Iterator<Item = Image> {
    let is_in_old_image = |column| match mode {
        RowImageMode::Full | RowImageMode::PartialUpdate => true,
        RowImageMode::Minimal => column == ID,
        RowImageMode::NoBlob => column != NOTE,
    };
    let build_image =
        |values: &RowValues, is_included: &dyn Fn(usize) -> bool, is_known: &dyn Fn(usize) -> bool| Image {
            values: values.clone(),
            is_known: (0..values.len()).map(is_known).collect(),
            is_included: (0..values.len()).map(is_included).collect(),
            joins: Vec::new(),
        };
    let new_image = new.map(|new| {
        let is_changed = |column: usize| old.as_ref().is_none_or(|old| old[column] != new[column]);
        let is_partial_update =
            |column| mode == RowImageMode::PartialUpdate && column == NOTE && old.is_some() && is_changed(NOTE);
        let is_included = |column| is_changed(column) || mode != RowImageMode::Minimal && is_in_old_image(column);
        build_image(&new, &is_included, &|column| {
            (is_included(column) || is_in_old_image(column)) && !is_partial_update(column)
        })
    });
    old.map(|old| build_image(&old, &is_in_old_image, &is_in_old_image)).into_iter().chain(new_image)
}
