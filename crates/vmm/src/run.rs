//! The main thread: starts what the options describe, and then serves events until the end.

use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use vmm_error::{Context, Error, Result};

use crate::api::{self, ApiSource, Server};
use crate::boot::pack::pack;
use crate::boot::pack_in_place::pack_in_place;
use crate::config::Config;
use crate::ending::Ending;
use crate::event_loop::EventLoop;
use crate::hypervisor;
use crate::lifecycle::{Origin, Vmm};
use crate::qemu::QemuVm;
use crate::seccomp::{Filter, Role};
use crate::signals::Signals;
use crate::supervisor::{Supervisor, VmSource};

const IDLE_INTERVAL: Duration = Duration::from_secs(1);
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

/// The API comes last, as a request may replace the VM whose events were waited for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Signals,
    Vm(VmSource),
    Api(ApiSource),
}

/// Boots or restores a VM, or serves the API that creates one, and waits for the end.
///
/// `notify` gets each one-line notice for the user, such as which kernel was found. Meanwhile
/// SIGHUP, SIGINT, SIGQUIT and SIGTERM are taken from the calling thread, SIGXFSZ is held back, and
/// `SIGRTMIN` is used to stop vCPUs. With seccomp, SIGSYS is taken too, and malloc keeps to one arena. The
/// process's soft limit on open files is raised to its hard limit. The steps of the VM's life are
/// told to the `log` crate.
pub fn run(config: &Config, mut notify: impl FnMut(&str)) -> Result<Ending, Error> {
    // The watchdog and the end of the run may both find the same thing to say.
    let mut last_notice = String::new();
    let mut notify = |notice: &str| {
        if std::mem::replace(&mut last_notice, notice.into()) != notice {
            notify(notice);
        }
    };
    hypervisor::check(config)?;
    let mut vmm = Vmm::new(config, &mut notify);
    // The command is packed before signals are caught, so that Ctrl-C ends a long packing.
    let boots = create_from_options(&mut vmm)?;
    // The usual limit of 1,024 suits programs that call `select`, but a profiled vCPU takes five
    // descriptors, and the energy meter two for each of the host's CPUs.
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));

    let signals = Signals::catch(config.in_place().is_some()).cannot("catch signals")?;
    let api = config.api_socket.as_deref().map(Server::bind).transpose()?;
    match &config.restore {
        Some(restore) => vmm.restore(restore, None)?,
        None if boots => vmm.load()?,
        None => {}
    }
    let events = EventLoop::new()?;
    if config.seccomp_on_caller {
        let vm = vmm.info().map_or_else(|_| config.vm_config(), |(vm, _)| vm.clone());
        let qemu = vmm.supervisor.as_ref().and_then(|supervisor| supervisor.vm.qemu());
        Filter::new(Role::Main { qemu: qemu.map(QemuVm::process_id) }, config, &vm)?.apply()?;
    }
    if boots || config.restore.as_ref().is_some_and(|restore| restore.resume || api.is_none()) {
        vmm.resume()?;
    }
    let outcome = control_loop(vmm, events, &signals, api);
    // A caller that gave up its thread is about to print the error and exit. No signal may come between.
    if outcome.is_err() && config.seccomp_on_caller {
        std::mem::forget(signals);
    }
    outcome
}

/// Returns whether the options describe a VM to boot.
fn create_from_options(vmm: &mut Vmm) -> Result<bool> {
    let options = vmm.options;
    match (&options.restore, options.describes_a_boot()) {
        (Some(_), true) => {
            return Err(Error::new("a snapshot brings its own kernel, command and devices")
                .try_this("leave those options out, or --restore"));
        }
        (None, boots) if boots || options.api_socket.is_none() => {}
        _ => return Ok(false),
    }
    let mut config = options.vm_config();
    config.validate()?;
    let files = match (&options.command, options.in_place()) {
        (Some(command), Some(in_place)) => {
            let files = pack_in_place((command, in_place), options, &mut config, vmm.notify)?;
            config.validate().map(|()| Some(files))?
        }
        (command, _) => command.as_ref().map(|command| pack(command, &config)).transpose()?,
    };
    vmm.create(config, Origin::Options(files)).map(|()| true)
}

fn control_loop(
    mut vmm: Vmm,
    mut events: EventLoop<Source>,
    signals: &Signals,
    mut api: Option<Server>,
) -> Result<Ending> {
    loop {
        if vmm.is_stopping() {
            events.forget_descriptors();
            if let Some(ending) = vmm.stop()? {
                return Ok(ending);
            }
        } else if let Err(error) = serve_events(&mut vmm, &mut events, signals, &mut api) {
            vmm.fail(error)?;
        }
    }
}

fn serve_events(
    vmm: &mut Vmm,
    events: &mut EventLoop<Source>,
    signals: &Signals,
    api: &mut Option<Server>,
) -> Result<()> {
    let supervisor = vmm.supervisor.as_ref();
    let of_vm = supervisor
        .into_iter()
        .flat_map(Supervisor::sources)
        .map(|(source, fd)| (Source::Vm(source), fd));
    let of_api = api.iter().flat_map(Server::sources).map(|(source, fd)| (Source::Api(source), fd));
    let mut wanted = Vec::from_iter(of_vm.chain(of_api));
    let mut deadline = supervisor.map_or(Instant::now() + IDLE_INTERVAL, Supervisor::deadline);
    // Any signal to any thread wakes whoever waits for a signalfd, and each sample is a signal.
    if supervisor.is_some_and(|supervisor| supervisor.observers.profiler.is_some()) {
        deadline = deadline.min(Instant::now() + SIGNAL_INTERVAL);
    } else {
        wanted.push((Source::Signals, signals.fd()));
    }

    let ready = events.wait(&wanted, deadline)?;
    // The time is taken now, so that a slow answer does not count against the other clients.
    let woken_at = Instant::now();
    for source in ready {
        match (source, &mut vmm.supervisor, &mut *api) {
            (Source::Vm(source), Some(supervisor), _) => supervisor.handle(source),
            (Source::Api(source), _, Some(api)) => api.handle(source, |request| {
                events.forget_descriptors();
                api::answer(request, vmm)
            }),
            _ => {}
        }
    }
    api.iter_mut().for_each(|api| api.drop_stalled(woken_at));
    if let Some(signal) = signals.next()? {
        vmm.handle_signal(signal);
    }
    vmm.handle_timers()
}
