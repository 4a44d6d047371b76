//! What the lab takes from Debian's archive into its cache, without installing it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::cache::{self, Key};
use super::packages::{KERNEL_SOURCE, installed_version, update_package_lists};
use super::step::{Step, capture};

const CLOUD_KERNEL: &str = "linux-image-6.12-cloud-amd64";
const CLOUD_MODULES: [&str; 6] =
    ["virtio_mmio", "virtio_blk", "virtio-rng", "failover", "net_failover", "virtio_net"];

/// Changes with Debian's kernel.
fn key() -> Key {
    Key::default().text(installed_version(KERNEL_SOURCE).unwrap_or_default())
}

/// The files of a package, whose name is known only once apt has its lists.
fn unpack(title: &str, package: impl Fn() -> Result<String>) -> Result<TempDir> {
    let step = Step::begin(format!("Fetching {title}"));
    let (scratch, unpacked) = (TempDir::new()?, TempDir::new()?);
    let download = || {
        let mut download = Command::new("apt-get");
        download.current_dir(&scratch).arg("download").arg(package()?);
        step.run(download)
    };
    download().or_else(|_| update_package_lists(&step).and_then(|()| download()))?;
    let archive = cache::children(scratch.path())?;
    capture(Command::new("dpkg-deb").arg("--extract").args(archive).arg(unpacked.path()))?;
    step.finish();
    Ok(unpacked)
}

/// Debian's stock cloud kernel and a folder of its virtio modules.
pub fn cloud_kernel() -> Result<Vec<PathBuf>> {
    let folder = cache::product("cloud-kernel", &key().text(CLOUD_MODULES.concat()), |folder| {
        let unpacked = unpack("Debian's cloud kernel", || {
            let dependencies = capture(Command::new("apt-cache").args(["depends", CLOUD_KERNEL]))?;
            let package =
                dependencies.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
            package.map(Into::into).context("apt knows no cloud kernel")
        })?;
        let is_kernel = |path: &PathBuf| {
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"vmlinuz"))
        };
        let kernel = cache::children(&unpacked.path().join("boot"))?.into_iter().find(is_kernel);
        fs::copy(kernel.context("the package holds no kernel")?, folder.join("vmlinuz-cloud"))?;

        let modules = folder.join("cloud-modules");
        fs::create_dir(&modules)?;
        for module in CLOUD_MODULES {
            let mut find = Command::new("find");
            find.arg(unpacked.path()).args(["-name", &format!("{module}.ko.xz")]);
            capture(find.args(["-exec", "cp", "{}"]).arg(&modules).arg(";"))?;
        }
        capture(Command::new("unxz").args(cache::children(&modules)?)).map(drop)
    })?;
    cache::children(&folder)
}

/// The program alone. Installing its package would start a web server on this machine.
pub fn nginx() -> Result<PathBuf> {
    let folder = cache::product("nginx", &key(), |folder| {
        let unpacked = unpack("nginx", || Ok("nginx".into()))?;
        Ok(fs::copy(unpacked.path().join("usr/sbin/nginx"), folder.join("nginx")).map(drop)?)
    })?;
    Ok(folder.join("nginx"))
}

/// Makes a fresh Debian 12 system in `target`, with mmdebstrap's options and hooks, whose paths on
/// this machine are relative to `folder`. Returns all that was printed.
pub fn bootstrap(folder: &Path, options: &[&str], target: &str) -> Result<String> {
    let step = Step::begin("Making a Debian system");
    let mut mmdebstrap = Command::new("mmdebstrap");
    mmdebstrap.current_dir(folder).args(options).args(["bookworm", target]);
    let log = step.run(mmdebstrap)?;
    step.finish();
    Ok(log)
}

/// `root.ext2`, with systemd and no password for root, and the `vmlinuz` and `initrd.img` in it.
pub fn debian_root_disk() -> Result<Vec<PathBuf>> {
    let options = [
        "--variant=essential",
        &format!("--include={CLOUD_KERNEL},systemd-sysv,udev"),
        "--dpkgopt=path-exclude=/usr/share/doc/*",
        "--dpkgopt=path-exclude=/usr/share/locale/*",
        r#"--customize-hook=chroot "$1" sed -i 's/^root:[^:]*/root:/' /etc/passwd /etc/shadow"#,
        "--customize-hook=download /vmlinuz vmlinuz",
        "--customize-hook=download /initrd.img initrd.img",
    ];
    let folder = cache::product("debian-root", &key().text(options.concat()), |folder| {
        bootstrap(folder, &options, "root.ext2").map(drop)
    })?;
    cache::children(&folder)
}
