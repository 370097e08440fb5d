//! Tests that the JSON Schema and the mapping loader accept the same keys and enum values.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
    sync::LazyLock,
};

use boon::{Compiler, SchemaIndex, Schemas};
use serde_json::{Value as Json, json};

use super::read_project_file;
use crate::harness::servers::process::create_temp_dir;

static SCHEMA: LazyLock<Json> =
    LazyLock::new(|| serde_json::from_str(&read_project_file("deploy/mapping.schema.json")).unwrap());

pub fn is_valid_against_schema(mapping: &Json) -> bool {
    static COMPILED_SCHEMA: LazyLock<(Schemas, SchemaIndex)> = LazyLock::new(|| {
        let mut schemas = Schemas::new();
        let mut compiler = Compiler::new();
        compiler.add_resource("urn:mapping", SCHEMA.clone()).unwrap();
        let index = compiler.compile("urn:mapping", &mut schemas).unwrap();
        (schemas, index)
    });
    COMPILED_SCHEMA.0.validate(mapping, COMPILED_SCHEMA.1).is_ok()
}

/// Loads `mapping` and returns the help text of each error, except for unused keys, which a schema cannot detect.
fn collect_loader_errors(mapping: &Json) -> Vec<String> {
    let directory = create_temp_dir();
    fs::write(directory.path().join("mapping.toml"), toml::to_string(mapping).unwrap()).unwrap();
    let errors = replicate::internal::mapping::load_mappings(
        directory.path(),
        &replicate::internal::connectors::list_section_parsers(),
        Some("shop"),
    )
    .err()
    .unwrap_or_default();
    errors
        .into_iter()
        .filter(|error| !error.message.contains("has no effect"))
        .map(|error| error.help.unwrap_or_default())
        .collect()
}

/// Returns the comma-separated items that follow `prefix` in the help text of the loader's error for `mapping`.
fn parse_loader_suggestions(mapping: &Json, prefix: &str) -> BTreeSet<String> {
    let errors = collect_loader_errors(mapping);
    let help_parts =
        errors.iter().find_map(|help| help.split_once(prefix)).unwrap_or_else(|| panic!("{mapping}: {errors:?}"));
    help_parts.1.split(", ").map(str::to_owned).collect()
}

/// Returns the schema object of each property, keyed by property name, with `$ref` resolved.
fn collect_schema_properties() -> BTreeMap<&'static str, &'static Json> {
    let sections = ["", "/definitions/join", "/definitions/redis", "/definitions/mongo", "/definitions/queue"];
    let sections = sections.into_iter().chain(["/definitions/index/then"]);
    let keys = sections.flat_map(|pointer| SCHEMA.pointer(pointer).unwrap()["properties"].as_object().unwrap());
    let resolve_reference = |property: &'static Json| {
        property["$ref"].as_str().map_or(property, |reference| SCHEMA.pointer(&reference[1..]).unwrap())
    };
    keys.map(|(key, property)| (key.as_str(), resolve_reference(property))).collect()
}

/// Returns a minimal mapping for each kind of section, with the JSON pointer to that section.
fn build_section_examples() -> Vec<(Json, &'static str)> {
    let redis = [
        json!({ "key": "k:{id}" }),
        json!({ "key": "k:{id}", "type": "json" }),
        json!({ "key": "k:{id}", "type": "string", "value": "id" }),
        json!({ "key": "k", "type": "hash_field", "field": "{id}" }),
        json!({ "key": "k", "type": "set", "member": "{id}" }),
        json!({ "key": "k", "type": "zset", "member": "{id}", "score": "id" }),
        json!({ "key": "k:{id}", "type": "invalidate" }),
        json!({ "match": "k:{id}:*", "type": "invalidate" }),
        json!({ "key": "k", "type": "stream" }),
        json!({ "key": "k", "type": "pubsub", "format": "debezium" }),
    ];
    let mongo = json!({ "table": "t", "mongo": [{ "collection": "c" }] });
    let join = json!({ "table": "u", "on": { "id": "id" } });
    let mut sections = vec![
        (mongo.clone(), ""),
        (json!({ "query": "SELECT 1 AS id", "primary_key": ["id"], "mongo": [{ "collection": "c" }] }), ""),
        (mongo.clone(), "/mongo/0"),
        (copy_with_property(&mongo, "/mongo/0", "indexes", json!([{ "keys": ["a"] }])), "/mongo/0/indexes/0"),
        (json!({ "table": "t", "queue": [{ "topic": "t" }] }), "/queue/0"),
        (json!({ "table": "t", "queue": [{ "topic": "t", "format": "debezium" }] }), "/queue/0"),
    ];
    sections.extend(redis.map(|output| (json!({ "table": "t", "redis": [output] }), "/redis/0")));
    for (join_type, pointer) in [("lookup", "/lookup/j"), ("embed", "/embed/j")] {
        let joins = [join.clone(), copy_with_property(&join, "", "value", json!("id"))];
        sections.extend(joins.map(|join| (copy_with_property(&mongo, "", join_type, json!({ "j": join })), pointer)));
    }
    let aggregate_join = copy_with_property(&join, "", "aggregate", json!("count(*)"));
    sections.push((copy_with_property(&mongo, "", "embed", json!({ "j": aggregate_join })), "/embed/j"));
    sections
}

fn copy_with_property(mapping: &Json, section_pointer: &str, key: &str, value: Json) -> Json {
    let mut mapping = mapping.clone();
    mapping.pointer_mut(section_pointer).unwrap()[key] = value;
    mapping
}

#[track_caller]
fn assert_schema_matches_loader(mapping: &Json) {
    let errors = collect_loader_errors(mapping);
    assert_eq!(is_valid_against_schema(mapping), errors.is_empty(), "{mapping}: the loader reports {errors:?}");
}

#[test]
fn schema_and_loader_accept_same_keys_in_every_section() {
    let schema_properties = collect_schema_properties();
    let mut loader_keys = BTreeSet::new();
    for (mapping, pointer) in build_section_examples() {
        assert!(is_valid_against_schema(&mapping) && collect_loader_errors(&mapping).is_empty(), "{mapping}");
        let with_unknown_key = copy_with_property(&mapping, pointer, "nonsense", json!(1));
        assert_schema_matches_loader(&with_unknown_key);
        loader_keys.extend(parse_loader_suggestions(&with_unknown_key, "here you can use "));

        for (key, property) in &schema_properties {
            assert!(property["description"].is_string(), "`{key}` has no description");
            let example =
                ["/examples/0", "/default", "/enum/0"].into_iter().find_map(|pointer| property.pointer(pointer));
            let mut modified_mapping = mapping.clone();
            let section = modified_mapping.pointer_mut(pointer).unwrap().as_object_mut().unwrap();
            if section.remove(*key).is_none() {
                section.insert((*key).to_owned(), example.unwrap().clone());
                // No property accepts a floating-point value.
                assert_schema_matches_loader(&copy_with_property(&mapping, pointer, key, json!(0.5)));
            }
            assert_schema_matches_loader(&modified_mapping);
        }
    }
    assert_eq!(loader_keys, schema_properties.into_keys().map(str::to_owned).collect());
}

#[test]
fn schema_and_loader_accept_same_enum_values() {
    for (key, property) in collect_schema_properties().into_iter().filter(|(_, property)| property["enum"].is_array()) {
        let enum_values: BTreeSet<String> = serde_json::from_value(property["enum"].clone()).unwrap();
        let accepts_key = |(mapping, pointer): &(Json, &str)| {
            is_valid_against_schema(&copy_with_property(mapping, pointer, key, property["enum"][0].clone()))
        };
        for (mapping, pointer) in build_section_examples().into_iter().filter(accepts_key) {
            assert_eq!(
                parse_loader_suggestions(
                    &copy_with_property(&mapping, pointer, key, json!("nonsense")),
                    "here you can use "
                ),
                enum_values,
                "{mapping}"
            );
        }
    }
}

#[test]
fn examples_are_valid_and_invalid_values_are_rejected() {
    for path in
        replicate::internal::mapping::list_mapping_files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("mappings"))
            .unwrap()
    {
        assert!(
            is_valid_against_schema(&toml::from_str(&fs::read_to_string(&path).unwrap()).unwrap()),
            "{}",
            path.display()
        );
    }
    for (is_valid, text) in [
        (true, "include = 'id'\nfields.ship.city = 'city'\n[redis]\nkey = 'k:{id}'\nttl = 90"),
        (false, "[[redis]]\nkey = 'k:{id}'\nttl = 'soon'"),
        (false, "[[redis]]\nkey = 'k'\ntype = 'stream'\nmax_len = 0"),
        (false, "[[redis]]\nkey = 'k'\ntype = 'list'"),
        (false, "[[mongo]]\ncollection = 'c'\nwarm = 'no'"),
        (false, "[[mongo]]\ncollection = 'c'\nindexes = [{ a = 2 }]"),
        (false, "include = [1]\n[[mongo]]\ncollection = 'c'"),
        (false, "lookup.j = { table = 'u', on = {} }\n[[mongo]]\ncollection = 'c'"),
    ] {
        let mapping = toml::from_str(&format!("table = 't'\n{text}")).unwrap();
        assert_eq!(is_valid_against_schema(&mapping), is_valid, "{text}");
        assert_schema_matches_loader(&mapping);
    }
}
