//! Parses query events, whose text is in the character set of the client that sent it.

use std::borrow::Cow;

use super::event::Event;
use crate::{
    error::Result,
    model::TableName,
    source::mysql::{
        charset::Charsets,
        collation_list::CollationList,
        compression::decompress_frame,
        ddl::{Ddl, Operation, Statement, TableEffect, classify_statement},
        server::MySql,
        tokens::Dialect,
    },
};

/// The ids of the `swe7` collations. It is the only client character set in which ASCII bytes are other characters.
const SWE7_COLLATION_IDS: [u16; 4] = [10, 82, 1034, 1106];

/// A statement that is not ASCII. It cannot be tokenized yet, because a byte of a character may look like a quote.
#[derive(Debug, PartialEq)]
pub struct EncodedStatement {
    sql: Vec<u8>,
    database: String,
    dialect: Dialect,
    client_collation_id: Option<u16>,
}

/// The session settings in the status variables of a query event.
#[derive(Default)]
struct SessionSettings {
    sql_mode: u64,
    client_collation_id: Option<u16>,
}

/// Parses the `body` of an event that contains a statement. Returns `None` if it is malformed.
pub fn parse_query_event(
    body: &[u8],
    post_header_length: usize,
    is_compressed: bool,
    is_mariadb: bool,
) -> Option<Event> {
    const ANSI_QUOTES: u64 = 1 << 2;
    const NO_BACKSLASH_ESCAPES: u64 = 1 << 20;
    let (post_header, rest) = body.split_at_checked(post_header_length)?;
    let (status_variables, rest) =
        rest.split_at_checked(u16::from_le_bytes([post_header[11], post_header[12]]).into())?;
    let (database, rest) = rest.split_at_checked(post_header[8].into())?;
    let mut sql = Cow::Borrowed(rest.get(1..)?);
    if is_compressed {
        sql = decompress_frame(&sql, Vec::new())?.into();
    }
    // This is the fast path: nearly every statement in a row-format log is `BEGIN`.
    if *sql == *b"BEGIN" {
        return Some(Event::Statement(Statement::Begin));
    }
    let SessionSettings { sql_mode, client_collation_id } = parse_status_variables(status_variables)?;
    let dialect = Dialect {
        is_mariadb,
        ansi_quotes: sql_mode & ANSI_QUOTES != 0,
        no_backslash_escapes: sql_mode & NO_BACKSLASH_ESCAPES != 0,
    };
    let database = String::from_utf8_lossy(database);
    if !sql.is_ascii() {
        let statement = EncodedStatement { sql: sql.into(), database: database.into(), dialect, client_collation_id };
        return Some(Event::EncodedStatement(Box::new(statement)));
    }
    let statement = classify_statement(&String::from_utf8_lossy(&sql), &database, dialect);
    let is_swe7 = client_collation_id.is_some_and(|id| SWE7_COLLATION_IDS.contains(&id));
    Some(Event::Statement(if is_swe7 { discard_names(statement) } else { statement }))
}

/// Reads the variables up to the character set. All servers write those first.
fn parse_status_variables(mut variables: &[u8]) -> Option<SessionSettings> {
    const FLAGS: u8 = 0;
    const SQL_MODE: u8 = 1;
    const AUTO_INCREMENT: u8 = 3;
    const CHARSET: u8 = 4;
    const CATALOG: u8 = 6;
    let mut settings = SessionSettings::default();
    loop {
        variables = match variables {
            [FLAGS | AUTO_INCREMENT, rest @ ..] => rest.get(4..)?,
            [CATALOG, length, rest @ ..] => rest.get(usize::from(*length)..)?,
            [SQL_MODE, rest @ ..] => {
                let (sql_mode, rest) = rest.split_first_chunk()?;
                settings.sql_mode = u64::from_le_bytes(*sql_mode);
                rest
            }
            [CHARSET, rest @ ..] => {
                settings.client_collation_id = Some(u16::from_le_bytes(*rest.first_chunk()?));
                return Some(settings);
            }
            _ => return Some(settings),
        };
    }
}

/// Widens a statement whose names cannot be trusted to all tables.
fn discard_names(statement: Statement) -> Statement {
    match statement {
        Statement::Ddl(_) => Statement::Ddl(Ddl::Unknown),
        Statement::Write { .. } => Statement::UnknownWrite,
        other => other,
    }
}

/// Classifies encoded statements. It loads the collations and each character set from the server on first use.
pub struct StatementDecoder {
    source: MySql,
    collations: Option<CollationList>,
    charsets: Charsets,
}

impl StatementDecoder {
    pub fn new(source: MySql) -> Self {
        Self { source, collations: None, charsets: Charsets::default() }
    }

    pub async fn load_collations(&mut self) -> Result<&CollationList> {
        let collations = match self.collations.take() {
            Some(collations) => collations,
            None => {
                let mut session = self.source.connect().await?;
                let load = async { Ok(CollationList::load(&mut session.conn).await?) };
                self.source.metadata_timeout().await_response("the source", load).await?
            }
        };
        Ok(self.collations.insert(collations))
    }

    pub async fn decode_statement(&mut self, encoded: &EncodedStatement) -> Result<Statement> {
        let Some(sql) = self.decode_text(encoded).await? else { return Ok(Statement::Ddl(Ddl::Unknown)) };
        let mut statement = classify_statement(&sql, &encoded.database, encoded.dialect);
        // The server writes some statements itself, and those can be in UTF-8 whatever the client's character set is.
        if let Ok(utf8_sql) = str::from_utf8(&encoded.sql)
            && utf8_sql != sql
        {
            statement = merge_readings(statement, classify_statement(utf8_sql, &encoded.database, encoded.dialect));
        }
        Ok(if has_undecodable_name(&statement) { discard_names(statement) } else { statement })
    }

    /// Returns the text of `encoded`, or `None` if its character set is unknown.
    async fn decode_text(&mut self, encoded: &EncodedStatement) -> Result<Option<String>> {
        let collations = self.load_collations().await?;
        let name = match encoded.client_collation_id.and_then(|id| collations.find_by_id(id)) {
            None => return Ok(None),
            // The server takes the names from such a client as UTF-8.
            Some(collation) if collation.charset == "binary" => "utf8mb4".to_owned(),
            Some(collation) => collation.charset.clone(),
        };
        if self.charsets.get(&name).is_none() {
            let mut session = self.source.connect().await?;
            let load = async { Ok(self.charsets.load_charset(&mut session.conn, &name).await?) };
            self.source.metadata_timeout().await_response("the source", load).await?;
        }
        Ok(self.charsets.get(&name).and_then(|charset| charset.decode_statement(&encoded.sql)))
    }
}

/// Returns a statement that covers two readings of the same bytes, of which `statement` is the more likely one.
fn merge_readings(statement: Statement, alternative: Statement) -> Statement {
    match (statement, alternative) {
        (Statement::Ddl(Ddl::Tables(mut effects)), Statement::Ddl(Ddl::Tables(other_effects))) => {
            for other in other_effects {
                if effects.iter().all(|effect| effect.table != other.table) {
                    effects.push(TableEffect::new(other.table, Operation::Replace));
                }
            }
            Statement::Ddl(Ddl::Tables(effects))
        }
        (Statement::Write { mut tables, identifiers }, Statement::Write { tables: other_tables, .. }) => {
            tables.extend(other_tables.into_iter().filter(|name| !name.to_string().is_ascii()));
            Statement::Write { tables, identifiers }
        }
        (statement, alternative) if statement == alternative => statement,
        (statement, _) => discard_names(statement),
    }
}

fn has_undecodable_name(statement: &Statement) -> bool {
    let is_undecodable = |name: &TableName| name.to_string().contains(char::REPLACEMENT_CHARACTER);
    match statement {
        Statement::Ddl(Ddl::Tables(effects)) => effects.iter().any(|effect| is_undecodable(&effect.table)),
        Statement::Ddl(Ddl::DropDatabase(database)) => database.contains(char::REPLACEMENT_CHARACTER),
        Statement::Write { tables, .. } => tables.iter().any(is_undecodable),
        _ => false,
    }
}
