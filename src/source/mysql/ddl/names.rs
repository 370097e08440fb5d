//! Compares names as the server does.

use super::{Ddl, Operation};
use crate::model::TableName;

const REPLACE: &[Operation] = &[Operation::Replace];

/// How the server compares database and table names, according to `lower_case_table_names`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NameComparison {
    CaseSensitive,
    CaseInsensitive,
}

impl NameComparison {
    fn is_same_name(self, left: &str, right: &str) -> bool {
        match self {
            Self::CaseSensitive => left == right,
            Self::CaseInsensitive => is_same_ignoring_case(left, right),
        }
    }

    pub fn is_same_table(self, left: &TableName, right: &TableName) -> bool {
        self.is_same_name(&left.table, &right.table) && self.is_same_name(&left.database, &right.database)
    }

    /// Returns the name under which the server stores a table that was created as `name`.
    pub fn normalize_name(self, name: &TableName) -> TableName {
        match self {
            Self::CaseSensitive => name.clone(),
            Self::CaseInsensitive => {
                TableName { database: fold_case(&name.database).collect(), table: fold_case(&name.table).collect() }
            }
        }
    }

    /// Returns the operations of `ddl` on the table `name`, or `None` if it does not involve that table.
    pub fn find_operations<'a>(self, ddl: &'a Ddl, name: &TableName) -> Option<&'a [Operation]> {
        match ddl {
            Ddl::Tables(effects) => {
                Some(&effects.iter().find(|effect| self.is_same_table(&effect.table, name))?.operations)
            }
            Ddl::DropDatabase(database) => self.is_same_name(database, &name.database).then_some(REPLACE),
            Ddl::Unknown => Some(REPLACE),
        }
    }
}

/// Compares two names without regard to letter case. Column names are always compared this way.
pub fn is_same_ignoring_case(left: &str, right: &str) -> bool {
    fold_case(left).eq(fold_case(right))
}

/// Maps each character to one lowercase character, as the server does. `str::to_lowercase` differs for `Σ` and `İ`.
fn fold_case(name: &str) -> impl Iterator<Item = char> {
    name.chars().filter_map(|character| character.to_lowercase().next())
}
