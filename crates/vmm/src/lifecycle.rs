//! The states of the VMM's one VM, and the steps between them. The command line and the API both
//! take these steps.

use devices::ExitReason;
use guest_image::Image;
use log::{debug, info};
use observe::{Profile, is_perf_record};
use serde::Serialize;
use vmm_error::{Error, Kind, Result};
use vpmu_core::Request;

use crate::config::{Config, Restore, VmConfig};
use crate::ending::Ending;
use crate::input::Input;
use crate::snapshot;
use crate::supervisor::Supervisor;
use crate::vm::Vm;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum VmState {
    Created,
    Running,
    Paused,
    Shutdown,
}

/// Where a VM's description came from.
pub enum Origin {
    /// The process's options, with the files of their command if they have one.
    Options(Option<Image>),
    /// `vm.create`. As in Cloud Hypervisor, a guest of this kind may reboot itself.
    Api,
    Snapshot,
}

/// What outlasts a shutdown.
struct Definition {
    config: VmConfig,
    origin: Origin,
    has_booted: bool,
}

pub struct Vmm<'a> {
    pub options: &'a Config,
    pub notify: &'a mut dyn FnMut(&str),
    definition: Option<Definition>,
    /// Present while the VM is running or paused.
    pub supervisor: Option<Supervisor>,
    /// A folder holds one profile, so that of the options is for the first boot alone.
    pending_profile: Option<&'a Profile>,
    /// Set once the process is to end.
    ending: Option<Ending>,
}

impl<'a> Vmm<'a> {
    pub fn new(options: &'a Config, notify: &'a mut dyn FnMut(&str)) -> Self {
        Self {
            options,
            notify,
            definition: None,
            supervisor: None,
            pending_profile: options.profile.as_ref(),
            ending: None,
        }
    }

    pub fn info(&self) -> Result<(&VmConfig, VmState)> {
        match (&self.supervisor, &self.definition) {
            (Some(Supervisor { vm, .. }), _) => {
                Ok((vm.config(), if vm.is_paused() { VmState::Paused } else { VmState::Running }))
            }
            (None, Some(Definition { config, has_booted, .. })) => {
                Ok((config, if *has_booted { VmState::Shutdown } else { VmState::Created }))
            }
            (None, None) => Err(Error::new("there is no VM")
                .try_this("vm.create or vm.restore")
                .with_kind(Kind::NoVm)),
        }
    }

    fn require(&self, allowed: &[VmState]) -> Result<()> {
        let (cause, remedy) = match self.info()?.1 {
            state if allowed.contains(&state) => return Ok(()),
            VmState::Created => ("the VM is created, and has not booted", "vm.boot first"),
            VmState::Running if allowed.contains(&VmState::Paused) => {
                ("the VM is running", "vm.pause first")
            }
            VmState::Running => ("the VM is running", "vm.reboot"),
            VmState::Paused => ("the VM is paused", "vm.resume"),
            VmState::Shutdown => ("the VM has been shut down", "vm.boot first"),
        };
        Err(Error::new(cause).try_this(remedy).with_kind(Kind::WrongState))
    }

    /// Fails unless the VM is in one of these states, which are among running and paused.
    pub fn in_state(&mut self, allowed: &[VmState]) -> Result<&mut Supervisor> {
        self.require(allowed)?;
        Ok(self.supervisor.as_mut().expect("a VM that has booted has a supervisor"))
    }

    pub fn booted(&mut self) -> Result<&mut Supervisor> {
        self.in_state(&[VmState::Running, VmState::Paused])
    }

    fn require_no_vm(&self, otherwise: Kind) -> Result<()> {
        let Ok((_, state)) = self.info() else { return Ok(()) };
        Err(Error::new(format!("there is a VM already, in the state {state:?}"))
            .try_this("vm.delete first, or another VMM")
            .with_kind(otherwise))
    }

    pub fn create(&mut self, config: VmConfig, origin: Origin) -> Result<()> {
        self.require_no_vm(Kind::Conflict)?;
        debug!("creating a VM: {config:?}");
        self.definition = Some(Definition { config, origin, has_booted: false });
        Ok(())
    }

    /// Fails if the VM's memory cannot be filled afresh.
    fn require_payload(&self) -> Result<()> {
        match &self.definition {
            Some(Definition { config, origin: Origin::Snapshot, .. })
                if config.command.is_some() || config.payload.kernel.is_none() =>
            {
                Err(Error::new(
                    "the VM is restored, and its snapshot does not hold all that it booted from",
                )
                .try_this("vm.delete, and then vm.restore or vm.create")
                .with_kind(Kind::Conflict))
            }
            // A child would inherit the main thread's seccomp filter.
            Some(Definition { config, has_booted, .. })
                if config.has_user_network() && (*has_booted || self.supervisor.is_some()) =>
            {
                Err(Error::new("a VM with --net user boots only once")
                    .try_this("start the VMM again, or use a tap")
                    .with_kind(Kind::Conflict))
            }
            _ => Ok(()),
        }
    }

    /// Leaves the VM paused before its first instruction. If this fails, the state is unchanged.
    pub fn load(&mut self) -> Result<()> {
        self.require(&[VmState::Created, VmState::Shutdown])?;
        self.require_payload()?;
        let Definition { config, origin, .. } =
            self.definition.as_ref().expect("the VM has a state");
        let files = if let Origin::Options(files) = origin { files.as_ref() } else { None };
        // The terminal's guardian is forked before guest memory is mapped, so that it holds none.
        let input = Input::new(config)?;
        let vm = Vm::boot(config.clone(), files, self.options, self.notify)?;
        self.supervise(vm, input)
    }

    pub fn boot(&mut self) -> Result<()> {
        self.load().and_then(|()| self.resume())
    }

    /// Leaves the VM paused. `pmu` overrides the mode of the options.
    pub fn restore(&mut self, restore: &Restore, pmu: Option<Request>) -> Result<()> {
        // Cloud Hypervisor answers this mistake as it does a missing VM.
        self.require_no_vm(Kind::NoVm)?;
        let options = Config { pmu: pmu.or(self.options.pmu), ..self.options.clone() };
        let (vm, input) = snapshot::restore(&restore.folder, &options, Input::new, self.notify)?;
        let config = vm.config().clone();
        self.supervise(vm, input)?;
        self.definition = Some(Definition { config, origin: Origin::Snapshot, has_booted: true });
        Ok(())
    }

    fn supervise(&mut self, vm: Vm, input: Input) -> Result<()> {
        let mut supervisor = Supervisor::new(vm, input, self.options, self.notify)?;
        if let Some(profile) = self.pending_profile {
            let runs_perf = self.runs_perf();
            let profiler =
                supervisor.observers.start_profile(&mut supervisor.vm, profile, runs_perf)?;
            profiler.notice.as_deref().map(&mut self.notify);
            self.pending_profile = None;
        }
        info!("the VM is loaded, with the PMU mode {}", supervisor.vm.pmu_mode());
        self.supervisor = Some(supervisor);
        Ok(())
    }

    /// Whether the guest's command is `perf record`.
    pub fn runs_perf(&self) -> bool {
        let is_own = matches!(self.definition, Some(Definition { origin: Origin::Options(_), .. }));
        self.options.command.as_ref().is_some_and(|command| {
            is_own && is_perf_record(command.program.as_ref(), &command.args)
        })
    }

    pub fn pause(&mut self) -> Result<()> {
        self.in_state(&[VmState::Running])?.vm.pause().inspect(|()| info!("the VM is paused"))
    }

    pub fn resume(&mut self) -> Result<()> {
        self.in_state(&[VmState::Paused])?.vm.resume();
        info!("the VM is running");
        Ok(())
    }

    /// The VM is shut down even if this fails to deliver a result.
    pub fn shutdown(&mut self) -> Result<Ending> {
        let Supervisor { vm, observers, .. } = self.booted()?;
        let mut config = vm.config().clone();
        config.pmu.mode.0 = Request::Exactly(observers.users_pmu_mode(vm));
        let definition = self.definition.as_mut().expect("the VM has a state");
        (definition.config, definition.has_booted) = (config, true);
        let ending = self.supervisor.take().expect("the VM has booted").conclude(self.notify);
        ending.inspect(|ending| info!("the VM is shut down: {ending:?}"))
    }

    pub fn reboot(&mut self) -> Result<()> {
        self.booted()?;
        self.require_payload()?;
        self.shutdown().and_then(|_| self.boot())
    }

    pub fn delete(&mut self) -> Result<()> {
        let stopped = if self.supervisor.is_some() { self.shutdown().map(drop) } else { Ok(()) };
        self.definition.take().inspect(|_| info!("the VM is deleted"));
        stopped
    }

    /// Has the process end, once the VM has.
    pub fn quit(&mut self) {
        self.ending = Some(Ending::Quit);
    }

    pub fn handle_signal(&mut self, signal: u8) {
        info!("the VMM got signal {signal}");
        match &mut self.supervisor {
            Some(supervisor) => supervisor.handle_signal(signal, self.notify),
            None => self.ending = Some(Ending::Signalled(signal)),
        }
    }

    pub fn handle_timers(&mut self) -> Result<()> {
        self.supervisor
            .as_mut()
            .map_or(Ok(()), |supervisor| supervisor.handle_timers(self.options, self.notify))
    }

    /// Has the VM end for this error, so that its results are still delivered.
    pub fn fail(&mut self, error: Error) -> Result<()> {
        let Some(supervisor) = &self.supervisor else { return Err(error) };
        supervisor.vm.exit.request(ExitReason::Failed(error));
        Ok(())
    }

    pub fn is_stopping(&self) -> bool {
        self.ending.is_some()
            || self.supervisor.as_ref().is_some_and(|supervisor| supervisor.vm.exit.is_requested())
    }

    /// Call this when the VMM [is stopping](Self::is_stopping). Returns `None` if the guest has
    /// rebooted, and the process goes on.
    pub fn stop(&mut self) -> Result<Option<Ending>> {
        if self.supervisor.is_none() {
            return Ok(self.ending);
        }
        let may_reboot = matches!(self.definition, Some(Definition { origin: Origin::Api, .. }));
        match self.shutdown()? {
            Ending::Rebooted if may_reboot && self.ending.is_none() => self.boot().map(|()| None),
            ending => Ok(Some(ending)),
        }
    }
}
