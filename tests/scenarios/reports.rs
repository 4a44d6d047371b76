//! `report` beside `perf report`, on the same recordings.

use std::collections::BTreeMap;

use crate::harness::Host::{self, Amd, Shim};

type Shares = BTreeMap<String, f64>;

const UNNAMED: &str = "(no name)";

/// Perf leaves some names of Rust's earlier scheme as its demangler of C++ made them, with the hash.
fn mangled_again(name: &str) -> String {
    let is_hash = |part: &str| part.len() == 16 && u64::from_str_radix(part, 16).is_ok();
    if !name.rsplit_once("::h").is_some_and(|(_, last)| is_hash(last)) {
        return name.into();
    }
    format!(
        "_ZN{}E",
        String::from_iter(name.split("::").map(|part| format!("{}{part}", part.len())))
    )
}

#[test]
fn closure_that_perf_leaves_half_demangled_is_compared_by_its_name() {
    let perfs = "std::rt::lang_start::_$u7b$$u7b$closure$u7d$$u7d$::h27396c6b55888daa";
    assert!(shares([(perfs, "1")].into_iter()).contains_key("std::rt::lang_start::{{closure}}"));
}

fn shares<'a>(weights: impl Iterator<Item = (&'a str, &'a str)>) -> Shares {
    let mut shares = Shares::new();
    for (name, weight) in weights {
        let is_address = name.starts_with("0x") || name.contains("+0x") || name.starts_with('[');
        // Perf misses the stubs of static programs.
        let is_stub = name.ends_with("plt") && name != "in_library@plt";
        // Only later perfs demangle Rust's present scheme.
        let name = if is_address || is_stub {
            UNNAMED.into()
        } else {
            format!("{:#}", rustc_demangle::demangle(&mangled_again(name)))
        };
        // A semicolon cannot be part of a folded stack's frame.
        *shares.entry(name.replace(';', ":")).or_default() += weight.parse::<f64>().unwrap();
    }
    let total: f64 = shares.values().sum();
    shares.into_iter().map(|(name, weight)| (name, 100.0 * weight / total)).collect()
}

/// Debian builds perf with a demangler that takes a short name for a type, and keeps signatures.
fn as_other_builds_name(symbol: &str) -> &str {
    match symbol {
        "signed char" => "a",
        "bool" => "b",
        "char" => "c",
        "float" => "f",
        _ if symbol.trim_end_matches(" const").ends_with(')') => {
            symbol.rsplit_once('(').unwrap().0.trim_start_matches("long ")
        }
        _ => symbol,
    }
}

struct Reports {
    folded: String,
    shares: Shares,
    warnings: String,
}

impl Reports {
    /// The share of the stacks that hold these frames.
    fn share_of(&self, frames: &str) -> f64 {
        let stacks = self.folded.lines().map(|line| line.rsplit_once(' ').unwrap());
        let found = stacks.map(|(stack, weight)| {
            (if format!("{stack};").contains(frames) { "with" } else { "without" }, weight)
        });
        shares(found).get("with").copied().unwrap_or(0.0)
    }
}

/// Runs a command that writes `perf.data`, and checks that both tools give each function one share.
#[track_caller]
fn compare(host: Host, record: &str) -> Reports {
    let output = host.succeed(&format!(
        "cd $(mktemp -d); export HOME=$PWD PATH=$PATH:/lab/run; alias record='perf record --quiet --no-bpf-event -o perf.data'
         {record} || exit
         vmm-passthrough report --folded perf.data || exit; echo ========
         perf report -i perf.data --stdio --no-children --no-group --no-branch-stack -g none -F period,sym -t '|' 2> /dev/null; rm -r $PWD"
    ));
    let (folded, perfs) = output.stdout.split_once("========\n").unwrap();
    let first_event = perfs.split("# Samples:").nth(1).unwrap();
    let rows = first_event
        .lines()
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| line.split_once('|'));
    let perfs = shares(rows.map(|(period, symbol)| {
        (as_other_builds_name(symbol.trim()["[.] ".len()..].trim()), period.trim())
    }));
    let ours = shares(folded.lines().map(|line| {
        let (stack, weight) = line.rsplit_once(' ').unwrap();
        let name = stack.rsplit(';').find(|frame| !frame.ends_with("_[i]")).unwrap();
        (name.trim_end_matches("_[g]"), weight)
    }));
    for name in ours.keys().chain(perfs.keys()) {
        let [own, other] = [&ours, &perfs].map(|shares| shares.get(name));
        assert!(
            own.zip(other).is_some_and(|(own, other)| (own - other).abs() < 0.1),
            "{name} has {own:?}%, and {other:?}% by perf"
        );
    }
    Reports { folded: folded.into(), shares: ours, warnings: output.stderr.clone() }
}

/// Checks that each function was sampled, too.
#[track_caller]
fn compare_program(host: Host, record: &str, functions: &[&str]) -> Reports {
    let reports = compare(host, record);
    for function in functions {
        assert!(reports.shares.contains_key(*function), "{function} is missing");
    }
    reports
}

const IN_C: [&str; 4] = ["a", "b", "c", "f"];
const TURNS: u32 = 10_000_000;

pub fn each_form_of_recording_gives_perfs_shares() {
    for options in [
        "",
        "-e task-clock -c 250000",
        "-e cpu-clock:S",
        "-e cpu-clock --no-period -F 999",
        "-z",
        "-g --threads -z",
        "-k monotonic --buildid-mmap --sample-cpu -d --intr-regs",
        "-a --sample-identifier",
    ] {
        compare_program(Amd, &format!("record {options} in_c {TURNS}"), &IN_C);
    }
    compare_program(Amd, &format!("record -o - in_c {TURNS} > perf.data"), &IN_C);
}

#[test]
#[ignore = "needs the lab"]
fn event_that_is_left_out_is_named_and_one_that_is_not_time_is_read() {
    let group = format!("record -g -e '{{cpu-clock,task-clock}}:S' in_c {TURNS}");
    assert!(compare_program(Amd, &group, &IN_C).warnings.contains("left out: task-clock"));
    compare_program(Amd, "record -e page-faults -c 1 in_c 1", &["_start"]);
}

pub fn each_spelling_of_a_hardware_event_gives_perfs_shares() {
    for events in
        ["cycles:u", "cpu/cpu-cycles/", "r003c:u", "instructions -b", "'{cycles,instructions}:Su'"]
    {
        compare_program(Shim, &format!("record -N -c 20011 -e {events} in_c 50000"), &IN_C);
    }
}

#[test]
#[ignore = "needs the lab"]
fn callers_and_inlined_functions_come_from_frame_pointers_and_from_dwarf() {
    for (options, program) in [
        ("-g", "in_c"),
        ("--call-graph dwarf", "no_frames"),
        ("--call-graph dwarf -z", "debug_link"),
    ] {
        let reports =
            compare_program(Amd, &format!("record -F 500 {options} {program} {TURNS}"), &IN_C);
        for (stack, function) in [(";main;b;a;", "a"), (";main;c;", "c"), (";main;f;", "f")] {
            // A sample may fall on the few instructions around a loop.
            let with_callers = reports.share_of(&format!("{stack}spin_[i];"));
            assert!(with_callers > 0.8 * reports.shares[function], "{stack}");
        }
    }
}

#[test]
#[ignore = "needs the lab"]
fn each_kind_of_program_gets_perfs_names() {
    let by_id = "mkdir -p /usr/lib/debug/.build-id/01
                 cp /lab/run/build_id.symbols /usr/lib/debug/.build-id/01/23456789012345678901234567890123456789.debug;";
    for (before, program, functions) in [
        (by_id, "build_id", &IN_C[..]),
        ("", "uses_library", &["in_library", "in_library@plt"]),
        (
            "",
            "in_cpp",
            &["shapes::measure<long>", "shapes::Circle::roll", "(anonymous namespace)::overload"],
        ),
        ("", "in_rust", &["<traits::Circle as traits::Shape>::roll"]),
        ("", "jit", &["JS:*hot loop.js:1"]),
    ] {
        compare_program(Amd, &format!("{before} record {program} {TURNS}"), functions);
    }
}

#[test]
#[ignore = "needs the lab"]
fn program_that_was_rebuilt_since_is_read_from_perfs_cache() {
    let record = format!("cp /lab/run/in_c app; record ./app {TURNS}; rm app; cp /lab/run/jit app");
    compare_program(Amd, &record, &IN_C);
}

pub fn guests_generated_code_is_named_by_either_method() {
    let host = Amd.succeed(&format!(
        "cd $(mktemp -d); export HOME=$PWD
         vmm --profile by-host,period=500k -- /lab/run/jit {TURNS} &&
         vmm --profile by=guest/,delegation=full --copy /lab/run/jit --copy-out perf.data -- perf record --threads -z /lab/run/jit {TURNS} &&
         vmm-passthrough report --folded by-host by=guest"
    ));
    for vm in ["by-host;", "by=guest;"] {
        assert!(
            host.stdout
                .lines()
                .any(|line| line.starts_with(vm) && line.contains(";JS:*hot loop.js:1 ")),
            "{vm}"
        );
    }
}

/// Its kernel is not the host's, and has been moved by KASLR.
pub fn perf_on_the_host_names_the_kernel_of_a_guests_recording() {
    let record = "vmm-passthrough --kernel /lab/run/vmlinuz-cloud --copy /bin/dd --copy-out perf.data -- \
                  perf record --quiet --no-bpf-event dd if=/dev/urandom of=/dev/null bs=1M count=20 status=none";
    let reports = compare_program(Amd, record, &["chacha_permute"]);
    assert!(!reports.warnings.contains("kernel"));
}

#[test]
#[ignore = "needs the lab"]
fn recording_with_no_samples_is_warned_of_first() {
    let host = Amd.succeed("cd $(mktemp -d); perf record -q -o perf.data -e major-faults -c 999 true; vmm-passthrough report perf.data 2>&1");
    assert!(
        host.stdout.starts_with("warning: ") && host.stdout.contains("no samples of major-faults")
    );
}
