//! Lets a user's own shell, which is outside the testbed's network, reach the cluster and the node.

use std::{
    env, fs,
    net::{Ipv4Addr, TcpListener},
    os::unix::fs::chown,
    path::PathBuf,
};

use serde_json::{Value, json};
use tokio::{io::copy_bidirectional, net::TcpStream};

use super::{Demo, start_pod};
use crate::{API_SERVER_NAME, BUSYBOX_IMAGE, Must};

const SHELL_POD: &str = "node-shell";

/// The ways into a running [`Demo`].
pub struct Access {
    /// An administrator's kubeconfig, which only the user who ran sudo can read.
    pub kubeconfig: PathBuf,
    /// kubectl's arguments for a root shell on the node.
    pub shell: Vec<&'static str>,
}

impl Demo {
    /// Forwards `listener` to the API server. A socket stays in the network where it was bound, so bind it first.
    pub fn open(&self, listener: TcpListener) -> Access {
        let text = fs::read_to_string(self.testbed.kubeconfig()).must("read the kubeconfig");
        let mut config: Value = serde_yaml::from_str(&text).must("read the kubeconfig");
        let cluster = &mut config["clusters"][0]["cluster"];
        cluster["server"] = json!(format!("https://{}", listener.local_addr().must("read the forward's address")));
        cluster["tls-server-name"] = json!(API_SERVER_NAME);
        self.testbed.spawn(forward(listener, self.testbed.address()));

        let directory = self.testbed.site().directory("user", 0o700);
        let kubeconfig = directory.join("kubeconfig");
        fs::write(&kubeconfig, config.to_string()).must("write a kubeconfig");
        let user = env::var("SUDO_UID").ok().and_then(|id| id.parse().ok());
        chown(&kubeconfig, user, None).and_then(|()| chown(&directory, user, None)).must("hand over the kubeconfig");

        let container = json!({"name": "shell", "image": BUSYBOX_IMAGE, "securityContext": {"privileged": true}});
        start_pod(&self.testbed, SHELL_POD, json!({"hostPID": true, "containers": [container]}));
        let enter = ["/bin/busybox", "nsenter", "-t1", "-m", "-u", "-i", "-n", "/bin/bash"];
        Access { kubeconfig, shell: [&["exec", "-it", SHELL_POD, "--"][..], &enter].concat() }
    }
}

async fn forward(listener: TcpListener, api_server: Ipv4Addr) {
    let listener = listener.set_nonblocking(true).and_then(|()| tokio::net::TcpListener::from_std(listener));
    let listener = listener.must("listen for kubectl");
    loop {
        let (mut client, _) = listener.accept().await.must("accept a connection");
        tokio::spawn(async move {
            let mut server = TcpStream::connect((api_server, 443)).await?;
            copy_bidirectional(&mut client, &mut server).await
        });
    }
}
