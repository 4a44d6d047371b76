//! The next step for the causes that call for the same one wherever they strike.

use std::error::Error;
use std::io::{self, ErrorKind};

use libc::{EDQUOT, EFBIG, EIO, EMFILE, ENFILE, ENOMEM, ENOSPC, EROFS};

pub fn error_number(error: &(dyn Error + 'static)) -> Option<i32> {
    if let Some(error) = error.downcast_ref::<io::Error>() {
        // The tempfile crate keeps only the kind.
        return error.raw_os_error().or(match error.kind() {
            ErrorKind::StorageFull => Some(ENOSPC),
            ErrorKind::QuotaExceeded => Some(EDQUOT),
            ErrorKind::ReadOnlyFilesystem => Some(EROFS),
            _ => None,
        });
    }
    let of_nix = error.downcast_ref::<nix::Error>().map(|&number| number as i32);
    of_nix.or(error.downcast_ref::<vmm_sys_util::errno::Error>().map(|error| error.errno()))
}

pub fn advice_for(number: i32) -> Option<&'static str> {
    Some(match number {
        EMFILE => "a higher `ulimit -Hn`",
        ENFILE => "close other programs' files, or raise the sysctl fs.file-max",
        ENOSPC => "make room on that disk, or use another",
        EDQUOT => "make room within your quota on that disk, or use another",
        EFBIG => "a higher `ulimit -f`, or a file system that takes larger files",
        EROFS => "a path on a file system that can be written, or readonly=on for a disk",
        ENOMEM => "free some of the host's memory, raise its limits, or a smaller --memory size=",
        EIO => "see what `dmesg` says of that device",
        _ => return None,
    })
}

/// Whether the host ran out of something or broke, so that no caller is to blame.
pub fn is_the_hosts(number: i32) -> bool {
    number != EROFS && advice_for(number).is_some()
}
