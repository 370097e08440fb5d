//! Parses the connection URLs of all sources and targets:
//!
//! ```text
//! scheme://[user[:password]@][host[:port],...][/path][?name[=value]&...]
//! ```
//!
//! This grammar differs from RFC 3986 in two ways: it allows a list of hosts, and a password may contain unescaped
//! delimiters. Components stay percent-encoded, so that a driver receives them as the user wrote them.

#[cfg(test)]
mod tests;

use std::{fmt, ops::Range, sync::LazyLock};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use regex::Regex;

const SCHEME_SEPARATOR: &str = "://";

/// A parsed connection URL. `Display` and `Debug` omit the credentials and the options, so both are safe to log.
#[derive(Clone, PartialEq)]
pub struct ConnectionUrl {
    /// The scheme in lowercase. That of a JDBC URL includes the prefix, as in `jdbc:mysql`.
    pub scheme: String,
    pub credentials: Option<Credentials>,
    /// Empty only if the URL has a path in place of a host, as in `unix:///run/redis.sock`.
    pub hosts: Vec<Host>,
    /// The path with its leading slash, or an empty string.
    pub encoded_path: String,
    /// The options in their original order, including duplicates.
    pub options: Vec<UrlOption>,
}

#[derive(Clone, PartialEq)]
pub struct Credentials {
    pub encoded_user: String,
    /// `None` if the credentials have no colon.
    pub encoded_password: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    /// A host name, an IP address or a percent-encoded socket path. An IPv6 address includes its brackets.
    pub encoded_name: String,
    pub port: Option<u16>,
}

#[derive(Clone, PartialEq)]
pub struct UrlOption {
    pub encoded_name: String,
    /// `None` if the option has no `=`.
    pub encoded_value: Option<String>,
}

/// The reason why a URL is malformed. No variant holds text from the URL, because any part of a malformed URL may be
/// a password.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum UrlError {
    #[error("it does not start with a scheme and `://`")]
    MissingScheme,
    #[error("the host is missing")]
    MissingHost,
    #[error("the port must be an integer from 0 to 65535")]
    InvalidPort,
    #[error("an `@` in an option must be written as %40")]
    UnescapedAtSign,
}

impl ConnectionUrl {
    /// Parses `url`, ignoring surrounding whitespace.
    pub fn parse(url: &str) -> Result<Self, UrlError> {
        let url = url.trim();
        let scheme = Self::parse_scheme(url).ok_or(UrlError::MissingScheme)?;
        let (credentials, rest) = match Self::find_credentials(url) {
            Some(span) => (Some(Credentials::parse(&url[span.clone()])), &url[span.end + 1..]),
            None => (None, &url[scheme.len() + SCHEME_SEPARATOR.len()..]),
        };
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (host_list, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let is_socket_path = host_list.is_empty() && !path.is_empty();
        let hosts = if is_socket_path {
            Vec::new()
        } else {
            host_list.split([',', ';']).map(Host::parse).collect::<Result<_, _>>()?
        };
        let options = query.split('&').filter(|option| !option.is_empty()).map(UrlOption::parse).collect();
        Ok(Self { scheme, credentials, hosts, encoded_path: path.to_owned(), options })
    }

    /// Returns the scheme of `url` in lowercase, or `None` if it has none. Does not validate the rest of `url`.
    pub fn parse_scheme(url: &str) -> Option<String> {
        let (scheme, _) = url.trim_start().split_once(SCHEME_SEPARATOR)?;
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte);
        let protocol = scheme.strip_prefix("jdbc:").unwrap_or(scheme);
        let is_valid = !protocol.is_empty() && protocol.bytes().all(is_allowed);
        is_valid.then(|| scheme.to_ascii_lowercase())
    }

    /// Returns the byte range of `user:password` in `url`. A password may contain any character, so the range ends at
    /// the last `@` that is not part of an option's value.
    pub fn find_credentials(url: &str) -> Option<Range<usize>> {
        static OPTION_VALUE_PREFIX: LazyLock<Regex> = LazyLock::new(|| {
            let host = r"(\[[\w:.%]+\]|[\w.%-]+)(:\d+)?";
            // Without a preceding path, only a known option name distinguishes a query string from a password.
            let option_name = r"(tls_\w+|sentinel_\w+|exchange|user|password|\w+\.[\w.]+)";
            Regex::new(&format!(r"((^|@){host}(,{host})*|^)(/[^?@]*\?.*=|\?(.*&)?{option_name}=)"))
                .expect("a valid pattern")
        });
        let start = url.find(SCHEME_SEPARATOR).map_or(0, |index| index + SCHEME_SEPARATOR.len());
        let mut candidates = url[start..].rmatch_indices('@').map(|(length, _)| start..start + length);
        candidates.find(|span| !OPTION_VALUE_PREFIX.is_match(&url[span.clone()]))
    }

    /// Returns the percent-encoded path without its leading slash.
    pub fn relative_path(&self) -> &str {
        self.encoded_path.strip_prefix('/').unwrap_or_default()
    }

    /// Calls `consume_option` on each option in order, and removes those for which it returns true.
    pub fn extract_options<E>(
        &mut self,
        mut consume_option: impl FnMut(&UrlOption) -> Result<bool, E>,
    ) -> Result<(), E> {
        let mut retained_options = Vec::new();
        for option in &self.options {
            if !consume_option(option)? {
                retained_options.push(option.clone());
            }
        }
        self.options = retained_options;
        Ok(())
    }

    /// Formats the complete URL for a driver, with escaped credentials. The result must never be logged.
    pub fn format_with_secrets(&self) -> String {
        let mut url = format!("{}{SCHEME_SEPARATOR}", self.scheme);
        if let Some(Credentials { encoded_user, encoded_password }) = &self.credentials {
            url += &join_pair(encoded_user, ':', encoded_password.as_deref());
            url.push('@');
        }
        url += &self.format_hosts();
        url += &self.encoded_path;
        for (index, option) in self.options.iter().enumerate() {
            url.push(if index == 0 { '?' } else { '&' });
            url += &join_pair(&option.encoded_name, '=', option.encoded_value.as_deref());
        }
        url
    }

    fn format_hosts(&self) -> String {
        self.hosts.iter().map(Host::to_string).collect::<Vec<_>>().join(",")
    }
}

impl fmt::Display for ConnectionUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{SCHEME_SEPARATOR}{}{}", self.scheme, self.format_hosts(), self.encoded_path)
    }
}

impl fmt::Debug for ConnectionUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Credentials {
    /// Escapes the delimiters in `text`. Existing escapes are not encoded twice.
    fn parse(text: &str) -> Self {
        let escape = |component: &str| encode_url_component(percent_decode_str(component).collect::<Vec<_>>());
        let (user, password) = split_pair(text, ':');
        Self { encoded_user: escape(user), encoded_password: password.map(escape) }
    }

    pub fn decode_user(&self) -> String {
        decode_url_component(&self.encoded_user)
    }

    /// Returns the password, or an empty string if there is none.
    pub fn decode_password(&self) -> String {
        decode_url_component(self.encoded_password.as_deref().unwrap_or_default())
    }
}

impl Host {
    fn parse(text: &str) -> Result<Self, UrlError> {
        // A trailing `]` means that the last colon is part of an IPv6 address.
        let (name, port) = match text.rsplit_once(':') {
            Some((name, port)) if !port.trim_end().ends_with(']') => (name, port.trim_end()),
            _ => (text, ""),
        };
        let port = match port {
            "" => None,
            digits => Some(digits.parse().map_err(|_| UrlError::InvalidPort)?),
        };
        let host = Self { encoded_name: name.to_owned(), port };
        match host.unbracketed_name() {
            "" => Err(UrlError::MissingHost),
            // This is the end of a query string whose `@` was taken for the end of the credentials.
            name if name.contains(['&', '=']) => Err(UrlError::UnescapedAtSign),
            _ => Ok(host),
        }
    }

    /// Returns the name without the brackets of an IPv6 address, as a resolver expects it.
    pub fn unbracketed_name(&self) -> &str {
        self.encoded_name.trim_matches(['[', ']'])
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) => write!(f, "{}:{port}", self.encoded_name),
            None => f.write_str(&self.encoded_name),
        }
    }
}

impl UrlOption {
    fn parse(text: &str) -> Self {
        let (name, value) = split_pair(text, '=');
        Self { encoded_name: name.to_owned(), encoded_value: value.map(str::to_owned) }
    }

    pub fn decode_name(&self) -> String {
        decode_url_component(&self.encoded_name)
    }

    /// Returns the name in lowercase and without `-` and `_`, so that `ssl-mode`, `ssl_mode` and `sslMode` are equal.
    pub fn normalize_name(&self) -> String {
        self.encoded_name.to_lowercase().replace(['-', '_'], "")
    }

    /// Returns the value, or an empty string if there is none.
    pub fn decode_value(&self) -> String {
        decode_url_component(self.encoded_value.as_deref().unwrap_or_default())
    }
}

/// Percent-encodes `bytes` so that no URL parser finds a delimiter in them.
pub fn encode_url_component(bytes: impl AsRef<[u8]>) -> String {
    const ESCAPED_BYTES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    percent_encode(bytes.as_ref(), ESCAPED_BYTES).to_string()
}

/// Percent-decodes a URL component. Invalid UTF-8 is replaced with U+FFFD.
pub fn decode_url_component(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn split_pair(text: &str, separator: char) -> (&str, Option<&str>) {
    match text.split_once(separator) {
        Some((first, second)) => (first, Some(second)),
        None => (text, None),
    }
}

fn join_pair(first: &str, separator: char, second: Option<&str>) -> String {
    match second {
        Some(second) => format!("{first}{separator}{second}"),
        None => first.to_owned(),
    }
}
