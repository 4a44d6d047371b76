//! The software PMU.

use super::CALL_TREE;
use crate::harness::without_kvm;

#[test]
#[ignore = "needs the lab"]
fn known_loops_count_and_sample_exactly_on_each_of_two_vcpus() {
    let guest = without_kvm(
        "run --cpus boot=2 -- sh -c 'for cpu in 1 2; do
             busybox taskset $cpu sh -c \"count_known_loops; branch_loop 1000000 1000\" > on$cpu &
         done; wait; cat on1 on2'",
    );
    let errors: Vec<_> = guest.stdout.lines().filter(|line| !line.starts_with("count=")).collect();
    assert!(errors.len() == 2 * 9 && errors.iter().all(|line| line.ends_with(" 0 0")));
    assert_eq!(guest.figures("count"), [1_000_001; 2]);
    assert_eq!([guest.figures("samples"), guest.figures("at_loop")], [[1000; 2]; 2]);
    assert!(guest.stderr.contains("runs on QEMU") && guest.stderr.contains("not hardware figures"));
}

/// `call_tree` would not do, as it takes more instructions to print a longer time.
#[test]
#[ignore = "needs the lab"]
fn stat_gives_the_same_counts_in_five_runs_and_says_what_they_are() {
    let stat = without_kvm(
        r#"set -e; work='walk_memory 75 > /dev/null; busybox sort /etc/passwd > /dev/null'
           count --save base.json -- sh -c "$work" | tail -n 1
           for run in 2 3 4 5; do count --json -- sh -c "$work" | cmp - base.json; done; cat base.json"#,
    );
    let saved = stat.json();
    assert!(stat.stdout.lines().next().unwrap().contains("not hardware figures"));
    assert!(saved["pmu"]["note"].as_str().unwrap().contains("not hardware figures"));
    assert!(
        saved["pmu"]["mode"] == "software" && saved["cpu"].as_str().unwrap().starts_with("QEMU ")
    );
    // walk_memory runs 33 instructions for each of 614,400 turns, and the shell and sort run the rest.
    assert!((20_000_000..22_000_000).contains(&saved["counts"]["instructions"].as_u64().unwrap()));
}

#[test]
#[ignore = "needs the lab"]
fn perf_counts_both_rings_samples_call_graphs_and_gets_no_zero_for_what_is_not_counted() {
    let guest = without_kvm(
        "run -- sh -ec 'perf stat -x= -o /dev/stdout -e instructions:u,instructions:k,cycles,branch-misses,cache-misses,L1-dcache-loads,r1234 call_tree 1000 | cat
                        perf record -o perf.data -q -g -e cycles -c 199999 --no-buildid --no-bpf-event call_tree 20000000' &&
         perf script -i perf.data -F ip,sym --no-demangle",
    );
    let count = |event: &str| {
        let line = guest.stdout.lines().find(|line| line.split('=').nth(2) == Some(event));
        line.unwrap().split('=').next().unwrap()
    };
    let [user, kernel, cycles] = ["instructions:u", "instructions:k", "cycles"]
        .map(|event| count(event).parse::<u64>().unwrap());
    assert!(user > 20_000 && kernel > 20_000 && cycles == user + kernel);
    assert_eq!(
        ["branch-misses", "cache-misses", "L1-dcache-loads"].map(count),
        ["<not supported>"; 3]
    );
    assert!(guest.stderr.contains("raw event 0x1234, which the software PMU does not count"));

    fn frames(sample: &str) -> Vec<(&str, &str)> {
        sample.lines().filter_map(|line| line.trim().split_once(' ')).collect()
    }
    let samples = guest.stdout.split("\n\n").map(frames).filter(|frames| !frames.is_empty());
    let (in_kernel, in_user): (Vec<_>, Vec<_>) =
        samples.partition(|frames| frames[0].0.starts_with("ffffffff"));
    assert!(!in_kernel.is_empty());
    for (function, truth) in CALL_TREE {
        let own = in_user.iter().filter(|frames| frames[0].1 == function).count();
        assert!((100.0 * own as f64 / in_user.len() as f64 - truth).abs() < 0.5, "{function}");
    }
    let deepest = in_user.iter().find(|frames| frames[0].1 == "bbb").unwrap();
    assert_eq!(
        Vec::from_iter(deepest[..4].iter().map(|frame| frame.1)),
        ["bbb", "bb", "b", "main"]
    );
}
