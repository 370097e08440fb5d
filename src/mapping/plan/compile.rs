//! Compiles an output for each of its shards, then derives what the shards share: key patterns, scope and fingerprint.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
};

use xxhash_rust::xxh3::xxh3_64;

use super::{
    Body, EntryKey, Plan, TablePlan,
    fields::is_valid_mongo_field_name,
    key::{CompiledTemplate, KeyPattern},
    message::{MessageRenderer, is_constant},
    node::{Field, Node, ValueSource},
    resolver::{CompileContext, Resolver, is_comparable},
    tables::TableLookup,
    unique,
};
use crate::{
    error::Error,
    mapping::{
        Output,
        parse::{Address, Case, OutputSpec, Template, ValueExpression},
    },
    model::{
        Catalog, ColumnType, Destination, EntryFormat, Scope, Table, TableName, ValueEncoding,
        collation::CollationRegistry,
    },
    util::suggest_name,
};

/// The plan of one shard, and the intermediate results that are needed to finalize it.
struct ShardPlan {
    /// For a templated key, `plan.entry_key` is a placeholder until all shards are compiled.
    plan: TablePlan,
    /// The placeholder nodes of the key template and of the member template.
    placeholders: [Vec<Node>; 2],
    signature: u64,
    warnings: Vec<Error>,
}

impl Plan {
    pub(in crate::mapping) fn compile(
        output: &Output,
        catalog: &Catalog,
        all_names: &[TableName],
        collations: &CollationRegistry,
    ) -> Result<Self, Error> {
        let spec = &output.spec;
        let sends_messages = spec.layout.entry_format.sends_messages();
        let tables = TableLookup { catalog, all_names, root: &spec.table, sends_messages };
        let mut shard_plans: Vec<_> = tables
            .find_root_tables()?
            .into_iter()
            .map(|root| compile_shard(output, &tables, root, collations))
            .collect::<Result<_, _>>()?;
        let mut entry_format = spec.layout.entry_format.clone();
        let mut escapes = Vec::new();
        let scope = match &spec.layout.address {
            Address::Document { database, collection, .. } => {
                finalize_document_format(&mut entry_format, &shard_plans, spec)?;
                Scope::Collection { database: database.clone(), name: collection.clone() }
            }
            Address::Key { key, member } => {
                let compile_pattern = |template, template_index: usize| {
                    KeyPattern::new(
                        template,
                        spec,
                        shard_plans.iter().map(|shard_plan| &*shard_plan.placeholders[template_index]),
                    )
                    .map(Arc::new)
                };
                let key_pattern = compile_pattern(key, 0)?;
                let member_pattern = member.as_ref().map(|template| compile_pattern(template, 1)).transpose()?;
                escapes = [&key_pattern]
                    .into_iter()
                    .chain(&member_pattern)
                    .flat_map(|pattern| pattern.list_escaped_separators())
                    .collect();
                let is_glob = entry_format.has_glob_keys();
                for shard_plan in &mut shard_plans {
                    let [key, member] = std::mem::take(&mut shard_plan.placeholders);
                    let member =
                        member_pattern.clone().map(|pattern| CompiledTemplate { pattern, nodes: member, is_glob });
                    shard_plan.plan.entry_key = EntryKey::Template(
                        CompiledTemplate { pattern: key_pattern.clone(), nodes: key, is_glob },
                        member,
                    );
                }
                key_pattern.build_scope(key, &entry_format)?
            }
        };
        let signatures: BTreeSet<u64> = shard_plans.iter().map(|shard_plan| shard_plan.signature).collect();
        let fingerprint_inputs = serde_json::json!([output.config_hash, signatures, escapes]);
        let mut seen_messages = HashSet::new();
        let warnings = shard_plans
            .iter()
            .flat_map(|shard_plan| &shard_plan.warnings)
            .filter(|warning| seen_messages.insert(&warning.message));
        Ok(Self {
            destination: Arc::new(Destination { format: entry_format, scope, ttl: spec.layout.ttl }),
            fingerprint: xxh3_64(fingerprint_inputs.to_string().as_bytes()),
            warnings: warnings.cloned().collect(),
            roots: shard_plans.into_iter().map(|shard_plan| Arc::new(shard_plan.plan)).collect(),
        })
    }
}

fn compile_shard(
    output: &Output,
    tables: &TableLookup,
    table: Arc<Table>,
    collations: &CollationRegistry,
) -> Result<ShardPlan, Error> {
    let spec = &output.spec;
    let is_bson = spec.layout.entry_format.value_encoding() == ValueEncoding::Bson;
    let context = CompileContext::new(tables, &table, collations, is_bson);
    let mut resolver = Resolver::new(&context, table.clone(), &spec.projection, Case::Keep)?;
    if spec.layout.entry_format.owns_entries() || output.warm {
        unique::require_key(&table, spec)?;
    }

    let mut placeholders = [Vec::new(), Vec::new()];
    let mut id = Vec::new();
    match &spec.layout.address {
        Address::Key { key, member } => {
            for (nodes, template) in placeholders.iter_mut().zip([Some(key), member.as_ref()]) {
                let expressions = template.into_iter().flat_map(Template::iter_expressions);
                *nodes = expressions
                    .map(|expression| resolver.compile_key_expression(expression))
                    .collect::<Result<_, _>>()?;
            }
        }
        Address::Document { id: expressions, .. } => id = compile_id_parts(&mut resolver, expressions, spec)?,
    }
    let mut key_conditions = Vec::new();
    if spec.layout.entry_format.owns_entries() && !spec.assume_unique {
        // The uniqueness check uses a separate context, so that it does not affect the output's fingerprint.
        let context = CompileContext::new(tables, &table, collations, is_bson);
        key_conditions =
            unique::require_coverage(&mut Resolver::new(&context, table.clone(), &spec.projection, Case::Keep)?, spec)?;
    }
    let format = &spec.layout.entry_format;
    let mut has_unique_key = format.owns_entries();
    // The keys of an invalidation are not escaped, so only a template with one placeholder is unambiguous.
    if format.invalidates() && !format.has_glob_keys() && placeholders[0].len() == 1 {
        let context = CompileContext::new(tables, &table, collations, is_bson);
        let mut resolver = Resolver::new(&context, table.clone(), &spec.projection, Case::Keep)?;
        let has_no_conditions =
            unique::require_coverage(&mut resolver, spec).is_ok_and(|conditions| conditions.is_empty());
        has_unique_key = has_no_conditions && !table.key.is_empty();
    }
    let message_key = compile_message_key(&mut resolver, spec, &placeholders[0])?;
    let key_columns = resolver.columns.iter().copied().collect();

    let filters = resolver.compile_filters()?;
    let value = spec.layout.value.as_ref().map(|expression| resolver.compile_expression(expression)).transpose()?;
    let required_value = value.clone().filter(|node| !node.is_never_null(&table));
    let key_selection = Arc::new(resolver.build_selection());

    let body = if spec.layout.entry_format.sends_messages() {
        Body::Messages(MessageRenderer::new(&mut resolver, spec, message_key)?)
    } else {
        compile_body(&mut resolver, spec, value)?
    };
    let selection = Arc::new(resolver.build_selection());
    let mut warnings = Vec::new();
    resolver.collect_index_warnings(&mut warnings);
    let plan = TablePlan {
        selection,
        key_selection,
        key_columns,
        has_unique_key,
        filters,
        required_value,
        key_conditions,
        entry_key: EntryKey::Id(id),
        body,
    };
    Ok(ShardPlan { plan, placeholders, signature: context.signature.finish(), warnings })
}

/// Returns the nodes of a queue's message key, or none for other outputs. `placeholders` are the nodes of its topic.
fn compile_message_key(resolver: &mut Resolver, spec: &OutputSpec, placeholders: &[Node]) -> Result<Vec<Node>, Error> {
    let topic = match &spec.layout.address {
        Address::Key { key, .. } if spec.layout.entry_format.has_message_keys() => key,
        _ => return Ok(Vec::new()),
    };
    if topic.prefix.is_empty() && !placeholders.iter().all(is_constant) {
        let help = "start it with a literal prefix, like \"orders.{region}\": that prefix is the topic of gap messages";
        return Err(topic
            .span
            .build_error(format!("`{topic}` has no constant topic on which to report missed changes"), help));
    }
    resolver.table.clone().key.iter().map(|column| resolver.compile_column(*column, &spec.span)).collect()
}

fn compile_id_parts(
    resolver: &mut Resolver,
    expressions: &[ValueExpression],
    spec: &OutputSpec,
) -> Result<Vec<Field>, Error> {
    let table = resolver.table.clone();
    let mut nodes = Vec::new();
    for expression in expressions {
        nodes.push((resolver.compile_key_expression(expression)?, &expression.span));
    }
    if expressions.is_empty() {
        for column in &table.key {
            nodes.push((resolver.compile_column(*column, &spec.span)?, &spec.span));
        }
    }
    let is_compound = nodes.len() > 1;
    let mut parts: Vec<Field> = Vec::new();
    for (node, span) in nodes {
        if !is_comparable(&node.kind) {
            return Err(span.build_error(
                "an `_id` cannot be JSON, a geometry or a vector",
                r#"use a number or a string; id = ["a", "b"] produces a sub-document"#,
            ));
        }
        let name = match node.source {
            _ if !is_compound => "_id",
            ValueSource::Column(column) => &table.columns[column].name,
            ValueSource::Database(_) => "_database",
            ValueSource::Table(_) => "_table",
            _ => {
                return Err(
                    span.build_error("a list in `id` takes only columns", "list columns, or give one expression")
                );
            }
        };
        if !is_valid_mongo_field_name(name) || parts.iter().any(|part| part.name == name) {
            let help = "set `id` to other columns, each once, or to one expression";
            return Err(span.build_error(format!("`{name}` cannot be a field of this `_id`"), help));
        }
        resolver.context.signature.add_string(name);
        parts.push(Field::new(name.to_owned(), node));
    }
    Ok(parts)
}

fn compile_body(resolver: &mut Resolver, spec: &OutputSpec, value: Option<Node>) -> Result<Body, Error> {
    let entry_format = &spec.layout.entry_format;
    if let Some((node, expression)) = value.zip(spec.layout.value.as_ref()) {
        return match entry_format.value_encoding() {
            ValueEncoding::Score if !is_score_type(&node.kind) => Err(expression
                .span
                .build_error("the score is not a number or a time", "convert it, as in CAST(x AS DOUBLE)")),
            ValueEncoding::Score => Ok(Body::Score(node)),
            _ => Ok(Body::Text(node)),
        };
    }
    if entry_format.value_encoding() == ValueEncoding::Empty {
        return Ok(Body::Empty);
    }
    let fields = resolver.compile_fields(&spec.span)?;
    let requires_fields =
        entry_format.value_encoding() == ValueEncoding::FieldList || entry_format.merged_fields().is_some();
    match entry_format.value_encoding() {
        ValueEncoding::Bson if fields.iter().any(|field| field.name == "_id") => {
            let help = "rename or exclude the field; `id` sets the document's `_id`";
            let message = format!("a field of {} is named `_id`, which is the document's key", resolver.table.name);
            Err(spec.span.build_error(message, help))
        }
        _ if requires_fields && fields.is_empty() => {
            Err(spec.span.build_error("the output has no fields", "include a column, or add to [fields]"))
        }
        ValueEncoding::Bson => Ok(Body::Document(fields)),
        ValueEncoding::FieldList => Ok(Body::Hash(fields)),
        _ => Ok(Body::Json(fields)),
    }
}

fn is_score_type(kind: &ColumnType) -> bool {
    use ColumnType::*;
    let is_number = matches!(kind, Bool | Int { .. } | Year | Bit { .. } | Decimal { .. } | Float | Double);
    is_number || matches!(kind, Date | DateTime { .. } | Timestamp { .. } | Time { .. })
}

/// For a merge, stores the names of the merged fields in `entry_format`. Otherwise checks that every indexed field
/// exists.
fn finalize_document_format(
    entry_format: &mut EntryFormat,
    shard_plans: &[ShardPlan],
    spec: &OutputSpec,
) -> Result<(), Error> {
    let mut seen = HashSet::new();
    let fields = shard_plans.iter().flat_map(|shard_plan| shard_plan.plan.fields()).map(|field| field.name.as_str());
    let names: Vec<_> = fields.filter(|name| seen.insert(*name)).collect();
    if entry_format.merged_fields().is_some() {
        *entry_format = entry_format.with_merged_fields(Some(names.into_iter().map(str::to_owned).collect()));
        return Ok(());
    }
    match entry_format.indexed_fields().iter().find(|field_name| !seen.contains(field_name.as_str())) {
        Some(field_name) => Err(spec.span.build_error(
            format!("the documents have no field `{field_name}` to index"),
            suggest_name(field_name, names),
        )),
        None => Ok(()),
    }
}
