//! A VM with its devices and threads: putting it together, and pausing it.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use kvm_bindings::{CpuId, KVM_MAX_CPUID_ENTRIES};
use kvm_ioctls::Kvm;
use vpmu_core::{Cr3Tracer, HostPmu, Mode, Plan, Scope};

use crate::boot::{self, Payload};
use crate::command::{CopyOut, Mailbox};
use crate::cpuid;
use crate::descriptions::{DescriptionPort, Listeners};
use crate::devices::virtio::{Device, Place, Slot};
use crate::devices::{Console, Devices, TestPorts};
use crate::ending::Finish;
use crate::energy::{EnergyPort, Meter};
use crate::error::{Context, Error, Remedy, Result};
use crate::hardware::Hardware;
use crate::profiling::Profiling;
use crate::seccomp::{Filter, Role};
use crate::sink::Sink;
use crate::socket::Listener;
use crate::terminal::RawMode;
use crate::threads::DeviceThreads;
use crate::vcpu::{Vcpu, Vcpus};
use crate::vm::{Vm, open_kvm};
use crate::{Config, Serial, Tracer};

/// What the host has granted to a VM that does not exist yet.
pub struct Parts {
    kvm: Kvm,
    host_pmu: HostPmu,
    pub hardware: Hardware,
    pub plan: Plan,
    copy_out: Option<CopyOut>,
    virtio: Vec<(String, Box<dyn Device>)>,
}

/// The threads come first, so that they have stopped before the rest is dropped.
pub struct Machine {
    pub vcpus: Vcpus,
    pub device_threads: DeviceThreads,
    pub devices: Arc<Devices>,
    pub vm: Vm,
    pub finish: Arc<Finish>,
    pub hardware: Hardware,
    /// Those that a snapshot holds.
    pub msrs: Arc<[u32]>,
    /// The terminal is the guest's keyboard.
    pub raw_mode: Option<RawMode>,
    pub console_socket: Option<Listener>,
    pub host_pmu: HostPmu,
    pub cr3_tracer: Option<Cr3Tracer>,
    pub profiling: Option<Profiling>,
    pub meter: Option<Meter>,
    paused: bool,
}

impl Parts {
    pub fn gather(mut hardware: Hardware, config: &Config) -> Result<Self> {
        hardware.validate(config)?;
        let kvm = open_kvm()?;
        let host_pmu = HostPmu::probe(&kvm)?;
        let plan = hardware.plan_pmu(&host_pmu, config.pmu)?;
        let copy_out = hardware
            .copy_out
            .as_ref()
            .map(|paths| CopyOut::new(paths, hardware.memory))
            .transpose()?;
        hardware.copy_out = copy_out.as_ref().map(|copy_out| copy_out.roots().into());
        Ok(Self {
            virtio: hardware.open_virtio_devices()?,
            kvm,
            host_pmu,
            hardware,
            plan,
            copy_out,
        })
    }

    pub fn boot(self, payload: Payload, config: &Config) -> Result<Machine> {
        let cpus = self.hardware.cpus;
        self.assemble(config, |vm, supported| {
            let entry = payload.load(&vm.memory)?;
            let create = |index| {
                let leaves = cpuid::for_vcpu(supported, cpuid::Place { index, cpus }, &vm.pmu);
                vm.create_vcpu(index, &leaves.cannot("build the guest's CPUID")?)
            };
            let vcpus = (0..cpus).map(create).collect::<Result<Vec<_>>>()?;
            boot::entry::enter(&vcpus[0].fd, entry).cannot("set the boot vCPU's registers")?;
            Ok(vcpus)
        })
    }

    /// `populate` fills memory and creates the vCPUs, given the CPUID that KVM supports.
    /// The machine begins paused.
    pub fn assemble(
        self,
        config: &Config,
        populate: impl FnOnce(&mut Vm, &CpuId) -> Result<Vec<Vcpu>>,
    ) -> Result<Machine> {
        let Self { kvm, host_pmu, hardware, plan, copy_out, virtio } = self;
        let serial = config.console(hardware.has_command());
        let has_keyboard =
            hardware.has_console && !hardware.has_command() && *serial == Serial::Tty;
        let raw_mode = if has_keyboard {
            RawMode::enter().cannot("set the terminal up").or_try("--serial file=FILE")?
        } else {
            None
        };

        let console_socket = match serial {
            Serial::Socket(path) if hardware.has_console => {
                Some(Listener::bind(path, "the console")?)
            }
            _ => None,
        };

        let mut vm = Vm::new(&kvm, &plan, &hardware)?;
        let finish = Arc::new(Finish::new().cannot("create an event")?);
        // In domain scope only the vCPU's own thread counts for the guest.
        let on_vcpu = hardware.pmu_scope == Scope::Domain;
        let slot = |(index, device)| Slot::new(&vm.fd, &vm.memory, Place(index), device, on_vcpu);
        let virtio = (0..).zip(virtio).map(slot).collect::<Result<_>>()?;
        let supported =
            kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).cannot("read KVM's CPUID")?;
        let idle_vcpus = populate(&mut vm, &supported)?;
        let console = || Console::new(&vm.fd, console_output(serial, &hardware, &finish)?, &finish);
        let devices = Arc::new(Devices {
            console: hardware.has_console.then(console).transpose()?,
            mailbox: copy_out
                .map(|copy_out| Mailbox::new(&vm.fd, &vm.memory, copy_out, &finish))
                .transpose()?,
            descriptions: DescriptionPort::new(&vm.memory),
            energy: EnergyPort::default(),
            test_ports: hardware
                .test_devices
                .then(|| TestPorts::new(hardware.memory, hardware.cpus)),
            virtio,
        });

        let msrs = kvm.get_msr_index_list().cannot("list KVM's MSRs")?.as_slice().into();
        let device_filter = Filter::new(Role::Device, config, &hardware)?;
        let device_threads = DeviceThreads::start(&devices, &finish, &device_filter)?;
        let (mut vcpus, vcpu_filter) =
            (Vcpus::new(&finish)?, Filter::new(Role::Vcpu, config, &hardware)?);
        for vcpu in idle_vcpus {
            let host_cpus = config.affinity.get(&vcpu.index).cloned();
            vcpus.start(vcpu, host_cpus, &devices, &vcpu_filter)?;
        }
        Ok(Machine {
            vcpus,
            device_threads,
            devices,
            vm,
            finish,
            hardware,
            msrs,
            raw_mode,
            console_socket,
            host_pmu,
            cr3_tracer: Cr3Tracer::probe(&kvm),
            profiling: None,
            meter: None,
            paused: true,
        })
    }
}

fn console_output(
    serial: &Serial,
    hardware: &Hardware,
    finish: &Arc<Finish>,
) -> Result<Option<Sink>> {
    Ok(match serial {
        Serial::Tty if hardware.has_command() => {
            Some(Sink::duplicate(io::stderr(), finish).cannot("use standard error")?)
        }
        Serial::Tty => Some(Sink::duplicate(io::stdout(), finish).cannot("use standard output")?),
        Serial::File(path) => Some(Sink::new(create_output(path, "--serial file=")?, finish)),
        Serial::Null | Serial::Off | Serial::Socket(_) => None,
    })
}

pub fn create_output(path: &Path, option: &str) -> Result<File> {
    File::create(path)
        .cannot(format_args!("create {path:?}"))
        .or_try(&format!("give {option} a path in a folder that you can write to"))
}

impl Machine {
    pub fn is_paused(&self) -> bool {
        self.paused
    }

    /// Once this has succeeded, nothing changes the guest's memory or its vCPUs.
    pub fn pause(&mut self) -> Result<()> {
        let stopped = self.vcpus.each(|vcpu| {
            vcpu.paused = true;
            // Tells the guest's watchdogs that it was not stuck. It fails if there is no kvmclock.
            let _ = vcpu.fd.kvmclock_ctrl();
            Ok(())
        });
        stopped.inspect_err(|_| self.vcpus.resume())?;
        self.devices.virtio.iter().for_each(Slot::pause);
        self.paused = true;
        Ok(())
    }

    pub fn resume(&mut self) {
        self.devices.virtio.iter().for_each(Slot::resume);
        self.vcpus.resume();
        self.paused = false;
    }

    pub fn change_pmu_mode(&mut self, mode: Mode) -> Result<()> {
        if mode.is_passthrough()
            && self.meter.as_ref().is_some_and(|meter| meter.tracer() == Tracer::Pt)
        {
            return Err(Error::new(
                "cannot pass the PMU through while Intel PT traces the guest, as they share LVTPC",
            )
            .try_this("vm.energy-stop first"));
        }
        self.vm.pmu.change_mode(&self.vm.fd, mode)?;
        self.hardware.pmu_mode = mode;
        Ok(())
    }

    /// A command's agent is told at once. Any other asks by itself.
    pub fn change_listeners(&self, change: impl FnOnce(&mut Listeners)) {
        self.devices.descriptions.change_listeners(change);
        self.devices.mailbox.as_ref().inspect(|mailbox| mailbox.ask_for_descriptions());
    }

    pub fn inject_nmi(&self) -> Result<()> {
        self.vcpus.each(|vcpu| vcpu.fd.nmi().cannot("send the guest an NMI")).map(drop)
    }
}
