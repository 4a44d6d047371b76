//! Debian's packages, unpacked into the cache and made to run from there.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use lab_debian::{Archive, Mirror, Package, TRIXIE, TRIXIE_BACKPORTS};
use object::elf::{FileHeader64, PT_INTERP};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian, ReadCache};

use super::cache::{self, Key};
use super::step::{Step, capture};

pub const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu";
pub const LOADER: &str = "ld-linux-x86-64.so.2";

/// Lists the tree's packages, as lines of a name and a version.
const MANIFEST: &str = "packages";
const NEVER_UNPACKED: [&str; 5] =
    ["usr/share/doc", "usr/share/info", "usr/share/lintian", "usr/share/locale", "usr/share/man"];

/// What a tree holds.
pub struct Recipe {
    pub name: &'static str,
    pub title: &'static str,
    /// Each brings its libraries. A Linux metapackage brings the packages that it stands for.
    pub packages: &'static [&'static str],
    /// The beginnings of the paths to leave out.
    pub without: &'static [&'static str],
}

const PATCHELF: Recipe =
    Recipe { name: "patchelf", title: "patchelf", packages: &["patchelf"], without: &[] };

/// A folder of unpacked packages. It never changes, and has its own C library, so that its programs
/// need nothing of this machine but its kernel.
#[derive(Clone)]
pub struct Tree(PathBuf);

impl Recipe {
    /// Fetches the tree, unless the cache has it.
    pub fn fetch(&self) -> Result<Tree> {
        self.fetch_from(archive)
    }

    /// Likewise, from Debian's backports where they have a package.
    pub fn fetch_backport(&self) -> Result<Tree> {
        self.fetch_from(|| Ok(archive()?.open_addition(&TRIXIE_BACKPORTS)?.into()))
    }

    fn fetch_from(&self, archive: fn() -> Result<Arc<Archive>>) -> Result<Tree> {
        // The programs have the cache's path in them.
        let key = Key::default().text(cache::cache_folder()?.as_os_str().as_encoded_bytes());
        let key = self.packages.iter().chain(self.without).fold(key, Key::text);
        let tree = Tree(cache::product_folder(self.name, &key)?);
        cache::product(self.name, &key, |partial| {
            let patchelf = (self.name != PATCHELF.name).then(Patchelf::fetch).transpose()?;
            let archive = archive()?;
            let step = Step::begin(format!("Fetching {}", self.title));
            self.unpack(&archive, partial)?;
            relocate(partial, &tree, patchelf.as_ref())?;
            // Linker scripts name their files through these.
            for folder in ["lib", "lib64"].into_iter().filter(|name| !partial.join(name).exists()) {
                symlink(Path::new("usr").join(folder), partial.join(folder))?;
            }
            step.finish();
            Ok(())
        })?;
        Ok(tree)
    }

    fn unpack(&self, archive: &Archive, folder: &Path) -> Result<()> {
        let names = with_kernel_packages(archive, self.packages)?;
        let packages =
            archive.with_libraries(&names.iter().map(String::as_str).collect::<Vec<_>>())?;
        archive.unpack(&packages, folder, |path| {
            let path = path.to_string_lossy();
            !NEVER_UNPACKED.iter().chain(self.without).any(|start| path.starts_with(start))
        })?;
        let line = |package: &Package| format!("{} {}\n", package.name, package.version);
        Ok(fs::write(folder.join(MANIFEST), packages.iter().map(line).collect::<String>())?)
    }
}

/// A kernel's packages have its version in their names, so only its metapackages can name them.
fn with_kernel_packages(archive: &Archive, names: &[&str]) -> Result<Vec<String>> {
    const KINDS: [&str; 4] = ["linux-image-", "linux-headers-", "linux-kbuild-", "linux-source-"];
    let mut names: Vec<String> = names.iter().map(|&name| name.into()).collect();
    let mut next = 0;
    while let Some(name) = names.get(next) {
        for needed in archive.package(name)?.depends {
            if KINDS.iter().any(|kind| needed.starts_with(kind)) && !names.contains(&needed) {
                names.push(needed);
            }
        }
        next += 1;
    }
    Ok(names)
}

/// Debian's index, which a process fetches at most once.
pub fn archive() -> Result<Arc<Archive>> {
    static OPENED: Mutex<Option<Arc<Archive>>> = Mutex::new(None);
    let mut opened = OPENED.lock().expect("fetching does not panic");
    if let Some(archive) = &*opened {
        return Ok(archive.clone());
    }
    let mirror = Mirror::of_this_machine()?;
    eprintln!(
        "The lab unpacks its tools from Debian 13's packages into {}. Nothing is installed.",
        cache::cache_folder()?.display()
    );
    let step = Step::begin("Verifying Debian's index");
    let archive = Arc::new(Archive::open(mirror, &TRIXIE)?);
    step.finish();
    Ok(opened.insert(archive).clone())
}

impl Tree {
    /// Where the file that Debian installs at this path is. The path has no leading slash.
    pub fn join(&self, path: impl AsRef<Path>) -> PathBuf {
        self.0.join(path)
    }

    /// Changes with the tree, and with its place.
    pub fn key(&self) -> Key {
        Key::default().text(self.0.as_os_str().as_encoded_bytes())
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    /// Runs one of the tree's programs, in an environment that has nothing of the user's.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.join("usr/bin").join(program));
        command.env_clear().env("PATH", self.join("usr/bin"));
        command.envs(std::env::var_os("TMPDIR").map(|folder| ("TMPDIR", folder)));
        command
    }

    /// Runs the tree's loader with the tree's libraries.
    pub fn loader(&self) -> Command {
        let mut loader = Command::new(self.join(LIBRARIES).join(LOADER));
        loader.env_clear().arg("--inhibit-cache").arg("--library-path").arg(self.join(LIBRARIES));
        loader
    }

    pub fn version_of(&self, package: &str) -> Result<String> {
        let manifest = fs::read_to_string(self.join(MANIFEST))?;
        let version =
            manifest.lines().find_map(|line| line.strip_prefix(package)?.strip_prefix(' '));
        Ok(version.with_context(|| format!("{:?} has no package {package}", self.0))?.into())
    }
}

/// The one tree that is not rewritten, and so runs through its loader.
pub struct Patchelf(Tree);

impl Patchelf {
    pub fn fetch() -> Result<Self> {
        PATCHELF.fetch().map(Self)
    }

    /// Makes a program take its loader and all its libraries from one folder.
    pub fn point(&self, program: &Path, libraries: &Path) -> Result<()> {
        let patchelf = |options: &[&str], value: &Path| {
            let mut command = self.0.loader();
            command.arg(self.0.join("usr/bin/patchelf")).args(options).arg(value).arg(program);
            capture(&mut command).with_context(|| format!("cannot relocate {program:?}"))
        };
        // Unlike RUNPATH, RPATH also serves the libraries' own libraries. Making both changes at
        // once, or in the other order, leaves GCC's cc1 unable to start.
        patchelf(&["--force-rpath", "--set-rpath"], libraries)?;
        patchelf(&["--set-interpreter"], &libraries.join(LOADER)).map(drop)
    }
}

/// Points the programs and absolute links in a folder into the tree.
fn relocate(folder: &Path, tree: &Tree, patchelf: Option<&Patchelf>) -> Result<()> {
    for path in cache::children(folder)? {
        let metadata = fs::symlink_metadata(&path)?;
        if metadata.is_dir() {
            relocate(&path, tree, patchelf)?;
        } else if metadata.is_symlink() {
            if let Ok(target) = fs::read_link(&path)?.strip_prefix("/") {
                fs::remove_file(&path)?;
                symlink(tree.join(target), &path)?;
            }
        } else if let Some(patchelf) = patchelf
            && metadata.mode() & 0o100 != 0
            && is_dynamic_program(&path)?
        {
            patchelf.point(&path, &tree.join(LIBRARIES))?;
        }
    }
    Ok(())
}

pub fn is_dynamic_program(path: &Path) -> Result<bool> {
    // The C library names a loader too, so that it can print its version.
    let is_library = path.file_name().is_some_and(|name| name.to_string_lossy().contains(".so"));
    let data = &ReadCache::new(File::open(path)?);
    let segments = FileHeader64::<LittleEndian>::parse(data)
        .and_then(|header| header.program_headers(LittleEndian, data))
        .unwrap_or_default();
    Ok(!is_library && segments.iter().any(|segment| segment.p_type(LittleEndian) == PT_INTERP))
}
