//! Computes a mapping's entries with `SELECT`. The server evaluates every value, filter, join and sort order.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use mysql_async::{Conn, Error, Row, prelude::Queryable};

use super::{
    catalog::{Column, Table},
    mapping::{Join, JoinKind, Mapping, Projection},
    schema::{Generator, quote},
};
use crate::harness::oracle::cell::Cell;

/// The precision of a FLOAT, whose shortest digits differ from those of the double that the server widens it to.
const FLOAT_TOLERANCE: f64 = 1.2e-7;

#[derive(Clone, Debug)]
pub enum Expected {
    Cell(Cell),
    /// MariaDB's LONGTEXT, which is JSON if it has the constraint that the JSON type implies.
    TextOrJson(String),
    Object(Fields),
    Array(Vec<Expected>),
}

pub type Fields = BTreeMap<String, Expected>;

/// What a row contributes to the target.
#[derive(Clone)]
pub enum RowOutcome {
    Present(Fields),
    Filtered,
    /// The server's own result for a join depends on whether it uses an index, so either result is right.
    Indeterminate,
}

pub struct Entry {
    pub key: Vec<Cell>,
    pub outcome: RowOutcome,
}

/// A text that identifies a row within its table.
type RowId = String;
type Cells = BTreeMap<String, Cell>;

/// Reads one state of the source, which must not change meanwhile.
pub struct Oracle<'a> {
    conn: &'a mut Conn,
    generator: &'a Generator,
    rows_by_table: HashMap<String, BTreeMap<RowId, Cells>>,
}

impl<'a> Oracle<'a> {
    pub fn new(conn: &'a mut Conn, generator: &'a Generator) -> Self {
        Self { conn, generator, rows_by_table: HashMap::new() }
    }

    pub async fn fetch_entries(&mut self, mapping: &Mapping) -> Result<Vec<Entry>, String> {
        let outcomes = self.project_rows(&mapping.projection).await;
        let outcomes =
            outcomes.map_err(|error| format!("{} runs, but the server rejects it: {error}", mapping.name))?;
        let rows = &self.rows_by_table[&mapping.projection.table];
        let build_entry = |(id, outcome): (RowId, RowOutcome)| {
            let key = mapping.key_columns.iter().map(|column| rows[&id][column].clone()).collect();
            Entry { key, outcome }
        };
        let has_key = |entry: &Entry| !entry.key.iter().any(|part| matches!(part, Cell::Null));
        Ok(outcomes.into_iter().map(build_entry).filter(has_key).collect())
    }

    async fn project_rows(&mut self, projection: &Projection) -> Result<BTreeMap<RowId, RowOutcome>, Error> {
        let table = &self.generator.catalog[&projection.table];
        self.load_rows(table).await?;
        let mut passing_ids: BTreeSet<_> = self.rows_by_table[&table.name].keys().cloned().collect();
        if let Some(filter) = &projection.filter {
            let query = format!("SELECT {} FROM {} t WHERE ({filter}) + 0", self.build_row_id("t"), quote(&table.name));
            passing_ids = self.conn.query(query).await?.into_iter().collect();
        }
        let mut outcomes = BTreeMap::new();
        for (id, cells) in &self.rows_by_table[&table.name] {
            let is_included =
                |column: &&Column| projection.include.as_ref().is_none_or(|names| names.contains(&column.name));
            let build_field = |column: &Column| match &cells[&column.name] {
                Cell::Text(text) if column.data_type == "longtext" && self.generator.server.is_mariadb() => {
                    (column.name.clone(), Expected::TextOrJson(text.clone()))
                }
                cell => (column.name.clone(), Expected::Cell(cell.clone())),
            };
            let fields = table.columns.iter().filter(is_included).map(build_field).collect();
            let outcome = if passing_ids.contains(id) { RowOutcome::Present(fields) } else { RowOutcome::Filtered };
            outcomes.insert(id.clone(), outcome);
        }
        for join in &projection.joins {
            self.attach_join(table, join, &mut outcomes).await?;
        }
        Ok(outcomes)
    }

    async fn attach_join(
        &mut self,
        parent: &Table,
        join: &Join,
        outcomes: &mut BTreeMap<RowId, RowOutcome>,
    ) -> Result<(), Error> {
        let joined_outcomes = Box::pin(self.project_rows(&join.projection)).await?;
        let (pairs, indeterminate_ids) = self.fetch_join_pairs(parent, join).await?;
        for (id, outcome) in outcomes {
            let RowOutcome::Present(fields) = outcome else { continue };
            let mut is_indeterminate = indeterminate_ids.contains(id);
            let mut rows = Vec::new();
            for (_, joined_id) in pairs.iter().filter(|(parent_id, _)| parent_id == id) {
                match &joined_outcomes[joined_id] {
                    RowOutcome::Present(fields) => rows.push(Expected::Object(fields.clone())),
                    RowOutcome::Filtered => {}
                    RowOutcome::Indeterminate => is_indeterminate = true,
                }
            }
            let value = match join.kind {
                _ if is_indeterminate => {
                    *outcome = RowOutcome::Indeterminate;
                    continue;
                }
                JoinKind::RequiredLookup if rows.is_empty() => {
                    *outcome = RowOutcome::Filtered;
                    continue;
                }
                JoinKind::Lookup | JoinKind::RequiredLookup => {
                    rows.into_iter().next().unwrap_or(Expected::Cell(Cell::Null))
                }
                JoinKind::Embed => Expected::Array(rows),
                JoinKind::Top { limit, .. } => Expected::Array(rows.into_iter().take(limit).collect()),
                JoinKind::Count => Expected::Cell(Cell::Integer(rows.len() as i128, false)),
            };
            fields.insert(join.name.clone(), value);
        }
        Ok(())
    }

    /// Returns the IDs of each parent and joined row that match, in the join's order, and the IDs of the parents for
    /// which an index lookup has another result.
    async fn fetch_join_pairs(
        &mut self,
        parent: &Table,
        join: &Join,
    ) -> Result<(Vec<(RowId, RowId)>, BTreeSet<RowId>), Error> {
        let joined = &self.generator.catalog[&join.projection.table];
        let build_equality = |(joined_column, parent_column): &(String, String)| {
            build_equality(joined.find_column(joined_column).unwrap(), parent.find_column(parent_column).unwrap())
        };
        let condition = join.on.iter().map(build_equality).collect::<Vec<_>>().join(" AND ");
        let mut order: Vec<_> =
            self.generator.roles.primary_key.iter().map(|name| format!("t.{}", quote(name))).collect();
        if let JoinKind::Top { column, .. } = &join.kind {
            order.insert(0, format!("t.{} DESC", quote(column)));
        }
        let select = format!("SELECT {}, {}", self.build_row_id("p"), self.build_row_id("t"));
        let [parent_name, joined_name] = [parent, joined].map(|table| quote(&table.name));
        // Adding 0 keeps the server from using an index.
        let query = format!(
            "{select} FROM {parent_name} p, {joined_name} t WHERE ({condition}) + 0 ORDER BY {}",
            order.join(", ")
        );
        let pairs: Vec<(RowId, RowId)> = self.conn.query(query).await?;

        // The server materializes a derived table that has a limit, and indexes it for the join.
        let materialize = |table: &Table, alias: &str| {
            let columns = table.columns.iter().map(|column| quote(&column.name)).collect::<Vec<_>>().join(", ");
            format!("(SELECT {columns} FROM {} LIMIT 9999) {alias}", quote(&table.name))
        };
        let mut indeterminate_ids = BTreeSet::new();
        for tables in [
            [materialize(parent, "p"), materialize(joined, "t")],
            [materialize(joined, "t"), materialize(parent, "p")],
            [format!("{parent_name} p"), format!("{joined_name} t")],
        ] {
            let query = format!("{select} FROM {} ON {condition}", tables.join(" STRAIGHT_JOIN "));
            let indexed_pairs: Vec<(RowId, RowId)> = self.conn.query(query).await?;
            let missed_pairs = pairs.iter().filter(|pair| !indexed_pairs.contains(pair));
            indeterminate_ids.extend(missed_pairs.map(|(parent_id, _)| parent_id.clone()));
        }
        Ok((pairs, indeterminate_ids))
    }

    async fn load_rows(&mut self, table: &Table) -> Result<(), Error> {
        if self.rows_by_table.contains_key(&table.name) {
            return Ok(());
        }
        // The arithmetic removes ZEROFILL padding, and makes the server print all digits of a float.
        let build_expression = |column: &Column| match column.data_type.as_str() {
            "decimal" => format!("{} + 0", quote(&column.name)),
            "float" | "double" => format!("{} + 0e0", quote(&column.name)),
            _ => quote(&column.name),
        };
        let expressions: Vec<_> = table.columns.iter().map(build_expression).collect();
        let query =
            format!("SELECT {}, {} FROM {} t", expressions.join(", "), self.build_row_id("t"), quote(&table.name));
        let mut rows = BTreeMap::new();
        for mut row in self.conn.query::<Row, _>(query).await? {
            let result_columns = row.columns();
            let mut cells = Cells::new();
            for (index, column) in table.columns.iter().enumerate() {
                let cell = match Cell::new(&result_columns[index], row.take(index).unwrap()) {
                    Cell::Float(number, _) if column.data_type == "float" => Cell::Float(number, FLOAT_TOLERANCE),
                    cell => cell,
                };
                cells.insert(column.name.clone(), cell);
            }
            rows.insert(row.take(table.columns.len()).unwrap(), cells);
        }
        self.rows_by_table.insert(table.name.clone(), rows);
        Ok(())
    }

    fn build_row_id(&self, alias: &str) -> String {
        let build_part = |name: &String| format!("HEX(CAST({alias}.{} AS BINARY))", quote(name));
        let parts: Vec<_> = self.generator.roles.primary_key.iter().map(build_part).collect();
        format!("CONCAT_WS(':', {})", parts.join(", "))
    }
}

/// Builds `t.joined = p.parent`. Where the server rejects two collations of one character set, the joined one applies.
fn build_equality(joined: &Column, parent: &Column) -> String {
    let equality = format!("t.{} = p.{}", quote(&joined.name), quote(&parent.name));
    match (&joined.collation, &parent.collation) {
        (Some(joined), Some(parent))
            if joined != parent
                && joined.split('_').next() == parent.split('_').next()
                && joined.ends_with("_bin") == parent.ends_with("_bin") =>
        {
            format!("{equality} COLLATE {joined}")
        }
        _ => equality,
    }
}
