//! The tables, numbered as the paper's are.

use super::jobs::{
    BARE, FEATURE_RUNS, FEATURES, FREQUENCIES, FULL_BUFFERS, GUESTS, LARGE_SAMPLES, LBR_PMIS,
    ON_LINUX_7, PMI_COUNTS, STOCK_OFF, Scale, UPSTREAM, WITHOUT_FEATURES, ZENS,
};
use super::results::Results;
use super::table::Table;

/// Each function of `call_tree`, and the percentage of the time that it takes with its callees.
pub const TRUE_SHARES: [(&str, f64); 7] = [
    ("a", 30.0),
    ("aa", 10.0),
    ("b", 40.0),
    ("bb", 30.0),
    ("bbb", 10.0),
    ("c", 30.0),
    ("main", 100.0),
];

const ACCESSES: [(&str, &str); 9] = [
    ("read_selector", "read a selector"),
    ("write_selector", "write a selector, unchanged"),
    ("change_selector", "change a selector"),
    ("read_counter", "read a counter"),
    ("write_counter", "write a counter"),
    ("read_global_ctrl", "read GLOBAL_CTRL"),
    ("write_global_ctrl", "write GLOBAL_CTRL"),
    ("read_global_status", "read GLOBAL_STATUS"),
    ("rdpmc", "RDPMC"),
];

const EXITS: [(&str, &str); 13] = [
    ("cpuid", "CPUID"),
    ("vmcall", "VMCALL"),
    ("in", "IN"),
    ("out", "OUT"),
    ("cpuid_no_counter", "CPUID, with no counter"),
    ("cpuid_counted", "CPUID, counting instructions"),
    ("fault", "a fault"),
    ("fault_no_counter", "a fault, with no counter"),
    ("fault_counter_stopped", "a fault, counter stopped"),
    ("cr3_write", "a write to CR3"),
    ("cr3_write_traced", "the same, traced"),
    ("pmi", "a PMI's round trip"),
    ("vcpu_switch", "a switch of vCPUs"),
];

const SETTINGS: [&str; 4] = ["alone", LARGE_SAMPLES, "beside a VM", "host beside a VM"];

fn with_guests(others: &[&'static str]) -> Vec<&'static str> {
    [others, &GUESTS].concat()
}

pub fn all(results: &Results, scale: Scale) -> Vec<Table> {
    let mut tables = operations(results);
    tables.extend(sampling(results));
    tables.extend(profile(results));
    tables.extend(losses(results, scale));
    tables.extend(lbr(results));
    tables.extend([features(results), crowd(results), scope(results)]);
    tables.push(other_host(
        results,
        ON_LINUX_7,
        "linux-7",
        "With Linux 7 as the host and as the guest",
    ));
    tables.extend(ZENS.map(|(job, shape)| other_host(results, job, shape, job)));
    tables
}

fn operations(results: &Results) -> Vec<Table> {
    let table = |mut table: Table, rows: &[(&str, &str)], name, decimals| {
        for (label, row) in rows {
            table.add_row(*row, decimals, |column| results.get("operations", column, label, name));
        }
        table
    };
    let (both, columns) =
        ([&ACCESSES[..], &EXITS].concat(), [&GUESTS[..], &[STOCK_OFF, "off"]].concat());
    let exits_title = "Table I (b): ticks for an exit, while a counter counts cycles";
    let accesses_title = "Accesses to the PMU and LVTPC, by guest, host and VMCS lists";
    vec![
        table(
            Table::new("1a-accesses", "Table I (a): ticks for an access, with its loop", &GUESTS),
            &ACCESSES,
            "ticks",
            0,
        ),
        table(Table::new("1b-exits", exits_title, &columns), &EXITS, "ticks", 0),
        table(
            Table::new("1c-exit-counts", "VM exits for each operation", &GUESTS),
            &both,
            "exits",
            1,
        ),
        table(Table::new("1d-msr-counts", accesses_title, &GUESTS), &both, "msr_accesses", 1),
    ]
}

/// Beyond what the same loop costs with no PMI.
pub fn per_pmi(results: &Results, job: &str, column: &str, name: &str) -> Option<f64> {
    // Its PMIs exit as external interrupts, which the workload leaves out along with timers.
    if (column, name) == (UPSTREAM, "exits") {
        return None;
    }
    let get = |pmis| results.get(job, column, pmis, name);
    Some((get("1000")? - get("0")?) / 1000.0)
}

/// The ticks for 1,000 PMIs, as a multiple of another column's.
pub fn against(results: &Results, job: &str, column: &str, baseline: &str) -> Option<f64> {
    let ticks = |column| results.get(job, column, "1000", "ticks");
    Some(ticks(column)? / ticks(baseline)?)
}

fn sampling(results: &Results) -> [Table; 2] {
    let columns = with_guests(&[BARE]);
    let mut ticks = Table::new("2-sampling", "Table II: ticks for 100,000 user branches", &columns);
    for pmis in PMI_COUNTS {
        ticks.add_row(format!("{pmis} PMIs"), 0, |column| {
            results.get("sampling", column, &pmis.to_string(), "ticks")
        });
    }
    let mut costs = Table::new("2b-per-pmi", "With 1,000 PMIs", &columns).of_mixed_units();
    costs.add_row("exits per PMI", 2, |column| per_pmi(results, "sampling", column, "exits"));
    costs.add_row("MSR accesses per PMI", 1, |column| {
        per_pmi(results, "sampling", column, "msr_accesses")
    });
    costs.add_row("ticks / bare host", 2, |column| against(results, "sampling", column, BARE));
    [ticks, costs]
}

fn other_host(results: &Results, job: &str, id: &'static str, title: &'static str) -> Table {
    let mut table = Table::new(id, title, &with_guests(&[BARE])).of_mixed_units();
    let ticks = |label| move |column: &str| results.get(job, column, label, "ticks");
    table.add_row("ticks for 1,000 PMIs", 0, ticks("1000"));
    table.add_row("that / bare host", 2, |column| against(results, job, column, BARE));
    table.add_row("exits per PMI", 2, |column| per_pmi(results, job, column, "exits"));
    table.add_row("ticks for CPUID", 0, ticks("cpuid"));
    table.add_row("ticks for a switch of vCPUs", 0, ticks("vcpu_switch"));
    table
}

fn profile(results: &Results) -> [Table; 3] {
    let title = "Table III: each function's share of the profile, with its callees, in percent";
    let mut shares =
        Table::new("3-shares", title, &[&with_guests(&[BARE])[..], &["truth"]].concat());
    let profiled = |column: &str| results.get("profile", column, "profiled", "ticks");
    let any_profile = shares.columns.iter().any(|column| profiled(column).is_some());
    for (function, truth) in TRUE_SHARES.into_iter().filter(|_| any_profile) {
        shares.add_row(function, 2, |column| match column {
            "truth" => Some(truth),
            _ => results.get("profile", column, "share", function),
        });
    }

    let columns = with_guests(&[BARE]);
    let alone = |column: &str| results.get("profile", column, "alone", "ticks");
    let mut ticks = Table::new("4-profiling", "Table IV: ticks for the call tree", &columns);
    ticks.add_row("without profiling", 0, alone);
    ticks.add_row("with profiling", 0, profiled);
    let mut overhead = Table::new("4b-overhead", "Overhead of profiling, in percent", &columns);
    overhead.add_row("perf record -g", 1, |column| {
        Some(100.0 * (profiled(column)? / alone(column)? - 1.0))
    });
    [shares, ticks, overhead]
}

fn losses(results: &Results, scale: Scale) -> [Table; 2] {
    let columns = with_guests(&[BARE]);
    let mut lost = Table::new(
        "8-lost-samples",
        "Table VIII: samples lost, with 16 KB alone and 256 KB beside a VM",
        &columns,
    );
    let title =
        "Table IX: instructions that the samples stand for, in millions, at the lowest frequency";
    let mut sampled = Table::new("9-sampled-instructions", title, &columns);
    let frequencies = FREQUENCIES.map(|hertz| scale.frequency(hertz).to_string());
    for setting in SETTINGS {
        for hertz in &frequencies {
            lost.add_row(format!("{setting}, {hertz} Hz"), 0, |column| {
                results.get(setting, column, hertz, "lost")
            });
        }
        sampled.add_row(setting, 2, |column| {
            Some(results.get(setting, column, &frequencies[2], "events")? / 1e6)
        });
    }
    if sampled.trim() {
        // Ten units of work, and two instructions for each turn.
        sampled.add_row("truth", 2, |column| {
            (column == BARE).then_some(20.0 * scale.turns() as f64 / 1e6)
        });
    }
    [lost, sampled]
}

fn lbr(results: &Results) -> [Table; 2] {
    let columns = with_guests(&[BARE]);
    let per_pmi =
        |column: &str, run, name| Some(results.get("lbr", column, run, name)? / LBR_PMIS as f64);
    let mut ticks = Table::new("lbr", "LBR: ticks for 100 branches and their sample", &columns);
    ticks.add_row("without branch records", 0, |column| per_pmi(column, "plain", "ticks"));
    ticks.add_row("with 32 branch records", 0, |column| per_pmi(column, "lbr", "ticks"));
    let mut counts = Table::new("lbr-counts", "With branch records", &columns).of_mixed_units();
    counts.add_row("exits per PMI", 1, |column| per_pmi(column, "lbr", "exits"));
    counts.add_row("MSR accesses per PMI", 0, |column| per_pmi(column, "lbr", "msr_accesses"));
    [ticks, counts]
}

/// The exits of a run of the job `features`, less those of starting and stopping its event.
pub fn exits_with_pebs(results: &Results, column: &str, label: &str) -> Option<f64> {
    let exits = |label| results.get(FEATURES, column, label, "exits");
    Some(exits(label)? - exits("idle")?)
}

fn features(results: &Results) -> Table {
    let columns = [&[BARE], &GUESTS[2..], &[WITHOUT_FEATURES]].concat();
    let title = "Sapphire Rapids: ticks for 100 branches and their sample";
    let mut table = Table::new("features", title, &columns).of_mixed_units();
    let [plain, _, _, buffers, lbr] = FEATURE_RUNS;
    for (row, (label, _, samples)) in
        [("plain", plain), ("with PEBS", buffers), ("with 32 branch records", lbr)]
    {
        table.add_row(row, 0, |column| {
            Some(results.get(FEATURES, column, label, "ticks")? / samples as f64)
        });
    }
    table.add_row("exits per full buffer of PEBS", 1, |column| {
        Some(exits_with_pebs(results, column, "buffers")? / FULL_BUFFERS as f64)
    });
    table
}

fn crowd(results: &Results) -> Table {
    let mut table =
        Table::new("crowd", "Ticks for a PMI's round trip, as VMs take turns on one CPU", &GUESTS);
    for vms in [1, 2, 4, 8] {
        table.add_row(format!("{vms} of them"), 0, |column| {
            results.get("operations", column, &format!("pmi_among_{vms}"), "ticks")
        });
    }
    table
}

fn scope(results: &Results) -> Table {
    let mut table =
        Table::new("scope", "Cycles that a direct guest counts, by scope", &["guest", "domain"]);
    table
        .add_row("1,000 reads of a VMM's port", 0, |column| results.get("scope", column, "", "io"));
    table.add_row("1,000,000 turns of a loop", 0, |column| {
        results.get("scope", column, "", "compute")
    });
    table
}
