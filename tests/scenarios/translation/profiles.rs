//! `--profile` under translation.

use super::CALL_TREE;
use crate::harness::without_kvm;

#[test]
#[ignore = "needs the lab"]
fn one_profile_has_every_layer_and_gives_translated_code_to_the_guests_functions() {
    let profile = without_kvm(
        "run --profile one,period=1000000 -- sh -c 'call_tree 30000000; dd if=/dev/zero of=/dev/null bs=1 count=100000
                                                    for turn in $(seq 300); do echo > file$turn; done' > /dev/null 2>&1 &&
         vmm-passthrough report one | head -n 3 && vmm-passthrough report one --folded",
    );
    assert!(profile.stdout.contains("not hardware figures"));
    let stacks = profile
        .stdout
        .lines()
        .filter_map(|line| line.rsplit_once(' ').filter(|_| line.contains(';')));
    let stacks: Vec<(&str, f64)> =
        stacks.map(|(stack, cycles)| (stack, cycles.parse().unwrap())).collect();
    let cycles = |process: &str, end: &str| -> f64 {
        let its =
            stacks.iter().filter(|(stack, _)| stack.contains(process) && stack.ends_with(end));
        its.map(|(_, cycles)| cycles).sum()
    };
    for (process, layer) in
        [("dd-", "_[g]"), ("dd-", "_[t]"), ("[thread _share", "_[k]"), ("[thread", "")]
    {
        assert!(cycles(process, layer) > 0.0, "{process} {layer}");
    }
    assert!(cycles("call_tree-", ";main;b;bb;bbb") > 0.0);
    // These are shares of real time, which other tests disturb. The benchmark holds them to two points.
    let own = CALL_TREE.map(|(function, _)| cycles("call_tree-", &format!(";{function}")));
    assert!(
        own.iter().all(|&cycles| cycles > 0.0)
            && own.iter().sum::<f64>() > cycles("call_tree-", "") / 2.0
    );
}
