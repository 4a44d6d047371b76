//! The VM's totals in Prometheus's text format.

use std::collections::BTreeMap;

use observe::{Meter, joules};
use vpmu_core::{Demotions, Mode, Pmis, Switches};

use super::http::Response;
use crate::supervisor::Supervisor;
use vmm_error::{Result, printable};

#[derive(Default)]
struct Page(String);

impl Page {
    /// By convention a name that ends in `_total` is a counter's.
    fn begin(&mut self, name: &str, help: &str) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.0 += &format!("# HELP vmm_{name} {help}\n# TYPE vmm_{name} {kind}\n");
    }

    /// The labels need no quoting: they are the VMM's own words, or IDs that it has checked.
    fn add<'a>(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        samples: impl IntoIterator<Item = (&'a str, u64)>,
    ) {
        self.begin(name, help);
        for (value, sample) in samples {
            let labels =
                if label.is_empty() { String::new() } else { format!("{{{label}=\"{value}\"}}") };
            self.0 += &format!("vmm_{name}{labels} {sample}\n");
        }
    }

    /// Processes are summed by name, so that a series outlives each of them.
    fn add_energy(&mut self, meter: &Meter) {
        let quoted = |text: &str| printable(text).replace('\\', r"\\").replace('"', "\\\"");
        let vm = quoted(&meter.ledger.vm);
        let mut by_name = BTreeMap::<_, u64>::new();
        for row in meter.ledger.rows() {
            *by_name.entry((row.kind, quoted(&row.process))).or_default() += row.microjoules;
        }
        self.begin("energy_joules_total", "The packages' energy, by whom it is charged to.");
        for ((kind, process), microjoules) in by_name {
            let labels = format!(r#"vm="{vm}",kind="{kind}",process="{process}""#);
            self.0 += &format!("vmm_energy_joules_total{{{labels}}} {}\n", joules(microjoules));
        }
        self.begin("energy_guest_watts", "The guest's power in the last slot.");
        self.0 += &format!("vmm_energy_guest_watts{{vm=\"{vm}\"}} {}\n", meter.ledger.watts);
        self.add(
            "energy_losses_total",
            "Runs that were dropped, or gaps in the trace.",
            "",
            [("", meter.losses())],
        );
    }
}

fn entries(map: &BTreeMap<String, u64>) -> impl Iterator<Item = (&str, u64)> {
    map.iter().map(|(key, &count)| (key.as_str(), count))
}

pub fn render(Supervisor { vm, observers, .. }: &Supervisor) -> Result<Response> {
    let statistics = vm.kvm()?.pmu.statistics()?;
    let Pmis { direct, trapped, reinjected, emulated, .. } = statistics.pmis;
    let Switches { loads, saves, refused, .. } = statistics.pmu_switches;
    let Demotions { blocking, flooding, .. } = statistics.demotions;
    let modes = Mode::ALL.iter().map(|&mode| (mode.name(), (mode == statistics.mode).into()));
    let routes = [
        ("direct", direct),
        ("trapped", trapped),
        ("reinjected", reinjected),
        ("emulated", emulated),
    ];

    let mut page = Page::default();
    page.add("paused", "Whether the VM is paused.", "", [("", vm.is_paused().into())]);
    page.add("pmu_mode", "1 for the mode of the guest's PMU.", "mode", modes);
    page.add("exits_total", "VM exits.", "reason", entries(&statistics.exits.by_reason));
    // A zero would pass for a count.
    let routes = routes.into_iter().skip(statistics.direct_pmis_uncounted.into());
    page.add("pmis_total", "PMIs, by how they reached the guest.", "route", routes);
    page.add(
        "entries_not_direct_total",
        "VM entries that had to trap NMIs.",
        "reason",
        entries(&statistics.entries_not_direct),
    );
    page.add(
        "pmu_switches_total",
        "Moves of the guest's PMU state.",
        "kind",
        [("load", loads), ("save", saves), ("refused", refused)],
    );
    page.add(
        "nmi_replays_total",
        "Host NMIs replayed by the timer.",
        "",
        [("", statistics.nmi_replays)],
    );
    page.add(
        "demotions_total",
        "vCPUs moved from direct to deferred.",
        "reason",
        [("blocking", blocking), ("flooding", flooding)],
    );

    let mut by_counter = BTreeMap::<_, Vec<_>>::new();
    for device in &vm.devices.virtio {
        for (counter, count) in device.counters() {
            by_counter.entry(counter).or_default().push((device.name.as_str(), count));
        }
    }
    for (counter, devices) in by_counter {
        page.add(
            &format!("device_{counter}_total"),
            &format!("The {counter} of vm.counters."),
            "device",
            devices,
        );
    }
    // A meter that has failed would pass for one that reads nothing.
    if let Some(meter) = observers.meter.as_ref().filter(|meter| meter.failure.is_none()) {
        page.add_energy(meter);
    }
    Ok(Response::text("text/plain; version=0.0.4", page.0))
}
