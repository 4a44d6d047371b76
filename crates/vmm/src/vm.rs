//! A VM with its devices and threads: putting it together, and pausing it.

use std::sync::Arc;

use devices::{ExitEvent, ExitReason};
use guest_image::Image;
use nix::unistd::Pid;
use vm_memory::GuestMemoryMmap;
use vmm_error::{Context, Error, Remedy, Result};
use vpmu_core::{Mode, Provider, Request};

use crate::boot::acpi::Resources;
use crate::boot::entry::{self, Entry};
use crate::boot::payload::Payload;
use crate::config::{Config, VmConfig};
use crate::device_manager::{Board, DeviceManager};
use crate::hypervisor::{self, Choice};
use crate::kvm::{Host, KvmVm};
use crate::qemu::{self, Qemu, QemuBoard, QemuVm};
use crate::seccomp::{Filter, Role};
use crate::vcpu::{Vcpu, Vcpus};
use crate::{cpuid, threads};

/// What runs a VM's instructions.
enum Engine {
    /// The threads come first, so that they have stopped before the rest is dropped.
    Kvm(Vcpus, Box<KvmVm>),
    Qemu(Box<QemuVm>),
}

pub struct Vm {
    engine: Engine,
    pub devices: DeviceManager,
    pub exit: Arc<ExitEvent>,
    config: VmConfig,
    is_paused: bool,
}

fn needs_kvm() -> Error {
    Error::new("this needs KVM, and the guest runs on QEMU's translator")
        .try_this("--hypervisor kvm")
}

impl Vm {
    /// `files` are those of a command. The VM begins paused.
    pub fn boot(
        mut config: VmConfig,
        files: Option<&Image>,
        options: &Config,
        notify: &mut dyn FnMut(&str),
    ) -> Result<Self> {
        let host = match hypervisor::choose(options, &mut config, notify)? {
            Choice::Kvm(host) => *host,
            Choice::Qemu(qemu) => return Self::boot_on_qemu(qemu, config, files, options, notify),
        };
        let payload = Payload::prepare(&mut config, files, None, notify)?;
        host.plan.notice().map(&mut *notify);
        let cpus = config.cpus.boot_vcpus;
        Self::on_kvm(host, config, options, notify, |vm, resources| {
            let entry = payload.load(&vm.memory, resources)?;
            let create = |index| {
                let leaves = cpuid::for_vcpu(&vm.host.cpuid, cpuid::Place { index, cpus }, &vm.pmu);
                vm.create_vcpu(index, &leaves.cannot("build the guest's CPUID")?)
            };
            let vcpus = (0..cpus).map(create).collect::<Result<Vec<_>>>()?;
            entry::enter(&vcpus[0].fd, entry).cannot("set the boot vCPU's registers")?;
            Ok(vcpus)
        })
    }

    fn boot_on_qemu(
        qemu: Qemu,
        mut config: VmConfig,
        files: Option<&Image>,
        options: &Config,
        notify: &mut dyn FnMut(&str),
    ) -> Result<Self> {
        let (mut board, exit) = (QemuBoard::new(&config)?, ExitEvent::new()?);
        let payload = Payload::prepare(&mut config, files, Some(qemu::KERNEL_ARGUMENTS), notify)?;
        let devices = DeviceManager::new(&config, &mut board, &exit, options, notify)?;
        let Entry::LongMode(entry_point) = payload.load(board.memory(), &devices.resources)? else {
            return Err(Error::new(
                "a Multiboot kernel needs KVM, and the guest runs on QEMU's translator",
            )
            .try_this("a bzImage or a 64-bit ELF kernel"));
        };
        devices.agent.command().inspect(|command| command.tell_of_translation());
        let vm =
            QemuVm::start(qemu, board, (entry_point, &devices.bus), (&config, options), &exit)?;
        Self::assemble(Engine::Qemu(vm.into()), devices, exit, config)
    }

    /// `populate` fills memory and creates the vCPUs. The VM begins paused.
    pub fn on_kvm(
        host: Host,
        mut config: VmConfig,
        options: &Config,
        notify: &mut dyn FnMut(&str),
        populate: impl FnOnce(&mut KvmVm, &Resources) -> Result<Vec<Vcpu>>,
    ) -> Result<Self> {
        config.pmu.settle(&host.plan);
        let (mut kvm, exit) = (KvmVm::new(host, &config)?, ExitEvent::new()?);
        kvm.pmu.notice().as_deref().map(&mut *notify);
        let devices = DeviceManager::new(&config, &mut kvm, &exit, options, notify)?;
        let (mut vcpus, filter) = (Vcpus::new(&exit)?, Filter::new(Role::Vcpu, options, &config)?);
        for vcpu in populate(&mut kvm, &devices.resources)? {
            vcpus.start(vcpu, &devices.bus, &filter)?;
        }
        Self::assemble(Engine::Kvm(vcpus, kvm.into()), devices, exit, config)
    }

    fn assemble(
        engine: Engine,
        devices: DeviceManager,
        exit: Arc<ExitEvent>,
        config: VmConfig,
    ) -> Result<Self> {
        let vm = Self { engine, devices, exit, config, is_paused: true };
        let ids = vm.vcpu_threads();
        for affinity in &vm.config.cpus.affinity {
            threads::pin_vcpu(ids[affinity.vcpu as usize], &affinity.host_cpus)
                .in_field("cpus.affinity")?;
        }
        Ok(vm)
    }

    pub fn kvm(&self) -> Result<&KvmVm> {
        if let Engine::Kvm(_, kvm) = &self.engine { Ok(kvm) } else { Err(needs_kvm()) }
    }

    pub fn vcpus(&self) -> Result<&Vcpus> {
        if let Engine::Kvm(vcpus, _) = &self.engine { Ok(vcpus) } else { Err(needs_kvm()) }
    }

    pub fn qemu(&self) -> Option<&QemuVm> {
        if let Engine::Qemu(qemu) = &self.engine { Some(qemu) } else { None }
    }

    pub fn memory(&self) -> &GuestMemoryMmap {
        match &self.engine {
            Engine::Kvm(_, kvm) => &kvm.memory,
            Engine::Qemu(qemu) => &qemu.memory,
        }
    }

    pub fn pmu_mode(&self) -> Mode {
        match &self.engine {
            Engine::Kvm(_, kvm) => kvm.pmu.mode(),
            Engine::Qemu(qemu) => qemu.pmu_mode,
        }
    }

    pub fn pmu_provider(&self) -> Option<Provider> {
        self.kvm().ok()?.pmu.provider()
    }

    /// The IDs of the threads that run the guest, indexed by vCPU.
    pub fn vcpu_threads(&self) -> Vec<Pid> {
        match &self.engine {
            Engine::Kvm(vcpus, _) => vcpus.ids().collect(),
            Engine::Qemu(qemu) => qemu.vcpu_threads.clone(),
        }
    }

    /// Interrupts each vCPU that waits for a reader of its output.
    pub fn kick(&self) {
        match &self.engine {
            Engine::Kvm(vcpus, _) => vcpus.probe(),
            Engine::Qemu(qemu) => qemu.kick(),
        }
    }

    /// Stops the vCPUs for good, and returns the reason for which the VM ended.
    pub fn stop(&mut self) -> ExitReason {
        let reason = match &mut self.engine {
            Engine::Kvm(vcpus, _) => {
                vcpus.stop();
                self.exit.take_reason()
            }
            Engine::Qemu(qemu) => qemu.stop(),
        };
        reason.unwrap_or(ExitReason::Quit)
    }

    pub fn config(&self) -> &VmConfig {
        &self.config
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// Once this has succeeded, nothing changes the guest's memory or its vCPUs.
    pub fn pause(&mut self) -> Result<()> {
        let vcpus = self.vcpus()?;
        let stopped = vcpus.each(|vcpu| {
            vcpu.paused = true;
            // Tells the guest's watchdogs that it was not stuck. It fails if there is no kvmclock.
            let _ = vcpu.fd.kvmclock_ctrl();
            Ok(())
        });
        stopped.inspect_err(|_| vcpus.resume())?;
        self.devices.virtio.iter().for_each(|device| device.pause());
        self.is_paused = true;
        Ok(())
    }

    pub fn resume(&mut self) {
        self.devices.virtio.iter().for_each(|device| device.resume());
        match &self.engine {
            Engine::Kvm(vcpus, _) => vcpus.resume(),
            Engine::Qemu(qemu) => qemu.resume(),
        }
        self.is_paused = false;
    }

    pub fn change_pmu_mode(&mut self, mode: Mode) -> Result<()> {
        let Engine::Kvm(_, kvm) = &mut self.engine else { return Err(needs_kvm()) };
        kvm.pmu.change_mode(&kvm.fd, mode)?;
        self.config.pmu.mode.0 = Request::Exactly(mode);
        Ok(())
    }

    pub fn inject_nmi(&self) -> Result<()> {
        self.vcpus()?.each(|vcpu| vcpu.fd.nmi().cannot("send the guest an NMI")).map(drop)
    }
}
