//! Reports the keys of a mapping that are valid by themselves, but that have no effect in their combination.

use super::{JoinResult, JoinSpec, Name, Projection, Span, reader::MappingReader};
use crate::mapping::Output;

/// The keys that name or add fields. `include` and `exclude` only restrict them, which an empty entry satisfies.
pub const FIELD_KEYS: [&str; 3] = ["rename", "case", "fields"];

/// Reports what none of `outputs` uses of the mapping's top-level `projection`. `field_keys` are the `FIELD_KEYS` that
/// the top level has, each with its span.
pub fn report_unused_keys(
    reader: &MappingReader,
    projection: &Projection,
    field_keys: &[(&str, Span)],
    outputs: &[Output],
) {
    let report = |span: &Span, message: String, help: &str| {
        reader.report_error::<()>(span, message, help);
    };
    let iter_projections = || outputs.iter().map(|output| &output.spec.projection);
    for (name, join) in &projection.joins {
        if iter_projections().all(|projection| !projection.joins.contains_key(name)) {
            let help = if outputs.iter().any(Output::owns_entries) {
                "remove it, or use it in a field, a `filter`, a `value` or a `score`"
            } else {
                "remove it: only outputs that own entries can use joins; to react to changes of the joined table, give \
                 that table its own mapping"
            };
            report(&name.span, format!("{} has no effect, because no output uses it", describe_join(name, join)), help);
        }
        report_unused_join_keys(reader, name, join);
    }
    if !outputs.iter().any(|output| output.spec.layout.has_fields()) {
        for (key, span) in field_keys {
            report(span, format!("`{key}` has no effect, because no output of this mapping has fields"), "remove it");
        }
        return;
    }
    for name in projection.fields.keys() {
        if iter_projections().all(|projection| !projection.fields.contains_key(name)) {
            let help = "remove it, or add it to the `include` of an output";
            report(&name.span, format!("the field `{name}` has no effect, because every output omits it"), help);
        }
    }
    let omits_name =
        |projection: &Projection, name| !projection.rename.contains_key(name) || projection.excludes_name(name);
    for name in iter_projections().chain([projection]).flat_map(|projection| projection.rename.keys()) {
        if iter_projections().all(|projection| omits_name(projection, name)) {
            report_unused_rename(reader, name);
        }
    }
}

fn report_unused_join_keys(reader: &MappingReader, name: &Name, join: &JoinSpec) {
    let projection = &join.projection;
    if let (JoinResult::Aggregate(_), None, Some((column, _))) = (&join.result, join.limit, join.order_by.first()) {
        let message = format!("`order_by` has no effect on the `aggregate` of `{name}` without a `limit`");
        reader.report_error::<()>(&column.span, message, "remove `order_by`, or add `limit`");
    }
    for renamed_name in projection.rename.keys().filter(|renamed_name| projection.excludes_name(renamed_name)) {
        report_unused_rename(reader, renamed_name);
    }
    let mut expressions: Vec<_> = projection.filters.iter().map(|filter| &**filter).collect();
    expressions.extend(projection.fields.values().map(|field| &field.expression));
    if let JoinResult::Value(expression) | JoinResult::Aggregate(expression) = &join.result {
        expressions.push(expression);
    }
    let referenced_names: Vec<_> = expressions.iter().flat_map(|expression| expression.list_path_roots()).collect();
    for (nested_name, nested_join) in &projection.joins {
        let is_written = matches!(join.result, JoinResult::Fields) && !projection.exclude.contains(nested_name);
        if !is_written && !referenced_names.contains(&nested_name.lowercase) {
            let description = describe_join(nested_name, nested_join);
            let message = format!("{description} has no effect, because `{name}` does not use it");
            reader.report_error::<()>(&nested_name.span, message, "remove it, or use it in an expression");
        }
        report_unused_join_keys(reader, nested_name, nested_join);
    }
}

fn report_unused_rename(reader: &MappingReader, name: &Name) {
    let message = format!("renaming `{name}` has no effect, because `include` or `exclude` omits it");
    reader.report_error::<()>(&name.span, message, "remove it from `rename`, or include it");
}

fn describe_join(name: &Name, join: &JoinSpec) -> String {
    format!("the {} `{name}`", if join.is_embed { "embed" } else { "lookup" })
}

/// Reports the settings of `output` that need row changes, if its rows come from a query.
pub fn report_unused_query_keys(reader: &MappingReader, output: &Output) {
    if output.query().is_none() {
        return;
    }
    let span = &output.spec.span;
    if output.owns_entries() && !output.warm {
        let message = "with `warm = false`, this output would never have entries, because a query has no row changes";
        reader.report_error::<()>(span, message, "remove `warm`");
    }
    if output.format().second_delete_delay().is_some() {
        let message = "`again_after` has no effect, because a query has no row changes";
        reader.report_error::<()>(span, message, "remove `again_after`");
    }
}
