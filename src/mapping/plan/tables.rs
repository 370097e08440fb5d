//! Resolves the table names of a mapping against the catalog.

use std::sync::Arc;

use crate::{
    error::Error,
    mapping::parse::{Span, TableRef},
    model::{Catalog, Table, TableName},
    util::find_closest_match,
};

pub struct TableLookup<'a> {
    pub catalog: &'a Catalog,
    pub all_names: &'a [TableName],
    /// The mapping's root table.
    pub root: &'a TableRef,
    pub sends_messages: bool,
}

impl TableLookup<'_> {
    pub fn find_root_tables(&self) -> Result<Vec<Arc<Table>>, Error> {
        let pattern = self.root.to_pattern();
        if pattern.is_exact() {
            return Ok(vec![self.find_table(&pattern.0, &self.root.span)?]);
        }
        let matching_names: Vec<_> = self.catalog.keys().filter(|name| pattern.matches(name)).collect();
        if matching_names.is_empty() {
            return Err(self.build_missing_table_error(&pattern.0, &self.root.span));
        }
        matching_names.into_iter().map(|name| self.find_table(name, &self.root.span)).collect()
    }

    /// Resolves the joined `table` for the root table `shard`. A `*` in the joined name is replaced by the text that
    /// the `*` in the same part of the root pattern matches in `shard`.
    pub fn find_joined_table(&self, table: &TableRef, shard: &TableName) -> Result<Arc<Table>, Error> {
        let database = substitute_wildcard(&table.name.database, &self.root.name.database, &shard.database);
        let name = substitute_wildcard(&table.name.table, &self.root.name.table, &shard.table);
        let (Some(database), Some(name)) = (database, name) else {
            let message = format!("`{}` does not name one table for each of `{}`", table.name, self.root.name);
            let help = "a `*` here is replaced by the match of the only `*` in the same part of the mapping's `table`";
            return Err(table.span.build_error(message, help));
        };
        self.find_table(&TableName::new(database, name), &table.span)
    }

    fn find_table(&self, name: &TableName, span: &Span) -> Result<Arc<Table>, Error> {
        let table = self.catalog.get(name).ok_or_else(|| self.build_missing_table_error(name, span))?;
        if table.is_view {
            let help = "read it on a schedule, with `query` instead of `table`; or map its base tables";
            return Err(span.build_error(format!("{name} is a view, and changes to a view are not logged"), help));
        }
        if let Some(limitation) = &table.storage.limitation
            && !(self.sends_messages && limitation.allows_messages)
        {
            return Err(span.build_error(limitation.reason.as_str(), limitation.help.as_str()));
        }
        Ok(table.clone())
    }

    fn build_missing_table_error(&self, name: &TableName, span: &Span) -> Error {
        let names: Vec<_> = self.all_names.iter().chain(self.catalog.keys()).map(TableName::to_string).collect();
        let privilege_hint = "a table is also invisible to an account without SELECT on it";
        let help = match find_closest_match(&name.to_string(), names.iter().map(String::as_str)) {
            Some(closest_name) if closest_name != name.to_string() => {
                format!("did you mean `{closest_name}`? If not: {privilege_hint}")
            }
            _ => format!("check the name and its letter case; {privilege_hint}"),
        };
        span.build_error(format!("the source has no table `{name}`"), help)
    }
}

/// Replaces `*` in `pattern` by the text that the single `*` of `root_pattern` matches in `root`.
fn substitute_wildcard(pattern: &str, root_pattern: &str, root: &str) -> Option<String> {
    if pattern == root_pattern {
        return Some(root.to_owned());
    }
    if !pattern.contains('*') {
        return Some(pattern.to_owned());
    }
    let (prefix, suffix) = root_pattern.split_once('*').filter(|(_, suffix)| !suffix.contains('*'))?;
    Some(pattern.replace('*', root.strip_prefix(prefix)?.strip_suffix(suffix)?))
}
