//! The error type, classified by how the caller must react.
//!
//! A failure that affects a single entry is not an `Error`: it becomes a dead letter.

mod location;
mod report;
#[cfg(test)]
mod tests;

use std::{fmt, io, iter, sync::Arc};

use serde::{Serialize, Serializer, ser::SerializeStruct};

pub use self::location::Location;

pub type Result<T, E = Error> = std::result::Result<T, E>;

type DynError = dyn std::error::Error;

/// Replaces row data in a redacted message.
const REDACTION_MARK: &str = "…";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposition {
    /// A temporary server or network failure. The operation is retried.
    Transient,
    /// A mapping, a setting or a privilege is incorrect.
    Configuration,
    /// Continuing could produce incorrect results. A command exits, and the service restarts the lane.
    Fatal,
}

/// What failed, independent of the connector. Callers branch on this or on the disposition, never on text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A file operation failed.
    Io,
    /// A connection could not be established, or was lost.
    Connection,
    /// No process is listening at the server's address.
    ConnectionRefused,
    Timeout,
    /// The TLS handshake failed, or a certificate is invalid.
    Tls,
    /// The server rejected the credentials.
    Authentication,
    /// The account lacks a privilege.
    PermissionDenied,
    /// A named object, such as a table, a column or a topic, does not exist.
    NotFound,
    /// Another client has exclusive use of a queue, a subscription or the scope of an output.
    InUse,
    /// A message exceeds the server's size limit.
    MessageTooLarge,
    /// The server is temporarily unable to serve the request.
    Unavailable,
    /// The server failed a query with an error that is not classified. Other queries may still succeed.
    Query,
    /// The peer sent data that violates the protocol.
    Protocol,
    /// The source cannot read its log from the requested position.
    LogUnreadable,
    /// Data does not match its checksum.
    ChecksumMismatch,
    /// Stored data was written by a newer release.
    UnsupportedVersion,
    /// The source is not the server or database that the targets were loaded from.
    DifferentSource,
    /// Another project or deployment owns the checkpoint or the entries that this process was started for.
    OtherOwner,
    /// A mapping does not match the messages of a source that cannot deliver them again later.
    IncompatibleMapping,
    /// The local index cannot be read or written, and must be rebuilt.
    LocalIndex,
    Other,
}

/// An error with optional help text and file location. No part of it but `source` may contain a password.
///
/// `Display` and `Serialize` are for logs and the CLI, and include row data. HTTP pages use [`Error::redacted`].
#[derive(Clone, Debug, PartialEq)]
pub struct Error {
    pub kind: ErrorKind,
    pub disposition: Disposition,
    /// The message without row data. [`Error::full_message`] returns it with row data.
    pub message: String,
    pub help: Option<String>,
    pub location: Option<Box<Location>>,
    /// The message with row data, if it has any.
    pub unredacted_message: Option<Box<str>>,
    pub source: Option<ErrorSource>,
}

/// The library or I/O error that caused an [`Error`]. It may contain a password or row data, so it is for downcasts
/// only, and is never formatted or serialized.
#[derive(Clone)]
pub struct ErrorSource(Arc<dyn std::error::Error + Send + Sync>);

impl fmt::Debug for ErrorSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ErrorSource").finish_non_exhaustive()
    }
}

/// Sources cannot be compared. Treating them as equal lets a recurring failure equal its previous occurrence.
impl PartialEq for ErrorSource {
    fn eq(&self, _other: &Self) -> bool {
        true
    }
}

impl Error {
    /// Creates the fatal error for stored data whose `version` is greater than `max_version`.
    pub fn unsupported_version(subject: impl fmt::Display, version: u32, max_version: u32) -> Self {
        Self::fatal(format!("{subject} has format {version}, but this release supports formats up to {max_version}"))
            .with_kind(ErrorKind::UnsupportedVersion)
            .with_help("run the newer version of replicate that wrote it")
    }

    pub fn new(disposition: Disposition, message: impl Into<String>) -> Self {
        Self {
            kind: ErrorKind::Other,
            disposition,
            message: message.into(),
            help: None,
            location: None,
            unredacted_message: None,
            source: None,
        }
    }

    /// Creates an error whose message quotes `row_data`: an entry key, or a server's reply that may contain values.
    /// `build_message` must include row data only through its argument.
    pub fn with_row_data(disposition: Disposition, row_data: &str, build_message: impl Fn(&str) -> String) -> Self {
        Self::new(disposition, build_message(REDACTION_MARK)).with_unredacted_message(build_message(row_data))
    }

    pub fn transient(message: impl Into<String>) -> Self {
        Self::new(Disposition::Transient, message)
    }

    pub fn configuration(message: impl Into<String>) -> Self {
        Self::new(Disposition::Configuration, message)
    }

    pub fn fatal(message: impl Into<String>) -> Self {
        Self::new(Disposition::Fatal, message)
    }

    pub fn with_help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    /// Sets the text that logs and the CLI show instead of `message`. It may contain row data.
    pub fn with_unredacted_message(self, message: impl Into<Box<str>>) -> Self {
        Self { unredacted_message: Some(message.into()), ..self }
    }

    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    pub fn with_disposition(self, disposition: Disposition) -> Self {
        Self { disposition, ..self }
    }

    pub fn with_source(self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self { source: Some(ErrorSource(Arc::new(source))), ..self }
    }

    /// Prefixes the message with `context` and a colon. `context` must not contain row data.
    pub fn with_context(self, context: impl fmt::Display) -> Self {
        self.map_message(|message| format!("{context}: {message}"))
    }

    /// Applies `rewrite` to the message, both with and without its row data. `rewrite` must not add row data.
    pub fn map_message(self, rewrite: impl Fn(&str) -> String) -> Self {
        let unredacted_message = self.unredacted_message.as_deref().map(|message| rewrite(message).into());
        Self { message: rewrite(&self.message), unredacted_message, ..self }
    }

    /// Marks this error as transient. Use it only for operations that are safe to retry after any failure.
    pub fn into_transient(self) -> Self {
        Self { disposition: Disposition::Transient, ..self }
    }

    /// Converts a transient error into a configuration error. Use it for a server that has never been reached,
    /// whose URL is more likely to be wrong than the server is to be down.
    pub fn into_startup_error(self) -> Self {
        if self.disposition != Disposition::Transient {
            return self;
        }
        let help = self.help.or_else(|| Some("check the URL, and that the server is running".into()));
        Self { disposition: Disposition::Configuration, help, ..self }
    }

    pub fn with_location(self, location: Location) -> Self {
        Self { location: Some(Box::new(location)), ..self }
    }

    /// Returns the message, including any row data.
    pub fn full_message(&self) -> &str {
        self.unredacted_message.as_deref().unwrap_or(&self.message)
    }

    /// Returns the first error of type `E` in the chain of sources.
    pub fn find_source<E: std::error::Error + 'static>(&self) -> Option<&E> {
        let mut sources = iter::successors(std::error::Error::source(self), |error| get_wrapped_error(*error));
        sources.find_map(|source| source.downcast_ref())
    }

    /// Returns a copy without row data and without the source.
    pub fn redacted(&self) -> Self {
        Self { unredacted_message: None, source: None, ..self.clone() }
    }
}

/// Returns the error that `error` wraps. For `io::Error` and `Arc`, `source` would skip that error.
fn get_wrapped_error(error: &DynError) -> Option<&DynError> {
    if let Some(io_error) = error.downcast_ref::<io::Error>() {
        Some(io_error.get_ref()?)
    } else if let Some(shared) = error.downcast_ref::<Arc<io::Error>>() {
        Some(shared.as_ref())
    } else if let Some(shared) = error.downcast_ref::<Arc<dyn std::error::Error + Send + Sync>>() {
        Some(shared.as_ref())
    } else {
        error.source()
    }
}

impl ErrorKind {
    /// Returns the kind of an I/O error on a network connection.
    pub fn from_socket_error(error: &io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::ConnectionRefused => Self::ConnectionRefused,
            io::ErrorKind::TimedOut => Self::Timeout,
            _ => Self::Connection,
        }
    }
}

impl Serialize for Error {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("Error", 3)?;
        fields.serialize_field("message", self.full_message())?;
        fields.serialize_field("help", &self.help)?;
        fields.serialize_field("location", &self.location)?;
        fields.end()
    }
}

/// Formats the error on one line. `{:#}` formats it for a terminal, on several lines and with an excerpt of the file.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if f.alternate() {
            return report::write_report(f, self);
        }
        f.write_str(self.full_message())?;
        if let Some(location) = &self.location {
            write!(f, " at {location}")?;
        }
        if let Some(help) = &self.help {
            write!(f, "; {help}")?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&DynError> {
        Some(self.source.as_ref()?.0.as_ref())
    }
}
