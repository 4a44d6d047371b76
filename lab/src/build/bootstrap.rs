//! Whole Debian systems, for the slow suites and for a benchmark.
//!
//! Their packages' scripts run in a chroot, so this alone needs programs of the machine's own, and
//! root or user namespaces.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use guest_image::find_program;
use lab_debian::{Mirror, TRIXIE};
use nix::unistd::geteuid;

use super::cache::{self, Key};
use super::step::Step;

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// Fails, naming the packages, unless this machine has what [`bootstrap`] needs.
pub fn require_bootstrap_tools() -> Result<()> {
    let has = |program: &str| find_program(program.as_ref()).is_some();
    let needs = [
        ("mmdebstrap", has("mmdebstrap")),
        ("genext2fs", has("genext2fs")),
        ("uidmap", geteuid().is_root() || has("newuidmap")),
        ("debian-archive-keyring", Path::new(KEYRING).exists()),
    ];
    let missing: Vec<_> = needs.iter().filter(|(_, found)| !found).map(|(name, _)| *name).collect();
    ensure!(
        missing.is_empty(),
        "cannot make a Debian system, as this machine lacks {}\n  try: sudo apt-get install {}",
        missing.join(", "),
        missing.join(" ")
    );
    Ok(())
}

/// Makes a fresh system of a Debian suite in `target`, with mmdebstrap's options and hooks, whose
/// paths on this machine are relative to `folder`. Returns all that was printed.
pub fn bootstrap(folder: &Path, suite: &str, options: &[&str], target: &str) -> Result<String> {
    require_bootstrap_tools()?;
    let mirror = Mirror::of_this_machine()?;
    let step = Step::begin("Making a Debian system");
    let mut mmdebstrap = Command::new("mmdebstrap");
    // Even as root its mounts stay in a namespace, where no other process can keep them busy.
    mmdebstrap.current_dir(folder).arg("--mode=unshare");
    mmdebstrap.arg(format!("--keyring={KEYRING}")).args(options);
    mmdebstrap.args([suite, target, mirror.url()]);
    let log = step.run(mmdebstrap)?;
    step.finish();
    Ok(log)
}

/// `system.tar.gz`, with Debian's cloud kernel and these packages, for the script `in_system`.
pub fn debian_system(packages: &[&str]) -> Result<PathBuf> {
    const FILE: &str = "system.tar.gz";
    // The lab holds it all in memory.
    const UNUSED: [&str; 8] = [
        "/usr/share/doc/*",
        "/usr/share/locale/*",
        "/usr/share/man/*",
        "/usr/bin/*lto-dump*",
        "/usr/bin/qemu-system-i386",
        "/usr/lib/x86_64-linux-gnu/lib*san.so*",
        "/usr/libexec/gcc/*/cc1",
        "/usr/libexec/gcc/*/lto1",
    ];
    let mut options = UNUSED.map(|files| format!("--dpkgopt=path-exclude={files}")).to_vec();
    options.push("--variant=essential".into());
    options.push(format!("--include=linux-image-cloud-amd64,{}", packages.join(",")));
    let options: Vec<_> = options.iter().map(String::as_str).collect();
    Ok(cached("debian-system", &options, FILE)?.join(FILE))
}

/// `root.ext2`, with systemd and no password for root, and the `vmlinuz` and `initrd.img` in it.
pub fn debian_root_disk() -> Result<Vec<PathBuf>> {
    let options = [
        "--variant=essential",
        "--include=linux-image-cloud-amd64,login,systemd-sysv,udev",
        "--dpkgopt=path-exclude=/usr/share/doc/*",
        "--dpkgopt=path-exclude=/usr/share/locale/*",
        r#"--customize-hook=chroot "$1" sed -i 's/^root:[^:]*/root:/' /etc/passwd /etc/shadow"#,
        "--customize-hook=download /vmlinuz vmlinuz",
        "--customize-hook=download /initrd.img initrd.img",
    ];
    cache::children(&cached("debian-root", &options, "root.ext2")?)
}

fn cached(name: &str, options: &[&str], target: &str) -> Result<PathBuf> {
    let key = Key::default().text(TRIXIE.codename).text(options.concat());
    cache::product(name, &key, |folder| {
        bootstrap(folder, TRIXIE.codename, options, target).map(drop)
    })
}
