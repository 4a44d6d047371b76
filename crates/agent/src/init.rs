//! The guest's init when there is a command.

use std::ffi::OsStr;
use std::{fs, io, process};

use nix::sys::termios;
use nix::time::{ClockId, clock_settime};

use crate::counter::Counters;
use crate::describer::Background;
use crate::error::about;
use crate::link::Link;
use crate::protocol::{AGENT_PATH, JOB_PATH, Job, Reply, Request};
use crate::random::reseed;
use crate::relay::Running;
use crate::results::send_tree;
use crate::setup::{apply_settings, furnish, mount_filesystems};
use crate::shortages::shortages;
use crate::{host_root, kernel_symbols, network};

/// If this process is a guest's init, does that job and never returns.
///
/// A program that runs a `Command` must call this first thing in `main`.
pub fn serve_as_guest_init() {
    if process::id() != 1 || std::env::args_os().next().as_deref() != Some(OsStr::new(AGENT_PATH)) {
        return;
    }
    let served = mount_filesystems().and_then(|()| Link::open()).and_then(|mut link| {
        let last = do_job(&mut link).map_err(|error| error.to_string());
        link.call(
            &last
                .as_ref()
                .map_or_else(|cause| Request::Failed(cause), |&status| Request::Finished(status)),
        )
    });
    // The VMM does not answer the last request, so only a broken link gets here. Halting, unlike
    // the panic that exiting causes, leaves this as the console's last line for the VMM to quote.
    if let Err(error) = served {
        eprintln!("this kernel cannot run a command: {error}");
    }
    let _ = termios::tcdrain(io::stderr());
    let _ = fs::write("/proc/sys/kernel/printk", "0");
    // SAFETY: it stops the guest, and touches no memory.
    unsafe { libc::reboot(libc::RB_HALT_SYSTEM) };
    process::exit(1);
}

fn do_job(link: &mut Link) -> io::Result<u8> {
    let job: Job =
        postcard::from_bytes(&about(JOB_PATH, fs::read(JOB_PATH))?).map_err(io::Error::other)?;
    job.in_place.as_ref().map(host_root::enter).transpose()?;
    furnish(&job);
    if let Some(interface) = &job.user_network
        && let Err(error) = network::join_user_network(interface)
    {
        link.call(&Request::Notice(&format!("the guest's {interface} was not set up: {error}")))?;
    }
    let mut describer = Background::default();
    loop {
        match link.call(&Request::Poll { wants_input: false })? {
            Reply::Describe => describer.catch_up()?,
            Reply::Reseed(seed) => reseed(link, seed)?,
            Reply::Translated(time) => {
                clock_settime(ClockId::CLOCK_REALTIME, time.into())?;
                describer.is_translated = true;
            }
            _ => break,
        }
    }
    if !describer.is_translated {
        apply_settings(&job.perf_limits);
    }
    let readers = job.in_place.as_ref().map(|_| kernel_symbols::Readers::watch());
    let counters = job.counts.then(Counters::open).transpose()?;
    let status = Running::start(&job)?.relay_until_exit(link, &mut describer)?;
    match counters.map(Counters::read).transpose()? {
        Some(Some(counts)) => _ = link.call(&Request::Counts(counts))?,
        Some(None) => {
            _ = link
                .call(&Request::Notice("the command's own perf events took counters from `stat`"))?
        }
        None => {}
    }
    describer.finish();
    // A background job may still have a file of the host's mapped.
    job.in_place.iter().for_each(|_| nix::unistd::sync());
    for shortage in shortages() {
        link.call(&Request::Notice(shortage))?;
    }
    for (root, path) in job.copy_out.iter().enumerate() {
        send_tree(link, root, path.as_ref())?;
    }
    let sent = match readers {
        Some(Ok(readers)) => readers.send_if_read(link),
        None if !job.copy_out.is_empty() => kernel_symbols::send_cached(link, &job),
        _ => Ok(()),
    };
    if let Err(error) = sent {
        link.call(&Request::Notice(&format!("perf will lack the guest kernel's names: {error}")))?;
    }
    Ok(status)
}
