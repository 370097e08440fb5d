//! Determines how the server compares the two columns of a join condition.

use super::{Collation, Column, ColumnType, Join, NumberStyle, Table};

/// One equality of a join's `on`.
#[derive(Clone, Copy)]
pub struct ColumnPair<'a> {
    pub joined: &'a Column,
    pub parent: &'a Column,
}

/// How a value of the joined column is compared with the values of the parent's column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Comparison<'a> {
    /// As a value of the parent's own type and collation.
    Direct,
    /// As text in the joined column's collation, which differs from the parent's.
    Text(&'a Collation),
    /// The parent is binary, and the joined text is compared by its bytes in this collation's character set.
    Bytes(&'a Collation),
    /// As floating-point numbers.
    Double,
    /// The parent is a date, and the joined text is parsed as one.
    ParsedDate,
    /// The parent is a string that is parsed as the joined column's type, which has this name in SQL.
    ParsedParent(&'static str),
    /// By rules that differ between servers, so that any parent may match.
    Unknown,
}

/// The reason why two columns cannot be joined.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Incomparable {
    /// Neither character set contains the other.
    Charsets,
    Types,
    /// The server combines a TIME with the current date, so the result changes without a change to any row.
    TimeAndDate,
}

#[derive(Clone, Copy, PartialEq)]
enum TypeClass {
    ExactNumber,
    Float,
    Text,
    Binary,
    Date,
    Time,
    /// One of MariaDB's own types, by its name in SQL.
    Plugin(&'static str),
    Other,
}

impl TypeClass {
    fn from_type(kind: &ColumnType) -> Self {
        use ColumnType as Type;
        match kind {
            Type::Int { .. } | Type::Year | Type::Bit { .. } | Type::Decimal { .. } => Self::ExactNumber,
            Type::Float | Type::Double => Self::Float,
            Type::Text { .. } | Type::Enum { .. } | Type::Set { .. } => Self::Text,
            Type::Binary { .. } => Self::Binary,
            Type::Date | Type::DateTime { .. } | Type::Timestamp { .. } => Self::Date,
            Type::Time { .. } => Self::Time,
            Type::Uuid => Self::Plugin("UUID"),
            Type::Inet4 => Self::Plugin("INET4"),
            Type::Inet6 => Self::Plugin("INET6"),
            Type::Bool | Type::Json | Type::Geometry | Type::Vector | Type::Unsupported { .. } => Self::Other,
        }
    }
}

impl<'a> ColumnPair<'a> {
    pub fn resolve_comparison(self) -> Result<Comparison<'a>, Incomparable> {
        use TypeClass::*;
        let joined_type = &self.joined.kind;
        let parent_type = &self.parent.kind;
        Ok(match (TypeClass::from_type(joined_type), TypeClass::from_type(parent_type)) {
            (Text, Text) => match self.resolve_collation()? {
                Some(collation) if Some(collation) != parent_type.collation() => Comparison::Text(collation),
                _ => Comparison::Direct,
            },
            (ExactNumber, ExactNumber) | (Date, Date) | (Time, Time) | (Binary, Binary | Text) => Comparison::Direct,
            (Float, Float) if joined_type == parent_type && !self.has_fixed_digits() => Comparison::Direct,
            (Text, Binary) => joined_type.collation().map_or(Comparison::Unknown, Comparison::Bytes),
            (ExactNumber | Float, ExactNumber | Float | Text | Binary) | (Text | Binary, ExactNumber | Float) => {
                Comparison::Double
            }
            (Text, Date) if matches!(joined_type, ColumnType::Text { .. }) => Comparison::ParsedDate,
            (Date, Text) if matches!(parent_type, ColumnType::Text { .. }) => Comparison::ParsedParent("DATE"),
            (Plugin(joined_name), Plugin(parent_name)) if joined_name == parent_name => Comparison::Direct,
            (Text | Binary, Plugin(_)) => Comparison::Direct,
            (Plugin(name), Text | Binary) => Comparison::ParsedParent(name),
            (Plugin(_) | Other, _) | (_, Plugin(_) | Other) => return Err(Incomparable::Types),
            (Date, Time) | (Time, Date) => return Err(Incomparable::TimeAndDate),
            _ => Comparison::Unknown,
        })
    }

    /// Returns the collation in which the columns are compared, or `None` unless both are text.
    ///
    /// The server prefers the larger character set, and within one character set a `_bin` collation. Where it has no
    /// preference, the joined column's collation is used, so that the join can use that column's index.
    pub fn resolve_collation(self) -> Result<Option<&'a Collation>, Incomparable> {
        let (Some(joined), Some(parent)) = (self.joined.kind.collation(), self.parent.kind.collation()) else {
            return Ok(None);
        };
        if joined.charset == parent.charset {
            return Ok(Some(if parent.is_binary() && !joined.is_binary() { parent } else { joined }));
        }
        match (Repertoire::from_charset(&joined.charset), Repertoire::from_charset(&parent.charset)) {
            (joined_repertoire, parent_repertoire) if parent_repertoire > joined_repertoire => Ok(Some(parent)),
            (Repertoire::Legacy, Repertoire::Legacy) | (Repertoire::Unicode, Repertoire::Unicode) => {
                Err(Incomparable::Charsets)
            }
            _ => Ok(Some(joined)),
        }
    }

    /// Returns whether a column is a `FLOAT(M,D)` or `DOUBLE(M,D)`, which the server compares with a tolerance.
    pub fn has_fixed_digits(self) -> bool {
        [self.joined.style, self.parent.style].contains(&Some(NumberStyle::FixedDigits))
    }

    /// Returns whether an index on the parent's column can find the parents of an ordinary joined value.
    pub fn can_use_parent_index(self) -> bool {
        match self.resolve_comparison() {
            Ok(Comparison::Direct | Comparison::Bytes(_) | Comparison::ParsedDate) => true,
            Ok(Comparison::Text(collation)) => {
                collation.is_binary() || self.parent.kind.collation().is_some_and(|parent| collation.extends(parent))
            }
            Ok(Comparison::Double) => matches!(
                self.parent.kind,
                ColumnType::Int { .. } | ColumnType::Decimal { .. } | ColumnType::Float | ColumnType::Double
            ),
            Ok(Comparison::ParsedParent(_) | Comparison::Unknown) | Err(_) => false,
        }
    }
}

/// The rank of a character set. The server converts text to the character set with the higher rank.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Repertoire {
    Ascii,
    Legacy,
    Unicode,
    UnicodeSuperset,
    Binary,
}

impl Repertoire {
    fn from_charset(charset: &str) -> Self {
        match charset {
            "ascii" => Self::Ascii,
            "utf8" | "utf8mb3" | "ucs2" | "utf16" | "utf16le" => Self::Unicode,
            "utf8mb4" | "utf32" => Self::UnicodeSuperset,
            "binary" => Self::Binary,
            _ => Self::Legacy,
        }
    }
}

impl Collation {
    /// Returns whether different characters are never equal.
    pub fn is_binary(&self) -> bool {
        self.name.ends_with("_bin")
    }

    /// Returns whether comparisons ignore trailing spaces.
    pub fn is_pad_space(&self) -> bool {
        !self.name.contains("_0900_") && !self.name.contains("_nopad_")
    }

    /// Returns whether this is the utf8mb4 form of `other`. The two agree on text without characters above U+FFFF.
    pub fn extends(&self, other: &Self) -> bool {
        self.charset == "utf8mb4"
            && matches!(other.charset.as_str(), "utf8" | "utf8mb3")
            && self.name.strip_prefix(&self.charset) == other.name.strip_prefix(&other.charset)
    }
}

impl ColumnType {
    pub fn collation(&self) -> Option<&Collation> {
        match self {
            Self::Text { collation, .. } | Self::Enum { collation, .. } | Self::Set { collation, .. } => {
                Some(collation)
            }
            _ => None,
        }
    }
}

impl Join {
    pub fn iter_column_pairs<'a>(&'a self, parent: &'a Table) -> impl Iterator<Item = ColumnPair<'a>> {
        self.on.iter().map(|&(joined_column, parent_column)| ColumnPair {
            joined: &self.selection.table.columns[joined_column],
            parent: &parent.columns[parent_column],
        })
    }

    /// Returns whether a joined row's values can be looked up in `parent` as if they were the parent's own.
    pub fn is_direct(&self, parent: &Table) -> bool {
        self.iter_column_pairs(parent).all(|pair| pair.resolve_comparison() == Ok(Comparison::Direct))
    }
}
