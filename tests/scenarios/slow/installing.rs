//! Installing as the manual says.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use lab::build::{self, capture, cargo, workspace};
use lab::{Config, Machine, Vendor};
use tempfile::TempDir;

use crate::harness::run_on;

/// Held while the package is written or read, as it has one place.
static PACKAGE: Mutex<()> = Mutex::new(());

/// The blocks of commands under the heading "Installing".
fn documented_steps() -> [String; 4] {
    let manual = fs::read_to_string(workspace().join("docs/shim.md")).unwrap();
    let section = manual.split("\n## ").find(|section| section.starts_with("Installing")).unwrap();
    let blocks = section.split("```sh\n").skip(1).map(|block| block.split("```").next().unwrap());
    blocks.map(String::from).collect::<Vec<_>>().try_into().unwrap()
}

/// Makes `cargo install` put its binary in `root`, and keep its build for the next time in `target/BUILD`.
fn installing_into<'a>(command: &'a mut Command, root: &Path, build: &str) -> &'a mut Command {
    command
        .env("CARGO_INSTALL_ROOT", root)
        .env("CARGO_TARGET_DIR", workspace().join("target").join(build))
}

/// Options that select each of the workspace's crates that the VMM is built from.
fn own_packages() -> Vec<String> {
    let tree = capture(cargo().args(["tree", "--prefix=none", "-p", "vmm-passthrough"])).unwrap();
    let own = tree.lines().filter(|line| line.contains(workspace().to_str().unwrap()));
    own.map(|line| format!("--package={}", line.split(' ').next().unwrap())).collect()
}

/// Runs one of the scripts of tests/debian in a fresh system, as compiling KVM would take the emulator
/// hours. It gets `folder/checkout` with the package in it, and leaves `folder/exported`.
///
/// Returns what it has checked.
fn install_in_chroot(folder: &Path, suite: &str, script: &str) -> Vec<String> {
    let checkout = folder.join("checkout");
    fs::create_dir_all(checkout.join("target")).unwrap();
    {
        let _alone = PACKAGE.lock().unwrap();
        capture(cargo().args(["xtask", "package"])).unwrap();
        let package = "target/vpmu-shim-dkms.deb";
        fs::copy(workspace().join(package), checkout.join(package)).unwrap();
    }
    for file in [script, "export_kernel.sh"] {
        fs::copy(workspace().join("tests/debian").join(file), checkout.join(file)).unwrap();
    }
    let options = [
        "--variant=apt",
        "--include=procps,sudo",
        "--aptopt=APT::Install-Recommends false",
        "--customize-hook=copy-in checkout /",
        &format!(r#"--customize-hook=chroot "$1" sh /checkout/{script}"#),
        "--customize-hook=copy-out /exported .",
    ];
    let log = build::bootstrap(folder, suite, &options, "/dev/null").unwrap();
    // The test runner shows this only if the scenario fails.
    println!("{}", &log[log.find("Setting up vpmu-shim-dkms").unwrap_or(0)..]);
    log.lines().filter_map(|line| line.strip_prefix("checked: ")).map(Into::into).collect()
}

/// Boots the kernel that a chroot has exported.
fn boot_exported(vendor: Vendor, folder: &Path, copy: Vec<PathBuf>) -> Machine {
    // The watchdog is the default on bare metal, which Linux drops as the lab shows it a hypervisor.
    fs::write(folder.join("exported/cmdline"), "nmi_watchdog=1").unwrap();
    let config = Config {
        vendor,
        pmu_shape: vendor.pmu_shapes()[0].into(),
        cpus: 2,
        distribution: Some(folder.join("exported")),
        copy: [copy, vec![build::Programs::build().unwrap().stress]].concat(),
        timeout: Duration::from_secs(3600),
        ..Config::default()
    };
    Machine::boot(&config).unwrap()
}

#[test]
#[ignore = "needs the lab"]
fn package_builds_for_debian_12s_newer_kernel_and_leaves_the_older_its_own_kvm() {
    let folder = TempDir::new().unwrap();
    assert_eq!(
        install_in_chroot(folder.path(), "bookworm", "build_for_other_kernels.sh"),
        ["the shim does not know Linux 6.1", "6.1 kernel/arch", "6.12 updates/dkms"]
    );
}

#[test]
#[ignore = "needs the lab"]
fn package_builds_for_each_linux_7_of_debians_and_the_newest_shares_with_its_watchdog() {
    let folder = TempDir::new().unwrap();
    let checked = install_in_chroot(folder.path(), "trixie", "build_for_other_kernels.sh");
    let has_shim = |line: &String| line.starts_with("7.") && line.ends_with(" updates/dkms");
    assert!(!checked.is_empty() && checked.iter().all(has_shim), "{checked:?}");

    for (vendor, module) in [(Vendor::Intel, "kvm_intel"), (Vendor::Zen, "kvm_amd")] {
        let command = format!(
            "/sbin/modprobe {module} && echo 1 > /sys/kernel/rcu_expedited &&
             ./stress direct trace-cr3 && echo watchdog=$(cat /proc/sys/kernel/nmi_watchdog) &&
             vmm-passthrough selftest direct/"
        );
        let host = run_on(&mut boot_exported(vendor, folder.path(), Vec::new()), &command);
        assert_eq!((host.status, host.figure("watchdog")), (0, 1));
        assert!(
            host.stdout.ends_with(" 0 failed, 6 skipped\n"),
            "both lack the features of Ice Lake"
        );
    }
}

#[test]
#[ignore = "needs the lab"]
fn manuals_steps_on_debians_own_kernel_end_in_a_direct_profile() {
    let [in_checkout, install, profile, remove] = documented_steps();
    let folder = TempDir::new().unwrap();
    let path = |name: &str| folder.path().join(name);
    let mut shell = Command::new("sh");
    shell.args(["-ec", &in_checkout]).current_dir(workspace());
    {
        let _alone = PACKAGE.lock().unwrap();
        capture(installing_into(&mut shell, folder.path(), "install")).unwrap();
    }

    fs::create_dir(path("checkout")).unwrap();
    fs::write(path("checkout/install-steps"), install).unwrap();
    fs::write(path("checkout/removal-steps"), remove).unwrap();
    assert_eq!(
        install_in_chroot(folder.path(), "trixie", "install_shim.sh"),
        [
            "installed updates/dkms",
            "signed by DKMS module signing key",
            "removed kernel/arch 0",
            "the shim's patch does not fit this kernel's source",
            "refused kernel/arch",
            "linux-source-6.12 is 6.12.999",
            "refused kernel/arch",
        ]
    );

    let mut machine = boot_exported(Vendor::Intel, folder.path(), vec![path("bin")]);
    // As udev would. The shell would prefer its own applets to Debian's programs.
    let prelude = r#"PATH=/lab/run/bin:$PATH; sudo() { /sbin/"$@"; }; sudo modprobe kvm_intel"#;
    let before = run_on(&mut machine, &format!("{prelude}; vmm-passthrough doctor --json"));
    assert_eq!(before.json()["pmu_holder"]["kind"], "nmi_watchdog");
    let host = run_on(
        &mut machine,
        &format!(
            "set -e; {prelude}; exec 3>&1 > /dev/null\n{profile}test -s perf.data; cat stats.json >&3"
        ),
    );
    assert_eq!(host.status, 0);
    let statistics = host.json();
    assert_eq!(statistics["mode"], "direct");
    assert!(statistics["pmis"]["direct"].as_u64().unwrap() > 0);

    // Debian's kernel has hardening that the lab's lacks, so the rest of the shim runs on it too.
    let rest = format!("{prelude}; ./stress direct trace-cr3 && vmm-passthrough selftest");
    assert_eq!(run_on(&mut machine, &rest).status, 0);
}

/// Runs it where there is no checkout.
fn check_installed(root: &Path) {
    let config = Config { vendor: Vendor::Amd, copy: vec![root.join("bin")], ..Config::default() };
    let guest = run_on(&mut Machine::boot(&config).unwrap(), "bin/vmm-passthrough -- echo works");
    assert_eq!(guest.stdout, "works\n");
}

#[test]
#[ignore = "needs the lab"]
fn cargo_installs_from_a_git_url() {
    let (root, url) = (TempDir::new().unwrap(), format!("file://{}", workspace().display()));
    let mut install = cargo();
    install.args(["install", "--locked", "--git", &url, "vmm-passthrough"]);
    // Cargo never looks for changes in its own checkouts, so it would reuse another commit's crates.
    let mut clean = cargo();
    clean.args(["clean", "--release"]).args(own_packages());
    for command in [&mut clean, &mut install] {
        capture(installing_into(command, root.path(), "install-from-git")).unwrap();
    }
    check_installed(root.path());
}

#[test]
#[ignore = "needs the lab"]
fn cargo_installs_from_the_packaged_crates() {
    let root = TempDir::new().unwrap();
    let mut package = cargo();
    package.args(["package", "--no-verify", "--allow-dirty", "--exclude-lockfile"]);
    package.args(own_packages());
    capture(package.arg("--target-dir").arg(root.path())).unwrap();

    let unpacked = |name: &str| root.path().join(format!("{name}-{}", env!("CARGO_PKG_VERSION")));
    let mut install = cargo();
    install.current_dir(&root).args(["install", "--path"]).arg(unpacked("vmm-passthrough"));
    for file in fs::read_dir(root.path().join("package")).unwrap().map(Result::unwrap) {
        let suffix = format!("-{}.crate", env!("CARGO_PKG_VERSION"));
        let Some(name) = file.file_name().to_str().unwrap().strip_suffix(&suffix).map(String::from)
        else {
            continue;
        };
        capture(Command::new("tar").arg("-xf").arg(file.path()).current_dir(&root)).unwrap();
        // In place of a registry.
        install.arg("--config").arg(format!("patch.crates-io.{name}.path={:?}", unpacked(&name)));
    }
    capture(installing_into(&mut install, root.path(), "install")).unwrap();
    check_installed(root.path());
}
