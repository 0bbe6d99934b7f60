//! The gate's endpoints, one per gateway.
//!
//! An endpoint reads only the headers that its gateway overwrites, because a gateway may forward any other header from
//! the visitor. A request that cannot be evaluated gets a status on which its gateway fails open.

use std::net::IpAddr;

use axum::http::{HeaderName, HeaderValue, Request, StatusCode, header};
use axum::response::{IntoResponse, Response};

use super::PeerAddress;
use crate::clock;
use crate::http::ApiError;
use crate::model::protection::{Access, RejectionReason};
use crate::protect::ProtectionService;
use crate::protection::gate::{GateRequest, Rejection};

static REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");
static ORIGINAL_URI: HeaderName = HeaderName::from_static("x-original-uri");
static ORIGINAL_METHOD: HeaderName = HeaderName::from_static("x-original-method");
static FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
static FORWARDED_URI: HeaderName = HeaderName::from_static("x-forwarded-uri");
static FORWARDED_METHOD: HeaderName = HeaderName::from_static("x-forwarded-method");
static ENVOY_PEER: HeaderName = HeaderName::from_static("x-cachewarden-peer");
static ENVOY_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-cachewarden-forwarded-for");
static VERDICT: HeaderName = HeaderName::from_static("x-cachewarden-verdict");
const ENVOY_PATH_PREFIX: &str = "/gate/envoy";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GateProtocol {
    /// nginx's `auth_request`, which accepts only 2xx, 401 and 403.
    AuthRequest,
    /// The gateway appends its peer to `X-Forwarded-For`, and sends any response except a 2xx to the visitor.
    ForwardAuth,
    /// Envoy's `ext_authz`, which keeps the method, appends the URI to the path, and admits only on 200.
    ExtAuthz,
}

impl GateProtocol {
    pub fn from_path(path: &str) -> Option<Self> {
        match path {
            "/gate" => Some(Self::AuthRequest),
            "/gate/caddy" | "/gate/traefik" | "/gate/haproxy" => Some(Self::ForwardAuth),
            _ => path.starts_with(ENVOY_PATH_PREFIX).then_some(Self::ExtAuthz),
        }
    }

    /// The error names the header that should hold the address of the gateway's peer.
    fn parse_request<'a, B>(self, request: &'a Request<B>, access: &Access) -> Result<GateRequest<'a>, &'static str> {
        let headers = request.headers();
        let get_header = |name| headers.get(name).map(HeaderValue::as_bytes);
        let resolve_visitor = |address: IpAddr, name| {
            access.resolve_visitor(address, headers.get_all(name).iter().map(HeaderValue::as_bytes))
        };
        let (visitor, method, uri) = match self {
            Self::AuthRequest => {
                let address = get_header(&REAL_IP).and_then(Access::parse_address);
                let address = address.ok_or("X-Real-IP is missing or not an address")?;
                (resolve_visitor(address, &FORWARDED_FOR), get_header(&ORIGINAL_METHOD), get_header(&ORIGINAL_URI))
            }
            Self::ForwardAuth => {
                let last_header = headers.get_all(&FORWARDED_FOR).iter().next_back();
                let last_entry = last_header.and_then(|value| value.as_bytes().rsplit(|byte| *byte == b',').next());
                let address = last_entry.and_then(Access::parse_address);
                let address = address.ok_or("X-Forwarded-For is missing or does not end with an address")?;
                (resolve_visitor(address, &FORWARDED_FOR), get_header(&FORWARDED_METHOD), get_header(&FORWARDED_URI))
            }
            Self::ExtAuthz => {
                let address = get_header(&ENVOY_PEER).and_then(Access::parse_address);
                let address = address.ok_or("X-Cachewarden-Peer is missing or not an address")?;
                let target = request.uri().path_and_query();
                let uri = target.and_then(|target| target.as_str().strip_prefix(ENVOY_PATH_PREFIX));
                let method = request.method().as_str().as_bytes();
                (resolve_visitor(address, &ENVOY_FORWARDED_FOR), Some(method), uri.map(str::as_bytes))
            }
        };
        Ok(GateRequest { visitor, method: method.unwrap_or(b"GET"), uri: uri.unwrap_or(b"/") })
    }

    fn get_admission_status(self) -> StatusCode {
        if self == Self::ExtAuthz { StatusCode::OK } else { StatusCode::NO_CONTENT }
    }

    fn build_rejection_response(self, Rejection { reason, retry_after }: Rejection) -> Response {
        let status = match (self, reason) {
            (Self::AuthRequest, _) | (_, RejectionReason::Banned) => StatusCode::FORBIDDEN,
            (_, RejectionReason::UnknownId) => StatusCode::NOT_FOUND,
            // Envoy treats a 5xx as a failure of the gate, and would admit the request.
            (_, RejectionReason::Limited) | (Self::ExtAuthz, RejectionReason::Shed) => StatusCode::TOO_MANY_REQUESTS,
            (Self::ForwardAuth, RejectionReason::Shed) => StatusCode::SERVICE_UNAVAILABLE,
        };
        let mut response = status.into_response();
        let headers = response.headers_mut();
        headers.insert(&VERDICT, HeaderValue::from_static(reason.into()));
        headers.extend(retry_after.map(|seconds| (header::RETRY_AFTER, seconds.into())));
        if self != Self::AuthRequest {
            // The visitor receives this response, and a CDN must not serve it to others.
            headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
        }
        response
    }

    fn build_invalid_response(self, error: &str) -> Response {
        match self {
            Self::AuthRequest => ApiError::bad_request(error).into_response(),
            Self::ForwardAuth | Self::ExtAuthz => ([(&VERDICT, "invalid")], error.to_owned()).into_response(),
        }
    }
}

pub fn handle_gate_request<B>(
    protector: &ProtectionService,
    protocol: GateProtocol,
    PeerAddress(peer): PeerAddress,
    request: &Request<B>,
) -> Response {
    let (snapshot, verdict_counters) = (protector.gate.load_snapshot(), &protector.verdict_counters);
    if !snapshot.access.proxies.covers(peer) {
        protector.record_refused_peer(peer, protocol.parse_request(request, &snapshot.access).err());
        return protocol.build_invalid_response(&format!("{peer} is not in `trusted_proxies`"));
    }
    let request = match protocol.parse_request(request, &snapshot.access) {
        Ok(request) => request,
        Err(error) => {
            protector.record_refused_peer(peer, Some(error));
            return protocol.build_invalid_response(error);
        }
    };
    let Some(rejection) = protector.gate.evaluate_request(clock::now(), &snapshot, &request) else {
        verdict_counters.admitted.inc();
        return protocol.get_admission_status().into_response();
    };
    verdict_counters.get_rejection_counter(rejection.reason).inc();
    protocol.build_rejection_response(rejection)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use prometheus::Registry;
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::GateProtocol::{AuthRequest, ExtAuthz, ForwardAuth};
    use super::*;
    use crate::config::SettingsSources;
    use crate::store::Store;

    fn build_request(path: &str, headers: &[(&str, &str)]) -> Request<()> {
        let builder = headers.iter().fold(Request::put(path), |builder, (name, value)| builder.header(*name, *value));
        builder.body(()).unwrap()
    }

    fn format_parsed_request(path: &str, headers: &[(&str, &str)]) -> Result<String, &'static str> {
        let request = build_request(path, headers);
        let protocol = GateProtocol::from_path(request.uri().path()).unwrap();
        let GateRequest { visitor, method, uri } = protocol.parse_request(&request, &Access::default())?;
        Ok(format!("{visitor} {} {}", method.escape_ascii(), uri.escape_ascii()))
    }

    #[test]
    fn each_endpoint_reads_only_the_headers_of_its_gateway() {
        let headers = [
            ("X-Real-IP", "192.0.2.1"),
            ("X-Original-Method", "POST"),
            ("X-Original-URI", "/nginx"),
            ("X-Forwarded-For", "192.0.2.2"),
            ("X-Forwarded-Method", "HEAD"),
            ("X-Forwarded-Uri", "/forwarded"),
            ("X-Cachewarden-Peer", "192.0.2.3"),
        ];
        for (path, address_header, expected) in [
            ("/gate", "X-Real-IP", "192.0.2.1 POST /nginx"),
            ("/gate/caddy?id=1", "X-Forwarded-For", "192.0.2.2 HEAD /forwarded"),
            ("/gate/traefik", "X-Forwarded-For", "192.0.2.2 HEAD /forwarded"),
            ("/gate/haproxy", "X-Forwarded-For", "192.0.2.2 HEAD /forwarded"),
            ("/gate/envoy/item?id=1", "X-Cachewarden-Peer", "192.0.2.3 PUT /item?id=1"),
        ] {
            assert_eq!(format_parsed_request(path, &headers).unwrap(), expected);
            let other_headers: Vec<_> = headers.into_iter().filter(|(name, _)| *name != address_header).collect();
            assert!(format_parsed_request(path, &other_headers).unwrap_err().starts_with(address_header));
        }
    }

    proptest! {
        #![proptest_config(cachewarden_model::testing::create_seeded_config())]

        #[test]
        fn text_left_of_the_visitor_never_changes_the_visitor(
            forged_text in r"(127\.0\.0\.1|192\.0\.2\.1|unix:|[ -~]|,){0,8}",
            proxy_count in 0..3_usize,
        ) {
            let chain = format!("{forged_text}, 203.0.113.9{}", ", 127.0.0.1".repeat(proxy_count));
            let peer = chain.rsplit(", ").next().unwrap();
            let headers = [
                ("X-Real-IP", peer),
                ("X-Cachewarden-Peer", peer),
                ("X-Forwarded-For", &forged_text),
                ("X-Forwarded-For", &chain),
                ("X-Cachewarden-Forwarded-For", &chain),
            ];
            for path in ["/gate", "/gate/caddy", "/gate/envoy/"] {
                prop_assert!(format_parsed_request(path, &headers).unwrap().starts_with("203.0.113.9 "));
            }
        }
    }

    #[tokio::test]
    async fn compose_network_is_trusted_and_other_peers_fail_open_and_are_listed() {
        let compose_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy/compose");
        let compose: Value =
            serde_saphyr::from_str(&std::fs::read_to_string(compose_directory.join("compose.yml")).unwrap()).unwrap();
        let service = &compose["services"]["cachewarden"];
        let mount = format!("./cachewarden.toml:{}:ro", service["environment"]["CACHEWARDEN_CONFIG"].as_str().unwrap());
        assert!(service["volumes"].as_array().unwrap().contains(&json!(mount)));
        let bridge_address = compose["networks"]["default"]["ipam"]["config"][0]["gateway"].as_str().unwrap();

        let sources = SettingsSources { file: Some(compose_directory.join("cachewarden.toml")), ..Default::default() };
        let state_directory = tempfile::tempdir().unwrap();
        let store = Store::open(state_directory.path()).unwrap();
        let protector = ProtectionService::new(&sources.load().unwrap(), store, &Registry::new()).unwrap();
        let headers = ["X-Real-IP", "X-Forwarded-For", "X-Cachewarden-Peer"].map(|name| (name, "203.0.113.9"));
        let request = build_request("/gate/envoy/", &headers);
        let get_statuses = |peer: &str| {
            let peer = PeerAddress(peer.parse().unwrap());
            [AuthRequest, ForwardAuth, ExtAuthz]
                .map(|protocol| handle_gate_request(&protector, protocol, peer, &request).status().as_u16())
        };
        assert_eq!(get_statuses(bridge_address), [204, 204, 200]);
        assert_eq!(get_statuses("172.17.0.1"), [400, 200, 200]);
        let refused_peers = protector.get_status().refused_peers;
        assert_eq!(
            refused_peers.iter().map(ToString::to_string).collect::<Vec<_>>(),
            ["The gate did not evaluate 3 requests from 172.17.0.1: it is not in `trusted_proxies`."]
        );
        let health_checker = PeerAddress("172.17.0.2".parse().unwrap());
        handle_gate_request(&protector, AuthRequest, health_checker, &build_request("/gate", &[]));
        assert!(protector.get_status().refused_peers[1].reason.starts_with("X-Real-IP is missing"));
    }
}
