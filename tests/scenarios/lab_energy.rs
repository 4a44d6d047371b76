//! Linux's own drivers must accept the lab's RAPL, APERF, MPERF and Intel PT.

use crate::harness::Host::Shim;

const TICKS_PER_MICROSECOND: u64 = 3500;
const STATIC_WATTS: u64 = 10;
const NANOJOULES_PER_TICK: u64 = 10;

#[test]
#[ignore = "needs the lab"]
fn powercap_follows_the_power_model_across_its_wrap() {
    let outcome = Shim.succeed("./approach_wrap && ./meter_energy");
    let [before, after, range, elapsed, aperf, mperf, spin, account] =
        ["before_uj", "after_uj", "range_uj", "elapsed", "aperf", "mperf", "spin", "account_nj"]
            .map(|name| outcome.figure(name));

    assert!(after < before, "the counter did not wrap");
    let measured = range - before + after;
    let modelled =
        elapsed * STATIC_WATTS / TICKS_PER_MICROSECOND + aperf * NANOJOULES_PER_TICK / 1000;
    assert!(measured.abs_diff(modelled) < modelled / 1000, "{measured} µJ, not {modelled}");

    // The CPU ran both spins and not the sleep, and the account has only the parent's spin.
    let spins = |ticks: u64| ticks / spin;
    assert_eq!([aperf, mperf, account / NANOJOULES_PER_TICK].map(spins), [2, 2, 1]);
}

#[test]
#[ignore = "needs the lab"]
fn perf_records_a_trace_through_topa_pmis_and_decodes_it() {
    let outcome = Shim.succeed("./count_packets true");
    let [before, after] = outcome.figures("pmis")[..] else { panic!("not two counts of PMIs") };
    assert!(after > before, "no region of the buffer interrupted");
    assert_eq!([outcome.figure("Bad"), outcome.figure("truncated")], [0, 0]);
    for packet in ["PSB", "PIP", "TSC", "TMA", "CBR", "MTC"] {
        assert!(outcome.figure(packet) > 0, "no {packet}");
    }
    assert!(outcome.figure("CYC") >= outcome.figure("MTC"));
}
