//! Derives a table's definition, and each column's encoding, from messages and mapping declarations.
//!
//! If a message has a schema, the table has exactly its columns. Otherwise the table has every column that was declared
//! or seen so far, and columns are never removed.

use std::{borrow::Cow, sync::Arc};

use hashbrown::HashMap;

use super::{
    DecodeError,
    declarations::{Declaration, is_same_name},
    parsed::ParsedChanges,
    raw_object::MAX_COLUMNS,
    rows::DecodedRows,
    types::{self, ParsedType},
    value::Encoding,
};
use crate::model::{ChangeKind, Column, Format, MESSAGE_ID_COLUMN, RowBlock, Table, TableName};

/// Total size of the cached schema texts above which the cache is cleared.
const MAX_SCHEMA_CACHE_BYTES: usize = 16 << 20;
const MAX_COLUMN_NAME_BYTES: usize = 256;

#[derive(Clone)]
pub struct Field {
    pub name: String,
    pub parsed_type: ParsedType,
    pub encoding: Encoding,
    pub nullable: bool,
}

impl Field {
    pub fn new(name: &str, parsed_type: ParsedType, encoding: Encoding) -> Self {
        Self { name: name.into(), parsed_type, encoding, nullable: true }
    }
}

pub type MessageSchema = Vec<Field>;

/// Caches parsed message schemas by their text, so that each is parsed once.
#[derive(Default)]
pub struct SchemaCache {
    schemas: HashMap<Box<str>, Arc<MessageSchema>>,
    text_bytes: usize,
}

impl SchemaCache {
    pub fn get(&self, text: &str) -> Option<Arc<MessageSchema>> {
        self.schemas.get(text).cloned()
    }

    pub fn get_or_parse(
        &mut self,
        text: &str,
        parse_schema: fn(&str) -> Result<MessageSchema, DecodeError>,
    ) -> Result<Arc<MessageSchema>, DecodeError> {
        if let Some(cached) = self.get(text) {
            return Ok(cached);
        }
        let message_schema = Arc::new(parse_schema(text)?);
        if self.text_bytes > MAX_SCHEMA_CACHE_BYTES {
            *self = Self::default();
        }
        self.text_bytes += text.len();
        self.schemas.insert(text.into(), message_schema.clone());
        Ok(message_schema)
    }
}

#[derive(Clone)]
pub struct TableSchema {
    pub table: Arc<Table>,
    pub fields: Vec<Field>,
    index_by_name: HashMap<String, usize>,
    /// Indexes of the columns that a mapping declares. Their names match case-insensitively.
    declared_indexes: Vec<usize>,
    message_schema: Option<Arc<MessageSchema>>,
    /// The key columns that the last message listed, and whether it was a plain row. `None` before the first message.
    message_key: Option<(Vec<String>, bool)>,
}

impl TableSchema {
    /// Builds the schema from the checkpoint and the declaration. Returns `None` if they are insufficient without a
    /// message.
    pub fn from_known_table(
        name: &TableName,
        known_table: Option<&Arc<Table>>,
        declaration: &Declaration,
        format: Format,
    ) -> Option<Self> {
        let to_field = |column: &Column| Field {
            nullable: column.nullable,
            ..Field::new(&column.name, ParsedType::new_exact(column.kind.clone()), Encoding::Inferred)
        };
        let mut fields: Vec<_> = known_table.iter().flat_map(|table| &table.columns).map(to_field).collect();
        apply_declaration(&mut fields, declaration, format);
        let key = match known_table {
            _ if !declaration.key_columns.is_empty() => declaration.key_columns.clone(),
            Some(table) => collect_key_columns(table),
            None if format == Format::Json && !fields.is_empty() => vec![MESSAGE_ID_COLUMN.into()],
            None => return None,
        };
        Self::new(name, fields, &key, declaration).ok()
    }

    /// Returns whether [`TableSchema::from_changes`] would return this schema again for `changes`.
    pub fn matches_changes(&self, changes: &ParsedChanges) -> bool {
        let has_all_columns = || {
            let mut rows = changes.rows.iter();
            rows.all(|row| {
                row.0.iter().enumerate().all(|(index, (name, _))| self.find_column_index(name, index).is_some())
            })
        };
        self.message_key
            .as_ref()
            .is_some_and(|(key, is_plain_row)| *key == changes.key_columns && *is_plain_row == changes.is_plain_row)
            && match (&self.message_schema, &changes.message_schema) {
                (Some(current), Some(received)) => Arc::ptr_eq(current, received),
                (None, None) => has_all_columns(),
                _ => false,
            }
    }

    pub fn from_changes(
        name: &TableName,
        known_schema: Option<&Self>,
        changes: &ParsedChanges,
        declaration: &Declaration,
        format: Format,
    ) -> Result<Self, DecodeError> {
        let fields = match &changes.message_schema {
            Some(message_schema) => {
                let with_declared_type = |field: &Field| Field {
                    parsed_type: declaration.find_column_type(&field.name).unwrap_or(&field.parsed_type).clone(),
                    ..field.clone()
                };
                message_schema.iter().map(with_declared_type).collect()
            }
            None => infer_fields(known_schema, changes, declaration, format)?,
        };
        let has_column = |name: &str| fields.iter().any(|field| is_same_name(&field.name, name));
        let known_key = known_schema.map(|known_schema| collect_key_columns(&known_schema.table)).unwrap_or_default();
        let key = if !declaration.key_columns.is_empty() {
            declaration.key_columns.clone()
        } else if changes.is_plain_row {
            vec![MESSAGE_ID_COLUMN.into()]
        } else if !changes.key_columns.is_empty() && changes.key_columns.iter().all(|name| has_column(name)) {
            changes.key_columns.iter().map(Cow::to_string).collect()
        } else if known_key != [MESSAGE_ID_COLUMN]
            && (changes.kind == ChangeKind::Update || known_key.iter().all(|name| has_column(name)))
        {
            // An update that omits the key columns is a partial image, so the known key still applies.
            known_key
        } else {
            Vec::new()
        };
        let message_key = Some((changes.key_columns.iter().map(Cow::to_string).collect(), changes.is_plain_row));
        Ok(Self {
            message_schema: changes.message_schema.clone(),
            message_key,
            ..Self::new(name, fields, &key, declaration)?
        })
    }

    fn new(
        name: &TableName,
        mut fields: Vec<Field>,
        key: &[String],
        declaration: &Declaration,
    ) -> Result<Self, DecodeError> {
        let message_id_index = fields.iter().position(|field| field.name == MESSAGE_ID_COLUMN);
        let is_keyed_by_message_id = key == [MESSAGE_ID_COLUMN];
        let message_id_field =
            Field::new(MESSAGE_ID_COLUMN, ParsedType::new_exact(types::build_text_type()), Encoding::MessageId);
        match message_id_index {
            Some(index) if is_keyed_by_message_id => fields[index] = message_id_field,
            None if is_keyed_by_message_id => fields.insert(0, message_id_field),
            Some(index) if fields[index].encoding == Encoding::MessageId => {
                fields.remove(index);
            }
            _ => {}
        }
        if fields.len() > MAX_COLUMNS {
            return Err(build_column_limit_error());
        }
        let find_index = |name: &String| {
            let exact_match = fields.iter().position(|field| field.name == *name);
            let index = exact_match.or_else(|| fields.iter().position(|field| is_same_name(&field.name, name)));
            index.ok_or_else(|| format!("the message is missing primary key column `{name}`"))
        };
        let key = key.iter().map(find_index).collect::<Result<Vec<_>, _>>()?;
        let declared_indexes = declaration.columns.iter().filter_map(|(name, _)| find_index(name).ok()).collect();
        let to_column = |(index, field): (usize, &Field)| Column {
            name: field.name.clone(),
            kind: field.parsed_type.kind.clone(),
            nullable: field.nullable && !key.contains(&index),
            generated: None,
            style: None,
            limits: None,
        };
        let columns = fields.iter().enumerate().map(to_column).collect();
        let keys = if key.is_empty() { Vec::new() } else { vec![key.clone()] };
        let table =
            Table { name: name.clone(), columns, key, unique_keys: keys.clone(), indexes: keys, ..Table::default() };
        let index_by_name: HashMap<_, _> =
            fields.iter().enumerate().map(|(index, field)| (field.name.clone(), index)).collect();
        if index_by_name.len() < fields.len() {
            return Err("the message's schema has a duplicate column name".into());
        }
        Ok(Self {
            table: Arc::new(table),
            fields,
            index_by_name,
            declared_indexes,
            message_schema: None,
            message_key: None,
        })
    }

    /// Returns the index of the column `name`. `index_hint` is checked first, which avoids a hash lookup.
    pub fn find_column_index(&self, name: &str, index_hint: usize) -> Option<usize> {
        if self.fields.get(index_hint).is_some_and(|field| field.name == name) {
            return Some(index_hint);
        }
        let find_declared =
            || self.declared_indexes.iter().find(|&&index| is_same_name(&self.fields[index].name, name));
        self.index_by_name.get(name).or_else(find_declared).copied()
    }

    /// Returns a copy whose inferred types are widened to fit `rows`, or `None` if no type needs to change.
    pub fn widen_types(&self, rows: &DecodedRows) -> Option<Self> {
        let mut schema = Cow::Borrowed(self);
        for (index, _) in self.fields.iter().enumerate().filter(|(_, field)| field.encoding == Encoding::Inferred) {
            for value in (0..rows.image_count()).filter_map(|image| rows.value(image, index).ok()) {
                if let Some(kind) = types::widen_type(&schema.fields[index].parsed_type.kind, &value) {
                    let schema = schema.to_mut();
                    Arc::make_mut(&mut schema.table).columns[index].kind = kind.clone();
                    schema.fields[index].parsed_type.kind = kind;
                }
            }
        }
        if let Cow::Owned(schema) = schema { Some(schema) } else { None }
    }
}

fn build_column_limit_error() -> DecodeError {
    format!("the table would have more than {MAX_COLUMNS} columns")
}

fn collect_key_columns(table: &Table) -> Vec<String> {
    table.key.iter().filter_map(|&column| Some(table.columns.get(column)?.name.clone())).collect()
}

/// Applies the declared types to `fields`, and appends the declared columns that are missing.
fn apply_declaration(fields: &mut Vec<Field>, declaration: &Declaration, format: Format) {
    let encoding = match format {
        Format::Debezium => Encoding::DebeziumDefault,
        Format::Canal => Encoding::Canal,
        Format::Json | Format::Maxwell => Encoding::Plain,
    };
    for (name, parsed_type) in &declaration.columns {
        match fields.iter_mut().find(|field| is_same_name(&field.name, name)) {
            Some(field) => {
                field.parsed_type = parsed_type.clone();
                field.encoding = encoding;
            }
            None => fields.push(Field::new(name, parsed_type.clone(), encoding)),
        }
    }
}

/// Returns the columns for a message without a schema: the known and declared columns, plus the new ones in `changes`.
fn infer_fields(
    known_schema: Option<&TableSchema>,
    changes: &ParsedChanges,
    declaration: &Declaration,
    format: Format,
) -> Result<Vec<Field>, DecodeError> {
    let mut fields = match known_schema {
        Some(known_schema) if format != Format::Debezium => known_schema.fields.clone(),
        _ => Vec::new(),
    };
    let is_keyed_by_message_id =
        known_schema.is_some_and(|known_schema| collect_key_columns(&known_schema.table) == [MESSAGE_ID_COLUMN]);
    for field in &mut fields {
        field.nullable = true;
        if is_keyed_by_message_id && field.name == MESSAGE_ID_COLUMN {
            field.encoding = Encoding::MessageId;
        }
    }
    apply_declaration(&mut fields, declaration, format);
    let mut names: hashbrown::HashSet<_> = fields.iter().map(|field| field.name.clone()).collect();
    for (name, _) in changes.rows.iter().flat_map(|row| &row.0) {
        if names.contains(&**name) || declaration.find_column_type(name).is_some() {
            continue;
        }
        if name.len() > MAX_COLUMN_NAME_BYTES {
            return Err(format!("a column's name is longer than {MAX_COLUMN_NAME_BYTES} bytes"));
        }
        if format == Format::Debezium {
            return Err(format!(
                "the message has no schema, so the type of `{name}` is not known; \
                 declare every column in the mapping's `columns`, or configure Debezium to include schemas"
            ));
        }
        if fields.len() == MAX_COLUMNS {
            return Err(build_column_limit_error());
        }
        names.insert(name.to_string());
        fields.push(Field::new(name, ParsedType::new_exact(types::build_unknown_type()), Encoding::Inferred));
    }
    Ok(fields)
}
