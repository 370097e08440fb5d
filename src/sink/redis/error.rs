//! Classifies Redis errors. A reply that is not recognized is transient, and has the kind `ErrorKind::Query`.

use std::io;

use redis::RedisError;

use super::url::Address;
use crate::{
    error::{Disposition, Error, ErrorKind},
    util::{AdaptiveTimeout, Tls},
};

/// Error codes with which a server rejects commands temporarily.
const UNAVAILABLE_CODES: [&str; 11] = [
    "OOM",
    "LOADING",
    "READONLY",
    "BUSY",
    "MASTERDOWN",
    "MISCONF",
    "NOREPLICAS",
    "TRYAGAIN",
    "EXECABORT",
    "UNBLOCKED",
    "CLUSTERDOWN",
];

pub type ClientResult<T> = Result<T, ClientError>;

pub enum ClientError {
    /// An unclassified error from the server at this address.
    Redis(Address, RedisError),
    /// An error that already has a disposition.
    Classified(Error),
}

impl From<Error> for ClientError {
    fn from(error: Error) -> Self {
        Self::Classified(error)
    }
}

impl ClientError {
    /// Classifies this error. A timeout is also recorded in `adaptive_timeout`.
    pub fn into_error(self, adaptive_timeout: &mut AdaptiveTimeout) -> Error {
        match self {
            Self::Classified(error) => error,
            Self::Redis(address, error) if error.is_timeout() => {
                adaptive_timeout.record_timeout(&format!("Redis at {address}"))
            }
            Self::Redis(address, error) => classify_error(&address, error),
        }
    }
}

/// A condition that Redis reports with no error code of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplyCondition {
    /// The keys of a transaction are in different slots. The code is `CROSSSLOT`, or `ERR` from some proxies.
    CrossSlot,
    /// The command is renamed, disabled or not implemented.
    UnknownCommand,
    /// The server cannot parse the request, usually because an argument exceeds `proto-max-bulk-len`.
    ProtocolError,
    MaxClientsReached,
    /// The server is at `maxmemory`. The code is `OOM` or `EXECABORT`.
    OutOfMemory,
    /// `DISCARD` is permitted, but no transaction is open.
    DiscardWithoutMulti,
    /// A sentinel does not monitor the named primary.
    UnknownPrimary,
    InvalidDatabase,
    /// The server does not accept writes. Older servers report this with the code `ERR` if the write is in a script.
    WritesUnavailable,
}

impl ReplyCondition {
    /// Returns the condition that `error` reports. Redis identifies these only in the text of the reply, so the text is
    /// parsed here, and nowhere else.
    pub fn parse(error: &RedisError) -> Option<Self> {
        const FRAGMENTS: [(&str, ReplyCondition); 14] = [
            ("same slot", ReplyCondition::CrossSlot),
            ("CROSSSLOT", ReplyCondition::CrossSlot),
            ("unknown command", ReplyCondition::UnknownCommand),
            ("Protocol error", ReplyCondition::ProtocolError),
            ("max number of clients", ReplyCondition::MaxClientsReached),
            ("maxmemory", ReplyCondition::OutOfMemory),
            ("without MULTI", ReplyCondition::DiscardWithoutMulti),
            ("No such master", ReplyCondition::UnknownPrimary),
            ("READONLY", ReplyCondition::WritesUnavailable),
            ("MISCONF", ReplyCondition::WritesUnavailable),
            ("NOREPLICAS", ReplyCondition::WritesUnavailable),
            ("cluster is down", ReplyCondition::WritesUnavailable),
            ("DB index", ReplyCondition::InvalidDatabase),
            ("switch database", ReplyCondition::InvalidDatabase),
        ];
        if error.code() == Some("CROSSSLOT") {
            return Some(Self::CrossSlot);
        }
        let text = format_without_arguments(error);
        FRAGMENTS.into_iter().find(|(fragment, _)| text.contains(fragment)).map(|(_, condition)| condition)
    }
}

pub fn is_authentication_error(error: &RedisError) -> bool {
    matches!(error.code(), Some("NOAUTH" | "WRONGPASS")) || error.kind() == redis::ErrorKind::AuthenticationFailed
}

/// Formats `error` without the arguments that an unknown-command reply echoes, which may be whole entries.
fn format_without_arguments(error: &RedisError) -> String {
    let text = error.to_string();
    text.split(", with args").next().unwrap_or_default().to_owned()
}

pub fn classify_error(address: &Address, error: RedisError) -> Error {
    let full_message = format!("Redis at {address}: {}", format_without_arguments(&error));
    if error.is_io_error() {
        let converted = Error::transient(full_message).with_source(error);
        let kind = converted.find_source::<io::Error>().map_or(ErrorKind::Connection, ErrorKind::from_socket_error);
        return Tls::classify_error(converted.with_kind(kind));
    }
    // A reply may quote a key, so only its code is safe.
    let message = match error.code() {
        Some(code) => format!("Redis at {address}: {code} error"),
        None => format!("Redis at {address}: {}", error.category()),
    };
    classify_reply(&error, message).with_unredacted_message(full_message).with_source(error)
}

fn classify_reply(error: &RedisError, message: String) -> Error {
    let build_error = |disposition, kind| Error::new(disposition, message).with_kind(kind);
    match (error.code(), ReplyCondition::parse(error)) {
        _ if is_authentication_error(error) => build_error(Disposition::Configuration, ErrorKind::Authentication)
            .with_help("check the user and password in the target's URL"),
        (Some("NOPERM"), _) => build_error(Disposition::Configuration, ErrorKind::PermissionDenied)
            .with_help("grant the ACL user the commands and keys listed in docs/redis.md"),
        (Some("MOVED" | "ASK"), _) => build_error(Disposition::Configuration, ErrorKind::Other)
            .with_help("this is a node of a cluster: start the URL with redis+cluster://"),
        (Some(code), _) if UNAVAILABLE_CODES.contains(&code) => {
            build_error(Disposition::Transient, ErrorKind::Unavailable)
        }
        _ if error.kind() == redis::ErrorKind::InvalidClientConfig => {
            build_error(Disposition::Configuration, ErrorKind::Other).with_help("check the target's URL")
        }
        _ if error.kind() == redis::ErrorKind::Parse => build_error(Disposition::Transient, ErrorKind::Protocol),
        (_, Some(ReplyCondition::MaxClientsReached | ReplyCondition::WritesUnavailable)) => {
            build_error(Disposition::Transient, ErrorKind::Unavailable)
        }
        (_, Some(ReplyCondition::InvalidDatabase)) => build_error(Disposition::Configuration, ErrorKind::NotFound)
            .with_help("check the database number in the target's URL"),
        (_, Some(ReplyCondition::UnknownCommand)) => {
            build_error(Disposition::Configuration, ErrorKind::PermissionDenied)
                .with_help("enable the commands listed in docs/redis.md")
        }
        (_, Some(ReplyCondition::ProtocolError)) => build_error(Disposition::Transient, ErrorKind::Protocol),
        _ => build_error(Disposition::Transient, ErrorKind::Query),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn classify_raw_reply(reply: &str) -> Error {
        let error = redis::parse_redis_value(reply.as_bytes()).unwrap().extract_error().unwrap_err();
        classify_error(&Address { host: "cache".into(), port: 6379 }, error)
    }

    #[test]
    fn key_in_reply_is_row_data() {
        let error = classify_raw_reply("-NOPERM no permissions to access the mail:ada@example.com key\r\n");
        assert_eq!(error.kind, ErrorKind::PermissionDenied);
        assert!(error.to_string().contains("mail:ada@example.com"), "{error}");
        assert_eq!(error.message, "Redis at cache:6379: NOPERM error");
    }

    #[test]
    fn echoed_arguments_are_removed_and_do_not_affect_classification() {
        let error = classify_raw_reply("-ERR unknown command 'SET', with args beginning with: 'k' 'READONLY'\r\n");
        assert_eq!(error.disposition, Disposition::Configuration);
        assert!(!format!("{error} {error:?}").contains("READONLY"), "{error:?}");
    }
}
