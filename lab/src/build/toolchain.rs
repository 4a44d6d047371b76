//! Debian's compiler and build tools, so that the lab's code is the same on every machine.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use anyhow::Result;

use super::cache::{self, Key};
use super::tree::{LIBRARIES, LOADER, Recipe, Tree};

const COMPILER: &str = "gcc-14-x86-64-linux-gnu";

#[rustfmt::skip]
const TOOLCHAIN: Recipe = Recipe {
    name: "toolchain",
    title: "the compiler and the build tools",
    packages: &[
        COMPILER, "cpp-14-x86-64-linux-gnu", "binutils-x86-64-linux-gnu", "libc6-dev", "linux-libc-dev",
        // What Linux's build runs and links
        "bash", "bc", "bison", "coreutils", "dash", "diffutils", "findutils", "flex", "grep", "gzip",
        "libelf-dev", "lz4", "m4", "make", "mawk", "patch", "sed", "tar", "xz-utils", "zstd",
        // The shim's linters
        "perl", "perl-base", "perl-modules-5.40", "sparse",
        // The oracle of the PT decoder's tests
        "libipt-dev",
    ],
    without: &[],
};

const BINUTILS: [&str; 8] = ["ar", "as", "ld", "nm", "objcopy", "objdump", "readelf", "strip"];
const PERL_FOLDERS: [&str; 3] = [
    "usr/lib/x86_64-linux-gnu/perl-base",
    "usr/lib/x86_64-linux-gnu/perl/5.40",
    "usr/share/perl/5.40",
];

/// GCC, binutils, make and the tools that Makefiles call.
#[derive(Clone)]
pub struct Toolchain {
    tree: Tree,
    /// The folder of the usual names, which Debian's metapackages and scripts would have made.
    aliases: PathBuf,
}

impl Toolchain {
    /// Fetches it, unless the cache has it.
    pub fn fetch() -> Result<Self> {
        let tree = TOOLCHAIN.fetch()?;
        let (root, libraries) = (tree.root().display(), tree.join(LIBRARIES));
        // -B gives it the assembler and the linker beside the script, whatever PATH is.
        let gcc =
            format!(r#"'{root}/usr/bin/x86_64-linux-gnu-gcc-14' --sysroot='{root}' -B"${{0%/*}}""#);
        let run_here = format!(
            "-Wl,--dynamic-linker='{0}/{LOADER}',--disable-new-dtags,-rpath='{0}'",
            libraries.display()
        );
        let scripts =
            [("gcc", gcc.clone()), ("cc", gcc.clone()), ("hostcc", format!("{gcc} {run_here}"))];
        let key =
            scripts.iter().fold(Key::default(), |key, (name, text)| key.text(name).text(text));
        let aliases = cache::product("aliases", &key.text(BINUTILS.concat()), |folder| {
            for (name, command) in &scripts {
                fs::write(folder.join(name), format!("#!/bin/sh\nexec {command} \"$@\"\n"))?;
                fs::set_permissions(folder.join(name), Permissions::from_mode(0o755))?;
            }
            for name in BINUTILS {
                symlink(tree.join(format!("usr/bin/x86_64-linux-gnu-{name}")), folder.join(name))?;
            }
            Ok(symlink(tree.join("usr/bin/mawk"), folder.join("awk"))?)
        })?;
        Ok(Self { tree, aliases })
    }

    /// Changes with the compiler's version.
    pub(super) fn key(&self) -> Result<Key> {
        Ok(Key::default().text(self.tree.version_of(COMPILER)?))
    }

    /// The compiler for programs that run in the lab, or inside another tree's programs.
    pub(super) fn compiler(&self) -> PathBuf {
        self.aliases.join("gcc")
    }

    /// The compiler for programs that run on this machine, with the toolchain's libraries.
    pub fn compiler_for_this_machine(&self) -> PathBuf {
        self.aliases.join("hostcc")
    }

    /// The value of `PATH` under which the tools find each other.
    pub fn path(&self) -> String {
        format!("{}:{}", self.aliases.display(), self.tree.join("usr/bin").display())
    }

    /// One of the tools, which finds only the others.
    pub fn command(&self, program: &str) -> Command {
        let perl = PERL_FOLDERS.map(|folder| self.tree.join(folder).display().to_string());
        let mut command = self.tree.command(program);
        command
            .env("PATH", self.path())
            .env("BISON_PKGDATADIR", self.tree.join("usr/share/bison"))
            .env("M4", self.tree.join("usr/bin/m4"))
            .env("PERL5LIB", perl.join(":"));
        command
    }

    /// `make`, with a job for each CPU.
    pub(super) fn make(&self, folder: &Path) -> Command {
        let jobs = thread::available_parallelism().map_or(1, usize::from);
        let mut make = self.command("make");
        make.arg("-C").arg(folder).arg(format!("-j{jobs}")).arg("HOSTCC=hostcc");
        make
    }
}
