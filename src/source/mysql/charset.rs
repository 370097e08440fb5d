//! Decodes text from the binary log to UTF-8, with the same result as `CONVERT(.. USING utf8mb4)`.
//!
//! Unicode encodings are decoded algorithmically. For other character sets the server's conversion tables deviate from
//! the standards, so they are loaded from the server, once. A byte sequence that is not in such a table makes the
//! value `Absent`. The row is then read with a query, whose results the server converts itself.

use std::{borrow::Cow, ops::RangeInclusive, sync::Arc};

use hashbrown::{HashMap, HashSet};
use mysql_async::{Conn, prelude::Queryable};

use super::select::format_utf8_literal;
use crate::{
    codec::binary::decode_uint_be,
    model::{ColumnType, Table, Unavailable},
    util::quote_identifier,
};

#[derive(Clone, Default)]
pub struct Charsets {
    loaded: HashMap<String, Charset>,
}

impl Charsets {
    /// Loads the conversion tables for the character sets of `table` that are not loaded yet.
    pub async fn load_for_table(&mut self, conn: &mut Conn, table: &Table) -> Result<(), mysql_async::Error> {
        for column in &table.columns {
            if let ColumnType::Text { collation, .. } = &column.kind {
                self.load_charset(conn, &collation.charset).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn load_charset(&mut self, conn: &mut Conn, name: &str) -> Result<(), mysql_async::Error> {
        if self.get(name).is_none() {
            self.loaded.insert(name.to_owned(), Charset::fetch_from_server(conn, name).await?);
        }
        Ok(())
    }

    pub(super) fn get(&self, name: &str) -> Option<Charset> {
        let (encoding, max_char_bytes) = match name {
            "utf8mb4" => (Encoding::Utf8, 4),
            "utf8mb3" | "utf8" => (Encoding::Utf8, 3),
            "ucs2" => (Encoding::CodePoints { width: 2 }, 2),
            "utf32" => (Encoding::CodePoints { width: 4 }, 4),
            "utf16" => (Encoding::Utf16(u16::from_be_bytes), 4),
            "utf16le" => (Encoding::Utf16(u16::from_le_bytes), 4),
            _ => return self.loaded.get(name).cloned(),
        };
        Some(Charset { encoding, max_char_bytes })
    }

    /// Returns whether `text` contains a character that has more than one encoding in `charset`.
    pub(super) fn is_ambiguous(&self, charset: &str, text: &str) -> bool {
        matches!(self.loaded.get(charset), Some(Charset { encoding: Encoding::Table(conversion_table), .. })
            if text.chars().any(|character| conversion_table.ambiguous_characters.contains(&character)))
    }
}

/// Returns whether `charset` has characters that `information_schema` can only represent as `?`.
pub(super) fn is_lossy_in_catalog(charset: &str) -> bool {
    matches!(charset, "utf8mb4" | "utf16" | "utf16le" | "utf32" | "gb18030" | "binary")
}

#[inline(always)]
pub(super) fn decode_utf8(bytes: &[u8]) -> Result<&str, Unavailable> {
    if bytes.is_ascii() {
        // SAFETY: ASCII is valid UTF-8. For short strings this check is several times faster than UTF-8 validation.
        return Ok(unsafe { str::from_utf8_unchecked(bytes) });
    }
    simdutf8::basic::from_utf8(bytes).map_err(|_| build_unicode_error())
}

fn build_unicode_error() -> Unavailable {
    Unavailable::invalid("the text is not valid Unicode")
}

#[derive(Clone)]
pub(super) struct Charset {
    encoding: Encoding,
    /// The maximum encoded length of one character.
    pub max_char_bytes: u8,
}

#[derive(Clone)]
enum Encoding {
    Utf8,
    Utf16(fn([u8; 2]) -> u16),
    CodePoints { width: usize },
    Table(Arc<ConversionTable>),
}

impl Charset {
    pub const UTF8MB4: Self = Self { encoding: Encoding::Utf8, max_char_bytes: 4 };

    #[inline]
    pub fn decode<'a>(&self, bytes: Cow<'a, [u8]>) -> Result<Cow<'a, str>, Unavailable> {
        let text: Option<String> = match &self.encoding {
            Encoding::Table(conversion_table) if !(conversion_table.is_ascii_compatible && bytes.is_ascii()) => {
                return conversion_table.decode(&bytes).map(Cow::Owned).ok_or(Unavailable::Absent);
            }
            Encoding::Utf8 | Encoding::Table(_) => match bytes {
                Cow::Borrowed(bytes) => return decode_utf8(bytes).map(Cow::Borrowed),
                Cow::Owned(bytes) => String::from_utf8(bytes).ok(),
            },
            Encoding::Utf16(decode_unit) => {
                char::decode_utf16(bytes.as_chunks().0.iter().copied().map(decode_unit)).map(Result::ok).collect()
            }
            Encoding::CodePoints { width } => {
                bytes.chunks(*width).map(|code| char::from_u32(decode_uint_be(code) as u32)).collect()
            }
        };
        text.map(Cow::Owned).ok_or_else(build_unicode_error)
    }

    /// Decodes the text of a statement, whose literals can hold any bytes. Returns `None` unless ASCII is preserved.
    pub fn decode_statement(&self, bytes: &[u8]) -> Option<String> {
        match &self.encoding {
            Encoding::Utf8 => Some(String::from_utf8_lossy(bytes).into_owned()),
            Encoding::Table(conversion_table) if conversion_table.is_ascii_compatible => {
                Some(conversion_table.decode_statement(bytes))
            }
            _ => None,
        }
    }

    async fn fetch_from_server(conn: &mut Conn, name: &str) -> Result<Self, mysql_async::Error> {
        let max_length_sql = "SELECT maxlen FROM information_schema.character_sets WHERE character_set_name";
        let max_char_bytes =
            conn.query_first(format!("{max_length_sql} = {}", format_utf8_literal(name))).await?.unwrap_or(1);
        let high_bytes = 0x81..=0xFE;
        let digit_bytes = 0x30..=0x39;
        let mut code_patterns = vec![vec![0..=0xFF]];
        if max_char_bytes >= 2 {
            code_patterns.push(vec![high_bytes.clone(), 0x40..=0xFE]);
        }
        if max_char_bytes == 3 {
            code_patterns.push(vec![0x8F..=0x8F, high_bytes.clone(), high_bytes.clone()]);
        }
        if max_char_bytes == 4 {
            code_patterns.push(vec![0x81..=0x84, digit_bytes.clone(), high_bytes, digit_bytes]);
        }

        let is_gb18030 = name == "gb18030";
        let mut conversion_table = ConversionTable {
            single_byte: [None; 256],
            multi_byte: HashMap::new(),
            ambiguous_characters: HashSet::new(),
            is_ascii_compatible: false,
            is_gb18030,
        };
        let mut seen_characters = HashSet::new();
        for byte_ranges in code_patterns {
            for (code, converted) in conn.query::<(u32, Vec<u8>), _>(build_conversion_query(name, &byte_ranges)).await?
            {
                let Some(character) = decode_utf8(&converted).ok().and_then(|text| text.parse::<char>().ok()) else {
                    continue;
                };
                match code {
                    // This byte may be the lead byte of a multi-byte sequence.
                    0x80..=0xFF if character == '?' && max_char_bytes > 1 => {}
                    ..=0xFF => conversion_table.single_byte[code as usize] = Some(character),
                    _ => drop(conversion_table.multi_byte.insert(code, character)),
                }
                if !seen_characters.insert(character) && character != '?' {
                    conversion_table.ambiguous_characters.insert(character);
                }
            }
        }
        conversion_table.is_ascii_compatible =
            (0..0x80u8).all(|byte| conversion_table.single_byte[usize::from(byte)] == Some(byte.into()));
        Ok(Self { encoding: Encoding::Table(Arc::new(conversion_table)), max_char_bytes })
    }
}

/// Builds a query that returns each code within `byte_ranges` that encodes one character, with its UTF-8 conversion.
fn build_conversion_query(charset: &str, byte_ranges: &[RangeInclusive<u32>]) -> String {
    let mut code = "0".to_owned();
    let mut tables = Vec::new();
    for (index, bytes) in byte_ranges.iter().enumerate() {
        let rows: Vec<_> = bytes.clone().map(|byte| format!("SELECT {byte} AS byte")).collect();
        tables.push(format!("({}) AS t{index}", rows.join(" UNION ALL ")));
        code = format!("({code} * 256 + t{index}.byte)");
    }
    let text = format!("CONVERT(CHAR({code}) USING {})", quote_identifier(charset));
    format!(
        "SELECT {code}, CONVERT({text} USING utf8mb4) FROM {} \
         WHERE CHAR_LENGTH({text}) = 1 AND HEX({text}) = HEX(CHAR({code}))",
        tables.join(", ")
    )
}

struct ConversionTable {
    single_byte: [Option<char>; 256],
    /// The multi-byte characters, keyed by their bytes as a big-endian integer.
    multi_byte: HashMap<u32, char>,
    ambiguous_characters: HashSet<char>,
    is_ascii_compatible: bool,
    is_gb18030: bool,
}

impl ConversionTable {
    fn decode(&self, mut bytes: &[u8]) -> Option<String> {
        let mut text = String::with_capacity(bytes.len() + bytes.len() / 2);
        while !bytes.is_empty() {
            let (character, length) = self.decode_character(bytes)?;
            text.push(character);
            bytes = &bytes[length..];
        }
        Some(text)
    }

    /// Decodes `bytes`, and replaces each character that is invalid, or that a tokenizer would misread, with U+FFFD.
    fn decode_statement(&self, mut bytes: &[u8]) -> String {
        let mut text = String::with_capacity(bytes.len());
        while let Some(first) = bytes.first() {
            let (character, length) = self.decode_character(bytes).unwrap_or((char::REPLACEMENT_CHARACTER, 1));
            // The lexer skips a one-byte no-break space, and the two-byte backslash of sjis escapes nothing.
            let is_ambiguous = !first.is_ascii() && (character.is_ascii() || length == 1 && character.is_whitespace());
            text.push(if is_ambiguous { char::REPLACEMENT_CHARACTER } else { character });
            bytes = &bytes[length..];
        }
        text
    }

    /// Returns the first character of `bytes`, and its encoded length.
    #[inline(always)]
    fn decode_character(&self, bytes: &[u8]) -> Option<(char, usize)> {
        match self.single_byte[usize::from(*bytes.first()?)] {
            Some(character) => Some((character, 1)),
            None => (2..=4).find_map(|length| Some((self.decode_multi_byte(bytes.get(..length)?)?, length))),
        }
    }

    fn decode_multi_byte(&self, code: &[u8]) -> Option<char> {
        match *code {
            // GB18030 maps these four-byte codes linearly to the code points from U+10000.
            [a @ 0x90..=0xE3, b @ 0x30..=0x39, c @ 0x81..=0xFE, d @ 0x30..=0x39] if self.is_gb18030 => {
                let [a, b, c, d] = [a - 0x90, b - 0x30, c - 0x81, d - 0x30].map(u32::from);
                char::from_u32(0x10000 + ((a * 10 + b) * 126 + c) * 10 + d)
            }
            [0x80..=0xFF, ..] => self.multi_byte.get(&(decode_uint_be(code) as u32)).copied(),
            _ => None,
        }
    }
}
