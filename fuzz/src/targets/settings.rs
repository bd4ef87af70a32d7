//! The TOML files that people write, and the values of flags.

use std::fmt::Display;
use std::str::FromStr;

use qshield_base::{toml_file, units};
use qshield_discover::files::Rules;
use qshield_discover::hosts;
use qshield_findings::Sites;
use qshield_proxy::{fuzzing, settings};
use qshield_tls::PolicySource;

use crate::{first_line, parts, saved};

pub fn run(input: &[u8]) {
    match first_line(input) {
        ("gateway", text) => fuzzing::configuration(&saved("gateway.toml", text)),
        ("policy", text) => drop(PolicySource::File(saved("policy.toml", text)).load()),
        ("sites", text) => drop(Sites::read(&saved("sites.toml", text))),
        ("rules", text) => drop(Rules::load(&[saved("rules.toml", text)])),
        ("token-keys", rest) => {
            let [keys, token] = parts(rest);
            fuzzing::token(&saved("keys", keys), &String::from_utf8_lossy(token));
        }
        ("database", url) => qshield_control::fuzzing::database_url(&String::from_utf8_lossy(url)),
        ("flag", text) => flag(&String::from_utf8_lossy(text)),
        _ => {}
    }
}

fn flag(text: &str) {
    reads_back::<qshield_net::address::ListenAddress>(text);
    reads_back::<qshield_net::address::UpstreamAddress>(text);
    reads_back::<qshield_fleet::Address>(text);
    reads_back::<qshield_qkd::ManagerUrl>(text);
    reads_back::<qshield_qkd::SaeId>(text);
    reads_back::<qshield_kubernetes::Workload>(text);
    reads_back::<settings::CrlSource>(text);
    reads_back::<qshield_pki::SubjectName>(text);
    reads_back::<qshield_pki::Serial>(text);
    reads_back::<qshield_acme::server::PermittedName>(text);
    reads_back::<qshield_pki::Label>(text);
    reads_back::<qshield_crypto::KeyId>(text);
    macro_rules! parse {
        ($($kind:ty),*) => { $(let _ = text.parse::<$kind>();)* };
    }
    parse!(hosts::Target, hosts::Ports, qshield_discover::logs::Field, qshield_findings::Years);
    parse!(settings::InitialWindow, settings::Mss, settings::QkdPeer, settings::Switched);
    parse!(qshield_plan::Suite, qshield_pki::NodeId, qshield_fleet::Token, PolicySource);
    parse!(
        qshield_bench::Chain,
        qshield_bench::Subject,
        qshield_bench::paths::EmulatedPath,
        qshield_tls::AllowedName
    );
    let _ = (toml_file::duration(text), qshield_fleet::label(text));
    for unit in [
        units::bits_per_second,
        units::hertz,
        units::bytes,
        units::per_second,
        units::share,
        units::ratio,
    ] {
        assert!(unit(text).ok().is_none_or(|value| value.is_finite() && value >= 0.0));
    }
}

fn reads_back<T: Display + FromStr>(text: &str) {
    if let Ok(printed) = text.parse::<T>().map(|value| value.to_string()) {
        assert_eq!(printed.parse::<T>().ok().map(|again| again.to_string()), Some(printed));
    }
}
