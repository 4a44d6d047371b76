//! What is run, and where.

use lab::build::Software;

use crate::comparison::{HostCommand, LabHost, Site};

pub const BARE: &str = "bare host";
pub const STOCK: &str = "stock KVM";
pub const STOCK_OFF: &str = "stock KVM, off";
/// Linux 7's own mediated vPMU.
pub const UPSTREAM: &str = "upstream";
/// The guests that have a PMU, by their column. But for the first two, that is the mode's name.
pub const GUESTS: [&str; 6] = [STOCK, UPSTREAM, "mediated", "deferred", "direct", "trusted"];

/// The highest, the middle and the lowest of the paper's, in hertz.
pub const FREQUENCIES: [u64; 3] = [10_000, 8_000, 6_000];
const PERFS_DEFAULT_FREQUENCY: u64 = 4_000;
const PAPERS_TURNS: u64 = 100_000_000;

/// The job whose samples are three times as large, and so leave perf less time.
pub const LARGE_SAMPLES: &str = "alone, with registers";

pub const ON_LINUX_7: &str = "Linux 7";
/// Each is a job, and the shape of its PMU.
pub const ZENS: [(&str, &str); 2] = [("Zen 4", "zen4"), ("Zen 2", "zen2")];
pub const CPUID_EXITS: [&str; 3] = ["cpuid", "cpuid_no_counter", "cpuid_counted"];

/// The numbers of PMIs in 100,000 branches.
pub const PMI_COUNTS: [u64; 4] = [0, 10, 100, 1000];
/// As many samples with their branches as `branch_loop` has room for.
pub const LBR_PMIS: u64 = 600;

pub const FEATURES: &str = "features";
/// A guest of that job that has none of them.
pub const WITHOUT_FEATURES: &str = "direct, without";
/// Each is a label, the arguments of `branch_loop`, and the samples that it takes.
pub const FEATURE_RUNS: [(&str, &str, u64); 5] = [
    ("plain", "100000 100", 1000),
    ("idle", "1000 2000 pebs", 0),
    ("pebs", "100000 100 pebs", 1000),
    ("buffers", "3000000 100 pebs", 30_000),
    ("lbr", "60000 100 lbr", 600),
];
/// Linux's buffer holds some 2,000 records, so the run `buffers` fills it this often.
pub const FULL_BUFFERS: u64 = 14;

pub const REQUESTS: u32 = 2000;
/// In nginx's own cycles, so that the same requests give the same number of samples everywhere.
const SERVER_PERIOD: u32 = 20_011;

pub const OBSERVERS: [(&str, &str); 5] = [
    ("none", ""),
    ("profile, PMU", "--profile observed"),
    ("profile, timer", "--profile observed --pmu mode=direct"),
    ("energy, CR3", "--energy tracer=cr3"),
    ("energy, PT", "--energy tracer=pt"),
];

pub const OURS: &str = "vmm-passthrough";
pub const QEMU: &str = "QEMU microvm";
pub const VIRTME_NG: &str = "virtme-ng";

/// How far `call_tree` and its sampling depart from the paper's, for the lab's sake.
#[derive(Clone, Copy)]
pub struct Scale {
    work_divisor: u64,
    frequency_factor: u64,
}

impl Scale {
    pub fn of(site: Site) -> Self {
        match site {
            Site::Lab => Self { work_divisor: 40, frequency_factor: 10 },
            Site::RealHost => Self { work_divisor: 1, frequency_factor: 1 },
        }
    }

    pub fn turns(self) -> u64 {
        PAPERS_TURNS / self.work_divisor
    }

    pub fn frequency(self, papers: u64) -> u64 {
        papers * self.frequency_factor
    }

    pub fn note(self) -> String {
        let Self { work_divisor, frequency_factor } = self;
        format!(
            "Tables III, IV, VIII and IX run 1/{work_divisor} of the paper's work, at {frequency_factor} times its frequencies."
        )
    }
}

pub struct Job {
    pub name: &'static str,
    pub column: &'static str,
    pub command: HostCommand,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Group {
    /// Table I: single MSR accesses and exits; and 1 to 8 VMs on one CPU
    Operations,
    /// Table II: a loop with 0 to 1,000 PMIs
    Sampling,
    /// Tables III and IV: perf record on a known call tree
    Profile,
    /// Tables VIII and IX, for one VM: lost samples
    Loss,
    /// The same beside a second VM, and on the host beside a VM
    Neighbours,
    /// Sampling with branch records
    Lbr,
    /// Sampling with PEBS and with architectural LBR, on the PMU of Sapphire Rapids
    Features,
    /// Sampling and exits with Linux 7 as the host and as the guest
    Linux7,
    /// Sampling and exits on AMD's Zen 4 and Zen 2
    Zen,
    /// Guest scope against domain scope
    Scope,
    /// Tables V and VI: nginx under wrk, with and without perf record
    Server,
    /// Booting, memory, the disk and a shared folder, beside QEMU's microvm machine
    Microvm,
    /// `run -- true` beside virtme-ng; it needs mmdebstrap
    Launch,
    /// What --profile and --energy cost a guest that computes
    Observers,
    /// Counting and profiles without KVM, directly on this machine, which should be idle
    Translation,
    /// Likewise, `stat` beside cachegrind and `run` beside virtme-ng; it needs mmdebstrap
    Cachegrind,
}

fn mode_of(column: &str) -> &str {
    match column {
        STOCK => "emulated",
        STOCK_OFF => "off",
        UPSTREAM => "mediated",
        mode => mode,
    }
}

fn host_of(column: &str) -> LabHost {
    match column {
        BARE | STOCK | STOCK_OFF => LabHost::Stock,
        UPSTREAM => LabHost::Upstream,
        _ => LabHost::Shim,
    }
}

fn sample_branches() -> String {
    let runs = PMI_COUNTS.map(|pmis| {
        let period = 100_000_u64.checked_div(pmis).unwrap_or(200_000);
        format!("echo {pmis} $(./branch_loop 100000 {period})")
    });
    runs.join("; ")
}

/// What tells most of another kind of host.
fn exits_and_sampling(column: &str) -> String {
    if column == BARE {
        return sample_branches();
    }
    let mode = mode_of(column);
    let guest = Site::Lab.in_guest(&format!("--pmu mode={mode}"), &sample_branches()).text;
    format!("./microbench {mode} {} vcpu_switch && {guest}", CPUID_EXITS.join(" "))
}

/// Upstream's vPMU needs Zen 4.
fn on_zen((name, shape): (&'static str, &'static str), column: &'static str) -> Option<Job> {
    let host = match host_of(column) {
        LabHost::Stock => LabHost::StockOnZen(shape),
        LabHost::Upstream => (shape == "zen4").then_some(LabHost::UpstreamOnZen(shape))?,
        _ => LabHost::ShimOnZen(shape),
    };
    Some(Job { name, column, command: HostCommand { host, text: exits_and_sampling(column) } })
}

/// Stock KVM's emulation is there too, while its mediated vPMU is off.
fn on_linux_7(column: &'static str) -> Job {
    let emulating =
        if column == STOCK { "trap load-kvm EXIT; load-kvm enable_mediated_pmu=0 && " } else { "" };
    let text = format!("{emulating}{}", exits_and_sampling(column));
    let has_shim = host_of(column) == LabHost::Shim;
    let host = if has_shim { LabHost::ShimOnLinux7 } else { LabHost::UpstreamOnLinux7 };
    Job { name: ON_LINUX_7, column, command: HostCommand { host, text } }
}

/// On a real host everything shares the last CPU, as it shares the lab's only one.
fn pinned(command: HostCommand) -> HostCommand {
    let text = format!("taskset -pc $(($(nproc --all) - 1)) $$ > /dev/null; {}", command.text);
    HostCommand { text, ..command }
}

impl Group {
    pub fn software(self) -> &'static [Software] {
        match self {
            Self::Server => &[Software::WebServer],
            Self::Microvm => &[Software::Qemu, Software::Virtiofsd],
            _ => &[],
        }
    }

    /// A real host has but one KVM, and it is the shim's.
    pub fn jobs(self, site: Site, scale: Scale) -> Vec<Job> {
        let mut jobs = self.jobs_of_every_kvm(site, scale);
        jobs.retain(|job| {
            site == Site::Lab
                || matches!(job.command.host, LabHost::Shim | LabHost::Stock | LabHost::Sapphire)
        });
        jobs
    }

    fn jobs_of_every_kvm(self, site: Site, scale: Scale) -> Vec<Job> {
        let job = |name, column, command| Job { name, column, command: pinned(command) };
        let in_guest = |column, more: &str, workload: &str| HostCommand {
            host: host_of(column),
            ..site.in_guest(&format!("--pmu mode={}{more}", mode_of(column)), workload)
        };
        let everywhere = |name, more: &str, workload: String| -> Vec<Job> {
            let guests = GUESTS.map(|column| job(name, column, in_guest(column, more, &workload)));
            [job(name, BARE, HostCommand::bare(&workload))].into_iter().chain(guests).collect()
        };
        let lose_samples = |options: &str, frequencies: &[u64]| {
            let scaled = frequencies.iter().map(|&hertz| format!(" {}", scale.frequency(hertz)));
            format!("./lose_samples {} \"{options}\"{}", scale.turns(), scaled.collect::<String>())
        };

        match self {
            Self::Operations => (GUESTS.into_iter().chain([STOCK_OFF, "off"]))
                .map(|column| {
                    let text = format!("./microbench {}", mode_of(column));
                    job("operations", column, HostCommand { host: host_of(column), text })
                })
                .collect(),
            Self::Sampling => everywhere("sampling", "", sample_branches()),
            Self::Linux7 => [BARE].into_iter().chain(GUESTS).map(on_linux_7).collect(),
            Self::Zen => [BARE]
                .into_iter()
                .chain(GUESTS)
                .flat_map(|column| ZENS.map(|zen| on_zen(zen, column)))
                .flatten()
                .collect(),
            Self::Profile => {
                let frequency = scale.frequency(PERFS_DEFAULT_FREQUENCY);
                everywhere(
                    "profile",
                    "",
                    format!("./profile_call_graph {} {frequency}", scale.turns()),
                )
            }
            Self::Loss => {
                let jobs: [Vec<_>; 2] = [("alone", "-m 4"), (LARGE_SAMPLES, "-m 4 --user-regs")]
                    .map(|(name, options)| {
                        everywhere(name, "", lose_samples(options, &FREQUENCIES))
                    });
                jobs.into_iter().flatten().collect()
            }
            Self::Neighbours => {
                let workload = lose_samples("-m 64", &FREQUENCIES[2..]);
                let beside = |column, measured: &str| {
                    let neighbour = in_guest(column, "", &endless_profile(scale));
                    HostCommand { text: meanwhile(&neighbour.text, measured), ..neighbour }
                };
                let jobs = GUESTS.map(|column| {
                    [
                        job(
                            "beside a VM",
                            column,
                            beside(column, &in_guest(column, "", &workload).text),
                        ),
                        job("host beside a VM", column, beside(column, &workload)),
                    ]
                });
                // Upstream refuses the host's events, as they do not exclude guests.
                let can_run = |job: &Job| (job.name, job.column) != ("host beside a VM", UPSTREAM);
                jobs.into_iter().flatten().filter(can_run).collect()
            }
            Self::Lbr => {
                let run = format!("./branch_loop {} 100", 100 * LBR_PMIS);
                let idle = format!("./branch_loop {} 200000 lbr", 100 * LBR_PMIS);
                let runs =
                    format!("echo plain $({run}); echo lbr $({run} lbr); echo idle $({idle})");
                let has_lbr = |job: &Job| job.column != UPSTREAM;
                everywhere("lbr", ",lbr=on", runs).into_iter().filter(has_lbr).collect()
            }
            Self::Features => {
                let runs = FEATURE_RUNS.map(|(label, arguments, _)| {
                    format!("echo {label} $(./branch_loop {arguments})")
                });
                let (all, [_, _, modes @ ..]) = (runs.join("; "), GUESTS);
                let guests = modes.map(|mode| (mode, in_guest(mode, ",pebs=on,lbr=on", &all).text));
                let without = in_guest("direct", ",topdown=off,offcore=off", &runs[0]).text;
                ([(BARE, all), (WITHOUT_FEATURES, without)].into_iter().chain(guests))
                    .map(|(column, text)| {
                        job(FEATURES, column, HostCommand { host: LabHost::Sapphire, text })
                    })
                    .collect()
            }
            Self::Scope => [("guest", ",scope=guest"), ("domain", ",scope=domain")]
                .map(|(column, more)| {
                    job("scope", column, in_guest("direct", more, "./io_or_compute"))
                })
                .into(),
            Self::Server => {
                let load = format!("./load_server {REQUESTS} {SERVER_PERIOD}");
                let guests = GUESTS.map(|column| {
                    let mode = mode_of(column);
                    let text = format!("{load} vmm-passthrough --kernel vmlinux --pmu mode={mode}");
                    job("server", column, HostCommand { host: host_of(column), text })
                });
                [job("server", BARE, HostCommand::bare(&load))].into_iter().chain(guests).collect()
            }
            Self::Observers => OBSERVERS
                .map(|(column, options)| {
                    // Once both kernels and the meter have tidied up after the boot, and for long
                    // enough to take in several reports of the guest's agent.
                    let guest = site.in_guest(options, "sleep 1.5; ./split_time 500000000");
                    let text = format!("rm -rf observed; {}", guest.text);
                    job("observers", column, HostCommand { text, ..guest })
                })
                .into(),
            Self::Microvm => [(OURS, "ours"), (QEMU, "qemu")]
                .map(|(column, vmm)| {
                    let text =
                        format!("./boot_microvm {vmm} vmlinux && ./share_folder {vmm} vmlinux");
                    job("microvm", column, HostCommand::bare(text))
                })
                .into(),
            Self::Translation | Self::Cachegrind => Vec::new(),
            Self::Launch => {
                let launchers = [
                    (OURS, "vmm-passthrough run --memory size=512M --kernel"),
                    (VIRTME_NG, "vng --cpus 1 --memory 512M --run"),
                ];
                let runs = launchers.map(|(name, launcher)| {
                    format!(
                        r#"stopwatch sh -c "{launcher} /boot/vmlinuz-* -- true && echo {name}""#
                    )
                });
                let text = format!("./in_system 'cd /root; {}' < /dev/null", runs.join("; "));
                vec![job("launch", "both", HostCommand { host: LabHost::WithVirtmeNg, text })]
            }
        }
    }
}

/// It prints a line once it is sampling.
fn endless_profile(scale: Scale) -> String {
    let frequency = scale.frequency(FREQUENCIES[0]);
    format!(
        "perf record -o /dev/null --quiet --no-buildid --no-bpf-event -g -e cycles:u -F {frequency} \
         -- sh -c \"echo; exec ./call_tree 1000000000000\""
    )
}

fn meanwhile(background: &str, measured: &str) -> String {
    format!(
        "mkfifo ready; {background} > ready & read -r _ < ready && {measured}; \
         status=$?; kill $!; wait; rm ready; exit $status"
    )
}
