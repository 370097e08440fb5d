//! Tokenizes a logged SQL statement, and provides a cursor over the tokens.

use std::borrow::Cow;

use crate::model::TableName;

/// The server's flavor and the `sql_mode` flags that affect tokenization.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Dialect {
    pub is_mariadb: bool,
    pub ansi_quotes: bool,
    pub no_backslash_escapes: bool,
}

#[derive(Debug, PartialEq)]
pub enum Token<'a> {
    /// A keyword, an unquoted identifier or a number.
    Word(&'a str),
    /// An identifier that cannot be a keyword, because it is quoted or is part of a qualified name.
    Name(Cow<'a, str>),
    /// The content of a string literal. Its backslash escapes are not resolved.
    Literal(Cow<'a, str>),
    Symbol(u8),
}

/// Limits the memory per statement, which can fill a whole packet.
pub const MAX_TOKENS: usize = 1_000_000;

/// Returns the tokens of `sql`, up to `MAX_TOKENS` of them.
pub fn tokenize(sql: &str, dialect: Dialect) -> Vec<Token<'_>> {
    let find_end = |text: &[u8], delimiter: &[u8]| {
        memchr::memmem::find(text, delimiter).map_or(text.len(), |index| index + delimiter.len())
    };
    let mut tokens = Vec::new();
    let mut start = 0;
    while tokens.len() < MAX_TOKENS {
        let (consumed, remaining) = sql.as_bytes().split_at(start);
        start += match remaining {
            [] => break,
            // The content of a versioned comment was executed: the server logs skipped ones as plain comments.
            [b'/', b'*', b'!', body @ ..] => 3 + measure_version(body, dialect),
            [b'/', b'*', b'M', b'!', body @ ..] if dialect.is_mariadb => 4 + measure_version(body, dialect),
            [b'/', b'*', body @ ..] => 2 + find_end(body, b"*/"),
            // In `*/*`, the first asterisk is an operator.
            [b'*', b'/', rest @ ..] if !rest.starts_with(b"*") => 2,
            [b'#', ..] | [b'-', b'-', ..=b' ', ..] => find_end(remaining, b"\n"),
            [..=b' ', ..] => 1,
            [quote @ (b'`' | b'"' | b'\''), body @ ..] => {
                let is_name = *quote == b'`' || *quote == b'"' && dialect.ansi_quotes;
                let length = find_closing_quote(body, *quote, !is_name && !dialect.no_backslash_escapes);
                let content = collapse_doubled_quotes(&sql[start + 1..][..length], char::from(*quote));
                tokens.push(if is_name { Token::Name(content) } else { Token::Literal(content) });
                remaining.len().min(length + 2)
            }
            [first, ..] if is_word_byte(first) => {
                let length = remaining.iter().take_while(|byte| is_word_byte(byte)).count();
                let word = &sql[start..][..length];
                let is_qualifier = matches!(&remaining[length..], [b'.', next, ..] if is_word_byte(next));
                let is_name = is_qualifier || consumed.ends_with(b".");
                tokens.push(if is_name { Token::Name(word.into()) } else { Token::Word(word) });
                length
            }
            [symbol, ..] => {
                tokens.push(Token::Symbol(*symbol));
                1
            }
        };
    }
    tokens
}

fn is_word_byte(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | 0x80..)
}

/// Returns the length of the version number at the start of the `body` of a versioned comment.
fn measure_version(body: &[u8], dialect: Dialect) -> usize {
    match body.iter().take(6).take_while(|byte| byte.is_ascii_digit()).count() {
        ..=4 => 0,
        6 if dialect.is_mariadb || body.get(6).is_some_and(u8::is_ascii_whitespace) => 6,
        _ => 5,
    }
}

fn collapse_doubled_quotes(content: &str, quote: char) -> Cow<'_, str> {
    if !content.contains(quote) {
        return content.into();
    }
    content.replace(&String::from_iter([quote, quote]), &quote.to_string()).into()
}

fn find_closing_quote(body: &[u8], quote: u8, backslash_escapes: bool) -> usize {
    let mut index = 0;
    while let Some(&byte) = body.get(index) {
        let is_doubled = byte == quote && body.get(index + 1) == Some(&quote);
        if byte == quote && !is_doubled {
            return index;
        }
        index += if is_doubled || byte == b'\\' && backslash_escapes { 2 } else { 1 };
    }
    body.len()
}

impl Token<'_> {
    fn is_keyword(&self, keyword: &str) -> bool {
        matches!(self, Self::Word(word) if word.eq_ignore_ascii_case(keyword))
    }

    fn is_any_keyword(&self, keywords: &[&str]) -> bool {
        keywords.iter().any(|keyword| self.is_keyword(keyword))
    }

    fn as_identifier(&self) -> Option<&str> {
        match self {
            Self::Word(word) => Some(word),
            Self::Name(name) => Some(name),
            Self::Literal(_) | Self::Symbol(_) => None,
        }
    }
}

/// A cursor over the remaining tokens of a statement.
#[derive(Clone, Copy)]
pub struct TokenCursor<'a> {
    remaining: &'a [Token<'a>],
    default_database: &'a str,
}

impl<'a> TokenCursor<'a> {
    pub fn new(remaining: &'a [Token<'a>], database: &'a str) -> Self {
        Self { remaining, default_database: database }
    }

    pub fn is_empty(&self) -> bool {
        self.remaining.is_empty()
    }

    fn consume_with<T>(&mut self, extract: impl FnOnce(&'a Token<'a>) -> Option<T>) -> Option<T> {
        let (first, remaining) = self.remaining.split_first()?;
        let value = extract(first)?;
        self.remaining = remaining;
        Some(value)
    }

    pub fn next_word(&mut self) -> Option<&'a str> {
        self.consume_with(|token| if matches!(token, Token::Word(_)) { token.as_identifier() } else { None })
    }

    pub fn next_identifier(&mut self) -> Option<&'a str> {
        self.consume_with(Token::as_identifier)
    }

    pub fn next_literal(&mut self) -> Option<&'a str> {
        self.consume_with(|token| if let Token::Literal(text) = token { Some(&**text) } else { None })
    }

    /// Consumes an identifier or a string literal, either of which can name an engine or a character set.
    pub fn next_text(&mut self) -> Option<&'a str> {
        self.next_identifier().or_else(|| self.next_literal())
    }

    /// Removes the last token, which must be a word, and returns it.
    pub fn pop_word(&mut self) -> Option<&'a str> {
        let (Token::Word(word), remaining) = self.remaining.split_last()? else { return None };
        self.remaining = remaining;
        Some(word)
    }

    pub fn consume_symbol(&mut self, symbol: u8) -> bool {
        self.consume_with(|token| (*token == Token::Symbol(symbol)).then_some(())).is_some()
    }

    /// Consumes a list in parentheses, and returns a cursor over its content.
    pub fn next_group(&mut self) -> Option<Self> {
        if self.remaining.first()? != &Token::Symbol(b'(') {
            return None;
        }
        let (end, _) = self.iter_top_level().next()?;
        let content = Self { remaining: &self.remaining[1..end], ..*self };
        self.remaining = &self.remaining[end + 1..];
        Some(content)
    }

    /// Consumes one token, or one list in parentheses. Returns false if there is none.
    pub fn skip_item(&mut self) -> bool {
        self.next_group().is_some() || self.consume_with(Some).is_some()
    }

    /// Returns `value` if all tokens have been consumed.
    pub fn finish<T>(self, value: T) -> Option<T> {
        self.is_empty().then_some(value)
    }

    /// Returns a cursor that resolves unqualified table names in `database`.
    pub fn with_default_database(self, database: &'a str) -> Self {
        Self { default_database: database, ..self }
    }

    pub fn starts_with_any_keyword(&self, keywords: &[&str]) -> bool {
        self.remaining.first().is_some_and(|token| token.is_any_keyword(keywords))
    }

    pub fn require_keyword(&mut self, keyword: &str) -> Option<()> {
        self.consume_keyword(keyword).then_some(())
    }

    pub fn consume_keyword(&mut self, keyword: &str) -> bool {
        self.consume_any_keyword(&[keyword])
    }

    pub fn consume_any_keyword(&mut self, keywords: &[&str]) -> bool {
        self.consume_with(|token| token.is_any_keyword(keywords).then_some(())).is_some()
    }

    pub fn consume_keywords(&mut self, keywords: &[&str]) -> bool {
        let mut lookahead = *self;
        let is_match = keywords.iter().all(|keyword| lookahead.consume_keyword(keyword));
        if is_match {
            *self = lookahead;
        }
        is_match
    }

    pub fn contains_keyword(&self, keyword: &str) -> bool {
        self.remaining.iter().any(|token| token.is_keyword(keyword))
    }

    /// Returns each token that is outside parentheses, and each outermost closing parenthesis, with its index.
    fn iter_top_level(&self) -> impl Iterator<Item = (usize, &'a Token<'a>)> + use<'a> {
        let mut depth = 0_isize;
        self.remaining.iter().enumerate().filter(move |(_, token)| {
            depth += isize::from(**token == Token::Symbol(b'(')) - isize::from(**token == Token::Symbol(b')'));
            depth <= 0
        })
    }

    fn find_keyword(&self, keyword: &str) -> Option<usize> {
        self.iter_top_level().find(|(_, token)| token.is_keyword(keyword)).map(|(index, _)| index)
    }

    pub fn skip_past(&mut self, keyword: &str) -> bool {
        let Some(index) = self.find_keyword(keyword) else { return false };
        self.remaining = &self.remaining[index + 1..];
        true
    }

    pub fn truncate_at(self, keyword: &str) -> Self {
        Self { remaining: &self.remaining[..self.find_keyword(keyword).unwrap_or(self.remaining.len())], ..self }
    }

    pub fn split_clauses(self) -> impl Iterator<Item = Self> {
        let commas = self.iter_top_level().filter(|(_, token)| **token == Token::Symbol(b',')).map(|(index, _)| index);
        let mut start = 0;
        commas.chain([self.remaining.len()]).map(move |end_index| {
            let remaining = &self.remaining[start..end_index];
            start = end_index + 1;
            Self { remaining, ..self }
        })
    }

    pub fn parse_table_name(&mut self) -> Option<TableName> {
        self.consume_symbol(b'.');
        let first = self.next_identifier()?;
        let mut lookahead = *self;
        if lookahead.consume_symbol(b'.')
            && let Some(table) = lookahead.next_identifier()
        {
            *self = lookahead;
            return Some(TableName::new(first, table));
        }
        Some(TableName::new(self.default_database, first))
    }

    /// Returns every identifier that could be a table name, except for `keywords`, which must be reserved words.
    pub fn into_table_names(mut self, keywords: &[&str]) -> impl Iterator<Item = TableName> {
        std::iter::from_fn(move || {
            while let Some(token) = self.remaining.first() {
                if token.as_identifier().is_some() && !token.is_any_keyword(keywords) {
                    return self.parse_table_name();
                }
                self.remaining = &self.remaining[1..];
            }
            None
        })
    }

    pub fn into_identifiers(self) -> impl Iterator<Item = &'a str> {
        self.remaining.iter().filter_map(Token::as_identifier)
    }

    /// Returns the identifiers that precede an opening parenthesis, which include the names of all called functions.
    pub fn into_called_names(self) -> impl Iterator<Item = &'a str> {
        self.remaining
            .windows(2)
            .filter(|pair| pair[1] == Token::Symbol(b'('))
            .filter_map(|pair| pair[0].as_identifier())
    }

    /// Returns the remaining tokens in lowercase, without quotes and whitespace.
    pub fn into_normalized_text(self) -> String {
        let parts = self.remaining.iter().map(|token| match token {
            Token::Literal(text) => Cow::Borrowed(&**text),
            Token::Symbol(symbol) => char::from(*symbol).to_string().into(),
            name => name.as_identifier().unwrap_or_default().into(),
        });
        parts.collect::<String>().to_lowercase()
    }
}
