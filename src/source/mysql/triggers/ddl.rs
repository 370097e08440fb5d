//! Generates the definitions of the status tables and the triggers.
//!
//! A trigger must not fail or delay the application's write, and must leave evidence of whatever it cannot record:
//!
//! - Each table has its own status table, because `LOCK TABLES` also locks every table that a trigger writes.
//! - Ids come from `UUID_SHORT()`. With `AUTO_INCREMENT`, the default lock mode of MySQL 5.7 and MariaDB would hold a
//!   table lock until the end of each UPDATE or DELETE.
//! - If a column cannot be read, the trigger records the other columns. A row without a key causes a refresh.
//! - If the status table is missing, the trigger records nothing. The service sees that it is missing or new.
//!   Under `LOCK TABLES`, however, the server rejects the write before the trigger runs.
//!
//! Any other error, such as a full disk, fails the write, because nothing would show that a change is missing.

use std::collections::BTreeSet;

use super::{SEQUENCE_NUMBER_SQL, captured_row::build_member};
use crate::{
    model::{Column, Table, TableName},
    source::mysql::{
        error_code::{BAD_DB, NO_SUCH_TABLE},
        select::quote_table,
    },
    util::quote_identifier,
};

/// A trigger keeps the character set and the `sql_mode` of the session that created it.
pub const SESSION_SQL: &str = "SET NAMES utf8mb4, sql_mode = 'ALLOW_INVALID_DATES'";

pub struct TriggerEvent {
    pub name: &'static str,
    /// The row images that the event has.
    pub images: &'static [&'static str],
}

/// Triggers are replaced in this order.
pub const TRIGGER_EVENTS: [TriggerEvent; 3] = [
    TriggerEvent { name: "INSERT", images: &["NEW"] },
    TriggerEvent { name: "UPDATE", images: &["OLD", "NEW"] },
    TriggerEvent { name: "DELETE", images: &["OLD"] },
];

/// Builds the body of a trigger that records `columns`, unless `skip_condition` is true.
pub fn build_trigger_body(
    event: &TriggerEvent,
    columns: &[&Column],
    status_table: &TableName,
    skip_condition: Option<String>,
) -> String {
    let build_insert = |build_image: &dyn Fn(&str) -> String| {
        let [old, new] =
            ["OLD", "NEW"].map(|image| if event.images.contains(&image) { build_image(image) } else { "NULL".into() });
        let status_table = quote_table(status_table);
        format!("INSERT INTO {status_table} (id, old_row, new_row) VALUES ({SEQUENCE_NUMBER_SQL}, {old}, {new})")
    };
    // A value that exceeds `max_allowed_packet` makes a function return NULL.
    let mut full_insert = build_insert(&|image| {
        let members: Vec<_> = columns.iter().map(|column| build_member(image, column)).collect();
        format!("IFNULL(JSON_OBJECT({}), '{{}}')", members.join(", "))
    });
    if let Some(condition) = skip_condition {
        full_insert = format!("IF NOT ({condition}) THEN\n    {full_insert};\n  END IF");
    }
    let partial_insert = build_insert(&|image| format!("IFNULL({}, '{{}}')", name_variable(image)));
    let mut assignments = String::new();
    for image in event.images {
        let variable = name_variable(image);
        for column in columns {
            // A failed assignment sets its variable to NULL.
            assignments += &format!("      SET one_value = JSON_OBJECT({});\n", build_member(image, column));
            assignments += &format!("      SET {variable} = CONCAT({variable}, IFNULL(one_value, ''));\n");
        }
    }
    format!(
        "BEGIN
  DECLARE EXIT HANDLER FOR SQLEXCEPTION BEGIN
    DECLARE one_value, old_values, new_values LONGTEXT CHARSET utf8mb4 DEFAULT '{{}}';
    DECLARE EXIT HANDLER FOR {BAD_DB}, {NO_SUCH_TABLE} BEGIN END;
    BEGIN
      DECLARE CONTINUE HANDLER FOR SQLEXCEPTION BEGIN END;
{assignments}    END;
    {partial_insert};
  END;
  {full_insert};
END"
    )
}

/// Builds a condition that is true if `UPDATE IGNORE` has skipped the row, for which MariaDB still fires the trigger.
/// Only a change of an indexed column can violate a key, so any other update reads no row.
pub fn build_ignored_update_condition(table: &Table) -> Option<String> {
    if table.key.is_empty() {
        return None;
    }
    let indexed_columns: BTreeSet<_> = table.indexes.iter().chain(&table.unique_keys).flatten().collect();
    let columns = indexed_columns.into_iter().map(|index| &table.columns[*index]);
    let names: Vec<_> = columns.map(|column| quote_identifier(&column.name)).collect();
    let compare_with_old = |row: &str| {
        let comparisons: Vec<_> = names.iter().map(|name| format!("{row}.{name} <=> OLD.{name}")).collect();
        comparisons.join(" AND ")
    };
    Some(format!(
        "IF({}, FALSE, EXISTS (SELECT 1 FROM {} AS t WHERE {}))",
        compare_with_old("NEW"),
        quote_table(&table.name),
        compare_with_old("t")
    ))
}

fn name_variable(image: &str) -> String {
    format!("{}_values", image.to_lowercase())
}

pub fn build_create_trigger(name: &TableName, event: &TriggerEvent, table: &TableName, body: &str) -> String {
    format!("CREATE TRIGGER {} AFTER {} ON {} FOR EACH ROW\n{body}", quote_table(name), event.name, quote_table(table))
}

pub fn build_drop_trigger(name: &TableName) -> String {
    build_drop_quoted_trigger(&quote_table(name))
}

fn build_drop_quoted_trigger(quoted_name: &str) -> String {
    format!("DROP TRIGGER IF EXISTS {quoted_name}")
}

/// The quoted names in a statement that `build_create_trigger` returned.
pub struct PlannedTrigger<'a> {
    name: &'a str,
    status_table: &'a str,
}

impl<'a> PlannedTrigger<'a> {
    /// Returns `None` if `statement` does not create a trigger.
    pub fn parse(statement: &'a str) -> Option<Self> {
        let definition = statement.strip_prefix("CREATE TRIGGER ")?;
        let name = &definition[..=definition.find("` AFTER ")?];
        let (before_columns, _) = definition.split_once(" (id, old_row, new_row) VALUES (")?;
        let (_, status_table) = before_columns.rsplit_once("\n    INSERT INTO ")?;
        Some(Self { name, status_table })
    }

    /// Builds an INSERT that needs the same privilege as the trigger. It must be prepared, but not executed.
    pub fn build_privilege_probe(&self) -> String {
        format!("INSERT INTO {} (id, old_row, new_row) VALUES (0, NULL, NULL)", self.status_table)
    }

    pub fn is_status_table_created_by(&self, statement: &str) -> bool {
        statement.starts_with(&format!("CREATE TABLE IF NOT EXISTS {} (", self.status_table))
    }

    pub fn build_drop(&self) -> String {
        build_drop_quoted_trigger(self.name)
    }
}

pub fn build_create_status_table(name: &TableName, engine: &str, comment: &str) -> String {
    format!(
        "CREATE TABLE IF NOT EXISTS {} (\n  id BIGINT UNSIGNED PRIMARY KEY,\n  old_row LONGTEXT,\n  new_row LONGTEXT\n\
         ) ENGINE = {engine} CHARSET = utf8mb4 COMMENT = '{comment}'",
        quote_table(name)
    )
}

pub fn build_create_base_table(name: &TableName, comment: &str) -> String {
    format!(
        "CREATE TABLE IF NOT EXISTS {} (\n  id BIGINT UNSIGNED AUTO_INCREMENT PRIMARY KEY,\n  \
         db VARCHAR(64) NOT NULL,\n  tbl VARCHAR(64) NOT NULL,\n  old_row LONGTEXT,\n  new_row LONGTEXT\n\
         ) ENGINE = InnoDB CHARSET = utf8mb4 COMMENT = '{comment}'",
        quote_table(name)
    )
}

pub fn build_drop_table(name: &TableName) -> String {
    format!("DROP TABLE {}", quote_table(name))
}
