//! A `[[suite]]` table.

use qshield_base::files::FileError;
use qshield_base::toml_file::Table;

use super::needed;
use crate::model::primitive::Primitive;
use crate::model::suite::{DEFAULT_REKEY, GivenBytes, KeyChain, MAX_ISSUERS, Protocol, Suite};
use crate::value::{self, within};

pub(super) fn read(table: &mut Table<'_>) -> Result<Suite, FileError> {
    let name = table.one("name", value::name)?;
    let protocol = table.one("protocol", protocol)?.unwrap_or(Protocol::Tls);
    let key_exchange = table.one("key_exchange", Primitive::key_exchange)?;
    let signature = table.one("signature", Primitive::signature)?;
    let server_issuers = issuers(table, "issuers")?;
    let client_auth = table.one("client_auth", value::switch)?;
    let client_signature = table.one("client_signature", Primitive::signature)?;
    let client_issuers = issuers(table, "client_issuers")?;
    let resumption = table.one("resumption", value::share)?.unwrap_or_default();
    let hello_retry = table.one("hello_retry", value::share)?.unwrap_or_default();
    let new_peers = table.one("new_peers", value::share)?.unwrap_or_default();
    let rekey = table
        .one("rekey", |text| within(value::seconds(text)?, 0.1..=f64::MAX, "of 100ms or more"))?;
    let (request, response) =
        (table.one("request", value::bytes)?, table.one("response", value::bytes)?);
    let lifetime = table.one("lifetime", value::seconds)?.unwrap_or_default();
    let (bytes, cycles) = (table.table("bytes")?, table.table("cycles")?);
    table.finish()?;

    let (is_ssh, is_link) = (protocol == Protocol::Ssh, matches!(protocol, Protocol::Link { .. }));
    let describes_client = client_signature.is_some() || client_issuers.is_some();
    let misplaced = [
        ("issuers", is_ssh && server_issuers.is_some(), "SSH has no chains"),
        ("client_issuers", is_ssh && client_issuers.is_some(), "SSH has no chains"),
        ("resumption", protocol != Protocol::Tls && resumption > 0.0, "only TLS resumes"),
        ("hello_retry", protocol != Protocol::Tls && hello_retry > 0.0, "it is only for TLS"),
        ("new_peers", protocol != Protocol::Tls && new_peers > 0.0, "it is only for TLS"),
        ("rekey", !is_link && rekey.is_some(), "it is only for the protocol `link`"),
        ("client_auth", client_auth == Some(false) && is_link, "a link is always mutual"),
        (
            "client_auth",
            client_auth == Some(false) && describes_client,
            "it is off, yet the client's keys are named",
        ),
    ];
    if let Some((key, _, why)) = misplaced.iter().find(|(_, is_wrong, _)| *is_wrong) {
        return Err(table.error_at(key, format!("{why}; remove the line")));
    }

    let server = KeyChain {
        key: needed(table, "signature", signature, "\"ML-DSA-65\"")?,
        issuers: server_issuers.unwrap_or_default(),
    };
    let client = client_auth.unwrap_or(describes_client || is_link).then(|| KeyChain {
        key: client_signature.unwrap_or(server.key),
        issuers: client_issuers.unwrap_or_else(|| server.issuers.clone()),
    });
    let key_exchange = needed(table, "key_exchange", key_exchange, "\"X25519MLKEM768\"")?;
    let mut suite = Suite {
        protocol: rekey.map_or(protocol, |rekey| Protocol::Link { rekey }),
        client,
        resumption,
        hello_retry,
        new_peers,
        data: [request, response].map(Option::unwrap_or_default),
        lifetime,
        bytes: bytes.map(given_bytes).transpose()?.unwrap_or_default(),
        ..Suite::new(&needed(table, "name", name, "\"web\"")?, key_exchange, server)
    };
    // A client whose keys are like the server's has the same sizes, unless it is given its own.
    if !describes_client {
        for [client, server] in [&mut suite.bytes.certificates, &mut suite.bytes.signatures] {
            *client = client.or(*server);
        }
    }
    if let Some(mut cycles) = cycles {
        for primitive in [suite.key_exchange, suite.server.key] {
            for operation in primitive.operations() {
                suite.cycles.extend(
                    cycles
                        .one(operation.key(), value::cycles)?
                        .map(|count| ((primitive.name, *operation), count)),
                );
            }
        }
        cycles.finish()?;
    }
    Ok(suite)
}

fn protocol(text: &str) -> Result<Protocol, String> {
    match text.to_lowercase().replace([' ', 'v'], "").as_str() {
        "tls" | "tls1.3" => Ok(Protocol::Tls),
        "ssh" => Ok(Protocol::Ssh),
        "link" => Ok(Protocol::Link { rekey: DEFAULT_REKEY }),
        _ => Err(format!("unknown protocol {text:?}; give tls (which is 1.3), ssh or link")),
    }
}

fn issuers(table: &mut Table<'_>, key: &'static str) -> Result<Option<Vec<Primitive>>, FileError> {
    match table.list(key, Primitive::signature)? {
        Some(all) if all.len() > MAX_ISSUERS => {
            Err(table.error_at(key, format!("a chain has at most {MAX_ISSUERS} issuers")))
        }
        all => Ok(all),
    }
}

fn given_bytes(mut table: Table<'_>) -> Result<GivenBytes, FileError> {
    let mut size = |key| table.one(key, value::bytes);
    let given = GivenBytes {
        fixed: size("fixed")?,
        key_share: size("key_share")?,
        ciphertext: size("ciphertext")?,
        certificates: [size("client_certificates")?, size("certificates")?],
        signatures: [size("client_signature")?, size("signature")?],
    };
    table.finish()?;
    Ok(given)
}
