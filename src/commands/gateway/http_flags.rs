//! The flags of `serve --protocol http`. Rules, limits, tokens and routes by path need a file.

use std::num::NonZeroU16;

use clap::Args;
use qshield_net::address::ListenAddress;
use qshield_proxy::settings::{
    self, Forwarding, Header, HeaderEdits, HeaderName, HeaderValue, Http, IpNet, RedirectFrom,
    Switched, UpstreamHttp,
};

#[derive(Args)]
#[command(next_help_heading = "With --protocol http")]
pub(crate) struct HttpFlags {
    /// Also listen here in cleartext, such as on 0.0.0.0:80, and redirect to HTTPS
    #[arg(long, value_name = "ADDR")]
    redirect_from: Option<ListenAddress>,
    /// The port that redirects name [default: that of --listen]
    #[arg(long, value_name = "PORT", value_parser = settings::check_port)]
    redirect_port: Option<NonZeroU16>,
    /// Believe X-Forwarded-For from these proxies
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = qshield_base::network::parse)]
    trusted_proxy: Vec<IpNet>,
    /// Set a header on every request
    #[arg(long, value_name = "NAME: VALUE", value_parser = settings::header_to_set)]
    set_request_header: Vec<Header>,
    /// Remove a header from every request
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = settings::header_to_remove)]
    remove_request_header: Vec<HeaderName>,
    /// Set a header on every response, such as 'Strict-Transport-Security: max-age=31536000'
    #[arg(long, value_name = "NAME: VALUE", value_parser = settings::header_to_set)]
    set_response_header: Vec<Header>,
    /// Remove a header from every response
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = settings::header_to_remove)]
    remove_response_header: Vec<HeaderName>,
    /// Let requests upgrade to this protocol, beside WebSocket
    #[arg(long, value_name = "PROTOCOL", value_delimiter = ',', value_parser = settings::upgrade_protocol)]
    allow_upgrade: Vec<HeaderValue>,
    /// The version of HTTP toward the service [default: auto, which is 2 for gRPC and 1.1 for the rest]
    #[arg(long, value_name = "auto|1.1|2")]
    upstream_http: Option<UpstreamHttp>,
    /// Reuse a connection after a request with a body; only for a service that always reads the body
    #[arg(long)]
    reuse_after_body: bool,
    /// Time allowed for the service's response to start [default: 60s]
    #[arg(long, value_name = "TIME|off")]
    response_timeout: Option<Switched>,
}

impl HttpFlags {
    pub(crate) fn settings(self) -> (Http, RedirectFrom) {
        let forwarding = Forwarding {
            upstream_http: self.upstream_http,
            reuse_after_body: self.reuse_after_body.then_some(true),
            response_timeout: self.response_timeout,
            allow_upgrade: self.allow_upgrade,
            request_headers: HeaderEdits::new(self.set_request_header, self.remove_request_header),
            response_headers: HeaderEdits::new(
                self.set_response_header,
                self.remove_response_header,
            ),
        };
        let redirect = RedirectFrom { listen: self.redirect_from, port: self.redirect_port };
        (Http::without_rules(self.trusted_proxy, forwarding), redirect)
    }
}
