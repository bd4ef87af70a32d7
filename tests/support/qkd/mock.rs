//! Two key managers with an endless stock, which answer as a test tells them to.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use base64ct::{Base64, Encoding};
use qshield_crypto::algorithm::ECDSA_P256;
use qshield_pki::{Authority, CertifiedKey, TrustStore, Usage, random};
use qshield_tls::{ClientAuth, Hello, Policy, Server, ServerSettings};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;

use super::Site;
use crate::support::Sandbox;

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Call {
    Status,
    Draw,
    Redeem,
}

#[derive(Clone, Default)]
pub enum Reply {
    #[default]
    Honest,
    /// A key that the other end doesn't get.
    WrongKey,
    /// The first key that was drawn, whatever its ID.
    RepeatedKey,
    /// Honest, but only after [`Mock::release`].
    Held,
    /// This status and body.
    Http(u16, String),
    /// These bytes in place of HTTP.
    Raw(Vec<u8>),
}

/// Each mock has its own keys, and stops when dropped.
pub struct Mock {
    pub a: Site,
    pub b: Site,
    state: Arc<Mutex<State>>,
    releases: Arc<Semaphore>,
    runtime: Option<Runtime>,
}

#[derive(Default)]
struct State {
    next: HashMap<Call, VecDeque<Reply>>,
    usual: HashMap<Call, Reply>,
    /// With each one's path and query.
    requests: Vec<(Call, String)>,
    /// In base64. A key's ID is its place here.
    keys: Vec<String>,
    redeemed: Vec<usize>,
}

impl Mock {
    /// `saes` are the IDs of the applications at `a` and `b`.
    pub fn start(sandbox: &Sandbox, saes: [&str; 2]) -> Self {
        Self::showing(sandbox, saes, None)
    }

    /// With this certificate, if one is given, in place of one from its own CA.
    pub fn showing(sandbox: &Sandbox, saes: [&str; 2], own: Option<CertifiedKey>) -> Self {
        let hour = Duration::from_hours(1);
        let validity = || SystemTime::now() - hour..SystemTime::now() + hour;
        let root = Authority::root(&ECDSA_P256, "Mock QKD CA", validity()).unwrap();
        let issue = |name: &str, usage| root.issue(&[name.parse().unwrap()], usage, validity());
        let trust = Arc::new(TrustStore::of("the mock's CA", [root.certificate().clone()]));
        let settings = ServerSettings {
            policy: Arc::new(Policy::named("compatible").unwrap()),
            credentials: vec![own.unwrap_or_else(|| issue("127.0.0.1", Usage::Server).unwrap())],
            client_auth: Some(ClientAuth { trust, allow: Vec::new(), required: true }),
            resumption: false,
            alpn: Vec::new(),
        };
        let server = Arc::new(Server::new(settings, &mut Vec::new()).unwrap());
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let (state, releases) = (Arc::<Mutex<State>>::default(), Arc::new(Semaphore::new(0)));

        let [a, b] = [0, 1].map(|index| {
            let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
            listener.set_nonblocking(true).unwrap();
            let address = listener.local_addr().unwrap();
            let shared = (server.clone(), state.clone(), releases.clone());
            runtime.spawn(async move {
                let listener = TcpListener::from_std(listener).unwrap();
                while let Ok((socket, _)) = listener.accept().await {
                    let (server, state, releases) = shared.clone();
                    tokio::spawn(async move { converse(socket, &server, &state, &releases).await });
                }
            });
            let [ca, cert] = ["crt", "pem"].map(|end| format!("mock-{}.{end}", address.port()));
            sandbox.write(&ca, root.credential().chain_pem().unwrap());
            sandbox.write(&cert, issue(saes[index], Usage::Client).unwrap().to_pem().unwrap());
            Site { address, ca, cert, peer: saes[1 - index].parse().unwrap() }
        });
        Self { a, b, state, releases, runtime: Some(runtime) }
    }

    /// Queues a reply for one such call, at either site.
    pub fn once(&self, call: Call, reply: Reply) {
        self.state.lock().unwrap().next.entry(call).or_default().push_back(reply);
    }

    /// Sets the reply for when none is queued.
    pub fn always(&self, call: Call, reply: Reply) {
        self.state.lock().unwrap().usual.insert(call, reply);
    }

    /// Lets one held reply go.
    pub fn release(&self) {
        self.releases.add_permits(1);
    }

    /// The path and query of each such call so far, answered or not.
    pub fn requests(&self, call: Call) -> Vec<String> {
        let state = self.state.lock().unwrap();
        state.requests.iter().filter(|one| one.0 == call).map(|one| one.1.clone()).collect()
    }

    pub fn drawn(&self) -> usize {
        self.keys().len()
    }

    pub fn redeemed(&self) -> usize {
        self.state.lock().unwrap().redeemed.len()
    }

    /// Those drawn, in base64.
    pub fn keys(&self) -> Vec<String> {
        self.state.lock().unwrap().keys.clone()
    }
}

impl Drop for Mock {
    /// A plain drop would panic in an async test.
    fn drop(&mut self) {
        self.runtime.take().unwrap().shutdown_background();
    }
}

async fn converse(
    socket: TcpStream,
    server: &Server,
    state: &Mutex<State>,
    releases: &Semaphore,
) -> Option<()> {
    socket.set_nodelay(true).ok()?;
    let mut stream = server.accept(Hello::read(socket, &[]).await.ok()?).await.ok()?;
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(stream.read_u8().await.ok()?);
    }
    let target = str::from_utf8(&head).unwrap().split(' ').nth(1).unwrap();
    let (call, reply) = state.lock().unwrap().receive(target);
    if let Reply::Held = reply {
        releases.acquire().await.unwrap().forget();
    }
    let answer = state.lock().unwrap().answer(call, reply, target);
    stream.write_all(&answer).await.ok()?;
    stream.shutdown().await.ok()
}

impl State {
    fn receive(&mut self, target: &str) -> (Call, Reply) {
        let call = match target.split('?').next().unwrap().rsplit('/').next().unwrap() {
            "status" => Call::Status,
            "enc_keys" => Call::Draw,
            "dec_keys" => Call::Redeem,
            other => panic!("the standard has no {other}"),
        };
        self.requests.push((call, target.to_owned()));
        let queued = self.next.entry(call).or_default().pop_front();
        (call, queued.unwrap_or_else(|| self.usual.entry(call).or_default().clone()))
    }

    fn answer(&mut self, call: Call, reply: Reply, target: &str) -> Vec<u8> {
        let fresh = || Base64::encode_string(&random::<32>().unwrap());
        let index = match (&reply, call) {
            (Reply::Raw(bytes), _) => return bytes.clone(),
            (Reply::Http(code, body), _) => return http(*code, body),
            (_, Call::Status) => {
                return http(200, r#"{"key_size":256,"stored_key_count":50,"max_key_count":99}"#);
            }
            (_, Call::Draw) => {
                let repeated = matches!(reply, Reply::RepeatedKey).then(|| self.keys[0].clone());
                self.keys.push(repeated.unwrap_or_else(fresh));
                self.keys.len() - 1
            }
            (_, Call::Redeem) => {
                let is_owed = |index: &usize| !self.redeemed.contains(index);
                let named = (0..self.keys.len()).find(|index| target.ends_with(&id(*index)));
                let Some(index) = named.filter(is_owed) else {
                    let message = "one or more keys specified are not found on KME";
                    return http(400, &json!({ "message": message }).to_string());
                };
                self.redeemed.push(index);
                index
            }
        };
        let key = match reply {
            Reply::WrongKey => fresh(),
            Reply::RepeatedKey => self.keys[0].clone(),
            _ => self.keys[index].clone(),
        };
        http(200, &json!({ "keys": [{ "key_ID": id(index), "key": key }] }).to_string())
    }
}

fn id(index: usize) -> String {
    format!("00000000-0000-4000-8000-{index:012x}")
}

fn http(code: u16, body: &str) -> Vec<u8> {
    format!("HTTP/1.1 {code} -\r\nContent-Length: {}\r\n\r\n{body}", body.len()).into()
}
