//! PKCS#11 tokens: kryoptic, which has ML-DSA and SLH-DSA, and SoftHSM.

use std::path::PathBuf;

use super::{Process, bin_folder};
use crate::support::Sandbox;

pub const PIN: &str = "471108150";
pub const SOFTHSM: &str = "/usr/lib/softhsm/libsofthsm2.so";

/// It has the label `hsm`, and its PIN is in the sandbox's file `pin`.
pub struct Token {
    pub module: PathBuf,
    pin_file: PathBuf,
}

impl Token {
    pub fn kryoptic(sandbox: &mut Sandbox) -> Self {
        let database = sandbox.path("token.sql");
        sandbox.write(
            "token.conf",
            format!("[[slots]]\nslot = 1\ndbtype = 'sqlite'\ndbargs = '{}'\n", database.display()),
        );
        sandbox.environment.push(("KRYOPTIC_CONF", sandbox.path("token.conf").into()));
        Self::initialised(sandbox, bin_folder().with_file_name("kryoptic/libkryoptic_pkcs11.so"))
    }

    pub fn softhsm(sandbox: &mut Sandbox) -> Self {
        std::fs::create_dir(sandbox.path("tokens")).unwrap();
        sandbox.write(
            "softhsm.conf",
            format!("directories.tokendir = {}\n", sandbox.path("tokens").display()),
        );
        sandbox.environment.push(("SOFTHSM2_CONF", sandbox.path("softhsm.conf").into()));
        Self::initialised(sandbox, SOFTHSM.into())
    }

    fn initialised(sandbox: &Sandbox, module: PathBuf) -> Self {
        sandbox.write("pin", format!("{PIN}\n"));
        let token = Self { module, pin_file: sandbox.path("pin") };
        token.tool(sandbox, "--slot-index 0 --init-token --label hsm --so-pin 12345678");
        token.tool(sandbox, &format!("--token-label hsm --login --login-type so --so-pin 12345678 --init-pin --new-pin {PIN}"));
        token
    }

    /// The same token through `slow_token.c`.
    pub fn slowed(&self, sandbox: &mut Sandbox) -> Self {
        sandbox.write("slow.c", include_str!("slow_token.c"));
        Process::run(sandbox.command("cc", "-shared -fPIC -o slow.so slow.c -ldl"))
            .assert_success();
        sandbox.environment.push(("SLOW_TOKEN_MODULE", self.module.clone().into()));
        self.through(sandbox.path("slow.so"))
    }

    pub fn through(&self, module: impl Into<PathBuf>) -> Self {
        Self { module: module.into(), pin_file: self.pin_file.clone() }
    }

    pub fn uri(&self, label: &str) -> String {
        let object = if label.is_empty() { String::new() } else { format!(";object={label}") };
        format!(
            "pkcs11:token=hsm{object}?module-path={}&pin-source=file:{}",
            self.module.display(),
            self.pin_file.display()
        )
    }

    /// Runs OpenSC's tool as the token's user.
    pub fn as_user(&self, sandbox: &Sandbox, arguments: &str) -> String {
        self.tool(sandbox, &format!("--token-label hsm --login --pin {PIN} {arguments}"))
    }

    /// The token says of this many private keys that it made them and never let them out, and has no others.
    #[track_caller]
    pub fn assert_keeps(&self, sandbox: &Sandbox, count: usize) {
        let listed = self.as_user(sandbox, "--list-objects --type privkey");
        let counts =
            ["Private Key Object", "sensitive, always sensitive, never extractable, local"]
                .map(|text| listed.matches(text).count());
        assert_eq!(counts, [count; 2], "{listed}");
    }

    fn tool(&self, sandbox: &Sandbox, arguments: &str) -> String {
        let mut command = sandbox
            .command("pkcs11-tool", &format!("--module {} {arguments}", self.module.display()));
        // The tool would otherwise load the system's OpenSSL, which is too old for kryoptic.
        command.env("LD_LIBRARY_PATH", self.module.with_file_name("lib"));
        Process::run(command).assert_success().output.clone()
    }
}
