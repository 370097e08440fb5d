//! Tests randomly generated tables with boundary values. `REPLICATE_TEST_SEEDS` sets the number of tables per test.

use fastrand::Rng;
use replicate::internal::{codec::datum, model::RowFilter};

use super::fixture::{SourceFixture, format_rows, iterate_rows, select_all_columns};
use crate::harness::servers::mysql::Mysql;

type LiteralGenerator = Box<dyn Fn(&mut Rng) -> String>;

pub struct ColumnGenerator {
    pub sql_type: String,
    pub generate_literal: LiteralGenerator,
    can_be_key: bool,
}

pub fn get_seed_range(default_count: u64) -> std::ops::Range<u64> {
    0..crate::harness::parse_env_var("REPLICATE_TEST_SEEDS").unwrap_or(default_count)
}

fn choose_random<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    rng.choice(choices).unwrap().clone()
}

fn generate_digits(rng: &mut Rng, max_length: u8) -> String {
    let digit_count = choose_random(&mut rng.fork(), &[max_length, rng.u8(0..=max_length)]);
    let alphabet = choose_random(rng, &["9", "0001", "0123456789"]);
    (0..digit_count).map(|_| char::from(choose_random(rng, alphabet.as_bytes()))).collect()
}

/// Generates an integer near a power of two. The server clamps it to the range of the column.
fn generate_integer(rng: &mut Rng) -> i128 {
    let power = choose_random(&mut rng.fork(), &[0, 7, 8, 15, 16, 23, 24, 31, 32, 53, 63, 64, rng.u32(0..64)]);
    ((1 << power) + rng.i128(-2..=1)) * choose_random(rng, &[1, 1, -1])
}

fn generate_float(rng: &mut Rng) -> String {
    let exponent = choose_random(&mut rng.fork(), &[0, rng.i32(-20..20), rng.i32(-45..37), rng.i32(-323..307)]);
    format!("{}{}.{}0e{exponent}", choose_random(rng, &["", "-"]), rng.u8(0..10), generate_digits(rng, 17))
}

fn generate_text(rng: &mut Rng, max_length: usize) -> String {
    let alphabet: Vec<_> = "aAb1 ,'\"\\%\0\n\téß€Ж河ソ表ｱ한𠀀😀".chars().collect();
    let length = choose_random(&mut rng.fork(), &[0, 1, max_length, rng.usize(0..=max_length)]).min(max_length);
    (0..length).map(|_| choose_random(rng, &alphabet)).collect()
}

fn quote_string(text: &str) -> String {
    format!("'{}'", text.replace('\\', "\\\\").replace('\'', "''").replace('\0', "\\0"))
}

fn generate_date(rng: &mut Rng, years: &[u16]) -> String {
    format!(
        "{:04}-{:02}-{:02}",
        choose_random(rng, years),
        choose_random(rng, &[0, 1, 1, 2, 7, 12]),
        choose_random(rng, &[0, 1, 1, 19, 28, 31])
    )
}

fn generate_time(rng: &mut Rng, hours: &[u16]) -> String {
    format!(
        "{:02}:{:02}:{:02}.{}0",
        choose_random(rng, hours),
        choose_random(rng, &[0, 7, 59]),
        choose_random(rng, &[0, 1, 58]),
        generate_digits(rng, 5)
    )
}

fn generate_json(rng: &mut Rng, depth: u8) -> String {
    let generate_string = |rng: &mut Rng| serde_json::to_string(&generate_text(rng, 6)).unwrap();
    let generate_members = |rng: &mut Rng, generate_key: &dyn Fn(&mut Rng, u8) -> String| {
        (0..rng.u8(0..5))
            .map(|index| generate_key(rng, index) + &generate_json(rng, depth + 1))
            .collect::<Vec<_>>()
            .join(",")
    };
    match rng.u8(0..if depth < 3 { 8 } else { 4 }) {
        0 => choose_random(rng, &["null", "true", "false"]).into(),
        1 => generate_integer(rng).to_string(),
        2 => generate_float(rng),
        3 => generate_string(rng),
        4 | 5 => format!("[{}]", generate_members(rng, &|_, _| String::new())),
        _ => format!(
            "{{{}}}",
            generate_members(rng, &|rng, index| format!("\"{}{index}\":", "é".repeat(rng.usize(0..3))))
        ),
    }
}

pub fn generate_column(rng: &mut Rng, server: &Mysql) -> ColumnGenerator {
    let build_key_column = |sql_type: String, generate_literal: LiteralGenerator| ColumnGenerator {
        sql_type,
        generate_literal,
        can_be_key: true,
    };
    let build_non_key_column = |sql_type: String, generate_literal: LiteralGenerator| ColumnGenerator {
        sql_type,
        generate_literal,
        can_be_key: false,
    };
    let charsets = [
        "utf8mb4",
        "utf8mb4 COLLATE utf8mb4_bin",
        "utf8",
        "latin1",
        "ascii",
        "cp1251",
        "gbk",
        "sjis",
        "utf16",
        "utf32",
    ];
    let charset = choose_random(rng, &charsets);
    let fraction_digits = rng.u8(0..=6);
    let length = choose_random(rng, &[1, 3, 63, 64, 100, 255]);
    let generate_bytes = move |rng: &mut Rng| {
        format!(
            "x'{}'",
            hex::encode((0..rng.usize(0..=length)).map(|_| choose_random(rng, &[0, 32, 65, 255])).collect::<Vec<_>>())
        )
    };
    let build_labels = |label_count: u64| {
        (0..label_count)
            .rev()
            .map(|label| format!("'{label}{}'", ["", "''", "\\\\", " x"][label as usize % 4]))
            .collect::<Vec<_>>()
            .join(",")
    };
    match rng.u8(0..19) {
        0 | 1 => {
            let sql_type = format!(
                "{}INT {}",
                choose_random(rng, &["TINY", "SMALL", "MEDIUM", "", "BIG"]),
                choose_random(rng, &["", "UNSIGNED", "ZEROFILL"])
            );
            build_key_column(sql_type, Box::new(|rng| generate_integer(rng).to_string()))
        }
        2 => build_key_column(
            format!("BIT({})", choose_random(rng, &[1, 7, 8, 9, 31, 32, 33, 63, 64])),
            Box::new(|rng| (generate_integer(rng) as u64).to_string()),
        ),
        3 => {
            let precision = rng.u8(1..=65);
            let scale = rng.u8(0..=precision.min(30));
            let generate_literal = move |rng: &mut Rng| {
                format!(
                    "{}0{}.{}",
                    choose_random(rng, &["", "-"]),
                    generate_digits(rng, precision - scale),
                    generate_digits(rng, scale)
                )
            };
            build_key_column(
                format!("DECIMAL({precision},{scale}) {}", choose_random(rng, &["", "", "ZEROFILL"])),
                Box::new(generate_literal),
            )
        }
        4 => build_key_column(
            choose_random(rng, &["FLOAT", "DOUBLE", "FLOAT(12,5)", "DOUBLE(20,3)"]).into(),
            Box::new(generate_float),
        ),
        5 => build_key_column(
            "YEAR".into(),
            Box::new(|rng| choose_random(rng, &["0", "1901", "2000", "2027", "2155"]).into()),
        ),
        6 => build_key_column(
            "DATE".into(),
            Box::new(|rng| quote_string(&generate_date(rng, &[0, 1, 1000, 1969, 2024, 9999]))),
        ),
        7 => {
            let generate_literal = |rng: &mut Rng| {
                format!("'{} {}'", generate_date(rng, &[0, 1000, 1969, 2024, 9999]), generate_time(rng, &[0, 12, 23]))
            };
            build_key_column(format!("DATETIME({fraction_digits})"), Box::new(generate_literal))
        }
        8 => {
            let generate_literal = |rng: &mut Rng| {
                format!("'{} {}'", generate_date(rng, &[1970, 2000, 2024, 2038]), generate_time(rng, &[0, 3, 23]))
            };
            build_key_column(format!("TIMESTAMP({fraction_digits}) NULL"), Box::new(generate_literal))
        }
        9 => build_key_column(
            format!("TIME({fraction_digits})"),
            Box::new(|rng| {
                format!("'{}{}'", choose_random(rng, &["", "-"]), generate_time(rng, &[0, 0, 24, 100, 838]))
            }),
        ),
        10 | 11 => {
            let sql_type = format!("{}({length}) CHARSET {charset}", choose_random(rng, &["CHAR", "VARCHAR"]));
            ColumnGenerator {
                sql_type,
                generate_literal: Box::new(move |rng| quote_string(&generate_text(rng, length))),
                can_be_key: length <= 100,
            }
        }
        12 => build_non_key_column(
            format!("{}TEXT CHARSET {charset}", choose_random(rng, &["TINY", "", "MEDIUM", "LONG"])),
            Box::new(|rng| quote_string(&generate_text(rng, 60))),
        ),
        13 => build_key_column(
            format!("{}({length})", choose_random(rng, &["BINARY", "VARBINARY"])),
            Box::new(generate_bytes),
        ),
        14 => {
            let label_count = choose_random(rng, &[1, 5, 255, 256]);
            build_key_column(
                format!("ENUM({}) CHARSET {charset}", build_labels(label_count)),
                Box::new(move |rng| rng.u64(0..=label_count).to_string()),
            )
        }
        15 => {
            let label_count = choose_random(rng, &[1, 3, 8, 9, 24, 33, 64]);
            build_key_column(
                format!("SET({})", build_labels(label_count)),
                Box::new(move |rng| ((rng.u64(..) >> (64 - label_count)) as i64).to_string()),
            )
        }
        16 => build_non_key_column("JSON".into(), Box::new(|rng| quote_string(&generate_json(rng, 0)))),
        17 if server.is_mariadb() && rng.bool() => build_key_column(
            "UUID".into(),
            Box::new(|rng| {
                format!(
                    "'{:012x}{}{:03x}a{:015x}'",
                    rng.u16(..),
                    choose_random(rng, &[1, 4, 7]),
                    rng.u8(..),
                    rng.u32(..)
                )
            }),
        ),
        17 if server.is_mariadb() => build_key_column(
            "INET6".into(),
            Box::new(|rng| {
                quote_string(&[(); 8].map(|()| choose_random(rng, &["0", "0", "0", "a1", "ffff"])).join(":"))
            }),
        ),
        17 if server.is_mysql_at_least(9, 0) => build_non_key_column(
            "VECTOR(4)".into(),
            Box::new(|rng| format!("STRING_TO_VECTOR('[{}, 0.1]')", rng.f32())),
        ),
        _ => build_non_key_column(
            format!("{}BLOB", choose_random(rng, &["TINY", "", "MEDIUM", "LONG"])),
            Box::new(generate_bytes),
        ),
    }
}

/// Generates the column definitions and the rows of a table from `seed`. Neither includes the `id` column.
pub fn generate_table(seed: u64, server: &Mysql) -> (String, Vec<String>) {
    let rng = &mut Rng::with_seed(seed);
    let generators: Vec<_> = (0..rng.usize(1..=18)).map(|_| generate_column(rng, server)).collect();
    let columns: Vec<_> =
        generators.iter().enumerate().map(|(index, generator)| format!("c{index} {}", generator.sql_type)).collect();
    let mut generate_value =
        |generator: &ColumnGenerator| if rng.u8(..8) == 0 { "NULL".into() } else { (generator.generate_literal)(rng) };
    (
        columns.join(", "),
        (0..25).map(|_| generators.iter().map(&mut generate_value).collect::<Vec<_>>().join(", ")).collect(),
    )
}

#[tokio::test]
async fn binlog_and_query_values_match_select() {
    let mut source = SourceFixture::new().await;
    for seed in get_seed_range(40) {
        let (columns, rows) = generate_table(seed, &source.harness.mysql);
        source.assert_round_trip(&columns, &rows).await;
    }
}

#[tokio::test]
async fn every_key_type_paginates_in_server_order_and_supports_lookup() {
    let mut source = SourceFixture::new().await;
    for seed in get_seed_range(40) {
        let rng = &mut Rng::with_seed(seed);
        let key_column_count = rng.usize(1..=3);
        let generators = std::iter::repeat_with(|| generate_column(rng, &source.harness.mysql))
            .filter(|generator| generator.can_be_key);
        let generators: Vec<_> = generators.take(key_column_count).collect();
        let names = ["a", "b", "c"][..key_column_count].join(", ");
        let columns = generators
            .iter()
            .zip(["a", "b", "c"])
            .map(|(generator, name)| format!("{name} {}", generator.sql_type.replace(" NULL", "")));
        let create_table =
            format!("CREATE TABLE t (id INT, {}, PRIMARY KEY ({names}))", columns.collect::<Vec<_>>().join(", "));
        let value_pools: Vec<Vec<_>> = generators
            .iter()
            .map(|generator| (0..[0, 30, 6, 4][key_column_count]).map(|_| (generator.generate_literal)(rng)).collect())
            .collect();
        let rows = (0..30).map(|id| {
            format!(
                "({id}, {})",
                value_pools.iter().map(|pool| choose_random(rng, pool)).collect::<Vec<_>>().join(", ")
            )
        });
        let insert = format!("INSERT IGNORE INTO t VALUES {}", rows.collect::<Vec<_>>().join(", "));
        source.capture_events(&format!("DROP TABLE IF EXISTS t; {create_table}; {insert}")).await;
        let context = format!("seed {seed}: {create_table:.400}");

        let selection = select_all_columns(&source.load_table("t").await);
        let ids: Vec<String> = source.harness.query_rows(&format!("SELECT id FROM t ORDER BY {names}")).await;
        let pages = source.read_pages(&selection, RowFilter::All, 2).await;
        assert_eq!(format_rows(&pages, 1), ids, "{context}");

        let columns = selection.table.key.clone();
        let keys: Vec<_> =
            iterate_rows(&pages).map(|row| datum::extract_key(row, &columns).unwrap().unwrap()).collect();
        for (step, skip) in [(1, 0), (2, 1), (99, 0), (99, ids.len() - 1)] {
            let values = keys.iter().skip(skip).step_by(step).cloned().collect();
            let row_filter = RowFilter::Matching { path: Vec::new(), columns: columns.clone(), values };
            let actual_ids = format_rows(&source.read_pages(&selection, row_filter, 7).await, 1);
            assert_eq!(
                actual_ids,
                ids.iter().skip(skip).step_by(step).cloned().collect::<Vec<_>>(),
                "{context}: {keys:?}"
            );
        }
    }
}
