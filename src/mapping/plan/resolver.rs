//! Resolves names against one table of an output's join tree, and tracks the columns and joins that must be read.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    join_checks,
    node::{Computed, JoinedRows, Node, ValueSource},
    signature::Signature,
    tables::TableLookup,
};
use crate::{
    error::Error,
    mapping::{
        expr::{ColumnResolver, Expr, ExprError, Syntax, aggregate::Aggregate},
        parse::{Case, JoinResult, JoinSpec, Name, Projection, Span, ValueExpression},
    },
    model::{Collation, Column, ColumnPair, ColumnType, Join, Selection, Table, collation::CollationRegistry},
    util::suggest_name,
};

/// MySQL's limit on the length of a database or table name.
const MAX_IDENTIFIER_CHARS: u64 = 64;

/// The state that all resolvers of one root table share.
pub struct CompileContext<'a> {
    pub tables: &'a TableLookup<'a>,
    pub root: &'a Table,
    pub collations: &'a CollationRegistry,
    pub is_bson: bool,
    pub signature: Signature,
}

impl<'a> CompileContext<'a> {
    pub fn new(tables: &'a TableLookup<'a>, root: &'a Table, collations: &'a CollationRegistry, is_bson: bool) -> Self {
        Self { tables, root, collations, is_bson, signature: Signature::new(is_bson) }
    }
}

pub struct Resolver<'a> {
    pub context: &'a CompileContext<'a>,
    pub table: Arc<Table>,
    pub projection: &'a Projection,
    pub case: Case,
    pub columns: BTreeSet<usize>,
    /// Ordered by first use, so that a join has the same index in every selection that is built from this resolver.
    joins: Vec<ResolvedJoin<'a>>,
}

struct ResolvedJoin<'a> {
    name: &'a Name,
    resolver: Resolver<'a>,
    on: Vec<(usize, usize)>,
    order_by: Vec<(usize, bool)>,
    rows: Arc<JoinedRows>,
    value_node: Option<Node>,
}

impl<'a> Resolver<'a> {
    pub fn new(
        context: &'a CompileContext<'a>,
        table: Arc<Table>,
        projection: &'a Projection,
        case: Case,
    ) -> Result<Self, Error> {
        let case = projection.case.unwrap_or(case);
        let resolver = Self { context, table, projection, case, columns: BTreeSet::new(), joins: Vec::new() };
        let is_nested_field =
            |name: &&Name| name.text.contains('.') && projection.declared_names.contains(&name.lowercase);
        if let Some(name) = projection.rename.keys().find(is_nested_field) {
            return Err(name
                .span
                .build_error(format!("`{name}` is inside another field"), "change its name in [fields]"));
        }
        let mut referenced_names =
            projection.include.iter().flatten().chain(&projection.exclude).chain(projection.rename.keys());
        match referenced_names.find(|name| {
            !projection.declared_names.contains(&name.lowercase) && resolver.table.find_column(&name.text).is_none()
        }) {
            Some(name) => Err(resolver.build_unknown_column_error(
                &name.text,
                &name.span,
                projection.declared_names.iter().map(String::as_str),
            )),
            None => Ok(resolver),
        }
    }

    fn build_unknown_column_error<'n>(
        &'n self,
        name: &str,
        span: &Span,
        other_candidates: impl Iterator<Item = &'n str>,
    ) -> Error {
        let help = if self.projection.declared_names.contains(&name.to_lowercase()) {
            "only the source's columns can be used here, not the mapping's computed fields or joins".to_owned()
        } else {
            suggest_name(name, self.table.columns.iter().map(|column| column.name.as_str()).chain(other_candidates))
        };
        span.build_error(format!("{} has no column `{name}`", self.table.name), help)
    }

    pub fn compile_column(&mut self, index: usize, span: &Span) -> Result<Node, Error> {
        let column = &self.table.columns[index];
        if let ColumnType::Unsupported { name } = &column.kind {
            let message = format!("{}.{} has the type {name}, which cannot be read", self.table.name, column.name);
            return Err(span.build_error(message, format!("omit it with exclude = [\"{}\"]", column.name)));
        }
        self.columns.insert(index);
        self.context.signature.add_output_value(&column.name, &column.kind);
        Ok(Node { source: ValueSource::Column(index), kind: column.kind.clone() })
    }

    pub fn compile_expression(&mut self, expression: &ValueExpression) -> Result<Node, Error> {
        self.compile_subexpression(expression, &expression.syntax)
    }

    pub fn compile_subexpression(&mut self, expression: &ValueExpression, syntax: &Syntax) -> Result<Node, Error> {
        if let Some(path) = syntax.as_path() {
            return self.resolve_path(path, &expression.span);
        }
        let collations = self.context.collations;
        let computed = self.compile_with_inputs(expression, |resolve| syntax.compile(collations, resolve))?;
        self.context.signature.add_output_value("", computed.compiled.column_type());
        Ok(Node { kind: computed.compiled.column_type().clone(), source: ValueSource::Computed(Arc::new(computed)) })
    }

    pub fn compile_condition(&mut self, expression: &ValueExpression) -> Result<Computed<Expr>, Error> {
        let collations = self.context.collations;
        let condition = self.compile_with_inputs(expression, |resolve| {
            let condition = expression.syntax.compile(collations, resolve)?;
            condition.check_condition().map(|()| condition)
        })?;
        for (path, offset) in expression.syntax.collect_null_tests() {
            let node = self.resolve_path(path, &expression.span)?;
            let is_date = matches!(node.kind, ColumnType::Date | ColumnType::DateTime { .. });
            if is_date && self.find_origin_column(&node).is_some_and(|column| !column.nullable) {
                let message = "on a NOT NULL date, IS NULL matches a zero date in MySQL's WHERE but not in its SELECT";
                let help = "write YEAR(x) = 0 for a zero date, or x <=> NULL for a lookup that finds no row";
                return Err(expression.build_error(ExprError {
                    message: message.into(),
                    help: Some(help.into()),
                    offset,
                }));
            }
        }
        Ok(condition)
    }

    /// Returns the column whose value `node` yields unchanged: directly, through lookups, or as the minimum or maximum
    /// of a floating-point column in an embed.
    fn find_origin_column(&self, node: &Node) -> Option<&Column> {
        match &node.source {
            ValueSource::Column(index) => Some(&self.table.columns[*index]),
            ValueSource::FirstRow(rows, inner) => self.joins[rows.join_index].resolver.find_origin_column(inner),
            ValueSource::Aggregate(rows, computed) if matches!(node.kind, ColumnType::Float | ColumnType::Double) => {
                let input = computed.inputs.iter().find(|input| input.kind == node.kind)?;
                self.joins[rows.join_index].resolver.find_origin_column(input)
            }
            _ => None,
        }
    }

    pub fn compile_filters(&mut self) -> Result<Vec<Computed<Expr>>, Error> {
        self.projection.filters.iter().map(|filter| self.compile_condition(filter)).collect()
    }

    fn compile_with_inputs<T>(
        &mut self,
        expression: &ValueExpression,
        compile: impl FnOnce(&mut ColumnResolver) -> Result<T, ExprError>,
    ) -> Result<Computed<T>, Error> {
        let mut inputs = Vec::new();
        let mut join_error = None;
        let compiled = compile(&mut |path| match self.resolve_path(path, &expression.span) {
            Ok(node) => {
                self.context.signature.add_compared_value(&node.kind);
                let style = self.find_origin_column(&node).and_then(|column| column.style);
                Ok((inputs.len(), inputs.push_mut(node).kind.clone(), style))
            }
            Err(error) => {
                let cause = ExprError { message: error.message.clone(), help: error.help.clone(), offset: 0 };
                // An error in the definition of a referenced join keeps its own location.
                join_error = (error.location.as_deref() != Some(&expression.span.to_location())).then_some(error);
                Err(cause)
            }
        });
        Ok(Computed {
            compiled: compiled.map_err(|cause| join_error.unwrap_or_else(|| expression.build_error(cause)))?,
            inputs,
        })
    }

    /// Compiles an expression that may not use joins, because it must be computable from a row image alone.
    pub fn compile_key_expression(&mut self, expression: &ValueExpression) -> Result<Node, Error> {
        let join_count = self.joins.len();
        let node = self.compile_expression(expression)?;
        if self.joins.len() > join_count {
            let help = "the old key of a changed row must be computable from that row: use only the table's columns";
            return Err(expression.span.build_error("an entry's key cannot use a lookup or an embed", help));
        }
        Ok(node)
    }

    fn resolve_path(&mut self, path: &[String], span: &Span) -> Result<Node, Error> {
        let (head, rest) = path.split_first().ok_or_else(|| span.build_error("a name is empty", "name a column"))?;
        let lowercase_name = head.to_lowercase();
        let column = self.table.find_column(head);
        if let Some(column) = column
            && rest.is_empty()
        {
            return self.compile_column(column, span);
        }
        if let Some((name, spec)) = self.projection.joins.get_key_value(lowercase_name.as_str()) {
            if rest.is_empty() {
                return self.compile_join_value(name, spec);
            }
            if spec.is_embed {
                let help =
                    format!("set value = \"{}\" or an `aggregate` on the embed, and use `{name}`", rest.join("."));
                return Err(
                    span.build_error(format!("`{name}` has many rows, so its columns cannot be referenced"), help)
                );
            }
            let resolved_join = self.resolve_join(name, spec)?;
            let node = resolved_join.resolver.resolve_path(rest, span)?;
            return Ok(Node {
                kind: node.kind.clone(),
                source: ValueSource::FirstRow(resolved_join.rows.clone(), Arc::new(node)),
            });
        }
        let source = match (lowercase_name.as_str(), rest) {
            ("_database", []) => ValueSource::Database(self.table.name.database.clone()),
            ("_table", []) => ValueSource::Table(self.table.name.table.clone()),
            (_, []) => {
                let joins = self.projection.joins.keys().map(|name| name.text.as_str());
                return Err(self.build_unknown_column_error(head, span, joins.chain(["_database", "_table"])));
            }
            _ => {
                let help = match column {
                    Some(_) => format!("to read inside a JSON column, write {head}->>'$.{}'", rest.join(".")),
                    None if self.projection.declared_names.is_empty() => {
                        "use the column name without a qualifier".to_owned()
                    }
                    None => suggest_name(head, self.projection.declared_names.iter().map(String::as_str)),
                };
                return Err(span.build_error(format!("there is no lookup `{head}`"), help));
            }
        };
        let collation = Collation { charset: "utf8mb4".into(), name: "utf8mb4_bin".into() };
        let kind = ColumnType::Text { collation, max_chars: MAX_IDENTIFIER_CHARS, fixed: false };
        Ok(Node { source, kind })
    }

    /// Compiles the value that the bare name of a join evaluates to. The result is cached.
    pub fn compile_join_value(&mut self, name: &'a Name, spec: &'a JoinSpec) -> Result<Node, Error> {
        let resolved_join = self.resolve_join(name, spec)?;
        if let Some(value_node) = &resolved_join.value_node {
            return Ok(value_node.clone());
        }
        let rows = resolved_join.rows.clone();
        let wrap_row_node = |row_node: Node, rows| {
            if spec.is_embed {
                Node::from_nested_source(ValueSource::AllRows(rows, Arc::new(row_node)))
            } else {
                Node { kind: row_node.kind.clone(), source: ValueSource::FirstRow(rows, Arc::new(row_node)) }
            }
        };
        let value_node = match &spec.result {
            JoinResult::Fields => wrap_row_node(
                Node::from_nested_source(ValueSource::Object(
                    resolved_join.resolver.compile_fields(&name.span)?.into(),
                )),
                rows,
            ),
            JoinResult::Value(expression) => {
                wrap_row_node(resolved_join.resolver.compile_expression(expression)?, rows)
            }
            JoinResult::Aggregate(expression) => {
                let collations = resolved_join.resolver.context.collations;
                let computed = resolved_join.resolver.compile_with_inputs(expression, |resolve| {
                    Aggregate::compile(&expression.syntax, collations, resolve)
                })?;
                Node {
                    kind: computed.compiled.column_type().clone(),
                    source: ValueSource::Aggregate(rows, Arc::new(computed)),
                }
            }
        };
        Ok(resolved_join.value_node.insert(value_node).clone())
    }

    fn resolve_join(&mut self, name: &'a Name, spec: &'a JoinSpec) -> Result<&mut ResolvedJoin<'a>, Error> {
        if let Some(index) = self.joins.iter().position(|resolved_join| resolved_join.name == name) {
            return Ok(&mut self.joins[index]);
        }
        let table = self.context.tables.find_joined_table(&spec.table, &self.context.root.name)?;
        let mut resolver = Resolver::new(self.context, table, &spec.projection, self.case)?;
        let mut on = Vec::new();
        for (joined_column, parent_column) in &spec.on {
            let joined_index = resolver.resolve_compared_column(joined_column)?;
            let parent_index = self.resolve_compared_column(parent_column)?;
            let pair =
                ColumnPair { joined: &resolver.table.columns[joined_index], parent: &self.table.columns[parent_index] };
            join_checks::require_comparable(pair, &resolver.table, &self.table, &joined_column.span)?;
            on.push((joined_index, parent_index));
        }
        let is_matched = |column: &usize| on.iter().any(|(joined_column, _)| joined_column == column);
        if !spec.is_embed && !resolver.table.unique_keys.iter().any(|key| key.iter().all(is_matched)) {
            let message = format!("the lookup `{name}` could find many rows: `on` covers no unique key");
            let help = format!("{}; or make it an embed", super::unique::describe_unique_keys(&resolver.table));
            return Err(name.span.build_error(message, help));
        }
        let mut order_by = Vec::new();
        for (column, is_descending) in &spec.order_by {
            order_by.push((resolver.resolve_compared_column(column)?, *is_descending));
        }
        if spec.is_embed {
            for column in order_by.iter().map(|(column, _)| column).chain(&resolver.table.key) {
                self.context.signature.add_sort_column(&resolver.table.columns[*column]);
            }
        }
        let limit = spec.limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX);
        let rows = Arc::new(JoinedRows { join_index: self.joins.len(), filters: resolver.compile_filters()?, limit });
        Ok(self.joins.push_mut(ResolvedJoin { name, resolver, on, order_by, rows, value_node: None }))
    }

    /// Returns the index of the column `name`, which the server compares in a join condition or sort order.
    fn resolve_compared_column(&mut self, name: &Name) -> Result<usize, Error> {
        let index = self
            .table
            .find_column(&name.text)
            .ok_or_else(|| self.build_unknown_column_error(&name.text, &name.span, [].into_iter()))?;
        let kind = self.compile_column(index, &name.span)?.kind;
        if !is_comparable(&kind) {
            let help = "add a generated column with a numeric or string type, and use that";
            return Err(name
                .span
                .build_error(format!("rows cannot be joined or ordered by the type of `{name}`"), help));
        }
        self.context.signature.add_compared_value(&kind);
        Ok(index)
    }

    /// Returns the columns and joins that have been referenced so far.
    pub fn build_selection(&self) -> Selection {
        let joins = self.joins.iter().map(ResolvedJoin::to_join).collect();
        Selection { table: self.table.clone(), columns: self.columns.iter().copied().collect(), joins }
    }

    /// Appends a warning for each join, at any depth, that cannot use an index.
    pub fn collect_index_warnings(&self, warnings: &mut Vec<Error>) {
        for resolved_join in &self.joins {
            warnings.extend(join_checks::find_scans(resolved_join.name, &resolved_join.to_join(), &self.table));
            resolved_join.resolver.collect_index_warnings(warnings);
        }
    }
}

impl ResolvedJoin<'_> {
    fn to_join(&self) -> Join {
        Join { selection: self.resolver.build_selection(), on: self.on.clone(), order_by: self.order_by.clone() }
    }
}

pub fn is_comparable(kind: &ColumnType) -> bool {
    !matches!(kind, ColumnType::Json | ColumnType::Geometry | ColumnType::Vector)
}
