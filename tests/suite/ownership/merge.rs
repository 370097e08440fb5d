//! Tests which fields a `merge` output owns as its mapping and its table change.

use bson::{Document, doc};

use crate::harness::TestHarness;

async fn write_merge_mapping(harness: &TestHarness, options: &str) {
    let mapping = format!("table = 'users'\n[[mongo]]\ncollection = 'users'\nwrite = 'merge'\n{options}");
    harness.write_mapping("users", &mapping).await;
}

async fn set_application_fields(harness: &TestHarness, id: i32, fields: Document) {
    harness.get_collection("users").await.update_one(doc! { "_id": id }, doc! { "$set": fields }).await.unwrap();
}

#[tokio::test]
async fn field_is_unset_when_it_leaves_the_mapping() {
    let harness = TestHarness::new().await;
    harness.create_users_table(3).await;
    write_merge_mapping(&harness, "exclude = ['id']").await;
    harness.run_until_caught_up().await;
    set_application_fields(&harness, 1, doc! { "seen": 1 }).await;
    set_application_fields(&harness, 2, doc! { "seen": 2 }).await;

    write_merge_mapping(&harness, "exclude = ['id', 'plan']").await;
    harness.run_cli(&["verify"]).await.assert_exit_code(1).assert_output_contains("plan");
    harness.execute_sql("DELETE FROM users WHERE id > 1").await;
    // The process crashes after it has committed the new mapping, and before it has unset the field.
    let held_request = harness.mongo_proxy.hold_request("plan\0\x01\0\0\0");
    let mut service = harness.spawn_cli(&[]);
    held_request.wait_until_triggered().await;
    service.kill();
    harness.mongo_proxy.close_connections();
    let _service = harness.start_service().await;
    let application_document = doc! { "_id": 2, "seen": 2 };
    let expected = [doc! { "_id": 1, "name": "name 1", "visits": 0, "seen": 1 }, application_document.clone()];
    assert_eq!(harness.find_documents("users").await, expected);

    write_merge_mapping(&harness, "exclude = ['id', 'plan']\nrename = { name = 'title' }").await;
    harness.wait_until_caught_up().await;
    harness.execute_sql("ALTER TABLE users DROP visits").await;
    harness.wait_until_caught_up().await;
    let expected = [doc! { "_id": 1, "seen": 1, "title": "name 1" }, application_document];
    assert_eq!(harness.find_documents("users").await, expected);

    // A field that has been removed belongs to the application.
    set_application_fields(&harness, 1, doc! { "plan": "external" }).await;
    harness.run_cli(&["verify"]).await.assert_success();
    harness.execute_sql("DELETE FROM users").await;
    harness.wait_until_caught_up().await;
    assert_eq!(harness.find_documents("users").await[0], doc! { "_id": 1, "seen": 1, "plan": "external" });
    assert_eq!(harness.get_output_status("users", "state").await, ["live"]);
}

#[tokio::test]
async fn added_column_requires_adoption_if_documents_have_its_field() {
    let harness = TestHarness::new().await;
    harness.create_users_table(1).await;
    write_merge_mapping(&harness, "").await;
    let service = harness.start_service().await;
    set_application_fields(&harness, 1, doc! { "notes": "external", "tags": "external" }).await;
    let get_field = async |name| harness.find_documents("users").await[0].get_str(name).unwrap().to_owned();

    harness.execute_sql("ALTER TABLE users ADD city VARCHAR(9) DEFAULT 'Oslo'").await;
    harness.wait_until_caught_up().await;
    assert_eq!(get_field("city").await, "Oslo");
    harness.execute_sql("ALTER TABLE users ADD notes VARCHAR(9); UPDATE users SET notes = 'source'").await;
    harness.run_cli(&["wait"]).await.assert_exit_code(1).assert_output_contains("overwrite `notes`");
    assert_eq!(get_field("notes").await, "external");
    write_merge_mapping(&harness, "exclude = ['notes']").await;
    harness.wait_until_caught_up().await;
    service.stop().await;

    harness.execute_sql("ALTER TABLE users ADD tags VARCHAR(9); UPDATE users SET tags = 'source'").await;
    harness.run_cli(&["check"]).await.assert_exit_code(2).assert_output_contains("overwrite `tags`");
    harness.run_cli(&["--until-caught-up"]).await.assert_exit_code(1).assert_output_contains("adopt");
    assert_eq!(get_field("tags").await, "external");
    write_merge_mapping(&harness, "exclude = ['notes']\nadopt = true").await;
    harness.run_until_caught_up().await;
    assert_eq!([get_field("notes").await, get_field("tags").await], ["external", "source"]);
}
