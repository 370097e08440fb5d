//! Tests the entry that each kind of output renders for a row.

use super::*;
use crate::sink::mongo::{Index, MongoFormat};

#[track_caller]
fn assert_user_entry(mapping: &str, key: &str, value: &str) {
    assert_entry(&format!("table = 'users'\n{mapping}"), &[build_users_table()], &build_user_row(), key, value);
}

#[test]
fn row_renders_as_hash_json_or_document() {
    assert_user_entry("[[redis]]\nkey = 'user:{id}'", "user:7", "id=7 email=Ada@example.com first_name=Ada");
    let json = r#"{"id":7,"email":"Ada@example.com","first_name":"Ada","city_id":null}"#;
    assert_user_entry("[[redis]]\nkey = 'user:{{{id}}}'\ntype = 'json'", "user:{7}", json);
    let document = r#"{ "_id": 7, "id": 7, "email": "Ada@example.com", "first_name": "Ada", "city_id": null }"#;
    assert_user_entry("[[mongo]]\ncollection = 'users'", "7", document);
}

#[test]
fn output_narrows_and_renames_mapping_projection() {
    let mapping = "exclude = ['email']\nrename = { id = 'user_id' }\n[[redis]]\nkey = 'u:{email}'\n";
    assert_user_entry(&format!("{mapping}case = 'camel'"), "u:Ada@example.com", "user_id=7 firstName=Ada");
    assert_user_entry(&format!("{mapping}include = ['ID']"), "u:Ada@example.com", "user_id=7");
    assert_rejected(
        &format!("table = 'users'\n{mapping}include = ['email']"),
        &[build_users_table()],
        &["excludes `email`"],
    );
}

#[test]
fn compound_id_follows_key_order_and_widens_integers_in_key() {
    let lines = build_table("shop.lines", &[("a", build_int_type()), ("b", build_int_type())], &[&[1, 0]]);
    let plan = compile_mapping("table = 'lines'\n[[mongo]]\ncollection = 'lines'", &[lines]).unwrap();
    let rows = build_row([Value::Int(1), Value::Int(2)]);
    let mut key = Vec::new();
    let mut value = Vec::new();
    let mut expected = Vec::new();
    assert_eq!(plan.roots[0].write_key(rows.first_row(), &mut key), Ok(true));
    plan.roots[0].write_value(rows.first_row(), &mut value).unwrap();
    let document = bson::rawdoc! { "_id": { "b": 2, "a": 1 }, "a": 1, "b": 2 };
    assert_eq!(value, document.as_bytes());
    write_document_key(document.get("_id").unwrap().unwrap(), &mut expected);
    assert_eq!(key, expected);
    assert_eq!(describe_key(&plan.destination.format, &key), r#"{"b":2,"a":1}"#);
}

#[test]
fn computed_fields_replace_columns_and_dotted_names_nest() {
    let fields = "exclude = 'email'\ncase = 'camel'\n[fields]\nfirst_name = \"concat(first_name, '!')\"\n\
                  'contact.mail_length' = 'length(email)'\ncontact.city = 'city_id'\nis_odd = 'id % 2 = 1'\n";
    let hash = r#"id=7 firstName=Ada! isOdd=1 contact={"city":null,"mailLength":15}"#;
    assert_user_entry(&format!("{fields}[[redis]]\nkey = 'u:{{id}}'"), "u:7", hash);
    let document = r#"{ "_id": 7, "isOdd": true }"#;
    let full_output = "[[mongo]]\ncollection = 'all'";
    let output = "[[mongo]]\ncollection = 'u'\ninclude = ['is_odd']";
    assert_user_entry(&format!("{fields}{output}\n{full_output}"), "7", document);
    let output = "[[redis]]\nkey = 'u:{id}'\nexclude = ['contact', 'first_name']\nfields = { is_odd = '2' }";
    assert_user_entry(&format!("{fields}{output}\n{full_output}"), "u:7", "id=7 isOdd=2");
}

#[test]
fn case_conventions_share_word_boundaries() {
    let tables = [build_table(
        "shop.t",
        &[
            ("ID", build_int_type()),
            ("HTTPStatus", build_int_type()),
            ("_line_2", build_int_type()),
            ("zipCode", build_int_type()),
        ],
        &[&[0]],
    )];
    for (case, names) in [
        ("camelCase", "id httpStatus _line2 zipCode"),
        (" Pascal", "Id HttpStatus _Line2 ZipCode"),
        ("SNAKE", "id http_status _line_2 zip_code"),
        ("kebab", "id http-status _line-2 zip-code"),
        ("upper", "ID HTTPSTATUS _LINE_2 ZIPCODE"),
    ] {
        let mapping = format!("table = 't'\ncase = '{case}'\n[[redis]]\nkey = 't:{{id}}'");
        assert_entry(&mapping, &tables, &build_row(vec![Value::Int(1); 4]), "t:1", &(names.replace(' ', "=1 ") + "=1"));
    }
}

#[test]
fn row_renders_as_string_hash_field_or_member() {
    assert_user_entry("[[redis]]\ntype = 'string'\nkey = 'e:{email}'\nvalue = 'id'", "e:Ada@example.com", "7");
    let hash_field_output = "[[redis]]\ntype = 'hash_field'\nkey = 'names'\nfield = '{id}'\n";
    assert_user_entry(&format!("{hash_field_output}value = 'first_name'"), "names field 7", "Ada");
    assert_user_entry(&format!("{hash_field_output}include = ['id']"), "names field 7", r#"{"id":7}"#);
    assert_user_entry("[[redis]]\ntype = 'set'\nkey = 'n:{first_name}'\nmember = '{id}'", "n:Ada member 7", "");
    assert_user_entry("[[redis]]\ntype = 'zset'\nkey = 'z'\nmember = '{id}'\nscore = 'id / 2'", "z member 7", "3.5000");
}

#[test]
fn failed_filter_or_null_part_produces_no_entry() {
    for mapping in [
        "filter = 'id > 7'\n[[redis]]\nkey = 'u:{id}'\nfilter = 'id > 0'",
        "filter = 'id > 0'\n[[redis]]\nkey = 'u:{id}'\nfilter = 'city_id <> 1'",
        "[[redis]]\nkey = 'u:{id}:{city_id}'",
        "[[redis]]\ntype = 'set'\nkey = 'u:{id}'\nmember = '{city_id}'",
        "[[redis]]\ntype = 'string'\nkey = 'u:{id}'\nvalue = 'city_id'",
        "[[redis]]\ntype = 'zset'\nkey = 'u'\nmember = '{id}'\nscore = 'city_id + 1'",
        "[[mongo]]\ncollection = 'u'\nid = ['id', 'city_id']",
    ] {
        let plan = compile_mapping(&format!("table = 'users'\n{mapping}"), &[build_users_table()]).unwrap();
        assert_eq!(render_entry(&plan, &build_user_row()), None, "{mapping}");
    }
}

#[test]
fn datetime_score_is_unix_seconds() {
    let events =
        [build_table("shop.events", &[("id", build_int_type()), ("at", ColumnType::DateTime { digits: 3 })], &[&[0]])];
    let mapping = "table = 'events'\n[[redis]]\ntype = 'zset'\nkey = 'z'\nmember = '{id}'\nscore = 'at'";
    let build_event_row = |year, month, day, micros| {
        let datetime = DateTime { date: Date { year, month, day }, micros, digits: 3, ..DateTime::default() };
        build_row([Value::Int(1), Value::DateTime(datetime)])
    };
    assert_entry(mapping, &events, &build_event_row(2027, 1, 2, 125_000), "z member 1", "1798848000.125");
    assert_entry(mapping, &events, &build_event_row(1969, 12, 31, 0), "z member 1", "-86400");
    let score = compile_mapping(mapping, &events).unwrap().roots[0]
        .write_value(build_event_row(2027, 0, 0, 0).first_row(), &mut Vec::new());
    assert!(matches!(score, Err(Unavailable::Invalid(_))));
}

#[test]
fn merge_lists_fields_and_preserves_index_key_order() {
    let mapping = "table = 'users'\n[[mongo]]\ncollection = 'crm.users.v2'\nwrite = 'merge'\ninclude = ['email']\n\
                   fields.a.b = 'id'\nindexes = ['email', ['z', '-a.b'], { keys = { z = 'text', a = -1 }, unique = true }]";
    let destination = compile_mapping(mapping, &[build_users_table()]).unwrap().destination;
    let build_index = |keys: &[(&str, &str)], unique| Index {
        keys: keys.iter().map(|(a, b)| (a.to_string(), b.to_string())).collect(),
        unique,
    };
    let indexes = vec![
        build_index(&[("email", "1")], false),
        build_index(&[("z", "1"), ("a.b", "-1")], false),
        build_index(&[("z", "text"), ("a", "-1")], true),
    ];
    assert_eq!(
        destination.format,
        EntryFormat::new(MongoFormat::Document { merge: Some(vec!["email".into(), "a".into()]), indexes })
    );
    assert_eq!(destination.scope, Scope::Collection { database: Some("crm".into()), name: "users.v2".into() });
}

#[test]
fn message_operation_depends_on_filtered_images() {
    let mapping = "table = 'users'\nfilter = 'id > 5'\ninclude = ['id', 'first_name']\n\
                   [[redis]]\ntype = 'stream'\nkey = 'log:{_table}'";
    let plan = compile_mapping(mapping, &[build_users_table()]).unwrap();
    let root = &plan.roots[0];
    let render_change = |old: Option<&TestRows>, new: Option<&TestRows>| {
        let mut out = Vec::new();
        let metadata = EventMetadata { file: "log.1".into(), start_offset: 4, timestamp: 9 };
        let is_sent =
            root.write_message(old.map(TestRows::first_row), new.map(TestRows::first_row), &metadata, &mut out)?;
        Ok(is_sent.then(|| String::from_utf8(out).unwrap()))
    };
    let expected_message = |operation: &str, before: &str, after: &str| {
        let prefix = format!(r#"{{"op":"{operation}","database":"shop","table":"users""#);
        Ok(Some(format!(r#"{prefix},"before":{before},"after":{after},"position":"log.1:4","time":9}}"#)))
    };
    let matching_row = build_user_row();
    let filtered_row = build_row([Value::Int(1), Value::Null, Value::Null, Value::Null]);
    let full_image = r#"{"id":7,"first_name":"Ada"}"#;
    let partial_image = format!(r#"{full_image},"partial":true"#);
    assert_eq!(
        render_change(Some(&build_user_row().without_column(2)), Some(&matching_row)),
        expected_message("update", r#"{"id":7}"#, &partial_image)
    );
    assert_eq!(render_change(Some(&filtered_row), Some(&matching_row)), expected_message("insert", "null", full_image));
    assert_eq!(render_change(Some(&matching_row), Some(&filtered_row)), expected_message("delete", full_image, "null"));
    assert_eq!(render_change(None, Some(&filtered_row)), Ok(None));
    assert_eq!(render_change(None, Some(&build_user_row().without_column(0))), Err(Unavailable::Absent));

    let mut out = Vec::new();
    assert_eq!(root.write_gap_key(&mut out), Ok(true));
    root.write_gap_message("log \"purged\"", &mut out);
    assert_eq!(out, br#"log:users{"op":"gap","database":"shop","table":"users","reason":"log \"purged\""}"#);
    out.clear();
    compile_mapping(&mapping.replace("_table", "id"), &[build_users_table()]).unwrap().roots[0]
        .write_gap_key(&mut out)
        .unwrap();
    assert_eq!(out, b"log:");
}

#[test]
fn mapping_incompatible_with_table_is_rejected() {
    let mut unsupported_table = build_users_table();
    unsupported_table.columns[3].kind = ColumnType::Unsupported { name: "hyperloglog".into() };
    assert_rejected(
        "table = 'users'\n[[redis]]\nkey = 'u:{id}'",
        &[unsupported_table.clone()],
        &["hyperloglog", "exclude"],
    );
    assert!(
        compile_mapping("table = 'users'\nexclude = 'city_id'\n[[redis]]\nkey = 'u:{id}'", &[unsupported_table])
            .is_ok()
    );
    let mongo = "table = 'users'\n[[mongo]]\ncollection = 'u'\n";
    assert_rejected(mongo, &[Table { is_view: true, ..build_users_table() }], &["is a view"]);
    assert_rejected(mongo, &[Table { key: vec![], ..build_users_table() }], &["no primary key", "NOT NULL"]);
    assert_rejected(
        &mongo.replace("users", "user"),
        &[build_users_table()],
        &["did you mean `shop.users`?", "SELECT", ":1:9"],
    );
    for (setting, expected_fragments) in [
        ("exclude = ['id', 'emial']", &["no column `emial`", "did you mean `email`?", ":4:18"][..]),
        ("filter = 'id > 1 AND cty_id = 2'", &["did you mean `city_id`?", ":4:22"]),
        ("fields = { a = '1', b = 'a + 1' }", &["only the source's columns"]),
        ("rename = { email = 'id' }", &["two fields", "`id`"]),
        ("case = 'camel'\nfields.firstName = '1'", &["two fields", "`firstName`"]),
        ("fields = { 'email.host' = '1' }", &["two fields", "`email`"]),
        ("fields = { 'a.b' = '1', 'a.b.c' = '2' }", &["both a value and a part"]),
        ("fields.a.b = '1'\nrename = { 'a.b' = 'c' }", &["inside another field"]),
        ("rename = { email = '$where' }", &["cannot be named `$where`"]),
        ("rename = { email = 'a.b' }", &["cannot be named `a.b`"]),
        ("rename = { email = '_id' }", &["named `_id`"]),
        ("indexes = ['frist_name']", &["did you mean `first_name`?"]),
        ("id = 'json_array(id)'", &["cannot be JSON"]),
    ] {
        assert_rejected(&format!("{mongo}{setting}"), &[build_users_table()], expected_fragments);
    }
}
