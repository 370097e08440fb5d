//! MongoDB has unique indexes, which the source's rows satisfy before and after each change, but not in between.

use bson::{Document, doc};

use super::wait_for_dead_letter_count;
use crate::harness::TestHarness;

const ROW_COUNT: u32 = 5_000;
const COLLECTIONS: [&str; 4] = ["plain", "compound", "collated", "merged"];

/// Maps the table `accounts` to each of `COLLECTIONS`, and creates their unique indexes.
async fn set_up_accounts(harness: &TestHarness) {
    let sequence_sql = TestHarness::build_sequence_sql(1, ROW_COUNT);
    harness
        .execute_sql(&format!(
            "CREATE TABLE teams (id INT PRIMARY KEY); INSERT INTO teams VALUES (1), (2), (3);
             CREATE TABLE accounts (id INT PRIMARY KEY, team_id INT NOT NULL, region INT NOT NULL DEFAULT 1,
                 email VARCHAR(40) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin UNIQUE,
                 FOREIGN KEY (team_id) REFERENCES teams (id) ON DELETE CASCADE);
             INSERT INTO accounts (id, team_id, email) SELECT n, IF(n = 100, 2, 1), CONCAT('user', n) FROM {sequence_sql}"
        ))
        .await;
    let indexes = [
        doc! { "key": { "email": 1 } },
        doc! { "key": { "region": 1, "email": -1 }, "partialFilterExpression": { "region": { "$gt": 0 } } },
        doc! { "key": { "email": 1 }, "collation": { "locale": "en", "strength": 2 } },
        doc! { "key": { "email": 1, "tenant": 1 } },
    ];
    for (collection, mut index) in COLLECTIONS.into_iter().zip(indexes) {
        let write_mode = if collection == "merged" { "merge" } else { "replace" };
        let mapping = format!("table = 'accounts'\n[[mongo]]\ncollection = '{collection}'\nwrite = '{write_mode}'");
        harness.write_mapping(collection, &mapping).await;
        index.extend(doc! { "name": "one email", "unique": true });
        let create_index = doc! { "createIndexes": collection, "indexes": [index] };
        harness.get_mongo_database().await.run_command(create_index).await.unwrap();
    }
}

async fn assert_converged_without_dead_letters(harness: &TestHarness) {
    harness.assert_converged().await;
    let dead_letters = harness.list_dead_letters().await;
    assert!(dead_letters.is_empty(), "{dead_letters:?}");
}

async fn find_account(harness: &TestHarness, collection: &str, id: i32) -> Document {
    harness.get_collection(collection).await.find_one(doc! { "_id": id }).await.unwrap().expect("the document exists")
}

#[tokio::test]
async fn conflicts_converge_without_losing_documents_or_application_fields() {
    let harness = TestHarness::new().await;
    set_up_accounts(&harness).await;
    let mut service = harness.start_service().await;
    let merged = harness.get_collection("merged").await;
    let shared_ids: Vec<_> = (10..60).chain([1, i64::from(ROW_COUNT)]).collect();
    merged
        .update_many(doc! { "_id": { "$in": shared_ids.clone() } }, doc! { "$set": { "tenant": "acme" } })
        .await
        .unwrap();

    // One transaction has a cycle of 10 rows, a swap with NULL, and a chain of 30 rows against the order of their ids.
    harness.execute_sql("UPDATE accounts SET email = NULL WHERE id = 20").await;
    harness.wait_until_caught_up().await;
    harness
        .execute_sql(
            "BEGIN; UPDATE accounts SET email = CONCAT('spare', id) WHERE id BETWEEN 10 AND 59;
             UPDATE accounts SET email = CASE WHEN id < 20 THEN CONCAT('user', 10 + (id + 1) % 10)
                 WHEN id = 20 THEN 'user21' WHEN id = 21 THEN NULL WHEN id < 30 THEN CONCAT('user', id)
                 WHEN id < 59 THEN CONCAT('user', id + 1) ELSE 'last' END WHERE id BETWEEN 10 AND 59; COMMIT",
        )
        .await;
    assert_converged_without_dead_letters(&harness).await;

    // The first and the last row, which a warm writes in different batches, swap their values without row events.
    harness
        .execute_sql(&format!(
            "SET sql_log_bin = 0; UPDATE accounts SET email = 'spare' WHERE id = 1;
             UPDATE accounts SET email = 'user1' WHERE id = {ROW_COUNT};
             UPDATE accounts SET email = 'user{ROW_COUNT}' WHERE id = 1"
        ))
        .await;
    harness.run_cli(&["warm"]).await.assert_success();
    assert_converged_without_dead_letters(&harness).await;

    // A cascade frees a value, and the same transaction reuses it.
    harness
        .execute_sql(
            "BEGIN; DELETE FROM teams WHERE id = 2; UPDATE accounts SET email = 'user100' WHERE id = 2; COMMIT",
        )
        .await;
    assert_converged_without_dead_letters(&harness).await;
    assert_eq!(merged.count_documents(doc! { "tenant": "acme" }).await.unwrap(), shared_ids.len() as u64);

    // Under the collation, these rows conflict with valid ones. All documents keep their values, also after a restart.
    harness.execute_sql("UPDATE accounts SET email = CONCAT('USER', id + 2) WHERE id IN (3, 4)").await;
    harness.wait_until_caught_up().await;
    service.kill();
    let _service = harness.start_service().await;
    wait_for_dead_letter_count(&harness, 2).await;
    for id in 3..=6 {
        assert_eq!(find_account(&harness, "collated", id).await.get_str("email").unwrap(), format!("user{id}"));
    }
    harness.execute_sql("DELETE FROM accounts WHERE id = 5").await;
    harness.wait_until_caught_up().await;
    assert_eq!(find_account(&harness, "collated", 3).await.get_str("email").unwrap(), "USER5");

    // Row 21 has the only null key for this tenant, so the fields of row 30 cannot be unset. They block no other row.
    harness.execute_sql("DELETE FROM accounts WHERE id = 30; UPDATE accounts SET email = 'user31' WHERE id = 12").await;
    harness.wait_until_caught_up().await;
    assert_eq!(find_account(&harness, "merged", 12).await.get_str("email").unwrap(), "user31");
    assert_eq!(find_account(&harness, "merged", 30).await.get_str("tenant").unwrap(), "acme");

    // A retry must not restore a row that was removed without row events.
    merged.update_many(doc! {}, doc! { "$unset": { "tenant": 1 } }).await.unwrap();
    harness.execute_sql("TRUNCATE accounts; INSERT INTO accounts (id, team_id, email) VALUES (7, 3, 'new')").await;
    harness.assert_converged().await;
    assert_eq!(harness.find_documents("collated").await.len(), 1);
}
