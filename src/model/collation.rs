//! Sort weights and case mappings of MySQL collations, stored in tables that are loaded from the server.
//!
//! In the collations that [`CollationMethod::from_collation`] accepts, a string's weights are the concatenation of its
//! characters' weights, except for the known contractions of UCA 14.0. Language-specific collations have other
//! contractions and are not supported.
//!
//! Two servers can define one collation name differently, so each source has its own [`CollationRegistry`]. The mapping
//! compiler, which does no I/O, requests handles from it, and the source then loads the handles that are still empty.

mod contractions;

use std::{
    cmp::Ordering,
    ops::Range,
    sync::{Arc, OnceLock},
};

use dashmap::DashMap;
use hashbrown::HashMap;

use super::Collation;

/// The collation tables of one source. Clones share the tables.
#[derive(Clone, Default)]
pub struct CollationRegistry {
    pub weights: TableRegistry<Weights>,
    pub case_mappings: TableRegistry<CaseMapping>,
}

impl CollationRegistry {
    /// Whether a plan or an expression that still exists needs a table that is not loaded yet.
    pub fn has_unloaded_tables(&self) -> bool {
        !self.weights.list_unloaded().is_empty() || !self.case_mappings.list_unloaded().is_empty()
    }
}

/// The tables of one kind, by collation.
pub struct TableRegistry<T>(Arc<DashMap<Collation, Arc<LazyCollation<T>>>>);

impl<T> Clone for TableRegistry<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Default for TableRegistry<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

/// A handle to a table, which is empty until the source has loaded it.
pub struct LazyCollation<T> {
    pub collation: Collation,
    pub table: OnceLock<T>,
}

impl<T> TableRegistry<T> {
    /// Returns the shared handle for `collation`, registering an empty one on first use.
    pub fn request_table(&self, collation: &Collation) -> Arc<LazyCollation<T>> {
        let create_empty = || Arc::new(LazyCollation { collation: collation.clone(), table: OnceLock::new() });
        self.0.entry(collation.clone()).or_insert_with(create_empty).clone()
    }

    /// Returns the handles that are still referenced and whose table is not loaded yet.
    pub fn list_unloaded(&self) -> Vec<Arc<LazyCollation<T>>> {
        let unloaded = self.0.iter().filter(|handle| handle.table.get().is_none() && Arc::strong_count(handle) > 1);
        unloaded.map(|handle| handle.clone()).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CollationMethod {
    /// Compares code points directly and needs no weight table.
    CodePoint { is_pad_space: bool },
    /// Each character has a one-byte weight.
    SingleByte,
    /// Each character has one weight. All characters above U+FFFF compare equal.
    General,
    /// UCA 4.0: a character has any number of weights. All characters above U+FFFF compare equal.
    Uca400,
    /// UCA 5.2 and 9.0.
    Uca { is_pad_space: bool },
    /// MariaDB's UCA 14.0, which has contractions. It compares letters, then optionally accents, then optionally case.
    Uca1400 { is_pad_space: bool, is_accent_sensitive: bool, is_case_sensitive: bool },
}

/// Tags and variation selectors, the only characters above plane 3 that have explicit weights in UCA.
const TAGS_AND_SELECTORS: Range<u32> = 0xE0000..0xE0200;

impl CollationMethod {
    pub fn from_collation(collation: &Collation) -> Option<Self> {
        Some(match collation.name.split_once('_')? {
            ("utf8mb4" | "utf8mb3" | "utf8" | "ascii", "bin") => Self::CodePoint { is_pad_space: true },
            ("utf8mb4", "0900_bin") => Self::CodePoint { is_pad_space: false },
            ("utf8mb4" | "utf8mb3" | "utf8", "general_ci") => Self::General,
            ("utf8mb4" | "utf8mb3" | "utf8", "unicode_ci") => Self::Uca400,
            ("utf8mb4", "unicode_520_ci") => Self::Uca { is_pad_space: true },
            ("utf8mb4", "0900_ai_ci") => Self::Uca { is_pad_space: false },
            ("latin1", "swedish_ci" | "general_ci" | "general_cs" | "bin") | ("ascii", "general_ci") => {
                Self::SingleByte
            }
            ("utf8mb4" | "utf8mb3", suffix) => Self::from_uca1400_suffix(suffix.strip_prefix("uca1400_")?)?,
            _ => return None,
        })
    }

    fn from_uca1400_suffix(suffix: &str) -> Option<Self> {
        let levels = suffix.trim_start_matches("nopad_");
        matches!(levels, "ai_ci" | "ai_cs" | "as_ci" | "as_cs").then(|| Self::Uca1400 {
            is_pad_space: levels == suffix,
            is_accent_sensitive: levels.starts_with("as"),
            is_case_sensitive: levels.ends_with("cs"),
        })
    }

    /// Returns the numbers of the levels that are compared, in order. Level 1 has the weights of the letters.
    pub fn list_levels(self) -> &'static [u8] {
        match self {
            Self::Uca1400 { is_accent_sensitive: true, is_case_sensitive: true, .. } => &[1, 2, 3],
            Self::Uca1400 { is_accent_sensitive: true, .. } => &[1, 2],
            Self::Uca1400 { is_case_sensitive: true, .. } => &[1, 3],
            _ => &[1],
        }
    }

    /// Returns the character sequences that have weights of their own.
    pub fn list_contractions(self) -> Vec<String> {
        if matches!(self, Self::Uca1400 { .. }) { contractions::list_uca1400_contractions() } else { Vec::new() }
    }

    fn is_uca(self) -> bool {
        matches!(self, Self::Uca400 | Self::Uca { .. } | Self::Uca1400 { .. })
    }

    /// Returns whether the characters above U+FFFF have distinct weights.
    fn has_supplementary_weights(self) -> bool {
        matches!(self, Self::Uca { .. } | Self::Uca1400 { .. })
    }

    /// Returns whether comparisons ignore trailing spaces.
    pub fn is_pad_space(self) -> bool {
        !matches!(
            self,
            Self::CodePoint { is_pad_space: false }
                | Self::Uca { is_pad_space: false }
                | Self::Uca1400 { is_pad_space: false, .. }
        )
    }

    fn dense_range_end(self) -> u32 {
        match self {
            Self::CodePoint { .. } => 0,
            // The first range boundary above latin1's highest code point, the trade mark sign (U+2122).
            Self::SingleByte => 0x2200,
            Self::General | Self::Uca400 => 0x10000,
            Self::Uca { .. } => 0x30000,
            // Includes the ideographs of plane 3.
            Self::Uca1400 { .. } => 0x31400,
        }
    }

    /// Iterates over the code points whose weights must be loaded, in the order that [`Weights::push`] expects.
    pub fn code_points(self) -> impl Iterator<Item = u32> {
        (0..self.dense_range_end()).chain(TAGS_AND_SELECTORS.filter(move |_| self.has_supplementary_weights()))
    }
}

/// The weights of one level of a collation.
pub struct Weights {
    method: CollationMethod,
    level: u8,
    /// The start offset in `weights` of each character, followed by the end offset of the last character.
    start_offsets: Vec<u32>,
    weights: Vec<u16>,
    /// The weights of each contraction.
    contractions: HashMap<String, Vec<u16>>,
    /// The level that compares the strings which are equal on this one.
    pub next_level: Option<Box<Self>>,
}

impl Weights {
    pub fn new(method: CollationMethod, level: u8) -> Self {
        Self {
            method,
            level,
            start_offsets: vec![0],
            weights: Vec::new(),
            contractions: HashMap::new(),
            next_level: None,
        }
    }

    pub fn add_contraction(&mut self, text: String, weights: Vec<u16>) {
        self.contractions.insert(text, weights);
    }

    /// Returns whether `text` may contain a contraction. Each contraction has a character that is not ASCII.
    fn may_have_contraction(&self, text: &str) -> bool {
        !self.contractions.is_empty() && !text.is_ascii()
    }

    /// Returns the weights of the longest contraction at the start of `text`, and the text after it.
    fn match_contraction<'a>(&self, text: &'a str) -> Option<(&[u16], &'a str)> {
        [3, 2].into_iter().find_map(|char_count| {
            let (offset, last_character) = text.char_indices().nth(char_count - 1)?;
            let (prefix, rest) = text.split_at(offset + last_character.len_utf8());
            Some((&self.contractions.get(prefix)?[..], rest))
        })
    }

    /// Appends the weights of the next code point of [`CollationMethod::code_points`].
    pub fn push(&mut self, weights: &[u16]) {
        self.weights.extend_from_slice(weights);
        self.start_offsets.push(self.weights.len() as u32);
    }

    fn get_explicit_weights(&self, code_point: u32) -> Option<&[u16]> {
        let index = match self.method.dense_range_end() {
            end if code_point < end => code_point,
            end if TAGS_AND_SELECTORS.contains(&code_point) => end + code_point - TAGS_AND_SELECTORS.start,
            _ => return None,
        } as usize;
        Some(&self.weights[*self.start_offsets.get(index)? as usize..*self.start_offsets.get(index + 1)? as usize])
    }

    fn iter_weights<'a>(&'a self, text: &'a str) -> impl Iterator<Item = u16> {
        let mut chars = text.chars();
        let mut explicit_weights = [].iter();
        let mut implicit_suffix = None;
        let may_have_contraction = self.may_have_contraction(text);
        std::iter::from_fn(move || {
            loop {
                if let Some(weight) = explicit_weights.next().copied().or_else(|| implicit_suffix.take()) {
                    return Some(weight);
                }
                if may_have_contraction && let Some((weights, rest)) = self.match_contraction(chars.as_str()) {
                    explicit_weights = weights.iter();
                    chars = rest.chars();
                    continue;
                }
                let code_point = u32::from(chars.next()?);
                match (self.get_explicit_weights(code_point), self.method) {
                    (Some(weights), _) => explicit_weights = weights.iter(),
                    // Like a space, such a character has neither an accent nor a case.
                    (None, _) if self.level > 1 => return self.get_space_weight(),
                    (None, method) if method.has_supplementary_weights() => {
                        implicit_suffix = Some(code_point as u16 | 0x8000);
                        return Some(0xFBC0 + (code_point >> 15) as u16);
                    }
                    (None, _) => return Some(0xFFFD),
                }
            }
        })
    }

    fn get_space_weight(&self) -> Option<u16> {
        self.get_explicit_weights(' '.into())?.first().copied()
    }

    /// Iterates over the weights of `text`, skipping spaces. Equal strings yield the same sequence in any pad mode.
    pub fn iter_non_space_weights<'a>(&'a self, text: &'a str) -> impl Iterator<Item = u16> {
        let space = self.get_space_weight();
        self.iter_weights(text).filter(move |weight| Some(*weight) != space)
    }

    /// Compares two strings on each level. Without `applies_padding`, trailing spaces count in any collation.
    pub fn compare(&self, left: &str, right: &str, applies_padding: bool) -> Ordering {
        // NO PAD applies only to the first level.
        let ordering =
            self.compare_level(left, right, applies_padding && (self.level > 1 || self.method.is_pad_space()));
        match &self.next_level {
            Some(next_level) if ordering.is_eq() => next_level.compare(left, right, applies_padding),
            _ => ordering,
        }
    }

    fn compare_level(&self, left: &str, right: &str, pad_space: bool) -> Ordering {
        let padding = if pad_space { self.get_space_weight() } else { None };
        if self.may_have_contraction(left) || self.may_have_contraction(right) {
            return compare_padded(self.iter_weights(left), self.iter_weights(right), padding);
        }
        let prefix_length = left.floor_char_boundary(
            left.bytes().zip(right.bytes()).take_while(|(left_byte, right_byte)| left_byte == right_byte).count(),
        );
        // Fast path: most unequal strings differ in the first weight after their common prefix.
        let get_first_weight =
            |text: &str| self.get_explicit_weights(text[prefix_length..].chars().next()?.into())?.first();
        if let Some((left, right)) =
            get_first_weight(left).zip(get_first_weight(right)).filter(|(left, right)| left != right)
        {
            return left.cmp(right);
        }
        compare_padded(self.iter_weights(&left[prefix_length..]), self.iter_weights(&right[prefix_length..]), padding)
    }

    /// Returns whether `LIKE` treats `left` and `right` as the same character.
    pub fn matches_in_like(&self, left: char, right: char) -> bool {
        let (left, right) = (u32::from(left), u32::from(right));
        match self.method {
            _ if left == right => true,
            method if method.is_uca() => {
                std::iter::successors(Some(self), |level| level.next_level.as_deref())
                    .all(|level| level.get_explicit_weights(left) == level.get_explicit_weights(right))
                    && self.has_page(left)
                    && self.has_page(right)
            }
            _ => {
                self.get_explicit_weights(left).unwrap_or(&[0xFFFD])
                    == self.get_explicit_weights(right).unwrap_or(&[0xFFFD])
            }
        }
    }

    /// Returns whether the server has a weight page for the block of 256 characters that contains `code_point`.
    /// It has none if all their weights are implicit, and `LIKE` then matches only identical characters.
    fn has_page(&self, code_point: u32) -> bool {
        let is_implicit = |code_point: u32| match self.get_explicit_weights(code_point) {
            Some(&[first, second]) if first >= 0xFB00 && second as u8 == code_point as u8 => true,
            Some(_) => (0xAC00..0xD700).contains(&code_point),
            None => true,
        };
        !(code_point & !0xFF..=code_point | 0xFF).all(is_implicit)
    }
}

/// Compares two sequences lexicographically. If `padding` is set, the shorter sequence is extended with it.
pub fn compare_padded<T: Ord + Copy>(
    mut left: impl Iterator<Item = T>,
    mut right: impl Iterator<Item = T>,
    padding: Option<T>,
) -> Ordering {
    loop {
        let ordering = match (left.next(), right.next()) {
            (None, None) => return Ordering::Equal,
            (left, right) => left.or(padding).cmp(&right.or(padding)),
        };
        if ordering.is_ne() {
            return ordering;
        }
    }
}

/// The case mappings of `LOWER` and `UPPER`. `None` marks a character where the server corrupts the remaining text.
#[derive(Default)]
pub struct CaseMapping {
    pub lower: HashMap<char, Option<char>>,
    pub upper: HashMap<char, Option<char>>,
}

impl CaseMapping {
    /// Builds the Unicode case mappings that map one character to one character, as all of MySQL's mappings do.
    pub fn from_unicode() -> Self {
        fn build_table<I: ExactSizeIterator<Item = char>>(convert_case: fn(char) -> I) -> HashMap<char, Option<char>> {
            let mappings = ('\0'..'\u{20000}')
                .map(|character| (character, convert_case(character)))
                .filter(|(_, mapped)| mapped.len() == 1);
            mappings
                .map(|(character, mut mapped)| (character, mapped.next()))
                .filter(|(character, mapped)| *mapped != Some(*character))
                .collect()
        }
        Self { lower: build_table(char::to_lowercase), upper: build_table(char::to_uppercase) }
    }
}
