//! For the targets in fuzz/.

use hyper::Request;

use super::notice::Notice;
use crate::io::link_request::{LinkRequest, reason_in};

pub(crate) async fn notice(bytes: &[u8]) {
    if let Ok(notice) = Notice::read(&mut &*bytes).await {
        assert!(bytes.starts_with(&notice.encode()));
    }
}

pub(crate) fn request(request: &Request<()>) {
    reason_in(request.headers());
    if let Ok(request) = LinkRequest::decode(request) {
        assert_eq!(LinkRequest::decode(&request.encode()).ok(), Some(request));
    }
}
