//! Represents one value of a `SELECT` result, and compares it with its encoding in each target.

use std::str::FromStr;

use base64::{Engine, prelude::BASE64_STANDARD};
use bigdecimal::BigDecimal;
use bson::Bson;
use mysql_async::{
    Column,
    consts::{ColumnFlags, ColumnType},
};
use serde_json::{Value as Json, value::RawValue};

const BINARY_CHARSET: u16 = 63;

#[derive(Debug, Clone)]
pub enum Cell {
    Null,
    /// The value, and whether its column's type fits in an `i32`.
    Integer(i128, bool),
    Decimal(String),
    /// The value, and its relative tolerance: the server prints only six significant digits of a FLOAT.
    Float(f64, f64),
    Text(String),
    Set(String),
    Bytes(Vec<u8>),
    /// A date or timestamp in ISO 8601 format.
    Date(String),
    Json(Json),
}

impl Cell {
    /// Parses `text_value`, which must come from the text protocol on a session that uses utf8mb4 and UTC.
    pub fn new(column: &Column, text_value: Option<Vec<u8>>) -> Self {
        use ColumnType::*;
        let Some(bytes) = text_value else { return Self::Null };
        let decode_text = || String::from_utf8(bytes.clone()).expect("the connection is utf8mb4");
        let parse_integer = |fits_i32| Self::Integer(decode_text().parse().unwrap(), fits_i32);
        let parse_date = |zone_suffix: &str| match decode_text() {
            text if text.starts_with("0000") || text[..10].parse::<jiff::civil::Date>().is_err() => Self::Text(text),
            text => Self::Date(text.replace(' ', "T") + zone_suffix),
        };
        match column.column_type() {
            MYSQL_TYPE_TINY | MYSQL_TYPE_SHORT | MYSQL_TYPE_INT24 | MYSQL_TYPE_YEAR => parse_integer(true),
            MYSQL_TYPE_LONG => parse_integer(!column.flags().contains(ColumnFlags::UNSIGNED_FLAG)),
            MYSQL_TYPE_LONGLONG => parse_integer(false),
            MYSQL_TYPE_BIT => Self::Integer(
                bytes.iter().fold(0, |value, &byte| value << 8 | i128::from(byte)),
                column.column_length() < 32,
            ),
            MYSQL_TYPE_NEWDECIMAL => Self::Decimal(decode_text()),
            MYSQL_TYPE_FLOAT => Self::Float(decode_text().parse().unwrap(), 1e-5),
            MYSQL_TYPE_DOUBLE => Self::Float(decode_text().parse().unwrap(), 0.0),
            MYSQL_TYPE_DATE | MYSQL_TYPE_DATETIME => parse_date(""),
            MYSQL_TYPE_TIMESTAMP => parse_date("Z"),
            MYSQL_TYPE_TIME => Self::Text(decode_text()),
            MYSQL_TYPE_JSON => Self::Json(serde_json::from_slice(&bytes).unwrap()),
            _ if column.flags().contains(ColumnFlags::SET_FLAG) => Self::Set(decode_text()),
            _ if column.character_set() == BINARY_CHARSET => Self::Bytes(bytes),
            _ => Self::Text(decode_text()),
        }
    }

    /// Formats the value as it appears in a Redis key. Returns `None` for NULL.
    pub fn to_key_text(&self) -> Option<String> {
        Some(match self {
            Self::Null => return None,
            Self::Integer(number, _) => number.to_string(),
            Self::Float(number, _) => number.to_string(),
            Self::Decimal(text) | Self::Text(text) | Self::Set(text) | Self::Date(text) => text.clone(),
            Self::Bytes(bytes) => hex::encode(bytes),
            Self::Json(json) => json.to_string(),
        })
    }

    pub fn matches_hash_field(&self, actual: &[u8]) -> bool {
        match self {
            Self::Bytes(bytes) => bytes == actual,
            Self::Float(..) | Self::Json(_) => serde_json::from_slice(actual).is_ok_and(|json| self.matches_json(json)),
            _ => self.to_key_text().is_some_and(|text| text.as_bytes() == actual),
        }
    }

    pub fn matches_json(&self, actual: &RawValue) -> bool {
        let parse_actual = || serde_json::from_str::<Json>(actual.get()).unwrap();
        match self {
            Self::Null => actual.get() == "null",
            Self::Integer(..) | Self::Decimal(_) => self.to_key_text().as_deref() == Some(actual.get()),
            Self::Float(..) => actual.get().parse().is_ok_and(|number| self.matches_bson(&Bson::Double(number))),
            Self::Text(text) | Self::Date(text) => parse_actual() == **text,
            Self::Set(text) => parse_actual() == Json::from_iter(text.split_terminator(',')),
            Self::Bytes(bytes) => parse_actual() == BASE64_STANDARD.encode(bytes),
            Self::Json(json) => is_json_equal(json, &parse_actual()),
        }
    }

    /// Returns the expected MongoDB value. For JSON, whose numeric BSON types are unspecified, use `matches_bson`.
    pub fn to_bson(&self) -> Bson {
        let parse_decimal = |text: &str| text.parse().map_or_else(|_| text.into(), Bson::Decimal128);
        match self {
            Self::Null => Bson::Null,
            Self::Integer(number, true) => Bson::Int32(*number as i32),
            Self::Integer(number, _) => {
                i64::try_from(*number).map_or_else(|_| parse_decimal(&number.to_string()), Bson::Int64)
            }
            Self::Decimal(text) => parse_decimal(text),
            Self::Float(number, _) => Bson::Double(*number),
            Self::Text(text) => text.into(),
            Self::Set(text) => text.split_terminator(',').collect(),
            Self::Bytes(bytes) => {
                Bson::Binary(bson::Binary { subtype: bson::spec::BinarySubtype::Generic, bytes: bytes.clone() })
            }
            Self::Date(text) => {
                let civil: jiff::civil::DateTime = text.trim_end_matches('Z').parse().unwrap();
                let since_epoch = civil.duration_since(jiff::civil::date(1970, 1, 1).at(0, 0, 0, 0));
                bson::DateTime::from_millis(since_epoch.as_micros().div_euclid(1000) as i64).into()
            }
            Self::Json(json) => json.to_string().into(),
        }
    }

    pub fn matches_bson(&self, actual: &Bson) -> bool {
        match (self, actual) {
            (Self::Float(number, tolerance), Bson::Double(actual)) => {
                (number - actual).abs() <= number.abs() * tolerance
            }
            (Self::Json(json), _) => is_json_equal(json, &convert_bson_to_json(actual)),
            (Self::Decimal(text), Bson::Decimal128(actual)) => {
                BigDecimal::from_str(text).ok() == BigDecimal::from_str(&actual.to_string()).ok()
            }
            _ => self.to_bson() == *actual,
        }
    }
}

fn convert_bson_to_json(bson: &Bson) -> Json {
    match bson {
        Bson::Null => Json::Null,
        Bson::Boolean(value) => (*value).into(),
        Bson::Int32(number) => (*number).into(),
        Bson::Int64(number) => (*number).into(),
        Bson::Double(number) => (*number).into(),
        Bson::Decimal128(number) => number.to_string().parse().unwrap(),
        Bson::String(text) => text.as_str().into(),
        Bson::Array(items) => items.iter().map(convert_bson_to_json).collect(),
        Bson::Document(fields) => {
            fields.iter().map(|(name, value)| (name.clone(), convert_bson_to_json(value))).collect()
        }
        other => format!("not JSON: {other:?}").into(),
    }
}

/// Compares two JSON values, ignoring key order and treating `1` and `1.0` as equal.
fn is_json_equal(left: &Json, right: &Json) -> bool {
    match (left, right) {
        (Json::Number(left), Json::Number(right)) if left.is_f64() || right.is_f64() => left.as_f64() == right.as_f64(),
        (Json::Array(left), Json::Array(right)) => {
            left.len() == right.len() && left.iter().zip(right).all(|(left, right)| is_json_equal(left, right))
        }
        (Json::Object(left), Json::Object(right)) => {
            left.len() == right.len()
                && left.iter().all(|(name, left)| right.get(name).is_some_and(|right| is_json_equal(left, right)))
        }
        _ => left == right,
    }
}
