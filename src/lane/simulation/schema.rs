//! The simulation's tables and mappings, and an oracle that computes the expected entries without using a plan.

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock},
};

use serde_json::{Value as Json, json};

use crate::{
    connectors,
    mapping::{self, Output},
    model::{Column, ColumnType, Table, TableName},
};

pub const USERS: usize = 0;
pub const TEAMS: usize = 1;
pub const POSTS: usize = 2;

/// Column indexes. All tables start with the same columns. Each write gives a row a higher `VERSION` than any before.
pub const ID: usize = 0;
pub const VERSION: usize = 1;
pub const NOTE: usize = 2;
pub const ACTIVE: usize = 3;
pub const TEAM_ID: usize = 4;
/// A unique, nullable column of `users`.
pub const EMAIL: usize = 5;
/// A column of `posts`.
pub const USER_ID: usize = 5;

pub type RowValues = Vec<Option<i64>>;
/// The rows of each table, keyed by `ID`.
pub type Database = [BTreeMap<i64, RowValues>; 3];
pub type Entries = BTreeMap<String, Json>;

pub static TABLES: LazyLock<[Arc<Table>; 3]> = LazyLock::new(|| {
    let define_table = |name, extra_columns: &[&str], unique_columns: &[usize]| {
        let define_column = |name: &&str| Column {
            name: (*name).into(),
            kind: ColumnType::Int { bytes: 8, unsigned: false },
            nullable: *name != "id",
            generated: None,
            style: None,
            limits: None,
        };
        Arc::new(Table {
            name: TableName::new("shop", name),
            columns: ["id", "version", "note", "active"].iter().chain(extra_columns).map(define_column).collect(),
            key: vec![ID],
            unique_keys: unique_columns.iter().map(|column| vec![*column]).collect(),
            ..Table::default()
        })
    };
    [
        define_table("users", &["team_id", "email"], &[ID, EMAIL]),
        define_table("teams", &[], &[ID]),
        define_table("posts", &["team_id", "user_id"], &[ID]),
    ]
});

const TEAM_LOOKUP: &str = "{ table = 'teams', on = { id = 'team_id' }, include = ['note', 'active'] }";

/// The outputs, keyed by the prefix of their entry keys.
pub static OUTPUTS: LazyLock<BTreeMap<&str, Arc<Output>>> = LazyLock::new(|| {
    let posts =
        format!("table = 'posts'\non = {{ user_id = 'id' }}\ninclude = ['id', 'note']\nlookup.team = {TEAM_LOOKUP}");
    let mappings = [
        ("user", "id", String::new()),
        ("active", "id", "filter = 'active = 1'".into()),
        ("email", "email", "filter = 'active = 1'".into()),
        ("profile", "id", format!("lookup.team = {TEAM_LOOKUP}\n[embed.posts]\n{posts}")),
        ("member", "email", format!("filter = 'team.active = 1'\nlookup.team = {TEAM_LOOKUP}")),
    ];
    let load_output = |(name, key, extra_settings)| {
        let directory = tempfile::tempdir().unwrap();
        let output = format!("[[redis]]\nkey = '{name}:{{{key}}}'\ntype = 'json'");
        let text = format!("table = 'users'\ninclude = ['id', 'version', 'note']\n{extra_settings}\n{output}");
        std::fs::write(directory.path().join(format!("{name}.toml")), text).unwrap();
        (
            name,
            mapping::load_mappings(directory.path(), &connectors::list_section_parsers(), Some("shop"))
                .unwrap()
                .remove(0),
        )
    };
    mappings.into_iter().map(load_output).collect()
});

/// The outputs without joins.
pub const OUTPUTS_WITHOUT_JOINS: [&str; 3] = ["user", "active", "email"];

pub fn parse_output_name(key: &str) -> &str {
    key.split_once(':').expect("every key template contains a colon").0
}

pub fn compute_expected_entries(database: &Database) -> Entries {
    let find_team = |row: &RowValues| match row[TEAM_ID].and_then(|id| database[TEAMS].get(&id)) {
        Some(team) => json!({ "note": team[NOTE], "active": team[ACTIVE] }),
        None => Json::Null,
    };
    let mut entries = Entries::new();
    for (id, user) in &database[USERS] {
        let base_entry = json!({ "id": id, "version": user[VERSION], "note": user[NOTE] });
        let mut member = base_entry.clone();
        member["team"] = find_team(user);
        let mut profile = member.clone();
        let posts = database[POSTS].values().filter(|post| post[USER_ID] == Some(*id));
        profile["posts"] =
            posts.map(|post| json!({ "id": post[ID], "note": post[NOTE], "team": find_team(post) })).collect();

        let active_user = Some(user).filter(|user| user[ACTIVE] == Some(1));
        let member_email = if member["team"]["active"] == 1 { user[EMAIL] } else { None };
        let candidates = [
            ("user", user[ID], base_entry.clone()),
            ("active", active_user.and_then(|user| user[ID]), base_entry.clone()),
            ("email", active_user.and_then(|user| user[EMAIL]), base_entry),
            ("profile", user[ID], profile),
            ("member", member_email, member),
        ];
        entries
            .extend(candidates.into_iter().filter_map(|(name, key, value)| Some((format!("{name}:{}", key?), value))));
    }
    entries
}
