//! The Debian packages that the lab needs installed.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use nix::unistd::geteuid;

use super::cache;
use super::step::{Step, capture};

pub const KERNEL_SOURCE: &str = "linux-source-6.12";

/// What it takes to run QEMU's microvm machine on a lab host.
pub const QEMU_FILES: [&str; 3] =
    ["/usr/bin/qemu-system-x86_64", "/usr/share/qemu/bios-microvm.bin", "/usr/share/qemu/pvh.bin"];

#[rustfmt::skip]
const PACKAGES: &[&str] = &[
    // The emulators, and the Intel one's boot CD
    "bochs", "bochs-term", "bochsbios", "vgabios", "qemu-system-x86", "isolinux", "syslinux-common", "xorriso",
    // The host's user space
    "busybox-static", "curl", "linux-perf", "rr", "wrk",
    // The oracle of the PT decoder's tests
    "libipt-dev",
    // Debian systems for the slow suites
    "genext2fs", "mmdebstrap", "uidmap",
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
pub fn update_package_lists(step: &Step) -> Result<()> {
    let mut update = apt_get_as_root();
    update.arg("update");
    step.run(update).map(drop).or_else(|error| {
        capture(Command::new("apt-cache").args(["show", KERNEL_SOURCE]))
            .map(drop)
            .map_err(|_| error)
    })
}
