//! Debian's source of each series of Linux that the lab runs.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::cache;
use super::debian_kernel::DebianKernel;
use super::step::Step;
use super::toolchain::Toolchain;
use super::tree::{Recipe, Tree};

const NEWEST: &str = "linux-source";
const LINUX_7: Recipe = Recipe {
    name: "debian-linux-7",
    title: "the source of Linux 7",
    packages: &[NEWEST],
    without: &[],
};

/// A series of Linux.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Series {
    /// Debian 13's own.
    Linux6_12,
    /// The newest in Debian 13's backports when the cache was filled.
    Linux7,
}

pub struct KernelSource {
    tarball: PathBuf,
    /// The version of the package.
    pub version: String,
}

impl KernelSource {
    pub fn fetch(series: Series) -> Result<Self> {
        match series {
            Series::Linux6_12 => {
                let DebianKernel { tree, version, .. } = DebianKernel::fetch()?;
                Self::in_tree(&tree, version)
            }
            Series::Linux7 => {
                let tree = LINUX_7.fetch_backport()?;
                Self::in_tree(&tree, tree.version_of(NEWEST)?)
            }
        }
    }

    fn in_tree(tree: &Tree, version: String) -> Result<Self> {
        let is_source = |name: &str| name.starts_with(NEWEST) && name.ends_with(".tar.xz");
        let tarball = cache::children(&tree.join("usr/src"))?
            .into_iter()
            .find(|path| path.file_name().is_some_and(|name| is_source(&name.to_string_lossy())))
            .with_context(|| format!("{:?} has no source of Linux", tree.root()))?;
        Ok(Self { tarball, version })
    }

    /// `selection` holds tar's arguments that choose among the files.
    pub fn unpack(&self, destination: &Path, selection: &[&str]) -> Result<()> {
        let mut tar = Toolchain::fetch()?.command("tar");
        tar.arg("-xf").arg(&self.tarball);
        tar.args(["--strip-components=1", "--no-same-owner", "-C"])
            .arg(destination)
            .args(selection);
        let step = Step::begin("Unpacking Linux's source");
        step.run(tar)?;
        step.finish();
        Ok(())
    }
}
