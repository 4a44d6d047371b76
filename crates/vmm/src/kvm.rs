//! The KVM side of a VM: its memory, its interrupt controllers and its vCPUs.

use std::fs::File;
use std::io::ErrorKind;

use devices::Interrupt;
use kvm_bindings::{
    CpuId, KVM_MAX_CPUID_ENTRIES, Msrs, kvm_msr_entry, kvm_userspace_memory_region,
};
use kvm_ioctls::{IoEventAddress, Kvm, NoDatamatch, VcpuFd, VmFd};
use nix::sys::memfd::{MFdFlags, memfd_create};
use vm_memory::{FileOffset, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};
use vmm_error::{Context, Remedy, Result};
use vmm_sys_util::eventfd::EventFd;
use vpmu_core::{CoreKind, Cr3Tracer, HostPmu, Mode, Plan, Refusal, VmPmu};
use x86::msr::{IA32_MISC_ENABLE, IA32_MTRR_DEF_TYPE};

use crate::boot::entry::MTRRS_ENABLED_AS_WRITE_BACK;
use crate::boot::layout;
use crate::config::VmConfig;
use crate::device_manager::Board;
use crate::threads;
use crate::vcpu::Vcpu;
use crate::xsave::{self, XsaveSize};

pub fn open_kvm() -> Result<Kvm> {
    let opened = Kvm::new().map_err(std::io::Error::from);
    let remedy = match opened.as_ref().map_err(std::io::Error::kind) {
        Err(ErrorKind::PermissionDenied) => "sudo usermod -aG kvm $USER, and log in again",
        _ => {
            "sudo modprobe kvm_intel (or kvm_amd), with virtualization on in the firmware; in a container, pass the device in"
        }
    };
    opened.cannot("open /dev/kvm").or_try(remedy)
}

/// What the host can give a VM that does not exist yet.
pub struct Host {
    pub kvm: Kvm,
    pub cpuid: CpuId,
    pub pmu: HostPmu,
    pub plan: Plan,
    pub cr3_tracer: Option<Cr3Tracer>,
}

/// A KVM that can be used.
pub struct Probe {
    kvm: Kvm,
    cpuid: CpuId,
    pmu: HostPmu,
}

fn option_to_pin(config: &VmConfig, kind: &CoreKind) -> String {
    let CoreKind { name, cpus, .. } = kind;
    let count = config.cpus.boot_vcpus;
    let affinity = Vec::from_iter((0..count).map(|vcpu| format!("{vcpu}@[{cpus}]"))).join(",");
    format!("--pmu-passthrough --cpus 'boot={count},affinity=[{affinity}]', for the {name} cores")
}

impl Probe {
    pub fn open() -> Result<Self> {
        let kvm = open_kvm()?;
        // KVM lists AMX's state in CPUID only once the process may give it to guests.
        xsave::request_amx();
        let cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).cannot("read KVM's CPUID")?;
        Ok(Self { pmu: HostPmu::probe(&kvm)?, kvm, cpuid })
    }

    pub fn plan(self, config: &VmConfig) -> Result<Host> {
        let Self { kvm, cpuid, pmu } = self;
        let pmu =
            if pmu.cpu.hybrid { pmu.on_cpus(&threads::cpus_of_vcpus(&config.cpus)) } else { pmu };
        let plan = config.pmu.plan(&pmu);
        let needs_pinning = pmu.refusal(Mode::Mediated) == Some(Refusal::HybridCpu);
        Ok(Host {
            plan: match pmu.core_kinds.first().filter(|_| needs_pinning) {
                Some(kind) => plan.map_err(|error| error.try_this(option_to_pin(config, kind)))?,
                None => plan?,
            },
            cr3_tracer: Cr3Tracer::probe(&kvm),
            kvm,
            cpuid,
            pmu,
        })
    }
}

pub struct KvmVm {
    pub host: Host,
    pub pmu: VmPmu,
    /// The rate of the host's TSC. It is zero until there is a vCPU.
    pub tsc_khz: u32,
    pub fd: VmFd,
    /// This comes last, so that it is unmapped after KVM has let go of it.
    pub memory: GuestMemoryMmap,
}

impl KvmVm {
    pub fn new(host: Host, config: &VmConfig) -> Result<Self> {
        let fd = host
            .kvm
            .create_vm()
            .cannot("create a VM")
            .or_try("stop any other hypervisor, and see dmesg")?;
        fd.set_tss_address(layout::KVM_TSS).cannot("place KVM's TSS")?;
        // Memory comes before the irqchip, after which each change of memory waits for a grace period.
        let memory = map_memory(&fd, config.memory.size, !config.fs.is_empty())
            .or_try("a smaller --memory size=")
            .in_field("memory.size")?;
        fd.create_irq_chip().cannot("create the interrupt controllers")?;
        let pmu = host.plan.enable(&fd).in_field("pmu.mode")?;
        if let Some(filter) = &config.pmu.filter()? {
            pmu.set_filter(&fd, filter)?;
        }
        Ok(Self { host, pmu, tsc_khz: 0, fd, memory })
    }

    /// The vCPU begins paused.
    pub fn create_vcpu(&mut self, index: u32, leaves: &CpuId) -> Result<Vcpu> {
        let created = self.fd.create_vcpu(index.into()).map_err(std::io::Error::from);
        if let Some(refusal) = created.as_ref().err().and_then(|error| self.pmu.explain(error)) {
            return Err(refusal).in_field("pmu.mode");
        }
        let fd = created
            .cannot(format_args!("create vCPU {index}"))
            .or_try("fewer --cpus, or a higher `ulimit -n`")?;
        fd.set_cpuid2(leaves).cannot("set the guest's CPUID")?;
        self.tsc_khz = fd.get_tsc_khz().cannot("read the TSC's rate")?;
        set_firmware_msrs(&fd).cannot("set the guest's MSRs")?;
        let (pmu, xsave) = (self.pmu.add_vcpu(&fd)?, XsaveSize::of(&self.fd));
        Ok(Vcpu { index, fd, pmu, xsave, paused: true, observer: None })
    }
}

impl Board for KvmVm {
    fn memory(&self) -> &GuestMemoryMmap {
        &self.memory
    }

    fn interrupt(&mut self, irq: u32) -> Result<Interrupt> {
        let interrupt = Interrupt::new()?;
        self.fd.register_irqfd(interrupt.event(), irq).cannot(format_args!("connect IRQ {irq}"))?;
        Ok(interrupt)
    }

    fn add_doorbell(&mut self, address: u64, event: &EventFd) -> std::io::Result<()> {
        Ok(self.fd.register_ioevent(event, &IoEventAddress::Mmio(address), NoDatamatch)?)
    }
}

/// Memory is shared only where a daemon must map it, as few hosts give shared memory huge pages.
fn map_memory(vm: &VmFd, size: u64, is_shared: bool) -> Result<GuestMemoryMmap> {
    let length = |len: u64| usize::try_from(len).expect("the host is 64-bit");
    let file = |len| {
        let file = File::from(memfd_create("guest", MFdFlags::MFD_CLOEXEC)?);
        file.set_len(len).map(|()| FileOffset::new(file, 0))
    };
    let range = |(start, len)| Ok((start, length(len), is_shared.then(|| file(len)).transpose()?));
    let ranges =
        layout::ram_ranges(size).into_iter().map(range).collect::<std::io::Result<Vec<_>>>();
    let action = "allocate the guest's memory";
    let memory = GuestMemoryMmap::from_ranges_with_files(ranges.cannot(action)?).cannot(action)?;
    for (slot, region) in (0..).zip(memory.iter()) {
        let slot = kvm_userspace_memory_region {
            slot,
            guest_phys_addr: region.start_addr().0,
            memory_size: region.len(),
            userspace_addr: region.as_ptr().expose_provenance() as u64,
            flags: 0,
        };
        // SAFETY: the region is a mapping of that length which overlaps no other, and `KvmVm` keeps it
        // while any vCPU can run. The advice changes no contents, and is only a wish.
        unsafe {
            libc::madvise(region.as_ptr().cast(), length(region.len()), libc::MADV_HUGEPAGE);
            vm.set_user_memory_region(slot).cannot("give the guest its memory")?;
        }
    }
    Ok(memory)
}

/// What a BIOS would have turned on: fast string instructions, and write-back caching.
fn set_firmware_msrs(vcpu: &VcpuFd) -> Result<(), kvm_ioctls::Error> {
    const FAST_STRINGS: u64 = 1 << 0;

    let entries = [IA32_MISC_ENABLE, IA32_MTRR_DEF_TYPE]
        .map(|index| kvm_msr_entry { index, ..Default::default() });
    let mut msrs = Msrs::from_entries(&entries).expect("two entries fit");
    vcpu.get_msrs(&mut msrs)?;
    for (entry, bits) in
        msrs.as_mut_slice().iter_mut().zip([FAST_STRINGS, MTRRS_ENABLED_AS_WRITE_BACK])
    {
        entry.data |= bits;
    }
    if vcpu.set_msrs(&msrs)? == entries.len() {
        Ok(())
    } else {
        Err(kvm_ioctls::Error::new(libc::EINVAL))
    }
}
