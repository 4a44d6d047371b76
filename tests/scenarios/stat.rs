//! `vmm-passthrough stat`.

use crate::harness::Host::{Amd, Shim};
use crate::harness::as_ada;

#[test]
#[ignore = "needs the lab"]
fn counts_repeat_exactly_and_one_percent_more_is_caught() {
    let ada = Shim.succeed(&as_ada(
        "",
        r#"work='call_tree $(cat turns) > /dev/null; vmm-passthrough --version'; echo 100000 > turns
           count --save base.json -- sh -c "$work" > /dev/null
           for run in 2 3 4 5; do RUN=$(seq $run) count --json -- sh -c "$work" | cmp - base.json; done
           echo 102000 > turns; cp base.json before.json
           count --baseline base.json --save base.json --max-increase 1% -- sh -c "$work" || echo status=$?
           cmp base.json before.json; cat base.json"#,
    ));
    assert_eq!(ada.figure("status"), 123);
    assert!(
        ada.stderr.contains("a count has grown by more than 1%") && !ada.stderr.contains("warning")
    );
    // The children are counted: call_tree runs 20 instructions and 10 branches for each turn.
    let counts = &ada.json()["counts"];
    assert!((2_000_000..4_000_000).contains(&counts["instructions"].as_u64().unwrap()));
    assert!((1_000_000..1_500_000).contains(&counts["branches"].as_u64().unwrap()));
}

#[test]
#[ignore = "needs the lab"]
fn what_cannot_be_counted_or_saved_is_refused() {
    let stat = "vmm-passthrough stat --kernel vmlinux --pmu mode=off";
    Amd.refuse(&format!("{stat} true"), "the guest has no PMU", "doctor");
    Amd.refuse(&format!("{stat} --save absent/counts true"), "No such file", "--save");
    Amd.refuse(&format!("{stat} --baseline vmlinux true"), "cannot read the baseline", "--save");
}
