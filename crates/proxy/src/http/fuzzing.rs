//! For the targets in fuzz/.

use std::sync::Arc;

use hyper::{Method, Request, Response};

use super::headers;
use crate::auth::forwarded_for::ForwardedFor;
use crate::config::http::rule::{self, Admits, Prefix, Rule};
use crate::config::http::{ambiguity, path};
use crate::config::settings::IpNet;
use crate::upstream::interim::{InterimSink, InterimWatch};

struct OnlyInterim;

impl InterimSink for OnlyInterim {
    fn receive(&self, interim: Response<()>) {
        assert!(interim.status().is_informational() && interim.status() != 101);
    }
}

pub(crate) fn interim_responses(bytes: &[u8]) {
    let sink: Arc<dyn InterimSink> = Arc::new(OnlyInterim);
    bytes.chunks(11).try_fold(InterimWatch::new(Arc::downgrade(&sink)), InterimWatch::after);
}

pub(crate) fn request(request: Request<()>) {
    let (mut head, ()) = request.into_parts();
    if let Ok(authority) = path::authority(&head.uri, &head.headers)
        && let Ok(host) = path::host(&authority)
    {
        assert!(!host.is_empty() && !host.contains(['/', '@', ' ', '%']));
    }
    for segment in path::segments(head.uri.path()).unwrap_or_default() {
        assert!(segment != "." && segment != ".." && !segment.contains(['/', '\\', '\0']));
    }
    let (path, rules) = (head.uri.path(), [Rule::for_everything(Admits::Anyone)]);
    let prefixes = Vec::from_iter("/a".parse::<Prefix>());
    let decided = ambiguity::decide(path, prefixes.iter(), |path, extent| {
        rule::decide(&rules, None, false, &Method::GET, path, extent)
    });
    if let Ok(decided) = decided {
        assert_eq!(decided.path_route.is_some(), path == "/a" || path.starts_with("/a/"));
    }
    let hops = head.headers.get_all(&headers::FORWARDED_FOR).iter();
    ForwardedFor::read([10, 0, 0, 1].into(), hops, &[IpNet::default()]);
    let _ = (headers::upgrade(&head, &[]), headers::is_grpc(&head.headers));
    let fields = &mut head.headers;
    let _ = (headers::check_framing(fields), headers::take_token(fields));
    headers::join_cookies(fields);
    headers::remove_hop_by_hop(fields);
    headers::remove_reserved(fields);
    // As CGI names them.
    let mut names = fields.keys().map(|name| name.as_str().replace(['-', '.'], "_"));
    assert!(!names.any(|name| name.starts_with("x_qshield_")));
}
