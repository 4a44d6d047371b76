//! Runs scenarios on lab machines, booting as few as it can.

use std::cell::Cell;
use std::sync::{Mutex, Once};
use std::time::Duration;

use lab::build::Series;
use lab::{Config, Machine, Output, ThisMachine, Vendor, build};
use serde_json::Value;

/// The PMU of each [`Host`] that names none of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pmu {
    Skylake,
    Zen2,
    Zen4,
}

thread_local! {
    /// Each scenario has a thread of its own.
    pub static PMU: Cell<Pmu> = const { Cell::new(Pmu::Skylake) };
}

/// Picks what holds for this scenario's PMU.
pub fn by_pmu<T>(on_skylake: T, on_zen_2: T, on_zen_4: T) -> T {
    match PMU.get() {
        Pmu::Skylake => on_skylake,
        Pmu::Zen2 => on_zen_2,
        Pmu::Zen4 => on_zen_4,
    }
}

pub fn by_vendor<T>(on_intel: T, on_amd: T) -> T {
    if PMU.get() == Pmu::Skylake { on_intel } else { on_amd }
}

pub fn lbr_depth() -> u64 {
    by_vendor(32, 16)
}

/// Starting and stopping an event takes a few exits, and so does a tick that switches tasks.
pub const STRAY_EXITS: u64 = 50;

/// What a Linux guest's PMI costs. Before Zen 4, Linux writes LVTPC on AMD too.
pub fn exits_per_pmi(mode: &str) -> u64 {
    match mode {
        "emulated" => by_pmu(9, 5, 7),
        "mediated" | "deferred" => by_pmu(2, 3, 1),
        "direct" => by_pmu(1, 1, 0),
        _ => 0,
    }
}

/// A kind of host. Scenarios share hosts, so each must leave its own as it found it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Host {
    Shim,
    TwoCpus,
    /// Without the patch that shares the PMU with host perf.
    Exclusive,
    /// PMIs trail their overflows by this many ticks.
    Skidding(u32),
    IceLake,
    Sapphire,
    /// CPU 0 is a performance core, and CPU 1 an efficient one.
    Hybrid,
    WithoutApicv,
    /// With all that real machines do, varied by this seed.
    LikeHardware(u64),
    Stock,
    /// Linux 7 with its own mediated vPMU on, and guests of this series.
    Upstream(Series),
    /// Linux 7 with the shim, and guests of the same.
    ShimOnLinux7,
    Amd,
    /// The AMD machine with Python, make, passt, virtiofsd and an unpacked kernel of Debian's.
    Workstation,
}

/// Each machine keeps half a GiB or more, and the slow suites use dozens of kinds.
const MAX_IDLE: usize = 10;
/// From the one that was used longest ago.
static IDLE: Mutex<Vec<((Host, Pmu), Machine)>> = Mutex::new(Vec::new());

impl Host {
    pub fn config(self) -> Config {
        let mut config = Config { copy: build::guest_programs().unwrap(), ..Config::default() };
        let programs = build::Programs::build().unwrap();
        config.copy.extend([programs.stress, programs.microbench, programs.branch_coverage]);
        config.copy.push(programs.embed);
        config.copy.extend(build::profiled_programs().unwrap());
        config.software.push(build::Software::Curl);
        config.checked = std::env::var_os("LAB_CHECKED").is_some();
        if std::env::var_os("LAB_LINUX_7").is_some()
            && !matches!(self, Self::Exclusive | Self::Stock)
        {
            config.linux = Series::Linux7;
        }
        config.vendor = by_vendor(Vendor::Intel, Vendor::Zen);
        config.pmu_shape = by_pmu("skylake", "zen2", "zen4").into();
        let is_slow = config.checked || matches!(self, Self::LikeHardware(_));
        config.timeout = Duration::from_secs(if is_slow { 900 } else { 300 });
        match self {
            Self::Shim => {}
            Self::TwoCpus => config.cpus = 2,
            Self::Exclusive => config.exclusive = true,
            Self::Skidding(ticks) => config.pmu_skid = ticks,
            Self::IceLake => config.pmu_shape = "icelake".into(),
            Self::Sapphire => config.pmu_shape = "sapphire".into(),
            Self::Hybrid => (config.cpus, config.pmu_shape) = (2, "alderlake".into()),
            Self::WithoutApicv => config.apicv = false,
            Self::LikeHardware(seed) => (config.cpus, config.like_hardware) = (2, Some(seed)),
            Self::Stock => config.stock = true,
            Self::Upstream(guest) => {
                (config.linux, config.guest_linux, config.stock) = (Series::Linux7, guest, true);
            }
            Self::ShimOnLinux7 => {
                (config.linux, config.guest_linux) = (Series::Linux7, Series::Linux7)
            }
            Self::Amd => {
                config.vendor = Vendor::Amd;
                config.copy.extend(build::cloud_kernel().unwrap());
            }
            Self::Workstation => {
                config.vendor = Vendor::Amd;
                config.copy.push(build::unpacked_cloud_kernel().unwrap());
                config.software.extend([build::Software::Workstation, build::Software::Virtiofsd]);
            }
        }
        config
    }

    /// A machine that no other scenario has used or will.
    pub fn boot(self) -> Machine {
        let config = self.config();
        // The test runner shows this only if the scenario fails.
        config.replay_hint().inspect(|hint| println!("{hint}"));
        Machine::boot(&config).unwrap()
    }

    /// Runs a shell command, in which `vmm` is the VMM with the lab's kernel.
    #[track_caller]
    pub fn run(self, command: &str) -> Outcome {
        let kind = (self, PMU.get());
        let idle = {
            let mut idle = IDLE.lock().unwrap();
            idle.iter().rposition(|(idle, _)| *idle == kind).map(|index| idle.remove(index).1)
        };
        let mut machine = idle.unwrap_or_else(|| self.boot());
        let outcome = run_on(&mut machine, command);
        // It is ended after the lock is released, so that no other scenario waits for that.
        let _evicted = {
            let mut idle = IDLE.lock().unwrap();
            idle.push((kind, machine));
            (idle.len() > MAX_IDLE).then(|| idle.remove(0))
        };
        outcome
    }

    /// Runs the checks of `vmm-passthrough selftest` with this in their names, all of which must run
    /// and come out exactly right. The report has mediated, deferred, direct and trusted, in turn.
    #[track_caller]
    pub fn selftest(self, filter: &str) -> Outcome {
        self.selftest_after("true", filter)
    }

    /// Likewise, after a command on the same machine.
    #[track_caller]
    pub fn selftest_after(self, command: &str, filter: &str) -> Outcome {
        let report = self.succeed(&format!("{command} && vmm-passthrough selftest {filter}"));
        assert!(!report.stdout.contains("\nnear ") && report.stdout.ends_with(" 0 skipped\n"));
        report
    }

    /// Runs a command that must succeed.
    #[track_caller]
    pub fn succeed(self, command: &str) -> Outcome {
        let outcome = self.run(command);
        assert_eq!(outcome.status, 0);
        outcome
    }

    /// Runs a command that must end in a [refusal](Outcome::refusal).
    #[track_caller]
    pub fn refuse(self, command: &str, cause: &str, next_step: &str) -> Outcome {
        self.run(command).refusal(cause, next_step)
    }
}

#[track_caller]
pub fn run_on(machine: &mut Machine, command: &str) -> Outcome {
    let prelude = "alias vmm='vmm-passthrough --kernel /lab/run/vmlinux'\n";
    let output = machine
        .output(&format!("{prelude}{command}"))
        .unwrap_or_else(|error| panic!("`{command}`: {error:#}"));
    Outcome::of(command, output)
}

/// Runs a shell command directly on this machine, with neither KVM nor perf events, in a new folder
/// that has the guests' programs. `vmm`, `run` and `count` there are the VMM, and its `run` and `stat`.
#[track_caller]
pub fn without_kvm(command: &str) -> Outcome {
    static PREPARED: Once = Once::new();
    PREPARED.call_once(|| ThisMachine::prepare().unwrap());
    let files = [build::guest_programs().unwrap(), vec![build::busybox().unwrap()]].concat();
    let script = format!(
        r#"alias vmm='as_in_container vmm-passthrough --kernel "$KERNEL"'
           alias run='as_in_container vmm-passthrough run --kernel "$KERNEL" --memory size=512M'
           alias count='as_in_container vmm-passthrough stat --kernel "$KERNEL" --memory size=256M'
           {command}"#
    );
    Outcome::of(command, ThisMachine::with_files(&files).unwrap().output(&script).unwrap())
}

pub fn parameter_file(name: &str) -> String {
    format!("/sys/module/kvm_{}/parameters/vpmu_{name}", by_vendor("intel", "amd"))
}

/// Shell commands that give one of the shim's parameters a value until the scenario's shell ends.
pub fn with_parameter(name: &str, value: &str) -> String {
    let file = parameter_file(name);
    format!("trap \"echo $(cat {file}) > {file}\" EXIT; echo {value} > {file}")
}

/// Shell commands that start a VMM with the API in a new folder, and run a session beside it. The
/// session has `api`, the VMM's ID in `$vmm`, and its standard output in the pipe `output`.
///
/// `start_vmm OPTIONS` starts the next.
pub fn with_api(options: &str, session: &str) -> String {
    format!(
        "PATH=$PATH:/lab/run; cd $(mktemp -d); mkfifo output; exec 9<> output
         start_vmm() {{
             vmm-passthrough --api-socket path=api.sock \"$@\" > output & vmm=$!
             until test -S api.sock; do kill -0 $vmm || exit; usleep 10000; done
         }}
         trap 'kill $vmm 2> /dev/null; wait; rm -r $PWD' EXIT
         start_vmm {options}
         {session}"
    )
}

/// Shell commands that run a script as the ordinary user ada, in her new folder `/home/ada/work`.
/// `run` and `count` there are the VMM's `run` and `stat`, with the lab's kernel. `as_root` goes first.
pub fn as_ada(as_root: &str, script: &str) -> String {
    format!(
        "mkdir -p /etc /home/ada/work; cd /home/ada/work; chown -R 1000:1000 /home/ada; mode=$(stat -c %a /dev/kvm)
         printf 'root:x:0:0::/root:/bin/sh\nada:x:1000:1000::/home/ada:/bin/sh\n' > /etc/passwd; chmod 666 /dev/kvm
         trap 'cd /; chmod $mode /dev/kvm; rm -rf /home/ada /etc/passwd' EXIT
         {as_root}
         cat > /home/ada/script <<'END OF SCRIPT'
set -e; PATH=$PATH:/lab/run
alias run='vmm-passthrough run --kernel /lab/run/vmlinux --memory size=256M'
alias count='vmm-passthrough stat --kernel /lab/run/vmlinux --memory size=128M'
{script}
END OF SCRIPT
         su ada /home/ada/script"
    )
}

/// The modes that give a guest the real counters without trusting it.
pub const UNTRUSTING_MODES: [&str; 3] = ["mediated", "deferred", "direct"];

pub const PASSTHROUGH_MODES: [&str; 4] = ["mediated", "deferred", "direct", "trusted"];

/// Makes the command after it that of a user with no privilege. Its program must be
/// given by its path, and followed by `--`.
pub const AS_NOBODY: &str =
    "echo 'nobody:x:99:99::/:/bin/sh' > /etc/passwd; start-stop-daemon -S -c 99:99 -x";

pub struct Outcome(Output);

impl std::ops::Deref for Outcome {
    type Target = Output;

    fn deref(&self) -> &Output {
        &self.0
    }
}

fn figures_in(text: &str, name: &str) -> Vec<u64> {
    let values =
        text.split_whitespace().filter_map(|word| word.strip_prefix(name)?.strip_prefix('='));
    values.map(|value| value.parse().unwrap()).collect()
}

impl Outcome {
    fn of(command: &str, output: Output) -> Self {
        // The test runner shows this only if the scenario fails.
        println!("$ {command}\n{}{}[status {}]", output.stdout, output.stderr, output.status);
        Self(output)
    }

    /// Requires a failure with one message, which has these words in its cause and in its next step.
    #[track_caller]
    pub fn refusal(self, cause: &str, next_step: &str) -> Self {
        assert_ne!(self.status, 0);
        let [error, remedy] = self.stderr.lines().collect::<Vec<_>>()[..] else {
            panic!("not one message of two lines")
        };
        assert!(error.starts_with("error: ") && error.contains(cause), "no {cause:?} in the cause");
        assert!(
            remedy.starts_with("  try: ") && remedy.contains(next_step),
            "no {next_step:?} in the next step"
        );
        self
    }

    /// Every value printed as `name=value`.
    pub fn figures(&self, name: &str) -> Vec<u64> {
        figures_in(&self.stdout, name)
    }

    /// The samples that each guest's `branch_loop` took at its loop.
    ///
    /// With virtual NMIs, KVM may inject a timer's interrupt beside a pending PMI, whose sample is
    /// then of that interrupt's entry. A run has fewer of those interrupts than 1% of its samples.
    pub fn samples_at_loop(&self) -> Vec<u64> {
        let runs = self.stdout.lines().filter(|line| line.contains("at_loop="));
        runs.map(|line| {
            let [samples, at_loop] = ["samples", "at_loop"].map(|name| figures_in(line, name)[0]);
            if samples - at_loop <= by_pmu(0, 0, samples / 100) { samples } else { at_loop }
        })
        .collect()
    }

    /// The least of the values printed as `name=value`, of which there must be `N`.
    #[track_caller]
    pub fn least<const N: usize>(&self, name: &str) -> u64 {
        let values = self.figures(name);
        assert_eq!(values.len(), N, "{name}");
        values.into_iter().min().unwrap()
    }

    /// The one value printed as `name=value`.
    #[track_caller]
    pub fn figure(&self, name: &str) -> u64 {
        let [value] = self.figures(name)[..] else { panic!("not exactly one {name}=") };
        value
    }

    /// The JSON document that ends the output.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout[self.stdout.find('{').expect("no JSON")..]).unwrap()
    }
}
