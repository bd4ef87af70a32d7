//! Every algorithm that qshield speaks or recognises.

use std::fmt;

/// One row of the table. Rows are equal when their names are.
#[derive(Debug)]
pub struct Algorithm {
    name: &'static str,
    aliases: &'static [&'static str],
    purpose: Purpose,
    family: Family,
    category: u8,
    implemented: bool,
    tls_codes: &'static [u16],
    oids: &'static [&'static str],
    sizes: Option<(usize, usize)>,
}

/// What an algorithm is for.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Purpose {
    /// Agreeing on a secret: this is what protects recorded traffic.
    KeyExchange,
    /// Proving an identity.
    Signature,
}

/// Whether an algorithm resists a large quantum computer.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Family {
    /// Broken by one.
    Classical,
    /// A classical and a post-quantum algorithm together; safe while either holds.
    Hybrid,
    /// Believed to resist one.
    PostQuantum,
}

impl Algorithm {
    /// The name that its standard gives it.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// What it is for.
    pub fn purpose(&self) -> Purpose {
        self.purpose
    }

    /// Whether it resists a quantum computer.
    pub fn family(&self) -> Family {
        self.family
    }

    /// Whether it is hybrid or post-quantum.
    pub fn is_quantum_safe(&self) -> bool {
        self.family != Family::Classical
    }

    /// NIST's security category against a quantum computer, from 1 to 5; 0 if it is classical.
    pub fn category(&self) -> u8 {
        self.category
    }

    /// Whether qshield can use it, rather than only name it.
    pub fn is_implemented(&self) -> bool {
        self.implemented
    }

    /// Its TLS named group, or its TLS signature schemes with the preferred one first. X-Wing has none.
    pub fn tls_codes(&self) -> &'static [u16] {
        self.tls_codes
    }

    /// The object identifier of its keys (of the curve, for ECDSA), in dotted form.
    pub fn oid(&self) -> Option<&'static str> {
        self.oids.first().copied()
    }

    /// Bytes in a public key or a client's key share, where that is fixed.
    pub fn public_key_len(&self) -> Option<usize> {
        self.sizes.map(|(public_key, _)| public_key)
    }

    /// Bytes in a ciphertext, a server's key share or the longest signature, where that is fixed.
    pub fn output_len(&self) -> Option<usize> {
        self.sizes.map(|(_, output)| output)
    }
}

impl PartialEq for Algorithm {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Algorithm {}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}

/// Finds an algorithm by any of its names, in any letter case, with or without hyphens.
pub fn by_name(name: &str) -> Option<&'static Algorithm> {
    all().find(|row| [row.name].iter().chain(row.aliases).any(|known| same_name(known, name)))
}

/// Finds a key exchange by its TLS named group, or a signature by its TLS scheme.
pub fn by_tls_code(purpose: Purpose, code: u16) -> Option<&'static Algorithm> {
    all().find(|row| row.purpose == purpose && row.tls_codes.contains(&code))
}

/// Finds an algorithm by the dotted identifier of a key, a curve or a signature.
pub fn by_oid(oid: &str) -> Option<&'static Algorithm> {
    all().find(|row| row.oids.contains(&oid))
}

/// The whole table.
pub fn all() -> impl Iterator<Item = &'static Algorithm> + Clone {
    TABLE.iter().copied()
}

/// Compares names without regard to letter case, hyphens and underscores.
#[doc(hidden)]
pub fn same_name(left: &str, right: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.bytes().filter(|byte| !b"-_".contains(byte)).map(|byte| byte.to_ascii_lowercase())
    }
    letters(left).eq(letters(right))
}

const USE: bool = true;
const RECOGNISE: bool = false;

macro_rules! table {
    ($($purpose:ident { $(
        $id:ident = $name:literal $(| $alias:literal)*, $family:ident $(($category:literal))?, $implemented:ident,
        $codes:expr, $oids:expr, $sizes:expr;
    )* })*) => {
        $($(
            #[doc = concat!("`", $name, "`")]
            pub static $id: Algorithm = Algorithm {
                name: $name,
                aliases: &[$($alias),*],
                purpose: Purpose::$purpose,
                family: Family::$family,
                category: 0 $(+ $category)?,
                implemented: $implemented,
                tls_codes: &$codes,
                oids: &$oids,
                sizes: $sizes,
            };
        )*)*
        static TABLE: &[&Algorithm] = &[$($(&$id),*),*];
    };
}

// Names, family (NIST category), support, TLS code points, OIDs (the key's first), sizes (public key, output).
table! {
    KeyExchange {
        X25519MLKEM768 = "X25519MLKEM768", Hybrid(3), USE, [0x11ec], [], Some((1216, 1120));
        SECP256R1MLKEM768 = "SecP256r1MLKEM768", Hybrid(3), USE, [0x11eb], [], Some((1249, 1153));
        SECP384R1MLKEM1024 = "SecP384r1MLKEM1024", Hybrid(5), USE, [0x11ed], [], Some((1665, 1665));
        X_WING = "X-Wing" | "MLKEM768-X25519", Hybrid(3), USE, [], ["1.3.6.1.4.1.62253.25722"], Some((1216, 1120));
        // HQC has no code point or OID, so one is from the private range and the other is made from a UUID.
        X25519HQC3 = "X25519HQC3", Hybrid(3), USE, [0xfe50],
            ["1.2.840.113556.1.8000.2554.51596.62014.8999.18067.43569.9648417.12492664"], Some((4546, 9010));
        MLKEM512 = "MLKEM512", PostQuantum(1), USE, [0x0200], ["2.16.840.1.101.3.4.4.1"], Some((800, 768));
        MLKEM768 = "MLKEM768", PostQuantum(3), USE, [0x0201], ["2.16.840.1.101.3.4.4.2"], Some((1184, 1088));
        MLKEM1024 = "MLKEM1024", PostQuantum(5), USE, [0x0202], ["2.16.840.1.101.3.4.4.3"], Some((1568, 1568));
        // OpenSSH's, which TLS doesn't have.
        SNTRUP761X25519 = "sntrup761x25519-sha512", Hybrid(2), RECOGNISE, [], [], Some((1190, 1071));
        X25519KYBER768DRAFT00 = "X25519Kyber768Draft00", Hybrid(3), RECOGNISE, [0x6399], [], None;
        SECP256R1KYBER768DRAFT00 = "SecP256r1Kyber768Draft00", Hybrid(3), RECOGNISE, [0x639a], [], None;
        CURVESM2MLKEM768 = "curveSM2MLKEM768", Hybrid(3), RECOGNISE, [0x11ee], [], None;
        SECP256R1MLKEM512 = "SecP256r1MLKEM512", Hybrid(1), RECOGNISE, [0x11e9], [], None;
        MLKEM512X25519 = "MLKEM512X25519", Hybrid(1), RECOGNISE, [0x11ea], [], None;
        // The Open Quantum Safe provider's own, which aren't registered.
        P256_MLKEM512 = "p256_mlkem512", Hybrid(1), RECOGNISE, [0x2f4b], [], None;
        P384_MLKEM768 = "p384_mlkem768", Hybrid(3), RECOGNISE, [0x2f4c], [], None;
        P521_MLKEM1024 = "p521_mlkem1024", Hybrid(5), RECOGNISE, [0x2f4d], [], None;
        X25519_MLKEM512 = "x25519_mlkem512", Hybrid(1), RECOGNISE, [0x2fb6], [], None;
        X448_MLKEM768 = "x448_mlkem768", Hybrid(3), RECOGNISE, [0x2fb7], [], None;
        KYBER512 = "kyber512", PostQuantum(1), RECOGNISE, [0x023a], [], None;
        KYBER768 = "kyber768", PostQuantum(3), RECOGNISE, [0x023c], [], None;
        KYBER1024 = "kyber1024", PostQuantum(5), RECOGNISE, [0x023d], [], None;
        X25519_KYBER512 = "x25519_kyber512", Hybrid(1), RECOGNISE, [0x2f39], [], None;
        P256_KYBER512 = "p256_kyber512", Hybrid(1), RECOGNISE, [0x2f3a], [], None;
        P384_KYBER768 = "p384_kyber768", Hybrid(3), RECOGNISE, [0x2f3c], [], None;
        P521_KYBER1024 = "p521_kyber1024", Hybrid(5), RECOGNISE, [0x2f3d], [], None;
        X448_KYBER768 = "x448_kyber768", Hybrid(3), RECOGNISE, [0x2f90], [], None;
        X25519 = "X25519", Classical, USE, [0x001d], ["1.3.101.110"], Some((32, 32));
        X448 = "X448", Classical, RECOGNISE, [0x001e], ["1.3.101.111"], Some((56, 56));
        SECP256R1 = "secp256r1" | "P-256" | "prime256v1", Classical, USE, [0x0017], [], Some((65, 65));
        SECP384R1 = "secp384r1" | "P-384", Classical, USE, [0x0018], [], Some((97, 97));
        SECP521R1 = "secp521r1" | "P-521", Classical, RECOGNISE, [0x0019], [], Some((133, 133));
        SECP224R1 = "secp224r1", Classical, RECOGNISE, [0x0015], [], None;
        SECP256K1 = "secp256k1", Classical, RECOGNISE, [0x0016], [], None;
        CURVESM2 = "curveSM2", Classical, RECOGNISE, [0x0029], [], None;
        BRAINPOOLP256R1 = "brainpoolP256r1" | "brainpoolP256r1tls13", Classical, RECOGNISE, [0x001f, 0x001a], [], None;
        BRAINPOOLP384R1 = "brainpoolP384r1" | "brainpoolP384r1tls13", Classical, RECOGNISE, [0x0020, 0x001b], [], None;
        BRAINPOOLP512R1 = "brainpoolP512r1" | "brainpoolP512r1tls13", Classical, RECOGNISE, [0x0021, 0x001c], [], None;
        FFDHE2048 = "ffdhe2048", Classical, RECOGNISE, [0x0100], [], Some((256, 256));
        FFDHE3072 = "ffdhe3072", Classical, RECOGNISE, [0x0101], [], Some((384, 384));
        FFDHE4096 = "ffdhe4096", Classical, RECOGNISE, [0x0102], [], Some((512, 512));
        FFDHE6144 = "ffdhe6144", Classical, RECOGNISE, [0x0103], [], Some((768, 768));
        FFDHE8192 = "ffdhe8192", Classical, RECOGNISE, [0x0104], [], Some((1024, 1024));
    }
    Signature {
        ML_DSA_44 = "ML-DSA-44", PostQuantum(2), USE, [0x0904], ["2.16.840.1.101.3.4.3.17"], Some((1312, 2420));
        ML_DSA_65 = "ML-DSA-65", PostQuantum(3), USE, [0x0905], ["2.16.840.1.101.3.4.3.18"], Some((1952, 3309));
        ML_DSA_87 = "ML-DSA-87", PostQuantum(5), USE, [0x0906], ["2.16.840.1.101.3.4.3.19"], Some((2592, 4627));
        SLH_DSA_SHA2_128S = "SLH-DSA-SHA2-128s", PostQuantum(1), USE, [0x0911], ["2.16.840.1.101.3.4.3.20"], Some((32, 7856));
        SLH_DSA_SHA2_128F = "SLH-DSA-SHA2-128f", PostQuantum(1), USE, [0x0912], ["2.16.840.1.101.3.4.3.21"], Some((32, 17088));
        SLH_DSA_SHA2_192S = "SLH-DSA-SHA2-192s", PostQuantum(3), USE, [0x0913], ["2.16.840.1.101.3.4.3.22"], Some((48, 16224));
        SLH_DSA_SHA2_192F = "SLH-DSA-SHA2-192f", PostQuantum(3), USE, [0x0914], ["2.16.840.1.101.3.4.3.23"], Some((48, 35664));
        SLH_DSA_SHA2_256S = "SLH-DSA-SHA2-256s", PostQuantum(5), USE, [0x0915], ["2.16.840.1.101.3.4.3.24"], Some((64, 29792));
        SLH_DSA_SHA2_256F = "SLH-DSA-SHA2-256f", PostQuantum(5), USE, [0x0916], ["2.16.840.1.101.3.4.3.25"], Some((64, 49856));
        SLH_DSA_SHAKE_128S = "SLH-DSA-SHAKE-128s", PostQuantum(1), USE, [0x0917], ["2.16.840.1.101.3.4.3.26"], Some((32, 7856));
        SLH_DSA_SHAKE_128F = "SLH-DSA-SHAKE-128f", PostQuantum(1), USE, [0x0918], ["2.16.840.1.101.3.4.3.27"], Some((32, 17088));
        SLH_DSA_SHAKE_192S = "SLH-DSA-SHAKE-192s", PostQuantum(3), USE, [0x0919], ["2.16.840.1.101.3.4.3.28"], Some((48, 16224));
        SLH_DSA_SHAKE_192F = "SLH-DSA-SHAKE-192f", PostQuantum(3), USE, [0x091a], ["2.16.840.1.101.3.4.3.29"], Some((48, 35664));
        SLH_DSA_SHAKE_256S = "SLH-DSA-SHAKE-256s", PostQuantum(5), USE, [0x091b], ["2.16.840.1.101.3.4.3.30"], Some((64, 29792));
        SLH_DSA_SHAKE_256F = "SLH-DSA-SHAKE-256f", PostQuantum(5), USE, [0x091c], ["2.16.840.1.101.3.4.3.31"], Some((64, 49856));
        // The draft has no TLS code points, so these are from the private range.
        MLDSA44_ECDSA_P256 = "MLDSA44-ECDSA-P256-SHA256", Hybrid(2), USE, [0xfe40], ["1.3.6.1.5.5.7.6.40"], Some((1377, 2492));
        MLDSA65_ECDSA_P256 = "MLDSA65-ECDSA-P256-SHA512", Hybrid(3), USE, [0xfe41], ["1.3.6.1.5.5.7.6.45"], Some((2017, 3381));
        MLDSA65_ED25519 = "MLDSA65-Ed25519-SHA512", Hybrid(3), USE, [0xfe42], ["1.3.6.1.5.5.7.6.48"], Some((1984, 3373));
        MLDSA87_ECDSA_P384 = "MLDSA87-ECDSA-P384-SHA512", Hybrid(5), USE, [0xfe43], ["1.3.6.1.5.5.7.6.49"], Some((2689, 4731));
        MLDSA44_RSA2048_PSS = "MLDSA44-RSA2048-PSS-SHA256", Hybrid(2), RECOGNISE, [], ["1.3.6.1.5.5.7.6.37"], None;
        MLDSA44_RSA2048_PKCS15 = "MLDSA44-RSA2048-PKCS15-SHA256", Hybrid(2), RECOGNISE, [], ["1.3.6.1.5.5.7.6.38"], None;
        MLDSA44_ED25519 = "MLDSA44-Ed25519-SHA512", Hybrid(2), RECOGNISE, [], ["1.3.6.1.5.5.7.6.39"], None;
        MLDSA65_RSA3072_PSS = "MLDSA65-RSA3072-PSS-SHA512", Hybrid(3), RECOGNISE, [], ["1.3.6.1.5.5.7.6.41"], None;
        MLDSA65_RSA3072_PKCS15 = "MLDSA65-RSA3072-PKCS15-SHA512", Hybrid(3), RECOGNISE, [], ["1.3.6.1.5.5.7.6.42"], None;
        MLDSA65_RSA4096_PSS = "MLDSA65-RSA4096-PSS-SHA512", Hybrid(3), RECOGNISE, [], ["1.3.6.1.5.5.7.6.43"], None;
        MLDSA65_RSA4096_PKCS15 = "MLDSA65-RSA4096-PKCS15-SHA512", Hybrid(3), RECOGNISE, [], ["1.3.6.1.5.5.7.6.44"], None;
        MLDSA65_ECDSA_P384 = "MLDSA65-ECDSA-P384-SHA512", Hybrid(3), RECOGNISE, [], ["1.3.6.1.5.5.7.6.46"], None;
        MLDSA65_ECDSA_BRAINPOOLP256R1 = "MLDSA65-ECDSA-brainpoolP256r1-SHA512", Hybrid(3), RECOGNISE, [], ["1.3.6.1.5.5.7.6.47"], None;
        MLDSA87_ECDSA_BRAINPOOLP384R1 = "MLDSA87-ECDSA-brainpoolP384r1-SHA512", Hybrid(5), RECOGNISE, [], ["1.3.6.1.5.5.7.6.50"], None;
        MLDSA87_ED448 = "MLDSA87-Ed448-SHAKE256", Hybrid(5), RECOGNISE, [], ["1.3.6.1.5.5.7.6.51"], None;
        MLDSA87_RSA3072_PSS = "MLDSA87-RSA3072-PSS-SHA512", Hybrid(5), RECOGNISE, [], ["1.3.6.1.5.5.7.6.52"], None;
        MLDSA87_RSA4096_PSS = "MLDSA87-RSA4096-PSS-SHA512", Hybrid(5), RECOGNISE, [], ["1.3.6.1.5.5.7.6.53"], None;
        MLDSA87_ECDSA_P521 = "MLDSA87-ECDSA-P521-SHA512", Hybrid(5), RECOGNISE, [], ["1.3.6.1.5.5.7.6.54"], None;
        HASH_ML_DSA_44 = "HashML-DSA-44", PostQuantum(2), RECOGNISE, [], ["2.16.840.1.101.3.4.3.32"], None;
        HASH_ML_DSA_65 = "HashML-DSA-65", PostQuantum(3), RECOGNISE, [], ["2.16.840.1.101.3.4.3.33"], None;
        HASH_ML_DSA_87 = "HashML-DSA-87", PostQuantum(5), RECOGNISE, [], ["2.16.840.1.101.3.4.3.34"], None;
        HASH_SLH_DSA_SHA2_128S = "HashSLH-DSA-SHA2-128s", PostQuantum(1), RECOGNISE, [], ["2.16.840.1.101.3.4.3.35"], None;
        HASH_SLH_DSA_SHA2_128F = "HashSLH-DSA-SHA2-128f", PostQuantum(1), RECOGNISE, [], ["2.16.840.1.101.3.4.3.36"], None;
        HASH_SLH_DSA_SHA2_192S = "HashSLH-DSA-SHA2-192s", PostQuantum(3), RECOGNISE, [], ["2.16.840.1.101.3.4.3.37"], None;
        HASH_SLH_DSA_SHA2_192F = "HashSLH-DSA-SHA2-192f", PostQuantum(3), RECOGNISE, [], ["2.16.840.1.101.3.4.3.38"], None;
        HASH_SLH_DSA_SHA2_256S = "HashSLH-DSA-SHA2-256s", PostQuantum(5), RECOGNISE, [], ["2.16.840.1.101.3.4.3.39"], None;
        HASH_SLH_DSA_SHA2_256F = "HashSLH-DSA-SHA2-256f", PostQuantum(5), RECOGNISE, [], ["2.16.840.1.101.3.4.3.40"], None;
        HASH_SLH_DSA_SHAKE_128S = "HashSLH-DSA-SHAKE-128s", PostQuantum(1), RECOGNISE, [], ["2.16.840.1.101.3.4.3.41"], None;
        HASH_SLH_DSA_SHAKE_128F = "HashSLH-DSA-SHAKE-128f", PostQuantum(1), RECOGNISE, [], ["2.16.840.1.101.3.4.3.42"], None;
        HASH_SLH_DSA_SHAKE_192S = "HashSLH-DSA-SHAKE-192s", PostQuantum(3), RECOGNISE, [], ["2.16.840.1.101.3.4.3.43"], None;
        HASH_SLH_DSA_SHAKE_192F = "HashSLH-DSA-SHAKE-192f", PostQuantum(3), RECOGNISE, [], ["2.16.840.1.101.3.4.3.44"], None;
        HASH_SLH_DSA_SHAKE_256S = "HashSLH-DSA-SHAKE-256s", PostQuantum(5), RECOGNISE, [], ["2.16.840.1.101.3.4.3.45"], None;
        HASH_SLH_DSA_SHAKE_256F = "HashSLH-DSA-SHAKE-256f", PostQuantum(5), RECOGNISE, [], ["2.16.840.1.101.3.4.3.46"], None;
        ECDSA_P256 = "ECDSA-P256", Classical, USE, [0x0403], ["1.2.840.10045.3.1.7"], Some((65, 72));
        ECDSA_P384 = "ECDSA-P384", Classical, USE, [0x0503], ["1.3.132.0.34"], Some((97, 104));
        ECDSA_P521 = "ECDSA-P521", Classical, USE, [0x0603], ["1.3.132.0.35"], Some((133, 139));
        ECDSA_SECP256K1 = "ECDSA-secp256k1", Classical, RECOGNISE, [], ["1.3.132.0.10"], None;
        ECDSA_BRAINPOOLP256R1 = "ECDSA-brainpoolP256r1", Classical, RECOGNISE, [], ["1.3.36.3.3.2.8.1.1.7"], None;
        ECDSA_BRAINPOOLP384R1 = "ECDSA-brainpoolP384r1", Classical, RECOGNISE, [], ["1.3.36.3.3.2.8.1.1.11"], None;
        ECDSA_BRAINPOOLP512R1 = "ECDSA-brainpoolP512r1", Classical, RECOGNISE, [], ["1.3.36.3.3.2.8.1.1.13"], None;
        // A signature in a certificate doesn't name the issuer's curve.
        ECDSA = "ECDSA", Classical, RECOGNISE, [],
            ["1.2.840.10045.2.1", "1.2.840.10045.4.1", "1.2.840.10045.4.3.2", "1.2.840.10045.4.3.3", "1.2.840.10045.4.3.4"], None;
        ED25519 = "Ed25519", Classical, USE, [0x0807], ["1.3.101.112"], Some((32, 64));
        ED448 = "Ed448", Classical, RECOGNISE, [0x0808], ["1.3.101.113"], Some((57, 114));
        RSA = "RSA", Classical, USE, [0x0804, 0x0805, 0x0806, 0x0401, 0x0501, 0x0601],
            ["1.2.840.113549.1.1.1", "1.2.840.113549.1.1.5", "1.2.840.113549.1.1.10", "1.2.840.113549.1.1.11",
             "1.2.840.113549.1.1.12", "1.2.840.113549.1.1.13"], None;
        DSA = "DSA", Classical, RECOGNISE, [0x0402, 0x0502, 0x0602], ["1.2.840.10040.4.1", "2.16.840.1.101.3.4.3.2"], None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_code_and_oid_leads_back_to_its_own_row() {
        for row in all() {
            for name in [row.name].iter().chain(row.aliases) {
                assert_eq!(by_name(name), Some(row));
            }
            for code in row.tls_codes {
                assert_eq!(by_tls_code(row.purpose, *code), Some(row));
            }
            for oid in row.oids {
                assert_eq!(by_oid(oid), Some(row));
            }
        }
    }

    #[test]
    fn names_ignore_case_and_hyphens() {
        assert_eq!(by_name("x25519-mlkem-768"), Some(&X25519MLKEM768));
        assert_eq!(by_name("ML-KEM-1024"), Some(&MLKEM1024));
        assert_eq!(by_name("ml_dsa_65"), Some(&ML_DSA_65));
        assert_eq!(by_name("ML-DSA"), None);
    }
}
