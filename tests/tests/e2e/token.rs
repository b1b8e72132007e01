//! `gardenadm token`, judged by the API server.

use testbed::{DEADLINE, Testbed, programs, run, wait_for};

#[test]
fn a_token_is_accepted_from_its_creation_to_its_deletion() {
    let testbed = Testbed::builder().plain().start();
    let token = |arguments: &[&str]| testbed.gardenadm(&[&["token"], arguments].concat());
    assert_eq!(token(&["list"]).success(), "No resources found.");

    let generated = token(&["generate"]).success();
    let (id, secret) = generated.split_once('.').unwrap();
    assert_eq!(token(&["create", &generated, "--validity", "2h", "-d", "for a test"]).success(), generated);
    assert!(!token(&["create", &generated]).succeeded());
    let client = testbed.client_for(&testbed.kubeconfig_with_token(&generated));
    let is_accepted = || testbed.block_on(client.apiserver_version()).is_ok();
    wait_for("the token to be accepted", DEADLINE, is_accepted);

    let listed = token(&["list"]).success();
    assert!(listed.contains(id) && listed.contains("for a test") && !listed.contains(secret), "{listed}");
    for flag in ["--with-token-secret", "--with-token-secrets"] {
        assert!(token(&["list", flag]).success().contains(&generated));
    }
    let no_pool = token(&["create", "--print-join-command"]);
    assert!(!no_pool.succeeded() && no_pool.stderr.contains("worker"), "{no_pool}");

    assert_eq!(token(&["delete", id]).success(), format!("bootstrap token {id:?} deleted"));
    assert_eq!(token(&["list"]).success(), "No resources found.");
    wait_for("the token to be refused", DEADLINE, || !is_accepted());
}

#[test]
fn kubeadm_and_gardenadm_list_and_delete_each_others_tokens() {
    let testbed = Testbed::builder().plain().start();
    let kubeadm = |arguments: &[&str]| {
        let mut command = testbed.command(&programs::kubernetes("kubeadm"));
        run(command.arg("token").args(arguments).arg("--kubeconfig").arg(testbed.kubeconfig())).success()
    };
    let theirs = kubeadm(&["create", "--ttl=0"]);
    let ours = testbed.gardenadm(&["token", "create"]).success();

    assert!(kubeadm(&["list"]).contains(&ours));
    assert!(testbed.gardenadm(&["token", "list", "--with-token-secret", "-o", "json"]).success().contains(&theirs));
    kubeadm(&["delete", &ours]);
    testbed.gardenadm(&["token", "delete", &theirs]).success();
    assert_eq!(
        (kubeadm(&["list"]).as_str(), testbed.gardenadm(&["token", "list", "-o", "json"]).success().as_str()),
        ("", "[]")
    );
}
