//! The lab host's root file system.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{self, Path};

use anyhow::{Context, Result, ensure};
use guest_image::Image;

use crate::Config;
use crate::build::{self, HostPrograms, Software};
use crate::host_kernel::HostKernel;

/// The host holds the archive and its unpacked files at once, and must leave room for guests.
const MAX_SIZE: u64 = 512 << 20;
pub const RUN_FOLDER: &str = "/lab/run";
pub const GUEST_KERNEL: &str = "vmlinux";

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
pub fn write(mut image: Image, config: &Config, kernel: &HostKernel, output: &Path) -> Result<u64> {
    let scripts = build::workspace().join("lab/host");
    let script = |name: &str| std::fs::read(scripts.join(name));
    image.add_bytes("/init".as_ref(), script("init")?, 0o755);
    for name in ["load-kvm", "unthrottle-perf"] {
        image.add_bytes(&Path::new("/lab/bin").join(name), script(name)?, 0o755);
    }
    image.add_folder("/tmp".as_ref(), 0o1777);
    // Copied scripts bring this machine's /bin along, be it a link or a folder.
    let bin = image.add_host_path("/bin".as_ref())?;
    image.add_tree_at(&build::busybox()?, &bin.join("busybox"))?;
    for software in [Software::Perf].iter().chain(&config.software) {
        image.add_tree_at(&software.overlay()?, "/".as_ref())?;
    }
    let programs = HostPrograms::build()?;
    image.add_tree_at(&programs.vmm, "/lab/bin/vmm-passthrough".as_ref())?;
    image.add_tree_at(&programs.agent, "/lab/bin/lab-agent".as_ref())?;
    kernel.add_files(&mut image, config)?;
    // The cache's folders have the user's umask, and scenarios run programs as another user.
    for folder in ["/", "/lab", RUN_FOLDER, "/usr", "/usr/bin", "/usr/lib", "/usr/lib/lab"] {
        image.add_folder(folder.as_ref(), 0o755);
    }
    // Linux parses a hexadecimal letter and a digit in different numbers of ticks, and the times of
    // the folders above a copied library change by themselves.
    if config.like_hardware.is_some() {
        image.clear_times();
    }

    let mut file = BufWriter::new(File::create(output)?);
    image.write_to(&mut file)?;
    file.flush()?;
    Ok(image.archive_size())
}
