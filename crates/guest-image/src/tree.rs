//! The set of files that an image holds.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{self, Component, Path, PathBuf};

use crate::{Error, program, wrapper};

/// Linux's own limit on the links followed in one path.
const MAX_LINKS: u32 = 40;
const MAX_ENTRIES: usize = 200_000;
const KERNEL_FILESYSTEMS: [&str; 2] = ["/proc", "/sys"];

#[derive(Debug)]
pub(crate) enum Content {
    Directory,
    Link(PathBuf),
    /// Read only when the archive is written.
    HostFile {
        path: PathBuf,
        size: u32,
    },
    Bytes(Vec<u8>),
}

#[derive(Debug)]
pub(crate) struct Entry {
    pub content: Content,
    pub permissions: u32,
    pub modified: u32,
}

/// The files of an initramfs, all owned by root. It holds up to 200,000, of less than 4 GiB each.
#[derive(Debug, Default)]
pub struct Image {
    /// By absolute path. The order puts each folder before its contents, as unpacking needs.
    pub(crate) entries: BTreeMap<PathBuf, Entry>,
    inspected_programs: BTreeSet<PathBuf>,
}

impl Image {
    /// Adds a program with its interpreter and shared libraries, all of which must exist.
    ///
    /// A wrapper, such as the `perf` of Ubuntu or NixOS, brings the program that it stands for.
    pub fn add_program(&mut self, path: &Path) -> Result<(), Error> {
        let real = self.add_host_path(path)?;
        self.add_dependencies(&real, &real)
    }

    /// Adds a file, or a folder with all that is in it.
    ///
    /// Programs and plug-ins among them get their libraries where the host has those. Links inside a folder
    /// are copied, not followed; sockets, pipes and devices inside one are left out.
    pub fn add_tree(&mut self, path: &Path) -> Result<(), Error> {
        let real = self.add_host_path(path)?;
        self.add_tree_at(&real, &real)
    }

    /// Like [`add_tree`](Self::add_tree), but puts it at the absolute path `destination`.
    pub fn add_tree_at(&mut self, source: &Path, destination: &Path) -> Result<(), Error> {
        let metadata = fs::metadata(source).map_err(Error::reading(source))?;
        self.add_parents(destination);
        let mut pending = vec![(source.to_owned(), destination.to_owned(), metadata)];
        while let Some((source, destination, metadata)) = pending.pop() {
            self.add_host_entry(&source, &destination, &metadata)?;
            if metadata.is_dir() {
                for child in fs::read_dir(&source).map_err(Error::reading(&source))? {
                    let child = child.map_err(Error::reading(&source))?;
                    let metadata = child.metadata().map_err(Error::reading(&child.path()))?;
                    if metadata.is_file() || metadata.is_dir() || metadata.is_symlink() {
                        pending.push((child.path(), destination.join(child.file_name()), metadata));
                    }
                }
            } else if metadata.is_file() && metadata.mode() & 0o111 != 0 {
                // It may be data that merely has the bit set, or be meant for another machine.
                let _ = self.add_dependencies(&source, &destination);
            }
            if metadata.is_file() {
                // Its program may supply what the loader cannot find for it alone.
                for library in program::needs_of_plug_in(&source).unwrap_or_default() {
                    self.add_host_path(&library)?;
                }
            }
        }
        Ok(())
    }

    /// Adds a path and the folders and links that lead to it, but not a folder's contents.
    /// Returns the path with its links resolved.
    pub fn add_host_path(&mut self, path: &Path) -> Result<PathBuf, Error> {
        let mut remaining = path::absolute(path).map_err(Error::reading(path))?;
        let mut real = PathBuf::from("/");
        let mut links = 0;
        loop {
            let mut components = remaining.components();
            let Some(first) = components.next() else { return Ok(real) };
            let mut rest = components.as_path().to_owned();
            match first {
                Component::RootDir => real = "/".into(),
                Component::ParentDir => _ = real.pop(),
                Component::CurDir | Component::Prefix(_) => {}
                Component::Normal(name) => {
                    let next = real.join(name);
                    let metadata = fs::symlink_metadata(&next).map_err(Error::reading(path))?;
                    self.add_host_entry(&next, &next, &metadata)?;
                    if let Content::Link(target) = &self.entries[&next].content {
                        links += 1;
                        if links > MAX_LINKS {
                            return Err(Error::unsupported(path, "its symbolic links form a loop"));
                        }
                        rest = target.join(rest);
                    } else {
                        real = next;
                    }
                }
            }
            remaining = rest;
        }
    }

    /// Adds a file with these contents at an absolute path.
    pub fn add_bytes(&mut self, path: &Path, bytes: Vec<u8>, permissions: u32) {
        self.add_generated(path, Content::Bytes(bytes), permissions);
    }

    /// Adds a symbolic link at an absolute path.
    pub fn add_link(&mut self, path: &Path, target: &Path) {
        self.add_generated(path, Content::Link(target.to_owned()), 0o777);
    }

    /// Adds an empty folder at an absolute path.
    pub fn add_folder(&mut self, path: &Path, permissions: u32) {
        self.add_generated(path, Content::Directory, permissions);
    }

    fn add_generated(&mut self, path: &Path, content: Content, permissions: u32) {
        self.add_parents(path);
        self.entries.insert(path.to_owned(), Entry { content, permissions, modified: 0 });
    }

    fn add_parents(&mut self, path: &Path) {
        for parent in path.ancestors().skip(1) {
            let folder = Entry { content: Content::Directory, permissions: 0o755, modified: 0 };
            self.entries.entry(parent.to_owned()).or_insert(folder);
        }
    }

    /// `destination` is where the image has the host's `program`.
    fn add_dependencies(&mut self, program: &Path, destination: &Path) -> Result<(), Error> {
        if self.inspected_programs.contains(program) {
            return Ok(());
        }
        if let Some(tool) = wrapper::tool_for_hosts_kernel(program)? {
            let tool = self.add_host_path(&tool)?;
            if wrapper::tool_for_hosts_kernel(&tool)?.is_some() {
                return Err(Error::unsupported(
                    program,
                    "it is a wrapper that only runs a wrapper",
                ));
            }
            self.add_link(destination, &tool);
            return self.add_dependencies(&tool, &tool);
        }
        let needs = program::inspect(program)?;
        self.inspected_programs.insert(program.to_owned());
        for file in needs.files {
            self.add_host_path(&file)?;
        }
        for wrapped in wrapper::wrapped_programs(program) {
            // The script may never reach that line, so a program that cannot be packed is no error.
            let _ = self.add_program(&wrapped);
        }
        needs.programs.iter().try_for_each(|interpreter| self.add_program(interpreter))
    }

    fn add_host_entry(
        &mut self,
        source: &Path,
        destination: &Path,
        metadata: &Metadata,
    ) -> Result<(), Error> {
        if KERNEL_FILESYSTEMS.iter().any(|root| source.starts_with(root)) {
            return Err(Error::unsupported(source, "the guest has its own /proc and /sys"));
        }
        if self.entries.len() >= MAX_ENTRIES {
            return Err(Error::unsupported(
                source,
                format!("an image holds at most {MAX_ENTRIES} files"),
            ));
        }
        let content = if metadata.is_dir() {
            Content::Directory
        } else if metadata.is_symlink() {
            Content::Link(fs::read_link(source).map_err(Error::reading(source))?)
        } else if metadata.is_file() {
            let size = u32::try_from(metadata.len()).map_err(|_| {
                Error::unsupported(source, "an initramfs holds no file of 4 GiB or more")
            })?;
            Content::HostFile { path: source.to_owned(), size }
        } else {
            return Err(Error::unsupported(source, "it is not a file, a folder or a link"));
        };
        let modified = u32::try_from(metadata.mtime()).unwrap_or(0);
        let entry = Entry { content, permissions: metadata.mode() & 0o7777, modified };
        self.entries.insert(destination.to_owned(), entry);
        Ok(())
    }
}
