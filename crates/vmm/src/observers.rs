//! Attaches a profile and an energy meter to a VM, and keeps their needs of the PMU from clashing.

use std::path::Path;
use std::sync::Mutex;

use devices::lock;
use observe::{Energy, Meter, Profile, Profiler, Target, Tracer, TranslatedTarget, VcpuObserver};
use vmm_error::{Error, Kind, Remedy, Result};
use vpmu_core::Mode;

use crate::qemu::QemuVm;
use crate::vm::Vm;

#[derive(Default)]
pub struct Observers {
    pub profiler: Option<Profiler>,
    pub meter: Option<Meter>,
    /// The PMU's mode before the profile changed it.
    former_mode: Option<Mode>,
}

fn conflict(cause: &str, remedy: &str) -> Error {
    Error::new(cause).try_this(remedy).with_kind(Kind::Conflict)
}

fn kernel_of(vm: &Vm) -> Option<&Path> {
    vm.config().payload.kernel.as_ref().map(|kernel| kernel.0.as_path())
}

fn target(vm: &Vm) -> Result<Target<'_>> {
    let kvm = vm.kvm()?;
    Ok(Target {
        memory: vm.memory(),
        agent: &vm.devices.agent,
        vcpu_threads: vm.vcpu_threads(),
        device_threads: vm.devices.threads().collect(),
        tsc_khz: kvm.tsc_khz,
        host_pmu: &kvm.host.pmu,
        pmu_mode: vm.pmu_mode(),
        pmu_scope: vm.config().pmu.scope,
        kernel: kernel_of(vm),
    })
}

fn translated_target<'a>(vm: &'a Vm, qemu: &QemuVm) -> TranslatedTarget<'a> {
    TranslatedTarget {
        memory: vm.memory(),
        agent: &vm.devices.agent,
        qemu: qemu.process_id(),
        vcpus: vm.config().cpus.boot_vcpus,
        vmm_threads: qemu.threads().chain(vm.devices.threads()).collect(),
        tsc_khz: qemu.tsc_khz,
        pmu_mode: qemu.pmu_mode,
        kernel: kernel_of(vm),
    }
}

/// Gives each vCPU the observer with its index, or none.
fn set_vcpu_observers(vm: &Vm, observers: Vec<Box<dyn VcpuObserver>>) -> Result<()> {
    let observers = Mutex::new(Vec::from_iter(observers.into_iter().map(Some)));
    vm.vcpus()?.each(move |vcpu| {
        vcpu.observer = lock(&observers).get_mut(vcpu.index as usize).and_then(Option::take);
        vcpu.fd.get_kvm_run().kvm_valid_regs = 0;
        Ok(())
    })?;
    Ok(())
}

impl Observers {
    /// `runs_perf` says that the guest's command is `perf record`.
    pub fn start_profile(
        &mut self,
        vm: &mut Vm,
        profile: &Profile,
        runs_perf: bool,
    ) -> Result<&Profiler> {
        if self.profiler.is_some() {
            return Err(conflict("a profile is being recorded already", "vm.profile-stop first"));
        }
        if let Some(qemu) = vm.qemu() {
            let (profiler, sampler) =
                Profiler::start_translated(profile, &translated_target(vm, qemu))?;
            qemu.set_sampler(sampler);
            return Ok(self.profiler.insert(profiler));
        }
        let (profiler, of_vcpus) = Profiler::start(profile, &target(vm)?, runs_perf)?;
        let (needed, present) = (profiler.pmu_mode, vm.pmu_mode());
        let changed = if needed == present { Ok(()) } else { vm.change_pmu_mode(needed) };
        self.former_mode = (vm.pmu_mode() != present).then_some(present);
        if let Err(error) = changed.and_then(|()| set_vcpu_observers(vm, of_vcpus)) {
            // The first failure is the one to tell.
            self.profiler = Some(profiler);
            let _ = self.stop_profile(vm);
            return Err(error);
        }
        Ok(self.profiler.insert(profiler))
    }

    pub fn stop_profile(&mut self, vm: &mut Vm) -> Result<()> {
        let profiler = self
            .profiler
            .take()
            .ok_or_else(|| conflict("no profile is being recorded", "vm.profile-start"))?;
        // A vCPU that does not answer now drops its observer later.
        let _ = set_vcpu_observers(vm, Vec::new());
        let restored = self.former_mode.take().map_or(Ok(()), |mode| vm.change_pmu_mode(mode));
        profiler.finish().and(restored)
    }

    pub fn start_meter(&mut self, vm: &Vm, energy: &Energy) -> Result<&Meter> {
        if self.meter.is_some() {
            return Err(conflict("energy is being measured already", "vm.energy-stop first"));
        }
        let mut meter = Meter::start(energy, &target(vm)?, || {
            let tracer = (vm.kvm()?.host.cr3_tracer)
                .ok_or_else(|| Error::new("cannot trace CR3: KVM does not have the shim, or the CPU has no nested paging"))
                .or_try("install the shim, as docs/shim.md says")?;
            vm.vcpus()?.each(move |vcpu| Ok(tracer.start(&vcpu.fd)?))
        })?;
        // The best moment to find the baseline is before the guest runs.
        if vm.is_paused() && energy.idle_watts.is_none() {
            meter.watch_one_slot()?;
        }
        Ok(self.meter.insert(meter))
    }

    pub fn meter(&self) -> Result<&Meter> {
        self.meter
            .as_ref()
            .ok_or_else(|| conflict("energy is not being measured", "vm.energy-start"))
    }

    /// Returns the meter, with all of its energy charged.
    pub fn stop_meter(&mut self, vm: &Vm) -> Result<Meter> {
        self.meter()?;
        // This ends the turns that are going on. A vCPU that does not answer is not in the guest.
        let _ = vm.vcpus()?.each(|_| Ok(()));
        let mut meter = self.meter.take().expect("there is a meter");
        meter.finish().map(|()| meter)
    }

    pub fn change_pmu_mode(&self, vm: &mut Vm, mode: Mode) -> Result<()> {
        if self.profiler.is_some() {
            let cause = "a profile is being recorded, by a method that suits the present mode";
            return Err(conflict(cause, "vm.profile-stop first"));
        }
        if mode.is_passthrough()
            && self.meter.as_ref().is_some_and(|meter| meter.tracer() == Tracer::Pt)
        {
            let cause =
                "cannot pass the PMU through while Intel PT traces the guest, as they share LVTPC";
            return Err(conflict(cause, "vm.energy-stop first"));
        }
        vm.change_pmu_mode(mode).map_err(|error| error.with_kind(Kind::Conflict))
    }

    /// The mode that the user gave the PMU, whatever a profile has made of it.
    pub fn users_pmu_mode(&self, vm: &Vm) -> Mode {
        self.former_mode.unwrap_or(vm.pmu_mode())
    }
}
