//! Fuzzes the classifier of binlog statements. Random bytes rarely form a keyword, so the input is classified a second
//! time with its high bytes replaced by keywords.

#![no_main]

use std::sync::LazyLock;

use replicate::internal::source::mysql::{ddl, tokens::Dialect};

/// The upper-case string literals in the source files of the parser.
static KEYWORDS: LazyLock<Vec<&str>> = LazyLock::new(|| {
    let source = concat!(
        include_str!("../../src/source/mysql/ddl/mod.rs"),
        include_str!("../../src/source/mysql/ddl/alter.rs"),
        include_str!("../../src/source/mysql/ddl/column.rs"),
    );
    let is_keyword = |word: &&str| word.len() > 1 && word.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_');
    let mut keywords: Vec<_> = source.split('"').filter(is_keyword).collect();
    keywords.extend(["INT", "VARCHAR", "ENUM", "DOUBLE"]);
    keywords.sort_unstable();
    keywords.dedup();
    keywords
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&mode_flags, input)) = input.split_first() else { return };
    let dialect = Dialect {
        ansi_quotes: mode_flags & 1 != 0,
        no_backslash_escapes: mode_flags & 2 != 0,
        is_mariadb: mode_flags & 4 != 0,
    };
    ddl::classify_statement(&String::from_utf8_lossy(input), "shop", dialect);

    let mut sql = String::new();
    for &byte in input {
        // The index of a keyword is `!byte`, so the bytes of whitespace and punctuation keep their meaning.
        match KEYWORDS.get(usize::from(!byte)) {
            Some(keyword) => sql += &format!(" {keyword} "),
            None => sql.push(byte.into()),
        }
    }
    for prefix in ["", "ALTER TABLE t "] {
        ddl::classify_statement(&format!("{prefix}{sql}"), "shop", dialect);
    }
});
