//! Runs the reconciler behind a proxy at which a test can act between two of its requests, or answer one itself.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use braid_testkit::{Daemon, wait_for};
use serde_json::{Value, json};

use crate::scene::{Run, Scene, kubeconfig_for};
use crate::site::API;

pub type Answer = Option<(u16, Value)>;

pub fn refusal(code: u16) -> Answer {
    Some((code, json!({"kind": "Status", "status": "Failure", "code": code, "message": "the test says no"})))
}

/// One pass. `hook` gets each request as `METHOD PATH`, and unless it answers, the request then goes to the server.
pub fn pass(scene: &Scene, mut hook: impl FnMut(&str) -> Answer) -> Run {
    let listener = API.host().enter(|| TcpListener::bind("127.0.0.1:0").unwrap());
    listener.set_nonblocking(true).unwrap();
    let dir = tempfile::tempdir().unwrap();
    let kubeconfig = kubeconfig_for(dir.path(), &format!("http://{}", listener.local_addr().unwrap()));
    let mut program = Daemon::start(scene.command(&kubeconfig, &[]));
    loop {
        match wait_for("a request or the end", || listener.accept().ok().map(Ok).or_else(|| program.exited().map(Err)))
        {
            Ok((client, _)) => drop(serve(client, &mut hook)),
            Err(status) => return Run { code: status.code().unwrap(), log: program.log() },
        }
    }
}

fn serve(mut client: TcpStream, hook: &mut impl FnMut(&str) -> Answer) -> Option<()> {
    let mut reader = BufReader::new(&client);
    let head: Vec<_> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let request = head.first()?.strip_suffix(" HTTP/1.1")?;
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).ok()?;

    let (method, path) = request.split_once(' ')?;
    // The proxy acts as the administrator, and must keep the reconciler out of other tests' namespaces.
    let everywhere = path.starts_with("/apis/whereabouts") && !path.contains("/namespaces/");
    let answer = if everywhere { refusal(403) } else { hook(request) };
    let (code, reply) =
        answer.unwrap_or_else(|| API.request(method, path, serde_json::from_slice(&body).ok().as_ref()));
    let reply = reply.to_string();
    write!(client, "HTTP/1.1 {code} X\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{reply}", reply.len()).ok()
}

/// A pass during which `action` runs once, just before the first request that has all of `words`.
#[track_caller]
pub fn pass_with(scene: &Scene, words: &[&str], action: impl FnOnce()) -> String {
    let mut action = Some(action);
    let Run { code, log } = pass(scene, |request| {
        action.take_if(|_| words.iter().all(|word| request.contains(word))).into_iter().for_each(|action| action());
        None
    });
    assert!(code == 0 && action.is_none(), "the pass failed, or made no request with {words:?}:\n{log}");
    log
}
