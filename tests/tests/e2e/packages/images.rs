//! Our images, as other tools see them.

use testbed::{
    Machine, NodeKind, REGISTRY_NAME, Testbed,
    packages::{self, VERSION},
};

#[test]
fn skopeo_copies_the_images_and_ctr_mounts_them() {
    let packages = packages::built();
    let testbed = Testbed::start();
    let [agent, gardenadm] = ["gardener-node-agent", "gardenadm"].map(|name| {
        let reference = format!("{REGISTRY_NAME}/ours/{name}:v{VERSION}");
        testbed.copy_image(&packages.image(name), &reference);
        reference
    });

    // Gardener's init script takes the agent out with ctr, and the config has the agent do so with its own client.
    let mut osc = testbed.minimal_osc(NodeKind::Container);
    osc.set_agent(&agent).set_image_file("/opt/init", &agent, "/gardener-node-init");
    let node = testbed.joined_node_by_script("worker-1", &osc, &agent);
    assert_eq!(node.sh("/opt/init --version"), format!("gardener-node-init {VERSION}"));

    node.sh(&format!("ctr images pull {gardenadm}; mkdir /mnt/image; ctr images mount {gardenadm} /mnt/image"));
    let version = node.sh("chroot --userspec=65532:65532 /mnt/image /gardenadm --version");
    assert_eq!(version, format!("gardenadm {VERSION}"));
    let authorities = node.sh("openssl storeutl -noout -certs /mnt/image/etc/ssl/certs/ca-certificates.crt");
    assert!(authorities.matches("Certificate").count() > 50, "{authorities}");
}
