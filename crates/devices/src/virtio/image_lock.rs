//! Locks a disk image for one writer or many readers, so that other VMMs see it too.
//!
//! Linux has two kinds of advisory lock, which do not see each other. Version 0.1.0 of this VMM takes
//! a `flock`. Cloud Hypervisor takes an open file description (OFD) lock on the whole image, and QEMU
//! takes shared ones on single bytes, each of which stands for a permission.

use std::fs::{File, TryLockError};

use libc::{F_RDLCK, F_UNLCK, F_WRLCK, c_int, off_t};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

/// The bytes by which QEMU says that it reads, that it writes, and that it lets nobody write.
const READS: off_t = 100;
const WRITES: off_t = 101;
const FORBIDS_WRITES: off_t = 201;

/// A length that reaches the end of the file, however that grows.
const TO_THE_END: off_t = 0;

fn range(kind: c_int, start: off_t, length: off_t) -> libc::flock {
    let l_type = kind.try_into().expect("the kinds of lock are small numbers");
    libc::flock { l_type, l_whence: 0, l_start: start, l_len: length, l_pid: 0 }
}

/// Returns whether no other lock was in the way.
fn set(file: &File, lock: libc::flock) -> bool {
    !matches!(fcntl(file, FcntlArg::F_OFD_SETLK(&lock)), Err(Errno::EAGAIN | Errno::EACCES))
}

fn qemu_writes_to(file: &File) -> bool {
    let mut found = range(F_WRLCK, WRITES, 1);
    // A lock from the first byte on is that of a reader in Cloud Hypervisor.
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut found)).is_ok()
        && c_int::from(found.l_type) != F_UNLCK
        && found.l_start != 0
}

/// Returns false if another VM has the image. The locks last until the file is closed. A file system
/// that has no locks is no reason to refuse.
pub fn try_lock(file: &File, readonly: bool) -> bool {
    // The OFD locks come first, as NFS turns a flock into a lock on every byte.
    let has_ofd_locks = if readonly {
        set(file, range(F_RDLCK, READS, 1))
            && set(file, range(F_RDLCK, FORBIDS_WRITES, 1))
            && !qemu_writes_to(file)
    } else {
        set(file, range(F_WRLCK, 0, TO_THE_END))
    };
    let flock = || if readonly { file.try_lock_shared() } else { file.try_lock() };
    has_ofd_locks && !matches!(flock(), Err(TryLockError::WouldBlock))
}

#[cfg(test)]
mod tests {
    use tempfile::NamedTempFile;

    use super::*;

    type Locker = fn(&File, bool) -> bool;

    fn as_version_0_1_0(file: &File, readonly: bool) -> bool {
        if readonly { file.try_lock_shared() } else { file.try_lock() }.is_ok()
    }

    fn as_cloud_hypervisor(file: &File, readonly: bool) -> bool {
        set(file, range(if readonly { F_RDLCK } else { F_WRLCK }, 0, TO_THE_END))
    }

    /// QEMU marks what it does and what it forbids, and then looks for the opposite marks.
    fn as_qemu(file: &File, readonly: bool) -> bool {
        const FORBIDS_READS: off_t = 200;
        let (marks, opposites): (&[_], &[_]) = if readonly {
            (&[READS, FORBIDS_WRITES], &[FORBIDS_READS, WRITES])
        } else {
            (&[READS, WRITES, FORBIDS_WRITES], &[FORBIDS_READS, FORBIDS_WRITES, WRITES])
        };
        let is_free = |&byte: &off_t| {
            let mut found = range(F_WRLCK, byte, 1);
            fcntl(file, FcntlArg::F_OFD_GETLK(&mut found)).unwrap();
            c_int::from(found.l_type) == F_UNLCK
        };
        marks.iter().all(|&byte| set(file, range(F_RDLCK, byte, 1)))
            && opposites.iter().all(is_free)
    }

    #[test]
    fn only_readers_share_an_image_with_any_vmm_whichever_came_first() {
        let others: [(&str, Locker); 4] = [
            ("this VMM", try_lock),
            ("version 0.1.0", as_version_0_1_0),
            ("Cloud Hypervisor", as_cloud_hypervisor),
            ("QEMU", as_qemu),
        ];
        for (name, other) in others {
            for (first, second) in [(other, try_lock as Locker), (try_lock, other)] {
                for readonly in [[true, true], [true, false], [false, true], [false, false]] {
                    let image = NamedTempFile::new().unwrap();
                    let files = [image.reopen().unwrap(), image.reopen().unwrap()];
                    assert!(first(&files[0], readonly[0]));
                    assert_eq!(
                        second(&files[1], readonly[1]),
                        readonly == [true, true],
                        "{name}, {readonly:?}"
                    );
                }
            }
        }
    }
}
