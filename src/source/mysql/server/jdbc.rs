//! Converts a JDBC URL, such as `jdbc:mysql://db/shop?user=app&useSSL=false`, to the driver's URL.

use crate::{
    error::{Error, Result},
    util::{ConnectionUrl, Credentials, encode_url_component},
};

/// The properties that configure only a Java driver's statements, pool, timeouts or type conversions, in lower case.
/// They select neither the server nor the security of the connection, and the values that are read do not depend on them.
const JAVA_DRIVER_PROPERTIES: &[&str] = &[
    "allowloadlocalinfile",
    "allowlocalinfile",
    "allowmultiqueries",
    "allowpublickeyretrieval",
    "allowurlinlocalinfile",
    "alwayssendsetisolation",
    "autodeserialize",
    "autoreconnect",
    "autoreconnectforpools",
    "cachecallablestmts",
    "cacheprepstmts",
    "cacheresultsetmetadata",
    "cacheserverconfiguration",
    "characterencoding",
    "charactersetresults",
    "connectionattributes",
    "connectioncollation",
    "connectiontimezone",
    "connecttimeout",
    "createdatabaseifnotexist",
    "databaseterm",
    "defaultfetchsize",
    "elidesetautocommits",
    "failoverreadonly",
    "forceconnectiontimezonetosession",
    "initialtimeout",
    "interactiveclient",
    "jdbccomplianttruncation",
    "logger",
    "logslowqueries",
    "maintaintimestats",
    "maxreconnects",
    "nettimeoutforstreamingresults",
    "noaccesstoprocedurebodies",
    "nullcatalogmeanscurrent",
    "nulldatabasemeanscurrent",
    "permitmysqlscheme",
    "prepstmtcachesize",
    "prepstmtcachesqllimit",
    "preserveinstants",
    "profilesql",
    "rewritebatchedstatements",
    "sendfractionalseconds",
    "servertimezone",
    "sessionvariables",
    "sockettimeout",
    "tcpkeepalive",
    "tcpnodelay",
    "timezone",
    "tinyint1isbit",
    "transformedbitisboolean",
    "useaffectedrows",
    "usebulkstmts",
    "usecompression",
    "usecursorfetch",
    "useinformationschema",
    "usejdbccomplianttimezoneshift",
    "uselegacydatetimecode",
    "uselocalsessionstate",
    "uselocaltransactionstate",
    "useoldaliasmetadatabehavior",
    "useserverprepstmts",
    "usetimezone",
    "useunicode",
    "yearisdatetype",
    "zerodatetimebehavior",
];

/// Moves the properties `user` and `password` to the credentials of `url`, and removes the Java driver's properties.
/// Other options are retained.
pub fn convert_properties(url: &mut ConnectionUrl) -> Result<()> {
    let mut credentials =
        url.credentials.clone().unwrap_or(Credentials { encoded_user: String::new(), encoded_password: None });
    url.extract_options(|option| {
        match option.encoded_name.to_lowercase().as_str() {
            "user" => credentials.encoded_user = encode_url_component(option.decode_value()),
            "password" => credentials.encoded_password = Some(encode_url_component(option.decode_value())),
            name if name.contains("keystore") || name.contains("truststore") => {
                return Err(Error::configuration("the source's URL names a Java key store, which cannot be read")
                    .with_help("export it to PEM files, and name them with `tls_ca`, `tls_cert` and `tls_key`"));
            }
            name => return Ok(JAVA_DRIVER_PROPERTIES.contains(&name)),
        }
        Ok(true)
    })?;
    url.credentials = Some(credentials);
    Ok(())
}
