//! What this host can do, and what would make it do more.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fmt, fs};

use serde::Serialize;
use vpmu_core::{CoreKind, Cpu, Feature, HostPmu, Mode, Owner, Shim, Upstream};

use crate::kvm::open_kvm;
use crate::qemu::Qemu;
use vmm_error::{Error, Result, printable};

const FORMAT_VERSION: u32 = 1;
const MAX_PROCESSES: usize = 20;

/// A report on the host. It displays as text, and serializes as docs/usage.md describes.
#[derive(Debug, Serialize)]
pub struct Diagnosis {
    format_version: u32,
    cpu: Cpu,
    core_kinds: Vec<CoreKind>,
    kvm: Availability,
    qemu: Translator,
    shim: Option<Shim>,
    /// Unknown if KVM cannot be opened.
    upstream_pmu: Option<Upstream>,
    lbr: bool,
    pmu_holder: Holder,
    modes: BTreeMap<&'static str, Availability>,
    features: BTreeMap<&'static str, Availability>,
}

#[derive(Clone, Debug, Serialize)]
struct Availability {
    available: bool,
    reason: Option<String>,
    fix: Option<String>,
}

#[derive(Debug, Serialize)]
struct Translator {
    #[serde(flatten)]
    availability: Availability,
    path: Option<String>,
    version: Option<String>,
}

#[derive(Debug, Serialize)]
struct Holder {
    kind: Owner,
    /// The processes that have a perf event or a VM open, as far as this user may see.
    processes: Vec<Process>,
}

#[derive(Debug, Serialize)]
struct Process {
    pid: u32,
    name: String,
}

impl Availability {
    const YES: Self = Self { available: true, reason: None, fix: None };

    fn no(reason: impl ToString, fix: Option<String>) -> Self {
        Self { available: false, reason: Some(reason.to_string()), fix }
    }

    fn after(error: &Error) -> Self {
        Self::no(error, error.remedy().map(str::to_owned))
    }

    fn of_mode(host: &HostPmu, mode: Mode) -> Self {
        host.refusal(mode)
            .map_or(Self::YES, |refusal| Self::no(refusal, Some(refusal.remedy(mode))))
    }
}

impl Diagnosis {
    /// Examines the host, and changes nothing.
    pub fn of_this_host() -> Self {
        let host: Result<HostPmu> = open_kvm().and_then(|kvm| Ok(HostPmu::probe(&kvm)?));
        let cpu = Cpu::probe();
        let core_kinds = CoreKind::all_of(&cpu);
        let fastest = core_kinds.first().and_then(|kind| (0..).find(|&cpu| kind.contains(cpu)));
        let host = host.map(|host| host.on_cpus(fastest.as_slice()));
        let qemu = Qemu::find();
        let of_qemu = qemu.as_ref().map_or_else(Availability::after, |_| Availability::YES);
        let availability = |mode| match &host {
            Ok(host) => Availability::of_mode(host, mode),
            Err(_) if mode == Mode::Off && qemu.is_ok() => Availability::YES,
            Err(error) => Availability::after(error),
        };
        // What would bring a feature is said under the modes, if anything would.
        let of_feature = |feature| match host.as_ref().map(|host| host.refusal_of_feature(feature))
        {
            Ok(None) => Availability::YES,
            Ok(Some(refusal)) => Availability::no(refusal, None),
            Err(_) => Availability::no("it needs KVM", None),
        };
        let kind = host.as_ref().map_or(Owner::Unknown, |host| host.owner);
        let processes = match kind {
            Owner::Nobody => Vec::new(),
            Owner::Guests => processes_with_open(&["anon_inode:kvm-vm"]),
            Owner::HostPerf | Owner::Shared => {
                processes_with_open(&["anon_inode:[perf_event]", "anon_inode:kvm-vm"])
            }
            _ => processes_with_open(&["anon_inode:[perf_event]"]),
        };
        Self {
            format_version: FORMAT_VERSION,
            cpu: host.as_ref().map_or(cpu, |host| host.cpu.clone()),
            core_kinds,
            kvm: host.as_ref().map_or_else(Availability::after, |_| Availability::YES),
            modes: Mode::ALL
                .iter()
                .map(|&mode| (mode.name(), availability(mode)))
                .chain([(Mode::Software.name(), of_qemu.clone())])
                .collect(),
            features: Feature::ALL.iter().map(|&it| (it.name(), of_feature(it))).collect(),
            qemu: Translator {
                availability: of_qemu,
                path: qemu.as_ref().ok().map(|qemu| qemu.path.to_string_lossy().into()),
                version: qemu.ok().map(|qemu| qemu.version),
            },
            upstream_pmu: host.as_ref().ok().map(|host| host.upstream),
            lbr: host.as_ref().is_ok_and(HostPmu::has_lbr),
            pmu_holder: Holder { kind, processes },
            shim: host.ok().and_then(|host| host.shim),
        }
    }
}

fn processes_with_open(files: &[&str]) -> Vec<Process> {
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let is_wanted = |link: &Path| {
        fs::read_link(link).is_ok_and(|target| files.iter().any(|file| target == Path::new(file)))
    };
    entries("/proc".as_ref())
        .filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())))
        .filter(|(_, folder)| {
            entries(&folder.join("fd")).any(|descriptor| is_wanted(&descriptor.path()))
        })
        .map(|(pid, folder)| Process {
            pid,
            name: printable(&String::from_utf8_lossy(
                &fs::read(folder.join("comm")).unwrap_or_default(),
            )),
        })
        .take(MAX_PROCESSES)
        .collect()
}

impl fmt::Display for Availability {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(reason) = &self.reason else { return write!(out, "available") };
        write!(out, "not available: {reason}")?;
        self.fix.iter().try_for_each(|fix| write!(out, "\n{:14}try: {fix}", ""))
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self.kind {
            Owner::Nobody => "nobody",
            Owner::NmiWatchdog => "the NMI watchdog",
            Owner::HostPerf => {
                "perf events on the host, which may be those of a VM with an emulated PMU"
            }
            Owner::Guests => "VMs with passthrough",
            Owner::Shared => "shared: host perf and guests take turns on each CPU",
            _ => "unknown without the shim",
        })?;
        self.processes
            .iter()
            .try_for_each(|Process { pid, name }| write!(out, "\n{:14}{name} (pid {pid})", ""))
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Cpu {
            model,
            hybrid,
            perfmon_version,
            perfmon_v2,
            general_counters,
            fixed_counters,
            ..
        } = &self.cpu;
        writeln!(out, "CPU         {model}{}", if *hybrid { " (hybrid)" } else { "" })?;
        if let Some(fastest) = self.core_kinds.first() {
            let kinds = self.core_kinds.iter().map(|kind| format!("{} {}", kind.name, kind.cpus));
            writeln!(out, "Cores       {}", Vec::from_iter(kinds).join(", "))?;
            writeln!(
                out,
                "{:14}passthrough needs vCPUs pinned to one kind; what follows is for the {} cores",
                "", fastest.name
            )?;
        }
        match perfmon_version {
            0 if *general_counters == 0 => writeln!(out, "Perfmon     none")?,
            0 => {
                let with = if *perfmon_v2 { "with" } else { "without" };
                writeln!(out, "Perfmon     {general_counters} core counters, {with} PerfMonV2")?;
            }
            version => writeln!(
                out,
                "Perfmon     v{version}, {general_counters} general and {fixed_counters} fixed counters"
            )?,
        }
        writeln!(out, "KVM         {}", self.kvm)?;
        write!(out, "QEMU        {}", self.qemu.availability)?;
        if let Some((version, path)) = self.qemu.version.as_ref().zip(self.qemu.path.as_ref()) {
            write!(out, ": version {version}, at {}", printable(path))?;
        }
        writeln!(out)?;
        match &self.shim {
            Some(shim) => writeln!(out, "Shim        loaded, ABI version {}", shim.abi_version)?,
            None => writeln!(out, "Shim        not loaded")?,
        }
        match self.upstream_pmu {
            Some(Upstream::On) => writeln!(out, "Linux vPMU  on: it gives the mode mediated")?,
            Some(Upstream::Off) => writeln!(out, "Linux vPMU  off")?,
            _ => {}
        }
        writeln!(out, "PMU holder  {}\n\nModes", self.pmu_holder)?;
        for mode in Mode::ALL {
            writeln!(out, "  {mode:10}{}", self.modes[mode.name()])?;
        }
        let verdict = match self.qemu.availability.available {
            true => "available, on QEMU: its counts are not hardware figures",
            false => "not available: it needs QEMU, as above",
        };
        writeln!(out, "  {:10}{verdict}\n\nFeatures", Mode::Software)?;
        let mut names = Feature::ALL.iter().map(|feature| feature.name());
        names.try_for_each(|name| writeln!(out, "  {name:10}{}", self.features[name]))
    }
}
