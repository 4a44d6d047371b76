//! Puts a plan into effect on a VM.

use std::os::fd::AsRawFd;

use crate::binary_stats::{StatsFile, Totals};
use crate::{Error, Mode, Plan, Statistics, abi, cpuid};

/// A VM's PMU.
///
/// Its statistics files keep the VM alive, and with it the VM's hold on the host's PMU, so drop it
/// with the VM.
#[derive(Debug)]
pub struct VmPmu {
    mode: Mode,
    stats_files: Vec<StatsFile>,
}

impl Plan {
    /// Gives the mode to a VM, after its irqchip is created and before its first vCPU.
    ///
    /// This can still be refused, as the PMU may have changed hands since the probe.
    pub fn enable(&self, vm: &impl AsRawFd) -> Result<VmPmu, Error> {
        let mode = self.mode;
        if mode.is_passthrough() {
            let answer = abi::enable(vm, mode).map_err(Error::during("enable PMU passthrough"))?;
            if let Some(refusal) = abi::decode_refusal(answer, self.perfmon_version) {
                return Err(Error::Refused { mode, refusal });
            }
        } else if mode == Mode::Off && self.kvm_has_pmu {
            abi::disable_pmu(vm).map_err(Error::during("disable the VM's PMU"))?;
        }
        Ok(VmPmu { mode, stats_files: Vec::new() })
    }
}

impl VmPmu {
    /// The VM's mode.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Takes EAX, EBX, ECX and EDX of an entry from `KVM_GET_SUPPORTED_CPUID`, and returns what the
    /// guest must see. With passthrough, `KVM_RUN` refuses a vCPU whose CPUID has not had this.
    pub fn adjust_cpuid(&self, leaf: u32, subleaf: u32, registers: [u32; 4]) -> [u32; 4] {
        cpuid::adjust(self.mode, leaf, subleaf, registers)
    }

    /// Includes a vCPU in the statistics. Call it before the vCPU runs. It needs Linux 5.14.
    pub fn add_vcpu(&mut self, vcpu: &impl AsRawFd) -> Result<(), Error> {
        let file = if self.mode.is_passthrough() {
            abi::shim_stats_file(vcpu)
        } else {
            abi::kvm_stats_file(vcpu)
        };
        self.stats_files.push(
            file.and_then(StatsFile::new).map_err(Error::during("open a vCPU's statistics"))?,
        );
        Ok(())
    }

    /// The totals so far. It may be called from any thread, and does not disturb the vCPUs.
    pub fn statistics(&self) -> Result<Statistics, Error> {
        let mut totals = Totals::new();
        for file in &self.stats_files {
            file.add_to(&mut totals).map_err(Error::during("read a vCPU's statistics"))?;
        }
        Ok(Statistics::from_totals(self.mode, &totals))
    }
}
