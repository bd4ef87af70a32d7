//! An HTTP request's head and body, to a gateway, a link and the QKD simulator.

use hyper::Request;

use crate::{block_on, first_line, parts};

pub fn run(input: &[u8]) {
    let [head, body] = parts(input);
    let (line, fields) = first_line(head);
    let (method, uri) = line.split_once(' ').unwrap_or_default();
    let mut request = Request::builder().method(method).uri(uri);
    // hyper takes no more.
    for field in fields.split(|byte| *byte == b'\n').take(100) {
        let mut halves = field.splitn(2, |byte| *byte == b':');
        if let (Some(name), Some(value)) = (halves.next(), halves.next()) {
            request = request.header(name, value.trim_ascii());
        }
    }
    if let Ok(request) = request.body(()) {
        qshield_qkd::fuzzing::call(&request, body);
        qshield_proxy::fuzzing::request(request);
    }
    block_on(qshield_proxy::fuzzing::link_notice(body));
}
