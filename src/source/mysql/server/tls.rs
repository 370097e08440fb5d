//! Parses the TLS options of the source's URL, in the spellings of several MySQL clients.
//!
//! Any option that enables TLS also enables full certificate verification, including `PREFERRED` and `REQUIRED`.
//! A verification step is disabled only by an option that names it explicitly. Without any option, a
//! connection to another machine is encrypted if the server offers TLS, and the certificate is not verified.

use std::{
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use mysql_async::{ClientIdentity, Conn, DriverError, Error as ClientError, Opts, OptsBuilder, SslOpts};
use parking_lot::Mutex;
use rustls::pki_types::ServerName;

use crate::{
    error::{Error, Result},
    util::{ConnectionUrl, TlsFiles},
};

/// How long a server that has declined TLS is not asked again. Each refusal counts toward its `max_connect_errors`.
const TLS_PROBE_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub enum TlsPolicy {
    Disabled,
    /// TLS is used, without verification, if the server supports it.
    Preferred {
        declined_at: Arc<Mutex<Option<Instant>>>,
    },
    Required(SourceTls),
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Verification {
    Disabled,
    Chain,
    ChainAndHostname,
}

#[derive(Clone)]
pub struct SourceTls {
    files: TlsFiles,
    verification: Verification,
}

impl TlsPolicy {
    /// Removes the TLS options from `url`, and returns the policy that they select.
    pub fn extract_from_url(url: &mut ConnectionUrl) -> Result<Self> {
        let files = TlsFiles::extract_from_url(url)?;
        let mut is_enabled = files.is_some();
        let mut is_disabled = false;
        let mut verification = Verification::ChainAndHostname;
        let mut limit_verification = |limit| verification = if limit < verification { limit } else { verification };
        url.extract_options(|option| {
            let name = option.normalize_name();
            let value = option.decode_value().to_lowercase().replace('-', "_");
            match (name.as_str(), value.as_str()) {
                ("sslmode", "disabled" | "disable") | ("tls" | "ssl" | "usessl", "false" | "0") => is_disabled = true,
                ("sslmode", "preferred" | "required" | "verify_identity" | "verify_full")
                | ("tls" | "ssl" | "usessl" | "requiressl", "true" | "1")
                | ("verifyca" | "verifyservercertificate" | "verifyidentity", "true" | "1") => is_enabled = true,
                ("sslmode", "verify_ca") => {
                    is_enabled = true;
                    limit_verification(Verification::Chain);
                }
                ("sslmode", "trust") => {
                    is_enabled = true;
                    limit_verification(Verification::Disabled);
                }
                ("verifyidentity", "false" | "0") => limit_verification(Verification::Chain),
                ("verifyca" | "verifyservercertificate", "false" | "0") => limit_verification(Verification::Disabled),
                ("requiressl", "false" | "0") | ("builtinroots", "true" | "false") => {}
                ("sslmode", _) => {
                    return Err(Error::configuration("the source's URL has an unknown `ssl-mode`")
                        .with_help("use VERIFY_IDENTITY, VERIFY_CA, REQUIRED or DISABLED"));
                }
                ("tls" | "ssl" | "usessl" | "requiressl" | "verifyca" | "verifyservercertificate", _)
                | ("verifyidentity", _) => {
                    return Err(Error::configuration(format!(
                        "the option `{name}` of the source's URL has an unknown value"
                    ))
                    .with_help("use true or false"));
                }
                _ => return Ok(false),
            }
            Ok(true)
        })?;
        if is_enabled && is_disabled {
            return Err(Error::configuration("the source's URL turns TLS both on and off")
                .with_help("remove one of the options"));
        }
        Ok(if is_enabled {
            Self::Required(SourceTls { files: files.unwrap_or_default(), verification })
        } else if is_disabled || is_local(url) {
            Self::Disabled
        } else {
            Self::Preferred { declined_at: Arc::default() }
        })
    }

    pub async fn connect(&self, options: OptsBuilder) -> Result<Conn> {
        let declined_at = match self {
            Self::Disabled => return Ok(Conn::new(options).await?),
            Self::Required(tls) => return Ok(Conn::new(options.ssl_opts(tls.build_ssl_options()?)).await?),
            Self::Preferred { declined_at } => declined_at,
        };
        let should_probe = declined_at.lock().is_none_or(|time| time.elapsed() > TLS_PROBE_INTERVAL);
        if should_probe {
            let ssl_options = build_unverified_options(Opts::from(options.clone()).ip_or_hostname());
            let error = match Conn::new(options.clone().ssl_opts(ssl_options)).await {
                Ok(conn) => return Ok(conn),
                Err(error) => Error::from(error),
            };
            if !is_tls_unsupported(&error) {
                return Err(error);
            }
            if declined_at.lock().replace(Instant::now()).is_none() {
                tracing::info!("the source does not support TLS 1.2 or later, so its connections are not encrypted");
            }
        }
        Ok(Conn::new(options).await?)
    }
}

fn build_unverified_options(host: &str) -> SslOpts {
    let options = SslOpts::default().with_danger_accept_invalid_certs(true);
    match ServerName::try_from(host) {
        Ok(_) => options,
        // The driver requires a valid server name even if it verifies nothing. A bracketed IPv6 address is not one.
        Err(_) => options.with_danger_tls_hostname_override(Some("unverified.invalid")),
    }
}

/// Returns whether `url` names a Unix socket or a loopback address.
fn is_local(url: &ConnectionUrl) -> bool {
    let is_loopback = |name: &str| {
        name.eq_ignore_ascii_case("localhost") || name.parse().is_ok_and(|address: IpAddr| address.is_loopback())
    };
    url.options.iter().any(|option| option.encoded_name == "socket")
        || url.hosts.iter().all(|host| is_loopback(host.unbracketed_name()))
}

/// Returns whether the server offers no TLS, or failed the handshake. A network failure is neither.
fn is_tls_unsupported(error: &Error) -> bool {
    matches!(error.find_source(), Some(ClientError::Driver(DriverError::NoClientSslFlagFromServer)))
        || error.find_source::<rustls::Error>().is_some()
}

impl SourceTls {
    fn build_ssl_options(&self) -> Result<SslOpts> {
        let tls = self.files.read()?;
        let identity = tls.identity.clone().map(|(chain, key)| ClientIdentity::new(chain.into(), key.into()));
        let options = SslOpts::default().with_client_identity(identity);
        if self.verification == Verification::Disabled {
            return Ok(options.with_danger_accept_invalid_certs(true));
        }
        let options = options
            .with_disable_built_in_roots(true)
            .with_root_certs(vec![tls.load_ca_certificates()?.to_vec().into()]);
        Ok(match self.verification {
            // The driver ignores a hostname mismatch only if the error text contains `NotValidForName`. rustls now
            // prints that only if it is the expected hostname. The hostname is verified after all other checks.
            Verification::Chain => options
                .with_danger_skip_domain_validation(true)
                .with_danger_tls_hostname_override(Some("NotValidForName")),
            _ => options,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tls_is_preferred_for_remote_hosts_without_tls_options() {
        for (address, is_expected) in [
            ("db/s", true),
            ("192.0.2.1/s?compression=fast", true),
            ("db/s?ssl-mode=DISABLED", false),
            ("db/s?useSSL=false", false),
            ("db/s?socket=/run/mysql.sock", false),
            ("localhost/s", false),
            ("127.0.0.2/s", false),
            ("[::1]:3306/s", false),
        ] {
            let mut url = ConnectionUrl::parse(&format!("mysql://{address}")).unwrap();
            let policy = TlsPolicy::extract_from_url(&mut url).unwrap();
            assert_eq!(matches!(policy, TlsPolicy::Preferred { .. }), is_expected, "{address}");
        }
    }

    #[test]
    fn verification_is_disabled_only_by_explicit_options() {
        let parse_verification = |options| {
            let mut url = ConnectionUrl::parse(&format!("mysql://db/s?{options}")).unwrap();
            TlsPolicy::extract_from_url(&mut url).map(|policy| match policy {
                TlsPolicy::Required(tls) => Some(tls.verification),
                TlsPolicy::Disabled | TlsPolicy::Preferred { .. } => None,
            })
        };
        for (options, expected) in [
            ("compression=fast", None),
            ("ssl-mode=DISABLED", None),
            ("useSSL=false&verifyServerCertificate=false", None),
            ("tls=true", Some(Verification::ChainAndHostname)),
            ("ssl-mode=PREFERRED", Some(Verification::ChainAndHostname)),
            ("sslMode=required", Some(Verification::ChainAndHostname)),
            ("ssl-ca=ca.pem&require_ssl=false", Some(Verification::ChainAndHostname)),
            ("verify_ca=true", Some(Verification::ChainAndHostname)),
            ("ssl_mode=VERIFY_CA", Some(Verification::Chain)),
            ("require_ssl=true&verify_identity=false", Some(Verification::Chain)),
            ("verify_ca=false&ssl-mode=VERIFY_CA", Some(Verification::Disabled)),
        ] {
            assert_eq!(parse_verification(options), Ok(expected), "{options}");
        }
        for options in ["ssl-mode=sure", "tls=skip-verify", "tls=false&tls_ca=a", "ssl-key=a", "ssl-ca=a&tls_ca=b"] {
            assert!(parse_verification(options).is_err(), "{options}");
        }
    }
}
