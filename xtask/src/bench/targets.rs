//! The figures that the project holds itself to.

use anyhow::{Result, ensure};

use super::jobs::{
    BARE, CPUID_EXITS, FEATURES, FREQUENCIES, FULL_BUFFERS, GUESTS, LARGE_SAMPLES, LBR_PMIS,
    ON_LINUX_7, OURS, QEMU, STOCK, STOCK_OFF, Scale, UPSTREAM, VIRTME_NG, WITHOUT_FEATURES, ZENS,
};
use super::machine_tables::{
    SHARE_WORK, TRANSFERS, launch_ticks, own_mebibytes, server_overhead, slowdown,
};
use super::results::Results;
use super::table::Table;
use super::tables::{TRUE_SHARES, against, exits_with_pebs, per_pmi};

fn worst(figures: impl IntoIterator<Item = Option<f64>>) -> Option<f64> {
    figures.into_iter().try_fold(0.0, |worst: f64, figure| Some(worst.max(figure?)))
}

/// A figure, unless its jobs were not run, and the most that it may be.
pub struct Target {
    name: String,
    measured: Option<f64>,
    limit: f64,
}

impl Target {
    pub fn new(name: impl Into<String>, measured: Option<f64>, limit: f64) -> Self {
        Self { name: name.into(), measured, limit }
    }

    /// As shown: a stray exit in a thousand PMIs is no miss.
    fn is_missed(&self) -> bool {
        let hundredths = |figure: f64| (100.0 * figure).round();
        self.measured.is_some_and(|measured| {
            measured.is_nan() || hundredths(measured) > hundredths(self.limit)
        })
    }
}

pub fn table(targets: &[Target]) -> Table {
    let mut table = Table::new("targets", "Targets", &["measured", "at most"]).of_mixed_units();
    for target in targets {
        let name = format!("{}{}", target.name, if target.is_missed() { " (MISSED)" } else { "" });
        table.add_row(name, 2, |column| {
            target
                .measured
                .map(|measured| if column == "measured" { measured } else { target.limit })
        });
    }
    table
}

/// Fails if a target is missed, or if every job was run and it still has no figure.
pub fn check(targets: &[Target], ran_every_job: bool) -> Result<()> {
    let failure = |target: &Target| match target.measured {
        Some(measured) => (target.is_missed())
            .then(|| format!("\n  {}: {measured:.2}, over {:.2}", target.name, target.limit)),
        None => ran_every_job.then(|| format!("\n  {}: not measured", target.name)),
    };
    let failures: String = targets.iter().filter_map(failure).collect();
    ensure!(
        failures.is_empty(),
        "targets were missed:{failures}\n  try: cargo xtask lab --profile, to see where the ticks go"
    );
    Ok(())
}

pub fn all(results: &Results, scale: Scale) -> Vec<Target> {
    let mut targets = Vec::new();
    let mut add = |name: &str, measured: Option<f64>, limit: f64| {
        targets.push(Target::new(name, measured, limit));
    };
    let operation = |column, label, name| results.get("operations", column, label, name);
    let ratio = |job, column, baseline, label| {
        let ticks = |column| results.get(job, column, label, "ticks");
        Some(ticks(column)? / ticks(baseline)?)
    };
    let [_, _, _, deferring @ ..] = GUESTS;

    for (mode, exits) in [("mediated", 2.0), ("deferred", 2.0), ("direct", 1.0), ("trusted", 0.0)] {
        add(&format!("exits per PMI, {mode}"), per_pmi(results, "sampling", mode, "exits"), exits);
    }
    // Starting and stopping the event takes exits too, with or without a PMI.
    let exits = |run| results.get("lbr", "deferred", run, "exits");
    let of_pmis = exits("lbr").zip(exits("idle")).map(|(sampling, idle)| sampling - idle);
    add("exits per PMI with LBR, deferred", of_pmis.map(|exits| exits / LBR_PMIS as f64), 2.0);
    let with_pebs = |label| exits_with_pebs(results, "direct", label);
    add("exits for 1,000 PEBS records, direct", with_pebs("pebs"), 0.0);
    add(
        "exits per full buffer of PEBS, direct",
        with_pebs("buffers").map(|exits| exits / FULL_BUFFERS as f64),
        1.0,
    );
    add("ticks with PEBS / bare host, direct", ratio(FEATURES, "direct", BARE, "buffers"), 1.2);
    add(
        "ticks with architectural LBR / bare host, direct",
        ratio(FEATURES, "direct", BARE, "lbr"),
        1.2,
    );
    add(
        "ticks with features unused / without them, direct",
        ratio(FEATURES, "direct", WITHOUT_FEATURES, "plain"),
        1.0,
    );
    let accesses = |label| worst(deferring.map(|mode| operation(mode, label, "msr_accesses")));
    add("MSR accesses on an exit that emulates nothing", accesses("fault"), 1.0);
    add(
        "the same with no counter running",
        worst(["fault_no_counter", "fault_counter_stopped"].map(accesses)),
        0.0,
    );
    for (series, sampling, operations) in
        [("", "sampling", "operations"), (", on Linux 7", ON_LINUX_7, ON_LINUX_7)]
    {
        for (mode, limit) in [("deferred", 1.8), ("direct", 1.15), ("trusted", 1.02)] {
            let name = format!("ticks for 1,000 PMIs / bare host, {mode}{series}");
            add(&name, against(results, sampling, mode, BARE), limit);
        }
        let percent = against(results, sampling, "direct", UPSTREAM).map(|share| 100.0 * share);
        add(&format!("direct's ticks, in percent of upstream's{series}"), percent, 100.0 / 2.9);
        for mode in deferring {
            let ratios = CPUID_EXITS.map(|label| ratio(operations, mode, STOCK, label));
            add(&format!("CPUID exit / stock KVM, at worst, {mode}{series}"), worst(ratios), 1.0);
        }
        let switch = ratio(operations, "direct", STOCK, "vcpu_switch");
        add(&format!("a switch of vCPUs / stock KVM, direct{series}"), switch, 1.15);
    }
    let [(zen_4, _), _] = ZENS;
    for (mode, exits, limit) in [("deferred", 1.0, 1.7), ("direct", 0.0, 1.1)] {
        add(
            &format!("exits per PMI, {mode}, on Zen 4"),
            per_pmi(results, zen_4, mode, "exits"),
            exits,
        );
        let name = format!("ticks for 1,000 PMIs / bare host, {mode}, on Zen 4");
        add(&name, against(results, zen_4, mode, BARE), limit);
    }
    add("direct's ticks / upstream's, on Zen 4", against(results, zen_4, "direct", UPSTREAM), 0.5);
    for (zen, _) in ZENS {
        let ratios = deferring.map(|mode| CPUID_EXITS.map(|label| ratio(zen, mode, STOCK, label)));
        add(&format!("CPUID exit / stock KVM, at worst, on {zen}"), worst(ratios.concat()), 1.0);
    }
    let both_off = ratio("operations", "off", STOCK_OFF, "cpuid");
    add("CPUID exit / stock KVM, both with the PMU off", both_off, 0.99);

    let traced_write = |mode| {
        Some(
            operation(mode, "cr3_write_traced", "ticks")?
                / operation(mode, "cpuid_no_counter", "ticks")?,
        )
    };
    for mode in ["off"].into_iter().chain(deferring) {
        add(&format!("traced CR3 write / CPUID exit, no counter, {mode}"), traced_write(mode), 0.5);
    }

    let error = |mode| {
        worst(TRUE_SHARES.map(|(function, truth)| {
            Some((results.get("profile", mode, "share", function)? - truth).abs())
        }))
    };
    add("worst error of a share, in points", worst(deferring.map(error)), 0.5);

    let lost = |column| -> Option<f64> {
        FREQUENCIES
            .iter()
            .map(|&hertz| {
                results.get(LARGE_SAMPLES, column, &scale.frequency(hertz).to_string(), "lost")
            })
            .sum()
    };
    if let (Some(stock), Some(bare)) = (lost(STOCK), lost(BARE)) {
        let name = format!("samples lost, direct, where stock KVM loses {stock}");
        add(&name, lost("direct"), 1.2 * bare);
    }

    let overheads = server_overhead(results, "direct").zip(server_overhead(results, BARE));
    add(
        "points that profiling nginx costs direct beyond the bare host",
        overheads.map(|(direct, bare)| direct - bare),
        0.5,
    );
    add(
        "percent that --profile slows a guest, with the PMU",
        slowdown(results, "profile, PMU"),
        0.4,
    );
    let against_qemu = |label, name| {
        Some(
            results.get("microvm", OURS, label, name)?
                / results.get("microvm", QEMU, label, name)?,
        )
    };
    add("ticks to the guest's init / QEMU's", against_qemu("init", "at"), 1.0);
    add("MiB of the VMM's own", own_mebibytes(results, OURS), 5.0);
    let transfers = TRANSFERS.map(|(label, _)| against_qemu(label, "ticks"));
    add("ticks for the disk / QEMU's, at worst", worst(transfers), 1.0);
    let shared = SHARE_WORK.map(|(label, _)| against_qemu(label, "ticks"));
    add("ticks in a share / QEMU's with virtiofsd, at worst", worst(shared), 1.0);
    let launches = launch_ticks(results, OURS).zip(launch_ticks(results, VIRTME_NG));
    add("ticks for `run -- true` / virtme-ng's", launches.map(|(ours, its)| ours / its), 1.0 / 3.0);
    let serving = |column| results.get("server", column, "alone", "ticks");
    let slowdown = serving("direct").zip(serving(BARE)).map(|(direct, bare)| direct / bare);
    add("ticks for nginx / bare host, direct", slowdown, 1.0 / 0.8);
    targets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figure_over_its_limit_or_absent_from_a_whole_run_is_an_error_that_names_it() {
        let outcome = |measured, ran_every_job| {
            let target = Target::new("exits", measured, 1.0);
            check(&[target], ran_every_job).map_err(|error| error.to_string())
        };
        assert_eq!([outcome(Some(1.004), true), outcome(None, false)], [Ok(()), Ok(())]);
        assert!(outcome(Some(1.01), false).unwrap_err().contains("exits: 1.01, over 1.00"));
        assert!(outcome(Some(f64::NAN), false).is_err());
        assert!(outcome(None, true).unwrap_err().contains("exits: not measured"));
    }
}
