//! `gardenadm userdata` on a machine image with our package.

use testbed::{
    packages,
    user_data::{MachineImage, joins_once},
};

#[test]
fn a_vm_with_the_package_joins_by_cloud_init_and_only_once() {
    joins_once(MachineImage::WithPackage(&packages::built().deb("gardener-node-agent")));
}
