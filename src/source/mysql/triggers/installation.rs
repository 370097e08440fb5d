//! Reads which of a deployment's status tables and triggers exist, and determines what they capture.

use std::collections::BTreeMap;

use mysql_async::{Conn, prelude::Queryable};
use serde::{Deserialize, Serialize};

use super::{
    captured_row::{contains_fragment, format_string_literal, is_captured_by},
    ddl::{TRIGGER_EVENTS, TriggerEvent},
    names::{MIGRATED_SUFFIX, ObjectNames, build_status_table_prefix, derive_trigger_id, get_status_table_hash},
};
use crate::{
    error::Result,
    model::{Table, TableName},
    source::mysql::select::quote_table,
};

pub struct InstalledTrigger {
    pub name: TableName,
    pub table: TableName,
    pub event: String,
    body: String,
    creation_time: String,
    /// Whether the trigger has format 1, and therefore writes to the base table.
    writes_to_base_table: bool,
}

impl InstalledTrigger {
    pub fn id(&self) -> String {
        derive_trigger_id(&self.creation_time)
    }
}

/// The objects of one deployment that are visible to the account.
pub struct Installation {
    pub names: ObjectNames,
    pub has_base_table: bool,
    /// The status tables of format 2, each with a text that changes if the table is replaced.
    pub status_tables: BTreeMap<TableName, String>,
    /// The triggers of each table, oldest first.
    triggers: BTreeMap<TableName, Vec<InstalledTrigger>>,
}

/// The triggers and the status table that together record every change of one table.
pub struct Capture<'a> {
    pub status_table: TableName,
    /// The newest trigger for each of `TRIGGER_EVENTS`.
    pub triggers: [&'a InstalledTrigger; 3],
}

/// Identifies a `Capture`, so that a later one can be shown to have followed it without a gap. It is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CaptureId {
    trigger_ids: [String; 3],
    /// The last part of each trigger's name, which is the id of the trigger that it replaced, if there was one.
    name_suffixes: [String; 3],
    /// `None` for the base table.
    status_table_id: Option<String>,
}

impl CaptureId {
    /// Parses the `provenance` of a table definition of format 1: a date and a time for each trigger.
    pub fn from_provenance(provenance: &str) -> Option<Self> {
        let words: Vec<_> = provenance.split(' ').collect();
        let trigger_ids: Vec<_> = words.chunks(2).map(|words| derive_trigger_id(&words.join(" "))).collect();
        Some(Self {
            trigger_ids: trigger_ids.try_into().ok()?,
            name_suffixes: Default::default(),
            status_table_id: None,
        })
    }

    /// Returns whether every change was recorded from the time of `previous` until that of `self`.
    pub fn continues(&self, previous: &Self) -> bool {
        let has_same_status_table = match (&previous.status_table_id, &self.status_table_id) {
            (None, Some(id)) => id.ends_with(MIGRATED_SUFFIX),
            (previous_id, id) => previous_id == id,
        };
        let continues_trigger =
            |(index, id): (usize, &String)| self.trigger_ids[index] == *id || self.name_suffixes[index] == *id;
        has_same_status_table && previous.trigger_ids.iter().enumerate().all(continues_trigger)
    }
}

impl Capture<'_> {
    /// Returns whether all triggers capture `column` of `table` correctly.
    pub fn includes_column(&self, table: &Table, column: usize) -> bool {
        self.triggers.iter().zip(&TRIGGER_EVENTS).all(|(trigger, event)| {
            event.images.iter().all(|image| is_captured_by(&trigger.body, image, &table.columns[column]))
        })
    }
}

impl Installation {
    pub async fn fetch(conn: &mut Conn, names: &ObjectNames) -> Result<Self> {
        // A migration drops the old triggers after it has created the status tables, so the triggers are read first.
        let triggers = fetch_triggers(conn, names).await?;
        let mut installation =
            Self { names: names.clone(), has_base_table: false, status_tables: BTreeMap::new(), triggers };

        const TABLES_SQL: &str = "SELECT table_name, table_comment, CAST(IFNULL(create_time, '') AS CHAR) \
            FROM information_schema.tables WHERE table_schema = ? AND (table_name = ? OR table_name LIKE ?)";
        let TableName { database, table: base_name } = &names.base_table;
        let name_pattern = format!("{}%", build_status_table_prefix(base_name).replace('\\', "_"));
        let tables: Vec<(String, String, String)> = conn.exec(TABLES_SQL, (database, base_name, name_pattern)).await?;
        for (table, comment, creation_time) in tables {
            let name = TableName::new(database, table);
            if names.owns_status_table(&name, &comment)? {
                installation.status_tables.insert(name, format!("{creation_time} {comment}"));
            } else if name.table.eq_ignore_ascii_case(base_name) {
                names.check_base_comment(&comment)?;
                installation.has_base_table = true;
            }
        }
        Ok(installation)
    }

    pub fn iter_triggers(&self) -> impl Iterator<Item = &InstalledTrigger> {
        self.triggers.values().flatten()
    }

    pub fn get_table_triggers(&self, table: &TableName) -> &[InstalledTrigger] {
        self.triggers.get(table).map(Vec::as_slice).unwrap_or_default()
    }

    /// Returns all status tables that may contain rows, the base table last.
    pub fn list_polled_tables(&self) -> Vec<TableName> {
        let base_table = self.has_base_table.then_some(&self.names.base_table);
        self.status_tables.keys().chain(base_table).cloned().collect()
    }

    /// Returns what records the changes of `table`, whose status table has `engine`. A trigger that has moved to
    /// `table` with a rename does not count, because it records its changes as those of another table.
    pub fn find_capture(&self, table: &TableName, engine: &str) -> Option<Capture<'_>> {
        let status_table = self.names.name_status_table(table, engine);
        if self.status_tables.contains_key(&status_table)
            && let Some(triggers) =
                self.find_triggers(table, |trigger| trigger.body.contains(get_status_table_hash(&status_table)))
        {
            return Some(Capture { status_table, triggers });
        }
        if !self.has_base_table {
            return None;
        }
        let name_literals = [&table.database, &table.table].map(|name| format_string_literal(name));
        let triggers = self.find_triggers(table, |trigger| {
            trigger.writes_to_base_table && name_literals.iter().all(|name| contains_fragment(&trigger.body, name))
        })?;
        Some(Capture { status_table: self.names.base_table.clone(), triggers })
    }

    fn find_triggers(
        &self,
        table: &TableName,
        is_match: impl Fn(&InstalledTrigger) -> bool,
    ) -> Option<[&InstalledTrigger; 3]> {
        let find_newest = |event: &TriggerEvent| {
            self.get_table_triggers(table).iter().rfind(|trigger| trigger.event == event.name && is_match(trigger))
        };
        let [insert, update, delete] = TRIGGER_EVENTS.each_ref().map(find_newest);
        Some([insert?, update?, delete?])
    }

    pub fn identify_capture(&self, capture: &Capture) -> CaptureId {
        let get_name_suffix = |trigger: &InstalledTrigger| trigger.name.table.rsplit('_').take(1).collect::<String>();
        CaptureId {
            trigger_ids: capture.triggers.map(InstalledTrigger::id),
            name_suffixes: capture.triggers.map(get_name_suffix),
            status_table_id: self.status_tables.get(&capture.status_table).cloned(),
        }
    }

    /// Returns the creation times of all triggers.
    pub fn list_creation_times(&self) -> Vec<String> {
        self.iter_triggers().map(|trigger| trigger.creation_time.clone()).collect()
    }
}

async fn fetch_triggers(conn: &mut Conn, names: &ObjectNames) -> Result<BTreeMap<TableName, Vec<InstalledTrigger>>> {
    const TRIGGERS_SQL: &str = "SELECT trigger_schema, trigger_name, event_object_table, event_manipulation, \
        action_statement, CAST(IFNULL(created, '') AS CHAR), action_order \
        FROM information_schema.triggers WHERE trigger_name LIKE 'replicate%'";
    let mut rows: Vec<(String, String, String, String, String, String, u64)> = conn.query(TRIGGERS_SQL).await?;
    rows.sort_by_key(|(.., action_order)| *action_order);
    let base_insert = format!("INSERT INTO {} ", quote_table(&names.base_table));
    let mut triggers = BTreeMap::<_, Vec<_>>::new();
    for (database, name, table, event, body, creation_time, _) in rows {
        let writes_to_base_table = body.trim_start().starts_with(&base_insert);
        if writes_to_base_table || name.starts_with(&names.build_trigger_prefix(&event)) {
            let name = TableName::new(&database, name);
            let table = TableName::new(database, table);
            let trigger = InstalledTrigger { name, table, event, body, creation_time, writes_to_base_table };
            triggers.entry(trigger.table.clone()).or_default().push(trigger);
        }
    }
    Ok(triggers)
}
