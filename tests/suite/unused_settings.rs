//! Tests that each mapping key, setting and flag either has an effect or is refused.

use crate::harness::{TestHarness, USERS_REDIS_MAPPING, wait_until};

const INVALIDATE_OUTPUT: &str = "[[redis]]\ntype = 'invalidate'\nkey = 'page:{id}'";
const HASH_OUTPUT: &str = "[[redis]]\nkey = 'user:{id}'";
const EMBED: &str = "[embed.items]\ntable = 'items'\non = { user_id = 'id' }";
const QUERY: &str = "query = 'SELECT 1 AS id'\nprimary_key = ['id']";
const BROKER_SETTINGS: &str = "[source]\nqueue = 'changes'\nformat = 'json'";

#[tokio::test]
async fn mapping_key_without_effect_is_refused() {
    let harness = TestHarness::new().await;
    let table = "table = 'users'";
    let nested_lookup = "lookup.tag = { table = 'tags', on = { id = 'tag_id' } }";
    for (lines, expected_error) in [
        (&[table, EMBED, INVALIDATE_OUTPUT][..], Some("the embed `items` has no effect")),
        (&[table, "exclude = ['items']", EMBED, HASH_OUTPUT], Some("the embed `items` has no effect")),
        (&[table, EMBED, INVALIDATE_OUTPUT, "exclude = ['items']"], Some("unknown key `exclude`")),
        (&[table, EMBED, INVALIDATE_OUTPUT, HASH_OUTPUT], None),
        (&[table, "include = ['name']", INVALIDATE_OUTPUT], None),
        (&[table, "case = 'camel'", INVALIDATE_OUTPUT], Some("`case` has no effect")),
        (&[table, "filter = 'id > 1'", INVALIDATE_OUTPUT], None),
        (&[table, "fields.twice = 'id * 2'", HASH_OUTPUT, "include = ['id']"], Some("`twice` has no effect")),
        (&[table, "rename.plan = 'tier'", "exclude = ['plan']", HASH_OUTPUT], Some("renaming `plan` has no effect")),
        (&[table, "rename.plan = 'tier'", HASH_OUTPUT, "include = ['id']"], Some("renaming `plan` has no effect")),
        (&[table, "rename.plan = 'tier'", HASH_OUTPUT, "include = ['plan']"], None),
        (&[table, EMBED, "aggregate = 'count(*)'", "order_by = 'id'", HASH_OUTPUT], Some("`order_by` has no effect")),
        (&[table, EMBED, "value = 'id'", nested_lookup, HASH_OUTPUT], Some("the lookup `tag` has no effect")),
        (&[table, EMBED, "value = 'tag.name'", nested_lookup, HASH_OUTPUT], None),
        (&[QUERY, HASH_OUTPUT, "warm = false"], Some("would never have entries")),
        (&[QUERY, INVALIDATE_OUTPUT, "again_after = '1s'"], Some("`again_after` has no effect")),
        (&[QUERY, "params = { since = 1 }", HASH_OUTPUT], Some("`since` has no effect")),
    ] {
        harness.write_file("mappings/users.toml", &lines.join("\n"));
        let output = harness.run_cli(&["check", "--offline"]).await;
        match expected_error {
            Some(expected_error) => output.assert_exit_code(2).assert_output_contains(expected_error),
            None => output.assert_success(),
        };
    }
}

#[tokio::test]
async fn setting_or_flag_without_effect_is_refused() {
    let harness = TestHarness::new().await;
    harness.write_mapping("users", &format!("{USERS_REDIS_MAPPING}warm = true")).await;
    // Each command fails before it connects to this URL.
    let broker_url = format!("amqp://127.0.0.1:{}", harness.mongo_proxy.port());
    let external_table = "[source]\nmode = 'triggers'\nselect = 'a'\nacknowledge = ':ids'\nstatus_table = 'b'";
    for (settings, args, expected_error) in [
        (BROKER_SETTINGS, &["check", "--source", &broker_url][..], "`warm = true` has no effect"),
        (external_table, &["check"], "`status_table` has no effect"),
        ("", &["wait", "--max-rows-per-second", "5"], "--max-rows-per-second has no effect"),
        ("", &["--until-caught-up", "--json"], "--json has no effect"),
        ("name = '${UNSET_NAME}'", &["check"], "UNSET_NAME is not set"),
        ("[source]\nmode = '${UNSET_MODE:-trigers}'", &["check"], "unknown `mode`"),
        ("[targets.redis]\nprefix = '${STAGE-dev}:'", &["check"], "does not start a valid reference"),
    ] {
        harness.write_file("replicate.toml", settings);
        harness.run_cli(args).await.assert_exit_code(2).assert_output_contains(expected_error);
    }
    harness.write_mapping("users", USERS_REDIS_MAPPING).await;
    harness.write_file("replicate.toml", &format!("{BROKER_SETTINGS}\n[warm]\nmax_rows_per_second = 5"));
    let output = harness.run_cli(&["check", "--source", &broker_url]).await;
    output.assert_exit_code(2).assert_output_contains("`max_rows_per_second` has no effect");
}

#[tokio::test]
async fn variables_are_expanded_in_every_string() {
    let harness = TestHarness::new().await;
    harness.create_users_table(1).await;
    harness.write_mapping("users", USERS_REDIS_MAPPING).await;
    let settings = format!(
        "name = '${{STAGE}}'\n[source]\nmode = '${{EMPTY:-binlog}}'\n\
         [targets.redis]\nurl = '${{UNSET_URL:-{}}}'\nprefix = '${{STAGE}}:$${{x}}:'",
        harness.redis_url()
    );
    harness.write_file("replicate.toml", &settings);
    for (name, value) in [("STAGE", "dev"), ("EMPTY", ""), ("REPLICATE_REDIS", "")] {
        harness.set_env(name, value);
    }
    harness.run_until_caught_up().await;
    let expected_keys = ["replicate:dev:redis", "replicate:owners", "user:1"].map(|key| format!("dev:${{x}}:{key}"));
    assert_eq!(harness.list_keys("*").await, expected_keys);
}

#[tokio::test]
async fn rate_limit_of_warm_applies_to_running_service() {
    let harness = TestHarness::new().await;
    harness.create_users_table(400).await;
    harness.write_mapping("users", &format!("{USERS_REDIS_MAPPING}warm = false")).await;
    let _service = harness.start_service().await;
    // At this rate a page has one row, whereas an unlimited warm writes all rows in one batch.
    let _warm = harness.spawn_cli(&["warm", "--where", "id > 0", "--max-rows-per-second", "1"]);
    wait_until("the warm writes an entry", async || !harness.list_keys("*").await.is_empty()).await;
    assert!(harness.list_keys("*").await.len() < 400);

    harness.run_cli(&["warm", "--where", "id > 0"]).await.assert_success();
    assert_eq!(harness.list_keys("*").await.len(), 400);
}
