//! Tests loading of mapping directories, and the errors that are detected without the source.

use std::fs;

use super::*;
use crate::{connectors, mapping::load_mappings};

fn build_mapping(key: &str) -> String {
    format!("table = \"users\"\n\n[[redis]]\nkey = \"{key}:{{id}}\"\n")
}

#[test]
fn directory_may_contain_symlinks_backups_and_windows_encodings() {
    let directory = tempfile::tempdir().unwrap();
    let build_path = |name: &str| directory.path().join(name);
    assert!(
        load_mappings(&build_path("none"), &connectors::list_section_parsers(), None).unwrap_err()[0]
            .message
            .contains("cannot read the directory")
    );
    assert!(
        load_mappings(directory.path(), &connectors::list_section_parsers(), None).unwrap_err()[0]
            .message
            .contains("no .toml files")
    );

    fs::write(build_path("a.TOML"), format!("\u{FEFF}{}", build_mapping("a").replace('\n', "\r\n"))).unwrap();
    let utf16 = format!("\u{FEFF}{}", build_mapping("b")).encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    fs::write(build_path("b.toml"), utf16).unwrap();
    fs::create_dir(build_path("..data")).unwrap();
    fs::write(build_path("..data/c.toml"), build_mapping("c")).unwrap();
    std::os::unix::fs::symlink("..data/c.toml", build_path("c.toml")).unwrap();
    std::os::unix::fs::symlink("nowhere", build_path(".#a.toml")).unwrap();
    for ignored_name in ["a.toml~", "a.toml.bak", "._a.toml", "#a.toml#", "README.md"] {
        fs::write(build_path(ignored_name), "not a mapping").unwrap();
    }
    let outputs = load_mappings(directory.path(), &connectors::list_section_parsers(), Some("shop")).unwrap();
    let actual: Vec<_> = outputs.iter().map(|output| format!("{} {}", output.mapping, output.id)).collect();
    assert_eq!(actual, ["a a:{id}", "b b:{id}", "c c:{id}"]);
    assert!(outputs[0].uses_default_database);
    assert!(
        load_mappings(directory.path(), &connectors::list_section_parsers(), None).unwrap_err()[0]
            .message
            .contains("has no database")
    );

    fs::write(build_path("d.toml"), b"# caf\xE9\n").unwrap();
    fs::write(build_path("e.toml"), "#".repeat(300_000)).unwrap();
    std::os::unix::fs::symlink("nowhere", build_path("f.toml")).unwrap();
    fs::write(build_path("g.toml"), build_mapping("a")).unwrap();
    let errors = load_mappings(directory.path(), &connectors::list_section_parsers(), Some("shop")).unwrap_err();
    assert_eq!(errors.len(), 4);
    for (error, expected_fragment) in errors.iter().zip(["not UTF-8", "larger than 256 KiB", "cannot read", "overlap"])
    {
        assert!(error.message.contains(expected_fragment), "{error}");
    }
}

#[test]
fn all_errors_of_file_are_reported_in_order() {
    let text = "table = 'users'\nexlude = ['a']\n[[redis]]\nkey = 'u:{id'\nttl = 'soon'\n[[mongo]]\ncollection = 5";
    let errors = parse_mapping(text).unwrap_err();
    let positions: Vec<_> =
        errors.iter().map(|error| error.location.as_ref().map(|location| (location.line, location.column))).collect();
    assert_eq!(positions, [(2, 1), (4, 10), (5, 7), (7, 14)].map(Some));
    assert!(errors[0].help.as_ref().unwrap().starts_with("did you mean `exclude`?"));

    let oversized_mapping: String = (0..20_000).map(|n| format!("k{n} = 1\n")).collect();
    assert_eq!(parse_mapping(&oversized_mapping).unwrap_err().len(), 101);
}

#[test]
fn invalid_output_is_rejected_offline() {
    for (output, expected_fragments) in [
        ("", &["no outputs"][..]),
        ("[[redis]]\nkey = u:1", &["invalid TOML", ":3:"]),
        ("[[redis]]\nkey\u{A0}= 'a'", &["U+00A0"]),
        ("[[redis]]\nttl = 5", &["`key` is missing"]),
        ("[[redis]]\nkey = 'a'\nKEY = 'b'", &["duplicate key `KEY`"]),
        ("[[redis]]\nkey = 'a'\ntype = 'jsno'", &["did you mean `json`?"]),
        ("[[redis]]\nkey = 'a'\nwarm = 'no'", &["true or false"]),
        ("[[redis]]\nkey = 'a'\nttl = 0", &["between a millisecond"]),
        ("[[redis]]\nkey = 'a'\nttl = '5M'", &["\"15m\""]),
        ("[[redis]]\nkey = 'a}'", &["unmatched `}`"]),
        ("[[redis]]\nkey = 'a{ }'", &["placeholder is empty"]),
        ("[[redis]]\nkey = 'a{now()}'", &["NOW depends on the time"]),
        ("[[redis]]\nkey = 'replicate:{id}'", &["reserved for internal state"]),
        ("[[redis]]\nkey = 'a'\ntype = 'zset'\nmember = '{id}'", &["`score` is missing"]),
        (
            "[[redis]]\nkey = 'a'\ntype = 'set'\nmember = '{id}'\nttl = 5",
            &["`ttl` is not supported", "hash, json or string"],
        ),
        ("[[redis]]\nkey = 'a'\ntype = 'invalidate'\nmatch = 'a*'", &["unknown key `key`"]),
        ("[[redis]]\nkey = 'a'\ntype = 'stream'\nformat = 'avro'", &["unknown format `avro`", "maxwell"]),
        ("[[queue]]\ntopic = 'a'\nschema = false", &["only `debezium`"]),
        ("[[queue]]\nformat = 'canal'", &["`topic` is missing"]),
        ("[[mongo]]\ncollection = '_replicate_x'", &["reserved"]),
        ("[[mongo]]\ncollection = 'system.users'", &["reserved"]),
        ("[[mongo]]\ncollection = 'shop.system.js'", &["reserved"]),
        ("[[mongo]]\ncollection = 'my db.users'", &["invalid MongoDB database name"]),
        ("[[mongo]]\ncollection = 'users_{_table}'", &["no placeholders"]),
        ("[[mongo]]\ncollection = 'u'\n[[mongo]]\ncollection = 'u'", &["overlap", "test.toml:2"]),
        ("[[mongo]]\ncollection = 'u'\ntarget = 'x'\n[[redis]]\nkey = 'u'\ntarget = 'x'", &["different kinds"]),
    ] {
        let text = format!("table = 'users'\n{output}");
        assert!(parse_mapping(&text).is_err(), "{output}");
        assert_rejected(&text, &[], expected_fragments);
    }
}

#[test]
fn column_names_may_be_keywords_or_contain_special_characters() {
    let columns = ["key", "order", "2fa", "first name", "a}`b", "Größe"].map(|name| (name, build_int_type()));
    let mapping = "table = '`a.b`'\n[[redis]]\nkey = 'k:{key}:{order}:{2fa}:{`first name`}:{`a}``b`}:{GRÖßE}'\ninclude = 'first name'";
    let dotted_table = Table { name: TableName::new("shop", "a.b"), ..build_table("shop.t", &columns, &[&[0]]) };
    assert_entry(
        mapping,
        &[dotted_table],
        &build_row([1, 2, 3, 4, 5, 6].map(Value::Int)),
        "k:1:2:3:4:5:6",
        "first name=4",
    );
}

#[test]
fn outputs_sharing_key_get_distinct_ids() {
    let outputs =
        parse_mapping(&format!("table = 'users'\n{}", "[[redis]]\ntype = 'stream'\nkey = 'log'\n".repeat(2))).unwrap();
    assert_eq!([&*outputs[0].id, &outputs[1].id], ["stream log from shop.users", "stream log from shop.users #2"]);
}

#[test]
fn mutated_mappings_do_not_panic() {
    let text = "table = 'users'\nfilter = \"email <> 'é'\"\nrename = { id = 'n' }\n[fields]\n'a.b' = 'me.id'\n\
                [lookup.me]\ntable = 'users'\non = { id = 'id' }\n[embed.all]\ntable = 'users'\non.id = 'city_id'\n\
                order_by = 'email desc'\nlimit = 9\naggregate = 'count(*)'\n\
                [[mongo]]\ncollection = 'a.b'\nindexes = [{ n = 1 }]\n\
                [[redis]]\nkey = 'ü:{{{email}}}:{id}'\nttl = '1h'\n[[redis]]\ntype = 'invalidate'\nmatch = 'x[a-b]{id}*'\n\
                filter = 'id'";
    let tables = build_catalog(&[build_users_table()]);
    let mut rng = fastrand::Rng::with_seed(2);
    let mut compiled_count = 0;
    for _ in 0..1000 {
        let mut characters: Vec<char> = text.chars().collect();
        let start = rng.usize(..characters.len());
        let inserted_character = rng.choice("{}[]'\"`.*\\%é \n\0=-^0".chars().collect::<Vec<_>>());
        let end = (start + rng.usize(..3)).min(characters.len());
        let replacement = if rng.bool() { inserted_character } else { None };
        characters.splice(start..end, replacement);
        match parse_mapping(&characters.into_iter().collect::<String>()) {
            Ok(outputs) => {
                compiled_count +=
                    outputs.iter().filter(|output| output.compile(&tables, &[], &Default::default()).is_ok()).count()
            }
            Err(errors) => assert!(errors.iter().all(|error| error.location.is_some() && error.help.is_some())),
        }
    }
    assert!(compiled_count > 200, "{compiled_count}");
}

#[test]
fn documentation_examples_load() {
    let blocks = include_str!("../../../docs/mappings.md").split("```toml\n").skip(1);
    let output_counts = blocks.map(|block| parse_mapping(block.split("```").next().unwrap()).unwrap().len());
    assert_eq!(output_counts.collect::<Vec<_>>(), [2, 1, 3, 2]);
}
