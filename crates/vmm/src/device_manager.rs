//! Makes a VM's devices, connects them to its hypervisor, and runs a thread for each virtio device.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;

use devices::agent::{AgentPort, CommandRelay, CommandState, CopyOut};
use devices::legacy::acpi_events::{AcpiEvents, AcpiEventsState};
use devices::legacy::console::{Console, ConsoleState};
use devices::legacy::power::Power;
use devices::legacy::test_ports::TestPorts;
use devices::legacy::uart::ComPort;
use devices::virtio::{MmioDevice, MmioDeviceState};
use devices::{Bus, ExitEvent, ExitReason, Interrupt, Sink, lock};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use vm_allocator::{AddressAllocator, AllocPolicy, IdAllocator};
use vm_device::bus::{MmioAddress, MmioRange};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vmm_error::{Context, Error, Kind, Remedy, Result};
use vmm_sys_util::eventfd::EventFd;
use vpmu_core::Scope;

use crate::boot::acpi::Resources;
use crate::boot::layout;
use crate::config::{Config, Serial, VmConfig};
use crate::seccomp::{Filter, Role};
use crate::{threads, virtio_devices};

/// What a hypervisor gives the devices.
pub trait Board {
    fn memory(&self) -> &GuestMemoryMmap;

    /// A line to this pin of the I/O APIC.
    fn interrupt(&mut self, irq: u32) -> Result<Interrupt>;

    /// Has a write to the address signal the event, and not reach the bus.
    fn add_doorbell(&mut self, address: u64, event: &EventFd) -> io::Result<()>;
}

/// Dropping this stops the devices' threads.
pub struct DeviceManager {
    pub bus: Arc<Bus>,
    pub console: Option<Arc<Console>>,
    pub agent: Arc<AgentPort>,
    /// The virtio devices, in the order of their addresses.
    pub virtio: Vec<Arc<MmioDevice>>,
    pub resources: Resources,
    test_ports: Option<Arc<TestPorts>>,
    /// A guest that was saved in a snapshot of version 1 has none.
    acpi_events: Option<Arc<AcpiEvents>>,
    threads: Vec<(JoinHandle<()>, Pid)>,
    exit: Arc<ExitEvent>,
}

#[derive(Serialize, Deserialize)]
pub struct DevicesState {
    console: Option<ConsoleState>,
    /// Version 1 stored this under the name that the relay had then.
    #[serde(alias = "mailbox")]
    command: Option<CommandState>,
    test_ports: Option<u64>,
    virtio: Vec<MmioDeviceState>,
    acpi_events: Option<AcpiEventsState>,
}

fn console_output(config: &VmConfig, exit: &Arc<ExitEvent>) -> Result<Option<Sink>> {
    match &config.serial {
        Serial::Tty if config.command.is_some() => {
            Sink::duplicate(io::stderr(), exit).cannot("use standard error")
        }
        Serial::Tty => Sink::duplicate(io::stdout(), exit).cannot("use standard output"),
        Serial::File(path) => (File::create(path).map(|file| Sink::new(file, exit)))
            .cannot(format_args!("create {path:?}"))
            .or_try("give --serial file= a path in a folder that you can write to")
            .in_field("serial.file"),
        Serial::Null | Serial::Off | Serial::Socket(_) => return Ok(None),
    }
    .map(Some)
}

impl DeviceManager {
    /// The virtio devices begin paused.
    pub fn new(
        config: &VmConfig,
        vm: &mut dyn Board,
        exit: &Arc<ExitEvent>,
        options: &Config,
        notify: &mut dyn FnMut(&str),
    ) -> Result<Self> {
        let (mut bus, mut resources) = (Bus::default(), Resources::default());

        // A restored guest must find each device where it was, so the order of allocation is fixed.
        let mut addresses =
            AddressAllocator::new(layout::VIRTIO.start, layout::VIRTIO.end - layout::VIRTIO.start)
                .expect("the window is not empty");
        let mut irqs = IdAllocator::new(*layout::VIRTIO_IRQS.start(), *layout::VIRTIO_IRQS.end())
            .expect("the range is not empty");
        let (mut virtio, mut roles) = (Vec::new(), Vec::new());
        for (id, (device, role)) in virtio_devices::open(config, vm.memory(), exit, notify)? {
            let action = format!("connect {id}");
            let allocated =
                addresses.allocate(MmioDevice::SIZE, MmioDevice::SIZE, AllocPolicy::FirstMatch);
            let (address, irq) =
                (allocated.cannot(&action)?.start(), irqs.allocate_id().cannot(&action)?);
            let device =
                Arc::new(MmioDevice::new(id, device, vm.memory().clone(), vm.interrupt(irq)?)?);
            // In domain scope only the vCPU's own thread counts for the guest, so that one serves.
            // A file system needs calls that no vCPU's thread may make.
            if config.pmu.scope != Scope::Domain || !matches!(role, Role::Device) {
                let (offset, event) = device.doorbell();
                vm.add_doorbell(address + offset, event).cannot(&action)?;
            }
            let range = MmioRange::new(MmioAddress(address), MmioDevice::SIZE).cannot(&action)?;
            bus.add_mmio(range, device.clone())?;
            resources.virtio.push((range, irq));
            virtio.push(device);
            roles.push(role);
        }

        let mut console = None;
        if config.serial != Serial::Off {
            let device = Console::new(
                vm.interrupt(ComPort::CONSOLE.irq)?,
                console_output(config, exit)?,
                config.command.is_some(),
                exit,
            );
            bus.add_ports(ComPort::CONSOLE.ports(), console.insert(Arc::new(device)).clone())?;
            resources.com_ports.push(ComPort::CONSOLE);
        }
        let mut command = None;
        if config.command.is_some() {
            let copy_out = match config.in_place() {
                Some(_) => CopyOut::of_symbols_alone(config.memory.size)?,
                None => CopyOut::new(&config.copy_out(), config.memory.size)?,
            };
            let relay = CommandRelay::new(vm.interrupt(ComPort::DOORBELL.irq)?, copy_out, exit)?;
            bus.add_ports(ComPort::DOORBELL.ports(), command.insert(Arc::new(relay)).clone())?;
            resources.com_ports.push(ComPort::DOORBELL);
        }
        let agent = Arc::new(AgentPort::new(vm.memory().clone(), command));
        bus.add_ports(AgentPort::PORTS, agent.clone())?;
        for port in Power::PORTS {
            bus.add_ports(port..port + 1, Arc::new(Power(exit.clone())))?;
        }
        let test_ports = config.test_devices.then(|| {
            let (memory_size, cpus) = (config.memory.size, config.cpus.boot_vcpus);
            Arc::new(TestPorts { memory_size, cpus, unread: 0.into(), exit: exit.clone() })
        });
        if let Some(device) = &test_ports {
            TestPorts::PORTS
                .into_iter()
                .try_for_each(|ports| bus.add_ports(ports, device.clone()))?;
        }

        let acpi_events = Arc::new(AcpiEvents::new(vm.interrupt(AcpiEvents::IRQ)?));
        bus.add_ports(AcpiEvents::PORT..AcpiEvents::PORT + 1, acpi_events.clone())?;

        let mut manager = Self {
            bus: bus.into(),
            console,
            agent,
            virtio,
            resources,
            test_ports,
            acpi_events: Some(acpi_events),
            threads: Vec::new(),
            exit: exit.clone(),
        };
        for (device, role) in manager.virtio.iter().zip(roles) {
            let mut events = device.event_manager()?;
            manager.threads.push(threads::spawn(
                device.name.clone(),
                &manager.exit,
                &Filter::new(role, options, config)?,
                move |exit| {
                    while !exit.is_requested() {
                        events.run().cannot("wait for a device's requests")?;
                    }
                    Ok(())
                },
            )?);
        }
        Ok(manager)
    }

    /// The name and the ID of each device's thread.
    pub fn threads(&self) -> impl Iterator<Item = (String, Pid)> {
        self.virtio.iter().zip(&self.threads).map(|(device, (_, id))| (device.name.clone(), *id))
    }

    pub fn press_power_button(&self) -> Result<()> {
        let press = |events: &AcpiEvents| events.raise(AcpiEvents::POWER_BUTTON);
        self.acpi_events.as_deref().map(press).ok_or_else(|| {
            Error::new("the guest booted in a release whose VMs had no power button")
                .try_this("vm.shutdown, or poweroff in the guest")
                .with_kind(Kind::Conflict)
        })
    }

    /// Gives a restored guest new random numbers. Returns whether it has a way to take them.
    pub fn reseed(&self, memory: &GuestMemoryMmap) -> Result<bool> {
        let mut seed = [0; 32];
        getrandom::fill(&mut seed).map_err(io::Error::from).cannot("get random numbers")?;
        let by_agent = self.agent.command().is_some_and(|command| command.reseed(seed));
        // A driver that is loaded later reads the ID then.
        let Some(events) = &self.acpi_events else { return Ok(by_agent) };
        (memory.write_slice(&seed[..16], GuestAddress(layout::GENERATION_ID)))
            .cannot("store the generation ID")?;
        if events.has_generation_driver() {
            events.raise(AcpiEvents::NEW_GENERATION);
        }
        Ok(by_agent || events.has_generation_driver())
    }

    pub fn save(&self) -> Result<DevicesState> {
        Ok(DevicesState {
            console: self.console.as_deref().map(Console::save),
            command: self.agent.command().map(CommandRelay::save).transpose()?,
            test_ports: self.test_ports.as_ref().map(|ports| *lock(&ports.unread)),
            virtio: self.virtio.iter().map(|device| device.save()).collect::<Result<_>>()?,
            acpi_events: self.acpi_events.as_deref().map(AcpiEvents::save),
        })
    }

    /// This raises the interrupts that were pending, so the interrupt controllers come first.
    pub fn restore(&mut self, state: DevicesState) -> Result<()> {
        match self.acpi_events.as_ref().zip(state.acpi_events) {
            Some((events, state)) => events.restore(state),
            None => self.acpi_events = None,
        }
        if let Some((console, state)) = self.console.as_ref().zip(state.console) {
            console.restore(state)?;
        }
        if let Some((command, state)) = self.agent.command().zip(state.command) {
            command.restore(state)?;
        }
        if let Some((ports, unread)) = self.test_ports.as_ref().zip(state.test_ports) {
            *lock(&ports.unread) = unread;
        }
        self.virtio.iter().zip(state.virtio).try_for_each(|(device, state)| device.restore(state))
    }

    /// One line for the user, if the guest has not set up all of its virtio devices.
    pub fn warning_of_unused(&self) -> Option<String> {
        let unused = self
            .virtio
            .iter()
            .filter_map(|device| Some((device.name.clone(), device.missing_driver()?)));
        let (names, drivers): (Vec<_>, BTreeSet<_>) = unused.unzip();
        (!names.is_empty()).then(|| {
            format!(
                "the guest has not set up {}: its kernel needs {}, built in or loaded",
                names.join(", "),
                Vec::from_iter(drivers).join(" and ")
            )
        })
    }
}

impl Drop for DeviceManager {
    fn drop(&mut self) {
        self.exit.request(ExitReason::Quit);
        self.virtio.iter().for_each(|device| device.wake());
        for (handle, _) in self.threads.drain(..) {
            let _ = handle.join();
        }
    }
}
