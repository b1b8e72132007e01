//! User data under the real cloud-init. Tests start in the order of their names, and this long one should be early.

use testbed::user_data::{MachineImage, joins_once};

#[test]
fn a_stock_vm_joins_by_its_user_data_and_only_once() {
    joins_once(MachineImage::Stock);
}
