//! Logins that take more than one message: what they show, and whether they turn encryption on.

use crate::pattern::Pattern;
use crate::wire::ByteReader;

/// Before the user's name: abilities, the largest packet, a character set and padding.
const MYSQL_HEADER_BYTES: usize = 32;

/// The kind of secret in a MySQL login, whose server may ask again for another plugin's answer.
pub(crate) fn in_mysql(client: &[u8], server: &[u8]) -> Option<&'static str> {
    // A command starts again from number 0.
    let mut ours =
        mysql_packets(client).take_while(|(number, _)| *number > 0).map(|(_, body)| body);
    let first = ours.next()?.get(MYSQL_HEADER_BYTES..)?;
    let after_user = first.splitn(2, |byte| *byte == 0).nth(1)?;
    // An empty password gives an empty answer, or one byte.
    let has_secret = after_user.first()? > &1 || ours.any(|answer| answer.len() > 1);
    let switch = mysql_packets(server).take(2).find_map(|(_, body)| body.strip_prefix(b"\xfe"));
    let mut names = switch.unwrap_or(after_user).split(|byte| *byte == 0);
    let is_plain = names.any(|name| name == b"dialog" || name == b"mysql_clear_password");
    has_secret.then_some(if is_plain { "password" } else { "password-hash" })
}

/// Each with its sequence number. The last may be cut short.
fn mysql_packets(stream: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    let mut stream = ByteReader(stream);
    std::iter::from_fn(move || {
        let &[low, middle, high, number] = stream.take(4)? else { return None };
        Some((number, stream.take_some(u32::from_le_bytes([low, middle, high, 0]) as usize)))
    })
}

/// Why a protocol that began in the clear can't be classified, if its login encrypts the rest.
pub(crate) fn encryption(protocol: &str, client: &[u8], server: &[u8]) -> Option<&'static str> {
    static WINRM: Pattern = Pattern::binary(r"^(?i:content-type): *multipart/(x-multi-)?encrypted");
    let is_encrypted = match protocol {
        "postgres" => server.starts_with(b"G"),
        "ldap" => [client, server].into_iter().any(is_sealed_ldap),
        "http" => WINRM.is_match(client),
        _ => false,
    };
    is_encrypted
        .then_some("it is encrypted by GSSAPI or SASL, which is as safe as its Kerberos or NTLM")
}

/// After a SASL bind, each message may be wrapped, behind a length of four bytes. A wrapping that only
/// signs leaves the message readable.
fn is_sealed_ldap(stream: &[u8]) -> bool {
    static MESSAGE: Pattern = Pattern::binary(
        r"\x30([\x00-\x7f]|\x81.|\x82..|\x84\x00...)\x02(\x01.|\x02..|\x03...)[\x42\x4a\x60-\x79]",
    );
    let (mut stream, mut has_bound) = (ByteReader(stream), false);
    while let Some(message) = stream.ber_sequence() {
        // The operation follows the message's number.
        let operation = message.get(1).and_then(|length| message.get(2 + usize::from(*length)));
        has_bound |= matches!(operation, Some(0x60 | 0x61));
    }
    let start = &stream.0[..stream.0.len().min(128)];
    has_bound && start.first() == Some(&0) && !MESSAGE.is_match(start)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sealed_stream_is_told_from_one_that_is_readable() {
        let bound = |rest: &[u8]| [b"\x30\x05\x02\x01\x01\x60\x00\0\0\0\x07", rest].concat();
        for (protocol, client, is_sealed) in [
            ("ldap", &bound(b"\x05\x04\x06\xff\x91\x17\xc3")[..], true),
            ("ldap", &bound(b"\x30\x05\x02\x01\x02\x63\x00"), false),
            ("http", b"POST / HTTP/1.1\r\nContent-Type: multipart/encrypted\r\n", true),
            ("http", b"POST / HTTP/1.1\r\nContent-Type: multipart/mixed\r\n", false),
        ] {
            assert_eq!(encryption(protocol, client, b"").is_some(), is_sealed, "{client:?}");
        }
    }
}
