//! Determines the collation of an operation on strings, and compares strings in that collation.
//!
//! Text is always stored as UTF-8. Its declared charset still determines its byte encoding and which other text can be
//! converted to it.

use std::{cmp::Ordering, sync::Arc};

use super::{
    CompileResult, ExprError,
    node::{Node, Operation},
    scalar::{EvalResult, Scalar, build_eval_error},
    types::Type,
};
use crate::model::{
    Collation,
    collation::{CollationMethod, CollationRegistry, LazyCollation, Weights, compare_padded},
};

/// MySQL's collation coercibility. The operand with the lowest value determines the collation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Coercibility {
    Explicit,
    Column,
    Constant,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TextCollation {
    pub collation: Collation,
    pub coercibility: Coercibility,
    /// Whether all values are known to be ASCII.
    pub is_ascii: bool,
}

/// The supported charsets. Each one is a superset of those declared before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Charset {
    Ascii,
    Latin1,
    Utf8mb3,
    Utf8mb4,
}

impl Charset {
    pub fn from_name(name: &str) -> Option<Self> {
        Some(match name {
            "ascii" => Self::Ascii,
            "latin1" => Self::Latin1,
            "utf8mb3" | "utf8" => Self::Utf8mb3,
            "utf8mb4" => Self::Utf8mb4,
            _ => return None,
        })
    }

    pub fn is_single_byte(self) -> bool {
        self <= Self::Latin1
    }

    fn can_encode(self, text: &str) -> bool {
        match self {
            Self::Ascii => text.is_ascii(),
            Self::Latin1 => !encoding_rs::WINDOWS_1252.encode(text).2,
            Self::Utf8mb3 => text.chars().all(|character| character.len_utf8() < 4),
            Self::Utf8mb4 => true,
        }
    }
}

impl TextCollation {
    pub fn for_column(collation: &Collation) -> Self {
        Self {
            collation: collation.clone(),
            coercibility: Coercibility::Column,
            is_ascii: collation.charset == "ascii",
        }
    }

    pub fn for_connection(coercibility: Coercibility, is_ascii: bool) -> Self {
        Self {
            collation: Collation { charset: "utf8mb4".into(), name: "utf8mb4_0900_ai_ci".into() },
            coercibility,
            is_ascii,
        }
    }

    pub fn for_json(coercibility: Coercibility) -> Self {
        Self {
            collation: Collation { charset: "utf8mb4".into(), name: "utf8mb4_bin".into() },
            coercibility,
            is_ascii: false,
        }
    }

    /// Returns the collation of `value_type`, or `None` for a type without one, such as a number.
    fn from_type(value_type: &Type) -> Option<Self> {
        match value_type {
            Type::Text(text_collation) | Type::EnumOrSet(text_collation) => Some(text_collation.clone()),
            Type::Json => Some(Self::for_json(Coercibility::Column)),
            _ => None,
        }
    }

    pub fn resolve_charset(&self) -> CompileResult<Charset> {
        Charset::from_name(&self.collation.charset).ok_or_else(|| {
            let message = format!("the character set {} is not supported here", self.collation.charset);
            ExprError::new(message, "convert the text first: CONVERT(x USING utf8mb4)")
        })
    }

    fn merge(self, other: Self) -> CompileResult<Self> {
        let is_ascii = self.is_ascii && other.is_ascii;
        let is_binary_collation = |text_collation: &Self| text_collation.collation.name.ends_with("_bin");
        let precedence = match self.coercibility.cmp(&other.coercibility) {
            Ordering::Equal if self.collation == other.collation => Ordering::Less,
            Ordering::Equal if self.coercibility == Coercibility::Explicit => Ordering::Equal,
            Ordering::Equal if self.collation.charset == other.collation.charset => {
                is_binary_collation(&other).cmp(&is_binary_collation(&self))
            }
            Ordering::Equal => other.resolve_charset()?.cmp(&self.resolve_charset()?),
            precedence => precedence,
        };
        match precedence {
            Ordering::Less => Ok(Self { is_ascii, ..self }),
            Ordering::Greater => Ok(Self { is_ascii, ..other }),
            Ordering::Equal => Err(ExprError::new(
                format!("the collations {} and {} cannot be mixed", self.collation.name, other.collation.name),
                format!("choose one, as in `x COLLATE {}`", self.collation.name),
            )),
        }
    }

    /// Fails if converting `node` to this collation's charset could lose characters.
    pub fn check_convertible(&self, node: &Node) -> CompileResult<()> {
        let other = Self::from_type(&node.value_type)
            .filter(|other| !other.is_ascii && other.collation.charset != self.collation.charset);
        let Some(other) = other else { return Ok(()) };
        let charset = self.resolve_charset()?;
        let is_convertible = match &node.operation {
            Operation::Literal(Scalar::Text(text)) => charset.can_encode(text),
            _ => charset == Charset::Utf8mb4 || other.resolve_charset()? <= charset,
        };
        if is_convertible {
            return Ok(());
        }
        let source_charset = &other.collation.charset;
        let target_charset = &self.collation.charset;
        Err(ExprError::new(
            format!("{source_charset} text may not fit into {target_charset}"),
            format!("wrap the {target_charset} text in CONVERT(x USING utf8mb4)"),
        ))
    }
}

/// Returns the collation that applies when `nodes` are combined as text.
pub fn resolve_common_collation(nodes: &[Node]) -> CompileResult<TextCollation> {
    let mut collations = nodes.iter().filter_map(|node| TextCollation::from_type(&node.value_type));
    let first = collations.next().unwrap_or_else(|| TextCollation::for_connection(Coercibility::Constant, true));
    let common_collation = collations.try_fold(first, TextCollation::merge)?;
    for node in nodes {
        common_collation.check_convertible(node)?;
    }
    Ok(common_collation)
}

/// Returns the common string type of `nodes`: text, or bytes if a binary string has the lowest coercibility.
pub fn resolve_string_type(nodes: &[Node]) -> CompileResult<Type> {
    let coercibilities = nodes
        .iter()
        .filter_map(|node| if let Type::Bytes(coercibility) = node.value_type { Some(coercibility) } else { None });
    let Some(coercibility) = coercibilities.min() else { return resolve_common_collation(nodes).map(Type::Text) };
    if nodes
        .iter()
        .filter_map(|node| TextCollation::from_type(&node.value_type))
        .any(|text_collation| text_collation.coercibility < coercibility)
    {
        return Err(Type::CONSTANT_BYTES.build_usage_error("text"));
    }
    // MySQL may truncate a computed non-ASCII constant by bytes instead of by characters.
    let is_computed = |node: &&Node| !matches!(node.operation, Operation::Literal(_));
    if nodes
        .iter()
        .filter(is_computed)
        .filter_map(|node| TextCollation::from_type(&node.value_type))
        .any(|text_collation| text_collation.coercibility == Coercibility::Constant && !text_collation.is_ascii)
    {
        return Err(ExprError::new(
            "computed text is mixed with a binary string",
            "wrap the text in CAST(x AS BINARY)",
        ));
    }
    Ok(Type::Bytes(coercibility))
}

/// The sort order of a collation.
#[derive(Clone)]
pub struct CollationOrder {
    method: CollationMethod,
    applies_padding: bool,
    weights: Option<Arc<LazyCollation<Weights>>>,
}

impl CollationOrder {
    pub fn new(text_collation: &TextCollation, collations: &CollationRegistry) -> CompileResult<Self> {
        let method = resolve_method(&text_collation.collation)?;
        let weights = match method {
            CollationMethod::CodePoint { .. } => None,
            _ => Some(collations.weights.request_table(&text_collation.collation)),
        };
        Ok(Self { method, applies_padding: true, weights })
    }

    /// Returns the same order with trailing spaces treated as significant.
    pub fn without_padding(self) -> Self {
        Self { applies_padding: false, ..self }
    }

    /// Returns the weight table, or `None` if the collation compares code points. Fails if the table is not loaded.
    pub fn get_weights(&self) -> EvalResult<Option<&Weights>> {
        self.weights.as_deref().map(get_loaded_table).transpose()
    }

    pub fn compare(&self, left: &str, right: &str) -> EvalResult<Ordering> {
        Ok(match self.get_weights()? {
            Some(weights) => weights.compare(left, right, self.applies_padding),
            None => {
                let padding = (self.applies_padding && self.method.is_pad_space()).then_some(b' ');
                compare_padded(left.bytes(), right.bytes(), padding)
            }
        })
    }
}

pub fn resolve_method(collation: &Collation) -> CompileResult<CollationMethod> {
    CollationMethod::from_collation(collation).ok_or_else(|| {
        ExprError::new(
            format!("the collation {} is not supported", collation.name),
            "choose another, as in `CONVERT(x USING utf8mb4) COLLATE utf8mb4_unicode_520_ci`, or utf8mb4_bin",
        )
    })
}

pub fn get_loaded_table<T>(lazy_collation: &LazyCollation<T>) -> EvalResult<&T> {
    lazy_collation.table.get().ok_or_else(|| {
        build_eval_error(format!("the collation {} has not been read from the source", lazy_collation.collation.name))
    })
}
