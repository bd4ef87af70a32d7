//! Where the kubelet asks the sidecar for a probe.

use std::sync::Arc;
use std::time::Duration;

use hyper::header::USER_AGENT;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use qshield_net::{accept, http1};
use tokio::net::{TcpListener, TcpStream};

use super::Probes;
use super::run::BadStatus;

const MAX_CONNECTIONS: usize = 1024;
const HEAD_TIMEOUT: Duration = Duration::from_secs(5);

/// It never returns.
pub async fn serve(listener: TcpListener, probes: Probes) {
    let probes = Arc::new(probes);
    let handle = |socket, _| answer(socket, probes.clone());
    accept::serve_evicting(|| listener.accept(), MAX_CONNECTIONS, handle).await;
}

async fn answer(socket: TcpStream, probes: Arc<Probes>) -> Option<()> {
    let pod = socket.local_addr().ok()?.ip().to_canonical();
    let service = service_fn(|request: Request<_>| {
        let (probe, agent) =
            (probes.get(request.uri().path()), request.headers().get(USER_AGENT).cloned());
        async move {
            let (status, text) = match probe {
                None => (StatusCode::NOT_FOUND, "there is no such probe".to_owned()),
                Some(probe) => match probe.run(pod, agent).await {
                    Ok(()) => (StatusCode::OK, "ok".to_owned()),
                    // The kubelet takes any answer to a hook for a success, so it gets none.
                    Err(why) if probe.is_hook && !why.is::<BadStatus>() => return Err(why),
                    Err(why) => {
                        (StatusCode::SERVICE_UNAVAILABLE, format!("port {}: {why:#}", probe.port))
                    }
                },
            };
            let mut response = Response::new(text + "\n");
            *response.status_mut() = status;
            Ok(response)
        }
    });
    let mut server = http1::server();
    server.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).keep_alive(false);
    server.serve_connection(TokioIo::new(socket), service).await.ok()
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use hyper::header::LOCATION;
    use serde_json::{Value, json};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::super::rewrite;
    use super::*;

    async fn listen() -> (SocketAddr, TcpListener) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        (listener.local_addr().unwrap(), listener)
    }

    /// It redirects to the query if there is one, and otherwise has only `/a/ok`.
    async fn program() -> SocketAddr {
        let (address, listener) = listen().await;
        let service = service_fn(|request: Request<_>| {
            let response = match request.uri().query() {
                Some(next) => Response::builder().status(302).header(LOCATION, next),
                None if request.uri() == "/a/ok" => Response::builder(),
                None => Response::builder().status(404),
            };
            std::future::ready(response.body(String::new()))
        });
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let _ = http1::serve_once(socket, service).await;
            }
        });
        address
    }

    /// The status that the kubelet gets for a container's one probe or hook.
    async fn status(mut container: Value) -> Option<String> {
        let (mut probes, (address, listener)) = (Probes::new(), listen().await);
        rewrite(&mut container, 30, &mut probes).unwrap();
        let request = format!("GET {} HTTP/1.1\r\n\r\n", probes.keys().next().unwrap());
        tokio::spawn(serve(listener, probes));
        let (mut stream, mut answer) = (TcpStream::connect(address).await.unwrap(), String::new());
        stream.write_all(request.as_bytes()).await.unwrap();
        stream.read_to_string(&mut answer).await.unwrap();
        answer.split(' ').nth(1).map(str::to_owned)
    }

    #[tokio::test]
    async fn a_redirect_is_followed_unless_it_leaves_the_pod() {
        let (port, other) = (program().await.port(), program().await);
        for (location, expected) in [
            ("ok".to_owned(), "200"),
            ("missing".to_owned(), "503"),
            (format!("http://{other}/a/ok"), "200"),
            (format!("//{other}/missing"), "503"),
            (format!("https://{other}/a/ok"), "503"),
            ("http://elsewhere.invalid/missing".to_owned(), "200"),
        ] {
            let action = json!({ "port": port, "path": format!("/a/?{location}") });
            let container = json!({ "livenessProbe": { "httpGet": action, "timeoutSeconds": 60 } });
            assert_eq!(status(container).await.unwrap(), expected, "{location}");
        }
    }

    /// The status that the kubelet gets if the program gives this answer, and the request that the program got.
    async fn exchange(mut action: Value, answer: String) -> (String, String) {
        let (address, listener) = listen().await;
        action["port"] = address.port().into();
        let program = async {
            let (mut socket, mut request) = (listener.accept().await.unwrap().0, Vec::new());
            while !request.ends_with(b"\r\n\r\n") {
                request.push(socket.read_u8().await.unwrap());
            }
            let _ = socket.write_all(answer.as_bytes()).await;
            String::from_utf8(request).unwrap()
        };
        let container = json!({ "livenessProbe": { "httpGet": action, "timeoutSeconds": 60 } });
        let (status, request) = tokio::join!(status(container), program);
        (status.unwrap(), request)
    }

    #[tokio::test]
    async fn a_request_is_the_kubelets_and_only_10_kib_of_its_answer_must_arrive() {
        let cut_at = |bytes| {
            format!("HTTP/1.1 200 OK\r\nContent-Length: 20000\r\n\r\n{}", "a".repeat(bytes))
        };
        let headers =
            ["Accept", "User-Agent", "Host"].map(|name| json!({ "name": name, "value": "" }));
        let action = json!({ "path": "http://localhost:1/ready?full#top", "httpHeaders": headers });
        let (status, request) = exchange(action, cut_at(10_241)).await;
        assert!(
            request.starts_with("GET /ready?full HTTP/1.1") && request.contains("host: 127.0.0.1:"),
            "{request}"
        );
        assert!(!request.contains("accept") && !request.contains("user-agent"), "{request}");
        assert_eq!([status, exchange(json!({}), cut_at(10_000)).await.0], ["200", "503"]);
    }

    #[tokio::test]
    async fn a_hook_gets_an_answer_only_if_the_program_gave_one() {
        let hook = |port| json!({ "lifecycle": { "postStart": { "httpGet": { "port": port } } } });
        assert_eq!(status(hook(program().await.port())).await.unwrap(), "503");
        let (address, listener) = listen().await;
        tokio::spawn(async move { drop(listener.accept().await) });
        assert_eq!(status(hook(address.port())).await, None);

        let mut probes = Probes::new();
        rewrite(&mut hook(80), 30, &mut probes).unwrap();
        assert_eq!(probes.values().next().unwrap().timeout_seconds, None);
    }
}
