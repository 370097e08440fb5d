//! Tests lookups and embeds.

use super::*;

fn build_shop_tables() -> Vec<Table> {
    vec![
        build_table("shop.orders", &[("id", build_int_type()), ("user_id", build_int_type())], &[&[0]]),
        build_table(
            "shop.items",
            &[("order_id", build_int_type()), ("tag_id", build_int_type()), ("price", build_int_type())],
            &[&[0, 1]],
        ),
        build_table("shop.tags", &[("id", build_int_type()), ("name", build_text_type())], &[&[0]]),
        build_users_table(),
    ]
}

const BUYER_LOOKUP: &str = "[lookup.buyer]\ntable = 'users'\non = { id = 'user_id' }\ninclude = ['first_name']\n";
const ITEMS_EMBED: &str = "[embed.items]\ntable = 'items'\non = { order_id = 'id' }\n";
const JSON_OUTPUT: &str = "[[redis]]\nkey = 'o:{id}'\ntype = 'json'\n";

fn build_orders_mapping(parts: &[&str]) -> String {
    format!("table = 'orders'\ninclude = []\n{}", parts.concat())
}

fn build_order_row() -> TestRows {
    build_row([Value::Int(1), Value::Int(7)])
}

fn build_item_rows() -> [TestRows; 3] {
    let build_item_row = |tag, price| build_row([1, tag, price].map(Value::Int));
    let build_tag_rows = |id, name| [build_row([Value::Int(id), build_text_value(name)])];
    [
        build_item_row(1, 5).with_join(build_tag_rows(1, "gift")),
        build_item_row(2, 20).with_join([]),
        build_item_row(3, 30).with_join(build_tag_rows(3, "rush")),
    ]
}

#[track_caller]
fn assert_json(parts: &[&str], rows: TestRows, json: &str) {
    assert_entry(&(build_orders_mapping(parts) + JSON_OUTPUT), &build_shop_tables(), &rows, "o:1", json);
}

#[test]
fn lookup_renders_sub_document_or_null() {
    assert_json(
        &["case = 'camel'\n", BUYER_LOOKUP],
        build_order_row().with_join([build_user_row()]),
        r#"{"buyer":{"firstName":"Ada"}}"#,
    );
    assert_json(&[BUYER_LOOKUP], build_order_row().with_join([]), r#"{"buyer":null}"#);
    assert_json(
        &[BUYER_LOOKUP, "filter = 'city_id > 0'\n"],
        build_order_row().with_join([build_user_row()]),
        r#"{"buyer":null}"#,
    );
    let flattening_settings = "exclude = ['buyer']\nfields = { mail = 'buyer.email', known = 'buyer IS NOT NULL' }\n";
    assert_json(
        &[flattening_settings, BUYER_LOOKUP],
        build_order_row().with_join([build_user_row()]),
        r#"{"known":true,"mail":"Ada@example.com"}"#,
    );
    assert_json(
        &[flattening_settings, BUYER_LOOKUP],
        build_order_row().with_join([]),
        r#"{"known":false,"mail":null}"#,
    );
}

#[test]
fn embed_applies_filter_then_limit_then_aggregate() {
    let check = |settings: &str, json: &str| {
        assert_json(
            &[ITEMS_EMBED, settings, "\n"],
            build_order_row().with_join(build_item_rows()),
            &format!(r#"{{"items":{json}}}"#),
        );
    };
    check("include = ['price']\nlimit = 2", r#"[{"price":5},{"price":20}]"#);
    check("value = 'tag.name'\nlookup.tag = { table = 'tags', on = { id = 'tag_id' } }", r#"["gift",null,"rush"]"#);
    check("value = 'price'\nfilter = 'price > 5'\nlimit = 1", "[20]");
    check("value = 'price'\nfilter = 'price > 50'", "[]");
    check("aggregate = 'sum(price * 2)'\nlimit = 2", "50");
    check("aggregate = 'count(*)'\nfilter = 'price > 50'", "0");
    check("aggregate = 'max(price)'\nfilter = 'price > 50'", "null");
}

#[test]
fn joins_are_nested_in_documents_and_json_encoded_in_hashes() {
    let joins = [BUYER_LOOKUP, ITEMS_EMBED, "include = ['price']\nlimit = 2\n"].concat();
    let rows = build_order_row().with_join([]).with_join(build_item_rows());
    let document = r#"{ "_id": 1, "buyer": null, "items": [{ "price": 5 }, { "price": 20 }] }"#;
    assert_entry(
        &build_orders_mapping(&[&joins, "[[mongo]]\ncollection = 'o'"]),
        &build_shop_tables(),
        &rows,
        "1",
        document,
    );
    let hash = r#"items=[{"price":5},{"price":20}]"#;
    assert_entry(
        &build_orders_mapping(&[&joins, "[[redis]]\nkey = 'o:{id}'"]),
        &build_shop_tables(),
        &rows,
        "o:1",
        hash,
    );
}

#[test]
fn output_selects_only_referenced_joins() {
    let zset_output = "[[redis]]\ntype = 'zset'\nkey = 'spend'\nmember = '{id}'\nscore = 'items + 1'\n";
    let aggregate = "aggregate = 'sum(price)'\n";
    let mapping = build_orders_mapping(&[BUYER_LOOKUP, ITEMS_EMBED, aggregate, zset_output, JSON_OUTPUT]);
    assert_entry(
        &mapping,
        &build_shop_tables(),
        &build_order_row().with_join(build_item_rows()),
        "spend member 1",
        "56",
    );
    let tables: Vec<_> =
        parse_mapping(&mapping).unwrap()[0].list_tables().iter().map(|table| table.0.to_string()).collect();
    assert_eq!(tables, ["shop.orders", "shop.items"]);
}

#[test]
fn key_selection_and_full_selection_share_join_indexes() {
    let mapping = build_orders_mapping(&[
        "filter = 'items > 0'\n",
        BUYER_LOOKUP,
        ITEMS_EMBED,
        "aggregate = 'count(*)'\norder_by = 'price DESC, `tag_id`'\nlimit = 9\n",
        JSON_OUTPUT,
    ]);
    let plan = compile_mapping(&mapping, &build_shop_tables()).unwrap();
    let root = &plan.roots[0];
    assert_eq!(
        (&root.key_columns, &root.key_selection.columns, &root.selection.columns),
        (&vec![0], &vec![0], &vec![0, 1])
    );
    assert_eq!(root.key_selection.joins, root.selection.joins[..1]);
    let [items, buyer] = &root.selection.joins[..] else { panic!("expected two joins") };
    assert_eq!((&items.on, &items.order_by), (&vec![(0, 0)], &vec![(2, true), (1, false)]));
    assert_eq!((&buyer.on, &buyer.selection.columns), (&vec![(0, 1)], &vec![0, 2]));
    assert_eq!(root.passes_filters(build_order_row().first_row()), Err(Unavailable::Absent));

    let warnings: Vec<_> = plan.warnings().into_iter().map(|warnings| warnings.message).collect();
    assert_eq!(warnings, ["shop.orders has no index on (user_id), so each change to shop.users scans it"]);
}

#[test]
fn wildcard_join_resolves_within_same_shard() {
    let names = ["s1.orders_a", "s1.items_a", "s2.orders_b", "s2.items_b"];
    let tables = names.map(|name| build_table(name, &[("id", build_int_type())], &[&[0]]));
    let mapping = "table = 's*.orders_*'\nembed.items = { table = 's*.items_*', on = { id = 'id' } }\n\
                   [[mongo]]\ncollection = 'o'\nassume_unique = true";
    let roots = compile_mapping(mapping, &tables).unwrap().roots;
    let joined_tables: Vec<_> =
        roots.iter().map(|root| root.selection.joins[0].selection.table.name.to_string()).collect();
    assert_eq!(joined_tables, ["s1.items_a", "s2.items_b"]);
    assert_rejected(&mapping.replace("orders_*", "orders_a"), &tables, &["does not name one table"]);
}

#[test]
fn invalid_joins_are_rejected() {
    let check = |parts: &[&str], expected_fragments: &[&str]| {
        assert_rejected(&build_orders_mapping(parts), &build_shop_tables(), expected_fragments)
    };
    check(&[&ITEMS_EMBED.replace("embed", "lookup"), JSON_OUTPUT], &["could find many rows", "(order_id, tag_id)"]);
    check(&[BUYER_LOOKUP, "[[redis]]\nkey = 'o:{id}:{buyer.id}'"], &["key cannot use a lookup"]);
    check(&[BUYER_LOOKUP, "[[redis]]\nkey = 'o'\ntype = 'stream'"], &["stream outputs cannot use lookups"]);
    check(&["fields.x = 'items.price'\n", ITEMS_EMBED, JSON_OUTPUT], &["has many rows"]);
    check(&["fields.x = 'byer.id'\n", BUYER_LOOKUP, JSON_OUTPUT], &["did you mean `buyer`?"]);
    check(
        &["filter = 'buyer.id > 0'\n", &BUYER_LOOKUP.replace("user_id", "usr_id"), JSON_OUTPUT],
        &["`user_id`?", ":6:13"],
    );
    check(&[ITEMS_EMBED, "aggregate = 'avg(price)'\n", JSON_OUTPUT], &["AVG"]);
    check(
        &[ITEMS_EMBED, "value = 'price'\ninclude = ['price']\n", JSON_OUTPUT],
        &["unknown key `include`", "produces values"],
    );
    let nested_embeds: String = (1..=9)
        .map(|depth| format!("[{}]\ntable = 'orders'\non.id = 'id'\n", vec!["embed.a"; depth].join(".")))
        .collect();
    check(&[&nested_embeds, JSON_OUTPUT], &["too many", "8 deep"]);
}
