//! Linux from Debian's source package, which serves as the lab's host and as its guest.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::cache::{self, Key};
use super::packages::{KERNEL_SOURCE, installed_version};
use super::step::{Step, capture, parallel_make};

const CONFIG: &str = include_str!("../../host/kernel.config");
const LINES_IN_A_FULL_BUILD: u64 = 1500;
const MODULES: [&str; 4] = [
    "virt/lib/irqbypass.ko",
    "arch/x86/kvm/kvm.ko",
    "arch/x86/kvm/kvm-intel.ko",
    "arch/x86/kvm/kvm-amd.ko",
];

/// A built kernel.
pub struct Kernel {
    product: PathBuf,
    pub(super) tree: Tree,
}

/// The unpacked source and its object files, which outlive a build so that the next one is short.
pub(super) struct Tree {
    pub folder: PathBuf,
    pub key: Key,
}

impl Kernel {
    /// Builds the kernel, unless the cache has it.
    pub fn build() -> Result<Self> {
        let version = installed_version(KERNEL_SOURCE)
            .with_context(|| format!("{KERNEL_SOURCE} is not installed"))?;
        let tree = Tree {
            folder: cache::cache_folder()?.join(format!("linux-{version}")),
            key: Key::default().text(version).text(CONFIG),
        };
        let product = cache::product("kernel", &tree.key, |product| {
            tree.bring_up_to_date()?;
            tree.copy_products(product)
        })?;
        Ok(Self { product, tree })
    }

    /// The kernel as an ELF file.
    pub fn vmlinux(&self) -> PathBuf {
        self.product.join("vmlinux")
    }

    /// The kernel as a bzImage.
    pub fn bzimage(&self) -> PathBuf {
        self.product.join("bzImage")
    }

    /// The folder of its modules, with KVM as Debian ships it.
    pub fn stock_modules(&self) -> PathBuf {
        self.product.join("modules")
    }

    /// What `uname -r` prints under it.
    pub fn release(&self) -> Result<String> {
        Ok(fs::read_to_string(self.product.join("release"))?.trim().to_owned())
    }

    /// Puts the kernel where the VMM looks when it is given none and the host's own will not do.
    pub fn offer_to_vmm(&self) -> Result<()> {
        let _lock = cache::lock()?;
        let link = cache::cache_folder()?.join("vmlinux");
        if link.is_symlink() {
            fs::remove_file(&link)?;
        }
        Ok(symlink(self.vmlinux(), link)?)
    }
}

impl Tree {
    pub fn source(&self) -> PathBuf {
        self.folder.join("source")
    }

    pub fn objects(&self) -> PathBuf {
        self.folder.join("build")
    }

    /// Makes the object files match this kernel's key. The caller holds the cache's lock.
    pub fn bring_up_to_date(&self) -> Result<()> {
        let stamp = self.folder.join("built");
        if fs::read_to_string(&stamp).is_ok_and(|built| built == self.key.digest()) {
            return Ok(());
        }
        if !self.source().exists() {
            cache::fill_atomically(&self.source(), unpack_source)?;
        }
        fs::write(&stamp, "")?;

        let step = Step::begin("Building Linux for the lab").expecting_lines(LINES_IN_A_FULL_BUILD);
        step.run(self.make(&["tinyconfig"]))?;
        // Later lines win.
        File::options()
            .append(true)
            .open(self.objects().join(".config"))?
            .write_all(CONFIG.as_bytes())?;
        step.run(self.make(&["olddefconfig"]))?;
        step.run(self.make(&["bzImage", "modules"]))?;
        step.finish();
        Ok(fs::write(stamp, self.key.digest())?)
    }

    fn make(&self, targets: &[&str]) -> Command {
        let mut make = parallel_make(&self.source());
        make.arg(format!("O={}", self.objects().display())).args(targets);
        make.env("KBUILD_BUILD_USER", "lab").env("KBUILD_BUILD_HOST", "lab");
        make
    }

    fn copy_products(&self, product: &Path) -> Result<()> {
        let objects = self.objects();
        fs::copy(objects.join("vmlinux"), product.join("vmlinux"))?;
        fs::copy(objects.join("arch/x86/boot/bzImage"), product.join("bzImage"))?;
        fs::copy(objects.join("include/config/kernel.release"), product.join("release"))?;
        fs::create_dir(product.join("modules"))?;
        capture(
            Command::new("cp")
                .args(MODULES.map(|module| objects.join(module)))
                .arg(product.join("modules")),
        )
        .map(drop)
    }
}

fn unpack_source(destination: &Path) -> Result<()> {
    let step = Step::begin("Unpacking Linux's source");
    let mut tar = Command::new("tar");
    tar.arg("-xf")
        .arg(format!("/usr/src/{KERNEL_SOURCE}.tar.xz"))
        .arg("--strip-components=1")
        .arg("-C")
        .arg(destination);
    // A third of the tree, and no part of any build without that driver.
    tar.arg("--exclude=*/drivers/gpu/drm/amd/include");
    step.run(tar)?;
    step.finish();
    Ok(())
}
