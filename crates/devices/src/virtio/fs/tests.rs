//! Requests that no Linux would send to a share.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::thread;

use fuse_backend_rs::abi::fuse_abi::CreateIn;
use fuse_backend_rs::api::filesystem::{Context, FileSystem, ROOT_ID, SetattrValid};
use libc::{EACCES, EINVAL, EROFS, ESTALE, O_RDONLY, O_RDWR, O_TRUNC};
use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, TargetArch, apply_filter};
use tempfile::TempDir;

use super::confined::{Access, Confined};

const GUEST: &Context = &Context { uid: 7, gid: 7, pid: 1 };
const WRITABLE: Access = Access::Writable { uid: 7, gid: 7 };
const CREATE: CreateIn = CreateIn { flags: 0o1002, mode: 0o666, umask: 0, fuse_flags: 0 };

/// `secret` is beside the share, which holds `file`, `folder/inner` and a `link` to the secret.
fn share(access: Access) -> (TempDir, Confined) {
    let outside = tempfile::tempdir().unwrap();
    let root = outside.path().join("share");
    fs::create_dir_all(root.join("folder")).unwrap();
    for file in ["../secret", "file", "folder/inner"] {
        fs::write(root.join(file), "old").unwrap();
    }
    symlink(outside.path().join("secret"), root.join("link")).unwrap();
    symlink(outside.path(), root.join("up")).unwrap();
    let files = Confined::open(&root, access, &[&root.join("folder")], 64).unwrap();
    (outside, files)
}

fn errno<T>(result: std::io::Result<T>) -> i32 {
    result.err().and_then(|error| error.raw_os_error()).expect("it should have failed")
}

#[test]
fn no_name_and_no_link_leads_out_of_a_share() {
    let (outside, files) = share(WRITABLE);
    let secret = outside.path().join("secret");
    let permissions = fs::metadata(&secret).unwrap().permissions();
    for name in [c"..", c".", c"", c"../secret", c"up/secret", c"/etc"] {
        assert_eq!(errno(files.lookup(GUEST, ROOT_ID, name)), EINVAL);
        assert_eq!(errno(files.create(GUEST, ROOT_ID, name, CREATE)), EINVAL);
        assert_eq!(errno(files.unlink(GUEST, ROOT_ID, name)), EINVAL);
        assert_eq!(errno(files.rename(GUEST, ROOT_ID, c"file", ROOT_ID, name, 0)), EINVAL);
        assert_eq!(errno(files.rename(GUEST, ROOT_ID, name, ROOT_ID, c"new", 0)), EINVAL);
    }
    let [link, up] = [c"link", c"up"].map(|name| files.lookup(GUEST, ROOT_ID, name).unwrap());
    errno(files.lookup(GUEST, up.inode, c"secret"));
    errno(files.create(GUEST, up.inode, c"new", CREATE));
    errno(files.create(GUEST, ROOT_ID, c"link", CREATE));
    errno(files.open(GUEST, link.inode, O_RDWR.cast_unsigned(), 0));
    for change in [SetattrValid::SIZE, SetattrValid::MODE] {
        let _ = files.setattr(GUEST, link.inode, link.attr, None, change);
    }
    let hard = files.link(GUEST, link.inode, ROOT_ID, c"hard").unwrap();
    assert_eq!(hard.attr.st_mode & libc::S_IFMT, libc::S_IFLNK);
    assert_eq!(fs::read(&secret).unwrap(), b"old");
    assert_eq!(fs::metadata(&secret).unwrap().permissions(), permissions);
}

#[test]
fn read_only_share_and_covered_folder_refuse_every_change() {
    for (access, name, refusal) in
        [(Access::ReadOnly, c"file", EROFS), (WRITABLE, c"folder", EACCES)]
    {
        let (outside, files) = share(access);
        let entry = files.lookup(GUEST, ROOT_ID, name).unwrap();
        let (node, folder) = (entry.inode, if refusal == EROFS { ROOT_ID } else { entry.inode });
        let errors = [
            errno(files.open(GUEST, node, O_RDWR.cast_unsigned(), 0)),
            errno(files.open(GUEST, node, (O_RDONLY | O_TRUNC).cast_unsigned(), 0)),
            errno(files.setattr(GUEST, node, entry.attr, None, SetattrValid::MODE)),
            errno(files.create(GUEST, folder, c"new", CREATE)),
            errno(files.mkdir(GUEST, folder, c"new", 0o777, 0)),
            errno(files.mknod(GUEST, folder, c"new", libc::S_IFIFO, 0, 0)),
            errno(files.symlink(GUEST, c"x", folder, c"new")),
            errno(files.link(GUEST, node, folder, c"new")),
            errno(files.unlink(GUEST, folder, c"inner")),
            errno(files.rmdir(GUEST, folder, c"inner")),
            errno(files.rename(GUEST, folder, c"inner", ROOT_ID, c"new", 0)),
            errno(files.rename(GUEST, ROOT_ID, c"file", folder, c"new", 0)),
        ];
        assert_eq!(errors, [refusal; 12]);
        assert_eq!(fs::read(outside.path().join("share/file")).unwrap(), b"old");
    }
}

#[test]
fn kernels_own_file_systems_look_empty() {
    let files = Confined::open(Path::new("/"), Access::ReadOnly, &[], 64).unwrap();
    let proc = files.lookup(GUEST, ROOT_ID, c"proc").unwrap().inode;
    assert_ne!(proc, 0);
    assert_eq!(files.lookup(GUEST, proc, c"version").unwrap().inode, 0);
}

#[test]
fn idle_file_is_dropped_until_it_is_looked_up_again_and_an_open_one_stays() {
    let (outside, files) = share(WRITABLE);
    let idle = files.lookup(GUEST, ROOT_ID, c"file").unwrap().inode;
    let open = files.create(GUEST, ROOT_ID, c"open", CREATE).unwrap().0.inode;
    for _ in 0..64 {
        files.lookup(GUEST, ROOT_ID, c"link").unwrap();
    }
    assert_eq!(errno(files.getattr(GUEST, idle, None)), ESTALE);
    assert_eq!(files.lookup(GUEST, ROOT_ID, c"file").unwrap().inode, idle);
    for inode in [idle, open] {
        assert_eq!(files.getattr(GUEST, inode, None).unwrap().0.st_uid, 7);
    }
    // The guest's umask decides, and not this process's.
    let made = fs::metadata(outside.path().join("share/open")).unwrap();
    assert_eq!(made.permissions().mode() & 0o777, 0o666);
}

#[test]
fn shares_that_open_at_once_leave_the_umask_alone() {
    let folder = tempfile::tempdir().unwrap();
    let mode_of_new = |name| {
        fs::File::create(folder.path().join(name)).unwrap().metadata().unwrap().permissions().mode()
    };
    let before = mode_of_new("before");
    let create_in_shares = || {
        for _ in 0..200 {
            let (_outside, files) = share(WRITABLE);
            let made = files.create(GUEST, ROOT_ID, c"new", CREATE).unwrap().0.inode;
            assert_eq!(files.getattr(GUEST, made, None).unwrap().0.st_mode & 0o777, 0o666);
        }
    };
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(create_in_shares);
        }
    });
    assert_eq!(mode_of_new("after"), before);
}

#[test]
fn shares_leave_the_umask_alone_where_a_container_refuses_unshare() {
    let in_container = || {
        // The imports now clear this thread's umask for a moment, which no other test may see.
        let _ = unshare(CloneFlags::CLONE_FS);
        let refusal = SeccompAction::Errno(libc::EPERM as u32);
        let rules = [(libc::SYS_unshare, Vec::new())].into();
        let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, TargetArch::x86_64);
        apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
        assert_eq!(unshare(CloneFlags::CLONE_FS), Err(Errno::EPERM));
        shares_that_open_at_once_leave_the_umask_alone();
    };
    thread::spawn(in_container).join().unwrap();
}
