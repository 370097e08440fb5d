//! Classifies MongoDB errors. An error that is not recognized is transient, and has the kind `ErrorKind::Query`.

use std::{fmt, io, sync::Arc};

use mongodb::{
    error::{CommandError, Error as DriverError, ErrorKind as DriverErrorKind},
    event::{EventHandler, sdam::SdamEvent},
    options,
};
use parking_lot::Mutex;

use super::{MongoTarget, error_code::ErrorCode};
use crate::{
    error::{Disposition, Error, ErrorKind},
    util::Tls,
};

/// The error with which a server rejected a command or one of its statements.
#[derive(Clone)]
pub struct ServerError {
    pub code: i32,
    /// May quote document values.
    pub message: String,
}

/// The error with which a server in the driver's topology is currently marked as unreachable.
///
/// A server selection error has its cause only as text, so the cause is taken from topology events instead.
#[derive(Clone, Default)]
pub struct TopologyError(Arc<Mutex<Option<DriverError>>>);

impl ServerError {
    pub fn has_code(&self, code: ErrorCode) -> bool {
        self.code == code as i32
    }

    /// Returns the disposition for this error, or `None` if it affects only one document.
    pub fn disposition(&self) -> Option<Disposition> {
        ErrorCode::from_repr(self.code).map_or(Some(Disposition::Transient), ErrorCode::disposition)
    }

    pub fn is_classified(&self) -> bool {
        ErrorCode::from_repr(self.code).is_some()
    }
}

impl From<&CommandError> for ServerError {
    fn from(error: &CommandError) -> Self {
        Self { code: error.code, message: error.message.clone() }
    }
}

/// Truncates the server's message before the first document or string that it quotes.
impl fmt::Display for ServerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = self.message.split(['{', '"']).next().unwrap_or_default();
        write!(f, "{} (error {})", message.trim_end_matches([' ', ':']).trim_end_matches(" dup key"), self.code)
    }
}

impl TopologyError {
    /// Returns the driver event handler that keeps this error up to date.
    pub fn create_event_handler(&self) -> EventHandler<SdamEvent> {
        let current_error = self.0.clone();
        EventHandler::callback(move |event| {
            if let SdamEvent::TopologyDescriptionChanged(change) = event {
                let servers = change.new_description.servers();
                *current_error.lock() = servers.values().find_map(|server| server.error().cloned());
            }
        })
    }
}

pub fn classify_server_error(target: &MongoTarget, server_error: &ServerError) -> Error {
    let code = ErrorCode::from_repr(server_error.code);
    let disposition = server_error.disposition().unwrap_or(Disposition::Transient);
    // The server's message may quote a key, so only the code is safe.
    let code_name = code.map_or_else(|| "server error".to_owned(), |code| code.to_string());
    let error = Error::new(disposition, format!("{code_name} (error {})", server_error.code))
        .with_unredacted_message(server_error.to_string())
        .with_context(format_args!("MongoDB at {}", target.format_hosts()));
    let account_help =
        "check the user, password and authSource in the target's URL, and that it has the readWrite role";
    match code {
        Some(ErrorCode::Unauthorized) => error.with_kind(ErrorKind::PermissionDenied).with_help(account_help),
        Some(ErrorCode::AuthenticationFailed) => error.with_kind(ErrorKind::Authentication).with_help(account_help),
        // A caller that expects document-level errors does not pass them here.
        _ if code.and_then(ErrorCode::disposition).is_none() => error.with_kind(ErrorKind::Query),
        _ if disposition == Disposition::Transient => error.with_kind(ErrorKind::Unavailable),
        _ => error,
    }
}

pub fn classify_driver_error(target: &MongoTarget, error: DriverError, topology_error: &TopologyError) -> Error {
    let text = error.kind.to_string();
    let build_message = |text: &str| format!("MongoDB at {}: {text}", target.format_hosts());
    let classified_error = match &*error.kind {
        DriverErrorKind::ServerSelection { .. } => {
            return classify_selection_error(target, topology_error.0.lock().clone());
        }
        DriverErrorKind::Command(command_error) => classify_server_error(target, &command_error.into()),
        DriverErrorKind::Authentication { .. } => Error::configuration(build_message(&text))
            .with_kind(ErrorKind::Authentication)
            .with_help("check the user, password and authSource in the target's URL"),
        DriverErrorKind::InvalidTlsConfig { .. } => {
            Error::configuration(build_message(&text)).with_kind(ErrorKind::Tls)
        }
        DriverErrorKind::Io(io_error) => {
            Error::transient(build_message(&text)).with_kind(ErrorKind::from_socket_error(io_error))
        }
        DriverErrorKind::ConnectionPoolCleared { .. }
        | DriverErrorKind::DnsResolve { .. }
        | DriverErrorKind::Shutdown => Error::transient(build_message(&text)).with_kind(ErrorKind::Connection),
        // The remaining messages may quote a command or a reply.
        DriverErrorKind::InvalidArgument { .. } => {
            Error::with_row_data(Disposition::Configuration, &text, build_message)
        }
        DriverErrorKind::InvalidResponse { .. } => {
            Error::with_row_data(Disposition::Transient, &text, build_message).with_kind(ErrorKind::Protocol)
        }
        _ => Error::with_row_data(Disposition::Transient, &text, build_message).with_kind(ErrorKind::Query),
    };
    classified_error.with_source(error)
}

/// Classifies a failure to find a primary. `cause` is the error of one unreachable server, if there is one.
fn classify_selection_error(target: &MongoTarget, cause: Option<DriverError>) -> Error {
    let build_error = |reason: &dyn fmt::Display| {
        Error::transient(format!("cannot connect to MongoDB at {}: {reason}", target.format_hosts()))
    };
    let Some(cause) = cause else {
        return build_error(&"no primary is reachable").with_kind(ErrorKind::Unavailable);
    };
    let error = build_error(&cause.kind);
    let DriverErrorKind::Io(io_error) = &*cause.kind else {
        return error.with_kind(ErrorKind::Connection).with_source(cause);
    };
    let error = error.with_kind(ErrorKind::from_socket_error(io_error)).with_source(io_error.clone());
    match io_error.kind() {
        // On a TLS configuration mismatch, the server only closes the connection.
        io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe => {
            error.with_help(match target.url.tls {
                Some(options::Tls::Enabled(_)) => {
                    "check that the server has TLS on, and whether it requires `tls_cert` and `tls_key`"
                }
                _ => "if the server requires TLS, add `tls=true` or `tls_ca` to the URL",
            })
        }
        _ => Tls::classify_error(error),
    }
}
