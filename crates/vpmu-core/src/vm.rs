//! Puts a plan into effect on a VM.

use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;

use kvm_bindings::kvm_cpuid_entry2;
use x86::msr::IA32_PERF_CAPABILITIES;

use crate::binary_stats::{StatsFile, Totals};
use crate::event_codes::EventCodes;
use crate::feature::ShimFeatures;
use crate::host::LBR_FORMAT;
use crate::vcpu::Shape;
use crate::{
    Error, EventFilter, Feature, HostPmu, Mode, Plan, Provider, Refusal, Scope, Statistics,
    VcpuPmu, Vendor, abi, amd, cpuid, pebs,
};

/// A VM's PMU.
///
/// Its statistics files keep the VM alive, and with it the VM's hold on the host's PMU, so drop it
/// with the VM.
#[derive(Debug)]
pub struct VmPmu {
    host: HostPmu,
    mode: Mode,
    scope: Scope,
    lbr: bool,
    features: ShimFeatures,
    has_been_emulated: bool,
    stats_files: Vec<StatsFile>,
}

impl Plan {
    /// Gives the mode to a VM, after its irqchip is created and before its first vCPU.
    ///
    /// This can still be refused, as the PMU may have changed hands since the probe.
    pub fn enable(&self, vm: &impl AsRawFd) -> Result<VmPmu, Error> {
        let Self { mode, scope, lbr, features, .. } = *self;
        let mut pmu = VmPmu {
            host: self.host.clone(),
            mode,
            scope,
            lbr,
            features,
            has_been_emulated: false,
            stats_files: Vec::new(),
        };
        if pmu.host.can_disable_pmu {
            let action = "give the VM its PMU mode";
            abi::announce_pmu(vm, mode != Mode::Off).map_err(|error| match error.kind() {
                ErrorKind::InvalidInput => {
                    Error::OutOfOrder { action, when: "before its first vCPU" }
                }
                _ => Error::during(action)(error),
            })?;
        }
        if mode != Mode::Off {
            pmu.change_mode(vm, mode)?;
        }
        Ok(pmu)
    }
}

impl VmPmu {
    /// The VM's mode.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Who gives the guest the real counters, if it has them.
    pub fn provider(&self) -> Option<Provider> {
        self.host.provider(self.mode)
    }

    /// One line that the user must see, while the guest has features that its mode cannot serve.
    pub fn notice(&self) -> Option<String> {
        self.features.notice_under_emulation().filter(|_| self.mode == Mode::Emulated)
    }

    /// The cause of a failure of `KVM_CREATE_VCPU`, if it is the PMU. [`Provider::Upstream`] takes
    /// the PMU there, and host perf may have come first since the probe.
    pub fn explain(&self, error: &io::Error) -> Option<Error> {
        let is_busy =
            self.provider() == Some(Provider::Upstream) && error.kind() == ErrorKind::ResourceBusy;
        is_busy.then_some(Error::Refused { mode: self.mode, refusal: Refusal::UpstreamIsBusy })
    }

    /// Changes the mode of a VM, which may be running, and loses no count. Each vCPU follows before
    /// it next enters the guest. Asking for direct again lifts a demotion.
    ///
    /// Off cannot be entered or left. Emulated can where the host [shares](crate::Owner::Shared)
    /// its PMU, if the VM began with passthrough and has neither a CPU model's own LBR nor domain
    /// scope. Its other features then stand still, and [`notice`](Self::notice) says so.
    pub fn change_mode(&mut self, vm: &impl AsRawFd, mode: Mode) -> Result<(), Error> {
        let refusal = if (mode == Mode::Off) != (self.mode == Mode::Off) {
            Some(Refusal::FixedByCpuid)
        } else if !matches!(mode, Mode::Off | Mode::Software) && self.host.shim.is_some() {
            // Emulation is asked for too, or the host's default mode would apply.
            let answer = abi::enable(vm, mode, self.scope, self.features, self.host.core_type)
                .map_err(Error::during("set the PMU's mode"))?;
            abi::decode_refusal(answer, self.host.cpu.perfmon_version)
        } else {
            self.host.refusal(mode)
        };
        if let Some(refusal) = refusal {
            return Err(Error::Refused { mode, refusal });
        }
        self.mode = mode;
        self.has_been_emulated |= mode == Mode::Emulated;
        Ok(())
    }

    /// Limits what the guest can count, at any time. The administrator's filter holds as well.
    pub fn set_filter(&self, vm: &impl AsRawFd, filter: &EventFilter) -> Result<(), Error> {
        let filter = filter.for_kvm(EventCodes::of_this_cpu());
        abi::set_filter(vm, &filter).map_err(Error::during("set the event filter"))
    }

    /// Takes EAX, EBX, ECX and EDX of an entry from `KVM_GET_SUPPORTED_CPUID`, and returns what the
    /// guest must see.
    pub fn adjust_cpuid(&self, leaf: u32, subleaf: u32, registers: [u32; 4]) -> [u32; 4] {
        let registers = cpuid::adjust(self.mode, self.provider(), leaf, subleaf, registers);
        if subleaf != 0 {
            return registers;
        }
        if self.host.cpu.vendor == Vendor::Amd {
            let tells_of_lbr = leaf == amd::PERFMON_LEAF && self.features.has(Feature::Lbr);
            return if tells_of_lbr {
                amd::show_lbr(self.host.lbr_leaf, registers)
            } else {
                registers
            };
        }
        let core = self.host.core().filter(|_| self.host.cpu.hybrid && self.mode.is_passthrough());
        let registers = core.map_or(registers, |core| {
            cpuid::show_core(core, self.host.perfmon_leaf, leaf, registers)
        });
        cpuid::show(self.features, self.host.lbr_leaf, leaf, registers)
    }

    /// The guest gets the counters that both its CPUID and the host have.
    fn shape_of(&self, leaves: &[kvm_cpuid_entry2]) -> Result<Shape, Error> {
        let mut adjusted = !leaves.is_empty();
        let mut shape = Shape::default();
        for leaf in leaves {
            let registers = [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx];
            adjusted &= self.adjust_cpuid(leaf.function, leaf.index, registers) == registers;
            if leaf.function == 0xa {
                let lbr_format = if self.lbr { self.host.lbr_format } else { 0 };
                shape = Shape::from_perfmon_leaf(registers, lbr_format);
            }
        }
        if !adjusted {
            let when = "after KVM_SET_CPUID2, with every leaf passed through adjust_cpuid";
            return Err(Error::OutOfOrder { action: "add a vCPU to the PMU", when });
        }
        shape.general_counters = shape.general_counters.min(self.host.cpu.general_counters.into());
        shape.fixed_counters = shape.fixed_counters.min(self.host.cpu.fixed_counters.into());
        if self.host.cpu.vendor == Vendor::Amd && self.mode != Mode::Off {
            shape.amd = amd::Counters::of_vcpu(|number| {
                let leaf = leaves.iter().find(|leaf| leaf.function == number);
                leaf.map_or([0; 4], |it| [it.eax, it.ebx, it.ecx, it.edx])
            });
        }
        shape.features = self.features;
        if self.features.has(Feature::Pebs) {
            shape.pebs_format = self.host.pebs_format;
        }
        if self.features.has(Feature::Lbr) {
            shape.lbr_depth = self.host.lbr_depth();
        }
        Ok(shape)
    }

    fn show_or_hide_lbr(&self, vcpu: &impl AsRawFd) -> io::Result<()> {
        let shown = abi::read_msr(vcpu, IA32_PERF_CAPABILITIES)?.unwrap_or(0);
        let wanted = shown & !LBR_FORMAT | if self.lbr { self.host.lbr_format } else { 0 };
        // KVM takes no value for a vCPU of another model, and gives that no LBR by itself.
        if wanted == shown || abi::write_msr(vcpu, IA32_PERF_CAPABILITIES, wanted)? || !self.lbr {
            return Ok(());
        }
        Err(io::Error::other("its CPUID must show the host's CPU model"))
    }

    /// Finishes a vCPU's PMU, and includes it in the statistics. Call it after the vCPU has its
    /// CPUID and its `IA32_MISC_ENABLE`, and before it runs. It needs Linux 5.14. Only snapshots need the result.
    pub fn add_vcpu(&mut self, vcpu: &impl AsRawFd) -> Result<VcpuPmu, Error> {
        // KVM has then taken the PMU from the VM without a word.
        if self.provider() == Some(Provider::Upstream) && !abi::has_local_apic(vcpu) {
            return Err(Error::Refused { mode: self.mode, refusal: Refusal::NoIrqchip });
        }
        let leaves = abi::read_cpuid(vcpu).map_err(Error::during("read a vCPU's CPUID"))?;
        let shape = self.shape_of(&leaves)?;
        // The debug store is hidden unless the guest has PEBS from the shim or from emulation.
        if leaves.iter().any(|leaf| leaf.function == 1 && leaf.edx & pebs::DEBUG_STORE != 0) {
            pebs::announce(vcpu, shape.pebs_format)
                .map_err(Error::during("set up a vCPU's PEBS"))?;
        }
        if self.mode != Mode::Off && self.host.lbr_format != 0 {
            self.show_or_hide_lbr(vcpu).map_err(Error::during("set up a vCPU's LBR"))?;
        }
        let shims = self.host.shim.is_some().then(|| abi::shim_stats_file(vcpu));
        for file in [abi::kvm_stats_file(vcpu)].into_iter().chain(shims) {
            self.stats_files.push(
                file.and_then(StatsFile::new).map_err(Error::during("open a vCPU's statistics"))?,
            );
        }
        Ok(VcpuPmu { shape, began_as: self.mode })
    }

    /// The totals so far. It may be called from any thread, and does not disturb the vCPUs.
    pub fn statistics(&self) -> Result<Statistics, Error> {
        let mut totals = Totals::new();
        for file in &self.stats_files {
            file.add_to(&mut totals).map_err(Error::during("read a vCPU's statistics"))?;
        }
        Ok(Statistics {
            direct_pmis_uncounted: self.host.cpu.vendor == Vendor::Amd && self.host.shim.is_some(),
            ..Statistics::from_totals(self.mode, self.provider(), self.has_been_emulated, &totals)
        })
    }
}
