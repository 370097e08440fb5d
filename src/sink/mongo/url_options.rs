//! Adapts the options of a URL that was written for another MongoDB client to those that the driver accepts.

use std::collections::HashSet;

use crate::util::{ConnectionUrl, UrlOption};

const SUPPORTED_COMPRESSORS: [&str; 3] = ["snappy", "zlib", "zstd"];

/// The normalized names of the options that do not apply to this client.
#[rustfmt::skip]
const IGNORED_OPTIONS: [&str; 25] = [
    // The stall timeout bounds every operation, and the lane retries.
    "sockettimeoutms", "timeoutms", "waitqueuemultiple", "serverselectiontryonce", "socketcheckintervalms",
    "maxlifetimems", "adaptiveretries", "autoreconnect",
    // The sink chooses the write concern, and always reads from the primary.
    "w", "j", "journal", "fsync", "safe", "wtimeout", "wtimeoutms", "slaveok", "maxstalenessseconds",
    "readpreferencetags",
    // No value is stored as a binary UUID.
    "uuidrepresentation", "guidrepresentation",
    // Revocation is never checked, and the host name always is.
    "tlsdisableocspendpointcheck", "tlsdisablecertificaterevocationcheck", "tlsallowinvalidhostnames",
    // These select an implementation within another driver.
    "usenewurlparser", "useunifiedtopology",
];

/// Removes the options of `url` that do not apply, or that state a default in a form which the driver rejects. Of a
/// repeated option, the last value is retained. Unknown options remain, so that the driver reports them.
pub fn adapt_options(url: &mut ConnectionUrl) {
    let mut seen_names = HashSet::new();
    let options = std::mem::take(&mut url.options).into_iter().rev();
    url.options =
        options.filter(|option| seen_names.insert(option.normalize_name())).filter_map(adapt_option).collect();
    url.options.reverse();
}

fn adapt_option(option: UrlOption) -> Option<UrlOption> {
    let value = option.decode_value();
    match (option.normalize_name().as_str(), value.as_str()) {
        (name, _) if IGNORED_OPTIONS.contains(&name) => None,
        ("maxpoolsize", "0") | ("authmechanism", "DEFAULT") => None,
        // The client offers a list and the server selects from it, so an unsupported name is not an error.
        ("compressors", names) => {
            let names: Vec<_> =
                names.split(',').map(str::trim).filter(|name| SUPPORTED_COMPRESSORS.contains(name)).collect();
            (!names.is_empty()).then(|| UrlOption { encoded_value: Some(names.join(",")), ..option })
        }
        _ => Some(option),
    }
}
