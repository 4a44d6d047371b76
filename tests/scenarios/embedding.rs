//! vpmu-core in other VMMs.

use crate::harness::Host::Intel;

#[test]
#[ignore = "needs the lab"]
fn example_vmm_on_older_crates_gets_direct_pmis() {
    assert_eq!(Intel.succeed("./embed").stdout, "samples=100\nmode=direct direct=100\n");
}

#[test]
#[ignore = "needs the lab"]
fn each_call_out_of_order_says_where_it_belongs() {
    let errors = Intel.succeed("./stress direct misorder");
    let expected = [
        "has no in-kernel irqchip",
        "before its first vCPU",
        "after KVM_SET_CPUID2",
        "through adjust_cpuid",
    ];
    assert_eq!(errors.stdout.lines().count(), expected.len());
    assert!(errors.stdout.lines().zip(expected).all(|(line, words)| line.contains(words)));
}
