//! Notices a guest that will never end, or that the user should hear about before it does.

use std::time::Duration;

use devices::ExitReason;
use observe::pinned_counters;
use vmm_error::Result;
use vpmu_core::Mode;

use crate::qemu::QemuVm;
use crate::vm::Vm;

pub const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const BOOT_TIMEOUT: Duration = Duration::from_secs(120);
/// A guest that waits for its root disk never ends, so unused devices are reported after this long.
const DRIVER_TIMEOUT: Duration = Duration::from_secs(30);
const COUNTERS_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Watchdog {
    exits_at_last_check: u64,
    dormancy_at_last_check: Option<u64>,
    time_spent_running: Duration,
    has_told_of_counters: bool,
}

impl Watchdog {
    /// Tells the user, once, if an emulated PMU cannot have the counters that its guest is shown.
    pub fn check_counters(&mut self, vm: &Vm, notify: &mut dyn FnMut(&str)) {
        let Ok(kvm) = vm.kvm() else { return };
        if kvm.pmu.mode() != Mode::Emulated || self.has_told_of_counters {
            return;
        }
        let total = kvm.host.pmu.cpu.general_counters as usize;
        // The NMI watchdog takes one on most hosts.
        if let Some(pinned @ 2..) = pinned_counters(total) {
            self.has_told_of_counters = true;
            notify(&format!(
                "the guest's counts may be too low: programs on the host have pinned {pinned} of the {total} counters, and a guest's counter that finds none stands still; stop them, or use --pmu-passthrough"
            ));
        }
    }

    /// Call this once in each [`CHECK_INTERVAL`]. A guest that has halted for good is ended unless
    /// there is an API, through which it can still be sent an NMI, or saved for study.
    pub fn check(&mut self, vm: &Vm, has_api: bool, notify: &mut dyn FnMut(&str)) -> Result<()> {
        if vm.is_paused() {
            return Ok(());
        }
        self.time_spent_running += CHECK_INTERVAL;
        if self.time_spent_running == DRIVER_TIMEOUT {
            vm.devices.warning_of_unused().as_deref().map(&mut *notify);
        }
        if self.time_spent_running.as_secs().is_multiple_of(COUNTERS_INTERVAL.as_secs()) {
            self.check_counters(vm, notify);
        }
        let has_halted = match vm.qemu().map(QemuVm::dormancy) {
            Some(now) => {
                std::mem::replace(&mut self.dormancy_at_last_check, now) == now && now.is_some()
            }
            None => self.check_kvm(vm, notify)?,
        };
        if has_halted && !has_api {
            vm.exit.request(ExitReason::Halted);
        }
        let is_booting = vm.devices.agent.command().is_some_and(|command| !command.has_started());
        if is_booting && self.time_spent_running > BOOT_TIMEOUT {
            vm.exit.request(ExitReason::BootTimedOut);
        }
        Ok(())
    }

    /// Returns whether the guest has halted for good.
    fn check_kvm(&mut self, vm: &Vm, notify: &mut dyn FnMut(&str)) -> Result<bool> {
        let statistics = vm.kvm()?.pmu.statistics()?;
        // A demotion is final and may be an attack, so it does not wait for the end of the VM.
        if statistics.demotions.blocking + statistics.demotions.flooding > 0 {
            statistics.warning().as_deref().map(notify);
        }
        // KVM does not report a guest that halts for good. Probing the vCPUs would disturb a
        // profile, so they are probed only after a whole interval without an exit.
        let (exits, vcpus) = (statistics.exits.total, vm.vcpus()?);
        if std::mem::replace(&mut self.exits_at_last_check, exits) != exits {
            vcpus.forget_probe();
            return Ok(false);
        }
        let were_dormant = vcpus.all_dormant();
        vcpus.probe();
        Ok(were_dormant)
    }
}
