//! Tests every supported collation with characters from the whole Unicode range.
//!
//! By default it tests a random sample of the characters. With `REPLICATE_TEST_EXPRESSIONS` set, it tests all of them.

use fastrand::Rng;
use mysql_async::prelude::Queryable;
use replicate::internal::{
    error::Disposition,
    mapping::{expr, expr::Expr},
    model::{Unavailable, Value, collation::CollationRegistry},
    source::mysql::collation::load_requested_collations,
};

use super::{parse_env_var, set_up_mysql_8_4, table::build_text_type};
use crate::harness::{TestHarness, servers::mysql::MysqlOptions, source::execute_statements};

const COLLATIONS: &str = "utf8mb4_0900_ai_ci utf8mb4_general_ci utf8mb4_unicode_ci utf8mb4_unicode_520_ci utf8mb4_bin \
    utf8mb4_0900_bin utf8mb3_general_ci utf8mb3_unicode_ci utf8mb3_bin latin1_swedish_ci latin1_general_ci \
    latin1_general_cs latin1_bin ascii_general_ci ascii_bin";
const MARIADB_COLLATIONS: &str = "utf8mb4_uca1400_ai_ci utf8mb4_uca1400_nopad_as_cs utf8mb3_uca1400_ai_cs";
const TEST_EXPRESSIONS: [&str; 6] = ["a < b", "a = b", "a LIKE b", "LOCATE(b, a)", "LOWER(a)", "UPPER(a)"];

fn compile_expression(text: &str, collation: &str, collations: &CollationRegistry) -> Expr {
    expr::parse(text)
        .unwrap()
        .compile(collations, &mut |path| Ok((usize::from(path == ["b"]), build_text_type(collation), None)))
        .unwrap()
}

/// Generates single characters, and short strings of characters that some collation contracts, expands or ignores, or
/// that combine.
fn generate_strings(rng: &mut Rng, charset: &str) -> Vec<String> {
    let is_encodable = |character: &char| match charset {
        "ascii" => character.is_ascii(),
        "latin1" => !encoding_rs::WINDOWS_1252.encode(&character.to_string()).2,
        "utf8mb3" => character.len_utf8() < 4,
        _ => true,
    };
    let is_exhaustive = parse_env_var::<u64>("REPLICATE_TEST_EXPRESSIONS").unwrap_or(0) > 0;
    let is_sampled = |character: &char| {
        is_exhaustive || *character < '\u{500}' || rng.u32(..if character.len_utf8() < 4 { 50 } else { 2000 }) == 0
    };
    let mut texts: Vec<_> = ('\0'..=char::MAX).filter(is_sampled).filter(is_encodable).map(String::from).collect();
    let special_characters: Vec<_> =
        "aAeEsSlLcChß æä·\t\0%_\\\u{a0}\u{ad}\u{301}\u{306}\u{200b}иЙйเก가\u{1100}\u{1161}ﬁ豈\u{f900}😀😁\u{e0100}"
            .chars()
            .filter(is_encodable)
            .collect();
    let string_count = if is_exhaustive { 100_000 } else { 1000 };
    texts.extend(
        (0..string_count)
            .map(|_| (0..rng.u8(..5)).map(|_| rng.choice(&special_characters).unwrap()).collect::<String>()),
    );
    texts
}

#[tokio::test]
async fn comparison_and_case_conversion_match_server() {
    assert_collations_match_server(&set_up_mysql_8_4().await, COLLATIONS).await;
}

#[tokio::test]
async fn uca1400_collations_match_mariadb() {
    let options = MysqlOptions::default();
    let harness = match options.version.as_deref() {
        Some("mariadb") => TestHarness::new().await,
        _ => TestHarness::with_mysql_options(MysqlOptions { version: Some("mariadb".into()), ..options }).await,
    };
    assert_collations_match_server(&harness, MARIADB_COLLATIONS).await;
}

/// Compares each string with its successor in the server's sort order, which exposes an incorrect weight.
async fn assert_collations_match_server(harness: &TestHarness, collation_names: &str) {
    let mut session = harness.open_session().await;
    let collations = CollationRegistry::default();
    let mut rng = Rng::with_seed(parse_env_var("REPLICATE_TEST_SEED").unwrap_or(1));
    for collation in collation_names.split(' ') {
        let create_view = format!(
            "CREATE OR REPLACE VIEW pairs AS SELECT a, COALESCE(LEAD(a) OVER (ORDER BY a), a) b FROM {collation}"
        );
        execute_statements(
            &mut session,
            &format!("CREATE TABLE {collation} (a VARCHAR(5) COLLATE {collation}); {create_view}"),
        )
        .await;
        let texts = generate_strings(&mut rng, collation.split('_').next().unwrap());
        for texts in texts.chunks(20_000) {
            let rows: Vec<_> = texts.iter().map(|text| format!("(_utf8mb4 x'{}')", hex::encode(text))).collect();
            execute_statements(&mut session, &format!("INSERT INTO {collation} VALUES {}", rows.join(","))).await;
        }
        let exprs = TEST_EXPRESSIONS.map(|check| compile_expression(check, collation, &collations));
        load_requested_collations(&mut session, &collations).await.unwrap();

        let query = format!("SELECT a, b, {} FROM pairs", TEST_EXPRESSIONS.join(", "));
        let mut row_count = 0;
        let mut error_count = 0;
        let check = |row: mysql_async::Row| {
            let cells: Vec<_> = (0..row.len()).map(|index| row.get::<Vec<u8>, _>(index).unwrap()).collect();
            let left = str::from_utf8(&cells[0]).unwrap();
            let right = str::from_utf8(&cells[1]).unwrap();
            for (index, expr) in exprs.iter().enumerate() {
                let mut actual = Vec::new();
                match expr.eval(&|slot| Ok(Value::Text([left, right][slot].into()))) {
                    Ok(value) => replicate::internal::codec::encode::write_text(&value, &mut actual),
                    // Evaluation fails where the server drops a character whose case-converted form is longer.
                    Err(_) => error_count += 1,
                }
                assert_eq!(
                    actual,
                    cells[2 + index],
                    "{} in {collation}, for {left:?} and {right:?}",
                    TEST_EXPRESSIONS[index]
                );
            }
            row_count += 1;
        };
        session.query_iter(query).await.unwrap().for_each_and_drop(check).await.unwrap();
        assert!(
            row_count == texts.len() && error_count < 40,
            "{collation}: {row_count} rows, {error_count} case conversion errors"
        );
    }
}

/// Runs in a child process, because the missing collation would fail concurrent tests while it is requested.
#[tokio::test]
async fn missing_collation_fails_until_no_expression_references_it() {
    const ISOLATION_ENV_VAR: &str = "REPLICATE_TEST_ISOLATED";
    if std::env::var_os(ISOLATION_ENV_VAR).is_none() {
        let test_name = std::thread::current().name().unwrap().to_owned();
        let mut child_command = tokio::process::Command::new(std::env::current_exe().unwrap());
        let output = child_command.args(["--exact", &test_name]).env(ISOLATION_ENV_VAR, "1").output().await.unwrap();
        let output = String::from_utf8_lossy(&output.stdout);
        return assert!(output.contains("1 passed"), "{output}");
    }
    let harness = set_up_mysql_8_4().await;
    let mut session = harness.open_session().await;
    let collations = CollationRegistry::default();
    let unsupported_expr = compile_expression("LOWER(a)", "utf8mb4_unheard_of_ci", &collations);
    let supported_expr = compile_expression("LOWER(a)", "utf8mb4_turkish_ci", &collations);
    let read_uppercase_i = |_| Ok(Value::Text("I".into()));
    assert!(
        matches!(supported_expr.eval(&read_uppercase_i), Err(Unavailable::Invalid(reason)) if reason.contains("has not been read"))
    );

    let error = load_requested_collations(&mut session, &collations).await.unwrap_err();
    assert!(
        error.disposition == Disposition::Configuration && error.message.contains("utf8mb4_unheard_of_ci"),
        "{error}"
    );
    assert_eq!(supported_expr.eval(&read_uppercase_i), Ok(Value::Text("ı".into())));
    let other_source_expr = compile_expression("LOWER(a)", "utf8mb4_turkish_ci", &CollationRegistry::default());
    assert!(other_source_expr.eval(&read_uppercase_i).is_err(), "two sources must not share collation tables");
    drop(unsupported_expr);
    load_requested_collations(&mut session, &collations).await.unwrap();
}
