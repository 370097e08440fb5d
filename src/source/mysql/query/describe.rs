//! Derives the table definition of a query's result without fetching its rows.

use std::sync::Arc;

use mysql_async::{
    Params, Row, Value as DriverValue,
    consts::{ColumnFlags, ColumnType as DriverType},
    prelude::Queryable,
};

use crate::{
    error::{Disposition, Error, ErrorKind, Result},
    model::{Collation, Column, ColumnType, Datum, DeclaredTable, JsonFormat, Query, Table},
    source::mysql::server::{Session, get_column, require_row},
    util::{quote_identifier, suggest_name},
};

const BINARY_CHARSET_ID: u16 = 63;

/// Returns SQL that selects `select_list` from the declared query, and the parameters to bind.
pub fn build_select(declared_table: &DeclaredTable, select_list: &str, condition: &str) -> (String, Params) {
    let Query { sql, params, .. } = declared_table.query.as_ref().expect("every table of the query source has a query");
    let bind_parameter = |(name, value): (&String, &Datum)| match value {
        Datum::Int(number) => (name.clone(), DriverValue::Int(*number)),
        text => (name.clone(), text.to_string().into()),
    };
    let params =
        if params.is_empty() { Params::Empty } else { params.iter().map(bind_parameter).collect::<Vec<_>>().into() };
    // The newline ends a trailing comment.
    (format!("SELECT {select_list} FROM ({sql}\n) AS q WHERE {condition}"), params)
}

pub async fn describe_table(session: &mut Session, declared_table: &DeclaredTable) -> Result<Arc<Table>> {
    let result =
        fetch_definition(session, declared_table).await.map_err(|error| match (error.disposition, error.kind) {
            (_, ErrorKind::Query) | (Disposition::Fatal, _) | (Disposition::Configuration, ErrorKind::NotFound) => {
                error.with_disposition(Disposition::Configuration).with_context("the query is not valid").with_help(
                    "it must be one SELECT whose columns have different names, and each :name must be in `params`",
                )
            }
            _ => error,
        });
    result.map(Arc::new).map_err(|error| error.with_location(declared_table.location.clone()))
}

async fn fetch_definition(session: &mut Session, declared_table: &DeclaredTable) -> Result<Table> {
    session.conn.query_drop("SET SESSION TRANSACTION READ ONLY").await?;
    let (sql, params) = build_select(declared_table, "*", "FALSE");
    // Preparing the statement is not sufficient, because a parameter's value can affect a column's type.
    let result = session.conn.exec_iter(sql, params).await.map_err(Error::from_statement)?;
    let mut columns: Vec<_> = result.columns_ref().iter().map(convert_column).collect();
    result.drop_result().await?;

    // Result metadata has the connection's charset, so the collations that comparisons use are queried separately.
    let mut collations: Vec<_> = columns.iter_mut().filter_map(get_collation_mut).collect();
    if !collations.is_empty() {
        let expressions = collations.iter().map(|(name, _)| format!("CHARSET(MAX({name})), COLLATION(MAX({name}))"));
        let (sql, params) = build_select(declared_table, &expressions.collect::<Vec<_>>().join(", "), "FALSE");
        let row: Row = require_row(session.conn.exec_first(sql, params).await.map_err(Error::from_statement)?)?;
        for (index, (_, collation)) in collations.iter_mut().enumerate() {
            **collation = Collation { charset: get_column(&row, 2 * index)?, name: get_column(&row, 2 * index + 1)? };
        }
    }

    let mut table = Table { name: declared_table.table.0.clone(), columns, ..Table::default() };
    table.storage.json = if session.is_mariadb { JsonFormat::Text } else { JsonFormat::Binary };
    for name in &declared_table.primary_key {
        let column = table.find_column(name).ok_or_else(|| {
            Error::configuration(format!("the query has no column `{name}` for its `primary_key`"))
                .with_help(suggest_name(name, table.columns.iter().map(|column| column.name.as_str())))
        })?;
        table.columns[column].nullable = false;
        table.key.push(column);
    }
    table.unique_keys.push(table.key.clone());
    Ok(table)
}

fn get_collation_mut(column: &mut Column) -> Option<(String, &mut Collation)> {
    match &mut column.kind {
        ColumnType::Text { collation, .. } | ColumnType::Set { collation, .. } => {
            Some((quote_identifier(&column.name), collation))
        }
        _ => None,
    }
}

fn convert_column(metadata: &mysql_async::Column) -> Column {
    let unsigned = metadata.flags().contains(ColumnFlags::UNSIGNED_FLAG);
    let length = metadata.column_length();
    let digits = metadata.decimals().min(6);
    let build_integer_type = |bytes| ColumnType::Int { bytes, unsigned };
    let collation = Collation { charset: "utf8mb4".into(), name: "utf8mb4_bin".into() };
    let kind = match metadata.column_type() {
        DriverType::MYSQL_TYPE_TINY => build_integer_type(1),
        DriverType::MYSQL_TYPE_SHORT => build_integer_type(2),
        DriverType::MYSQL_TYPE_INT24 => build_integer_type(3),
        DriverType::MYSQL_TYPE_LONG => build_integer_type(4),
        DriverType::MYSQL_TYPE_LONGLONG => build_integer_type(8),
        DriverType::MYSQL_TYPE_YEAR => ColumnType::Year,
        DriverType::MYSQL_TYPE_BIT => ColumnType::Bit { bits: length.min(64) as u8 },
        DriverType::MYSQL_TYPE_DECIMAL | DriverType::MYSQL_TYPE_NEWDECIMAL => {
            let scale = metadata.decimals();
            // The display length includes the decimal point and the sign.
            let symbol_count = u32::from(scale > 0) + u32::from(!unsigned);
            ColumnType::Decimal { precision: (length.saturating_sub(symbol_count).min(65) as u8).max(scale), scale }
        }
        DriverType::MYSQL_TYPE_FLOAT => ColumnType::Float,
        DriverType::MYSQL_TYPE_DOUBLE => ColumnType::Double,
        DriverType::MYSQL_TYPE_DATE | DriverType::MYSQL_TYPE_NEWDATE => ColumnType::Date,
        DriverType::MYSQL_TYPE_DATETIME => ColumnType::DateTime { digits },
        DriverType::MYSQL_TYPE_TIMESTAMP => ColumnType::Timestamp { digits },
        DriverType::MYSQL_TYPE_TIME => ColumnType::Time { digits },
        DriverType::MYSQL_TYPE_JSON => ColumnType::Json,
        DriverType::MYSQL_TYPE_GEOMETRY => ColumnType::Geometry,
        DriverType::MYSQL_TYPE_VECTOR => ColumnType::Vector,
        _ if metadata.character_set() == BINARY_CHARSET_ID => {
            ColumnType::Binary { max_bytes: length.into(), fixed: false }
        }
        _ if metadata.flags().contains(ColumnFlags::SET_FLAG) => ColumnType::Set { collation, labels: Vec::new() },
        _ => ColumnType::Text { collation, max_chars: u64::from(length / 4), fixed: false },
    };
    Column { name: metadata.name_str().into_owned(), kind, nullable: true, generated: None, style: None, limits: None }
}
