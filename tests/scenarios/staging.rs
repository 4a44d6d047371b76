//! The shim's Makefile keeps its build folder, which must still follow the sources.

use std::fs;

use lab::build::{Toolchain, capture, workspace};
use tempfile::TempDir;

#[test]
#[ignore = "needs the lab"]
fn staging_follows_a_source_that_changes_or_is_removed() {
    let folder = TempDir::new().unwrap();
    let path = |name: &str| folder.path().join(name);
    let write = |name: &str, text: &str| {
        fs::create_dir_all(path(name).parent().unwrap()).unwrap();
        fs::write(path(name), text).unwrap();
    };
    write("linux/Makefile", "VERSION = 6\nPATCHLEVEL = 12\n");
    for name in [
        "linux/virt/kvm/kvm_main.c",
        "linux/arch/x86/kvm/x86.c",
        "patches/6.12/kvm-hooks.patch",
        "uapi/kvm_vpmu.h",
        "src/changed.h",
        "src/removed.h",
    ] {
        write(name, "");
    }
    let stage = || {
        let mut make = Toolchain::fetch().unwrap().command("make");
        capture(make.current_dir(&folder).args(["stage", "KSRC=linux"])).unwrap();
        ["changed.h", "removed.h"]
            .map(|name| fs::read_to_string(path("build/arch/x86/kvm").join(name)).ok())
    };
    fs::copy(workspace().join("kernel-shim/Makefile"), path("Makefile")).unwrap();

    assert_eq!(stage(), [Some("".into()), Some("".into())]);
    write("src/changed.h", "new");
    assert_eq!(stage(), [Some("new".into()), Some("".into())]);
    fs::remove_file(path("src/removed.h")).unwrap();
    assert_eq!(stage(), [Some("new".into()), None]);
}
