//! The main thread's work for one boot of a VM, from its observers' start to its results.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use devices::ExitReason;
use devices::agent::CommandRelay;
use devices::legacy::power;
use observe::{Meter, Profiler, wants_branch_records};
use vmm_error::{Context, Error, Remedy, Result};
use vpmu_core::{Cpu, Mode, Statistics};

use crate::config::{Config, Measurement};
use crate::ending::{Ending, Evidence, explain};
use crate::input::{Input, InputSource};
use crate::observers::Observers;
use crate::qemu::QemuVm;
use crate::stopping::Stopping;
use crate::terminal::HOW_TO_QUIT;
use crate::vm::Vm;
use crate::watchdog::{CHECK_INTERVAL, Watchdog};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum VmSource {
    Wakeup,
    Input(InputSource),
    Sampler(usize),
}

pub struct Supervisor {
    pub vm: Vm,
    pub observers: Observers,
    input: Input,
    watchdog: Watchdog,
    next_check: Instant,
    stats: Option<File>,
    stopping: Stopping,
    measurement: Option<Arc<OnceLock<Measurement>>>,
    /// The command's options suggest that it needs branch records, which its guest does not have.
    lacks_lbr: bool,
}

impl Supervisor {
    /// Starts what the options ask for at each boot.
    pub fn new(
        vm: Vm,
        input: Input,
        options: &Config,
        notify: &mut dyn FnMut(&str),
    ) -> Result<Self> {
        let measurement = options.in_place().and_then(|place| place.measurement.clone());
        if measurement.is_some() && vm.pmu_mode() == Mode::Off {
            return Err(Error::new("cannot count, as the guest has no PMU")
                .try_this("`vmm-passthrough doctor`, which tells how to get one"));
        }
        let create = |path| {
            (File::create(path).cannot(format_args!("create {path:?}")))
                .or_try("give --stats a path in a folder that you can write to")
        };
        let (stats, mut observers) =
            (options.stats.as_ref().map(create).transpose()?, Observers::default());
        if let Some(energy) = &options.energy {
            observers.start_meter(&vm, energy)?;
        }
        if input.is_keyboard_of_console() {
            notify(HOW_TO_QUIT);
        }
        let (mut watchdog, next_check) = (Watchdog::default(), Instant::now() + CHECK_INTERVAL);
        watchdog.check_counters(&vm, notify);
        let lacks_lbr = vm.config().pmu.lbr != Some(true)
            && (options.command.as_ref()).is_some_and(|command| {
                wants_branch_records(command.program.as_ref(), &command.args)
            });
        Ok(Self {
            lacks_lbr,
            vm,
            observers,
            input,
            watchdog,
            next_check,
            stats,
            stopping: Stopping::new(
                options.stop_timeout,
                options.in_place().and_then(|place| place.timeout),
            ),
            measurement,
        })
    }

    pub fn sources(&self) -> impl Iterator<Item = (VmSource, BorrowedFd<'_>)> {
        let input = self
            .input
            .sources(&self.vm)
            .map(|(source, descriptor)| (VmSource::Input(source), descriptor));
        let samplers = self.observers.profiler.iter().flat_map(Profiler::descriptors).enumerate();
        (input.chain(samplers.map(|(index, descriptor)| (VmSource::Sampler(index), descriptor))))
            .chain([(VmSource::Wakeup, self.vm.exit.as_fd())])
    }

    pub fn handle(&mut self, source: VmSource) {
        match source {
            VmSource::Wakeup => self.vm.exit.acknowledge_wakeup(),
            VmSource::Input(source) => self.input.handle(source, &self.vm),
            VmSource::Sampler(_) => self.observers.profiler.iter_mut().for_each(Profiler::drain),
        }
    }

    /// When to [do what is due](Self::handle_timers).
    pub fn deadline(&self) -> Instant {
        let of_meter = self.observers.meter.iter().filter_map(Meter::deadline);
        of_meter.chain(self.stopping.deadline()).fold(self.next_check, Instant::min)
    }

    pub fn handle_timers(&mut self, options: &Config, notify: &mut dyn FnMut(&str)) -> Result<()> {
        if let Some(error) =
            self.observers.meter.as_mut().and_then(|meter| meter.poll(|| self.vm.kick()))
        {
            notify(&format!("energy is no longer measured: {error}"));
        }
        self.input.follow_command(&self.vm)?;
        self.observers.profiler.iter_mut().for_each(Profiler::follow_command);
        self.stopping.check(&self.vm, notify);
        if Instant::now() < self.next_check {
            return Ok(());
        }
        self.next_check = Instant::now() + CHECK_INTERVAL;
        self.observers.profiler.iter_mut().for_each(Profiler::drain);
        self.watchdog.check(&self.vm, options.api_socket.is_some(), notify)
    }

    pub fn handle_signal(&mut self, signal: u8, notify: &mut dyn FnMut(&str)) {
        self.stopping.handle_signal(signal, &self.vm, notify);
    }

    /// Stops the VM unless it has stopped, delivers its results, and frees all that it held.
    ///
    /// No failure keeps another result from being delivered. The first is returned, and the user is
    /// notified of the rest.
    pub fn conclude(mut self, notify: &mut dyn FnMut(&str)) -> Result<Ending> {
        self.watchdog.check_counters(&self.vm, notify);
        // The time that a thread has taken can be read only while it is there.
        self.observers.profiler.iter_mut().for_each(Profiler::drain);
        let runs_in_place = self.vm.config().in_place().is_some();
        let Self { mut vm, observers, input, stats, stopping, lacks_lbr, measurement, .. } = self;
        let reason = match (vm.stop(), stopping.killed_for()) {
            (ExitReason::Exited(_), Some(signal)) => ExitReason::Signalled(signal),
            (reason, _) => reason,
        };
        drop(input);

        // A guest that was stopped from outside may not have got as far as its drivers.
        let was_stopped = matches!(reason, ExitReason::Quit | ExitReason::Signalled(_));
        let reason = stopping.timeout_error().map_or(reason, ExitReason::Failed);
        // Without its shares the command cannot start, and then the error names the driver.
        let lacks_shares = runs_in_place && matches!(reason, ExitReason::Failed(_));
        if !was_stopped && !lacks_shares {
            vm.devices.warning_of_unused().as_deref().map(&mut *notify);
        }
        vm.devices
            .virtio
            .iter()
            .filter_map(|device| device.notice())
            .for_each(|notice| notify(&notice));
        if lacks_lbr && matches!(reason, ExitReason::Exited(1..)) {
            notify("perf gets branch records only in a guest with --pmu lbr=on");
        }
        // If the command could not start, the error says all.
        let command = vm.devices.agent.command();
        let delivery = (command.filter(|command| was_stopped || command.has_started()))
            .map(CommandRelay::conclude)
            .unwrap_or_default();
        if let Some((slot, counts)) = measurement.zip(delivery.counts) {
            let _ = slot.set(Measurement {
                counts,
                mode: vm.pmu_mode(),
                provider: vm.pmu_provider(),
                cpu: vm
                    .qemu()
                    .map_or_else(|| Cpu::probe().model, |vm| format!("QEMU {}", vm.qemu.version)),
            });
        }
        let mut failures = delivery.failures;
        failures.extend(vm.devices.console.as_ref().and_then(|console| console.take_failure()));
        delivery.notices.iter().for_each(|notice| notify(notice));
        if let Some(mut meter) = observers.meter {
            failures.extend(meter.finish().err());
            meter.summary().iter().for_each(|line| notify(line));
        }
        if let Some(profiler) = observers.profiler {
            profiler.adopt_recordings(&delivery.arrived);
            failures.extend(profiler.finish().err());
        }
        if let Ok(kvm) = vm.kvm() {
            let saved = kvm.pmu.statistics().map_err(Error::from).and_then(|statistics| {
                statistics.warning().as_deref().map(&mut *notify);
                stats.map_or(Ok(()), |file| save_statistics(&statistics, file))
            });
            failures.extend(saved.err());
        }
        vm.qemu().and_then(QemuVm::warning).as_deref().map(&mut *notify);

        let evidence = Evidence {
            console: vm
                .devices
                .console
                .as_ref()
                .map(|console| console.recent_output())
                .unwrap_or_default(),
            panicked: power::reset_was_for_a_panic(vm.memory()),
            ran_command: command.is_some(),
        };
        let mut failures = failures.into_iter();
        let outcome =
            explain(reason, &evidence).and_then(|ending| match (failures.next(), ending) {
                (None, _) => Ok(ending),
                (Some(error), Ending::Exited(status @ 1..)) if !delivery.has_failed_output => {
                    Err(error.with_status(status))
                }
                (Some(error), _) => Err(error),
            });
        failures.for_each(|failure| notify(&failure.to_string()));
        outcome
    }
}

fn save_statistics(statistics: &Statistics, mut file: File) -> Result<()> {
    let json = serde_json::to_string_pretty(statistics).cannot("encode the statistics")?;
    file.write_all((json + "\n").as_bytes())
        .cannot("write the file of --stats")
        .or_try("give --stats another path")
}
