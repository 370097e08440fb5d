//! Tests that a lane which fails, or which cannot stop in time, affects neither the process nor another lane.

use crate::{
    harness::{
        TestHarness, USERS_MONGO_MAPPING, USERS_REDIS_MAPPING,
        fault_proxy::{Direction, Fault, TriggerCondition},
    },
    http_endpoints::HttpService,
};

const CHECKPOINT_KEY: &str = "replicate:default:redis";

#[tokio::test]
async fn lane_with_fatal_error_restarts_while_other_lane_continues() {
    let harness = TestHarness::new().await;
    harness.set_up_users(5).await;
    let server = HttpService::start(&harness, &[]).await;
    harness.query_redis::<()>(&["HSET", CHECKPOINT_KEY, "turn", "other", "progress", "not JSON"]).await;
    server.wait_for_response("/healthz", 503, "redis: running the lane").await;

    harness.execute_sql("UPDATE users SET plan = 'pro'").await;
    harness.run_cli(&["wait", "--target", "mongo", "--timeout", "60s"]).await.assert_success();
    assert_eq!(harness.find_differences_in("mongo").await, [""; 0]);

    harness.query_redis::<()>(&["DEL", CHECKPOINT_KEY]).await;
    harness.assert_converged().await;
    server.wait_for_response("/healthz", 200, "ok").await;
}

#[tokio::test]
async fn lane_removed_during_outage_restarts_when_its_mapping_is_restored() {
    let harness = TestHarness::new().await;
    harness.create_users_table(5).await;
    harness.write_mapping("users", USERS_REDIS_MAPPING).await;
    harness.write_mapping("documents", USERS_MONGO_MAPPING).await;
    harness.set_env("REPLICATE_STALL_TIMEOUT", "10m");
    let service = harness.start_service().await;
    // The held write is never answered, so only an abort ends the lane's task.
    let held_write = harness.redis_proxy.hold_request("unanswered");
    harness.execute_sql("UPDATE users SET plan = 'unanswered' WHERE id = 1").await;
    held_write.wait_until_triggered().await;
    harness.remove_mapping("users");
    service.wait_for_log("shutdown timeout").await;

    harness.write_mapping("users", USERS_REDIS_MAPPING).await;
    harness.execute_sql("UPDATE users SET plan = 'pro'").await;
    harness.assert_converged().await;
}

#[tokio::test]
async fn stream_that_fails_after_each_reconnect_is_not_logged_as_recovered() {
    let harness = TestHarness::new().await;
    harness.create_users_table(5).await;
    harness.write_mapping("users", USERS_REDIS_MAPPING).await;
    let service = harness.start_service().await;
    let arm_disconnect = || {
        harness.mysql_proxy.inject_fault(
            Direction::Replies,
            TriggerCondition::Contains("undelivered"),
            Fault::Disconnect,
        )
    };
    let disconnects: Vec<_> = (0..5).map(|_| arm_disconnect()).collect();
    harness.execute_sql("UPDATE users SET plan = 'undelivered' WHERE id = 1").await;
    for disconnect in disconnects {
        disconnect.wait_until_triggered().await;
    }
    harness.assert_converged().await;
    service.wait_for_log("succeeded after retrying").await;
    // The first reconnect may still advance the position, past the events that precede the update.
    let log = service.read_log();
    assert!(log.matches("following the source succeeded after retrying").count() <= 2, "{log}");
}
