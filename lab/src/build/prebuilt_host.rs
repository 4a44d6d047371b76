//! A lab host on Debian's cloud kernel, for which at most KVM has to be compiled.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::cache;
use super::debian_kernel::DebianKernel;
use super::kernel_source::{KernelSource, Series};
use super::shim;
use super::step::{Step, capture};
use super::toolchain::Toolchain;

/// Arguments for Debian's kernel, as host or as guest. They spare it what the lab's own is built
/// without, and keep perf from reading its symbols, which takes longer than the demo's workloads.
pub const PREBUILT_ARGUMENTS: &str = "mitigations=off nmi_watchdog=0 nokaslr init_on_alloc=0 \
    lsm=none cryptomgr.notests sysctl.kernel.kptr_restrict=2 initcall_blacklist=trace_eval_init,\
    ftrace_check_for_weak_functions,jent_mod_init,crypto_kdf108_init,load_system_certificate_list";

const IRQ_BYPASS: &str = "virt/lib/irqbypass.ko";
const KVM: [&str; 2] = ["arch/x86/kvm/kvm.ko", "arch/x86/kvm/kvm-intel.ko"];

/// What KVM's Makefile would otherwise spend time on, to no use on the Intel machine.
const LEFT_OUT: [&str; 3] =
    ["CONFIG_KVM_AMD=", "CONFIG_DEBUG_INFO=", "CONFIG_DEBUG_INFO_BTF_MODULES="];

/// A folder for [`Config::distribution`](crate::Config::distribution) on the Intel machine, with
/// Debian's own KVM if `stock`, and otherwise with the shim. Its guests get the same kernel.
pub fn prebuilt_host(stock: bool) -> Result<PathBuf> {
    let (kernel, vmlinux) = (DebianKernel::fetch()?, prebuilt_vmlinux()?);
    let key = kernel.key().text(PREBUILT_ARGUMENTS);
    let (name, key) =
        if stock { ("stock-host", key) } else { ("shim-host", shim::with_sources(key)?) };
    cache::product(name, &key, |folder| {
        let modules = folder.join("root/lab/modules");
        kernel.copy_modules(&[IRQ_BYPASS], &modules)?;
        if stock {
            kernel.copy_modules(&KVM, &modules)?;
        } else {
            build_shim(&kernel, &modules)?;
        }
        // Linux searches all of a module's symbols for each of its functions, as it loads it.
        let mut strip = Toolchain::fetch()?.command("x86_64-linux-gnu-strip");
        strip.args(["--strip-unneeded", "--remove-section=.BTF"]);
        capture(strip.args(cache::children(&modules)?))?;
        fs::create_dir(folder.join("root/lab/run"))?;
        fs::hard_link(vmlinux, folder.join("root/lab/run/vmlinux"))?;
        fs::copy(kernel.vmlinuz(), folder.join("vmlinuz"))?;
        Ok(fs::write(folder.join("cmdline"), PREBUILT_ARGUMENTS)?)
    })
}

/// Puts Debian's kernel where the VMM looks when it is given none and the host's own will not do.
pub fn offer_kernel_to_vmm() -> Result<()> {
    cache::link("vmlinux", &prebuilt_vmlinux()?)?;
    cache::link("modules", &DebianKernel::fetch()?.tree.join("usr/lib/modules"))
}

/// The ELF file inside the bzImage, so that no guest has to decompress it in the emulator.
fn prebuilt_vmlinux() -> Result<PathBuf> {
    let kernel = DebianKernel::fetch()?;
    let folder = cache::product("cloud-vmlinux", &kernel.key(), |folder| {
        let bzimage = fs::read(kernel.vmlinuz())?;
        let packed = folder.join("vmlinux.zst");
        fs::write(&packed, payload(&bzimage).context("Debian's kernel is not a bzImage")?)?;
        let mut zstd = Toolchain::fetch()?.command("zstd");
        capture(zstd.args(["--decompress", "--rm"]).arg(packed)).map(drop)
    })?;
    Ok(folder.join("vmlinux"))
}

/// The compressed kernel, found as Linux's boot protocol describes.
fn payload(bzimage: &[u8]) -> Option<&[u8]> {
    const SETUP_SECTORS: usize = 0x1f1;
    const PAYLOAD_OFFSET: usize = 0x248;
    const PAYLOAD_LENGTH: usize = 0x24c;
    let field = |at: usize| Some(u32::from_le_bytes(*bzimage.get(at..)?.first_chunk()?) as usize);
    let start = (usize::from(*bzimage.get(SETUP_SECTORS)?) + 1) * 512 + field(PAYLOAD_OFFSET)?;
    // The last four bytes are the uncompressed size.
    bzimage.get(start..)?.get(..field(PAYLOAD_LENGTH)?.checked_sub(4)?)
}

fn build_shim(kernel: &DebianKernel, modules: &Path) -> Result<()> {
    let source = cache::product("kvm-source", &kernel.key(), |folder| {
        let files = ["Makefile", "arch/x86/kvm", "virt/kvm"].map(|path| format!("*/{path}"));
        let selection =
            ["--wildcards", "--no-wildcards-match-slash", &files[0], &files[1], &files[2]];
        KernelSource::fetch(Series::Linux6_12)?.unpack(folder, &selection)
    })?;
    let headers =
        cache::product("headers", &kernel.tree.key(), |folder| link_headers(kernel, folder))?;
    // It outlives the build, so that the next one compiles only what has changed.
    let objects = cache::product_folder("kvm-objects", &kernel.key())?;

    let step = Step::begin("Building KVM with the shim, for Debian's kernel");
    let mut make = shim::make_in(&Toolchain::fetch()?, &source, &headers, &objects);
    make.args(["CC=gcc", "DEB_BUILD_ARCH=amd64"]).args(LEFT_OUT).arg("modules");
    step.run(make)?;
    for module in KVM.map(Path::new) {
        fs::copy(objects.join(module), modules.join(module.file_name().unwrap_or_default()))?;
    }
    step.finish();
    Ok(())
}

/// Mirrors Debian's headers in a folder, but for their Makefile, which names a path in /usr/src.
fn link_headers(kernel: &DebianKernel, folder: &Path) -> Result<()> {
    let headers = kernel.tree.join(format!("usr/src/linux-headers-{}", kernel.release));
    for path in cache::children(&headers)? {
        let mirrored = folder.join(path.file_name().unwrap_or_default());
        if path.ends_with("Makefile") {
            let in_tree = kernel.tree.join("usr/src/");
            let text = fs::read_to_string(path)?;
            fs::write(mirrored, text.replace("/usr/src/", &in_tree.to_string_lossy()))?;
        } else {
            symlink(path, mirrored)?;
        }
    }
    Ok(())
}
