//! The admin listener: health and metrics.

use std::sync::Arc;

use hyper::StatusCode;
use qshield_net::accept::{self, Limit};

use super::one_shot::{self, TEXT};
use crate::io::listen::ListenSocket;
use crate::state::context::GatewayContext;

const MAX_CONNECTIONS: usize = 64;
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(crate) async fn serve(listener: Arc<ListenSocket>, shared: Arc<GatewayContext>) {
    let handle = |(socket, _)| {
        let (shared, tracked) = (shared.clone(), shared.admin_requests.track());
        async move {
            let _tracked = tracked;
            one_shot::answer_once(socket, |request| respond(request.uri().path(), &shared)).await
        }
    };
    accept::serve(|| listener.accept(), Limit::Close(MAX_CONNECTIONS), handle).await
}

fn respond(path: &str, shared: &GatewayContext) -> (StatusCode, &'static str, String) {
    match path {
        "/healthz" if *shared.stopping.borrow() => {
            (StatusCode::SERVICE_UNAVAILABLE, TEXT, "draining\n".to_owned())
        }
        "/healthz" => (StatusCode::OK, TEXT, "ok\n".to_owned()),
        "/metrics" => {
            (StatusCode::OK, OPEN_METRICS, shared.metrics.render(shared.access_log.dropped()))
        }
        "/node" if let Some(node_status) = &*shared.node_status.lock() => {
            (StatusCode::OK, "application/json", node_status.to_json())
        }
        _ => (
            StatusCode::NOT_FOUND,
            TEXT,
            "try /healthz, /metrics or, in a fleet, /node\n".to_owned(),
        ),
    }
}
