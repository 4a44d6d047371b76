//! The lab host's root file system.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{self, Path};

use anyhow::{Context, Result, ensure};
use guest_image::Image;

use crate::build::{self, GUEST_MODULE, Kernel, Lending, Programs};
use crate::{Config, Vendor};

/// The host holds the archive and its unpacked files at once, and must leave room for guests.
const MAX_SIZE: u64 = 512 << 20;
const RUN_FOLDER: &str = "/lab/run";
const GUEST_KERNEL: &str = "vmlinux";

/// One CPU has to be CPU 0, whose LINT1 Linux leaves unmasked, hence the waiver.
const PERMIT_EVERY_MODE: &str = "vpmu_max_mode=trusted vpmu_ignore_lint1=1";

/// Adds the user's files. It is apart from the rest so that a wrong path is found before any build.
pub fn with_copied_files(config: &Config) -> Result<Image> {
    let mut image = Image::default();
    let mut names = BTreeSet::from([OsStr::new(GUEST_KERNEL).to_owned()]);
    for source in &config.copy {
        let absolute = path::absolute(source).with_context(|| format!("cannot copy {source:?}"))?;
        let name = absolute
            .file_name()
            .with_context(|| format!("cannot copy {source:?}: give the folder by name"))?;
        ensure!(
            names.insert(name.to_owned()),
            "cannot copy {source:?}: the lab's folder has a {name:?} already; rename it"
        );
        image.add_tree_at(source, &Path::new(RUN_FOLDER).join(name))?;
    }
    let size = image.archive_size();
    ensure!(
        size <= MAX_SIZE,
        "the copied files take {} MiB, and the lab holds {} MiB: copy fewer",
        size >> 20,
        MAX_SIZE >> 20
    );
    Ok(image)
}

/// Completes the image and writes it out. Returns its size.
pub fn write(
    mut image: Image,
    config: &Config,
    kernel: &Kernel,
    programs: &Programs,
    output: &Path,
) -> Result<u64> {
    let scripts = build::workspace().join("crates/lab/host");
    let script = |name: &str| std::fs::read(scripts.join(name));
    image.add_bytes("/init".as_ref(), script("init")?, 0o755);
    for name in ["load-kvm", "unthrottle-perf"] {
        image.add_bytes(&Path::new("/lab/bin").join(name), script(name)?, 0o755);
    }
    image.add_folder("/tmp".as_ref(), 0o1777);
    image.add_program("/bin/busybox".as_ref())?;
    image.add_program("/usr/bin/perf".as_ref())?;
    image.add_tree_at(&programs.vmm, "/lab/bin/vmm-passthrough".as_ref())?;
    image.add_tree_at(&programs.agent, "/lab/bin/lab-agent".as_ref())?;
    let guest = Kernel::build()?;
    image
        .add_tree_at(&guest.vmlinux(Lending::Without), &Path::new(RUN_FOLDER).join(GUEST_KERNEL))?;
    match &config.distribution {
        Some(folder) => image.add_tree_at(&folder.join("root"), "/".as_ref())?,
        None => {
            let hosts_own = format!("/boot/vmlinuz-{}", kernel.release()?);
            image.add_tree_at(&guest.bzimage(Lending::Without), hosts_own.as_ref())?;
            add_modules(&mut image, config, kernel)?;
        }
    }

    let mut file = BufWriter::new(File::create(output)?);
    image.write_to(&mut file)?;
    file.flush()?;
    Ok(image.archive_size())
}

fn add_modules(image: &mut Image, config: &Config, kernel: &Kernel) -> Result<()> {
    image.add_tree_at(&kernel.stock_modules(), "/lab/modules".as_ref())?;
    if !config.stock {
        image.add_tree_at(&build::shim_modules(kernel)?, "/lab/modules".as_ref())?;
        // Guests run the plain kernel, even on a checked host.
        let for_guests = build::shim_modules(&Kernel::build()?)?.join(GUEST_MODULE);
        image.add_tree_at(&for_guests, &Path::new("/lab/modules").join(GUEST_MODULE))?;
    }
    let parameters =
        if config.vendor == Vendor::Intel && !config.stock { PERMIT_EVERY_MODE } else { "" };
    image.add_bytes("/lab/modules/parameters".as_ref(), parameters.into(), 0o644);
    Ok(())
}
