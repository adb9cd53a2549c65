//! Calling a CNI plugin as a runtime would.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output};
use std::sync::Barrier;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::{Host, Sandbox, braid_dir};

/// A call that can be made again and again, with any verb.
#[derive(Clone)]
pub struct Cni {
    host: Host,
    plugin: String,
    config: String,
    path: Vec<PathBuf>,
    environment: BTreeMap<String, String>,
}

/// The error object that a plugin printed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CniError {
    pub code: u64,
    pub msg: String,
}

/// How a call ended.
#[derive(Debug)]
pub struct Outcome {
    /// The result, which is `null` if nothing was printed, or the error.
    pub answer: Result<Value, CniError>,
    pub stderr: String,
    /// From the plugin's start to its end.
    pub took: Duration,
}

impl Cni {
    /// A call for interface `net1` of `sandbox`, as the pod `default/NAME` with UID `uid-NAME`, to Braid's plugin of the
    /// config's `type`.
    pub fn new(sandbox: &Sandbox, config: &Value) -> Self {
        let name = &sandbox.name;
        let args = format!(
            "IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME={name};K8S_POD_INFRA_CONTAINER_ID={name};\
             K8S_POD_UID=uid-{name}"
        );
        let call = Self::on(&sandbox.host, config).env("CNI_CONTAINERID", name).env("CNI_NETNS", &sandbox.netns());
        call.ifname("net1").args(&args)
    }

    /// A call with no container, for GC and STATUS.
    pub fn on(host: &Host, config: &Value) -> Self {
        let plugin = config["type"].as_str().unwrap_or_default().to_owned();
        let path = vec![braid_dir().to_owned()];
        Self { host: host.clone(), plugin, config: config.to_string(), path, environment: BTreeMap::new() }
    }

    /// Runs this plugin, by name or by absolute path, instead of the config's `type`.
    #[must_use]
    pub fn plugin(mut self, plugin: impl AsRef<Path>) -> Self {
        self.plugin = plugin.as_ref().to_string_lossy().into_owned();
        self
    }

    /// Sets `CNI_PATH`, on which the plugin itself is also found.
    #[must_use]
    pub fn path(mut self, dirs: &[&Path]) -> Self {
        self.path = dirs.iter().map(PathBuf::from).collect();
        self
    }

    /// Replaces stdin with any text.
    #[must_use]
    pub fn stdin(mut self, text: impl ToString) -> Self {
        self.config = text.to_string();
        self
    }

    /// Sets one top-level key of the config, such as `prevResult`.
    #[must_use]
    pub fn with(self, key: &str, value: impl Into<Value>) -> Self {
        let mut config: Value = serde_json::from_str(&self.config).expect("the config is JSON");
        config[key] = value.into();
        self.stdin(config)
    }

    /// Sets `CNI_IFNAME`.
    #[must_use]
    pub fn ifname(self, name: &str) -> Self {
        self.env("CNI_IFNAME", name)
    }

    /// Sets `CNI_ARGS`.
    #[must_use]
    pub fn args(self, args: &str) -> Self {
        self.env("CNI_ARGS", args)
    }

    /// Sets any variable.
    #[must_use]
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.environment.insert(name.to_owned(), value.to_owned());
        self
    }

    /// An ADD that must succeed.
    #[track_caller]
    pub fn add(&self) -> Value {
        self.must("ADD")
    }

    /// A DEL that must succeed.
    #[track_caller]
    pub fn del(&self) {
        self.must("DEL");
    }

    /// A call that must succeed.
    #[track_caller]
    pub fn must(&self, verb: &str) -> Value {
        self.timed(verb).0
    }

    /// A call that must succeed, and how long it took.
    #[track_caller]
    pub fn timed(&self, verb: &str) -> (Value, Duration) {
        let Outcome { answer, stderr, took } = self.run(verb);
        (answer.unwrap_or_else(|error| panic!("{verb} of {} failed: {error:?}\n{stderr}", self.plugin)), took)
    }

    /// A call that must fail, with a message of under 300 characters.
    #[track_caller]
    pub fn must_fail(&self, verb: &str) -> CniError {
        let error = self.run(verb).answer.expect_err("the call must fail");
        assert!(error.msg.chars().count() < 300, "the message is too long: {}", error.msg);
        error
    }

    /// Makes the call. A plugin that crashes, or fails with no error object, fails the test.
    #[track_caller]
    pub fn run(&self, verb: &str) -> Outcome {
        let (start, child) = self.launch(verb);
        let output = child.wait_with_output().expect("the plugin ends");
        self.outcome(verb, output, start.elapsed())
    }

    /// Starts all the calls at one moment. Gives their outcomes, and the time until the last has ended.
    ///
    /// The callers' threads are made before that moment, and the answers are read after that time.
    pub fn run_at_once(calls: &[Self], verb: &str) -> (Vec<Outcome>, Duration) {
        let all = Barrier::new(calls.len());
        let ended = in_parallel(calls, calls.len(), |call| {
            call.host.enter(|| {
                // A thread that panicked before a barrier would leave the others waiting for ever.
                let command = catch_unwind(AssertUnwindSafe(|| call.command(verb)));
                all.wait();
                let run = |mut command| {
                    let start = Instant::now();
                    let output = crate::process::feed(&mut command, call.config.as_bytes()).wait_with_output();
                    (start, Instant::now(), output.expect("the plugin ends"))
                };
                let ended = command.and_then(|command| catch_unwind(AssertUnwindSafe(|| run(command))));
                all.wait();
                ended.unwrap_or_else(|panic| resume_unwind(panic))
            })
        });
        let (first, last) = (ended.iter().map(|(start, ..)| *start).min(), ended.iter().map(|(_, end, _)| *end).max());
        let outcomes =
            calls.iter().zip(ended).map(|(call, (start, end, output))| call.outcome(verb, output, end - start));
        (outcomes.collect(), last.zip(first).map(|(last, first)| last - first).unwrap_or_default())
    }

    #[track_caller]
    fn outcome(&self, verb: &str, output: Output, took: Duration) -> Outcome {
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let printed = if stdout.trim().is_empty() { Ok(Value::Null) } else { serde_json::from_str(&stdout) };
        let answer = printed.ok().and_then(|printed: Value| match output.status.code() {
            Some(0) => Some(Ok(printed)),
            Some(1) => Some(Err(CniError { code: printed["code"].as_u64()?, msg: printed["msg"].as_str()?.into() })),
            _ => None,
        });
        let Some(answer) = answer else {
            panic!("{verb} of {} crashed with {}: {stdout}{stderr}", self.plugin, output.status)
        };
        Outcome { answer, stderr, took }
    }

    /// Starts the call with its outputs piped, for a test that kills it or does something meanwhile.
    pub fn spawn(&self, verb: &str) -> Child {
        self.launch(verb).1
    }

    fn launch(&self, verb: &str) -> (Instant, Child) {
        self.host.enter(|| {
            let mut command = self.command(verb);
            (Instant::now(), crate::process::feed(&mut command, self.config.as_bytes()))
        })
    }

    /// For a thread that is on the host.
    fn command(&self, verb: &str) -> Command {
        let found = self.path.iter().map(|dir| dir.join(&self.plugin)).find(|candidate| candidate.is_file());
        let mut command = Command::new(found.unwrap_or_else(|| panic!("{} is not in {:?}", self.plugin, self.path)));
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").env("CNI_COMMAND", verb);
        command.env("CNI_PATH", std::env::join_paths(&self.path).expect("plain folders")).envs(&self.environment);
        command
    }
}

/// Applies `work` to every item, `width` at a time, and returns the answers in order.
pub fn in_parallel<I: Sync, T: Send>(items: &[I], width: usize, work: impl Fn(&I) -> T + Sync) -> Vec<T> {
    let queue = std::sync::Mutex::new(items.iter().enumerate());
    let next = || queue.lock().expect("the queue is sound").next();
    let worker = || std::iter::from_fn(next).map(|(index, item)| (index, work(item))).collect::<Vec<_>>();
    let mut answers: Vec<_> = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..width.min(items.len())).map(|_| scope.spawn(worker)).collect();
        workers
            .into_iter()
            .flat_map(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    });
    answers.sort_by_key(|(index, _)| *index);
    answers.into_iter().map(|(_, answer)| answer).collect()
}
