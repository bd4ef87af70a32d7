//! For the targets in fuzz/.

use hyper::Request;

use super::headers;
use crate::config::http_path;

pub(crate) fn request(request: Request<()>) {
    let (mut head, ()) = request.into_parts();
    if let Ok(authority) = http_path::authority(&head.uri, &head.headers)
        && let Ok(host) = http_path::host(&authority)
    {
        assert!(!host.is_empty() && !host.contains(['/', '@', ' ', '%']));
    }
    for segment in http_path::segments(head.uri.path()).unwrap_or_default() {
        assert!(segment != "." && segment != ".." && !segment.contains(['/', '\\', '\0']));
    }
    let fields = &mut head.headers;
    let _ = (headers::is_websocket(fields), headers::is_grpc(fields));
    let _ = (headers::check_framing(fields), headers::take_token(fields));
    headers::join_cookies(fields);
    headers::remove_hop_by_hop(fields);
    headers::remove_reserved(fields);
    // As CGI names them.
    let mut names = fields.keys().map(|name| name.as_str().replace(['-', '.'], "_"));
    assert!(!names.any(|name| name.starts_with("x_qshield_")));
}
