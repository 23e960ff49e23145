//! Who may talk to the server.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::failure::{Failure, Result};

#[derive(clap::Args)]
#[command(next_help_heading = "Access options")]
pub struct Guard {
    /// Ask clients for this bearer token [default: the variable KILN_API_KEY]
    #[arg(long, value_name = "KEY")]
    pub api_key: Option<String>,
    /// Answer to this host name, beside localhost and IP addresses. It may be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// Let web pages from this origin, such as http://localhost:3000, call. It may be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<HeaderValue>,
}

impl Guard {
    /// A page can point its own name at this machine, but an address is never that page's origin.
    fn knows_host(&self, request: &Request) -> Option<bool> {
        let authority =
            Authority::try_from(request.headers().get(header::HOST)?.as_bytes()).ok()?;
        let host = authority.host();
        let mut names = self
            .allow_host
            .iter()
            .map(String::as_str)
            .chain(["localhost"]);
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        Some(address || names.any(|name| name.eq_ignore_ascii_case(host)))
    }

    fn knows_key(&self, request: &Request) -> bool {
        let given = request.headers().get(header::AUTHORIZATION);
        let given = given.and_then(|value| value.to_str().ok()?.split_once(' '));
        let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        // Hashes are compared in constant time.
        let hash = |key: &str| blake3::hash(key.as_bytes());
        let wanted = self.api_key.as_deref().map(hash);
        wanted.is_none() || wanted == given.map(|(_, key)| hash(key))
    }
}

pub async fn check(
    State(guard): State<Arc<Guard>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let forbidden = |reason| Err(Failure::new(StatusCode::FORBIDDEN, reason));
    if guard.knows_host(&request) != Some(true) {
        return forbidden("the Host header is not allowed (see --allow-host)");
    }
    let origin = request.headers().get(header::ORIGIN).cloned();
    if origin
        .as_ref()
        .is_some_and(|origin| !guard.allow_origin.contains(origin))
    {
        return forbidden("requests from this web page are not allowed (see --allow-origin)");
    }
    let mut response = if origin.is_some() && request.method() == Method::OPTIONS {
        let asked = request
            .headers()
            .get(header::ACCESS_CONTROL_REQUEST_HEADERS)
            .cloned();
        (
            asked.map(|names| [(header::ACCESS_CONTROL_ALLOW_HEADERS, names)]),
            (),
        )
            .into_response()
    } else if request.uri().path() == "/health" || guard.knows_key(&request) {
        next.run(request).await
    } else {
        Failure::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong").into_response()
    };
    let allowed = origin.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin));
    response.headers_mut().extend(allowed);
    Ok(response)
}
