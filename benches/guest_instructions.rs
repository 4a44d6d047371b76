//! What single instructions cost a guest in each PMU mode. A mode that the host lacks is skipped,
//! with the reason.

use std::error::Error;
use std::time::{Duration, Instant};

use criterion::Criterion;
use kvm_bindings::{KVM_MAX_CPUID_ENTRIES, kvm_regs, kvm_userspace_memory_region};
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};
use vpmu_core::{HostPmu, Mode, Request, Vendor};

std::arch::global_asm!(include_str!("guests/instruction_loops.S"));

const ROUTINE_SIZE: usize = 64;
const MEMORY_SIZE: usize = 4096;

// SAFETY: the assembly above defines it, read-only, as this many aligned routines.
unsafe extern "C" {
    safe static instruction_loops: [u8; 4 * ROUTINE_SIZE];
}

/// In the order of the guest's routines.
#[derive(Clone, Copy)]
enum Routine {
    StartCounter,
    Cpuid,
    Rdpmc,
    ReadCounterMsr,
}

struct Guest {
    vcpu: VcpuFd,
    _memory: GuestMemoryMmap,
}

impl Guest {
    fn new(kvm: &Kvm, host: &HostPmu, mode: Mode) -> Result<Self, Box<dyn Error>> {
        let plan = host.plan(Request::Exactly(mode))?;
        let vm = kvm.create_vm()?;
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), MEMORY_SIZE)])?;
        memory.write_slice(&instruction_loops, GuestAddress(0))?;
        let userspace_addr = memory.get_host_address(GuestAddress(0))?.expose_provenance() as u64;
        // SAFETY: the mapping is that long, and `Guest` keeps it for as long as the vCPU.
        unsafe {
            vm.set_user_memory_region(kvm_userspace_memory_region {
                memory_size: MEMORY_SIZE as u64,
                userspace_addr,
                ..Default::default()
            })?
        };
        vm.create_irq_chip()?;
        let pmu = plan.enable(&vm)?;

        let mut cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
        for leaf in cpuid.as_mut_slice() {
            [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] = pmu.adjust_cpuid(
                leaf.function,
                leaf.index,
                [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx],
            );
        }
        let vcpu = vm.create_vcpu(0)?;
        vcpu.set_cpuid2(&cpuid)?;
        let mut system = vcpu.get_sregs()?;
        (system.cs.base, system.cs.selector) = (0, 0);
        vcpu.set_sregs(&system)?;
        Ok(Self { vcpu, _memory: memory })
    }

    /// The loop is the guest's, so the one return to user space is spread over all its turns.
    fn time(&mut self, routine: Routine, turns: u64) -> Duration {
        const RFLAGS_RESERVED: u64 = 1 << 1;
        assert!(turns <= u32::MAX.into(), "the guest counts in 32 bits");
        let rip = (routine as usize * ROUTINE_SIZE) as u64;
        self.vcpu
            .set_regs(&kvm_regs { rip, rsi: turns, rflags: RFLAGS_RESERVED, ..Default::default() })
            .expect("setting registers");
        let start = Instant::now();
        let exit = self.vcpu.run().expect("running the guest");
        let elapsed = start.elapsed();
        assert!(matches!(exit, VcpuExit::IoOut(..)), "the guest stopped with {exit:?}");
        elapsed
    }
}

fn bench_mode(criterion: &mut Criterion, kvm: &Kvm, mode: Mode) -> Result<(), Box<dyn Error>> {
    let host = HostPmu::probe(kvm)?;
    let mut guest = Guest::new(kvm, &host, mode)?;
    let mut routines = vec![("cpuid", Routine::Cpuid)];
    if mode != Mode::Off && host.cpu.vendor == Vendor::Intel {
        guest.time(Routine::StartCounter, 1);
        routines.extend([("rdpmc", Routine::Rdpmc), ("rdmsr_counter", Routine::ReadCounterMsr)]);
    } else {
        eprintln!("skipping the counter reads of {mode}: they need an Intel PMU");
    }
    for (name, routine) in routines {
        criterion.bench_function(&format!("{name}/{mode}"), |bencher| {
            bencher.iter_custom(|turns| guest.time(routine, turns))
        });
    }
    Ok(())
}

fn main() {
    let kvm = match Kvm::new() {
        Ok(kvm) => kvm,
        Err(error) => return eprintln!("skipping everything: cannot open /dev/kvm: {error}"),
    };
    let mut criterion = Criterion::default().configure_from_args();
    for &mode in Mode::ALL {
        if let Err(error) = bench_mode(&mut criterion, &kvm, mode) {
            eprintln!("skipping {mode}: {error}");
        }
    }
    criterion.final_summary();
}
