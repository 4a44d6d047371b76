//! Builds the guest's file system around a command.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use agent::protocol::{AGENT_PATH, Channel, JOB_PATH, Job};
use devices::agent::{CANNOT_RUN, CopyOut};
use guest_image::{Image, find_program};
use nix::sys::stat::fstat;
use vmm_error::{Context, Error, Remedy, Result};

use super::identity;
use crate::config::{Command, VmConfig};

const NOT_FOUND: u8 = 127;

/// The guest takes the host's limits on sampling, so that perf behaves alike in both. The rate comes
/// first, because Linux refuses a new one once the limit on CPU time is lifted.
const PERF_LIMITS: [&str; 2] =
    ["/proc/sys/kernel/perf_event_max_sample_rate", "/proc/sys/kernel/perf_cpu_time_max_percent"];

pub fn pipe_or_socket(stream: impl AsFd) -> Channel {
    let is_pipe = fstat(stream).is_ok_and(|status| status.st_mode & libc::S_IFMT == libc::S_IFIFO);
    if is_pipe { Channel::Pipe } else { Channel::Socket }
}

fn packing(remedy: &'static str) -> impl Fn(guest_image::Error) -> Error {
    move |error| Error::caused_by(error).try_this(remedy)
}

/// The job for a command with this environment, whose streams are not terminals.
pub fn plain_job(
    command: &Command,
    config: &VmConfig,
    environment: Vec<(OsString, OsString)>,
) -> Result<Job> {
    // Another search path than this process's may have been given.
    let search_path = environment.iter().find(|(name, _)| name == "PATH").map(|(_, path)| path);
    let program = match search_path.filter(|_| !command.program.as_encoded_bytes().contains(&b'/'))
    {
        Some(path) => env::split_paths(path).find_map(|folder| {
            find_program(Path::new(".").join(folder).join(&command.program).as_os_str())
        }),
        None => find_program(&command.program),
    };
    let program = program.ok_or_else(|| {
        Error::new(format!(
            "cannot run {:?}: the host has no such executable file",
            command.program
        ))
        .try_this("a program on PATH, or a path such as ./program")
        .with_status(NOT_FOUND)
    })?;
    let folder = env::current_dir()
        .cannot("find the working folder")
        .or_try("cd to a folder that exists")?;
    let user_card = config.net.iter().position(|net| net.user.is_some());
    Ok(Job {
        program: folder.join(program).components().collect::<PathBuf>().into(),
        folder: folder.into(),
        copy_out: Vec::new(),
        args: std::iter::once(&command.program).chain(&command.args).cloned().collect(),
        environment,
        channels: [pipe_or_socket(io::stdin()), pipe_or_socket(io::stdout()), Channel::Pipe],
        terminal: None,
        settings: vec![("/proc/sys/kernel/hostname".into(), identity::host_name())],
        perf_limits: PERF_LIMITS
            .iter()
            .filter_map(|&path| Some((path.into(), fs::read_to_string(path).ok()?)))
            .collect(),
        default_files: Vec::new(),
        user_network: user_card.map(|index| format!("eth{index}")),
        in_place: None,
        counts: false,
    })
}

/// Adds the guest's init, and its job.
pub fn add_agent(image: &mut Image, job: &Job) -> Result<()> {
    let agent =
        env::current_exe().cannot("find the VMM's own binary, which is the guest's init")?;
    // The agent goes at its own path, so that its loader finds the same libraries.
    image.add_program(&agent).map_err(packing("install vmm-passthrough again"))?;
    image.add_link(AGENT_PATH.as_ref(), &agent);
    image.add_bytes(
        JOB_PATH.as_ref(),
        postcard::to_stdvec(job).cannot("describe the command")?,
        0o600,
    );
    Ok(())
}

/// Packs a command with copies of the files that it needs.
pub fn pack(command: &Command, config: &VmConfig) -> Result<Image> {
    let copy_out = CopyOut::new(&config.copy_out(), 0)?;
    let mut job = plain_job(command, config, env::vars_os().collect())?;
    job.default_files = identity::files();
    job.copy_out = copy_out.roots().iter().map(Into::into).collect();
    // A user who asks for files back wants the results in them.
    if !job.copy_out.is_empty() {
        job.channels[1] = Channel::Socket;
    }

    let mut image = Image::default();
    image.add_folder("/tmp".as_ref(), 0o1777);
    image.add_program(job.program.as_ref()).map_err(|error| {
        packing("a program that runs on this host")(error).with_status(CANNOT_RUN)
    })?;
    // The C library needs these for `system` and `localtime`. They must not hide an initramfs's own.
    if config.payload.initramfs.is_none() {
        let _ = image.add_program("/bin/sh".as_ref());
        let _ = image.add_host_path("/etc/localtime".as_ref());
    }
    image.add_host_path(job.folder.as_ref()).map_err(packing("run from another folder"))?;
    for path in &command.copy {
        image.add_tree(path).map_err(packing("check the paths given to --copy"))?;
    }
    for parent in copy_out.roots().iter().map(PathBuf::as_path).filter_map(Path::parent) {
        image.add_host_path(parent).map_err(packing("check the paths given to --copy-out"))?;
    }
    add_agent(&mut image, &job).map(|()| image)
}
