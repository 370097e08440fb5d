//! Tests ownership between projects and deployments that share a target.

use std::fs;

use bson::doc;

use crate::harness::{
    TestHarness, USERS_MONGO_MAPPING, USERS_REDIS_MAPPING,
    binary::{CommandOutput, Service},
    servers::redis::cluster::Cluster,
    wait_until,
};

const PAYERS_TABLE_SQL: &str =
    "CREATE TABLE payers (id INT PRIMARY KEY, iban TEXT); INSERT INTO payers VALUES (7, 'x')";

/// A project with its own settings, mappings and state, in a subdirectory of the harness's working directory.
struct Project<'a> {
    harness: &'a TestHarness,
    directory: &'a str,
}

impl<'a> Project<'a> {
    fn create(harness: &'a TestHarness, directory: &'a str, settings: &str, mapping: &str) -> Self {
        fs::create_dir_all(harness.resolve_path(directory).join("mappings")).unwrap();
        harness.write_file(&format!("{directory}/replicate.toml"), settings);
        let project = Self { harness, directory };
        project.write_mapping(mapping);
        project
    }

    /// Creates a project whose deployment name equals its `directory`.
    fn create_named(harness: &'a TestHarness, directory: &'a str, mapping: &str) -> Self {
        Self::create(harness, directory, &format!("name = '{directory}'"), mapping)
    }

    fn write_mapping(&self, mapping: &str) {
        self.harness.write_file(&format!("{0}/mappings/{0}.toml", self.directory), mapping);
    }

    fn spawn_cli(&self, args: &[&str]) -> Service {
        Service::spawn(self.harness.build_command(args).current_dir(self.harness.resolve_path(self.directory)))
    }

    async fn run_cli(&self, args: &[&str]) -> CommandOutput {
        self.spawn_cli(args).wait_for_output().await
    }

    async fn assert_success(&self, args: &[&str]) {
        self.run_cli(args).await.assert_success();
    }

    async fn assert_refused(&self, args: &[&str], expected_text: &str) {
        self.run_cli(args).await.assert_exit_code(2).assert_output_contains(expected_text);
    }
}

/// Returns the index of the one service in `services` that does not exit, after checking the other one's error.
async fn wait_for_single_survivor(services: &mut Vec<Service>, expected_text: &str) -> usize {
    wait_until("one service exits", async || services.iter_mut().any(|service| !service.is_running())).await;
    let survivor = services.iter_mut().position(Service::is_running).expect("only one service exits");
    services.remove(1 - survivor).wait_for_output().await.assert_exit_code(2).assert_output_contains(expected_text);
    survivor
}

#[tokio::test]
async fn second_unnamed_project_is_refused_by_every_writing_command() {
    let harness = TestHarness::new().await;
    harness.set_up_users(3).await;
    harness.execute_sql(PAYERS_TABLE_SQL).await;
    let service = harness.start_service().await;
    let redis_project = Project::create(&harness, "keys", "", "table = 'payers'\n[[redis]]\nkey = 'payer:{id}'");
    for args in [&[][..], &["check"], &["warm"], &["purge"], &["purge", "--yes"], &["verify", "--repair"]] {
        redis_project.assert_refused(args, "another project").await;
    }
    harness.write_file("keys/replicate.toml", "[source]\nmode = 'triggers'");
    redis_project.assert_refused(&["triggers", "install"], "another project").await;
    service.stop().await;
    let mongo_project =
        Project::create(&harness, "documents", "", "table = 'payers'\n[[mongo]]\ncollection = 'payers'");
    for args in [&["--until-caught-up"][..], &["purge", "--yes"]] {
        mongo_project.assert_refused(args, "another project").await;
    }
    assert_eq!(harness.list_keys("payer:*").await, [""; 0]);
    harness.assert_targets_match_source().await;

    // One shared output identifies the project without its state directory, even if that output has changed.
    harness.write_mapping("users", &format!("{USERS_REDIS_MAPPING}ttl = '1h'\n[[redis]]\nkey = 'new:{{id}}'")).await;
    harness.run_cli(&["--until-caught-up", "--state-dir", "new"]).await.assert_success();
    // The state directory identifies it without a shared output.
    harness.write_mapping("users", "table = 'users'\n[[redis]]\nkey = 'newer:{id}'").await;
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
}

#[tokio::test]
async fn one_of_two_simultaneous_starts_is_refused() {
    let harness = TestHarness::new().await;
    harness.create_users_table(0).await;
    harness.get_mongo_database().await;
    let cluster = Cluster::start(None).await.unwrap();
    let standalone_url = harness.get_redis().await.url();
    let adopting_mapping = format!("{USERS_MONGO_MAPPING}adopt = true");
    for (directories, redis_url, mapping) in [
        (["a", "b"], &standalone_url, USERS_REDIS_MAPPING),
        (["c", "d"], &cluster.nodes[0].url(), USERS_REDIS_MAPPING),
        (["e", "f"], &standalone_url, &adopting_mapping),
    ] {
        harness.set_env("REPLICATE_REDIS", redis_url);
        let projects = directories.map(|directory| Project::create_named(&harness, directory, mapping));
        let mut services = projects.iter().map(|project| project.spawn_cli(&[])).collect();
        let survivor = wait_for_single_survivor(&mut services, "which the deployment").await;
        projects[survivor].assert_success(&["wait"]).await;
    }

    let projects = ["g", "h"].map(|directory| {
        Project::create(&harness, directory, "", &format!("table = 'users'\n[[redis]]\nkey = '{directory}:{{id}}'"))
    });
    let mut services = projects.iter().map(|project| project.spawn_cli(&[])).collect();
    let survivor = wait_for_single_survivor(&mut services, "another project").await;
    projects[survivor].assert_success(&["wait"]).await;
}

#[tokio::test]
async fn overlap_with_another_deployment_is_refused() {
    let harness = TestHarness::new().await;
    harness.create_users_table(0).await;
    harness.get_redis().await;
    harness.get_mongo_database().await;
    let database = &harness.database;
    let owner_mapping = format!(
        "table = 'users'\ninclude = ['name']\n[[redis]]\nkey = 'user:{{id}}'\n[[mongo]]\ncollection = 'users'\n\
         [[mongo]]\ncollection = '{database}_crm.people'\nwrite = 'merge'"
    );
    let owner = Project::create(&harness, "shop", "name = 'shop'\n[targets.redis]\nprefix = 'a:'", &owner_mapping);
    let _service = owner.spawn_cli(&[]);
    owner.assert_success(&["wait"]).await;

    let merge_section = format!("[[mongo]]\ncollection = '{database}_crm.people'\nwrite = 'merge'");
    let crm_url = harness.mongo_url().replace(database, &format!("{database}_crm"));
    harness.set_env("REPLICATE_MONGO", &crm_url);
    for (prefix, sections, is_refused) in [
        ("a:", "[[redis]]\nkey = 'user:{id}'".to_owned(), true),
        ("a:", "[[redis]]\nkey = 'user:1{id}'\nadopt = true".to_owned(), true),
        ("a:", "[[redis]]\nmatch = 'user:*'\ntype = 'invalidate'".to_owned(), true),
        ("", "[[redis]]\nkey = 'a:user:{id}'".to_owned(), true),
        ("a:us", "[[redis]]\nkey = 'er:{id}'".to_owned(), true),
        ("a:", "[[redis]]\nkey = 'user:{id}:cart'".to_owned(), false),
        ("b:", "[[redis]]\nkey = 'user:{id}'".to_owned(), false),
        ("", format!("[[mongo]]\ncollection = '{database}.users'\nadopt = true"), true),
        ("", "[[mongo]]\ncollection = 'people'".to_owned(), true),
        ("", format!("{merge_section}\ninclude = ['name', 'plan']"), true),
        ("", format!("{merge_section}\ninclude = ['plan']"), false),
    ] {
        let settings = format!("name = 'billing'\n[targets.redis]\nprefix = '{prefix}'");
        let project = Project::create(&harness, "billing", &settings, &format!("table = 'users'\n{sections}"));
        let output = project.run_cli(&["check"]).await;
        assert_eq!(output.exit_code, Some(if is_refused { 2 } else { 0 }), "{sections}: {output}");
        assert_eq!(output.contains("the deployment `shop` owns"), is_refused, "{sections}: {output}");
    }
}

#[tokio::test]
async fn ownership_is_handed_over_by_adoption_and_released_by_purge() {
    let harness = TestHarness::new().await;
    harness.create_users_table(2).await;
    harness.execute_sql(PAYERS_TABLE_SQL).await;
    let build_mapping = |table, options| {
        format!(
            "table = '{table}'\n[[redis]]\nkey = 'user:{{id}}'\n{options}\n[[mongo]]\ncollection = 'users'\n{options}"
        )
    };
    harness.write_mapping("users", &build_mapping("users", "")).await;
    harness.run_until_caught_up().await;
    // A deployment without claims, as one that an earlier release has stored, records them when it starts.
    harness.query_redis::<()>(&["DEL", "replicate:owners"]).await;
    harness.get_collection("_replicate").await.delete_one(doc! { "_id": "owners" }).await.unwrap();
    let service = harness.start_service().await;
    assert_eq!(harness.get_warm_counts("users").await, [1, 1]);

    let billing = Project::create_named(&harness, "billing", &build_mapping("payers", "adopt = true"));
    billing.assert_refused(&["warm"], "the deployment `default` owns").await;
    service.stop().await;
    billing.assert_success(&["--until-caught-up"]).await;
    harness.run_cli(&["--until-caught-up"]).await.assert_exit_code(2).assert_output_contains("`billing` owns");

    let other_mapping = "table = 'users'\n[[redis]]\nkey = 'other:{id}'";
    harness.write_mapping("users", other_mapping).await;
    harness.run_cli(&["purge", "--yes"]).await.assert_success().assert_output_contains("nothing to purge");
    assert_eq!(harness.list_keys("user:*").await, ["user:7"]);
    assert_eq!(harness.find_documents("users").await.len(), 1);

    billing.write_mapping("table = 'payers'\n[[redis]]\nkey = 'payer:{id}'");
    billing.assert_success(&["purge", "--yes"]).await;
    harness.write_mapping("users", &build_mapping("users", "")).await;
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
}
