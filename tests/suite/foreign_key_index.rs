//! Tests the foreign-key index, which makes the cost of a cascade proportional to the affected rows and avoids a
//! second warm.

mod recovery;

use fastrand::Rng;

use crate::harness::{TestHarness, parse_env_var};

/// Only `tasks` and `notes` are mapped. `projects.team` may differ from `teams.code` in case and accents.
const PROJECT_SCHEMA: &str = "
    CREATE TABLE teams (code VARCHAR(8) COLLATE utf8mb4_general_ci PRIMARY KEY);
    CREATE TABLE people (id INT PRIMARY KEY);
    CREATE TABLE projects (id INT PRIMARY KEY, team VARCHAR(8) COLLATE utf8mb4_general_ci,
        FOREIGN KEY (team) REFERENCES teams (code) ON DELETE CASCADE ON UPDATE CASCADE);
    CREATE TABLE tasks (id INT PRIMARY KEY, slug VARCHAR(8) NOT NULL UNIQUE, project INT, owner INT, KEY (owner),
        FOREIGN KEY (project) REFERENCES projects (id) ON DELETE CASCADE ON UPDATE CASCADE,
        FOREIGN KEY (owner) REFERENCES people (id) ON DELETE SET NULL ON UPDATE CASCADE);
    CREATE TABLE notes (id INT PRIMARY KEY, task INT, author INT,
        FOREIGN KEY (task) REFERENCES tasks (id) ON DELETE CASCADE,
        FOREIGN KEY (author) REFERENCES people (id) ON DELETE CASCADE)";

const TASKS_MAPPING: &str = "
    table = 'tasks'
    [[redis]]
    key = 'task:{id}'
    [[redis]]
    key = 'slug:{slug}'
    type = 'json'
    [[redis]]
    key = 'owned:{owner}:{project}:{id}'
    [[mongo]]
    collection = 'tasks'";

const NOTE_COUNTS_MAPPING: &str = "
    table = 'tasks'
    include = ['id']
    embed.notes = { table = 'notes', on = { task = 'id' }, aggregate = 'count(*)' }
    [[redis]]
    key = 'notes:{id}'
    [[mongo]]
    collection = 'note_counts'";

async fn create_project_harness() -> TestHarness {
    let harness = TestHarness::new().await;
    harness.execute_sql(PROJECT_SCHEMA).await;
    harness.write_mapping("tasks", TASKS_MAPPING).await;
    let reference_query = "SELECT id, (SELECT COUNT(*) FROM notes WHERE task = tasks.id) AS notes FROM tasks";
    harness.write_mapping_with_query("note_counts", NOTE_COUNTS_MAPPING, reference_query).await;
    harness
}

/// Generates a random statement. The id range is small, so rows that a cascade deleted are soon inserted again, with
/// a different parent or with another row's slug. Parent keys are updated only if `updates_keys` is true.
fn generate_statement(rng: &mut Rng, updates_keys: bool) -> String {
    let first_id = rng.u8(..4);
    let second_id = rng.u8(..4);
    let third_id = rng.u8(..4);
    let task_id = rng.u8(..20);
    match rng.u8(..if updates_keys { 26 } else { 23 }) {
        0..3 => format!("INSERT IGNORE INTO teams VALUES ('t{first_id}e')"),
        3..5 => format!("INSERT IGNORE INTO people VALUES ({first_id})"),
        5..8 => format!("INSERT IGNORE INTO projects VALUES ({first_id}, 'T{second_id}é')"),
        8..13 => format!("INSERT IGNORE INTO tasks VALUES ({task_id}, 's{}', {first_id}, {second_id})", rng.u8(..20)),
        13..17 => format!("INSERT IGNORE INTO notes VALUES ({}, {task_id}, {first_id})", rng.u8(..40)),
        17 => format!("UPDATE IGNORE tasks SET project = {second_id}, owner = {third_id} WHERE id = {task_id}"),
        18 => format!("UPDATE IGNORE projects SET team = 't{second_id}E' WHERE id = {first_id}"),
        19 => format!("DELETE FROM teams WHERE code = 't{first_id}e'"),
        20 => format!("DELETE FROM people WHERE id = {first_id}"),
        21 => format!("REPLACE INTO teams VALUES ('t{first_id}e')"),
        22 => format!("DELETE FROM projects WHERE id = {first_id}"),
        23 => format!("UPDATE IGNORE projects SET id = {second_id} WHERE id = {first_id}"),
        24 => format!("UPDATE IGNORE people SET id = {second_id} WHERE id = {first_id}"),
        _ => format!("UPDATE IGNORE teams SET code = 't{second_id}e' WHERE code = 't{first_id}e'"),
    }
}

fn create_seeded_rng(default_seed: u64) -> Rng {
    Rng::with_seed(parse_env_var("REPLICATE_TEST_SEED").unwrap_or(default_seed))
}

async fn run_random_writes(harness: &TestHarness, rng: &mut Rng, statement_count: usize, updates_keys: bool) {
    harness
        .execute_sql(&(0..statement_count).map(|_| generate_statement(rng, updates_keys)).collect::<Vec<_>>().join(";"))
        .await;
}

async fn assert_warmed_once(harness: &TestHarness) {
    for mapping in ["tasks", "note_counts"] {
        let warm_counts = harness.get_output_status(mapping, "warms").await;
        assert!(warm_counts.iter().all(|count| *count == 1), "{mapping}: {warm_counts:?}");
    }
}

#[tokio::test]
async fn deletes_cascade_through_unmapped_tables_and_across_crashes() {
    let harness = create_project_harness().await;
    let mut rng = create_seeded_rng(1);
    run_random_writes(&harness, &mut rng, 100, false).await;
    let mut service = harness.start_service().await;
    for round in 0..16 {
        run_random_writes(&harness, &mut rng, 60, false).await;
        if round % 4 == 3 {
            service.kill();
            run_random_writes(&harness, &mut rng, 60, false).await;
            service = harness.start_service().await;
        }
        harness.assert_converged().await;
    }
    assert_warmed_once(&harness).await;
}

#[tokio::test]
async fn interleaved_parent_key_updates_and_deletes_converge() {
    let harness = create_project_harness().await;
    let mut rng = create_seeded_rng(2);
    let _service = harness.start_service().await;
    for round in 0..24 {
        run_random_writes(&harness, &mut rng, if round % 2 == 0 { 60 } else { 6 }, true).await;
        harness.assert_converged().await;
    }
}

#[tokio::test]
async fn cascade_reaches_unlogged_rows_after_a_repair() {
    let harness = create_project_harness().await;
    let _service = harness.start_service().await;
    for command in [&["warm"][..], &["verify", "--repair"]] {
        harness.execute_sql("INSERT INTO teams VALUES ('a'); INSERT INTO people VALUES (1)").await;
        harness.execute_sql("INSERT INTO projects VALUES (1, 'a')").await;
        harness.assert_converged().await;
        harness.execute_sql("SET sql_log_bin = 0; INSERT INTO tasks VALUES (1, 's', 1, 1); SET sql_log_bin = 1").await;
        harness.run_cli(command).await;
        harness.assert_converged().await;
        harness.execute_sql("DELETE FROM teams; DELETE FROM people").await;
        harness.assert_converged().await;
    }
}

async fn insert_large_project(harness: &TestHarness) {
    harness.execute_sql("INSERT INTO teams VALUES ('a'); INSERT INTO people VALUES (1), (2)").await;
    harness.execute_sql("INSERT INTO projects VALUES (1, 'a'), (2, 'a')").await;
    let tasks_query =
        format!("SELECT n, n, IF(n > 3, 1, 2), 1 + n % 2 FROM {}", TestHarness::build_sequence_sql(1, 2_500));
    harness
        .execute_sql(&format!("INSERT INTO tasks {tasks_query}; INSERT INTO notes VALUES (1, 1, 2), (2, 9, 2)"))
        .await;
}

#[tokio::test]
async fn large_cascades_leave_no_entries_or_index_keys_in_redis() {
    let harness = create_project_harness().await;
    insert_large_project(&harness).await;
    let _service = harness.start_service().await;
    for statement in
        ["UPDATE projects SET id = 7 WHERE id = 1", "UPDATE people SET id = 5 WHERE id = 1", "DELETE FROM teams"]
    {
        harness.execute_sql(statement).await;
        harness.assert_converged().await;
    }
    assert_warmed_once(&harness).await;
    assert_eq!(harness.list_keys("*").await, [""; 0]);
    assert_eq!(harness.query_redis::<Vec<String>>(&["KEYS", "replicate:default:redis:*"]).await, [""; 0]);
}

#[tokio::test]
async fn foreign_key_index_is_stored_only_when_required() {
    let harness = TestHarness::new().await;
    harness.execute_sql(PROJECT_SCHEMA).await;
    insert_large_project(&harness).await;
    let index_directory = harness.resolve_path(".replicate/default+redis.index");
    harness.write_mapping("tasks", "table = 'tasks'\n[[redis]]\nkey = 'cached:{id}'\ntype = 'invalidate'").await;
    harness.exclude_from_oracle("tasks");
    harness.run_until_caught_up().await;
    harness.query_redis::<()>(&["MSET", "cached:1", "old", "cached:9", "old"]).await;
    harness.execute_sql("DELETE FROM projects WHERE id = 2").await;
    harness.run_until_caught_up().await;
    assert_eq!(harness.list_keys("cached:*").await, ["cached:9"]);
    assert!(index_directory.exists());

    // Deleting a team already rebuilds its entry, so the cascade to its projects needs no foreign-key index.
    harness.remove_mapping("tasks");
    let teams_mapping = "table = 'teams'\nembed.projects = { table = 'projects', on = { team = 'code' } }\n[[redis]]\nkey = 'team:{code}'";
    harness.write_file("mappings/teams.toml", teams_mapping);
    harness.run_until_caught_up().await;
    assert!(!index_directory.exists());
}

#[tokio::test]
async fn verify_under_cascades_reports_only_real_differences() {
    let harness = create_project_harness().await;
    let mut rng = create_seeded_rng(3);
    harness.execute_sql("INSERT INTO tasks VALUES (99, 'still', NULL, NULL)").await;
    let _service = harness.start_service().await;
    let writer = harness.spawn_workload(4, move |_| generate_statement(&mut rng, false));
    writer.wait_for_commits(100).await;
    for _ in 0..3 {
        harness.run_cli(&["verify"]).await.assert_success();
    }
    harness.query_redis::<()>(&["HSET", "task:99", "slug", "tampered"]).await;
    harness.run_cli(&["verify", "tasks"]).await.assert_exit_code(1).assert_output_contains("task:99");
    writer.stop().await;
}
