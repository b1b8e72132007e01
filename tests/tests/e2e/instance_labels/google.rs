//! Compute Engine, Google's token endpoint and the metadata server, on loopback.
//!
//! Paths, patterns, parameters and fields are those of the discovery document of `compute` v1, revision 20261130. A
//! request that it does not allow is refused and noted.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::{Arc, LazyLock, Mutex, MutexGuard},
};

use axum::{Json, Router};
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use host::Digest;
use http::{HeaderMap, Method, StatusCode, Uri};
use regex::Regex;
use ring::signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
use serde::Deserialize;
use serde_json::{Value, json};
use testbed::Testbed;

pub const ZONE: &str = "projects/my-project/zones/europe-west1-b";
const NAME: &str = "[a-z](?:[-a-z0-9]{0,61}[a-z0-9])?";
const COMMON_PARAMETERS: &str =
    "$.xgafv access_token alt callback fields key oauth_token prettyPrint quotaUser uploadType upload_protocol userIp";
const SCOPES: [&str; 2] = ["https://www.googleapis.com/auth/cloud-platform", "https://www.googleapis.com/auth/compute"];

static PATH: LazyLock<Regex> = LazyLock::new(|| {
    let project =
        format!(r"(?:(?:[-a-z0-9]{{1,63}}\.)*{NAME}:)?(?:[0-9]{{1,19}}|[a-z0-9](?:[-a-z0-9]{{0,61}}[a-z0-9])?)");
    let id = format!("{NAME}|[1-9][0-9]{{0,19}}");
    Regex::new(&format!(
        "^/compute/v1/(projects/{project}/zones/{NAME})/(instances|operations)/({id})(/setLabels|/wait|)$"
    ))
    .unwrap()
});
static LABEL: LazyLock<Regex> = LazyLock::new(|| Regex::new("^[a-z][a-z0-9_-]{0,62}=[a-z0-9_-]{0,63}$").unwrap());
static UUID: LazyLock<Regex> = LazyLock::new(|| Regex::new("^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$").unwrap());

pub type Labels = BTreeMap<String, String>;
type Answer = (u16, Value);

#[derive(Clone)]
pub struct Google {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    /// By name, all in [`ZONE`].
    pub instances: BTreeMap<String, Labels>,
    /// What goes wrong with an instance's next `setLabels`.
    pub faults: BTreeMap<String, Fault>,
    /// Every call whose number is a multiple of this is turned away.
    pub limit_every: Option<usize>,
    /// The service account's, in DER.
    pub public_key: Vec<u8>,
    pub calls: usize,
    pub writes: usize,
    pub violations: Vec<String>,
    /// Where each token came from. Only the last is valid.
    pub tokens: Vec<&'static str>,
    operations: BTreeMap<String, Operation>,
    request_ids: BTreeMap<String, (String, String)>,
    waited_for: BTreeSet<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// Another sets `team` between the read and the write.
    Conflict,
    /// The same, found only when the operation runs.
    LateConflict,
    /// The call is taken, and its answer is lost.
    LostAnswer,
    /// The operation fails. This one lasts.
    Denied,
}

struct Operation {
    instance: String,
    request: SetLabels,
    fault: Option<Fault>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct SetLabels {
    labels: Labels,
    label_fingerprint: String,
}

impl Google {
    pub fn start(testbed: &Testbed) -> Self {
        let listener = testbed.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let google = Self { address: listener.local_addr().unwrap(), state: Arc::default() };
        let served = google.clone();
        let router = Router::new().fallback(async move |method: Method, uri: Uri, headers: HeaderMap, body: String| {
            let mut state = served.state();
            let (code, answer) = state.answer(&method, &uri, &headers, &body).unwrap_or_else(|violation| {
                state.violations.push(format!("{method} {uri}: {violation}"));
                error(400, "invalid")
            });
            (StatusCode::from_u16(code).unwrap(), [("Metadata-Flavor", "Google")], Json(answer))
        });
        testbed.spawn(async move { axum::serve(listener, router).await.unwrap() });
        google
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl State {
    fn answer(&mut self, method: &Method, uri: &Uri, headers: &HeaderMap, body: &str) -> Result<Answer, &'static str> {
        let header = |name: &str| headers.get(name).map(|it| it.to_str().unwrap());
        match (method.as_str(), uri.path()) {
            ("POST", _) if header("content-length").is_none() => return Err("no Content-Length"),
            ("POST", "/token") => return self.check_assertion(body).map(|()| self.token("key")),
            ("GET", "/computeMetadata/v1/instance/service-accounts/default/token") => {
                return (header("metadata-flavor") == Some("Google"))
                    .then(|| self.token("metadata"))
                    .ok_or("no flavor");
            }
            _ => {}
        }
        let (_, [zone, collection, name, verb]) = PATH.captures(uri.path()).ok_or("no such path")?.extract();
        let query = pairs(uri.query().unwrap_or_default());
        let is_known =
            |key: &str| COMMON_PARAMETERS.split(' ').any(|it| it == key) || (key, verb) == ("requestId", "/setLabels");
        require(query.keys().all(|key| is_known(key)), "no such parameter")?;
        self.calls += 1;
        if header("authorization") != Some(&format!("Bearer secret-token-{}", self.tokens.len())) {
            return Ok(error(401, "authError"));
        }
        if self.limit_every.is_some_and(|every| self.calls.is_multiple_of(every)) {
            return Ok([error(403, "rateLimitExceeded"), error(403, "userRateLimitExceeded"), error(429, "")]
                [self.calls % 3]
                .clone());
        }
        match (method.as_str(), collection, verb) {
            (_, "instances", _) if zone != ZONE || !self.instances.contains_key(name) => Ok(error(404, "notFound")),
            ("GET", "instances", "") => {
                let labels = &self.instances[name];
                let mut instance =
                    json!({"name": name, "fingerprint": "b3RoZXI=", "labelFingerprint": fingerprint(labels)});
                instance
                    .as_object_mut()
                    .unwrap()
                    .extend((!labels.is_empty()).then(|| ("labels".into(), json!(labels))));
                let is_asked = |key: &String| query.get("fields").is_none_or(|it| it.split(',').any(|it| it == key));
                instance.as_object_mut().unwrap().retain(|key, _| is_asked(key));
                Ok((200, instance))
            }
            ("POST", "instances", "/setLabels") if header("content-type") == Some("application/json") => {
                self.set_labels(name, query.get("requestId"), body)
            }
            ("POST", "operations", "/wait") if body.is_empty() => Ok(self.wait(name)),
            _ => Err("no such method"),
        }
    }

    fn set_labels(&mut self, name: &str, id: Option<&String>, body: &str) -> Result<Answer, &'static str> {
        let request: SetLabels = serde_json::from_str(body).map_err(|_| "no InstancesSetLabelsRequest")?;
        require(request.labels.iter().all(|(key, value)| LABEL.is_match(&format!("{key}={value}"))), "a bad label")?;
        require(request.labels.len() <= 64, "too many labels")?;
        require(id.is_none_or(|id| UUID.is_match(id)), "no UUID")?;
        if let Some((earlier, operation)) = id.and_then(|id| self.request_ids.get(id)) {
            return require(earlier == body, "an id for two bodies").map(|()| progress(operation, "RUNNING"));
        }
        self.writes += 1;
        let fault = self.faults.get(name).copied();
        self.faults.retain(|key, fault| key != name || *fault == Fault::Denied);
        let labels = self.instances.get_mut(name).unwrap();
        labels.extend((fault == Some(Fault::Conflict)).then(rival));
        if request.label_fingerprint != fingerprint(labels) {
            return Ok(error(412, "conditionNotMet"));
        }
        let operation = format!("operation-{}", self.writes);
        self.request_ids.extend(id.map(|id| (id.clone(), (body.to_owned(), operation.clone()))));
        self.operations.insert(operation.clone(), Operation { instance: name.into(), request, fault });
        Ok(if fault == Some(Fault::LostAnswer) { error(503, "backendError") } else { progress(&operation, "PENDING") })
    }

    /// An operation runs only once it has been waited for twice, so a client that does not wait changes nothing.
    fn wait(&mut self, name: &str) -> Answer {
        if self.waited_for.insert(name.into()) {
            return progress(name, "RUNNING");
        }
        let Some(Operation { instance, request, fault }) = self.operations.remove(name) else {
            return error(404, "notFound");
        };
        let labels = self.instances.get_mut(&instance).unwrap();
        labels.extend((fault == Some(Fault::LateConflict)).then(rival));
        let (code, reason) = match fault {
            Some(Fault::Denied) => (403, "FORBIDDEN"),
            _ if request.label_fingerprint != fingerprint(labels) => (412, "CONDITION_NOT_MET"),
            _ => {
                *labels = request.labels;
                return progress(name, "DONE");
            }
        };
        let errors = json!({"errors": [{"code": reason, "message": reason}]});
        (200, json!({"name": name, "status": "DONE", "httpErrorStatusCode": code, "error": errors}))
    }

    fn token(&mut self, origin: &'static str) -> Answer {
        self.tokens.push(origin);
        (
            200,
            json!({"access_token": format!("secret-token-{}", self.tokens.len()), "expires_in": 3599, "token_type": "Bearer"}),
        )
    }

    fn check_assertion(&self, body: &str) -> Result<(), &'static str> {
        let form = pairs(body);
        require(form["grant_type"] == "urn:ietf:params:oauth:grant-type:jwt-bearer", "a bad grant")?;
        let (signed, signature) = form["assertion"].rsplit_once('.').ok_or("no JWT")?;
        let decode = |part: &str| BASE64_URL_SAFE_NO_PAD.decode(part).unwrap_or_default();
        let key = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, &self.public_key);
        require(key.verify(signed.as_bytes(), &decode(signature)).is_ok(), "a bad signature")?;
        let parts: Vec<Value> = signed.split('.').map(|part| serde_json::from_slice(&decode(part)).unwrap()).collect();
        let (claims, now) = (&parts[1], jiff::Timestamp::now().as_second());
        require(parts[0] == json!({"alg": "RS256", "typ": "JWT", "kid": "key-1"}), "a bad header")?;
        require(
            claims["iss"] == "labeler@example.com" && SCOPES.iter().any(|it| claims["scope"] == *it),
            "bad claims",
        )?;
        let is_current =
            claims["iat"].as_i64() <= Some(now) && (Some(now)..=Some(now + 3600)).contains(&claims["exp"].as_i64());
        require(is_current && claims["aud"] == "https://oauth2.googleapis.com/token", "a bad time or audience")
    }
}

fn rival() -> (String, String) {
    ("team".into(), "rival".into())
}

fn require(holds: bool, otherwise: &'static str) -> Result<(), &'static str> {
    holds.then_some(()).ok_or(otherwise)
}

fn pairs(query: &str) -> BTreeMap<String, String> {
    reqwest::Url::parse(&format!("x:?{query}")).unwrap().query_pairs().into_owned().collect()
}

fn fingerprint(labels: &Labels) -> String {
    BASE64_STANDARD.encode(format!("{:.8}", Digest::of(format!("{labels:?}"))))
}

fn progress(name: &str, status: &str) -> Answer {
    (200, json!({"kind": "compute#operation", "name": name, "status": status}))
}

fn error(code: u16, reason: &str) -> Answer {
    (code, json!({"error": {"code": code, "message": reason, "errors": [{"domain": "global", "reason": reason}]}}))
}
