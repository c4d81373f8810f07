//! An etcd cluster of a test's own.

use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::{Namespace, eventually, lasting_address};

/// Its members are killed when this is dropped.
pub struct EtcdCluster {
    members: Vec<Child>,
    /// Where each member takes clients, as `HOST:PORT`.
    pub endpoints: Vec<String>,
    _dir: TempDir,
}

impl EtcdCluster {
    pub fn start(members: usize) -> Self {
        Self::start_with(Vec::from_iter((0..members).map(|_| lasting_address())), None)
    }

    /// One member on that host, which takes clients at this endpoint. It may not be listening yet.
    pub fn start_in(host: &Namespace, endpoint: &str) -> Self {
        Self::spawn(vec![endpoint.into()], None, || host.command("etcd"))
    }

    /// With a directory that has `ca.crt`, `server.crt` and `server.key`, clients need TLS and a certificate.
    pub fn start_with(endpoints: Vec<String>, certificates: Option<&Path>) -> Self {
        let cluster = Self::spawn(endpoints, certificates, || Command::new("etcd"));
        eventually(|| {
            cluster.endpoints.iter().all(|endpoint| TcpStream::connect(endpoint).is_ok())
        });
        cluster
    }

    fn spawn(
        endpoints: Vec<String>,
        certificates: Option<&Path>,
        command: impl Fn() -> Command,
    ) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let peers =
            Vec::from_iter(endpoints.iter().map(|_| format!("http://{}", lasting_address())));
        let all = Vec::from_iter(
            peers.iter().enumerate().map(|(number, url)| format!("m{number}={url}")),
        );
        let members = endpoints.iter().zip(&peers).enumerate().map(|(number, (endpoint, peer))| {
            let url =
                format!("{}://{endpoint}", if certificates.is_some() { "https" } else { "http" });
            let mut etcd = command();
            etcd.arg(format!("--name=m{number}")).current_dir(&dir);
            etcd.args(["--listen-client-urls", &url, "--advertise-client-urls", &url]);
            etcd.args(["--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer]);
            etcd.args(["--initial-cluster", &all.join(",")]);
            if let Some(certificates) = certificates {
                etcd.arg("--client-cert-auth")
                    .arg("--trusted-ca-file")
                    .arg(certificates.join("ca.crt"));
                etcd.arg("--cert-file").arg(certificates.join("server.crt"));
                etcd.arg("--key-file").arg(certificates.join("server.key"));
            }
            etcd.stdout(Stdio::null()).stderr(Stdio::null()).spawn().expect("etcd is installed")
        });
        Self { members: members.collect(), endpoints, _dir: dir }
    }

    pub fn kill(&mut self, member: usize) {
        let _ = self.members[member].kill();
        let _ = self.members[member].wait();
    }
}

impl Drop for EtcdCluster {
    fn drop(&mut self) {
        (0..self.members.len()).for_each(|member| self.kill(member));
    }
}
