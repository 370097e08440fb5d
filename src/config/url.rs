//! Expands secret references in connection URLs, and redacts credentials in messages.

use std::sync::LazyLock;

use regex::Regex;

use super::variables::REFERENCE;
use crate::{
    error::Result,
    util::{ConnectionUrl, encode_url_component},
};

/// Where a URL was configured.
#[derive(Clone, Copy, PartialEq)]
pub enum UrlOrigin {
    File,
    /// A flag or an environment variable. A shell or an orchestrator may have inserted an unescaped password into it.
    FlagOrEnvironment,
}

/// Replaces each reference in `url` with its value. A value in the credentials or in a query parameter is
/// percent-encoded, so it may contain any character.
pub fn expand_references(url: &str, origin: UrlOrigin, resolve: impl Fn(&str) -> Result<String>) -> Result<String> {
    // Mask the references first, because a file path may contain URL delimiters.
    let masked = REFERENCE.replace_all(url, |captures: &regex::Captures<'_>| "0".repeat(captures[0].len()));
    let credentials = ConnectionUrl::find_credentials(&masked).unwrap_or_default();
    let colon_index =
        masked[credentials.clone()].find(':').map_or(credentials.end, |colon_index| credentials.start + colon_index);
    let mut expanded = String::new();
    let mut copied_length = 0;
    for captures in REFERENCE.captures_iter(url) {
        let span = captures.get_match().range();
        let is_credential = credentials.contains(&span.start);
        let is_whole_component = [credentials.start..colon_index, colon_index + 1..credentials.end].contains(&span);
        if origin == UrlOrigin::FlagOrEnvironment && is_credential && !is_whole_component {
            continue;
        }
        let query = masked.get(credentials.end..span.start).and_then(|rest| rest.split_once('?'));
        let is_parameter_value = query
            .and_then(|(_, query_string)| query_string.rsplit('&').next())
            .is_some_and(|last_parameter| last_parameter.contains('='));
        let value = resolve(&captures[1])?;
        expanded += &url[copied_length..span.start];
        copied_length = span.end;
        if is_credential || is_parameter_value {
            expanded += &encode_url_component(value);
        } else {
            expanded += &value;
        }
    }
    Ok(expanded + &url[copied_length..])
}

/// Redacts URL credentials and password parameters in `text`. Use it for any message that quotes user input.
pub fn redact_credentials(text: &str) -> String {
    static CREDENTIALS: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"://.*@").expect("a valid pattern"));
    static PASSWORD_PARAMETER: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?i)(pass(word)?=)[^&\s]*").expect("a valid pattern"));
    CREDENTIALS.replace_all(&PASSWORD_PARAMETER.replace_all(text, "$1…"), "://…@").into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::variables::resolve_reference;

    fn expand_and_normalize(url: &str, origin: UrlOrigin) -> String {
        let resolve_stub = |name: &str| Ok(if name == "HOST" { "db:1" } else { "a%40@&" }.to_owned());
        let url = expand_references(url, origin, resolve_stub).unwrap();
        ConnectionUrl::parse(&url).unwrap().format_with_secrets()
    }

    #[test]
    fn references_in_credentials_and_query_parameters_are_percent_encoded() {
        for origin in [UrlOrigin::File, UrlOrigin::FlagOrEnvironment] {
            assert_eq!(expand_and_normalize("mysql://u:${PW}@${HOST}/s", origin), "mysql://u:a%2540%40%26@db:1/s");
            assert_eq!(
                expand_and_normalize("redis://${file:/a:b}:${file:/a@b/?c=d}@h", origin),
                "redis://a%2540%40%26:a%2540%40%26@h"
            );
            assert_eq!(expand_and_normalize("redis://h/0?a=${PW}&${HOST}", origin), "redis://h/0?a=a%2540%40%26&db:1");
        }
        assert!(
            expand_references("mysql://${NOT_SET}", UrlOrigin::File, resolve_reference)
                .unwrap_err()
                .message
                .contains("NOT_SET")
        );
    }

    #[test]
    fn reference_syntax_inside_flag_password_is_not_expanded() {
        assert_eq!(
            expand_and_normalize("mysql://u:x${PW}@db", UrlOrigin::FlagOrEnvironment),
            "mysql://u:x%24%7BPW%7D@db"
        );
        assert_eq!(expand_and_normalize("mysql://u:x${PW}@db", UrlOrigin::File), "mysql://u:xa%2540%40%26@db");
    }

    #[test]
    fn redaction_removes_credentials_and_password_parameters() {
        assert_eq!(
            redact_credentials("redis://u:a@h/0?sentinel_password=b@c&d=e"),
            "redis://…@h/0?sentinel_password=…&d=e"
        );
    }
}
