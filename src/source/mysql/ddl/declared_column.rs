//! Builds a column from its declaration, as the catalog would have listed it.

use super::{ColumnDeclaration, DeclaredCharset};
use crate::{
    codec::column_type,
    model::{Collation, Column, ColumnType},
    source::mysql::collation_list::CollationList,
};

/// The server's defaults for what a declaration omits.
#[derive(Clone, Copy)]
pub struct DeclarationContext<'a> {
    pub collations: &'a CollationList,
    /// The table's default collation, if it is known.
    pub default_collation: Option<&'a str>,
    pub is_mariadb: bool,
}

impl DeclarationContext<'_> {
    /// Returns the type of a column that cannot be determined. Only the outputs that use such a column stop.
    pub fn build_unresolved_type() -> ColumnType {
        ColumnType::Unsupported { name: "unknown until the table's next ALTER".into() }
    }

    /// Builds the column. If `is_in_key` is set, it is NOT NULL unless it is declared otherwise.
    pub fn build_column(&self, declaration: &ColumnDeclaration, is_in_key: bool) -> Column {
        let type_text = declaration.column_type.as_deref().unwrap_or_default();
        let kind = self.resolve_type(type_text, &declaration.charset).unwrap_or_else(Self::build_unresolved_type);
        Column {
            name: declaration.name.clone(),
            nullable: declaration.nullable.unwrap_or(!is_in_key && !declaration.is_auto_increment),
            generated: declaration.generated.clone(),
            style: column_type::parse_number_style(type_text, &kind),
            limits: column_type::parse_value_limits(type_text, &kind, declaration.is_auto_increment),
            kind,
        }
    }

    fn resolve_type(&self, type_text: &str, charset: &DeclaredCharset) -> Option<ColumnType> {
        let (name, arguments) = column_type::split_type_name(type_text);
        let length = match name {
            "" => return None,
            "tinytext" | "tinyblob" => 0xFF,
            "text" | "blob" => 0xFFFF,
            "mediumtext" | "mediumblob" => 0xFF_FFFF,
            "longtext" | "longblob" => 0xFFFF_FFFF,
            _ => arguments.trim_matches(['(', ')']).parse().unwrap_or(0),
        };
        let is_text = name.ends_with("text");
        if !is_text && !matches!(name, "char" | "varchar" | "enum" | "set") {
            return Some(column_type::parse(type_text, length, String::new(), String::new()));
        }
        let collation = self.resolve_collation(charset)?;
        let min_character_bytes = match collation.charset.as_str() {
            // The server changes the type to its binary counterpart.
            "binary" => return None,
            "ucs2" | "utf16" | "utf16le" => 2,
            "utf32" => 4,
            _ => 1,
        };
        let length = if is_text { length / min_character_bytes } else { length };
        Some(column_type::parse(type_text, length, collation.charset.clone(), collation.name.clone()))
    }

    fn resolve_collation(&self, charset: &DeclaredCharset) -> Option<&Collation> {
        let collation = match (&charset.collation, &charset.name) {
            (Some(name), _) => return self.collations.find_by_name(name),
            (None, Some(name)) => self.collations.find_default(name)?,
            (None, None) => self.collations.find_by_name(self.default_collation?)?,
        };
        if charset.is_binary {
            return self.collations.find_by_name(&format!("{}_bin", collation.charset));
        }
        Some(collation)
    }
}
