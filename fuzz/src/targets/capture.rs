//! A pcap or pcapng file.

use qshield_discover::passive::Captures;

pub fn run(file: &[u8]) {
    let mut captures = Captures::new(&[]);
    let _ = captures.read("capture", file);
    crate::assess(captures.finish());
}
