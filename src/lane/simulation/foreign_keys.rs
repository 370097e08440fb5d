//! The simulated source's foreign keys. They cascade, but do not require a child's parent to exist.

use fastrand::Rng;

use super::schema::{Database, ID, POSTS, TABLES, TEAM_ID, TEAMS, USER_ID, USERS};
use crate::model::{Cascade, CascadeAction};

/// A foreign key from `column` of the table `child` to the `ID` of the table `parent`.
#[derive(Clone)]
pub struct ForeignKey {
    pub child: usize,
    pub column: usize,
    parent: usize,
    on_delete: Option<CascadeAction>,
    on_update: Option<CascadeAction>,
}

impl ForeignKey {
    /// Returns the child table and its column, as they appear in the id of an index.
    pub fn describe(&self) -> String {
        format!("{}({})", TABLES[self.child].name, TABLES[self.child].columns[self.column].name)
    }

    pub fn to_cascade(&self) -> Cascade {
        Cascade {
            columns: vec![self.column],
            parent: TABLES[self.parent].name.clone(),
            parent_columns: vec!["id".into()],
            on_delete: self.on_delete,
            on_update: self.on_update,
        }
    }
}

pub fn generate_foreign_keys(rng: &mut Rng) -> Vec<ForeignKey> {
    use CascadeAction::{Cascade, SetNull};
    let generate_foreign_key = |(child, column, parent)| ForeignKey {
        child,
        column,
        parent,
        on_delete: rng.choice([Cascade, Cascade, SetNull]),
        on_update: rng.choice([None, Some(Cascade), Some(Cascade), Some(SetNull)]).unwrap(),
    };
    [(USERS, TEAM_ID, TEAMS), (POSTS, USER_ID, USERS), (POSTS, TEAM_ID, TEAMS)].map(generate_foreign_key).into()
}

/// Applies `foreign_keys` to `database`, in which the row `old_id` of `table` was deleted or now has `new_id`.
pub fn apply_cascades(
    database: &mut Database,
    foreign_keys: &[ForeignKey],
    table: usize,
    old_id: i64,
    new_id: Option<i64>,
) {
    for foreign_key in foreign_keys.iter().filter(|foreign_key| foreign_key.parent == table && new_id != Some(old_id)) {
        let &ForeignKey { child, column, on_delete, on_update, .. } = foreign_key;
        let Some(action) = (if new_id.is_some() { on_update } else { on_delete }) else { continue };
        let children = database[child].values().filter(|row| row[column] == Some(old_id));
        for id in children.map(|row| row[ID].unwrap()).collect::<Vec<_>>() {
            if action == CascadeAction::Cascade && new_id.is_none() {
                database[child].remove(&id);
                apply_cascades(database, foreign_keys, child, id, None);
            } else {
                database[child].get_mut(&id).unwrap()[column] =
                    if action == CascadeAction::Cascade { new_id } else { None };
            }
        }
    }
}
