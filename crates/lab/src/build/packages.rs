//! What the lab takes from Debian.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

use super::cache::{self, Key};
use super::step::{Step, capture};

pub const KERNEL_SOURCE: &str = "linux-source-6.12";
const CLOUD_KERNEL: &str = "linux-image-6.12-cloud-amd64";

const CLOUD_MODULES: [&str; 6] =
    ["virtio_mmio", "virtio_blk", "virtio-rng", "failover", "net_failover", "virtio_net"];

#[rustfmt::skip]
const PACKAGES: &[&str] = &[
    // The emulators, and the Intel one's boot CD
    "bochs", "bochs-term", "bochsbios", "vgabios", "qemu-system-x86", "isolinux", "syslinux-common", "xorriso",
    // The host's user space
    "busybox-static", "curl", "linux-perf", "rr",
    // Building and checking the kernel and the shim
    KERNEL_SOURCE, "bc", "bison", "flex", "gcc", "libc6-dev", "libelf-dev", "libssl-dev", "lz4", "make", "patch",
    "perl", "sparse", "xz-utils",
];

/// The version of an installed package.
pub fn installed_version(package: &str) -> Option<String> {
    let answer = capture(Command::new("dpkg-query").args([
        "--show",
        "--showformat=${db:Status-Status} ${Version}",
        package,
    ]));
    answer.ok()?.strip_prefix("installed ").map(str::to_owned)
}

fn missing_packages() -> Vec<&'static str> {
    let listing = capture(
        Command::new("dpkg-query")
            .args(["--show", "--showformat=${db:Status-Status} ${Package}\n"]),
    );
    let listing = listing.unwrap_or_default();
    let installed: Vec<_> =
        listing.lines().filter_map(|line| line.strip_prefix("installed ")).collect();
    PACKAGES.iter().copied().filter(|package| !installed.contains(package)).collect()
}

/// Installs the Debian packages that are missing, after saying which.
pub fn install_packages() -> Result<()> {
    if missing_packages().is_empty() {
        return Ok(());
    }
    let _lock = cache::lock()?;
    let missing = missing_packages();
    if missing.is_empty() {
        return Ok(());
    }
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    ensure!(
        release.lines().any(|line| line == "VERSION_CODENAME=bookworm"),
        "the lab needs Debian 12, for its build of Bochs\n  try: run this in a container, such as the image rust:bookworm"
    );
    let names = missing.join(" ");
    eprintln!(
        "The lab needs these Debian packages, and will now install them with apt-get:\n  {names}"
    );
    if !geteuid().is_root() {
        // Lets sudo ask for its password before the progress display takes the terminal.
        let allowed =
            Command::new("sudo").arg("true").status().is_ok_and(|status| status.success());
        ensure!(
            allowed,
            "installing packages needs root\n  try: as root, apt-get install --no-install-recommends {names}"
        );
    }
    let step = Step::begin("Installing packages");
    update_package_lists(&step)?;
    let mut install = apt_get_as_root();
    install.args(["install", "--yes", "--no-install-recommends"]).args(missing);
    step.run(install)?;
    step.finish();
    Ok(())
}

fn apt_get_as_root() -> Command {
    let mut command = Command::new(if geteuid().is_root() { "env" } else { "sudo" });
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get"]);
    command
}

/// One unreachable third-party source fails the update, though Debian's own lists are then fresh.
fn update_package_lists(step: &Step) -> Result<()> {
    let mut update = apt_get_as_root();
    update.arg("update");
    step.run(update).map(drop).or_else(|error| {
        capture(Command::new("apt-cache").args(["show", KERNEL_SOURCE]))
            .map(drop)
            .map_err(|_| error)
    })
}

/// Debian's stock cloud kernel and a folder of its virtio modules, unpacked into the cache and not
/// installed.
pub fn cloud_kernel() -> Result<Vec<PathBuf>> {
    let version = installed_version(KERNEL_SOURCE).unwrap_or_default();
    let key = Key::default().text(version).text(CLOUD_MODULES.concat());
    let folder = cache::product("cloud-kernel", &key, |folder| {
        let step = Step::begin("Fetching Debian's cloud kernel");
        let scratch = tempfile::tempdir()?;
        let download = || {
            let dependencies = capture(Command::new("apt-cache").args(["depends", CLOUD_KERNEL]))?;
            let package =
                dependencies.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
            let mut download = Command::new("apt-get");
            download
                .current_dir(&scratch)
                .arg("download")
                .arg(package.context("apt knows no cloud kernel")?);
            step.run(download)
        };
        download().or_else(|_| update_package_lists(&step).and_then(|()| download()))?;

        let unpacked = scratch.path().join("unpacked");
        capture(
            Command::new("dpkg-deb")
                .arg("--extract")
                .args(cache::children(scratch.path())?)
                .arg(&unpacked),
        )?;
        let is_kernel = |path: &PathBuf| {
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"vmlinuz"))
        };
        let kernel = cache::children(&unpacked.join("boot"))?.into_iter().find(is_kernel);
        fs::copy(kernel.context("the package holds no kernel")?, folder.join("vmlinuz-cloud"))?;

        let modules = folder.join("cloud-modules");
        fs::create_dir(&modules)?;
        for module in CLOUD_MODULES {
            let mut find = Command::new("find");
            find.arg(&unpacked).args(["-name", &format!("{module}.ko.xz"), "-exec", "cp", "{}"]);
            capture(find.arg(&modules).arg(";"))?;
        }
        capture(Command::new("unxz").args(cache::children(&modules)?))?;
        step.finish();
        Ok(())
    })?;
    cache::children(&folder)
}
