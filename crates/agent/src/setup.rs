//! Gives the guest what programs take for granted.

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::{fs, io};

use nix::mount::{MsFlags, mount};

use crate::error::about;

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
