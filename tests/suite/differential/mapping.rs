//! Generates mappings, and formats them as mapping files.

use toml::{Table as TomlTable, Value as Toml};

use super::schema::{Generator, quote};

const MAPPING_COUNT: usize = 5;

/// A mapping with one Redis output and one MongoDB output, which are both named after it.
pub struct Mapping {
    pub name: String,
    pub key_columns: Vec<String>,
    pub is_hash: bool,
    pub projection: Projection,
}

/// The rows and fields of a mapping or a join.
pub struct Projection {
    pub table: String,
    /// `None` includes every column.
    pub include: Option<Vec<String>>,
    /// A condition that is valid both in SQL and in a mapping.
    pub filter: Option<String>,
    pub joins: Vec<Join>,
}

pub struct Join {
    pub name: String,
    pub kind: JoinKind,
    /// Pairs of a joined column and a parent's column.
    pub on: Vec<(String, String)>,
    pub projection: Projection,
}

pub enum JoinKind {
    Lookup,
    /// A lookup that must find a row for its parent to pass the filter.
    RequiredLookup,
    Embed,
    /// An embed of the `limit` rows with the highest values in `column`.
    Top {
        column: String,
        limit: usize,
    },
    Count,
}

pub fn generate_mappings(generator: &mut Generator) -> Vec<Mapping> {
    let generate_mapping = |index| {
        let projection = generate_projection(generator, 0);
        let mut key_columns = generator.roles.primary_key.clone();
        if generator.is_one_in(3) {
            generator.unique_code_tables.insert(projection.table.clone());
            key_columns = vec![generator.roles.code.clone()];
        }
        Mapping { name: format!("m{index}"), key_columns, is_hash: generator.rng.bool(), projection }
    };
    (0..MAPPING_COUNT).map(generate_mapping).collect()
}

fn generate_projection(generator: &mut Generator, depth: usize) -> Projection {
    let roles = generator.roles.clone();
    let table = generator.choose(&generator.table_names.clone());
    // An `include` list makes most DDL irrelevant to the output, which must then stay right without a reload.
    let mut include = roles.primary_key.clone();
    include.extend([&roles.parent, &roles.state, &roles.amount].into_iter().filter(|_| generator.rng.bool()).cloned());
    let filters = [
        format!("{} <> 'north'", quote(&roles.state)),
        format!("{} IN ('SOUTH', 'ss', '01') OR {} > 1", quote(&roles.state), quote(&roles.amount)),
        format!("{} NOT LIKE 'n%'", quote(&roles.state)),
        format!("{} >= 0", quote(&roles.amount)),
        format!("NOT ({} <=> NULL)", quote(&roles.parent)),
    ];
    let filter = generator.is_one_in(3).then(|| generator.choose(&filters));
    let join_count = match depth {
        0 => generator.choose(&[0, 0, 1, 1, 2]),
        1 => generator.choose(&[0, 0, 0, 1]),
        _ => 0,
    };
    let joins = (0..join_count).map(|index| generate_join(generator, format!("j{index}"), depth + 1)).collect();
    Projection { table, include: generator.rng.bool().then_some(include), filter, joins }
}

fn generate_join(generator: &mut Generator, name: String, depth: usize) -> Join {
    let roles = generator.roles.clone();
    let mut projection = generate_projection(generator, depth);
    let kind = match generator.rng.u8(..8) {
        0..3 => JoinKind::Lookup,
        3 => JoinKind::RequiredLookup,
        4 | 5 => JoinKind::Embed,
        6 => JoinKind::Top { column: roles.amount.clone(), limit: 2 },
        _ => JoinKind::Count,
    };
    if matches!(kind, JoinKind::Count) {
        projection.include = None;
        projection.joins.clear();
    }
    let unique_column = generator.choose(&[roles.id(), &roles.code]).clone();
    let other_column = generator.choose(&[&roles.link, &roles.parent]).clone();
    let mut on = Vec::new();
    if unique_column == *roles.id() {
        on.extend(roles.primary_key[1..].iter().map(|column| (column.clone(), column.clone())));
    }
    if matches!(kind, JoinKind::Lookup | JoinKind::RequiredLookup) {
        if unique_column == roles.code {
            generator.unique_code_tables.insert(projection.table.clone());
        }
        on.push((unique_column, other_column));
    } else {
        on.push((other_column, unique_column));
    }
    Join { name, kind, on, projection }
}

impl Mapping {
    pub fn to_toml(&self) -> String {
        let placeholders: String = self.key_columns.iter().map(|column| format!(":{{{}}}", quote(column))).collect();
        let mut redis = TomlTable::new();
        redis.insert("type".into(), if self.is_hash { "hash" } else { "json" }.into());
        redis.insert("key".into(), format!("{}{placeholders}", self.name).into());
        let mut mongo = TomlTable::new();
        mongo.insert("collection".into(), self.name.as_str().into());
        if let [column] = &self.key_columns[..] {
            mongo.insert("id".into(), quote(column).into());
        }
        let lines: String = self.projection.to_toml().iter().map(|(key, value)| format!("{key} = {value}\n")).collect();
        format!("{lines}[[redis]]\n{redis}[[mongo]]\n{mongo}")
    }
}

impl Projection {
    fn to_toml(&self) -> TomlTable {
        let mut settings = TomlTable::new();
        settings.insert("table".into(), quote(&self.table).into());
        if let Some(include) = &self.include {
            settings.insert("include".into(), include.clone().into());
        }
        let mut conditions: Vec<_> = self.filter.iter().map(|filter| format!("({filter})")).collect();
        for join in &self.joins {
            if matches!(join.kind, JoinKind::RequiredLookup) {
                conditions.push(format!("NOT ({}.{} <=> NULL)", join.name, quote(&join.on[0].0)));
            }
            let is_lookup = matches!(join.kind, JoinKind::Lookup | JoinKind::RequiredLookup);
            let section = settings.entry(if is_lookup { "lookup" } else { "embed" }).or_insert(TomlTable::new().into());
            section.as_table_mut().unwrap().insert(join.name.clone(), join.to_toml().into());
        }
        if !conditions.is_empty() {
            settings.insert("filter".into(), conditions.join(" AND ").into());
        }
        settings
    }
}

impl Join {
    fn to_toml(&self) -> TomlTable {
        let mut settings = self.projection.to_toml();
        let on = self.on.iter().map(|(joined, parent)| (joined.clone(), Toml::from(parent.as_str())));
        settings.insert("on".into(), TomlTable::from_iter(on).into());
        match &self.kind {
            JoinKind::Top { column, limit } => {
                settings.insert("order_by".into(), format!("{} DESC", quote(column)).into());
                settings.insert("limit".into(), Toml::Integer(*limit as i64));
            }
            JoinKind::Count => drop(settings.insert("aggregate".into(), "count(*)".into())),
            JoinKind::Lookup | JoinKind::RequiredLookup | JoinKind::Embed => {}
        }
        settings
    }
}
