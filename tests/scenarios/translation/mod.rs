//! Guests without KVM, which run directly on this machine.

mod choosing;
mod counting;
mod machine;
mod profiles;

/// Each function of `call_tree`, and the percentage of the work that it does itself.
const CALL_TREE: [(&str, f64); 6] =
    [("a", 20.0), ("aa", 10.0), ("b", 10.0), ("bb", 20.0), ("bbb", 10.0), ("c", 30.0)];

/// Asks for QEMU and no PMU, so that the VMM has no notice to give.
const QUIETLY: &str = "--hypervisor qemu --pmu mode=off";
