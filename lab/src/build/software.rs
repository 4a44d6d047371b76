//! Debian's programs for the lab's host.
//!
//! They take their libraries from a folder of their own. The usual folders are left to the programs
//! that were built on this machine, whose C library may be older or newer.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::cache::{self, Key};
use super::emulators::QEMU;
use super::step::capture;
use super::tree::{LIBRARIES, LOADER, Patchelf, Recipe, Tree, is_dynamic_program};

/// Under /usr/lib, where the VMM trusts a loader enough to ask it for a program's libraries.
const LIBRARIES_IN_LAB: &str = "usr/lib/lab";

const BASE: Recipe = Recipe {
    name: "userland",
    title: "perf and busybox",
    packages: &["busybox-static", "linux-perf"],
    without: &["usr/lib/python3", "usr/lib/x86_64-linux-gnu/perl"],
};
const CURL: Recipe = Recipe { name: "curl", title: "curl", packages: &["curl"], without: &[] };
const RR: Recipe = Recipe { name: "rr", title: "rr", packages: &["rr"], without: &["usr/lib32"] };
const WEB: Recipe =
    Recipe { name: "web", title: "nginx and wrk", packages: &["nginx", "wrk"], without: &[] };

const VIRTIOFSD: Recipe =
    Recipe { name: "virtiofsd", title: "virtiofsd", packages: &["virtiofsd"], without: &[] };
const WORKSTATION: Recipe = Recipe {
    name: "workstation",
    title: "Python, make and passt",
    packages: &["libpython3.13-stdlib", "make", "passt", "python3.13-minimal"],
    without: &["usr/lib/python3.13/sitecustomize.py"],
};

/// Programs that a lab host can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Software {
    /// `perf`, on `PATH`. Every host has it.
    Perf,
    /// `./curl`.
    Curl,
    /// `./qemu-system-x86_64`, and the firmware of its microvm machine.
    Qemu,
    /// `./usr/bin/rr`, and its helpers.
    Rr,
    /// `./nginx` and `./wrk`.
    WebServer,
    /// `python3.13`, `make` and `passt` on `PATH`.
    Workstation,
    /// `./virtiofsd`.
    Virtiofsd,
}

impl Software {
    fn recipe(self) -> Recipe {
        match self {
            Self::Perf => BASE,
            Self::Curl => CURL,
            Self::Qemu => QEMU,
            Self::Rr => RR,
            Self::WebServer => WEB,
            Self::Workstation => WORKSTATION,
            Self::Virtiofsd => VIRTIOFSD,
        }
    }

    /// The files and folders that it consists of, where Debian installs them.
    pub fn files(self) -> &'static [&'static str] {
        match self {
            Self::Perf => &["usr/bin/perf"],
            Self::Curl => &["usr/bin/curl"],
            Self::Qemu => &[
                "usr/bin/qemu-system-x86_64",
                "usr/share/seabios/bios-microvm.bin",
                "usr/share/qemu/pvh.bin",
            ],
            Self::Rr => &["usr/bin/rr", "usr/lib/rr"],
            Self::WebServer => &["usr/sbin/nginx", "usr/bin/wrk"],
            Self::Virtiofsd => &["usr/libexec/virtiofsd"],
            Self::Workstation => {
                &["usr/bin/make", "usr/bin/passt", "usr/bin/python3.13", "usr/lib/python3.13"]
            }
        }
    }

    /// The names of its packages.
    pub fn packages(self) -> &'static [&'static str] {
        if self == Self::Perf { &["linux-perf"] } else { self.recipe().packages }
    }

    fn path_in_lab(self, file: &Path) -> PathBuf {
        match self {
            Self::Perf | Self::Workstation => file.into(),
            // rr looks for its helpers relative to itself.
            Self::Rr => Path::new("lab/run").join(file),
            _ => Path::new("lab/run").join(file.file_name().unwrap_or_default()),
        }
    }

    /// A folder to lay over the host's root, with the programs and their libraries.
    pub fn overlay(self) -> Result<PathBuf> {
        let tree = self.recipe().fetch()?;
        cache::product("overlay", &self.files().iter().fold(tree.key(), Key::text), |root| {
            self.files().iter().map(Path::new).try_for_each(|file| {
                install(&tree, &tree.join(file), root, &root.join(self.path_in_lab(file)))
            })
        })
    }
}

/// Debian's perf, as it runs on this machine.
pub fn perf() -> Result<PathBuf> {
    Ok(BASE.fetch()?.join("usr/bin/perf"))
}

/// The static busybox, which needs no libraries.
pub fn busybox() -> Result<PathBuf> {
    Ok(BASE.fetch()?.join("usr/bin/busybox"))
}

fn install(tree: &Tree, source: &Path, root: &Path, destination: &Path) -> Result<()> {
    if source.is_dir() {
        return cache::children(source)?.iter().try_for_each(|child| {
            install(tree, child, root, &destination.join(child.file_name().unwrap_or_default()))
        });
    }
    fs::create_dir_all(destination.parent().unwrap_or(root))?;
    fs::copy(source, destination).with_context(|| format!("cannot copy {source:?}"))?;
    if is_dynamic_program(source)? {
        Patchelf::fetch()?.point(destination, &Path::new("/").join(LIBRARIES_IN_LAB))?;
        install_libraries(tree, source, &root.join(LIBRARIES_IN_LAB))?;
    }
    Ok(())
}

fn install_libraries(tree: &Tree, program: &Path, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let listing = capture(tree.loader().arg("--list").arg(program))?;
    let paths = listing.lines().filter_map(|line| line.split_once(" => ")?.1.rsplit_once(" (0x"));
    for library in paths.map(|(path, _)| Path::new(path)) {
        ensure!(library.starts_with(tree.root()), "{program:?} needs this machine's {library:?}");
        let copy = folder.join(library.file_name().unwrap_or_default());
        fs::copy(library, &copy)?;
        // An executable library would be taken for a program, and be given this machine's loader.
        fs::set_permissions(copy, Permissions::from_mode(0o644))?;
    }
    Ok(fs::copy(tree.join(LIBRARIES).join(LOADER), folder.join(LOADER)).map(drop)?)
}
