//! Builds the guest's file system around a command.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use agent::protocol::{AGENT_PATH, JOB_PATH, Job};
use devices::agent::CANNOT_RUN;
use guest_image::{Image, find_program};
use nix::sys::stat::fstat;
use vmm_error::{Context, Error, Remedy, Result};

use super::identity;
use crate::config::Command;

const NOT_FOUND: u8 = 127;

/// The guest takes the host's limits on sampling, so that perf behaves alike in both. The rate comes
/// first, because Linux refuses a new one once the limit on CPU time is lifted.
const PERF_LIMITS: [&str; 2] =
    ["/proc/sys/kernel/perf_event_max_sample_rate", "/proc/sys/kernel/perf_cpu_time_max_percent"];

fn is_pipe(stream: impl AsFd) -> bool {
    fstat(stream).is_ok_and(|status| status.st_mode & libc::S_IFMT == libc::S_IFIFO)
}

/// `copy_out` holds absolute paths.
pub fn pack(command: &Command, copy_out: &[PathBuf], has_initramfs: bool) -> Result<Image> {
    let packing = |remedy: &'static str| {
        move |error: guest_image::Error| Error::caused_by(error).try_this(remedy)
    };
    let program = find_program(&command.program).ok_or_else(|| {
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
    let agent =
        env::current_exe().cannot("find the VMM's own binary, which is the guest's init")?;

    let mut image = Image::default();
    image.add_folder("/tmp".as_ref(), 0o1777);
    image.add_program(&program).map_err(|error| {
        packing("a program that runs on this host")(error).with_status(CANNOT_RUN)
    })?;
    // The agent goes at its own path, so that its loader finds the same libraries.
    image.add_program(&agent).map_err(packing("install vmm-passthrough again"))?;
    image.add_link(AGENT_PATH.as_ref(), &agent);
    // The C library needs these for `system` and `localtime`. They must not hide an initramfs's own.
    if !has_initramfs {
        let _ = image.add_program("/bin/sh".as_ref());
        let _ = image.add_host_path("/etc/localtime".as_ref());
    }
    image.add_host_path(&folder).map_err(packing("run from another folder"))?;
    for path in &command.copy {
        image.add_tree(path).map_err(packing("check the paths given to --copy"))?;
    }
    for parent in copy_out.iter().map(PathBuf::as_path).filter_map(Path::parent) {
        image.add_host_path(parent).map_err(packing("check the paths given to --copy-out"))?;
    }

    let job = Job {
        program: folder.join(program).into(),
        folder: folder.into(),
        copy_out: copy_out.iter().map(Into::into).collect(),
        args: std::iter::once(&command.program).chain(&command.args).cloned().collect(),
        environment: env::vars_os().collect(),
        stdin_is_pipe: is_pipe(io::stdin()),
        // A user who asks for files back wants the results in them.
        stdout_is_pipe: is_pipe(io::stdout()) && copy_out.is_empty(),
        settings: PERF_LIMITS
            .iter()
            .filter_map(|&path| Some((path.into(), fs::read_to_string(path).ok()?)))
            .chain([("/proc/sys/kernel/hostname".into(), identity::host_name())])
            .collect(),
        default_files: identity::files(),
    };
    image.add_bytes(
        JOB_PATH.as_ref(),
        postcard::to_stdvec(&job).cannot("describe the command")?,
        0o600,
    );
    Ok(image)
}
