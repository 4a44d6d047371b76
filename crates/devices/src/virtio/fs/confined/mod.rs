//! Keeps a guest inside its share.
//!
//! fuse-backend-rs's `PassthroughFs` does the work. It opens one name at a time and follows no link,
//! but otherwise trusts the guest, and expects to be root in a process of its own. This stands
//! between the two, and passes on only the requests that it knows.

mod requests;

use std::collections::HashMap;
use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{self, Result};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::stat64;
use fuse_backend_rs::api::filesystem::*;
use fuse_backend_rs::passthrough::{CachePolicy, Config, PassthroughFs};
use libc::S_IFMT;
use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{getegid, geteuid};

use super::nodes::Nodes;
use crate::sync::lock;

/// A change on the host shows in the guest within this time.
const CACHE_TIME: Duration = Duration::from_secs(1);
/// With these IDs the server acts as this process, and changes no credentials.
const AS_CALLER: &Context = &Context { uid: 0, gid: 0, pid: 0 };
/// The kernel's own file systems would show the guest this process's memory, and the host's secrets.
const KERNEL_FILE_SYSTEMS: [i64; 6] = [
    libc::PROC_SUPER_MAGIC as _,
    libc::SYSFS_MAGIC as _,
    libc::DEBUGFS_MAGIC as _,
    libc::TRACEFS_MAGIC as _,
    libc::CGROUP_SUPER_MAGIC as _,
    libc::CGROUP2_SUPER_MAGIC as _,
];

#[derive(Clone, Copy)]
pub enum Access {
    ReadOnly,
    /// The guest sees this process's files as those of this user and group.
    Writable {
        uid: u32,
        gid: u32,
    },
}

struct State {
    nodes: Nodes,
    /// The flags of each open file. Given any others, the server can close a descriptor twice.
    flags: HashMap<u64, u32>,
    /// Each device that has been met, in order, and whether it is one of the kernel's file systems.
    devices: Vec<(u64, bool)>,
    shortage: Option<i32>,
}

pub struct Confined {
    server: PassthroughFs,
    access: Access,
    /// The device and the inode of each folder that the guest must see empty.
    covered: Vec<(u64, u64)>,
    caller: (u32, u32),
    umask: u32,
    state: Mutex<State>,
}

fn open_path(path: &Path) -> Result<File> {
    File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path)
}

fn is_of_the_kernel(file: &File) -> Result<bool> {
    Ok(KERNEL_FILE_SYSTEMS.contains(&(nix::sys::statfs::fstatfs(file)?.filesystem_type().0 as _)))
}

/// Linux resolves `.` and `..` by itself, so only a guest that wants out sends them.
fn check_name(name: &CStr) -> Result<()> {
    let is_plain =
        !matches!(name.to_bytes(), b"" | b"." | b"..") && !name.to_bytes().contains(&b'/');
    Ok(is_plain.then_some(()).ok_or(Errno::EINVAL)?)
}

/// Has the server open its root, and returns this process's umask.
///
/// The import clears the umask, which threads share, so it runs on one that has its own. The seccomp
/// filter of a container may refuse that, so imports also take turns and put the umask back.
fn import_keeping_umask(server: &PassthroughFs) -> Result<Mode> {
    static TURN: Mutex<()> = Mutex::new(());
    let import = || {
        let _turn = lock(&TURN);
        let _ = unshare(CloneFlags::CLONE_FS);
        let mask = umask(Mode::empty());
        let imported = server.import();
        umask(mask);
        imported.map(|()| mask)
    };
    thread::scope(|scope| {
        let importer = thread::Builder::new().spawn_scoped(scope, import)?;
        importer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

impl Confined {
    pub fn open(folder: &Path, access: Access, covered: &[&Path], budget: usize) -> Result<Self> {
        let root = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(folder)?;
        if is_of_the_kernel(&root)? {
            return Err(io::Error::other("it is one of the kernel's own file systems"));
        }
        let server = PassthroughFs::new(Config {
            // The server takes only UTF-8, which the folder's own path may not be.
            root_dir: format!("/proc/self/fd/{}/.", root.as_raw_fd()),
            do_import: false,
            cache_policy: CachePolicy::Always,
            entry_timeout: CACHE_TIME,
            attr_timeout: CACHE_TIME,
            ..Config::default()
        })?;
        let mask = import_keeping_umask(&server)?;

        let mut nodes = Nodes::new(budget);
        nodes.remember(ROOT_ID, true, false);
        let devices = vec![(root.metadata()?.dev(), false)];
        let covered = covered.iter().filter_map(|path| fs::metadata(path).ok());
        Ok(Self {
            server,
            access,
            covered: covered.map(|folder| (folder.dev(), folder.ino())).collect(),
            caller: (geteuid().as_raw(), getegid().as_raw()),
            umask: mask.bits(),
            state: State { nodes, flags: HashMap::new(), devices, shortage: None }.into(),
        })
    }

    /// What the host has run out of, if anything.
    pub fn shortage(&self) -> Option<io::Error> {
        lock(&self.state).shortage.map(io::Error::from_raw_os_error)
    }

    fn watch<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| {
            if let cause @ Some(libc::ENOSPC | libc::EDQUOT | libc::EMFILE | libc::ENFILE) =
                error.raw_os_error()
            {
                lock(&self.state).shortage = cause;
            }
        })
    }

    fn is_sealed(&self, inode: u64) -> Result<bool> {
        Ok(lock(&self.state).nodes.get(inode).ok_or(Errno::ESTALE)?.is_sealed)
    }

    fn may_read(&self, inode: u64) -> Result<()> {
        if self.is_sealed(inode)? { Err(Errno::EACCES.into()) } else { Ok(()) }
    }

    fn may_write(&self, inode: u64) -> Result<()> {
        match self.access {
            Access::ReadOnly => Err(Errno::EROFS.into()),
            Access::Writable { .. } => self.may_read(inode),
        }
    }

    fn may_change(&self, parent: u64, name: &CStr) -> Result<()> {
        check_name(name).and_then(|()| self.may_write(parent))
    }

    /// A descriptor of the very file that the server holds, which the server does not give out.
    fn descriptor(&self, inode: u64) -> Result<File> {
        let file = open_path(&self.server.readlinkat_proc_file(inode)?)?;
        let (found, (held, _)) = (file.metadata()?, self.server.getattr(AS_CALLER, inode, None)?);
        let is_same = (found.dev(), found.ino()) == (held.st_dev, held.st_ino);
        Ok(is_same.then_some(file).ok_or(Errno::ESTALE)?)
    }

    /// A file's attributes as the guest sees them.
    fn shown(&self, mut attr: stat64) -> stat64 {
        // To the guest a share is one device, so the host's devices must not have inodes in common.
        let position = lock(&self.state).devices.iter().position(|known| known.0 == attr.st_dev);
        attr.st_ino ^= (position.unwrap_or(0) as u64) << 48;
        if let Access::Writable { uid, gid } = self.access {
            attr.st_uid = if attr.st_uid == self.caller.0 { uid } else { attr.st_uid };
            attr.st_gid = if attr.st_gid == self.caller.1 { gid } else { attr.st_gid };
        }
        attr
    }

    /// Takes note of a node that the guest is about to learn of.
    fn admit(&self, entry: Entry) -> Entry {
        let (attr, mut state) = (entry.attr, lock(&self.state));
        let known = state.devices.iter().find(|known| known.0 == attr.st_dev).map(|known| known.1);
        let is_kernels = known.unwrap_or_else(|| {
            let found = self.descriptor(entry.inode).and_then(|file| is_of_the_kernel(&file));
            found.inspect(|&found| state.devices.push((attr.st_dev, found))).unwrap_or(true)
        });
        let is_sealed = is_kernels || self.covered.contains(&(attr.st_dev, attr.st_ino));
        let is_folder = attr.st_mode & S_IFMT == libc::S_IFDIR;
        for idle in state.nodes.remember(entry.inode, is_folder, is_sealed) {
            self.server.forget(AS_CALLER, idle, u64::MAX);
        }
        drop(state);
        Entry { attr: self.shown(attr), ..entry }
    }

    /// Admits a new file, and gives it the permissions that this process's umask took from it.
    fn admit_new(&self, mut entry: Entry, mode: u32) -> Entry {
        if mode & self.umask != 0 {
            entry.attr.st_mode |= mode & self.umask;
            let _ =
                self.server.setattr(AS_CALLER, entry.inode, entry.attr, None, SetattrValid::MODE);
        }
        self.admit(entry)
    }

    fn note_open(&self, inode: u64, handle: Option<u64>, flags: u32) {
        let mut state = lock(&self.state);
        state.flags.extend(handle.map(|handle| (handle, flags)));
        state.nodes.get(inode).into_iter().for_each(|node| node.handles += 1);
    }

    fn flags_of(&self, handle: u64) -> Result<u32> {
        Ok(*lock(&self.state).flags.get(&handle).ok_or(Errno::EBADF)?)
    }
}
