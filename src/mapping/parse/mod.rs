//! Parses mapping files, and reports every error that can be detected without the source.

mod case;
mod message_options;
mod outputs;
mod projection;
mod reader;
mod root;
mod section_parser;
mod span;
mod template;
mod unused_keys;
mod value_expression;

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::Arc,
};

pub(super) use self::{
    case::Case,
    outputs::{OutputSpec, format_key_with_member},
    projection::{JoinResult, JoinSpec, Projection, TableRef},
    span::{Name, Span},
    template::RESERVED_PREFIX,
};
pub use self::{
    message_options::MessageOptions,
    outputs::{Address, Layout},
    reader::{Item, Section},
    section_parser::{LoadSettings, ParsedSection, SectionParser},
    template::Template,
    value_expression::ValueExpression,
};
use super::Output;
use crate::error::Error;

const MAX_FILE_BYTES: u64 = 256 * 1024;

/// Returns the outputs of every `.toml` file in `directory`, ordered by file name, or all errors in those files.
/// `parsers` define the output sections that a file may have.
pub fn load_mappings(
    directory: &Path,
    parsers: &[&'static dyn SectionParser],
    default_database: Option<&str>,
) -> Result<Vec<Arc<Output>>, Vec<Error>> {
    load_mappings_with_params(directory, parsers, default_database, &BTreeMap::new())
}

/// Like [`load_mappings`], but `params` overrides the values in the `params` tables of queries.
pub fn load_mappings_with_params(
    directory: &Path,
    parsers: &[&'static dyn SectionParser],
    default_database: Option<&str>,
    params: &BTreeMap<String, String>,
) -> Result<Vec<Arc<Output>>, Vec<Error>> {
    let mut errors = Vec::new();
    let mut file_contents = Vec::new();
    for path in list_mapping_files(directory).map_err(|error| vec![error])? {
        match read_mapping_file(&path) {
            Ok(text) => file_contents.push((path, text)),
            Err(error) => errors.push(error),
        }
    }
    match parse_mappings_with_params(file_contents, parsers, default_database, params) {
        Ok(outputs) if errors.is_empty() => match root::find_unknown_param(&outputs, params) {
            Some(error) => Err(vec![error]),
            None => Ok(outputs),
        },
        Ok(_) => Err(errors),
        Err(parse_errors) => {
            errors.extend(parse_errors);
            Err(errors)
        }
    }
}

#[cfg(test)]
pub(super) fn parse_mappings(
    files: Vec<(PathBuf, String)>,
    parsers: &[&'static dyn SectionParser],
    database: Option<&str>,
) -> Result<Vec<Arc<Output>>, Vec<Error>> {
    parse_mappings_with_params(files, parsers, database, &BTreeMap::new())
}

fn parse_mappings_with_params(
    files: Vec<(PathBuf, String)>,
    parsers: &[&'static dyn SectionParser],
    default_database: Option<&str>,
    params: &BTreeMap<String, String>,
) -> Result<Vec<Arc<Output>>, Vec<Error>> {
    let mut outputs = Vec::new();
    let mut errors = Vec::new();
    let mut paths = HashMap::new();
    for (path, text) in files {
        let mapping = path.file_stem().unwrap_or_default().to_string_lossy().trim().to_owned();
        let start_span = Span::from_file_start(&path, text);
        if let Some(first_path) = paths.insert(mapping.clone(), path) {
            let message = format!("mapping `{mapping}` is already defined by {}", first_path.display());
            errors.push(start_span.build_error(message, "rename one of the files"));
        }
        let reader = reader::MappingReader::new(start_span, default_database, params);
        outputs.extend(outputs::read_outputs(&reader, parsers, &mapping).unwrap_or_default());
        errors.extend(reader.into_errors());
    }
    errors.extend(check_target_kinds(&outputs));
    errors.extend(make_ids_unique(&mut outputs));
    if errors.is_empty() { Ok(outputs.into_iter().map(Arc::new).collect()) } else { Err(errors) }
}

fn check_target_kinds(outputs: &[Output]) -> Vec<Error> {
    let mut section_names = HashMap::new();
    let mismatched_outputs = outputs.iter().filter(|output| {
        let name = output.section.name();
        *section_names.entry(&output.target).or_insert(name) != name
    });
    let build_error = |output: &Output| {
        let message = format!("outputs of different kinds name the target `{}`", output.target);
        output.spec.span.build_error(message, "all outputs of a target must use the same section: correct `target`")
    };
    mismatched_outputs.map(build_error).collect()
}

/// Appends a counter to the duplicate ids of outputs that own no entries. Returns an error for any other duplicate.
fn make_ids_unique(outputs: &mut [Output]) -> Vec<Error> {
    let mut errors = Vec::new();
    let mut occurrences = HashMap::new();
    for index in 0..outputs.len() {
        let output = &outputs[index];
        let (first_index, count) = occurrences.entry((output.target.clone(), output.id.clone())).or_insert((index, 0));
        *count += 1;

        if *count > 1 && output.spec.layout.entry_format.owns_entries() {
            errors.push(super::ownership::build_conflict_error(output, &outputs[*first_index]));
        } else if *count > 1 {
            outputs[index].id += &format!(" #{count}");
        }
    }
    errors
}

/// Returns the sorted paths of the mapping files in `directory`. Fails if there are none.
pub fn list_mapping_files(directory: &Path) -> Result<Vec<PathBuf>, Error> {
    let help = "set --mappings to the directory of mapping files; each `*.toml` file in it maps a table";
    let mut paths = fs::read_dir(directory)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>())
        .map_err(|cause| {
            Error::configuration(format!("cannot read the directory {}: {cause}", directory.display())).with_help(help)
        })?;
    paths.retain(|path| {
        // Editors and archivers use these prefixes for lock files and backups.
        let is_hidden = path.file_name().unwrap_or_default().to_string_lossy().starts_with(['.', '#', '~']);
        !is_hidden && path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml")) && !path.is_dir()
    });
    paths.sort();
    if paths.is_empty() {
        return Err(
            Error::configuration(format!("the directory {} has no .toml files", directory.display())).with_help(help)
        );
    }
    Ok(paths)
}

fn read_mapping_file(path: &Path) -> Result<String, Error> {
    let build_error = |message: String, help| Span::from_file_start(path, String::new()).build_error(message, help);
    let map_io_error = |cause: io::Error| {
        build_error(
            format!("cannot read the mapping: {cause}"),
            "check the file's permissions, or the symlink's target",
        )
    };
    // Opening a FIFO would block indefinitely.
    if !fs::metadata(path).map_err(map_io_error)?.is_file() {
        return Err(map_io_error(io::Error::other("not a regular file")));
    }
    let mut bytes = Vec::new();
    fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(map_io_error)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        let message = format!("the mapping is larger than {} KiB", MAX_FILE_BYTES / 1024);
        return Err(build_error(message, "split its outputs across several files"));
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        let offset = text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0);
        let span = Span::from_file_start(path, text.into_owned()).with_offset(offset);
        return Err(span.build_error("the mapping is not UTF-8", "save the file as UTF-8"));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
