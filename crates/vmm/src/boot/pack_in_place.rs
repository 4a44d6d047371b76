//! Builds the small file system from which a guest reaches the host's own.

use std::fs;
use std::io::{self, IsTerminal};
use std::path::Path;

use agent::protocol::{self, Channel};
use devices::agent::CANNOT_RUN;
use guest_image::Image;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::sysinfo::sysinfo;
use nix::sys::utsname::uname;
use vmm_error::{Context, Error, Result};

use super::find_kernel::kernel_for;
use super::modules::{Modules, SYSTEM_FOLDER};
use super::pack::{add_agent, plain_job};
use crate::config::{Command, CommandConfig, Config, InPlace, LossyPath, VmConfig};
use crate::terminal;

/// Builds and test suites need more memory than a microVM usually gets. It is taken only as it is used.
const DEFAULT_MEMORY: u64 = 2 << 30;

/// The guest is the command's alone, so its user may profile all of it, and ping.
const SETTINGS: [(&str, &str); 3] = [
    ("/proc/sys/kernel/perf_event_paranoid", "-1"),
    ("/proc/sys/kernel/kptr_restrict", "0"),
    ("/proc/sys/net/ipv4/ping_group_range", "0 2147483647"),
];
/// A process ID has as many digits at each run, however many threads the kernel has started.
const FIXED_PID: (&str, &str) = ("/proc/sys/kernel/ns_last_pid", "9999");

fn drivers(config: &VmConfig) -> impl Iterator<Item = &'static str> {
    let optional = [
        (!config.disks.is_empty(), "virtio_blk"),
        (!config.net.is_empty(), "virtio_net"),
        (config.rng.is_some(), "virtio_rng"),
    ];
    let optional =
        optional.into_iter().filter_map(|(is_needed, driver)| is_needed.then_some(driver));
    ["virtio_mmio", "virtiofs"].into_iter().chain(optional)
}

/// Also completes `config` with the kernel, the memory and the shares.
pub fn pack_in_place(
    (command, in_place): (&Command, &InPlace),
    options: &Config,
    config: &mut VmConfig,
    notify: &mut dyn FnMut(&str),
) -> Result<Image> {
    let mut job = plain_job(command, config, in_place.environment.clone().into_iter().collect())?;
    job.settings.extend(SETTINGS.map(|(path, value)| (path.into(), value.into())));
    job.counts = in_place.measurement.is_some();
    let mut takes_terminal = false;
    if job.counts {
        // Programs do other work for a terminal, a pipe and a file.
        job.channels = [Channel::Pipe; 3];
        job.settings.push((FIXED_PID.0.into(), FIXED_PID.1.into()));
    } else {
        let are_terminals =
            [io::stdin().is_terminal(), io::stdout().is_terminal(), io::stderr().is_terminal()];
        for (channel, _) in
            job.channels.iter_mut().zip(are_terminals).filter(|(_, is_terminal)| *is_terminal)
        {
            *channel = Channel::Terminal;
        }
        takes_terminal = terminal::can_be_taken();
        job.terminal = terminal::for_guest(takes_terminal);
    }

    let place = in_place.resolve(takes_terminal, notify)?;
    let real_program = fs::canonicalize(&job.program).cannot("find the program")?;
    if let Some(hider) = place.hider_of(&real_program) {
        let folder = real_program.parent().unwrap_or(hider);
        return Err(Error::new(format!(
            "cannot run {real_program:?}: the guest has its own {hider:?}"
        ))
        .try_this(format!("--share {folder:?},ro"))
        .with_status(CANNOT_RUN));
    }
    if options.memory.is_none() {
        let half_of_host = sysinfo().cannot("read the size of memory")?.ram_total() / 2;
        config.memory.size = DEFAULT_MEMORY.min(half_of_host >> 21 << 21);
    }

    let (kernel, notice) = kernel_for(config)?;
    notice.as_deref().map(notify);
    config.payload.kernel = Some(LossyPath::absolute(&kernel.path));
    let (mut image, mut files, mut modules_folder) = (Image::default(), Vec::new(), None);
    if let Some(mut modules) = Modules::of(&kernel) {
        drivers(config).try_for_each(|driver| modules.take(driver))?;
        for (name, bytes) in modules.taken {
            let path = format!("/.vmm-passthrough/{name}.ko");
            image.add_bytes(path.as_ref(), bytes, 0o600);
            files.push(path);
        }
        let is_installed =
            |folder: &&Path| fs::canonicalize(SYSTEM_FOLDER).is_ok_and(|system| system == *folder);
        modules_folder =
            modules.folder.parent().filter(|folder| !is_installed(folder)).map(Into::into);
    }

    let limit = |resource| getrlimit(resource).cannot("read a limit");
    job.in_place = Some(protocol::InPlace {
        modules: files,
        modules_folder,
        host_release: uname().cannot("read the host's release")?.release().into(),
        mounts: place.mounts(),
        user: place.user.clone(),
        umask: umask().cannot("read the umask in /proc/self/status")?,
        limits: [
            limit(Resource::RLIMIT_NOFILE)?,
            limit(Resource::RLIMIT_STACK)?,
            limit(Resource::RLIMIT_CORE)?,
        ],
    });
    config.command = Some(CommandConfig { copy_out: Vec::new(), in_place: Some(place) });
    add_agent(&mut image, &job).map(|()| image)
}

/// The system call cannot read the umask without changing it for every thread.
fn umask() -> io::Result<u32> {
    let status = fs::read("/proc/self/status")?;
    (String::from_utf8_lossy(&status).lines())
        .find_map(|line| u32::from_str_radix(line.strip_prefix("Umask:")?.trim(), 8).ok())
        .ok_or(io::ErrorKind::InvalidData.into())
}
