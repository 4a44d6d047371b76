//! vpmu-core in other VMMs.

use crate::harness::Host::Shim;
use crate::harness::by_vendor;

#[test]
#[ignore = "needs the lab"]
pub fn example_vmm_on_older_crates_gets_direct_pmis() {
    let counted = by_vendor(100, 0);
    assert_eq!(
        Shim.succeed("./embed").stdout,
        format!("samples=100\nmode=direct direct={counted}\n")
    );
}

#[test]
#[ignore = "needs the lab"]
fn each_call_out_of_order_says_where_it_belongs() {
    let errors = Shim.succeed("./stress direct misorder");
    let expected = [
        "has no in-kernel irqchip",
        "before its first vCPU",
        "after KVM_SET_CPUID2",
        "through adjust_cpuid",
    ];
    assert_eq!(errors.stdout.lines().count(), expected.len());
    assert!(errors.stdout.lines().zip(expected).all(|(line, words)| line.contains(words)));
}
