//! Attaches the model to Debian's Bochs, which has no PMU but exports its symbols.
//!
//! Bochs simulates all its CPUs on one thread, so the hooks never run concurrently. It leaves them
//! by `longjmp` on faults and VM exits, and it re-enters them: no hook may hold a borrow, a lock or
//! a value with a destructor across a call into Bochs that could do either.

mod apicv;
mod attention;
mod binary;
mod chance;
mod cpu;
mod delivery;
mod energy;
mod execution;
mod memory;
mod pebs;
mod platform;
mod probe;
mod profile;
mod registers;
mod serial;
mod shortcuts;
mod svm;
mod time;
mod trace;
mod virtual_nmi;
mod vmcb;
mod vmx;
mod zen_platform;

use std::cell::UnsafeCell;
use std::env;
use std::fmt::Display;
use std::str::FromStr;

use self::cpu::Cpu;
use crate::model::trace::Tracer;
use crate::model::{FeedbackCounter, Ledger, Pmu, Rapl, Shape, Stay, Variation, Zen};

/// What this library adds to one CPU.
struct CpuState {
    pmu: Pmu,
    tracer: Tracer,
    aperf: FeedbackCounter,
    mperf: FeedbackCounter,
    stay: Stay,
    microarchitecture: execution::Microarchitecture,
    /// The first tick that the PMU has not counted, while it needs no steps.
    coasting_since: Option<u64>,
    /// The tick in progress, while the PMU is interested in it.
    step: Option<execution::Step>,
    /// Where an interrupt that is being delivered struck, while the LBR is interested in it.
    interrupted_at: Option<execution::Origin>,
    /// The last VM entry got as far as loading the guest's state.
    entered: bool,
    run: svm::Run,
    exits: [u64; vmx::EXIT_REASONS],
    msr_accesses: u64,
    alarms: chance::Alarms,
    /// A counter of the other thread of this core counts this one too.
    is_watched_by_sibling: bool,
}

struct Machine {
    shape: Shape,
    skid: u32,
    seed: Option<u64>,
    threads: u32,
    cpus: Vec<CpuState>,
    rapl: Rapl,
    ledger: Ledger,
    /// The next NMI that software sends is to be overtaken by another.
    overtakes_nmi: bool,
    /// The open window of instruction counts.
    profile: Option<profile::Profile>,
}

impl Machine {
    fn cpu(&mut self, id: u32) -> &mut CpuState {
        while self.cpus.len() <= id as usize {
            self.add_cpu();
        }
        &mut self.cpus[id as usize]
    }

    /// The other thread of a CPU's core.
    fn sibling(&mut self, id: u32) -> Option<&mut CpuState> {
        (self.threads == 2).then(|| self.cpu(id ^ 1))
    }

    #[cold]
    fn add_cpu(&mut self) {
        let shape = self.shape.of_cpu(self.cpus.len(), Cpu::count());
        let (mut pmu, mut alarms) = (Pmu::new(shape, self.skid), chance::Alarms::NONE);
        if let Some(seed) = self.seed {
            let mut variation = Variation::new(seed, self.cpus.len() as u64);
            alarms.set_disturbance(variation.gap());
            pmu = pmu.varying(variation);
        }
        self.cpus.push(CpuState {
            pmu,
            alarms,
            is_watched_by_sibling: false,
            tracer: Tracer::default(),
            aperf: FeedbackCounter::default(),
            mperf: FeedbackCounter::default(),
            stay: Stay::default(),
            microarchitecture: execution::Microarchitecture::default(),
            coasting_since: None,
            step: None,
            interrupted_at: None,
            entered: false,
            run: svm::Run::default(),
            exits: [0; vmx::EXIT_REASONS],
            msr_accesses: 0,
        });
    }
}

struct SimulationThreadOnly(UnsafeCell<Machine>);

// SAFETY: only Bochs's simulation thread, which is also the one that loads us, touches it.
unsafe impl Sync for SimulationThreadOnly {}

static MACHINE: SimulationThreadOnly = SimulationThreadOnly(UnsafeCell::new(Machine {
    shape: Shape::SKYLAKE,
    skid: 0,
    seed: None,
    threads: 1,
    cpus: Vec::new(),
    rapl: Rapl::RESET,
    ledger: Ledger::EMPTY,
    overtakes_nmi: false,
    profile: None,
}));

/// Runs `work`, which must not call into Bochs but for [`memory::Dma`], on the machine's state.
#[inline]
fn with_machine<T>(work: impl FnOnce(&mut Machine) -> T) -> T {
    attention::call_to_all();
    // SAFETY: there is one thread, and no `work` reaches a hook, so this is the only reference.
    work(unsafe { &mut *MACHINE.0.get() })
}

#[inline]
fn with_cpu<T>(id: u32, work: impl FnOnce(&mut CpuState) -> T) -> T {
    with_machine(|machine| work(machine.cpu(id)))
}

/// Runs `work` on a PMU that has counted all ticks before this one, and that will count this one.
fn with_pmu<T>(cpu: Cpu, work: impl FnOnce(&mut Pmu) -> T) -> T {
    with_cpu(cpu.id(), |state| {
        if let Some(since) = state.coasting_since.take() {
            state.pmu.coast(cpu.executed() - since);
            state.step = Some(execution::Step::begin(cpu));
        }
        work(&mut state.pmu)
    })
}

fn zen() -> Option<Zen> {
    with_machine(|machine| machine.shape.zen)
}

fn die(cause: impl Display) -> ! {
    eprintln!("lab-pmu: {cause}");
    std::process::abort()
}

fn setting<T: FromStr<Err: Display>>(name: &str) -> Option<T> {
    let text = env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|error| die(format!("{name}: {error}"))))
}

extern "C" fn attach() {
    // The library is also linked into its own tests.
    if !binary::is_bochs() {
        return;
    }
    binary::require_known_build();
    with_machine(|machine| {
        machine.shape = setting("LAB_PMU_SHAPE").unwrap_or(machine.shape);
        machine.skid = setting("LAB_PMU_SKID").unwrap_or(machine.skid);
        machine.seed = setting("LAB_SEED");
        machine.threads = setting("LAB_THREADS").unwrap_or(machine.threads);
    });
    cpu::resolve();
    memory::resolve();
    pebs::resolve();
    delivery::install();
    execution::install();
    probe::install();
    registers::install();
    shortcuts::install();
    time::install();
    if zen().is_some() {
        svm::install();
        zen_platform::install();
    } else {
        apicv::install();
        platform::install();
        vmx::install();
    }
    if zen() == Some(Zen::Four) {
        virtual_nmi::install();
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static ATTACH: extern "C" fn() = attach;
