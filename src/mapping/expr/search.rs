//! Implements the collation-aware search functions `LIKE`, `INSTR`, `LOCATE` and `FIND_IN_SET`.

use super::{
    CompileResult, ExprError,
    collate::{self, CollationOrder},
    functions::{Function, convert_each},
    node::{Node, Operation},
    scalar::Scalar,
    strings,
    types::Type,
};
use crate::model::collation::{CollationMethod, CollationRegistry};

pub const FUNCTIONS: &[Function] = &[
    Function::with_collations("(like)", 2..=3, compile_like),
    Function::with_collations("instr", 2..=2, compile_locate),
    Function::with_collations("locate", 2..=3, |mut args, collations| {
        args.swap(0, 1);
        compile_locate(args, collations)
    }),
    Function::with_collations("find_in_set", 2..=2, compile_find_in_set),
];

fn compile_like(mut args: Vec<Node>, collations: &CollationRegistry) -> CompileResult {
    let escape = match args.split_off(2).first() {
        None => '\\',
        Some(escape_arg) => match escape_arg.require_text_literal("the escape character")?.parse::<char>() {
            Ok(escape) if escape.is_ascii() && !"%_".contains(escape) => escape,
            _ => return Err(ExprError::new("invalid escape character", "use one ASCII character other than % and _")),
        },
    };
    let value_type = collate::resolve_string_type(&args)?;
    let args = convert_each(args, |arg| arg.into_type(&value_type))?;
    let Type::Text(text_collation) = value_type else {
        return Ok(Node::new_call(Type::Bool, args, move |args| {
            let text = args.eval_bytes(0)?;
            let pattern = args.eval_bytes(1)?;
            let [text, pattern] = [&text, &pattern].map(|bytes| bytes.iter().copied().map(char::from));
            Ok(matches_like_pattern(text, pattern, escape, |left, right| left == right).into())
        }));
    };
    let order = CollationOrder::new(&text_collation, collations)?;
    Ok(Node::new_call(Type::Bool, args, move |args| {
        let text = args.eval_text(0)?;
        let pattern = args.eval_text(1)?;
        let weights = order.get_weights()?;
        let chars_equal =
            |left, right| left == right || weights.is_some_and(|weights| weights.matches_in_like(left, right));
        Ok(matches_like_pattern(text.chars(), pattern.chars(), escape, chars_equal).into())
    }))
}

/// Matches `text` against a `LIKE` pattern. It backtracks only to the last `%`, so the cost is at most the product of
/// the two lengths.
fn matches_like_pattern<C>(mut text: C, mut pattern: C, escape: char, chars_equal: impl Fn(char, char) -> bool) -> bool
where
    C: Iterator<Item = char> + Clone,
{
    let mut backtrack_point: Option<(C, C)> = None;
    loop {
        let is_match = match pattern.next() {
            Some('%') if pattern.clone().next().is_none() => return true,
            Some('%') => {
                backtrack_point = Some((text.clone(), pattern.clone()));
                continue;
            }
            Some(expected) => {
                let Some(actual) = text.next() else { return false };
                expected == '_'
                    || chars_equal(actual, if expected == escape { pattern.next().unwrap_or(escape) } else { expected })
            }
            None if text.next().is_none() => return true,
            None => false,
        };
        if !is_match {
            let Some((saved_text, saved_pattern)) = &mut backtrack_point else { return false };
            saved_text.next();
            text = saved_text.clone();
            pattern = saved_pattern.clone();
        }
    }
}

/// Compiles `LOCATE` and `INSTR`. MySQL compares the needle with each substring of the same byte length, so `e` matches
/// `E` but not `é`.
fn compile_locate(args: Vec<Node>, collations: &CollationRegistry) -> CompileResult {
    let (args, text_collation) = strings::convert_by_signature(args, "tti")?;
    let order = CollationOrder::new(&text_collation, collations)?.without_padding();
    let is_single_byte = text_collation.resolve_charset()?.is_single_byte();
    let ignores_partial_character = matches!(
        collate::resolve_method(&text_collation.collation)?,
        CollationMethod::Uca400 | CollationMethod::Uca { .. }
    );
    let node = Node::new_call(Type::SIGNED, args, move |args| {
        let text = args.eval_text(0)?;
        let needle = args.eval_text(1)?;
        let start = args.eval_int_or(2, 1)?;
        let Ok(skipped_chars) = usize::try_from(start - 1) else { return Ok(Scalar::Int(0)) };
        let needle_char_count = needle.chars().count();
        for (char_index, byte_offset) in
            text.char_indices().map(|(byte_offset, _)| byte_offset).chain([text.len()]).enumerate().skip(skipped_chars)
        {
            let candidate = match text.get(byte_offset..byte_offset + needle.len()) {
                _ if is_single_byte => Some(strings::take_chars(&text[byte_offset..], needle_char_count)),
                None if ignores_partial_character && byte_offset + needle.len() <= text.len() => {
                    Some(&text[byte_offset..text.floor_char_boundary(byte_offset + needle.len())])
                }
                candidate => candidate,
            };
            if let Some(candidate) = candidate
                && order.compare(candidate, &needle)?.is_eq()
            {
                // For an empty needle, MySQL counts in bytes.
                return Ok((1 + if needle.is_empty() && !is_single_byte { byte_offset } else { char_index }).into());
            }
        }
        Ok(Scalar::Int(0))
    });
    Ok(node)
}

/// Compiles `FIND_IN_SET` for a constant and a SET column. MySQL then returns the label's 1-based index in the column
/// definition.
fn compile_find_set_label(needle: &Node, set: Node, labels: &[String]) -> CompileResult {
    let needle = needle.require_text_literal("the label")?;
    let label = labels.iter().cloned().zip(1..).find(|(label, _)| label.eq_ignore_ascii_case(needle));
    if label.is_none() && !needle.is_ascii() {
        return Err(ExprError::new("the SET has no such label", "use the exact label from the column definition"));
    }
    Ok(set.map(Type::SIGNED, move |scalar| {
        let set = scalar.into_str()?;
        let matched_label = label.as_ref().filter(|(label, _)| set.split(',').any(|member| member == label));
        Ok(Scalar::Int(matched_label.map_or(0, |(_, position)| *position)))
    }))
}

fn compile_find_in_set(args: Vec<Node>, collations: &CollationRegistry) -> CompileResult {
    if args[0].is_constant
        && let Operation::Column(_, Some(labels)) = &args[1].operation
    {
        return compile_find_set_label(&args[0], args[1].clone(), labels);
    }
    let text_collation = collate::resolve_common_collation(&args)?;
    let order = CollationOrder::new(&text_collation, collations)?.without_padding();
    let is_single_byte = text_collation.resolve_charset()?.is_single_byte();
    Ok(Node::new_call(Type::SIGNED, convert_each(args, Node::into_text)?, move |args| {
        let needle = args.eval_text(0)?;
        let list = args.eval_text(1)?;
        // MySQL does not search a list that has fewer bytes than the needle.
        if list.is_empty() || (!is_single_byte && list.len() < needle.len()) {
            return Ok(Scalar::Int(0));
        }
        for (index, item) in list.split(',').enumerate() {
            if order.compare(item, &needle)?.is_eq() {
                return Ok((index + 1).into());
            }
        }
        Ok(Scalar::Int(0))
    }))
}
