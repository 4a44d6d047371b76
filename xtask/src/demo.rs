//! `cargo xtask demo`: perf in a translated guest, and then in one with passthrough, beside the bare host and stock KVM.

use std::thread;

use anyhow::{Context, Result, ensure};
use lab::build::{self, HostPrograms, PREBUILT_ARGUMENTS, Step};
use lab::{ThisMachine, Vendor};

use crate::comparison::{
    HostCommand, Runner, Site, figure, print_table, share_in, worst_share_error,
};

const RECORDED: &str =
    "perf record and perf report, in that guest (the truth is 30, 20, 20, 10, 10, 10):";

/// What `branch_loop` found: 100,000 user branches, sampled every 100.
struct Sampling {
    samples: f64,
    ticks: f64,
    exits: f64,
}

impl Sampling {
    fn parse(output: &str) -> Result<Self> {
        Ok(Self {
            samples: figure(output, "samples")?,
            ticks: figure(output, "ticks")?,
            exits: figure(output, "exits")?,
        })
    }

    fn exits_per_pmi(&self) -> f64 {
        self.exits / self.samples
    }
}

/// What the workloads printed on one platform.
struct Column {
    name: &'static str,
    output: String,
}

impl Column {
    /// In a guest with these options, or else on the bare host.
    fn measure(runner: &mut Runner, name: &'static str, options: Option<&str>) -> Result<Self> {
        // The lab runs a two-hundredth of the work, and takes about as many samples of it.
        let (turns, period) =
            if runner.site == Site::Lab { (500_000, 4_999) } else { (100_000_000, 499_979) };
        let workloads = format!(
            "echo == sampling; ./branch_loop && echo == rdpmc && ./read_counter && ./profile_call_tree {turns} {period}"
        );
        let command = match options {
            Some(options) if runner.site == Site::Lab => {
                let options = format!("{options} --cmdline '{PREBUILT_ARGUMENTS}'");
                runner.site.in_guest(&options, &workloads)
            }
            Some(options) => runner.site.in_guest(options, &workloads),
            None => HostCommand::bare(workloads),
        };
        runner.prepare(&command)?;
        let step = Step::begin(format!("Profiling: {name}"));
        let output = runner.run(&command)?;
        step.finish();
        Ok(Self { name, output })
    }

    fn section(&self, title: &str) -> Result<&str> {
        let section = self
            .output
            .split("== ")
            .find_map(|section| section.strip_prefix(title)?.strip_prefix('\n'));
        section.with_context(|| format!("no {title} section in:\n{}", self.output))
    }

    fn sampling(&self) -> Result<Sampling> {
        Sampling::parse(self.section("sampling")?)
    }

    fn slowdown_percent(&self) -> Result<f64> {
        Ok(100.0
            * (figure(self.section("record")?, "ticks")?
                / figure(self.section("alone")?, "ticks")?
                - 1.0))
    }

    fn worst_share_error(&self) -> Result<f64> {
        self.section("report")
            .map(|report| worst_share_error(|function| share_in(report, function)))
    }
}

fn print_section(heading: &str, text: &str) {
    println!("\n{heading}");
    // perf's seconds mean nothing in the lab, and its columns of dashes nothing anywhere.
    for line in text.lines().filter(|line| !line.trim().is_empty() && !line.contains(" seconds ")) {
        println!("  {}", line.trim_end_matches([' ', '-']));
    }
}

/// Runs two jobs at once.
fn both<A: Send, B>(
    first: impl FnOnce() -> Result<A> + Send,
    second: impl FnOnce() -> Result<B>,
) -> Result<(A, B)> {
    thread::scope(|scope| {
        let (first, second) = (scope.spawn(first), second());
        Ok((first.join().expect("jobs do not panic")?, second?))
    })
}

/// The part that needs nothing of this machine, and no lab.
fn without_kvm() -> Result<()> {
    // This is first, so that a machine without a mirror hears of it before any long build.
    build::busybox()?;
    let fetch = || ThisMachine::prepare().and_then(|()| build::workloads());
    let (_, workloads) = both(HostPrograms::build, fetch)?;

    let step = Step::begin("Profiling: a guest without KVM");
    let run = "vmm-passthrough run --hypervisor qemu --kernel \"$KERNEL\"";
    let output = ThisMachine::with_files(&workloads)?.output(&format!(
        "{run} -- ./profile_call_tree 20000000 99991 && {run} --profile one -- ./call_tree > /dev/null &&
         echo == one && vmm-passthrough report one --top 8 | sed -n '/^Layers/,/^$/p; /^Functions/,/^$/p'"
    ))?;
    ensure!(
        output.status == 0,
        "the guest without KVM failed:\n{}{}",
        output.stdout,
        output.stderr
    );
    step.finish();

    let guest = Column { name: "software", output: output.stdout };
    print_section(
        "perf stat, in a guest on this machine with no KVM and no PMU:",
        guest.section("stat")?,
    );
    print_section(RECORDED, guest.section("report")?);
    print_section("--profile of the same program, from the host:", guest.section("one")?);
    println!(
        "\nTranslated by QEMU: these are not hardware figures, and a cycle is one instruction.\n"
    );
    Ok(())
}

fn prepare_lab() -> Result<()> {
    both(|| Vendor::Intel.prepare(), || build::prebuilt_host(false)).map(drop)
}

fn measure_all(site: Site) -> Result<[Column; 3]> {
    let without_shim = || {
        let mut runner = Runner::prebuilt(site)?;
        let bare = Column::measure(&mut runner, "bare host", None)?;
        Ok((bare, Column::measure(&mut runner, "stock KVM", Some("--pmu mode=emulated"))?))
    };
    let with_shim =
        || Column::measure(&mut Runner::prebuilt(site)?, "passthrough", Some("--pmu-passthrough"));
    // Only the lab's figures do not depend on what else this machine is doing.
    let ((bare, stock), passthrough) = match site {
        Site::Lab => prepare_lab().and_then(|()| both(without_shim, with_shim))?,
        Site::RealHost => (without_shim()?, with_shim()?),
    };
    Ok([bare, stock, passthrough])
}

pub fn run() -> Result<()> {
    without_kvm()?;
    let site = Site::choose()?;
    let columns = measure_all(site)?;
    let [bare, _, passthrough] = &columns;

    print_section("perf stat, in a guest with --pmu-passthrough:", passthrough.section("stat")?);
    print_section(RECORDED, passthrough.section("report")?);

    let bare_ticks = bare.sampling()?.ticks;
    let row = |label: &str, cell: &dyn Fn(&Column) -> Result<String>| {
        std::iter::once(Ok(label.to_owned()))
            .chain(columns.iter().map(cell))
            .collect::<Result<Vec<_>>>()
    };
    println!();
    print_table(&[
        row("", &|column| Ok(column.name.into()))?,
        row("slowdown under perf record", &|column| {
            Ok(format!("{:.0}%", column.slowdown_percent()?))
        })?,
        row("worst error of a share, in points", &|column| {
            Ok(format!("{:.2}", column.worst_share_error()?))
        })?,
        row("samples of 100,000 branches, 1 in 100", &|column| {
            Ok(column.sampling()?.samples.to_string())
        })?,
        row("  ticks for them, against the bare host", &|column| {
            Ok(format!("{:.2}x", column.sampling()?.ticks / bare_ticks))
        })?,
        row("  VM exits per sample", &|column| {
            Ok(site.exits(column.sampling()?.exits_per_pmi(), 1))
        })?,
        row("VM exits per RDPMC", &|column| {
            Ok(site.exits(figure(column.section("rdpmc")?, "rdpmc_exits")? / 1000.0, 0))
        })?,
    ]);
    println!("\n{}", site.footnote());
    Ok(())
}
