//! Parses the row source of a mapping, which is a table or a query.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    TableRef,
    reader::{Item, Section},
};
use crate::{
    error::Error,
    mapping::Output,
    model::{Catalog, Datum, DeclaredTable, Query, TableName, TablePattern},
    util::{Schedule, find_closest_match},
};

/// The pseudo-database of query results. Each result table is named after its mapping.
const QUERY_DATABASE: &str = "(query)";

pub fn read_root_table(section: &mut Section, mapping: &str) -> Option<TableRef> {
    let key = section.take("primary_key");
    let primary_key: Vec<_> =
        key.iter().flat_map(Item::iter_elements).filter_map(|item| Some(item.read_name()?.text)).collect();
    let Some(sql) = section.take("query") else {
        let read_column_type = |item: Item| Some((item.read_key_name()?.text, item.read_string()?.trim().to_owned()));
        let columns = section.take("columns");
        let declaration_location = key.as_ref().or(columns.as_ref()).map(|item| item.key_span.to_location());
        let columns = columns.iter().flat_map(Item::read_entries).flatten().filter_map(read_column_type).collect();
        let table = TableRef::read(section)?;
        let build_declaration =
            |location| DeclaredTable { table: table.to_pattern(), primary_key, columns, query: None, location };
        return Some(TableRef { declared_table: declaration_location.map(build_declaration).map(Arc::new), ..table });
    };

    if let Some(table) = section.take_unlisted("table") {
        table.report_error::<()>("a mapping has a `table` or a `query`, not both", "remove one of them");
    }
    for join in ["lookup", "embed"].map(|key| section.take_unlisted(key)).into_iter().flatten() {
        join.report_error::<()>(format!("a query has no `{}`", join.key), "write the join into the query");
    }
    if primary_key.is_empty() {
        sql.report_error::<()>(
            "a query needs a `primary_key`",
            r#"list the columns that uniquely identify a row: primary_key = ["id"]"#,
        );
    }
    let read_param = |item: Item| {
        let name = item.read_key_name()?;
        if !sql.read_string()?.contains(&format!(":{name}")) {
            let message = format!("the param `{name}` has no effect, because the query has no `:{name}`");
            return item.reader.report_error(&name.span, message, "remove it, or use it in the query");
        }
        Some((name.text, read_param_value(&item)?))
    };
    let params = section.take("params").iter().flat_map(Item::read_entries).flatten().filter_map(read_param).collect();
    let schedule = section.take("schedule").and_then(|item| match Schedule::parse(item.read_string()?) {
        Ok(schedule) => Some(schedule),
        Err(reason) => item.report_error(format!("`schedule` is not valid: {reason}"), Schedule::HELP),
    });
    let query = Some(Query { sql: sql.read_string()?.trim().trim_end_matches(';').to_owned(), params, schedule });
    let name = TableName::new(QUERY_DATABASE, mapping.replace('*', "_"));
    let table = TablePattern(name.clone());
    let declared_table =
        DeclaredTable { table, primary_key, columns: Vec::new(), query, location: sql.span.to_location() };
    Some(TableRef { name, declared_table: Some(Arc::new(declared_table)), uses_default_database: true, span: sql.span })
}

/// Returns the value of a query parameter. A `--param` override takes precedence over the value of `item`.
fn read_param_value(item: &Item) -> Option<Datum> {
    match (item.reader.params.get(item.key), item.as_integer()) {
        (Some(override_value), Some(_)) => override_value.trim().parse().map(Datum::Int).ok().or_else(|| {
            let message = format!("--param {} must be an integer, like its value in `params`", item.key);
            item.report_error(message, format!("pass --param {}=<integer>", item.key))
        }),
        (Some(override_value), None) => Some(Datum::Text(override_value.clone())),
        (None, number) => number.map(Datum::Int).or_else(|| item.read_scalar().map(Datum::Text)),
    }
}

/// Returns an error for the first key of `params` that no query in `outputs` declares.
pub fn find_unknown_param(outputs: &[Arc<Output>], params: &BTreeMap<String, String>) -> Option<Error> {
    let iter_declared_names =
        || outputs.iter().filter_map(|output| output.query()).flat_map(|query| query.params.keys());
    let unknown_name = params.keys().find(|name| iter_declared_names().all(|declared_name| declared_name != *name))?;
    let help = find_closest_match(unknown_name, iter_declared_names().map(String::as_str))
        .map(|name| format!("did you mean `{name}`?"));
    let error = Error::configuration(format!("no query has a param `{unknown_name}`"));
    Some(error.with_help(help.unwrap_or_else(|| "--param replaces a value in a mapping's `params`".into())))
}

impl Output {
    /// Returns whether `catalog` contains a table that matches the output's root table.
    pub fn is_in_catalog(&self, catalog: &Catalog) -> bool {
        catalog.contains_key(&self.table.0) || catalog.keys().any(|name| self.table.matches(name))
    }

    pub fn has_joins(&self) -> bool {
        !self.spec.projection.joins.is_empty()
    }

    pub fn declared_table(&self) -> Option<&Arc<DeclaredTable>> {
        self.spec.table.declared_table.as_ref()
    }

    pub fn query(&self) -> Option<&Query> {
        self.declared_table()?.query.as_ref()
    }
}
