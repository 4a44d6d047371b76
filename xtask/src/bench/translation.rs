//! Guests without KVM, measured in wall time directly on this machine.

use std::time::Instant;

use anyhow::{Result, ensure};
use lab::ThisMachine;
use lab::build::{self, Step};

use super::table::Table;
use super::targets::Target;
use crate::comparison::{figure, share_in, system_with_virtme_ng, worst_share_error};

const RUN: &str = r#"vmm-passthrough run --hypervisor qemu --kernel "$KERNEL""#;
const STAT: &str = r#"vmm-passthrough stat --hypervisor qemu --kernel "$KERNEL""#;
/// Each way of running a workload gets this many turns, between those of the others.
const ROUNDS: usize = 7;

/// A real program, and the worst case for a cost on each block: a loop of two instructions.
const WORKLOADS: [(&str, &str); 2] = [
    ("bzip2", "stopwatch sh -c 'busybox bzip2 < small > /dev/null; echo'"),
    ("call_tree", "stopwatch call_tree 200000000"),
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

    /// The time that a workload takes in a guest after each of the beginnings. It is the least of the
    /// rounds, as whatever else the machine does can only add to it.
    fn ticks<const N: usize>(&self, options: [&str; N], workload: &str) -> Result<[f64; N]> {
        let mut least = [f64::INFINITY; N];
        for (index, options) in options.iter().enumerate().cycle().take(N * ROUNDS) {
            let output = self.output(&format!("rm -rf profile; {RUN} {options} {workload}"))?;
            least[index] = least[index].min(figure(&output, "at")?);
        }
        Ok(least)
    }

    /// By the guest's perf, and by `--profile`.
    fn share_errors(&self) -> Result<[f64; 2]> {
        let by_perf = self.output(&format!("{RUN} -- ./profile_call_tree 100000000 499979"))?;
        let by_profile = self.output(&format!(
            "{RUN} --profile shares -- call_tree 400000000 && vmm-passthrough report shares | sed -n '/^Functions/,/^$/p'"
        ))?;
        Ok([by_perf, by_profile]
            .map(|report| worst_share_error(|function| share_in(&report, function))))
    }

    /// Alone, under `stat`, and under cachegrind for the same two counts.
    fn counting_seconds(&self, work: Work) -> Result<[f64; 3]> {
        let unit = self.seconds(&work(1))?;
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

pub fn measure() -> Result<(Vec<Table>, Vec<Target>)> {
    ThisMachine::prepare()?;
    let files = [build::workloads()?, vec![build::busybox()?, system_with_virtme_ng()?]].concat();
    let bench = Bench(ThisMachine::with_files(&files)?);
    bench.output(r#"head -c 2000000 "$KERNEL" > small"#)?;
    let step = Step::begin("Measuring guests without KVM");

    let mut targets = Vec::new();
    let mut add = |name: &str, measured, limit| {
        targets.push(Target::new(format!("translated: {name}"), Some(measured), limit));
    };
    let [by_perf, by_profile] = bench.share_errors()?;
    add("worst error of a share by the guest's perf, in points", by_perf, 0.5);
    add("worst error of a share by --profile, in points", by_profile, 2.0);
    for (name, workload) in WORKLOADS {
        let [without, counting, alone, profiled] = bench.ticks(
            [
                "--pmu mode=off --",
                "-- perf stat -o /dev/null -e instructions,branches",
                "--",
                "--profile profile --",
            ],
            workload,
        )?;
        add(&format!("counting / no PMU, {name}"), counting / without, 1.25);
        add(
            &format!("percent that --profile slows {name}"),
            100.0 * (profiled / alone - 1.0),
            0.94,
        );
    }

    let columns = ["alone", "stat", "cachegrind"];
    let mut table = Table::new(
        "translation",
        "Seconds of wall time on this machine, to count a program",
        &columns,
    )
    .of_mixed_units();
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
        add(&format!("stat / cachegrind, {name}"), ours / cachegrind, 1.0);
    }
    let [ours, theirs] = bench.launch_ticks()?;
    add("`run -- true` / virtme-ng's", ours / theirs, 0.5);
    step.finish();
    Ok((vec![table], targets))
}
