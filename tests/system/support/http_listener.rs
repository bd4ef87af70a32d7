//! An HTTP listener on our CA's certificates, in front of one of the Python services.

use serde_json::Value;

use crate::peers::python::Service;
use crate::support::ca::{presenting, sandbox_with_ca};
use crate::support::{Gateway, Sandbox};

pub struct HttpListener {
    pub gateway: Gateway,
    _service: Service,
    pub sandbox: Sandbox,
}

impl HttpListener {
    /// `ca_flags` go to `ca init`. A submitter may use `/v1/TENANT/` and the gRPC service `Jobs`,
    /// and if it is a legacy client, only `legacy_path`.
    pub fn start(service: &str, ca_flags: &str, policy: &str, legacy_path: Option<&str>) -> Self {
        let sandbox = sandbox_with_ca(ca_flags);
        let service = Service::start(&sandbox, service);
        sandbox.json("token rotate token.keys");
        let mut settings = format!(
            r#"
            [[serve]]
            listen = "127.0.0.1:0"
            protocol = "http"
            to = "{}"
            policy = "{policy}"
            cert = "server.crt"
            key = "server.key"
            client_ca = "ca/root.crt"
            crl = "ca/crl.pem"
            tokens = {{ keys = "token.keys", audience = "jobs" }}
            "#,
            service.address
        );
        let strict = [("/v1/{tenant}/**", false), ("/Jobs/*", false)];
        for (path, legacy) in strict.into_iter().chain(legacy_path.map(|path| (path, true))) {
            settings += &format!(
                "[[serve.rule]]\nroles = 'submitter'\nmethods = '*'\npaths = '{path}'\nlegacy = {legacy}\n"
            );
        }
        sandbox.write("gateway.toml", settings);
        Self { gateway: sandbox.start("run gateway.toml"), _service: service, sandbox }
    }

    pub fn host(&self) -> String {
        format!("localhost:{}", self.gateway.address().port())
    }

    /// For the sandbox's `client`.
    pub fn token(&self) -> String {
        let fetch =
            format!("token fetch {} --ca ca/root.crt {}", self.host(), presenting("client"));
        self.sandbox.json(&fetch)["access_token"].as_str().unwrap().to_owned()
    }

    /// Starts a `qshield connect` that leads here.
    pub fn tunnel(&self, flags: &str) -> Gateway {
        let trust = "--server-name localhost --ca ca/root.crt --policy post-quantum";
        self.sandbox.connect(&format!("--to {} {trust} {flags}", self.gateway.address()))
    }

    /// Waits for the access log's line on a request for this path, counting from 0.
    #[track_caller]
    pub fn request(&self, index: usize, path: &str) -> Value {
        self.gateway.json_line(index, &format!("\"path\":\"{path}\""))
    }
}
