//! The main thread's work for one boot of a VM, from its observers' start to its results.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use devices::ExitReason;
use devices::legacy::power;
use observe::{Meter, Profiler};
use vmm_error::{Context, Remedy, Result};
use vpmu_core::Statistics;

use crate::config::Config;
use crate::ending::{Ending, Evidence, explain};
use crate::input::{Input, InputSource};
use crate::observers::Observers;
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
    has_interrupted_command: bool,
}

impl Supervisor {
    /// Starts what the options ask for at each boot.
    pub fn new(
        vm: Vm,
        input: Input,
        options: &Config,
        notify: &mut dyn FnMut(&str),
    ) -> Result<Self> {
        let create = |path| {
            (File::create(path).cannot(format_args!("create {path:?}")))
                .or_try("give --stats a path in a folder that you can write to")
        };
        let (stats, mut observers) =
            (options.stats.as_ref().map(create).transpose()?, Observers::default());
        if let Some(energy) = &options.energy {
            observers.start_meter(&vm, energy)?;
        }
        if input.has_terminal() {
            notify(HOW_TO_QUIT);
        }
        let (watchdog, next_check) = (Watchdog::default(), Instant::now() + CHECK_INTERVAL);
        Ok(Self {
            vm,
            observers,
            input,
            watchdog,
            next_check,
            stats,
            has_interrupted_command: false,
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
        self.observers.meter.iter().filter_map(Meter::deadline).fold(self.next_check, Instant::min)
    }

    pub fn handle_timers(&mut self, options: &Config, notify: &mut dyn FnMut(&str)) -> Result<()> {
        if let Some(error) =
            self.observers.meter.as_mut().and_then(|meter| meter.poll(|| self.vm.vcpus.probe()))
        {
            notify(&format!("energy is no longer measured: {error}"));
        }
        if Instant::now() < self.next_check {
            return Ok(());
        }
        self.next_check = Instant::now() + CHECK_INTERVAL;
        self.observers.profiler.iter_mut().for_each(Profiler::drain);
        self.watchdog.check(&self.vm, options.api_socket.is_some(), notify)
    }

    /// The first SIGINT goes to the command, as that is how one ends `perf record`.
    pub fn handle_signal(&mut self, signal: u8) {
        let is_for_command = i32::from(signal) == libc::SIGINT
            && !self.has_interrupted_command
            && !self.vm.is_paused();
        match self
            .vm
            .devices
            .agent
            .command()
            .filter(|command| is_for_command && command.has_started())
        {
            Some(command) => {
                self.has_interrupted_command = true;
                command.interrupt();
            }
            None => self.vm.exit.request(ExitReason::Signalled(signal)),
        }
    }

    /// Stops the VM unless it has stopped, delivers its results, and frees all that it held.
    pub fn conclude(self, notify: &mut dyn FnMut(&str)) -> Result<Ending> {
        let Self { vm, observers, input, stats, .. } = self;
        drop((vm.vcpus, input));
        let reason = vm.exit.take_reason().unwrap_or(ExitReason::Quit);

        // A guest that was stopped from outside may not have got as far as its drivers.
        if !matches!(reason, ExitReason::Quit | ExitReason::Signalled(_)) {
            vm.devices.warning_of_unused().as_deref().map(&mut *notify);
        }
        let metered = observers.meter.map_or(Ok(()), |mut meter| {
            let finished = meter.finish();
            meter.summary().iter().for_each(|line| notify(line));
            finished
        });
        let profiled = observers.profiler.map_or(Ok(()), |profiler| {
            if matches!(reason, ExitReason::Exited(_)) {
                profiler.adopt_recordings();
            }
            profiler.finish()
        });
        let statistics = vm.kvm.pmu.statistics()?;
        statistics.warning().as_deref().map(notify);
        let saved = stats.map_or(Ok(()), |file| save_statistics(&statistics, file));
        let evidence = Evidence {
            console: vm
                .devices
                .console
                .as_ref()
                .map(|console| console.recent_output())
                .unwrap_or_default(),
            panicked: power::reset_was_for_a_panic(&vm.kvm.memory),
            ran_command: vm.devices.agent.command().is_some(),
        };
        let ending = explain(reason, &evidence)?;
        saved.and(profiled).and(metered).map(|()| ending)
    }
}

fn save_statistics(statistics: &Statistics, mut file: File) -> Result<()> {
    let json = serde_json::to_string_pretty(statistics).cannot("encode the statistics")?;
    file.write_all((json + "\n").as_bytes())
        .cannot("write the statistics")
        .or_try("make room for the file of --stats")
}
