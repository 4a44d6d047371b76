//! Stores the files that the guest sends back.
//!
//! The guest is not trusted. It can make only regular files and folders, only at or below the paths
//! that the user named, and never through a symbolic link below them. A file replaces its older
//! self only once it is whole.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Component, Path, PathBuf};

use nix::unistd::{AccessFlags, access};
use tempfile::NamedTempFile;

use agent::protocol::Item;
use vmm_error::{Context, Error, Remedy, Result};

const MAX_ITEMS: u32 = 100_000;
const MAKE_ROOM: &str = "make room there, or give --copy-out another path";

pub struct CopyOut {
    roots: Vec<PathBuf>,
    open: Option<(NamedTempFile, PathBuf)>,
    items_left: u32,
    bytes_left: u64,
}

fn refuse(what: impl Into<String>) -> Error {
    Error::new(format!("cannot copy out: the guest {}", what.into()))
        .try_this("give --copy-out only the results that you need")
}

impl CopyOut {
    /// Checks now that the results will have somewhere to go, as they die with the guest.
    pub fn new(paths: &[PathBuf], max_bytes: u64) -> Result<Self> {
        let root = |path: &PathBuf| {
            let action = format!("copy {path:?} out");
            // A link that the user names is followed, as by a shell's redirection.
            let root = fs::canonicalize(path).or_else(|_| path::absolute(path)).cannot(&action)?;
            if fs::metadata(&root).is_ok_and(|existing| !existing.is_file() && !existing.is_dir()) {
                return Err(Error::new(format!(
                    "cannot {action}: it is neither a file nor a folder"
                )));
            }
            let folder = if root.is_dir() { &root } else { root.parent().unwrap_or(&root) };
            access(folder, AccessFlags::W_OK | AccessFlags::X_OK)
                .map_err(std::io::Error::from)
                .cannot(format_args!("{action} into {folder:?}"))?;
            Ok(root)
        };
        let roots = paths
            .iter()
            .map(root)
            .collect::<Result<_>>()
            .or_try("--copy-out with a path in a folder that you can write to")?;
        Ok(Self { roots, open: None, items_left: MAX_ITEMS, bytes_left: max_bytes })
    }

    /// The absolute paths that the user named.
    pub fn roots(&self) -> &[PathBuf] {
        &self.roots
    }

    pub fn is_in_mid_file(&self) -> bool {
        self.open.is_some()
    }

    fn destination(&mut self, item: &Item) -> Result<PathBuf> {
        self.items_left = self
            .items_left
            .checked_sub(1)
            .ok_or_else(|| refuse(format!("sent more than {MAX_ITEMS} files")))?;
        let mut path = self
            .roots
            .get(item.root)
            .ok_or_else(|| refuse("sent a file that was not asked for"))?
            .clone();
        for component in item.relative.components() {
            let Component::Normal(name) = component else {
                return Err(refuse(format!(
                    "sent the path {:?}, which leads out of {path:?}",
                    item.relative
                )));
            };
            path.push(name);
            if path.is_symlink() {
                return Err(refuse(format!("sent {path:?}, which is a symbolic link on the host")));
            }
        }
        Ok(path)
    }

    pub fn make_folder(&mut self, item: &Item) -> Result<()> {
        let path = self.destination(item)?;
        if path.is_dir() {
            Ok(())
        } else {
            fs::create_dir(&path).cannot(format_args!("create {path:?}")).or_try(MAKE_ROOM)
        }
    }

    pub fn begin_file(&mut self, item: &Item, permissions: u32) -> Result<()> {
        let path = self.destination(item)?;
        let file = tempfile::Builder::new()
            .permissions(Permissions::from_mode(permissions & 0o777))
            .tempfile_in(path.parent().unwrap_or(Path::new("/")));
        self.open = Some((file.cannot(format_args!("create {path:?}")).or_try(MAKE_ROOM)?, path));
        Ok(())
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.bytes_left = self
            .bytes_left
            .checked_sub(bytes.len() as u64)
            .ok_or_else(|| refuse("sent more than its memory holds"))?;
        let (file, path) = self.open.as_mut().ok_or_else(|| refuse("sent data for no file"))?;
        file.write_all(bytes).cannot(format_args!("write {path:?}")).or_try(MAKE_ROOM)
    }

    pub fn end_file(&mut self) -> Result<()> {
        let (file, path) =
            self.open.take().ok_or_else(|| refuse("ended a file that it had not begun"))?;
        file.persist(&path)
            .map(drop)
            .map_err(|failure| failure.error)
            .cannot(format_args!("write {path:?}"))
            .or_try(MAKE_ROOM)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn item(root: usize, relative: &str) -> Item {
        Item { root, relative: relative.into() }
    }

    #[test]
    fn guest_cannot_write_outside_the_named_paths() {
        let folder = tempfile::tempdir().unwrap();
        let results = folder.path().join("results");
        fs::create_dir(&results).unwrap();
        symlink(folder.path(), results.join("link")).unwrap();
        let outside = folder.path().join("x");
        let mut copy_out = CopyOut::new(&[results], 100).unwrap();
        for hostile in
            [item(0, "../x"), item(0, outside.to_str().unwrap()), item(0, "link/x"), item(1, "x")]
        {
            assert!(copy_out.begin_file(&hostile, 0o644).is_err(), "{hostile:?}");
            assert!(copy_out.make_folder(&hostile).is_err(), "{hostile:?}");
        }
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }

    #[test]
    fn file_that_is_cut_short_leaves_the_old_one_and_no_litter() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("perf.data");
        fs::write(&path, "old").unwrap();
        let mut copy_out = CopyOut::new(std::slice::from_ref(&path), 4).unwrap();
        copy_out.begin_file(&item(0, ""), 0o644).unwrap();
        assert!(
            copy_out.write(b"too long").unwrap_err().to_string().contains("more than its memory")
        );
        drop(copy_out);
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }

    #[test]
    fn whole_file_arrives_without_its_set_user_id_bit() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("program");
        let mut copy_out = CopyOut::new(std::slice::from_ref(&path), 4).unwrap();
        copy_out.begin_file(&item(0, ""), 0o4700).unwrap();
        copy_out.write(b"new").and_then(|()| copy_out.end_file()).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o7777, 0o700);
    }
}
