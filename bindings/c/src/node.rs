//! Setting up a node, running it on a thread, and its events.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use oncewire::{NodeBuilder, Tls, Trust};

use crate::boundary::{Outcome, free, guard, optional_text, output, path, required, text, timeout};
use crate::status::{Failure, Status};

/// The settings of a node that has yet to start.
pub struct Config(Option<NodeBuilder>);

/// One event loop, with its links, its producers and its consumers.
pub struct Node(pub(crate) oncewire::Node);

impl Config {
    pub(crate) fn take(config: Option<&mut Self>) -> Outcome<NodeBuilder> {
        let used = || Failure::invalid("the config has been used for a node: make another");
        required(config, "config")?.0.take().ok_or_else(used)
    }

    fn change(
        config: Option<&mut Self>,
        change: impl FnOnce(NodeBuilder) -> NodeBuilder,
    ) -> Outcome {
        let config = required(config, "config")?;
        config.0 = Some(change(Self::take(Some(config))?));
        Ok(())
    }
}

/// Begins the settings of a node. No two nodes that link with one peer may have the same name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oncewire_config_new(
    name: *const c_char,
    config: Option<&mut MaybeUninit<Option<Box<Config>>>>,
) -> Status {
    guard(|| {
        let config = output(config, "config")?;
        // SAFETY: The header asks for text.
        let name = unsafe { text(name, "name") }?;
        *config = Some(Box::new(Config(Some(oncewire::Node::builder(name)))));
        Ok(())
    })
}

/// Accepts links on "HOST:PORT", "unix:PATH" or "shm:PATH". Port 0 means any. It may be repeated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oncewire_config_listen(
    config: Option<&mut Config>,
    address: *const c_char,
) -> Status {
    guard(|| {
        // SAFETY: The header asks for text.
        let address = unsafe { text(address, "address") }?;
        Config::change(config, |builder| builder.listen(address))
    })
}

/// Keeps a link to an address, redialling whenever it is down. It may be repeated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oncewire_config_connect(
    config: Option<&mut Config>,
    address: *const c_char,
) -> Status {
    guard(|| {
        // SAFETY: The header asks for text.
        let address = unsafe { text(address, "address") }?;
        Config::change(config, |builder| builder.connect(address))
    })
}

/// Links only with nodes that give the same cluster name, which is "default" unless set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oncewire_config_cluster(
    config: Option<&mut Config>,
    name: *const c_char,
) -> Status {
    guard(|| {
        // SAFETY: The header asks for text.
        let name = unsafe { text(name, "name") }?;
        Config::change(config, |builder| builder.cluster(name))
    })
}

/// Encrypts every link. The arguments are the paths of PEM files, such as `oncewire cert` makes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oncewire_config_tls(
    config: Option<&mut Config>,
    certificate: *const c_char,
    key: *const c_char,
    authority: *const c_char,
) -> Status {
    guard(|| {
        // SAFETY: The header asks for text.
        let [certificate, key, authority] =
            [certificate, key, authority].map(|it| unsafe { path(it) });
        let trusted = [Trust::Authority(required(authority, "authority")?)];
        let tls = Tls::from_files(
            required(certificate, "certificate")?,
            required(key, "key")?,
            &trusted,
        )?;
        Config::change(config, |builder| builder.tls(tls))
    })
}

/// Allows links beyond this host without TLS, which anybody on the way can read and forge.
#[unsafe(no_mangle)]
pub extern "C" fn oncewire_config_plaintext(config: Option<&mut Config>) -> Status {
    guard(|| Config::change(config, NodeBuilder::plaintext))
}

/// Lets `oncewire status` find the node. Unless `metrics` is NULL, Prometheus is served at that "HOST:PORT".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oncewire_config_admin(
    config: Option<&mut Config>,
    metrics: *const c_char,
) -> Status {
    guard(|| {
        // SAFETY: The header asks for text.
        let metrics = unsafe { optional_text(metrics, "metrics") }?;
        Config::change(config, |builder| builder.admin(metrics))
    })
}

/// Frees a config, whether or not a node has been started with it. It may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn oncewire_config_free(config: Option<Box<Config>>) {
    free(config);
}

/// Starts a node on a thread of its own. A config serves for one attempt.
#[unsafe(no_mangle)]
pub extern "C" fn oncewire_node_spawn(
    config: Option<&mut Config>,
    node: Option<&mut MaybeUninit<Option<Box<Node>>>>,
) -> Status {
    guard(|| {
        let node = output(node, "node")?;
        *node = Some(Box::new(Node(Config::take(config)?.spawn()?)));
        Ok(())
    })
}

/// The port of the node's first TCP listener, or 0 if it has none.
#[unsafe(no_mangle)]
pub extern "C" fn oncewire_node_port(node: Option<&Node>) -> u16 {
    node.and_then(|node| node.0.local_addrs().first()).map_or(0, |address| address.port())
}

/// Takes the oldest event, such as a link that has failed or a halt, as a line of text that is cut to fit `size`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oncewire_node_next_event(
    node: Option<&Node>,
    timeout_ms: i64,
    line: *mut c_char,
    size: usize,
) -> Status {
    guard(|| {
        let node = required(node, "node")?;
        if line.is_null() || size == 0 {
            return Err(Failure::invalid("`line` must have room for at least one byte"));
        }
        let text = node.0.wait_event(timeout(timeout_ms))?.to_string();
        let len = text.floor_char_boundary(size - 1);
        // SAFETY: `line` has `size` bytes, which is more than `len`.
        unsafe {
            line.copy_from_nonoverlapping(text.as_ptr().cast(), len);
            line.add(len).write(0);
        }
        Ok(())
    })
}

/// Shuts a node down. It waits for no absent peer: what is undelivered stays in its ring. It may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn oncewire_node_free(node: Option<Box<Node>>) {
    free(node);
}
