//! Brings files back from the lab's host, as tar archives over the agent's port.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path};

use anyhow::{Context, Result, bail, ensure};
use tar::EntryType;

use crate::Machine;

/// The most that one path may hold, in MiB. The port is a serial line, so even this takes minutes.
pub const MAX_COPY_OUT_MIB: u64 = 16;

const MISSING: u8 = 3;
const TOO_LARGE: u8 = 4;

/// The name under which a path of the lab arrives.
pub fn copy_out_name(path: &str) -> Result<&OsStr> {
    Path::new(path).file_name().with_context(|| {
        format!("cannot copy out {path:?}: it has no last name\n  try: give the folder by name")
    })
}

impl Machine {
    /// Copies a file or a folder, by its last name, into the folder `destination`.
    ///
    /// Files replace those that are there, and folders are merged. No link is followed, in the lab
    /// or here, so nothing is written outside `destination`. Devices, pipes and sockets are left out.
    pub fn copy_out(&mut self, path: &str, destination: &Path) -> Result<()> {
        let name = copy_out_name(path)?;
        let context = || format!("cannot copy out {path:?}");
        let archive = self.fetch_archive(path.as_ref(), name).with_context(context)?;
        unpack(&archive[..], name, destination).with_context(context)
    }

    fn fetch_archive(&mut self, path: &Path, name: &OsStr) -> Result<Vec<u8>> {
        let folder = quoted(Path::new(".").join(path.parent().unwrap_or(path)).as_os_str());
        let name = quoted(Path::new(".").join(name).as_os_str());
        // The archive's headers count too, so a file of exactly the limit needs some room.
        let limit = (MAX_COPY_OUT_MIB << 20) + (64 << 10);
        let script = format!(
            "cd -P {folder} 2> /dev/null && [ -e {name} -o -L {name} ] || exit {MISSING}
             [ $(tar -c {name} 2> /dev/null | head -c {} | wc -c) -le {limit} ] || exit {TOO_LARGE}
             tar -c {name}",
            limit + 1
        );
        let (mut archive, mut complaint) = (Vec::new(), Vec::new());
        match self.run(&script, &mut archive, &mut complaint)? {
            0 => Ok(archive),
            MISSING => bail!(
                "the lab has no such file or folder\n  try: a path that the command makes, relative to the folder where it starts"
            ),
            TOO_LARGE => bail!(
                "it holds more than {MAX_COPY_OUT_MIB} MiB\n  try: gzip it in the lab, or copy out a part"
            ),
            _ => bail!("{}", String::from_utf8_lossy(&complaint).trim()),
        }
    }
}

fn quoted(word: &OsStr) -> String {
    format!("'{}'", word.to_string_lossy().replace('\'', r"'\''"))
}

fn unpack(archive: impl Read, name: &OsStr, destination: &Path) -> Result<()> {
    // A link that the archive makes may lead anywhere, so each path is checked as it is used.
    let resolve = |path: &Path| {
        let path = path.strip_prefix(".").unwrap_or(path);
        let is_plain = path.components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_plain && path.starts_with(name), "the lab sent {path:?}, which is outside it");
        for folder in path.ancestors().skip(1).filter(|folder| *folder != Path::new("")) {
            ensure!(is_real_folder(&destination.join(folder)), "{folder:?} is not a folder");
        }
        Ok(destination.join(path))
    };
    for entry in tar::Archive::new(archive).entries()? {
        let mut entry = entry?;
        let path = resolve(&entry.path()?)?;
        let permissions = Permissions::from_mode(entry.header().mode()? & 0o777);
        let link = entry.link_name()?.unwrap_or_default().into_owned();
        match entry.header().entry_type() {
            EntryType::Directory if is_real_folder(&path) => Ok(()),
            EntryType::Directory => fs::create_dir(&path).map_err(Into::into),
            EntryType::Regular => replace(&path, |new| {
                let mut file = File::create_new(new)?;
                io::copy(&mut entry, &mut file)?;
                file.set_permissions(permissions)
            }),
            EntryType::Symlink => replace(&path, |new| symlink(&link, new)),
            EntryType::Link => {
                let original = resolve(&link)?;
                replace(&path, |new| fs::hard_link(original, new))
            }
            _ => Ok(()),
        }
        .map_err(|error| {
            anyhow::anyhow!("cannot write {path:?}: {error}\n  try: move away what is there, or run in another folder")
        })?;
    }
    Ok(())
}

fn is_real_folder(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|metadata| metadata.is_dir())
}

/// Makes a file beside `path` and renames it, so that it arrives whole, and in place of any link.
fn replace(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    let staging = tempfile::tempdir_in(path.parent().context("it has no folder")?)?;
    let new = staging.path().join("new");
    make(&new)?;
    Ok(fs::rename(new, path)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Entries are a type, a path, and the contents or the link's target.
    fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        for &(kind, path, text) in entries {
            let mut header = tar::Header::new_old();
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            let contents = if kind == EntryType::Regular { text } else { "" };
            header.as_old_mut().linkname[..text.len()].copy_from_slice(text.as_bytes());
            header.set_entry_type(kind);
            header.set_mode(0o4755);
            header.set_size(contents.len() as u64);
            header.set_cksum();
            builder.append(&header, contents.as_bytes()).unwrap();
        }
        builder.into_inner().unwrap()
    }

    #[test]
    fn no_archive_writes_outside_the_path_that_was_asked_for() {
        use EntryType::{Directory, Link, Regular, Symlink};
        let folder = (Directory, "./out", "");
        for entries in [
            &[(Regular, "./other", "new")][..],
            &[folder, (Regular, "./out/../../kept", "new")],
            &[(Symlink, "./out", ".."), (Regular, "./out/kept", "new")],
            &[folder, (Symlink, "./out/up", "../.."), (Directory, "./out/up", "")],
            &[folder, (Link, "./out/alias", "../kept")],
        ] {
            let outside = tempfile::tempdir().unwrap();
            let (kept, destination) = (outside.path().join("kept"), outside.path().join("here"));
            fs::write(&kept, "old").unwrap();
            fs::create_dir(&destination).unwrap();
            assert!(unpack(&archive(entries)[..], "out".as_ref(), &destination).is_err());
            assert_eq!(fs::read_to_string(kept).unwrap(), "old");
            assert!(!destination.join("other").exists());
        }
    }

    #[test]
    fn file_replaces_a_link_that_is_there_and_loses_its_setuid_bit() {
        let folder = tempfile::tempdir().unwrap();
        let (kept, out) = (folder.path().join("kept"), folder.path().join("out"));
        fs::write(&kept, "old").unwrap();
        symlink(&kept, &out).unwrap();
        let archive = archive(&[(EntryType::Regular, "./out", "new")]);
        unpack(&archive[..], "out".as_ref(), folder.path()).unwrap();
        assert_eq!([&kept, &out].map(|file| fs::read_to_string(file).unwrap()), ["old", "new"]);
        assert_eq!(fs::metadata(out).unwrap().permissions().mode() & 0o7777, 0o755);
    }
}
