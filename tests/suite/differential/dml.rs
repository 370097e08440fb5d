//! Generates statements that change rows.

use super::{
    catalog::{Column, Table},
    schema::{Generator, quote, quote_list},
};

impl Generator {
    /// Generates one statement or one transaction.
    pub fn generate_dml(&mut self) -> Vec<String> {
        let template: &[&str] = match self.rng.u8(..24) {
            0..2 => &["BEGIN", "?", "?", "?", "COMMIT"],
            2 => &["BEGIN", "?", "SAVEPOINT s", "?", "ROLLBACK TO s", "?", "COMMIT"],
            3 if self.rng.bool() => &["BEGIN", "?", "?", "ROLLBACK"],
            3 if self.rng.bool() => &["XA START 'x'", "?", "?", "XA END 'x'", "XA PREPARE 'x'", "XA COMMIT 'x'"],
            3 => &["XA START 'x'", "?", "XA END 'x'", "XA PREPARE 'x'", "XA ROLLBACK 'x'"],
            _ => &["?"],
        };
        template.iter().map(|&line| if line == "?" { self.generate_write() } else { line.into() }).collect()
    }

    fn generate_write(&mut self) -> String {
        let table = self.choose_table();
        if table.columns.is_empty() {
            return "DO 0".into();
        }
        let name = quote(&table.name);
        let id = quote(self.roles.id());
        match self.rng.u8(..16) {
            0..4 => self.generate_insert("INSERT IGNORE", &table, 4),
            4 => self.generate_insert("REPLACE", &table, 1),
            5 => {
                let insert = self.generate_insert("INSERT IGNORE", &table, 2);
                format!("{insert} ON DUPLICATE KEY UPDATE {}", self.generate_assignment(&table))
            }
            6..12 => {
                let assignments: Vec<_> = (0..self.rng.u8(1..3)).map(|_| self.generate_assignment(&table)).collect();
                format!("UPDATE IGNORE {name} SET {} {}", assignments.join(", "), self.generate_row_selection(&table))
            }
            12 => {
                let other = quote(&self.choose_table().name);
                let amount = quote(&self.roles.amount);
                format!("UPDATE IGNORE {name} a JOIN {other} b USING ({id}) SET a.{amount} = b.{amount} + 1")
            }
            13 => {
                let id_column = table.find_column(self.roles.id()).unwrap();
                let literal = self.generate_literal(id_column);
                format!("UPDATE IGNORE {name} SET {id} = {literal} {}", self.generate_row_selection(&table))
            }
            _ => format!("DELETE FROM {name} {}", self.generate_row_selection(&table)),
        }
    }

    pub fn generate_insert(&mut self, verb: &str, table: &Table, row_count: u8) -> String {
        let columns = list_stored_columns(table);
        let mut generate_row = |_| {
            let values: Vec<_> = columns.iter().map(|column| self.generate_value(table, column)).collect();
            format!("({})", values.join(", "))
        };
        let rows: Vec<_> = (0..row_count).map(&mut generate_row).collect();
        let names = quote_list(columns.iter().map(|column| &column.name));
        format!("{verb} INTO {} ({names}) VALUES {}", quote(&table.name), rows.join(", "))
    }

    fn generate_assignment(&mut self, table: &Table) -> String {
        let column = self.choose(&list_stored_columns(table));
        format!("{} = {}", quote(&column.name), self.generate_value(table, column))
    }

    /// Generates a literal, or for a foreign key a subquery that returns the key of an existing parent.
    fn generate_value(&mut self, table: &Table, column: &Column) -> String {
        match table.foreign_keys.iter().find(|foreign_key| foreign_key.column == column.name) {
            Some(foreign_key) if !self.is_one_in(4) => format!(
                "(SELECT k FROM (SELECT {} AS k FROM {} ORDER BY 1 LIMIT {}, 1) AS p)",
                quote(&foreign_key.parent_column),
                quote(&foreign_key.parent_table),
                self.rng.u8(..6)
            ),
            _ => self.generate_literal(column),
        }
    }

    /// Generates the clauses that select one or two of the table's rows.
    fn generate_row_selection(&mut self, table: &Table) -> String {
        let salt = self.rng.u16(..);
        let key = quote_list(self.roles.primary_key.iter().filter(|name| table.find_column(name).is_some()));
        format!("ORDER BY CRC32(CONCAT({salt}, {key}, {salt})) % 97, {key} LIMIT {}", self.choose(&[1, 1, 2]))
    }
}

pub fn list_stored_columns(table: &Table) -> Vec<&Column> {
    table.columns.iter().filter(|column| !column.is_generated).collect()
}
