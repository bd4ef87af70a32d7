//! What a warm cache, a ticket and a reference may and may not do.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use qshield_crypto::algorithm::{ED25519, ML_DSA_44, X25519};
use qshield_crypto::{Algorithm, SigningKey};
use qshield_pki::{Authority, CertifiedKey, Claims, NodeId, PublicKey, Subject, TrustStore, Usage};
use rustls::pki_types::CertificateDer;
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, ClientConnection, RootCertStore};
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

use super::credentials::Presentable;
use crate::references::{reference_to, referred_to};
use crate::{
    Client, ClientAuth, ClientSettings, Error, Failure, Hello, Policy, Server, ServerSettings,
    Session, TlsStream, stream,
};

const HOUR: Duration = Duration::from_hours(1);
const NODE: [u8; 12] = [7; 12];

struct Pki {
    root: Authority,
    issuer: Authority,
}

/// What one end has, to be changed before it is built.
#[derive(Clone)]
struct End {
    policy: Policy,
    trust: TrustStore,
    credential: Option<CertifiedKey>,
    resumption: bool,
    allow: &'static str,
    server_name: &'static str,
}

struct Visit {
    at_server: Result<Session, Error>,
    at_client: Result<Session, Error>,
    /// How many whole certificates rustls has, at the server and at the client.
    copies: [usize; 2],
}

fn lasting(time: Duration) -> Range<SystemTime> {
    SystemTime::now() - HOUR..SystemTime::now() + time
}

impl Pki {
    fn new(issuer_lasts: Duration) -> Self {
        let root = Authority::new(None, &ML_DSA_44, "Root", 1, lasting(HOUR)).unwrap();
        let issuer = Authority::new(Some(&root), &ML_DSA_44, "Issuer", 0, lasting(issuer_lasts));
        Self { issuer: issuer.unwrap(), root }
    }

    fn end(&self, name: &str, algorithm: &'static Algorithm, lasts: Duration) -> End {
        let key = SigningKey::generate_for(algorithm).unwrap();
        let (names, usages) = (vec![name.parse().unwrap()], Usage::BOTH.into());
        let subject = Subject { names, usages, claims: Claims::default() };
        let public = PublicKey::of(key.public_key()).unwrap();
        let leaf =
            self.issuer.certify_node(Some(NodeId::new(NODE)), &public, &subject, lasting(lasts));
        let chain = vec![leaf.unwrap(), self.issuer.certificate().clone()];
        End {
            policy: Policy::default(),
            trust: TrustStore::of("test", [self.root.certificate().clone()]),
            credential: Some(CertifiedKey::pair(chain, "c".as_ref(), key, "k".as_ref()).unwrap()),
            resumption: true,
            allow: "*",
            server_name: "server.test",
        }
    }

    fn ends(&self) -> [End; 2] {
        ["server.test", "client.test"].map(|name| self.end(name, &ML_DSA_44, HOUR))
    }
}

impl End {
    fn server(&self) -> Server {
        self.server_that_requires(true)
    }

    fn server_that_requires(&self, required: bool) -> Server {
        let (trust, allow) = (self.trust.clone().into(), vec![self.allow.parse().unwrap()]);
        let settings = ServerSettings {
            policy: self.policy.clone().into(),
            credentials: self.credential.iter().cloned().collect(),
            client_auth: Some(ClientAuth { trust, allow, required }),
            resumption: self.resumption,
            alpn: Vec::new(),
        };
        Server::new(settings, &mut Vec::new()).unwrap()
    }

    fn client(&self) -> Client {
        let settings = ClientSettings {
            policy: self.policy.clone().into(),
            trust: self.trust.clone().into(),
            server_name: self.server_name.try_into().unwrap(),
            credentials: self.credential.iter().cloned().collect(),
            resumption: self.resumption,
            alpn: Vec::new(),
            follows_fleet: false,
        };
        Client::new(settings, &mut Vec::new()).unwrap()
    }

    fn chain(&self) -> Vec<CertificateDer<'static>> {
        self.credential.iter().flat_map(CertifiedKey::chain).map(|one| one.der().clone()).collect()
    }
}

async fn accept(
    server: &Server,
    io: tokio::io::DuplexStream,
) -> Result<TlsStream<tokio::io::DuplexStream>, Error> {
    let mut stream = server.accept(Hello::read(io, &[]).await?).await?;
    stream.write_all(b"!").await?;
    Ok(stream)
}

async fn visit(server: &Server, client: &Client) -> Visit {
    let (near, far) = duplex(1 << 20);
    let connect = async {
        let mut stream = client.connect(near).await?;
        stream.read_u8().await?;
        Ok(stream)
    };
    let ends = <[_; 2]>::from(tokio::join!(accept(server, far), connect));
    let copies = ends.each_ref().map(|end| {
        let chain = end.iter().flat_map(|stream| stream.connection().peer_certificates()).flatten();
        chain.filter(|one| referred_to(one).is_none()).count()
    });
    let [at_server, at_client] = ends.map(|end| end.map(|stream| stream.session().clone()));
    Visit { at_server, at_client, copies }
}

/// Until the ends know each other, and the client has a ticket if it keeps any.
async fn warm_up(server: &Server, client: &Client) -> Visit {
    for _ in 0..19 {
        visit(server, client).await.at_client.unwrap();
    }
    visit(server, client).await
}

/// A plain rustls client that shows these entries, and signs with `signer`'s key.
async fn show(
    server: &Server,
    chain: Vec<CertificateDer<'static>>,
    signer: &End,
) -> Result<Session, Error> {
    let presentable = Presentable::new(signer.credential.clone().unwrap());
    let key = presentable.for_peer_that_lists([].into_iter()).key.clone();
    let shown = SingleCertAndKey::from(rustls::sign::CertifiedKey::new(chain, key));
    let config =
        ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(RootCertStore { roots: signer.trust.anchors().to_vec() })
            .with_client_cert_resolver(Arc::new(shown));
    let connection = ClientConnection::new(config.into(), "server.test".try_into().unwrap());
    let (mut near, far) = duplex(1 << 20);
    let connect = async move {
        let no_turn = |_: &_| None::<std::future::Ready<()>>;
        let connection = Box::new(connection.unwrap().into());
        let (mut connection, _) =
            stream::handshake(&mut near, connection, Default::default(), no_turn).await.unwrap();
        std::future::poll_fn(|cx| stream::poll_send(&mut near, &mut connection, cx)).await.unwrap();
        let _ = near.read_u8().await;
    };
    tokio::join!(accept(server, far), connect).0.map(|stream| stream.session().clone())
}

#[tokio::test]
async fn ends_that_have_met_keep_no_copy_but_of_a_full_handshakes_client_leaf() {
    for (resumption, copies) in [(true, [0, 0]), (false, [1, 0])] {
        let [server, client] = Pki::new(HOUR).ends();
        let (server, client) = (server.server(), End { resumption, ..client }.client());
        assert_eq!(visit(&server, &client).await.copies, [2, 2]);
        let last = warm_up(&server, &client).await;
        assert_eq!(last.copies, copies);
        for (session, peer) in [(last.at_server, "client.test"), (last.at_client, "server.test")] {
            let session = session.unwrap();
            assert_eq!((session.resumed, session.algorithms().count() > 6), (resumption, true));
            assert_eq!(session.peer.unwrap().identity, peer);
        }
    }
}

#[tokio::test]
async fn new_settings_refuse_a_cached_chain_at_either_end() {
    type Change = fn(&mut End);
    let changes: [(&str, Change); 4] = [
        ("revoked", |end| {
            let removed = [(NodeId::new(NODE).prefixes()[0], SystemTime::now())];
            end.trust = end.trust.clone().without(removed.into());
        }),
        // A root with the same name, and another key.
        ("signature", |end| end.trust = Pki::new(HOUR).ends()[0].trust.clone()),
        ("", |end| end.policy.signatures.retain(|one| one.is_quantum_safe())),
        ("other.test|allow list", |end| {
            (end.allow, end.server_name) = ("other.test", "other.test")
        }),
    ];
    for (reasons, change) in changes {
        for (resumption, is_at_server) in
            [(true, true), (true, false), (false, true), (false, false)]
        {
            let pki = Pki::new(HOUR);
            let [server_key, client_key] =
                if is_at_server { [&ML_DSA_44, &ED25519] } else { [&ED25519, &ML_DSA_44] };
            let mut server = pki.end("server.test", server_key, HOUR);
            let mut client = End { resumption, ..pki.end("client.test", client_key, HOUR) };
            let before = (server.server(), client.client());
            assert_eq!(warm_up(&before.0, &before.1).await.at_server.unwrap().resumed, resumption);

            change(if is_at_server { &mut server } else { &mut client });
            let after =
                visit(&server.server(), &client.client().for_one_server(Some(&before.1))).await;
            assert!(after.at_server.is_err() && after.at_client.is_err(), "{reasons}");
            let refusal = if is_at_server { after.at_server } else { after.at_client };
            let refusal = refusal.unwrap_err().to_string();
            assert!(reasons.split('|').any(|one| refusal.contains(one)), "{refusal}");
        }
    }
}

#[tokio::test]
async fn a_cached_chain_is_refused_once_its_leaf_or_its_ca_expires() {
    let (soon, mut pairs) = (Duration::from_secs(4), Vec::new());
    for [issuer, server, client] in [[soon, HOUR, HOUR], [HOUR, soon, HOUR], [HOUR, HOUR, soon]] {
        for resumption in [true, false] {
            let pki = Pki::new(issuer);
            let server = pki.end("server.test", &ED25519, server).server();
            let client = End { resumption, ..pki.end("client.test", &ED25519, client) }.client();
            visit(&server, &client).await.at_client.unwrap();
            pairs.push((server, client));
        }
    }
    tokio::time::sleep(soon + Duration::from_secs(1)).await;
    for (server, client) in pairs {
        let refusal = visit(&server, &client).await.at_server.unwrap_err().to_string();
        assert!(refusal.contains("expired"), "{refusal}");
    }
}

#[tokio::test]
async fn a_cached_chain_admits_only_its_own_key_and_its_own_bytes() {
    let pki = Pki::new(HOUR);
    let ([server, client], [_, other]) = (pki.ends(), pki.ends());
    let server = server.server();
    warm_up(&server, &client.client()).await;
    let ([leaf, issuer], credential) =
        (client.chain().try_into().unwrap(), client.credential.as_ref().unwrap());
    let [to_leaf, to_issuer] = [0, 1].map(|at| reference_to(credential.fingerprints()[at]));
    let to_chain =
        reference_to(qshield_pki::Fingerprint::of_list(credential.fingerprints().iter().copied()));
    for second in [&issuer, &to_issuer] {
        let chain = || vec![leaf.clone(), second.clone()];
        assert_eq!(
            show(&server, chain(), &client).await.unwrap().peer.unwrap().identity,
            "client.test"
        );
        assert_eq!(show(&server, chain(), &other).await.unwrap_err().failure, Failure::Certificate);
    }

    // The cache completes no chain, and only what the server listed can be referred to.
    let mut refused =
        vec![vec![leaf.clone()], vec![to_leaf, issuer.clone()], vec![to_chain], vec![to_issuer]];
    let padded = |count| [client.chain(), vec![vec![0].into(); count]].concat();
    assert!(show(&server, padded(30), &client).await.is_ok());
    refused.push(padded(31));
    for which in [0, 1] {
        let length = client.chain()[which].len();
        refused.extend((0..length).step_by(211).chain([length - 1]).map(|at| {
            let mut chain = Vec::from_iter(client.chain().iter().map(|one| one.to_vec()));
            chain[which][at] ^= 1;
            chain.into_iter().map(Into::into).collect()
        }));
    }
    for (index, chain) in refused.into_iter().enumerate() {
        assert!(show(&server, chain, &client).await.is_err(), "{index}");
    }
}

#[tokio::test]
async fn tickets_outlast_only_a_reload_that_changes_nothing_that_they_depend_on() {
    type Change = fn(&Pki, &mut [End; 2]);
    let changes: [(bool, Change); 7] = [
        (true, |_, _| {}),
        (true, |_, [server, _]| server.allow = "client.test"),
        (true, |_, ends| {
            let removed = [(NodeId::new([8; 12]).prefixes()[0], SystemTime::now())];
            ends.iter_mut().for_each(|end| end.trust = end.trust.clone().without(removed.into()));
        }),
        (false, |pki, [server, _]| *server = pki.ends()[0].clone()),
        (false, |pki, [_, client]| *client = pki.ends()[1].clone()),
        (false, |_, [server, _]| server.policy.key_exchange.reverse()),
        (false, |_, [server, _]| {
            server.trust = TrustStore::union(vec![
                server.trust.clone(),
                Pki::new(HOUR).ends()[0].trust.clone(),
            ]);
        }),
    ];
    for (index, (resumes, change)) in changes.into_iter().enumerate() {
        let pki = Pki::new(HOUR);
        let mut ends = pki.ends();
        let before = (ends[0].server(), ends[1].client());
        warm_up(&before.0, &before.1).await;
        change(&pki, &mut ends);
        let after =
            visit(&ends[0].server(), &ends[1].client().for_one_server(Some(&before.1))).await;
        assert_eq!(after.at_client.unwrap().resumed, resumes, "{index}");
    }
}

#[tokio::test]
async fn a_session_that_began_with_a_classical_key_exchange_resumes_under_no_other() {
    let [mut server, mut client] = Pki::new(HOUR).ends();
    client.policy = Policy::named("compatible").unwrap();
    let hybrid = server.server();
    server.policy = Policy { key_exchange: vec![&X25519], ..client.policy.clone() };
    let (classical, client) = (server.server(), client.client());
    assert!(warm_up(&classical, &client).await.at_server.unwrap().resumed);
    assert!(!visit(&hybrid, &client).await.at_server.unwrap().resumed);
}

#[tokio::test]
async fn a_ticket_with_no_chain_is_no_use_where_one_is_required() {
    let [server, client] = Pki::new(HOUR).ends();
    let (lenient, anonymous) =
        (server.server_that_requires(false), End { credential: None, ..client }.client());
    let session = warm_up(&lenient, &anonymous).await.at_server.unwrap();
    assert!(session.resumed && session.peer.is_none());
    assert!(visit(&server.server(), &anonymous).await.at_server.is_err());
}

#[tokio::test]
async fn a_client_lists_no_certificates_for_a_while_after_handshakes_fail_or_stall() {
    let [server, client] = Pki::new(HOUR).ends();
    let (server, client) = (server.server(), End { resumption: false, ..client }.client());
    for (stalls, copies) in [(0, 0), (2, 0), (2, 0), (3, 2)] {
        warm_up(&server, &client).await;
        for _ in 0..stalls {
            let (near, _far) = duplex(1 << 20);
            assert!(tokio::time::timeout(Duration::ZERO, client.connect(near)).await.is_err());
        }
        assert_eq!(warm_up(&server, &client).await.copies[1], copies, "{stalls}");
    }
}
