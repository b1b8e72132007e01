//! From a bare machine to a Node.

use host::layout;
use serde_json::Value;
use testbed::{
    AGENT_CONFIG, AGENT_IMAGE, API_SERVER_NAME, Approval, Authority, DEADLINE, Machine, NodeKind, OSC_SECRET, Testbed,
    programs, wait_for,
};

use crate::common::{AGENT, KUBELET, restarted, starts, wait_for_log, wait_for_status_line};

#[test]
fn the_printed_command_joins_a_machine_with_no_restart_of_the_agent() {
    let testbed = Testbed::start();
    let mut osc = testbed.minimal_osc(NodeKind::Container);
    osc.unit(AGENT)["content"] =
        include_str!("../../../../systemd/units/gardener-node-agent.service").trim_end().into();
    let checksum = testbed.put_osc(&osc);
    let node = testbed.container_node("Worker-1");
    node.copy_in(&programs::ours("gardenadm"), "/usr/local/bin/gardenadm");
    let line = testbed.gardenadm(&["token", "create", "--print-join-command"]).success();

    let joined = node.run(&["sh", "-c", &line]);

    assert!(joined.succeeded() && joined.stderr.contains("certificate issued"), "{joined}");
    let registered = testbed.node("worker-1").unwrap();
    assert!(testbed::is_ready(&registered) && testbed::applied_checksum(&registered) == Some(&checksum));
    assert!(registered.metadata.labels.unwrap().contains_key("node-role.kubernetes.io/worker"));
    assert!(!node.exists(layout::BOOTSTRAP_TOKEN) && !node.exists(layout::KUBELET_BOOTSTRAP_KUBECONFIG));
    let lease = ["get", "lease", "-n", "kube-system", "gardener-node-agent-worker-1"];
    wait_for("the heartbeat", DEADLINE, || testbed.kubectl(&lease).succeeded());
    wait_for("the Event", DEADLINE, || testbed.events("worker-1").iter().any(|it| it.starts_with("OSCApplied")));

    let journal = node.sh("journalctl --quiet --output=json _SYSTEMD_UNIT=gardener-node-agent.service");
    let entries: Vec<Value> = journal.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(entries.iter().all(|entry| entry["_PID"] == entries[0]["_PID"]), "the agent has restarted");
    let message = |entry: &Value| serde_json::from_str::<Value>(entry["MESSAGE"].as_str().unwrap()).unwrap();
    let applied: Vec<_> = entries.iter().filter(|entry| message(entry)["msg"] == "Applied").collect();
    assert_eq!(applied.iter().map(|entry| &entry["CHECKSUM"]).collect::<Vec<_>>(), [&checksum]);

    let before = starts(&node, &[AGENT, KUBELET]);
    node.sh(&line);
    node.sh(&format!("/opt/bin/gardener-node-init --image {AGENT_IMAGE}"));
    testbed.roll_out(&node, osc.set_file(AGENT_CONFIG, testbed.agent_config() + "logFormat: text\n"));
    wait_for_log(&node, AGENT, "INFO  Applied");
    assert_eq!(restarted(&node, &before), [""; 0]);
}

#[test]
fn each_obstacle_gives_its_own_reason_and_the_join_goes_on_as_each_is_removed() {
    let testbed = Testbed::start();
    let mut osc = testbed.minimal_osc(NodeKind::Container);
    let node = testbed.container_node("worker-1");
    let token = testbed.write_user_data(&node);
    node.sh(&format!(
        "cp /etc/hosts /root/hosts; sed '/{API_SERVER_NAME}/s/^[^ ]*/127.0.0.1/' /root/hosts >/etc/hosts"
    ));
    node.write(layout::CLUSTER_CA, Authority::new("another").certificate().as_bytes(), 0o640);
    node.write(layout::BOOTSTRAP_TOKEN, b"abcdef.0123456789abcdef", 0o640);
    testbed.set_approval(Approval::Paused);
    node.copy_in(&programs::ours("gardener-node-init"), "/opt/bin/gardener-node-init");
    node.sh(&format!("/opt/bin/gardener-node-init --image {AGENT_IMAGE}"));
    let agent = starts(&node, &[AGENT]);
    let says = |words: &str| {
        wait_for_log(&node, AGENT, words);
        let is_reason = |line: &str| line.contains("gardener-node-agent: waiting: ") && line.contains(words);
        wait_for(&format!("{words:?} on the console"), DEADLINE, || node.console().lines().any(is_reason));
        wait_for(&format!("{words:?} in status"), DEADLINE, || {
            let status = node.run(&[layout::AGENT_BINARY, "status"]);
            (status.status == 2 && status.stdout.contains(words)).then_some(()).ok_or(status)
        });
        wait_for_status_line(&node, words);
    };

    says("Connection refused");
    node.sh("cat /root/hosts >/etc/hosts");
    says("wrong CA");
    node.write(layout::CLUSTER_CA, testbed.authority().certificate().as_bytes(), 0o640);
    says("token rejected or expired");
    node.write(layout::BOOTSTRAP_TOKEN, token.as_bytes(), 0o640);
    says("awaits approval");
    testbed.set_approval(Approval::DenyAll);
    says("was denied");
    testbed.set_approval(Approval::ByTheRules);
    // The authorizer lets an agent read only the Secrets of pools.
    says(OSC_SECRET);
    testbed.put_osc(osc.set_image_file("/opt/bin/tool", "registry.test/tool:1", "/tool"));
    says("cannot pull registry.test/tool:1: not found");
    assert!(!node.exists("/opt/bin/kubelet"));
    assert_eq!(restarted(&node, &agent), [""; 0]);

    testbed.registry().push("registry.test/tool:1", testbed::Image::default().file("/tool", "tool"));
    testbed.wait_for_checksum("worker-1", &testbed.put_osc(&osc), DEADLINE);
    let journal = node.journal(AGENT);
    assert!(!journal.contains(&token) && !journal.contains("panicked"), "{journal}");
    for phase in ["certificate issued", "node registered", "config applied"] {
        wait_for(&format!("the time of {phase:?}"), DEADLINE, || {
            let status = node.run(&[layout::AGENT_BINARY, "status"]);
            status.stdout.contains(&format!("{phase} (+")).then_some(()).ok_or(status)
        });
    }
}

#[test]
fn a_join_fails_by_its_deadline_with_the_reason_and_succeeds_only_with_a_ready_node() {
    let testbed = Testbed::start();
    let checksum = testbed.put_osc(&testbed.minimal_osc(NodeKind::Container));
    let node = testbed.container_node("worker-1");
    node.copy_in(&programs::ours("gardenadm"), "/usr/local/bin/gardenadm");
    let line = testbed.gardenadm(&["token", "create", "--print-join-command"]).success();
    let fails_with = |line: &str, timeout: &str, words: &str| {
        // On a loaded machine the deadline may come before the obstacle.
        wait_for(&format!("a join that fails with {words:?}"), DEADLINE, || {
            let failed = node.run(&["sh", "-c", &format!("{line} --timeout {timeout}")]);
            let last = failed.stderr.lines().last().unwrap_or_default();
            assert!(failed.status == 1 && last.contains(&format!("not joined within {timeout}")), "{failed}");
            assert!(failed.stdout.is_empty() && testbed.node("worker-1").is_none(), "{failed}");
            last.contains(words).then_some(()).ok_or_else(|| failed.to_string())
        });
    };

    let address = line.split_whitespace().find(|word| word.contains("://")).unwrap();
    fails_with(&line.replace(address, "https://127.0.0.1:9"), "2s", "Connection refused");
    assert!(!node.exists(layout::BOOTSTRAP_TOKEN));
    testbed.set_approval(Approval::Paused);
    fails_with(&line, "15s", "awaits approval");

    testbed.set_approval(Approval::ByTheRules);
    node.sh(&line);
    let registered = testbed.node("worker-1").unwrap();
    assert!(testbed::is_ready(&registered) && testbed::applied_checksum(&registered) == Some(&checksum));
}
