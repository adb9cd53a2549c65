//! What travels over the daemon's socket. It is upstream's protocol, so either shim works with either daemon.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use braid_cni::{Call, CniResult, Code, Error, Result, Version, json};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use crate::search_paths::SearchPaths;
use crate::selection::Request;

pub(crate) const SOCKET: &str = "multus.sock";
/// A config at its limit, in base64, with room for the environment.
pub(crate) const MAX_BODY: usize = json::MAX_INPUT / 3 * 4 + (256 << 10);
/// A client that accepts this gets failures as CNI error objects, and not as upstream's plain text.
pub(crate) const JSON: &str = "application/json";

/// Among the variables, how long the call may still take. Upstream's daemon ignores it.
const TIME_LEFT: &str = "BRAID_TIME_LEFT_MS";

/// A request on the socket.
pub(crate) struct ReceivedCall {
    pub(crate) call: Call,
    /// What `/delegate` asks of its interface.
    pub(crate) request: Request,
    /// Upstream's shim sends its `PATH` too.
    pub(crate) paths: SearchPaths,
    pub(crate) time_left: Option<Duration>,
}

#[derive(Deserialize)]
struct Body {
    #[serde(default, alias = "Env")]
    env: BTreeMap<String, String>,
    #[serde(default, alias = "Config")]
    config: String,
    #[serde(default, rename = "interfaceAttributes")]
    attributes: Option<Box<RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Attributes {
    ips: Vec<String>,
    mac: String,
    cni_args: json::Object,
}

pub(crate) fn encode_call(call: &Call, path: Option<&str>, time_left: Duration) -> String {
    let cni_path: Vec<_> = call.path.iter().map(|dir| dir.to_string_lossy()).collect();
    let env = json!({
        "CNI_COMMAND": call.verb.as_str(),
        "CNI_CONTAINERID": call.container_id,
        "CNI_NETNS": call.netns,
        "CNI_IFNAME": call.ifname,
        "CNI_ARGS": call.raw_args,
        "CNI_PATH": cni_path.join(":"),
        "PATH": path.unwrap_or_default(),
        TIME_LEFT: time_left.as_millis().to_string(),
    });
    json!({"env": env, "config": BASE64.encode(&call.stdin)}).to_string()
}

pub(crate) fn decode_call(body: &[u8]) -> Result<ReceivedCall> {
    let unreadable = |cause: &dyn std::fmt::Display| Error::new(Code::DECODING, format!("invalid request: {cause}"));
    let Body { env, config, attributes } = serde_json::from_slice(body).map_err(|error| unreadable(&error))?;
    let stdin = BASE64.decode(config).map_err(|_| unreadable(&"\"config\" is not base64"))?;
    let variable = |name: &str| {
        let fallback = [("CNI_IFNAME", "eth0"), ("CNI_PATH", "/opt/cni/bin")].into_iter().find(|(key, _)| *key == name);
        env.get(name).filter(|value| !value.is_empty()).cloned().or(fallback.map(|(_, value)| value.to_owned()))
    };
    let attributes =
        json::parse(attributes.as_deref().map_or("null", RawValue::get).as_bytes(), "interfaceAttributes")?;
    let Attributes { ips, mac, cni_args } = json::decode_at(&attributes, "interfaceAttributes")?;
    let request = Request { ips, mac, cni_args, ..Request::default() };
    request.validate()?;
    let call = Call::new(variable, stdin)?;
    let paths = SearchPaths { cni_path: call.path.clone(), path: variable("PATH") };
    let time_left = variable(TIME_LEFT).and_then(|text| text.parse().ok()).map(Duration::from_millis);
    Ok(ReceivedCall { call, request, paths, time_left })
}

pub(crate) fn encode_result(result: Option<&CniResult>) -> Result<String> {
    result.map_or(Ok(String::new()), |result| Ok(json!({"Result": result.to_json(Version::LATEST)?}).to_string()))
}

pub(crate) fn decode_result(body: &[u8]) -> Result<CniResult> {
    let reply = json::parse(body, "the daemon's reply")?;
    let result = reply.as_object().and_then(|reply| json::get(reply, "Result"));
    let result = result.ok_or_else(|| Error::new(Code::DECODING, "the daemon's reply has no result"))?;
    CniResult::from_json(result, Version::LATEST, "Result")
}

pub(crate) fn decode_error(body: &[u8]) -> Error {
    serde_json::from_slice(body).unwrap_or_else(|_| {
        // Upstream's daemon puts the cause at the end of a long text, which the message's limit would cut off.
        let text = String::from_utf8_lossy(body);
        let surplus = text.trim().chars().count().saturating_sub(280);
        Error::other(text.trim().chars().skip(surplus).collect::<String>())
    })
}
