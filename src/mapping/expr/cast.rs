//! Implements `CAST`, `CONVERT` and `COLLATE`.

use std::borrow::Cow;

use super::{
    CompileResult, ExprError, calendar,
    collate::{self, Charset, Coercibility, TextCollation},
    convert::{split_leading_number, take_leading_digits, write_to_string},
    decimal::{Decimal, Rounding},
    functions::{Function, take_args},
    node::Node,
    scalar::{EvalResult, NoValue, Scalar, build_eval_error, build_type_error, check_result_size},
    strings,
    types::{MAX_SCALE, Type},
};
use crate::{
    codec::encode,
    model::{Collation, DateTime},
};

pub const FUNCTIONS: &[Function] = &[
    Function::new("(as signed)", 1..=1, |args| cast_to_integer(args, false)),
    Function::new("(as unsigned)", 1..=1, |args| cast_to_integer(args, true)),
    Function::new("(as decimal)", 1..=3, cast_to_decimal),
    Function::new("(as double)", 1..=1, |args| {
        let [arg] = take_args(args);
        Ok(Node { is_cast_to_double: true, ..arg.into_double()?.map(Type::Double, |scalar| Ok(scalar)) })
    }),
    Function::new("(as char)", 1..=2, cast_to_char),
    Function::new("(as binary)", 1..=2, cast_to_binary),
    Function::new("(as date)", 1..=1, cast_to_date),
    Function::new("date", 1..=1, cast_to_date),
    Function::new("(as datetime)", 1..=2, |args| {
        let digits = parse_precision_arg(&args)?;
        let [arg] = take_args(args);
        Ok(cast_to_datetime(arg)?.map(Type::DateTime(digits), move |scalar| {
            calendar::round_datetime(scalar.into_datetime()?, digits).map(Scalar::DateTime)
        }))
    }),
    Function::new("(as time)", 1..=2, |args| cast_to_time(parse_precision_arg(&args)?, args)),
    Function::new("time", 1..=1, |args| cast_to_time(args[0].value_type.scale(), args)),
    Function::new("(using)", 2..=2, compile_convert_using),
    Function::new("(collate)", 2..=2, compile_collate),
];

fn cast_to_integer(args: Vec<Node>, is_unsigned: bool) -> CompileResult {
    let [arg] = take_args(args);
    if arg.is_cast_to_double {
        return Err(ExprError::new(
            "MySQL truncates the result of CAST(.. AS DOUBLE) instead of rounding it",
            "wrap it in ROUND or FLOOR",
        ));
    }
    let min_value = i128::from(i64::MIN);
    let max_value = if is_unsigned { i128::from(u64::MAX) } else { i128::from(i64::MAX) };
    // Outside the BIGINT range, MySQL either fails or clamps, depending on the origin of the floating-point value.
    let is_inexact = !arg.value_type.is_exact();
    let build_range_error = || build_eval_error("a floating-point number is out of the range of BIGINT");
    let convert = move |scalar: Scalar| match scalar {
        Scalar::Decimal(value) if is_inexact && i64::try_from(value.to_int(Rounding::HalfAwayFromZero)).is_err() => {
            Err(build_range_error())
        }
        Scalar::Int(value) => Ok(value),
        Scalar::Decimal(value) => Ok(value.to_int(Rounding::HalfAwayFromZero).clamp(min_value, max_value)),
        Scalar::Text(text) => Ok(parse_leading_integer(&text)),
        other => match other.into_f64()?.round_ties_even() {
            value if value.abs() < i64::MAX as f64 => Ok(value as i128),
            _ => Err(build_range_error()),
        },
    };
    let wrap_to_64_bits =
        move |value: i128| Scalar::Int(if is_unsigned { (value as u64).into() } else { (value as i64).into() });
    let arg = if matches!(arg.value_type, Type::Text(_)) { arg.into_text()? } else { arg };
    let node =
        arg.into_number()?.map(Type::Int { bytes: 8, is_unsigned }, move |scalar| convert(scalar).map(wrap_to_64_bits));
    Ok(node.with_integer_digits(20 + u8::from(is_unsigned)))
}

fn parse_leading_integer(text: &str) -> i128 {
    let text = text.trim_start_matches([' ', '\t']);
    let digits = take_leading_digits(text.strip_prefix(['-', '+']).unwrap_or(text));
    let magnitude = if digits.is_empty() { 0 } else { digits.parse().unwrap_or(u64::MAX) };
    if text.starts_with('-') { (-i128::from(magnitude)).max(i64::MIN.into()) } else { magnitude.into() }
}

fn cast_to_decimal(args: Vec<Node>) -> CompileResult {
    let precision = args.get(1).map_or(Ok(10), |arg| arg.require_int_literal("the precision", 1..=65))?;
    let scale =
        args.get(2).map_or(Ok(0), |arg| arg.require_int_literal("the scale", 0..=precision.min(MAX_SCALE.into())))?;
    let max_value = Decimal::max_value(precision as u32, scale as u32);
    let [arg] = take_args(args);
    let node = arg.into_number()?.map(Type::new_decimal(scale as u8), move |scalar| {
        let value = match scalar {
            Scalar::Double(value) => {
                Decimal::parse_scientific(&write_to_string(|out| encode::write_scientific_double(value, out)))
                    .ok_or_else(build_type_error)?
            }
            Scalar::Text(text) => parse_leading_decimal(&text)?,
            exact => exact.into_decimal()?,
        };
        Ok(Scalar::Decimal(match value.round(scale, Rounding::HalfAwayFromZero) {
            value if value.count_integer_digits() <= (precision - scale) as u32 => value,
            value if value.signum() < 0 => max_value.negate(),
            _ => max_value.clone(),
        }))
    });
    Ok(node.with_integer_digits((precision - scale) as u8))
}

fn parse_leading_decimal(text: &str) -> EvalResult<Decimal> {
    let (mantissa, exponent) = split_leading_number(text);
    let build_overflow_error = || build_eval_error("a numeric string has more digits than a decimal supports");
    let digits = mantissa.trim_start_matches('+');
    let value = if digits.len() <= 66 { Decimal::parse(digits) } else { None };
    let exponent = if exponent.is_empty() { Some(0) } else { exponent.parse::<i16>().ok() };
    Ok(value
        .ok_or_else(build_overflow_error)?
        .scale_by_power_of_ten(exponent.ok_or_else(build_overflow_error)?.clamp(-200, 200).into()))
}

impl Node {
    /// Fails unless the node is a number or text, the only types that can be cast to a number.
    fn into_number(self) -> CompileResult {
        // The branches of a conditional are cast individually, so each one must be convertible.
        self.clone().into_double()?;
        Ok(self)
    }
}

fn parse_length_arg(args: &[Node]) -> CompileResult<Option<usize>> {
    args.get(1).map(|arg| Ok(arg.require_int_literal("the length", 0..=i32::MAX)? as usize)).transpose()
}

/// Converts `arg` to text. A binary string that is not valid UTF-8 evaluates to NULL.
fn decode_to_text(arg: Node) -> CompileResult {
    let text = if arg.value_type.is_bytes() {
        arg.into_bytes()?.map(Type::new_connection_text(false), |scalar| {
            Ok(Scalar::Text(match scalar.into_bytes()? {
                Cow::Borrowed(bytes) => str::from_utf8(bytes).map_err(|_| NoValue::Null)?.into(),
                Cow::Owned(bytes) => String::from_utf8(bytes).map_err(|_| NoValue::Null)?.into(),
            }))
        })
    } else {
        arg.into_text()?
    };
    Ok(text)
}

fn cast_to_char(args: Vec<Node>) -> CompileResult {
    let length = parse_length_arg(&args)?;
    let [arg] = take_args(args);
    let text = decode_to_text(arg)?;
    let is_ascii = collate::resolve_common_collation(std::slice::from_ref(&text))?.is_ascii;
    Ok(text.map(
        Type::Text(TextCollation::for_connection(Coercibility::Column, is_ascii)),
        move |scalar| match length {
            Some(length) => Ok(strings::slice_text(scalar.into_str()?, |text| strings::take_chars(text, length))),
            None => Ok(scalar),
        },
    ))
}

fn cast_to_binary(args: Vec<Node>) -> CompileResult {
    let length = parse_length_arg(&args)?;
    let [arg] = take_args(args);
    Ok(Node::new_call(Type::Bytes(Coercibility::Column), [arg.into_bytes()?], move |args| {
        let mut bytes = args.eval_bytes(0)?;
        if let Some(length) = length {
            bytes.to_mut().resize(check_result_size(length)?, 0);
        }
        Ok(Scalar::Bytes(bytes))
    }))
}

fn compile_convert_using(args: Vec<Node>) -> CompileResult {
    if args[1].require_text_literal("the character set")? != "utf8mb4" {
        return Err(ExprError::new(
            "text can only be converted to utf8mb4",
            "use utf8mb4, because targets store UTF-8",
        ));
    }
    cast_to_char(take_args::<1>(args).into())
}

fn compile_collate(args: Vec<Node>) -> CompileResult {
    let [arg, name] = take_args(args);
    let name = name.require_text_literal("the collation")?;
    let (Type::Text(text_collation) | Type::EnumOrSet(text_collation)) = arg.value_type.clone() else {
        return Err(arg.value_type.build_usage_error("text"));
    };
    let charset = text_collation.collation.charset.clone();
    // MariaDB lets a `uca1400` collation take its character set from the operand.
    let name = if name.starts_with("uca1400_") { format!("{charset}_{name}") } else { name.to_owned() };
    let collation = Collation { charset, name: name.clone() };
    collate::resolve_method(&collation)?;
    if name.split('_').next().and_then(Charset::from_name) != Some(text_collation.resolve_charset()?) {
        let message = format!("{name} is not a collation of the character set {}", collation.charset);
        return Err(ExprError::new(message, "use CONVERT(x USING utf8mb4) and a utf8mb4 collation"));
    }
    Ok(arg.into_text()?.map(
        Type::Text(TextCollation { collation, coercibility: Coercibility::Explicit, ..text_collation }),
        |scalar| Ok(scalar),
    ))
}

fn parse_precision_arg(args: &[Node]) -> CompileResult<u8> {
    args.get(1).map_or(Ok(0), |arg| Ok(arg.require_int_literal("the number of digits", 0..=6)? as u8))
}

fn cast_to_datetime(arg: Node) -> CompileResult {
    match arg.value_type {
        Type::Text(_) | Type::EnumOrSet(_) if arg.is_all_text() => Ok(arg.map(Type::DateTime(6), |scalar| {
            calendar::parse_datetime_value(&scalar.into_str()?).map(Scalar::DateTime)
        })),
        Type::Text(_) => {
            let help = "cast each alternative instead, as in IF(x = '', NULL, CAST(x AS DATE))";
            Err(ExprError::new("MySQL does not reliably convert NULLIF or mixed alternatives to a date", help))
        }
        // A zero TIMESTAMP becomes NULL, whereas a zero DATETIME is preserved.
        Type::Timestamp(_) => arg.into_complete_date(),
        _ => Ok(arg.into_datetime()?.require_valid_date()),
    }
}

fn cast_to_date(args: Vec<Node>) -> CompileResult {
    let [arg] = take_args(args);
    Ok(cast_to_datetime(arg)?.map(Type::Date, |scalar| {
        Ok(Scalar::DateTime(DateTime { date: scalar.into_datetime()?.date, ..DateTime::default() }))
    }))
}

fn cast_to_time(fraction_digits: u8, args: Vec<Node>) -> CompileResult {
    let [arg] = take_args(args);
    if !arg.value_type.is_datetime() && !arg.value_type.is_time() {
        return Err(ExprError::new(
            format!("{} cannot be cast to TIME", arg.value_type.describe()),
            "write a constant as TIME '10:30:00'",
        ));
    }
    Ok(arg.map(Type::Time(fraction_digits), move |scalar| {
        Ok(Scalar::Time(calendar::round_micros(calendar::extract_time_micros(scalar)?, fraction_digits)))
    }))
}
