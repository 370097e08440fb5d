//! Infrastructure that is independent of replication: files, TLS, URLs, timeouts, schedules and spill files.

mod adaptive_timeout;
mod backoff;
mod connection_url;
mod files;
mod glob;
mod identifier;
mod schedule;
mod spill;
mod suggestion;
mod tls;

pub use self::{
    adaptive_timeout::AdaptiveTimeout,
    backoff::Backoff,
    connection_url::{
        ConnectionUrl, Credentials, Host, UrlError, UrlOption, decode_url_component, encode_url_component,
    },
    files::{map_io_error, open_lock_file, read_if_exists, replace_file, replace_file_with},
    glob::{ANY_BYTES, translate_glob},
    identifier::quote_identifier,
    schedule::Schedule,
    spill::{PARTITION_COUNT, Spill, SpillRecord},
    suggestion::{find_closest_match, suggest_name},
    tls::{Tls, TlsFiles},
};
