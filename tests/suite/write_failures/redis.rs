//! Redis refuses one output, one entry or a large batch.

use super::wait_for_dead_letter_count;
use crate::harness::{TestHarness, USERS_REDIS_MAPPING, wait_until};

const EVENTS_MAPPING: &str = "table = 'users'\n[[redis]]\nkey = 'events:{id}'\ntype = 'stream'";

async fn count_events(harness: &TestHarness, user_id: u32) -> usize {
    harness.query_redis(&["XLEN", &format!("events:{user_id}")]).await
}

#[tokio::test]
async fn denied_output_stops_alone_and_unclassified_error_affects_one_message() {
    let harness = TestHarness::new().await;
    harness.create_users_table(3).await;
    harness.write_mapping("users", USERS_REDIS_MAPPING).await;
    harness.write_mapping("copies", "table = 'users'\n[[redis]]\nkey = 'copy:{id}'").await;
    harness.write_mapping("events", EVENTS_MAPPING).await;
    harness.exclude_from_oracle("events");
    let server = harness.get_redis().await;
    server.run_command("ACL SETUSER app on >secret ~* +@all").await;
    harness.set_env("REPLICATE_REDIS", &harness.redis_url().replace("//", "//app:secret@"));
    let service = harness.start_service().await;

    server.run_command("ACL SETUSER app resetkeys ~replicate:* ~user:* ~events:*").await;
    harness.execute_sql("UPDATE users SET plan = 'pro'").await;
    let reason = harness.wait_until_stopped("copies").await;
    assert!(reason.contains("grant the ACL user"), "{reason}");
    harness.execute_sql("DELETE FROM users WHERE id = 3").await;
    wait_until("the other output continues", async || harness.list_keys("user:*").await.len() == 2).await;
    server.run_command("ACL SETUSER app ~*").await;
    harness.wait_until_resumed("copies").await;
    harness.assert_converged().await;
    assert_eq!(harness.list_dead_letters().await.len(), 0);
    assert_eq!(harness.get_warm_counts("users").await, [1]);
    assert_eq!(count_events(&harness, 2).await, 1);

    // While one stream is denied, no message of the batch is added, because a restart would repeat it.
    server.run_command("ACL SETUSER app resetkeys ~replicate:* ~user:* ~copy:* ~events:1").await;
    harness.execute_sql("UPDATE users SET plan = 'trial'").await;
    wait_until("the lane waits for the stream", async || service.read_log().contains("will retry: output `")).await;
    assert_eq!(count_events(&harness, 1).await, 1);
    server.run_command("ACL SETUSER app ~*").await;
    harness.assert_converged().await;
    assert_eq!(count_events(&harness, 1).await, 2);

    // `XADD` fails inside `EXEC` once a stream has the highest possible ID.
    server.run_command(&format!("XADD events:1 {0}-{0} message last", u64::MAX)).await;
    harness.execute_sql("UPDATE users SET plan = 'team'").await;
    harness.assert_converged().await;
    wait_for_dead_letter_count(&harness, 1).await;
    assert_eq!(count_events(&harness, 2).await, 3);
}

#[tokio::test]
async fn batches_shrink_to_query_buffer_limit_and_oversized_entry_is_dead_lettered() {
    let harness = TestHarness::new().await;
    let server = harness.start_redis_with_args(&["--client-query-buffer-limit", "1mb"]).await;
    server.run_command("ACL SETUSER app on >secret ~* +@all -config").await;
    harness.set_env("REPLICATE_REDIS", &server.url().replace("//", "//app:secret@"));
    let sequence_sql = TestHarness::build_sequence_sql(1, 400);
    harness.execute_sql("CREATE TABLE files (id INT PRIMARY KEY, body LONGTEXT)").await;
    harness.execute_sql(&format!("INSERT INTO files SELECT n, REPEAT('x', 10000) FROM {sequence_sql}")).await;
    harness.write_mapping("files", "table = 'files'\n[[redis]]\nkey = 'file:{id}'").await;
    let _service = harness.start_service().await;
    harness.execute_sql("UPDATE files SET body = REPEAT('y', 10000)").await;
    harness.assert_converged().await;
    assert_eq!(harness.list_dead_letters().await.len(), 0);

    harness.execute_sql("UPDATE files SET body = REPEAT('z', IF(id = 2, 2000000, 5)) WHERE id <= 3").await;
    harness.wait_until_caught_up().await;
    assert_eq!(harness.find_differences().await, ["missing file:2"]);
    let dead_letters = harness.list_dead_letters().await;
    let [dead_letter] = dead_letters.as_slice() else { panic!("{dead_letters:?}") };
    assert!(dead_letter["error"].to_string().contains("client-query-buffer-limit"), "{dead_letter}");

    server.run_command("CONFIG SET client-query-buffer-limit 1gb").await;
    wait_for_dead_letter_count(&harness, 0).await;
    harness.assert_converged().await;
}

#[tokio::test]
async fn set_is_refreshed_after_type_conflict_and_crash() {
    let harness = TestHarness::new().await;
    harness.create_users_table(5).await;
    harness.write_mapping("ids", "table = 'users'\n[[redis]]\nkey = 'ids'\ntype = 'set'\nmember = '{id}'").await;
    let mut service = harness.start_service().await;
    harness.query_redis::<()>(&["SET", "ids", "text"]).await;
    // The source stalls the refresh, so that the process is killed after it has replaced the key.
    let held_read = harness.mysql_proxy.hold_request("`users`");
    harness.insert_users(6, 1).await;
    wait_until("the key is replaced", async || harness.query_redis::<String>(&["TYPE", "ids"]).await != "string").await;
    service.kill();
    held_read.release();
    let _service = harness.start_service().await;
    assert_eq!(harness.query_redis::<u32>(&["SCARD", "ids"]).await, 6);
}
