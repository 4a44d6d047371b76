//! Gives the guest what programs take for granted.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::{fs, io};

use nix::mount::{MsFlags, mount};

use crate::error::about;
use crate::network;
use crate::protocol::Job;

pub fn mount_filesystems() -> io::Result<()> {
    let attach = |kind: &str, path: &str| {
        fs::create_dir_all(path)?;
        about(path, mount(Some(kind), path, Some(kind), MsFlags::empty(), None::<&str>))
    };
    attach("proc", "/proc")?;
    attach("sysfs", "/sys")?;
    attach("devtmpfs", "/dev")?;

    // Conveniences, which a small kernel may lack and most programs do not need.
    let _ = attach("devpts", "/dev/pts");
    let _ = attach("tmpfs", "/dev/shm");
    let _ = attach("tracefs", "/sys/kernel/tracing");
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        let _ = std::os::unix::fs::symlink(
            format!("/proc/self/fd{target}"),
            Path::new("/dev").join(name),
        );
    }
    let _ = network::raise("lo");
    Ok(())
}

pub fn apply_settings(settings: &[(String, String)]) {
    for (path, value) in settings {
        let _ = fs::write(path, value);
    }
}

/// A program that needs what fails here will say so itself.
pub fn furnish(job: &Job) {
    apply_settings(&job.settings);
    // The host's files lack nothing, and are not the agent's to add to.
    if job.in_place.is_some() {
        return;
    }
    let named = job.environment.iter().filter(|(name, _)| name == "HOME" || name == "TMPDIR");
    let usual = ["/etc", "/run", "/var/tmp"].map(Path::new);
    for folder in named.map(|(_, path)| Path::new(path)).chain(usual) {
        let _ = fs::create_dir_all(folder);
    }
    for (path, contents) in &job.default_files {
        let _ = File::create_new(path).and_then(|mut file| file.write_all(contents));
    }
}
