//! A command that runs among the host's own files: what its guest sees, and who it is there.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{env, fs};

use agent::protocol::{Counts, Mount, Source, User};
use nix::unistd::{self, Gid, Uid};
use serde::{Deserialize, Serialize};
use vmm_error::{Context, Error, Remedy, Result};
use vpmu_core::{Mode, Provider};

use super::values::LossyPath;

/// The guest has these of its own.
const OF_THE_GUEST: [&str; 3] = ["/dev", "/proc", "/sys"];

/// The options of `vmm-passthrough run`.
#[derive(Clone, Debug, Default)]
pub struct InPlace {
    /// Folders beyond the working one, and whether each is read-only.
    pub shares: Vec<(PathBuf, bool)>,
    /// The command's whole environment.
    pub environment: BTreeMap<OsString, OsString>,
    /// `NAME`, `UID` or either with `:GROUP`. The default is the caller.
    pub user: Option<String>,
    /// How long the command may run.
    pub timeout: Option<Duration>,
    /// Has the command counted, and takes the result.
    pub measurement: Option<Arc<OnceLock<Measurement>>>,
}

/// A command's counts, and what counted them.
#[derive(Clone, Debug)]
pub struct Measurement {
    /// The counts.
    pub counts: Counts,
    /// The guest's PMU mode.
    pub mode: Mode,
    /// Who gave the guest the real counters, if anybody.
    pub provider: Option<Provider>,
    /// The CPU's brand string, or the translator and its version.
    pub cpu: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FolderKind {
    ReadOnly,
    Writable,
    /// The folder is empty, and in the guest's memory.
    Private,
    Guest,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InPlaceConfig {
    /// Each folder comes after those that hold it.
    pub folders: Vec<(LossyPath, FolderKind)>,
    pub user: User,
    /// The host's terminal is in raw mode while the command runs.
    pub takes_terminal: bool,
}

impl InPlace {
    pub(crate) fn resolve(
        &self,
        takes_terminal: bool,
        notify: &mut dyn FnMut(&str),
    ) -> Result<InPlaceConfig> {
        let working = env::current_dir()
            .cannot("find the working folder")
            .or_try("cd to a folder that exists")?;
        let is_of_the_guest = |path: &Path| OF_THE_GUEST.iter().any(|own| path == Path::new(own));
        let mut folders = BTreeMap::from([(working.clone(), FolderKind::Writable)]);
        folders.insert("/".into(), FolderKind::ReadOnly);
        folders.extend(OF_THE_GUEST.map(|path| (path.into(), FolderKind::Guest)));
        for (path, readonly) in &self.shares {
            let action = format!("share {path:?}");
            let folder = fs::canonicalize(path)
                .cannot(&action)
                .or_try("--share with a folder that exists")?;
            if !folder.is_dir() || is_of_the_guest(&folder) {
                let cause = format!("cannot {action}: it is not a folder of ordinary files");
                return Err(
                    Error::new(cause).try_this("--share with the folder that holds the files")
                );
            }
            folders.insert(
                folder,
                if *readonly { FolderKind::ReadOnly } else { FolderKind::Writable },
            );
        }
        if working == Path::new("/") && folders[&working] == FolderKind::ReadOnly {
            notify(
                "the working folder is /, which stays read-only; --share names folders to write to",
            );
        }
        // A program must be able to write its temporary files, wherever it is told to.
        let named = self.environment.get(&OsString::from("TMPDIR")).map(PathBuf::from);
        for path in ["/tmp".into()]
            .into_iter()
            .chain(named)
            .filter_map(|path: PathBuf| fs::canonicalize(path).ok())
        {
            let holder = path.ancestors().find_map(|folder| folders.get(folder));
            if holder != Some(&FolderKind::Writable) && path.is_dir() {
                folders.entry(path).or_insert(FolderKind::Private);
            }
        }
        Ok(InPlaceConfig {
            folders: folders.into_iter().map(|(path, kind)| (LossyPath(path), kind)).collect(),
            user: self.user.as_deref().map_or_else(caller, find_user)?,
            takes_terminal,
        })
    }
}

fn caller() -> Result<User> {
    let groups = unistd::getgroups().cannot("list your groups")?;
    let groups = groups.into_iter().map(Gid::as_raw).collect();
    Ok(User { uid: unistd::geteuid().as_raw(), gid: unistd::getegid().as_raw(), groups })
}

fn find_user(text: &str) -> Result<User> {
    let unknown = |kind, name| {
        Error::new(format!("the host has no {kind} {name:?}"))
            .try_this("--user NAME, UID or UID:GID")
    };
    let (name, group) =
        text.split_once(':').map_or((text, None), |(name, group)| (name, Some(group)));
    // Linux reads the highest number as "no change".
    let number = |word: &str| word.parse().ok().filter(|&id: &u32| id != u32::MAX);
    let by_number = number(name).or((name == "root").then_some(0));
    let known = by_number.map_or_else(
        || unistd::User::from_name(name),
        |id| unistd::User::from_uid(Uid::from_raw(id)),
    );
    let known = known.ok().flatten();
    let uid = by_number
        .or(known.as_ref().map(|user| user.uid.as_raw()))
        .ok_or_else(|| unknown("user", name))?;
    let gid = match group {
        None => known.map_or(uid, |user| user.gid.as_raw()),
        Some(group) => (number(group)
            .or_else(|| Some(unistd::Group::from_name(group).ok()??.gid.as_raw())))
        .ok_or_else(|| unknown("group", group))?,
    };
    Ok(User { uid, gid, groups: vec![gid] })
}

impl InPlaceConfig {
    /// Each folder that a device serves, with the device's ID, which is also its tag, and whether it is read-only.
    pub fn shares(&self) -> impl Iterator<Item = (String, &Path, bool)> {
        let shared = self
            .folders
            .iter()
            .filter(|(_, kind)| matches!(kind, FolderKind::ReadOnly | FolderKind::Writable));
        shared.enumerate().map(|(index, (path, kind))| {
            (format!("_share{index}"), path.0.as_path(), *kind == FolderKind::ReadOnly)
        })
    }

    /// The folders that the guest mounts inside this one.
    pub fn covered_in(&self, share: &Path) -> Vec<&Path> {
        let paths = self.folders.iter().map(|(path, _)| path.0.as_path());
        paths.filter(|path| *path != share && path.starts_with(share)).collect()
    }

    /// The private folder in whose place the guest would look for this file, if any.
    pub fn hider_of(&self, path: &Path) -> Option<&Path> {
        let (holder, kind) =
            self.folders.iter().rfind(|(folder, _)| path.starts_with(&folder.0))?;
        matches!(kind, FolderKind::Private | FolderKind::Guest).then_some(&holder.0)
    }

    pub fn mounts(&self) -> Vec<Mount> {
        let mount = |(path, kind): &(LossyPath, FolderKind)| {
            let source = match self.shares().find(|share| share.1 == path.0) {
                Some((tag, _, readonly)) => Source::Share { tag, readonly },
                None if *kind == FolderKind::Guest => Source::Guest,
                None => Source::Memory,
            };
            Mount { path: path.0.clone().into(), source }
        };
        self.folders.iter().map(mount).collect()
    }
}
