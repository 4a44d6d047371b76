//! Gives the guest what programs take for granted.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::{fs, io};

use nix::mount::{MsFlags, mount};

use crate::error::about;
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
    let _ = raise_loopback();
    Ok(())
}

/// A program that needs what fails here will say so itself.
pub fn furnish(job: &Job) {
    for (path, value) in &job.settings {
        let _ = fs::write(path, value);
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

nix::ioctl_write_ptr_bad!(set_interface_flags, libc::SIOCSIFFLAGS, libc::ifreq);

fn raise_loopback() -> io::Result<()> {
    let socket = UnixDatagram::unbound()?;
    let mut name = [0; libc::IFNAMSIZ];
    [name[0], name[1]] = b"lo".map(u8::cast_signed);
    let flags = libc::IFF_UP.try_into().map_err(io::Error::other)?;
    let request = libc::ifreq {
        ifr_name: name,
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: flags },
    };
    // SAFETY: the ioctl only reads `request`.
    unsafe { set_interface_flags(socket.as_raw_fd(), &request) }?;
    Ok(())
}
