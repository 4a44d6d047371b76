//! A VM whose guest carries out lists of operations.

mod debug_store;
mod platform;
mod program;
pub mod registers;

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use kvm_bindings::{KVM_MAX_CPUID_ENTRIES, kvm_userspace_memory_region};
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd, VmFd};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};
use vpmu_core::{HostPmu, Mode, Plan, Request, VmPmu};

pub use self::debug_store::DebugStore;
pub use self::platform::MEMORY_SIZE;
use self::program::{END_PORT, LEAVE_PORT, PROGRAM};
pub use self::program::{Field, Op};
use self::registers::{
    Globals, INTERRUPT, LVTPC, OVERFLOWS, Pmu, WRAP, counter, globals, pmu, selector,
};
use crate::report::Skip;
use crate::scheduling::usable_cpus;

const OP_SIZE: u64 = 32;
const PATIENCE: Duration = Duration::from_secs(10);

/// Gives a VM a memory of one region, from address 0.
///
/// # Safety
///
/// The memory must stay mapped for as long as a vCPU can run.
pub unsafe fn give_memory(vm: &VmFd, memory: &GuestMemoryMmap) -> Result<()> {
    let region = kvm_userspace_memory_region {
        memory_size: memory.last_addr().0 + 1,
        userspace_addr: memory.get_host_address(GuestAddress(0))?.expose_provenance() as u64,
        ..Default::default()
    };
    // SAFETY: the mapping is that long, and the caller keeps it.
    Ok(unsafe { vm.set_user_memory_region(region) }?)
}

/// A vCPU with all of KVM's CPUID that its PMU allows.
pub fn create_vcpu(kvm: &Kvm, vm: &VmFd, pmu: &mut VmPmu, id: u64) -> Result<VcpuFd> {
    let mut cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
    for leaf in cpuid.as_mut_slice() {
        [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] =
            pmu.adjust_cpuid(leaf.function, leaf.index, [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]);
    }
    let vcpu = vm.create_vcpu(id)?;
    vcpu.set_cpuid2(&cpuid)?;
    pmu.add_vcpu(&vcpu)?;
    Ok(vcpu)
}

pub struct TestVm {
    pub host: HostPmu,
    pub pmu: VmPmu,
    pub fd: VmFd,
    kvm: Kvm,
    memory: GuestMemoryMmap,
    vcpus: u64,
}

impl TestVm {
    /// A VM and its first vCPU.
    pub fn new(mode: Mode) -> Result<(Self, Vcpu)> {
        Self::with(mode, Ok)
    }

    /// Likewise, with more in its plan.
    pub fn with(
        mode: Mode,
        refine: impl FnOnce(Plan) -> Result<Plan, vpmu_core::Error>,
    ) -> Result<(Self, Vcpu)> {
        let kvm = Kvm::new().context(Skip("cannot open /dev/kvm"))?;
        let host = HostPmu::probe(&kvm)?.on_cpus(&usable_cpus()?);
        let plan = refine(host.plan(Request::Exactly(mode))?)?;
        let fd = kvm.create_vm()?;
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), platform::MEMORY_SIZE)])?;
        platform::fill(&memory)?;
        // SAFETY: every `Vcpu` holds a reference to the mapping.
        unsafe { give_memory(&fd, &memory) }?;
        fd.create_irq_chip()?;
        let mut vm = Self { host, pmu: plan.enable(&fd)?, fd, kvm, memory, vcpus: 0 };
        let vcpu = vm.add_vcpu()?;
        Ok((vm, vcpu))
    }

    pub fn add_vcpu(&mut self) -> Result<Vcpu> {
        const APIC_ENABLED: u64 = 0x1ff;

        let fd = create_vcpu(&self.kvm, &self.fd, &mut self.pmu, self.vcpus)?;
        let mailbox = Mailbox { memory: self.memory.clone(), area: platform::area(self.vcpus) };
        self.vcpus += 1;
        platform::reset(&fd, &self.memory, mailbox.area)?;
        mailbox.set(Field::CounterMsr, counter(0).into());
        if let Some(globals) = globals() {
            mailbox.set(Field::StatusMsr, globals.status.into());
            mailbox.set(Field::ResetMsr, globals.status_reset.into());
        }

        let mut vcpu = Vcpu { fd, mailbox };
        vcpu.run::<0>(&[Op::Write(x86::msr::IA32_X2APIC_SIVR, APIC_ENABLED)])?;
        Ok(vcpu)
    }

    /// How many general counters the guest has.
    pub fn counters(&self) -> u32 {
        self.host.cpu.general_counters.into()
    }
}

/// What a vCPU shares with the host. It can be used while the vCPU runs.
#[derive(Clone)]
pub struct Mailbox {
    memory: GuestMemoryMmap,
    area: u64,
}

impl Mailbox {
    fn address(&self, offset: u64) -> GuestAddress {
        GuestAddress(self.area + offset)
    }

    pub fn get(&self, field: Field) -> u64 {
        self.memory.load(self.address(field as u64), Relaxed).expect("the mailbox is in memory")
    }

    pub fn set(&self, field: Field, value: u64) {
        self.memory
            .store(value, self.address(field as u64), Relaxed)
            .expect("the mailbox is in memory");
    }

    pub fn wait_for_hold(&self) -> Result<()> {
        let started = Instant::now();
        while self.get(Field::Holding) == 0 {
            ensure!(started.elapsed() < PATIENCE, "the guest never began to spin");
            std::thread::sleep(Duration::from_micros(100));
        }
        Ok(())
    }
}

pub struct Vcpu {
    pub fd: VcpuFd,
    pub mailbox: Mailbox,
}

impl Vcpu {
    /// Returns each operation's value, or `None` if it faulted. A signal ends the run with an error.
    pub fn try_run(&mut self, program: &[Op]) -> Result<Vec<Option<u64>>> {
        let mailbox = &self.mailbox;
        ensure!(
            PROGRAM + (program.len() as u64 + 1) * OP_SIZE <= platform::AREA_SIZE,
            "the program is too long"
        );
        let slots = || (0..).map(|index| mailbox.address(PROGRAM + index * OP_SIZE));
        for (words, slot) in program.iter().map(|op| op.encode()).chain([[0; 4]]).zip(slots()) {
            mailbox.memory.write_obj(words, slot)?;
        }
        loop {
            match self.fd.run().context("running the guest")? {
                VcpuExit::IoOut(END_PORT, _) => break,
                VcpuExit::IoOut(LEAVE_PORT, _) => {}
                exit => bail!("the guest stopped with {exit:?}"),
            }
        }
        let outcome = |slot| {
            mailbox
                .memory
                .read_obj(slot)
                .map(|[_, _, value, faulted]: [u64; 4]| (faulted == 0).then_some(value))
        };
        Ok(slots().take(program.len()).map(outcome).collect::<Result<_, _>>()?)
    }

    /// Runs a program in which nothing may fault, and returns what it read.
    pub fn read_all(&mut self, program: &[Op]) -> Result<Vec<u64>> {
        let mut values = Vec::new();
        for (op, outcome) in program.iter().zip(self.try_run(program)?) {
            let value = outcome.with_context(|| format!("{op:x?} faulted"))?;
            values.extend(op.has_result().then_some(value));
        }
        Ok(values)
    }

    /// Likewise, for a program with `N` reads.
    pub fn run<const N: usize>(&mut self, program: &[Op]) -> Result<[u64; N]> {
        self.read_all(program)?.try_into().ok().context("the program has another number of reads")
    }

    /// The counters' bits in the global status, if there is one.
    pub fn overflows(&mut self) -> Result<Option<u64>> {
        let read = |globals: Globals| self.run(&[Op::Read(globals.status)]);
        Ok(globals().map(read).transpose()?.map(|[status]| status & OVERFLOWS))
    }

    /// Has counter 0 interrupt after every `period` events, through this value of LVTPC.
    pub fn start_sampling(&mut self, events: u64, period: u64, lvtpc: u64) -> Result<()> {
        self.mailbox.set(Field::Period, period);
        // As Linux's does, the handler writes LVTPC on all but Zen 4.
        self.mailbox.set(Field::RearmWith, if pmu() == Pmu::Zen4 { 0 } else { lvtpc });
        let [] = self.run(&[
            Op::Write(counter(0), WRAP - period),
            Op::Write(selector(0), events | INTERRUPT),
            Op::Write(LVTPC, lvtpc),
        ])?;
        Ok(())
    }

    /// Sets a field that has the next PMI's handler hold or stop, and counts samples from there.
    ///
    /// One is taken first. Its delivery faults pages in, and KVM then injects it, so on AMD that
    /// one never blocks the CPU's own NMIs as a direct PMI does.
    pub fn detain_next_handler(&mut self, how: Field) -> Result<()> {
        self.sample(&[Op::Branches(self.mailbox.get(Field::Period))])?;
        self.mailbox.set(Field::Samples, 0);
        self.mailbox.set(how, 1);
        Ok(())
    }

    /// Runs a workload, waits out the last PMI's skid, and returns how many events counter 0 has
    /// seen since sampling began.
    pub fn sample(&mut self, workload: &[Op]) -> Result<u64> {
        let [count] = self.run(&[workload, &[Op::Spin(10_000), Op::Rdpmc(0)]].concat())?;
        let period = self.mailbox.get(Field::Period);
        Ok(self.mailbox.get(Field::Samples) * period + (count + period) % WRAP)
    }
}
