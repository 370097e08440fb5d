//! Tests the reduced form of each fault that the generated scenarios have exposed.

use crate::harness::TestHarness;

#[tokio::test]
async fn entries_with_keys_of_a_previous_type_are_deleted() {
    let harness = TestHarness::new().await;
    harness.execute_sql("CREATE TABLE t (id VARCHAR(9) PRIMARY KEY); INSERT INTO t VALUES ('01'), ('2')").await;
    harness.write_mapping("t", "table = 't'\n[[redis]]\nkey = 't:{id}'").await;
    let _service = harness.start_service().await;
    for (column_type, expected_keys) in [("INT", ["t:1", "t:2"]), ("VARBINARY(9)", ["t:31", "t:32"])] {
        harness.execute_sql(&format!("ALTER TABLE t MODIFY id {column_type} NOT NULL")).await;
        harness.wait_until_caught_up().await;
        assert_eq!(harness.list_keys("*").await, expected_keys);
    }
}
