//! A cryptographic bill of materials, in CycloneDX 1.6 or 1.7.

use std::collections::{BTreeMap, BTreeSet};

use qshield_crypto::algorithm;
use serde_json::{Value, json};

use super::without_nulls;
use crate::algorithms::{self, RSA_TRANSPORT};
use crate::finding::{ChainLink, FileFinding, Finding, Found, Kind, NetworkFinding, Status, Use};
use crate::inventory::Scan;

/// Each asset once, by its reference, with where it was seen.
#[derive(Default)]
struct Assets(BTreeMap<String, (Value, BTreeSet<Occurrence>)>);

/// A server, or a file and its line.
type Occurrence = (String, Option<usize>);

pub fn cbom(scan: &Scan) -> Value {
    let mut assets = Assets::default();
    let (mut services, mut dependencies) = (Vec::new(), Vec::new());
    for (index, finding) in scan.findings.iter().enumerate() {
        let network = match &finding.found {
            Found::Network(network) => network,
            Found::File(file) => {
                assets.add_file(&finding.key(), file);
                continue;
            }
        };
        let reference = format!("service/{index}");
        let used = assets.add_all(network);
        // An empty list says that it uses nothing. What is unknown stays out of the graph.
        if !used.is_empty() || network.status == Status::Cleartext {
            dependencies.push(json!({ "ref": reference, "dependsOn": used }));
        }
        services.push(service(finding, network, &reference));
    }
    let components = assets.0.into_iter().map(|(reference, (mut component, places))| {
        let occurrences: Vec<Value> =
            places.iter().map(|(place, line)| json!({ "location": place, "line": line })).collect();
        let is_library = component["cryptoProperties"].is_null();
        component["type"] = if is_library { "library" } else { "cryptographic-asset" }.into();
        component["bom-ref"] = reference.into();
        component["evidence"] = json!({ "occurrences": occurrences });
        component
    });
    without_nulls(json!({
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": serial_number(),
        "version": 1,
        "metadata": {
            "timestamp": scan.time,
            "tools": { "components": [{ "type": "application", "name": "qshield", "version": env!("CARGO_PKG_VERSION") }] },
        },
        "components": components.collect::<Vec<_>>(),
        "services": services,
        "dependencies": dependencies,
    }))
}

/// Version 1.7 has types for QUIC and DTLS, and one list in place of the fields that refer to other assets.
pub fn cbom_1_7(scan: &Scan) -> Value {
    const REFERENCES: [(&str, &str); 4] = [
        ("signatureAlgorithmRef", "algorithm"),
        ("subjectPublicKeyRef", "publicKey"),
        ("algorithmRef", "algorithm"),
        ("cryptoRefArray", "algorithm"),
    ];
    let mut document = cbom(scan);
    document["specVersion"] = "1.7".into();
    for component in document["components"].as_array_mut().into_iter().flatten() {
        let name = component["name"].as_str().unwrap_or_default().to_ascii_lowercase();
        let all = component.get_mut("cryptoProperties").and_then(Value::as_object_mut);
        for (field, properties) in all.into_iter().flatten() {
            let Value::Object(properties) = properties else { continue };
            let mut related = Vec::new();
            for (old, kind) in REFERENCES {
                let references = match properties.shift_remove(old) {
                    Some(Value::Array(all)) => all,
                    one => Vec::from_iter(one),
                };
                related.extend(references.iter().map(|one| json!({ "type": kind, "ref": one })));
            }
            if !related.is_empty() {
                properties.insert("relatedCryptographicAssets".to_owned(), related.into());
            }
            let protocol = ["quic", "dtls"].into_iter().find(|kind| name.starts_with(kind));
            if let Some(kind) = protocol.filter(|_| field == "protocolProperties") {
                properties.insert("type".to_owned(), kind.into());
            }
        }
    }
    document
}

fn serial_number() -> Option<String> {
    let mut id = [0; 16];
    aws_lc_rs::rand::fill(&mut id).ok()?;
    // A random UUID has its version and variant in these bits.
    (id[6], id[8]) = (id[6] & 0x0f | 0x40, id[8] & 0x3f | 0x80);
    let groups = [0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hex::encode(&id[group]));
    Some(format!("urn:uuid:{}", groups.join("-")))
}

/// SSL is another type, or its versions 2 and 3 would rank above TLS's 1.3.
fn protocol_properties(version: &str) -> Value {
    let kind = match version.get(..3) {
        Some("TLS") => "tls",
        Some("SSH") => "ssh",
        Some("IKE") => "ike",
        _ => "other",
    };
    let number = version.trim_start_matches(|letter: char| !letter.is_ascii_digit());
    json!({ "type": kind, "version": number })
}

/// Also those with no cryptography, which an inventory must not lose.
fn service(finding: &Finding, network: &NetworkFinding, reference: &str) -> Value {
    let properties = [
        ("protocol", Some(network.full_protocol()).filter(|name| !name.is_empty())),
        ("name", network.host_name().map(str::to_owned)),
        ("status", Some(network.status.name().to_owned())),
        ("authentication", Some(network.authentication.name().to_owned())),
        ("risk", Some(finding.risk.name().to_owned())),
        ("reason", network.reason.clone()),
        ("tenant", finding.tenant.clone()),
    ];
    let properties = properties.into_iter().filter_map(|(name, value)| {
        Some(json!({ "name": format!("qshield:{name}"), "value": value? }))
    });
    json!({ "bom-ref": reference, "name": network.server, "properties": properties.collect::<Vec<_>>() })
}

impl Assets {
    /// Gives the references of all that the endpoint uses or supports.
    fn add_all(&mut self, finding: &NetworkFinding) -> BTreeSet<String> {
        let (place, supported) = (
            &(finding.server.clone(), None),
            finding.supported.as_deref().cloned().unwrap_or_default(),
        );
        let mut used = BTreeSet::new();
        for name in finding.key_exchange.iter().chain(&supported.key_exchanges) {
            used.insert(self.exchange(name, place));
        }
        for name in finding.signature.iter().chain(&supported.signatures) {
            used.insert(self.signature(name, place));
        }
        used.extend(
            finding.chain.iter().map(|link| self.certificate(link, place)).collect::<Vec<_>>(),
        );
        for version in &supported.versions {
            if finding.version.as_ref() != Some(version) {
                used.insert(self.protocol(version, place));
            }
        }
        if let (Some(protocol), Some(version)) = (&finding.protocol, &finding.version) {
            let exchange = finding.key_exchange.as_ref().map(|name| self.exchange(name, place));
            let suites: Vec<Value> =
                finding.cipher.iter().map(|name| json!({ "name": name })).collect();
            let parts = [
                Some(protocol),
                Some(version),
                finding.key_exchange.as_ref(),
                finding.cipher.as_ref(),
            ];
            let reference =
                format!("protocol/{}", parts.map(|part| part.map_or("", String::as_str)).join("/"));
            let (name, mut properties) = match protocol.as_str() {
                "quic" => (format!("QUIC with {version}"), json!({ "type": "other" })),
                _ => (version.clone(), protocol_properties(version)),
            };
            properties["cipherSuites"] = suites.into();
            properties["cryptoRefArray"] = Vec::from_iter(exchange).into();
            let component = json!({ "name": name, "cryptoProperties": { "assetType": "protocol", "protocolProperties": properties } });
            used.insert(self.add(reference, component, place));
        }
        used
    }

    fn add_file(&mut self, key: &str, file: &FileFinding) {
        let place = &(file.path.clone(), file.line);
        let (status, name) = (file.status, file.algorithm.as_deref());
        if let Some(link) = &file.certificate {
            self.certificate(link, place);
            return;
        }
        let algorithm =
            name.filter(|_| file.purpose != Use::Protocol).map(|name| match file.purpose {
                Use::KeyExchange if name == "RSA" => self.algorithm(name, "pke", status, place),
                Use::KeyExchange => self.exchange_with(name, status, place),
                Use::Signature => self.algorithm(name, "signature", status, place),
                Use::Hash => self.algorithm(name, "hash", status, place),
                Use::Cipher if name == "RC4" => {
                    self.algorithm(name, "stream-cipher", status, place)
                }
                Use::Cipher => self.algorithm(name, "block-cipher", status, place),
                _ => self.algorithm(name, "unknown", status, place),
            });
        let material = match (file.kind, name) {
            (Kind::Dependency, _) => {
                let mut parts = file.evidence.split(' ');
                let library = json!({ "name": parts.next(), "version": parts.next() });
                self.add(format!("library/{}", file.evidence), library, place);
                return;
            }
            (Kind::Program | Kind::Vendored, _) => {
                let name = file.path.rsplit('/').next();
                let library = json!({ "name": name, "description": file.evidence });
                self.add(format!("library/{}", key.trim().replace('\n', "/")), library, place);
                return;
            }
            (_, Some(version)) if file.purpose == Use::Protocol => {
                self.protocol(version, place);
                return;
            }
            (Kind::Code | Kind::Setting | Kind::Mechanism, Some(_)) => return,
            // A workload or an ingress names no algorithm, and is no key.
            (_, None) if file.is_in_cluster && file.purpose == Use::Protocol => return,
            (Kind::PrivateKey | Kind::PublicKey | Kind::SecretKey, _) => file.kind.name(),
            (Kind::EncryptedFile, _) => "ciphertext",
            _ => "other",
        };
        let material =
            json!({ "type": material, "size": file.key_bits, "algorithmRef": algorithm });
        let properties = json!({ "assetType": "related-crypto-material", "relatedCryptoMaterialProperties": material });
        let reference = format!("material/{}", key.trim().replace('\n', "/"));
        self.add(
            reference,
            json!({ "name": file.evidence, "cryptoProperties": properties }),
            place,
        );
    }

    fn protocol(&mut self, version: &str, place: &Occurrence) -> String {
        let properties =
            json!({ "assetType": "protocol", "protocolProperties": protocol_properties(version) });
        let component = json!({ "name": version, "cryptoProperties": properties });
        self.add(format!("protocol/{version}"), component, place)
    }

    fn exchange(&mut self, name: &str, place: &Occurrence) -> String {
        self.exchange_with(name, algorithms::exchange_status(name), place)
    }

    fn exchange_with(&mut self, name: &str, status: Status, place: &Occurrence) -> String {
        let primitive = match status {
            _ if name == RSA_TRANSPORT => "pke",
            Status::Classical => "key-agree",
            Status::QuantumSafe if algorithms::is_hybrid(name) => "combiner",
            Status::QuantumSafe => "kem",
            _ => "unknown",
        };
        self.algorithm(name, primitive, status, place)
    }

    fn signature(&mut self, name: &str, place: &Occurrence) -> String {
        self.algorithm(name, "signature", algorithms::signature_status(name), place)
    }

    fn algorithm(
        &mut self,
        name: &str,
        primitive: &str,
        status: Status,
        place: &Occurrence,
    ) -> String {
        let row = algorithm::by_name(name);
        let level = row.map(|row| row.category()).or((status == Status::Classical).then_some(0));
        let properties = json!({
            "assetType": "algorithm",
            "algorithmProperties": { "primitive": primitive, "nistQuantumSecurityLevel": level },
            "oid": row.and_then(|row| row.oid()),
        });
        self.add(
            format!("algorithm/{primitive}/{name}"),
            json!({ "name": name, "cryptoProperties": properties }),
            place,
        )
    }

    fn certificate(&mut self, link: &ChainLink, place: &Occurrence) -> String {
        let material = json!({
            "type": "public-key",
            "size": link.key_bits,
            "algorithmRef": link.key.as_ref().map(|name| match algorithms::exchange_algorithm(name) {
                Some(_) => self.exchange(name, place),
                None => self.signature(name, place),
            }),
        });
        let key = json!({
            "name": format!("The key of {}", link.subject),
            "cryptoProperties": { "assetType": "related-crypto-material", "relatedCryptoMaterialProperties": material },
        });
        let properties = json!({
            "subjectName": link.subject,
            "issuerName": link.issuer,
            "notValidAfter": link.not_after,
            "signatureAlgorithmRef": self.signature(&link.signature, place),
            "subjectPublicKeyRef": self.add(format!("key/{}", link.sha256), key, place),
            "certificateFormat": "X.509",
        });
        let component = json!({
            "name": link.subject,
            "hashes": [{ "alg": "SHA-256", "content": link.sha256 }],
            "cryptoProperties": { "assetType": "certificate", "certificateProperties": properties },
        });
        self.add(format!("certificate/{}", link.sha256), component, place)
    }

    fn add(&mut self, reference: String, component: Value, place: &Occurrence) -> String {
        self.0
            .entry(reference.clone())
            .or_insert((component, BTreeSet::new()))
            .1
            .insert(place.to_owned());
        reference
    }
}
