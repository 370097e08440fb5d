//! Compiles key templates. For an output that owns its entries, different values never render to the same key.
//!
//! A key parses uniquely into its placeholders if, for each placeholder, the boundary between it and the rest of the
//! template is unambiguous. An automaton decides that. In an ambiguous text placeholder, the following separator is
//! percent-escaped, so the value ends at the first separator. The escaping is reversible, so distinct values stay
//! distinct. Any other ambiguous template is rejected.

use std::sync::Arc;

use super::{
    language::{Language, extract_glob_prefix},
    node::Node,
};
use crate::{
    codec::encode,
    error::Error,
    mapping::{
        automaton::Automaton,
        parse::{OutputSpec, RESERVED_PREFIX, Template},
    },
    model::{EntryFormat, Row, Scope, Unavailable, Value},
    util::{ANY_BYTES, translate_glob},
};

/// The part of a compiled template that all shards share.
pub struct KeyPattern {
    pub prefix: Vec<u8>,
    slots: Vec<Slot>,
    regex: String,
}

struct Slot {
    escape: Option<SeparatorEscape>,
    suffix: Vec<u8>,
    /// Matches the escaped values of the placeholder.
    regex: String,
}

/// Percent-escaping of one separator character.
pub struct SeparatorEscape {
    pub separator: char,
    /// The UTF-8 bytes of `separator`, each encoded as `%XX`.
    escape_sequence: Vec<u8>,
}

impl SeparatorEscape {
    /// Returns `None` if `separator` can itself occur in an escape sequence.
    pub fn new(separator: char) -> Option<Self> {
        let escape_sequence =
            separator.to_string().bytes().flat_map(|byte| format!("%{byte:02X}").into_bytes()).collect();
        (!matches!(separator, '%' | '0'..='9' | 'A'..='F')).then_some(Self { separator, escape_sequence })
    }

    /// Escapes `out[start..]` in place.
    pub fn apply(&self, out: &mut Vec<u8>, start: usize) {
        let mut buffer = [0; 4];
        let separator = self.separator.encode_utf8(&mut buffer).as_bytes();
        let Some(first_match) = memchr::memchr2(separator[0], b'%', &out[start..]) else { return };
        rewrite_tail(out, start + first_match, |rest| match rest {
            _ if rest.starts_with(separator) => Some((separator.len(), &self.escape_sequence)),
            _ if rest.starts_with(b"%25") || rest.starts_with(&self.escape_sequence) => Some((1, b"%25")),
            _ => None,
        });
    }
}

fn escape_glob(out: &mut Vec<u8>, start: usize) {
    const ESCAPES: [&[u8]; 5] = [br"\*", br"\?", br"\[", br"\]", br"\\"];
    rewrite_tail(out, start, |rest| ESCAPES.into_iter().find(|escape| escape[1] == rest[0]).map(|escape| (1, escape)));
}

/// Rewrites `out[start..]` without a second buffer. `replace` receives the remaining input, and returns the number of
/// bytes to replace and their replacement, or `None` to copy one byte.
fn rewrite_tail<'a>(out: &mut Vec<u8>, start: usize, replace: impl Fn(&[u8]) -> Option<(usize, &'a [u8])>) {
    let mut offset = start;
    let end = out.len();
    while offset < end {
        let substitution = replace(&out[offset..end]);
        match substitution {
            Some((_, replacement)) => out.extend_from_slice(replacement),
            None => out.push(out[offset]),
        }
        offset += substitution.map_or(1, |(length, _)| length);
    }
    out.drain(start..end);
}

impl KeyPattern {
    /// Compiles `template`. `shard_nodes` yields, for each shard, one node per placeholder.
    pub fn new<'a>(
        template: &Template,
        spec: &OutputSpec,
        shard_nodes: impl Iterator<Item = &'a [Node]> + Clone,
    ) -> Result<Self, Error> {
        let literal_to_regex = |text: &str| {
            if !spec.layout.entry_format.has_glob_keys() {
                return Ok(regex::escape(text));
            }
            translate_glob(text.as_bytes()).ok_or_else(|| {
                let help = r"each [..] must be closed and non-empty; write \[ and \\ for the literal characters";
                template.span.build_error(format!("`{template}` is not a valid glob pattern"), help)
            })
        };
        let mut slots = Vec::new();
        let mut regex = String::new();
        for (index, placeholder) in template.placeholders.iter().enumerate().rev() {
            let mut language = Language::default();
            for nodes in shard_nodes.clone() {
                language.add_node(&nodes[index], &spec.table.name);
            }
            regex.insert_str(0, &literal_to_regex(&placeholder.suffix)?);
            let mut escape = None;
            // Keys that the output does not own are written by the application, which does not escape them.
            if spec.layout.entry_format.owns_entries()
                && !slots.is_empty()
                && is_ambiguous(&language.to_regex(None), &regex)
            {
                if language.is_text() {
                    escape = placeholder.suffix.chars().next().and_then(SeparatorEscape::new);
                }
                if escape.is_none() && !spec.assume_unique {
                    let name = &placeholder.expression.text;
                    let message = format!("two rows could have the same key: the end of `{{{name}}}` is ambiguous");
                    return Err(placeholder
                        .expression
                        .span
                        .build_error(message, "put a separator after it, such as `:` or `|`"));
                }
            }
            let slot_regex = language.to_regex(escape.as_ref());
            regex.insert_str(0, &slot_regex);
            slots.insert(0, Slot { escape, suffix: placeholder.suffix.clone().into(), regex: slot_regex });
        }
        Ok(Self { prefix: template.prefix.clone().into(), slots, regex: literal_to_regex(&template.prefix)? + &regex })
    }

    /// Returns the set of keys that `template` can produce. Fails if it could include a key under `RESERVED_PREFIX`.
    pub fn build_scope(&self, template: &Template, entry_format: &EntryFormat) -> Result<Scope, Error> {
        let prefix =
            if entry_format.has_glob_keys() { extract_glob_prefix(&template.prefix) } else { &template.prefix };
        if entry_format.addresses_stored_data() && RESERVED_PREFIX.starts_with(prefix) {
            let automata = Automaton::new(&self.regex).zip(Automaton::new(&format!("{RESERVED_PREFIX}{ANY_BYTES}")));
            if automata.is_none_or(|(keys, reserved)| keys.intersects(&reserved)) {
                return Err(template.build_reserved_prefix_error());
            }
        }
        Ok(Scope::Keys { prefix: prefix.to_owned(), regex: format!(r"\A{}\z", self.regex) })
    }

    /// Returns a regex that matches a whole key, with one capture group for each placeholder. It does not apply to globs.
    pub fn build_capturing_regex(&self) -> String {
        let escape_literal = |text: &[u8]| regex::escape(&String::from_utf8_lossy(text));
        let slots = self.slots.iter().map(|slot| format!("({}){}", slot.regex, escape_literal(&slot.suffix)));
        format!(r"\A{}{}\z", escape_literal(&self.prefix), slots.collect::<String>())
    }

    /// Returns the value that the placeholder at `index` renders as `text`.
    pub fn unescape_value(&self, index: usize, text: &[u8]) -> Vec<u8> {
        let mut value = text.to_vec();
        if let Some(SeparatorEscape { separator, escape_sequence }) = &self.slots[index].escape {
            let separator = separator.to_string();
            rewrite_tail(&mut value, 0, |rest| match rest {
                _ if rest.starts_with(escape_sequence) => Some((escape_sequence.len(), separator.as_bytes())),
                _ if rest.starts_with(b"%25") => Some((3, b"%".as_slice())),
                _ => None,
            });
        }
        value
    }

    /// Returns the separator that each placeholder escapes, if any.
    pub fn list_escaped_separators(&self) -> Vec<Option<char>> {
        self.slots.iter().map(|slot| Some(slot.escape.as_ref()?.separator)).collect()
    }
}

/// Returns whether a string can split in two ways into a match of the regex `placeholder` and a match of `rest`.
pub fn is_ambiguous(placeholder: &str, rest: &str) -> bool {
    !rest.is_empty()
        && Automaton::new(placeholder)
            .zip(Automaton::new(rest))
            .is_none_or(|(first, rest)| first.has_ambiguous_concatenation(&rest))
}

/// A template that is compiled for one table.
pub struct CompiledTemplate {
    pub pattern: Arc<KeyPattern>,
    pub nodes: Vec<Node>,
    /// Whether the result is a glob pattern, in which case metacharacters in values are escaped.
    pub is_glob: bool,
}

impl CompiledTemplate {
    /// Appends the rendered template to `out`. Returns false if a placeholder is NULL.
    pub fn write(&self, row: Row, out: &mut Vec<u8>) -> Result<bool, Unavailable> {
        out.extend_from_slice(&self.pattern.prefix);
        for (node, slot) in self.nodes.iter().zip(&self.pattern.slots) {
            let start = out.len();
            let is_null = node.with_value(row, |value| {
                encode::write_key(value, out);
                matches!(value, Value::Null)
            })?;
            if is_null {
                return Ok(false);
            }
            if let Some(escape) = &slot.escape {
                escape.apply(out, start);
            } else if self.is_glob {
                escape_glob(out, start);
            }
            out.extend_from_slice(&slot.suffix);
        }
        Ok(true)
    }
}
