//! Guests without KVM, measured in wall time directly on this machine.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use lab::ThisMachine;
use lab::build::{self, Step};

use super::table::Table;
use super::targets::Target;
use crate::comparison::{CALL_TREE, figure, share_in, system_with_virtme_ng, worst_share_error};

const RUN: &str = r#"vmm-passthrough run --hypervisor qemu --kernel "$KERNEL""#;
const STAT: &str = r#"vmm-passthrough stat --hypervisor qemu --kernel "$KERNEL""#;
/// Each way of running a workload gets this many turns, between those of the others.
const ROUNDS: usize = 5;

/// A real program, and the worst case for a cost on each block: a loop of two instructions.
const WORKLOADS: [(&str, &str); 2] = [
    ("bzip2", "stopwatch sh -c 'busybox bzip2 < small > /dev/null; echo'"),
    ("call_tree", "stopwatch call_tree 50000000"),
];
const NATIVE_SECONDS: f64 = 10.0;

/// Gives a command that does so many units of work.
type Work = fn(u32) -> String;

struct Bench(ThisMachine);

impl Bench {
    fn output(&self, command: &str) -> Result<String> {
        let output = self.0.output(command)?;
        ensure!(output.status == 0, "`{command}` failed:\n{}{}", output.stdout, output.stderr);
        Ok(output.stdout)
    }

    fn seconds(&self, command: &str) -> Result<f64> {
        let start = Instant::now();
        self.output(command).map(|_| start.elapsed().as_secs_f64())
    }

    /// A figure that a workload prints in a guest after each of the beginnings. It is the least of the
    /// rounds, as whatever else the machine does can only add to it.
    fn least<const N: usize>(
        &self,
        options: [&str; N],
        workload: &str,
        name: &str,
    ) -> Result<[f64; N]> {
        let mut least = [f64::INFINITY; N];
        for (index, options) in options.iter().enumerate().cycle().take(N * ROUNDS) {
            let output = self.output(&format!("rm -rf profile; {RUN} {options} {workload}"))?;
            least[index] = least[index].min(figure(&output, name)?);
        }
        Ok(least)
    }

    /// By the guest's perf, and by `--profile`, as shares of what the six functions have together.
    fn share_errors(&self) -> Result<[f64; 2]> {
        let by_perf = self.output(&format!("{RUN} -- ./profile_call_tree 100000000 499979"))?;
        // A shared core changes its speed for seconds at a time, so each function gets many short turns.
        let by_profile = self.output(&format!(
            r#"{RUN} --profile shares -- sh -c 'for turn in $(seq 100); do call_tree 5000000; done' > /dev/null &&
               vmm-passthrough report --folded shares |
               awk -F '[; ]' '{{ sum[$(NF - 1)] += $NF }} END {{ for (name in sum) print sum[name] "% " name }}'"#
        ))?;
        Ok([by_perf, by_profile].map(|report| {
            let total: f64 =
                CALL_TREE.iter().map(|(function, _)| share_in(&report, function)).sum();
            worst_share_error(|function| {
                100.0 * share_in(&report, function) / total.max(f64::MIN_POSITIVE)
            })
        }))
    }

    /// Alone, under `stat`, and under cachegrind for the same two counts.
    fn counting_seconds(&self, work: Work) -> Result<[f64; 3]> {
        let unit = self.seconds(&work(10))? / 10.0;
        let work =
            work((1..1000).find(|&units| f64::from(units) * unit >= NATIVE_SECONDS).unwrap_or(1));
        let cachegrind = format!(
            "VALGRIND_LIB='{0}/libexec/valgrind' '{0}/bin/valgrind.bin' --tool=cachegrind --cache-sim=no --branch-sim=yes --cachegrind-out-file=/dev/null",
            build::valgrind()?.display()
        );
        let under = |counter: &str| self.seconds(&format!("{counter} {work}"));
        Ok([under("")?, under(&format!("{STAT} --"))?, under(&cachegrind)?])
    }

    /// `run -- true` and virtme-ng, in one Debian system and with its kernel.
    fn launch_ticks(&self) -> Result<[f64; 2]> {
        let launchers = [
            ("ours", "vmm-passthrough run --hypervisor qemu --memory size=512M --kernel"),
            ("theirs", "vng --disable-kvm --cpus 1 --memory 512M --run"),
        ];
        let round = launchers.map(|(name, launcher)| {
            format!(r#"stopwatch sh -c "{launcher} /boot/vmlinuz-* -- true && echo {name}";"#)
        });
        let output = self.output(&format!(
            "TAR_OPTIONS='--exclude=./dev/* --no-same-owner' unshare --map-root-user --mount ./in_system 'cd /root; {}' '{}'",
            round.concat().repeat(2),
            build::cache_folder()?.display()
        ))?;
        let least = |name| {
            let lines = output.lines().filter(|line| line.starts_with(name));
            lines
                .map(|line| figure(line, "at"))
                .try_fold(f64::NAN, |least, ticks| ticks.map(|ticks| least.min(ticks)))
        };
        Ok([least("ours")?, least("theirs")?])
    }
}

fn prepare(more_files: Vec<PathBuf>) -> Result<Bench> {
    ThisMachine::prepare()?;
    let files = [build::workloads()?, vec![build::busybox()?], more_files].concat();
    let bench = Bench(ThisMachine::with_files(&files)?);
    // The kernel's file begins with padding, and this part is its code.
    bench.output(r#"head -c 5000000 "$KERNEL" | tail -c 500000 > small"#).map(|_| bench)
}

fn target(name: &str, measured: f64, limit: f64) -> Target {
    Target::new(format!("translated: {name}"), Some(measured), limit)
}

/// The accuracy and the cost of counting and of profiles.
pub fn overheads() -> Result<Vec<Target>> {
    let (bench, step) = (prepare(Vec::new())?, Step::begin("Measuring guests without KVM"));
    let [by_perf, by_profile] = bench.share_errors()?;
    let mut targets = vec![
        target("worst error of a share by the guest's perf, in points", by_perf, 0.5),
        target("worst error of a share by --profile, in points", by_profile, 2.0),
    ];
    let ways = [
        "--pmu mode=off --",
        "-- perf stat -o /dev/null -e instructions,branches",
        "--",
        "--profile profile --",
    ];
    for (name, workload) in WORKLOADS {
        let [without, counting, alone, profiled] = bench.least(ways, workload, "at")?;
        targets.push(target(&format!("counting / no PMU, {name}"), counting / without, 1.25));
        let percent = 100.0 * (profiled / alone - 1.0);
        targets.push(target(&format!("percent that --profile slows {name}"), percent, 0.94));
    }
    let [alone, profiled] = bench.least([ways[2], ways[3]], "time_gaps", "lost")?;
    targets.push(target(
        "percent of the time that --profile interrupts",
        (profiled - alone) / 1e4,
        0.94,
    ));
    step.finish();
    Ok(targets)
}

/// `stat` beside cachegrind, and `run` beside virtme-ng.
pub fn rivals() -> Result<(Table, Vec<Target>)> {
    let bench = prepare(vec![system_with_virtme_ng()?])?;
    let step = Step::begin("Comparing with cachegrind and virtme-ng");
    let (columns, mut targets) = (["alone", "stat", "cachegrind"], Vec::new());
    let title = "Seconds of wall time on this machine, to count a program";
    let mut table = Table::new("translation", title, &columns).of_mixed_units();
    let works: [(&str, Work); 2] = [
        ("bzip2", |units| {
            format!("busybox bzip2 -c {} > /dev/null", "small ".repeat(units as usize))
        }),
        ("call_tree", |units| format!("./call_tree {units}00000000 > /dev/null")),
    ];
    for (name, work) in works {
        let seconds @ [_, ours, cachegrind] = bench.counting_seconds(work)?;
        table.add_row(name, 1, |column| {
            Some(seconds[columns.iter().position(|&one| one == column)?])
        });
        targets.push(target(&format!("stat / cachegrind, {name}"), ours / cachegrind, 1.0));
    }
    let [ours, theirs] = bench.launch_ticks()?;
    targets.push(target("`run -- true` / virtme-ng's", ours / theirs, 0.5));
    step.finish();
    Ok((table, targets))
}
