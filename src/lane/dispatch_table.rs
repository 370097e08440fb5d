//! Maps each table to the outputs, joins and cascades that a change to one of its rows affects.

use std::{collections::BTreeSet, sync::Arc};

use hashbrown::HashMap;

use super::output_state::{OutputDefinition, OutputState, build_key_selector};
use crate::{
    mapping::{ForeignKeyIndex, TablePlan},
    model::{Cascade, CascadeAction, Catalog, Selection, Selector, Table, TableName, collation::CollationRegistry},
};

#[derive(Default)]
pub struct DispatchTable(HashMap<TableName, TableRoutes>);

#[derive(Default)]
pub struct TableRoutes {
    pub roots: Vec<RootRoute>,
    pub joins: Vec<JoinRoute>,
    pub cascades: Vec<CascadeRoute>,
}

/// A route through which each row of the table produces an entry.
pub struct RootRoute {
    pub output: usize,
    pub plan: Arc<TablePlan>,
    pub key_selector: Selector,
    pub is_fk_index: bool,
    pub owns_entries: bool,
}

/// A route through which the table's rows are joined into the entries of other rows.
pub struct JoinRoute {
    pub output: usize,
    /// Selects those other rows, given this row's values in the `on` columns.
    pub selector: Selector,
    pub on: Vec<usize>,
    /// The table that this one is joined to, and the index of this join among that table's joins.
    pub parent: (TableName, usize),
    /// Whether the parent's join columns are unique. A foreign key may reference columns that several rows share.
    has_unique_parent: bool,
    /// The columns of this table that those entries depend on.
    pub used_columns: Vec<usize>,
}

/// A foreign key through which changes to this table cause unlogged changes to `child` rows that an entry depends on.
#[derive(Clone)]
pub struct CascadeRoute {
    pub child: Arc<Table>,
    pub cascade: Cascade,
    /// The referenced columns of this (parent) table. Empty if its definition is unknown.
    pub referenced_columns: Vec<usize>,
    /// Whether an update of the parent requires the children's old values from the index. A delete always does.
    pub update_requires_index: bool,
    pub fk_index: Option<Arc<ForeignKeyIndex>>,
}

impl JoinRoute {
    /// Returns whether the join uses exactly this foreign key, so the parent's change marks the same entries dirty.
    pub fn matches_foreign_key(&self, cascade: &Cascade) -> bool {
        let mut join_columns = self.on.iter().zip(&self.selector.columns);
        let is_referenced =
            |(join_column, parent_column): (&usize, &String)| {
                cascade.columns.iter().zip(&cascade.parent_columns).any(|(column, parent_name)| {
                    column == join_column && parent_name.eq_ignore_ascii_case(parent_column)
                })
            };
        self.has_unique_parent
            && self.parent.0 == cascade.parent
            && self.on.len() == cascade.columns.len()
            && join_columns.all(is_referenced)
    }
}

impl DispatchTable {
    /// Builds the routes of all live outputs. They have foreign-key indexes only if `uses_indexes` is set.
    pub fn new(
        output_states: &[OutputState],
        catalog: &Catalog,
        uses_indexes: bool,
        collations: &CollationRegistry,
    ) -> Self {
        let mut routes = Self::default();
        for (output, state) in output_states.iter().enumerate() {
            let Some(plan) = state.plan() else { continue };
            let is_fk_index = matches!(state.definition, Some(OutputDefinition::ForeignKeyIndex(_)));
            let owns_entries = plan.destination.format.owns_entries();
            for plan in &plan.roots {
                let name = &plan.selection.table.name;
                routes.get_or_insert(name).roots.push(RootRoute {
                    output,
                    plan: plan.clone(),
                    key_selector: build_key_selector(plan),
                    is_fk_index,
                    owns_entries,
                });
                routes.add_joins(output, name, &plan.selection, &[]);
            }
        }
        routes.add_cascades(catalog);
        if uses_indexes {
            routes.add_fk_indexes(catalog, collations);
        }
        routes
    }

    fn get_or_insert(&mut self, table: &TableName) -> &mut TableRoutes {
        self.0.entry(table.clone()).or_default()
    }

    fn add_joins(&mut self, output: usize, root: &TableName, parent: &Selection, path: &[usize]) {
        for (index, join) in parent.joins.iter().enumerate() {
            let selection = &join.selection;
            let columns =
                join.on.iter().map(|(_, parent_column)| parent.table.columns[*parent_column].name.clone()).collect();
            let on: Vec<_> = join.on.iter().map(|(join_column, _)| *join_column).collect();
            let order_columns = join.order_by.iter().map(|(column, _)| column);
            let nested_join_columns =
                selection.joins.iter().flat_map(|nested_join| &nested_join.on).map(|(_, column)| column);
            let used_columns = selection
                .columns
                .iter()
                .chain(&on)
                .chain(&selection.table.key)
                .chain(order_columns)
                .chain(nested_join_columns)
                .copied()
                .collect();
            let converting_join = (!join.is_direct(&parent.table)).then_some(index);
            let selector = Selector { table: root.clone(), path: path.to_vec(), columns, join: converting_join };
            let is_joined = |column: &usize| join.on.iter().any(|(_, parent_column)| parent_column == column);
            let has_unique_parent = parent.table.unique_keys.iter().any(|key| key.iter().all(is_joined));
            let route = JoinRoute {
                output,
                selector,
                on,
                parent: (parent.table.name.clone(), index),
                has_unique_parent,
                used_columns,
            };
            self.get_or_insert(&selection.table.name).joins.push(route);
            self.add_joins(output, root, selection, &[path, &[index]].concat());
        }
    }

    /// Adds a route for each relevant foreign key, from the mapped tables up to their ancestors, until none is left.
    fn add_cascades(&mut self, catalog: &Catalog) {
        let mut candidates: Vec<_> =
            catalog.values().flat_map(|child| child.cascades.iter().map(move |cascade| (child, cascade))).collect();
        loop {
            let is_relevant = |(child, cascade): &mut (&Arc<Table>, &Cascade)| {
                let Some(child_routes) = self.get(&child.name) else { return false };
                child_routes.roots.iter().any(|root| !root.is_fk_index)
                    || child_routes.joins.iter().any(|join| !join.matches_foreign_key(cascade))
                    || !child_routes.cascades.is_empty()
                    // When a child row is deleted or changed, its index entries under other parents must be too.
                    || self.cascades().any(|other| other.child.name == child.name)
            };
            let relevant_cascades: Vec<_> = candidates.extract_if(.., is_relevant).collect();
            if relevant_cascades.is_empty() {
                break;
            }
            for (child, cascade) in relevant_cascades {
                let find_parent_column = |name: &String| catalog.get(&cascade.parent)?.find_column(name);
                let referenced_columns =
                    cascade.parent_columns.iter().map(find_parent_column).collect::<Option<_>>().unwrap_or_default();
                let route = CascadeRoute {
                    child: child.clone(),
                    cascade: cascade.clone(),
                    referenced_columns,
                    update_requires_index: true,
                    fk_index: None,
                };
                self.get_or_insert(&cascade.parent).cascades.push(route);
            }
        }
        self.update_cascades(|routes, route| route.update_requires_index = routes.update_requires_index(route));
    }

    /// Returns whether an update cascade requires the index. The children can be found by their new foreign-key value,
    /// which is sufficient unless the old value was part of the child's key, an entry key, a join or another
    /// foreign key.
    fn update_requires_index(&self, CascadeRoute { child, cascade, .. }: &CascadeRoute) -> bool {
        let changed_columns = child.with_generated(&cascade.columns);
        let overlaps_changed = |columns: &[usize]| columns.iter().any(|column| changed_columns.contains(column));
        let other_cascades: Vec<_> =
            self.cascades().filter(|other| other.child.name == child.name && other.cascade != *cascade).collect();
        // The index of another foreign key stores the columns of every join, even of one that matches this foreign key.
        let is_join_value_needed = |join: &JoinRoute| !join.matches_foreign_key(cascade) || !other_cascades.is_empty();
        let depends_on_old_value = |child_routes: &TableRoutes| {
            child_routes
                .roots
                .iter()
                .any(|root| !root.is_fk_index && (!root.owns_entries || overlaps_changed(&root.plan.key_columns)))
                || child_routes.joins.iter().any(|join| is_join_value_needed(join) && overlaps_changed(&join.on))
                || other_cascades.iter().any(|other| overlaps_changed(&other.cascade.columns))
                || child_routes.cascades.iter().any(|child_cascade| overlaps_changed(&child_cascade.referenced_columns))
        };
        match cascade.on_update {
            None => false,
            Some(CascadeAction::SetNull) => true,
            Some(CascadeAction::Cascade) => {
                overlaps_changed(&child.key) || self.get(&child.name).is_some_and(depends_on_old_value)
            }
        }
    }

    fn add_fk_indexes(&mut self, catalog: &Catalog, collations: &CollationRegistry) {
        let requires_index = |route: &CascadeRoute| route.update_requires_index || route.cascade.on_delete.is_some();
        let mut stored_columns = HashMap::<TableName, BTreeSet<usize>>::new();
        for route in self.cascades().filter(|route| requires_index(route)) {
            let columns = stored_columns.entry(route.child.name.clone()).or_default();
            columns.extend(route.child.key.iter().chain(&route.cascade.columns));
            let Some(child_routes) = self.get(&route.child.name) else { continue };
            columns.extend(
                child_routes.roots.iter().filter(|root| !root.is_fk_index).flat_map(|root| &root.plan.key_columns),
            );
            columns.extend(child_routes.joins.iter().flat_map(|join| &join.on));
            columns.extend(child_routes.cascades.iter().flat_map(|child_cascade| &child_cascade.referenced_columns));
        }
        self.update_cascades(|_, route| {
            let parent = if requires_index(route) { catalog.get(&route.cascade.parent) } else { None };
            let stored_columns: Vec<_> = stored_columns.get(&route.child.name).into_iter().flatten().copied().collect();
            route.fk_index = parent
                .and_then(|parent| {
                    ForeignKeyIndex::new(&route.child, &route.cascade, parent, &stored_columns, collations)
                })
                .map(Arc::new);
        });
    }

    fn update_cascades(&mut self, update: impl Fn(&Self, &mut CascadeRoute)) {
        for parent in self.0.keys().cloned().collect::<Vec<_>>() {
            let mut cascades = self.0[&parent].cascades.clone();
            for route in &mut cascades {
                update(self, route);
            }
            self.get_or_insert(&parent).cascades = cascades;
        }
    }

    pub fn get(&self, table: &TableName) -> Option<&TableRoutes> {
        self.0.get(table)
    }

    pub fn cascades(&self) -> impl Iterator<Item = &CascadeRoute> {
        self.0.values().flat_map(|routes| &routes.cascades)
    }

    /// Returns `table` and every table that cascades from it can reach.
    pub fn collect_cascade_tables<'a>(&'a self, table: &'a TableName) -> Vec<&'a TableName> {
        let mut tables = vec![table];
        let mut next_index = 0;
        while let Some(&parent) = tables.get(next_index) {
            for cascade in self.get(parent).iter().flat_map(|routes| &routes.cascades) {
                if !tables.contains(&&cascade.child.name) {
                    tables.push(&cascade.child.name);
                }
            }
            next_index += 1;
        }
        tables
    }
}
