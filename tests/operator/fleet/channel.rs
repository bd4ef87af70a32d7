//! Either end of the control channel, in the hands of a test.

use std::net::SocketAddr;
use std::sync::Arc;

use qshield_pki::{Certificate, CertifiedKey, TrustStore};
use qshield_tls::{Client, ClientSettings, Hello, Policy, Server, ServerSettings, TlsStream};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};

use crate::support::client::CONTROL_CA;
use crate::support::{Fleet, PATIENCE, Sandbox, eventually};

pub const CONTROL_PLANE: &str = "control.qshield.internal";
const ALPN: &str = "qshield-node/1";

pub struct Channel {
    pub stream: TlsStream<TcpStream>,
    runtime: Arc<Runtime>,
}

/// Listens where the control plane did.
pub struct Impostor {
    listener: TcpListener,
    server: Server,
    runtime: Arc<Runtime>,
}

pub fn credential(sandbox: &Sandbox, file: &str) -> CertifiedKey {
    CertifiedKey::load(&sandbox.path(file), &sandbox.path(file)).unwrap()
}

/// The newest revision in a node's home, as it is sent.
pub fn stored_directive(sandbox: &Sandbox, node: &str) -> Value {
    let read = |slot| {
        let text = sandbox.read(&format!("{node}/node/revision.{slot}"));
        serde_json::from_str::<Value>(text.lines().nth(1).unwrap()).unwrap()
    };
    let rank =
        |one: &Value| (one["position"]["revision"].as_u64(), one["position"]["step"] == "require");
    [0, 1].map(read).into_iter().max_by_key(rank).unwrap()
}

/// A revision at its last step, under the revision key in this home.
pub fn signed_directive(fleet: &Fleet, home: &str, body: &Value) -> Value {
    let key =
        qshield_pki::load_key(&fleet.sandbox.path(&format!("{home}/control/keys/revision.key")))
            .unwrap();
    let text = body.to_string();
    let signature = qshield_fleet::base64::encode(
        &key.sign_with_context(text.as_bytes(), b"qshield revision").unwrap(),
    );
    json!({ "position": { "revision": body["number"], "step": "require" }, "signed": { "body": text, "signature": signature } })
}

fn runtime() -> Arc<Runtime> {
    Builder::new_current_thread().enable_all().build().unwrap().into()
}

fn policy() -> Arc<Policy> {
    Policy::named("post-quantum").unwrap().into()
}

impl Channel {
    /// Shows the certificate in this file, if any.
    pub fn to(fleet: &Fleet, identity: Option<&str>) -> Self {
        let roots = Certificate::load_all(&fleet.sandbox.path(CONTROL_CA));
        let settings = ClientSettings {
            policy: policy(),
            trust: TrustStore::of("test", roots.unwrap()).into(),
            server_name: CONTROL_PLANE.try_into().unwrap(),
            credentials: identity.iter().map(|file| credential(&fleet.sandbox, file)).collect(),
            resumption: false,
            alpn: vec![ALPN.to_owned()],
            follows_fleet: false,
        };
        let (client, runtime) = (Client::new(settings, &mut Vec::new()).unwrap(), runtime());
        let dial = async { client.connect(TcpStream::connect(fleet.address).await.unwrap()).await };
        Self { stream: runtime.block_on(dial).unwrap(), runtime }
    }

    pub fn send(&mut self, message: &Value) {
        let text = message.to_string();
        self.send_bytes(
            &[&u32::try_from(text.len()).unwrap().to_be_bytes(), text.as_bytes()].concat(),
        );
    }

    pub fn send_bytes(&mut self, bytes: &[u8]) {
        let send = async { self.stream.write_all(bytes).await.and(self.stream.flush().await) };
        self.runtime.block_on(send).unwrap();
    }

    /// Null once the other end has closed.
    pub fn receive(&mut self) -> Value {
        let read = async {
            let mut message = vec![0; self.stream.read_u32().await.ok()? as usize];
            self.stream.read_exact(&mut message).await.ok()?;
            serde_json::from_slice(&message).ok()
        };
        self.runtime
            .block_on(async { tokio::time::timeout(PATIENCE, read).await })
            .unwrap()
            .unwrap_or_default()
    }

    /// The contents of the next message of this kind.
    #[track_caller]
    pub fn receive_a(&mut self, kind: &str) -> Value {
        loop {
            let message = self.receive();
            assert!(!message.is_null(), "closed before any {kind}");
            if let Some(contents) = message.get(kind) {
                return contents.clone();
            }
        }
    }

    /// Why the control plane refuses this, which it must.
    #[track_caller]
    pub fn refusal_of(mut self, request: &Value) -> String {
        self.send(request);
        let answer = self.receive();
        answer["refused"]
            .as_str()
            .unwrap_or_else(|| panic!("not refused: {answer:.200}"))
            .to_owned()
    }
}

impl Impostor {
    pub fn at(address: SocketAddr, credential: CertifiedKey) -> Self {
        let (runtime, alpn) = (runtime(), vec![ALPN.to_owned()]);
        let settings = ServerSettings {
            policy: policy(),
            credentials: vec![credential],
            client_auth: None,
            resumption: false,
            alpn,
        };
        // Another test's child has the last listener from its fork until its exec.
        let mut listener = None;
        eventually("the address is free", || {
            listener = runtime.block_on(TcpListener::bind(address)).ok();
            listener.is_some()
        });
        Self {
            listener: listener.unwrap(),
            server: Server::new(settings, &mut Vec::new()).unwrap(),
            runtime,
        }
    }

    pub fn accept(&self) -> Result<Channel, qshield_tls::Error> {
        let accept = async {
            let (socket, _) =
                tokio::time::timeout(PATIENCE, self.listener.accept()).await.unwrap()?;
            self.server.accept(Hello::read(socket, &[]).await?).await
        };
        Ok(Channel { stream: self.runtime.block_on(accept)?, runtime: self.runtime.clone() })
    }
}
