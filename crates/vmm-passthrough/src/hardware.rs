//! What a guest is made of, and the limits on that. A snapshot holds it, to make the same again.

use std::path::{self, Path, PathBuf};

use serde::{Deserialize, Serialize};
use vpmu_core::{EventFilter, HostPmu, Mode, Plan, Request, Scope};

use crate::devices::virtio::{Block, Device, Entropy, MAX_DEVICES, Nic};
use crate::error::{Error, Result};
use crate::{Config, Disk, Net, Serial};

/// The MADT's 8-bit entries must hold every APIC ID, and 0xFF is the broadcast.
const MAX_CPUS: u32 = 254;
const DEFAULT_MEMORY: u64 = 512 << 20;
const MAX_MEMORY: u64 = 1 << 40;
const PAGE_SIZE: u64 = 4096;

#[derive(Clone, Serialize, Deserialize)]
pub struct Hardware {
    pub cpus: u32,
    pub memory: u64,
    pub disks: Vec<Disk>,
    pub nets: Vec<Net>,
    pub rng: Option<PathBuf>,
    pub has_console: bool,
    pub test_devices: bool,
    /// If there is a command, what it may send back.
    pub copy_out: Option<Vec<PathBuf>>,
    pub pmu_mode: Mode,
    pub pmu_scope: Scope,
    pub pmu_lbr: bool,
    pub pmu_filter: Option<EventFilter>,
}

/// So that a restore finds it from any folder.
fn absolute(path: &Path) -> PathBuf {
    path::absolute(path).unwrap_or_else(|_| path.into())
}

impl Hardware {
    /// The PMU is off until it is [planned](Self::plan_pmu).
    pub fn of(config: &Config) -> Self {
        let disk = |disk: &Disk| Disk { path: absolute(&disk.path), ..*disk };
        Self {
            cpus: config.cpus.unwrap_or(1),
            memory: config.memory.unwrap_or(DEFAULT_MEMORY),
            disks: config.disks.iter().map(disk).collect(),
            nets: config.nets.clone(),
            rng: config.rng.as_deref().map(absolute),
            has_console: *config.console(config.command.is_some()) != Serial::Off,
            test_devices: config.test_devices,
            copy_out: (config.command.as_ref())
                .map(|command| command.copy_out.iter().map(|path| absolute(path)).collect()),
            pmu_mode: Mode::Off,
            pmu_scope: config.pmu_scope.unwrap_or_default(),
            pmu_lbr: config.pmu_lbr.unwrap_or(false),
            pmu_filter: config.pmu_filter.clone(),
        }
    }

    /// Takes what a restore may change.
    pub fn amend(&mut self, config: &Config) -> Result<()> {
        if config.cpus.is_some_and(|cpus| cpus != self.cpus)
            || config.memory.is_some_and(|memory| memory != self.memory)
            || config.pmu_lbr.is_some_and(|lbr| lbr != self.pmu_lbr)
        {
            return Err(Error::new("a restored guest keeps its vCPUs, its memory and its LBR")
                .try_this("leave out boot=, size= and lbr="));
        }
        self.pmu_scope = config.pmu_scope.unwrap_or(self.pmu_scope);
        self.pmu_filter = config.pmu_filter.clone().or(self.pmu_filter.take());
        Ok(())
    }

    pub fn has_command(&self) -> bool {
        self.copy_out.is_some()
    }

    pub fn virtio_count(&self) -> usize {
        self.disks.len() + self.nets.len() + usize::from(self.rng.is_some())
    }

    pub fn validate(&self, config: &Config) -> Result<()> {
        if !(1..=MAX_CPUS).contains(&self.cpus) {
            return Err(Error::new(format!("a guest cannot have {} vCPUs", self.cpus))
                .try_this(format!("--cpus boot=N, with N from 1 to {MAX_CPUS}")));
        }
        if let Some(vcpu) = config.affinity.keys().find(|&&vcpu| vcpu >= self.cpus) {
            return Err(Error::new(format!(
                "the affinity names vCPU {vcpu}, and the last is {}",
                self.cpus - 1
            ))
            .try_this("count vCPUs from 0, or raise boot="));
        }
        if self.virtio_count() > MAX_DEVICES {
            return Err(Error::new(format!(
                "a guest cannot have more than {MAX_DEVICES} virtio devices"
            ))
            .try_this("fewer --disk and --net"));
        }
        if self.memory > MAX_MEMORY {
            return Err(Error::new("a guest cannot have more than 1 TiB of memory")
                .try_this("a smaller --memory size="));
        }
        if self.memory == 0 || !self.memory.is_multiple_of(PAGE_SIZE) {
            return Err(Error::new(format!(
                "{} bytes of memory are not a whole number of 4 KiB pages",
                self.memory
            ))
            .try_this("a size with a unit, such as --memory size=512M"));
        }
        Ok(())
    }

    /// With no request the mode stays as it is.
    pub fn plan_pmu(&mut self, host: &HostPmu, request: Option<Request>) -> Result<Plan> {
        let request = request.unwrap_or(Request::Exactly(self.pmu_mode));
        if self.pmu_filter.is_some() && request == Request::Exactly(Mode::Off) {
            return Err(Error::new("there are no events to filter, as the guest has no PMU")
                .try_this("add --pmu-passthrough, or a mode="));
        }
        let plan = host.plan(request)?.with_scope(self.pmu_scope)?;
        self.pmu_mode = plan.mode();
        Ok(if self.pmu_lbr { plan.with_lbr()? } else { plan })
    }

    /// In the order of their places, by the names that Cloud Hypervisor would give them.
    pub fn open_virtio_devices(&self) -> Result<Vec<(String, Box<dyn Device>)>> {
        let mut devices: Vec<(String, Box<dyn Device>)> = Vec::new();
        for disk in &self.disks {
            let name = format!("_disk{}", devices.len());
            devices.push((name.clone(), Box::new(Block::open(disk, name)?)));
        }
        for net in &self.nets {
            devices.push((format!("_net{}", devices.len()), Box::new(Nic::open(net)?)));
        }
        if let Some(source) = &self.rng {
            devices.push(("__rng".into(), Box::new(Entropy::open(source)?)));
        }
        Ok(devices)
    }
}
