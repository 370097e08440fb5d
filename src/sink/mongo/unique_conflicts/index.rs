//! A unique index, and the query for the documents that have a given key in it.

use bson::{Bson, Document, doc};

use crate::sink::mongo::error::ServerError;

pub struct UniqueIndex {
    name: String,
    /// The dotted paths of the indexed fields.
    pub paths: Vec<String>,
    collation: Option<Document>,
    partial_filter: Option<Document>,
    is_sparse: bool,
}

impl UniqueIndex {
    /// Parses a result of `listIndexes`. Returns `None` if the index does not enforce uniqueness.
    pub fn parse(description: &Document) -> Option<Self> {
        // Older clients store options as numbers.
        let is_set = |option| match description.get(option) {
            Some(Bson::Boolean(false) | Bson::Int32(0)) | None => false,
            Some(_) => true,
        };
        if !is_set("unique") && !is_set("prepareUnique") {
            return None;
        }
        Some(Self {
            name: description.get_str("name").ok()?.to_owned(),
            paths: description.get_document("key").ok()?.keys().cloned().collect(),
            collation: description.get_document("collation").ok().cloned(),
            partial_filter: description.get_document("partialFilterExpression").ok().cloned(),
            is_sparse: is_set("sparse"),
        })
    }

    /// Returns whether `server_error` reports a duplicate key in this index.
    pub fn is_named_in(&self, server_error: &ServerError) -> bool {
        let after_label = server_error.message.split_once(" index: ").map(|(_, text)| text);
        let after_name = after_label.and_then(|text| text.strip_prefix(&self.name));
        after_name.is_some_and(|text| text.starts_with(" dup key") || text.starts_with(" collation"))
    }

    /// Returns the options of a `find` command for the documents that share a key with `document` in this index. The
    /// stored version of `document` may be one of them.
    pub fn build_holder_query(&self, document: &Document) -> Document {
        let mut conditions = Vec::new();
        for path in &self.paths {
            let mut values = Vec::new();
            collect_values(document, path, &mut values);
            conditions.push(doc! { path: { "$in": values } });
        }
        if self.is_sparse {
            let indexed_fields: Vec<_> = self.paths.iter().map(|path| doc! { path: { "$exists": true } }).collect();
            conditions.push(doc! { "$or": indexed_fields });
        }
        conditions.extend(self.partial_filter.clone());
        let mut query = doc! { "filter": { "$and": conditions }, "limit": 2 };
        if let Some(collation) = &self.collation {
            query.insert("collation", collation.clone());
        }
        query
    }
}

/// Returns the name of the top-level field that contains the dotted `path`.
pub fn get_root_field(path: &str) -> &str {
    path.split_once('.').map_or(path, |(name, _)| name)
}

/// Appends the values that an index stores for `path`: each element of an array, and null for a missing field.
pub fn collect_values(document: &Document, path: &str, values: &mut Vec<Bson>) {
    let nested_path = path.split_once('.').map(|(_, nested_path)| nested_path);
    let elements = match document.get(get_root_field(path)) {
        Some(Bson::Array(elements)) if !elements.is_empty() => elements.as_slice(),
        Some(value) => std::slice::from_ref(value),
        None => return values.push(Bson::Null),
    };
    for element in elements {
        match (nested_path, element) {
            (None, value) => values.push(value.clone()),
            (Some(nested_path), Bson::Document(nested)) => collect_values(nested, nested_path, values),
            (Some(_), _) => values.push(Bson::Null),
        }
    }
}
