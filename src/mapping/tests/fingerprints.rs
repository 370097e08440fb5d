//! Tests that an output's fingerprint changes if and only if its entries would change.

use super::*;

const MAPPING: &str = "table = 'users'\nexclude = ['city_id', 'email']\nfilter = 'id > 0'\n\
                       [[redis]]\nkey = 'u:{id}'\nttl = '1h'\n";

fn compute_fingerprint_after(mapping: &str, change: impl FnOnce(&mut Table)) -> u64 {
    let mut users = build_users_table();
    change(&mut users);
    compile_mapping(mapping, &[users]).unwrap().fingerprint
}

fn compute_fingerprint(mapping: &str) -> u64 {
    compute_fingerprint_after(mapping, |_| ())
}

#[test]
fn fingerprints_are_stable_across_releases() {
    assert_eq!(
        (parse_mapping(MAPPING).unwrap()[0].config_hash, compute_fingerprint(MAPPING)),
        (15048728468719590511, 11528225585954281417)
    );
}

#[test]
fn fingerprint_ignores_formatting_and_other_outputs() {
    let reformatted_mapping = "# users\nFilter = '(`ID`>0)'\nexclude = [' Email', '`city_id`']\ntable = ' `shop` . users'\n\
                     [[redis]]\nttl = 3600\nadopt = true\nassume_unique = true\ntype = 'HASH'\nkey = ' u:{ `Id` }'\n\
                     [[mongo]]\ncollection = 'u'";
    assert_eq!(parse_mapping(reformatted_mapping).unwrap()[0].id, "u:{id}");
    assert_eq!(compute_fingerprint(reformatted_mapping), compute_fingerprint(MAPPING));

    let set_output = "[[redis]]\ntype = 'set'\nkey = 's'\nmember = '{id}'";
    let projection_settings = "case = 'camel'\nfields.x = '1'\nlookup.me = { table = 'users', on.id = 'id' }";
    assert_eq!(
        compute_fingerprint(&format!(
            "table = 'users'\n{projection_settings}\n{set_output}\n[[mongo]]\ncollection = 'u'"
        )),
        compute_fingerprint(&format!("table = 'users'\n{set_output}"))
    );
}

#[test]
fn settings_that_affect_entries_change_fingerprint() {
    for (from, to) in
        [("1h", "2h"), ("> 0", "> 1"), (", 'email'", ""), ("ttl", "warm = false\nttl"), ("ttl", "type = 'json'\nttl")]
    {
        assert_ne!(compute_fingerprint(&MAPPING.replace(from, to)), compute_fingerprint(MAPPING), "{to}");
    }
}

#[test]
fn schema_change_alters_fingerprint_only_if_encoding_changes() {
    let widen_id = |users: &mut Table| users.columns[0].kind = ColumnType::Int { bytes: 8, unsigned: false };
    let neutral_changes: [fn(&mut Table); 5] = [
        |users| users.indexes.push(vec![2]),
        |users| users.columns[3].kind = ColumnType::Date,
        |users| users.columns.swap(2, 3),
        |users| users.columns[2].kind = build_text_type_with_collation("utf8mb4_bin"),
        widen_id,
    ];
    for change in neutral_changes {
        assert_eq!(compute_fingerprint_after(MAPPING, change), compute_fingerprint(MAPPING));
    }
    let encoding_changes: [fn(&mut Table); 3] = [
        |users| users.columns.push(Column { name: "tier".into(), ..users.columns[3].clone() }),
        |users| users.columns[2].name = "First_name".into(),
        |users| users.columns[2].kind = ColumnType::Json,
    ];
    for change in encoding_changes {
        assert_ne!(compute_fingerprint_after(MAPPING, change), compute_fingerprint(MAPPING));
    }
    let mongo = "table = 'users'\nfilter = \"email > 'a'\"\n[[mongo]]\ncollection = 'u'";
    assert_ne!(compute_fingerprint_after(mongo, widen_id), compute_fingerprint(mongo));
    assert_ne!(
        compute_fingerprint_after(mongo, |users| users.columns[1].kind = build_text_type_with_collation("utf8mb4_bin")),
        compute_fingerprint(mongo)
    );
}

#[test]
fn fingerprint_is_independent_of_shard_count() {
    let shards: Vec<_> =
        (0..1000).map(|n| Table { name: TableName::new("shop", format!("u{n}")), ..build_users_table() }).collect();
    let mapping = "table = 'u*'\n[[redis]]\nkey = 'u:{_table}:{id}'";
    assert_eq!(
        compile_mapping(mapping, &shards).unwrap().fingerprint,
        compile_mapping(mapping, &shards[..1]).unwrap().fingerprint
    );
}
