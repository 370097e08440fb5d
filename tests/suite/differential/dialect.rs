//! Rewrites a statement as different clients would send it: in another character set, SQL mode and notation.

use encoding_rs::Encoding;
use fastrand::Rng;

use super::schema::{TABLE_NAMES, choose, quote};

const CHARSETS: [(&str, &Encoding); 5] = [
    ("utf8mb4", encoding_rs::UTF_8),
    ("gbk", encoding_rs::GBK),
    ("cp932", encoding_rs::SHIFT_JIS),
    ("latin1", encoding_rs::WINDOWS_1252),
    ("cp1251", encoding_rs::WINDOWS_1251),
];
#[rustfmt::skip]
const SQL_MODES: [&str; 10] = [
    "", "", "", "STRICT_ALL_TABLES", "ANSI_QUOTES", "ANSI", "NO_BACKSLASH_ESCAPES", "PAD_CHAR_TO_FULL_LENGTH",
    "IGNORE_SPACE,ALLOW_INVALID_DATES", "PIPES_AS_CONCAT,NO_ZERO_DATE",
];
const SEPARATORS: [&str; 6] = ["\n", "\t ", "/**/", " /* DROP `x`, it's */ ", " -- \"rename\n", " # '\n"];

/// The settings and the notation for one statement.
pub struct Dialect {
    charset: (&'static str, &'static Encoding),
    sql_mode: &'static str,
    time_zone: &'static str,
    /// Whether the session's default database is another one, so that table names are qualified.
    uses_other_database: bool,
    quoting: Quoting,
    layout: Layout,
}

#[derive(Clone, Copy, PartialEq)]
enum Quoting {
    Always,
    /// A name that is one word is not quoted, although it may be a reserved word.
    Minimal,
}

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    Plain,
    Lowercase,
    Comments,
    /// The whole statement is inside a version comment.
    VersionComment,
}

impl Dialect {
    pub const PLAIN: Self = Self {
        charset: CHARSETS[0],
        sql_mode: "",
        time_zone: "+00:00",
        uses_other_database: false,
        quoting: Quoting::Always,
        layout: Layout::Plain,
    };

    /// Generates a dialect whose character set can encode `statement`.
    pub fn generate(rng: &mut Rng, statement: &str) -> Self {
        let charsets: Vec<_> = CHARSETS.into_iter().filter(|(_, encoding)| !encoding.encode(statement).2).collect();
        Self {
            charset: choose(rng, &charsets),
            sql_mode: choose(rng, &SQL_MODES),
            time_zone: choose(rng, &["+00:00", "+05:45", "-08:00"]),
            uses_other_database: rng.u8(..5) == 0,
            quoting: choose(rng, &[Quoting::Always, Quoting::Minimal]),
            layout: choose(rng, &[Layout::Plain, Layout::Lowercase, Layout::Comments, Layout::VersionComment]),
        }
    }

    /// Returns the statements that configure a session for this dialect.
    pub fn build_settings(&self, database: &str) -> String {
        let default_database = if self.uses_other_database { "mysql" } else { database };
        let Self { charset: (charset, _), sql_mode, time_zone, .. } = self;
        format!("SET NAMES {charset}, sql_mode = '{sql_mode}', time_zone = '{time_zone}'; USE {default_database}")
    }

    /// Rewrites `statement`, which must quote its names with backticks and escape a quote by doubling it.
    pub fn rewrite(&self, statement: &str, database: &str, rng: &mut Rng) -> String {
        let mut text = String::new();
        let mut characters = statement.chars().peekable();
        while let Some(character) = characters.next() {
            match character {
                '\'' => {
                    text.push('\'');
                    text.extend(characters.by_ref().take_while(|&character| character != '\''));
                    text.push('\'');
                }
                '`' => {
                    let mut name = String::new();
                    while let Some(character) = characters.next()
                        && (character != '`' || characters.next_if_eq(&'`').is_some())
                    {
                        name.push(character);
                    }
                    if self.uses_other_database && TABLE_NAMES.contains(&name.as_str()) {
                        text += &format!("{}.", self.format_name(database));
                    }
                    text += &self.format_name(&name);
                }
                ' ' if self.layout == Layout::Comments && rng.u8(..5) == 0 => text += choose(rng, &SEPARATORS),
                _ if self.layout == Layout::Lowercase => text.push(character.to_ascii_lowercase()),
                _ => text.push(character),
            }
        }
        match self.layout {
            Layout::Comments => format!("/* migration */ {text}"),
            Layout::VersionComment => format!("/*!50100 {text} */"),
            Layout::Plain | Layout::Lowercase => text,
        }
    }

    fn format_name(&self, name: &str) -> String {
        match self.quoting {
            Quoting::Minimal if name.chars().all(char::is_alphanumeric) => name.into(),
            _ if self.sql_mode.starts_with("ANSI") => format!("\"{name}\""),
            _ => quote(name),
        }
    }

    pub fn encode(&self, text: &str) -> Vec<u8> {
        self.charset.1.encode(text).0.into_owned()
    }
}
