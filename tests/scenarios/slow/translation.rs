//! What takes long without KVM.

use crate::harness::without_kvm;

#[test]
#[ignore = "needs the lab"]
fn qemu_that_hangs_at_its_start_is_given_up() {
    without_kvm(
        r#"printf '#!/bin/sh\ntest "$1" = --version && echo QEMU emulator version 11.1.0 && exit\nexec sleep 200' > other
           chmod +x other; export VMM_PASSTHROUGH_QEMU=./other; vmm --hypervisor qemu -- true"#,
    )
    .refusal("has not run the guest after 60 seconds", "less busy");
}
