//! The kernel that a lab host boots, and the files that go with it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use guest_image::Image;
use memchr::memmem;

use crate::build::{self, GUEST_MODULE, Kernel, Lending};
use crate::root_image::{GUEST_KERNEL, RUN_FOLDER};
use crate::{Config, Vendor};

/// One CPU has to be CPU 0, whose LINT1 Linux leaves unmasked, hence the waiver.
const PERMIT_EVERY_MODE: &str = "vpmu_max_mode=trusted vpmu_ignore_lint1=1";

pub enum HostKernel {
    /// Built from `host/kernel.config`.
    Own(Box<Kernel>),
    /// The folder that [`Config::distribution`] names.
    Distribution(PathBuf),
}

impl HostKernel {
    /// Builds the lab's own kernel if it is wanted and the cache lacks it.
    pub fn of(config: &Config) -> Result<Self> {
        Ok(match &config.distribution {
            Some(folder) => Self::Distribution(folder.clone()),
            None if config.checked => Self::Own(Kernel::build_checked(config.linux)?.into()),
            None => Self::Own(Kernel::build(config.linux)?.into()),
        })
    }

    /// The file that the emulator boots.
    pub fn image(&self, config: &Config) -> PathBuf {
        match (self, config.vendor) {
            (Self::Own(kernel), Vendor::Intel | Vendor::Zen) => kernel.bzimage(config.lending()),
            (Self::Own(kernel), Vendor::Amd) => kernel.vmlinux(config.lending()),
            (Self::Distribution(folder), _) => folder.join("vmlinuz"),
        }
    }

    /// The arguments that this kernel needs, beyond the emulator's.
    pub fn arguments(&self, config: &Config) -> Result<String> {
        let is_like_hardware = config.like_hardware.is_some();
        Ok(match self {
            // In exclusive mode, and with upstream's vPMU, the watchdog would keep the PMU from guests.
            Self::Own(_) => format!(
                "nmi_watchdog={} mitigations={}",
                u8::from(is_like_hardware && config.shares_pmu()),
                if is_like_hardware { "auto" } else { "off" }
            ),
            Self::Distribution(folder) => fs::read_to_string(folder.join("cmdline"))?.trim().into(),
        })
    }

    pub fn add_files(&self, image: &mut Image, config: &Config) -> Result<()> {
        match self {
            Self::Own(kernel) => add_own_files(image, config, kernel)?,
            Self::Distribution(folder) => image.add_tree_at(&folder.join("root"), "/".as_ref())?,
        }
        let has_shim = config.vendor.is_bochs() && !config.stock;
        let parameters = [
            (has_shim, PERMIT_EVERY_MODE),
            (config.has_upstream_pmu(), "enable_mediated_pmu=1"),
            (!config.apicv, "enable_apicv=0"),
        ]
        .map(|(applies, parameters)| if applies { parameters } else { "" })
        .join(" ");
        image.add_bytes("/lab/kvm-parameters".as_ref(), parameters.into(), 0o644);
        Ok(())
    }
}

/// Blanks the end of the kernel's built-in command line, so that guests need no option to boot as a
/// distribution does, and the lab needs no second kernel.
fn with_mitigations(mut vmlinux: Vec<u8>) -> Vec<u8> {
    const ARGUMENT: &[u8] = b" mitigations=off\0";
    for start in memmem::find_iter(&vmlinux, ARGUMENT).collect::<Vec<_>>() {
        vmlinux[start] = 0;
    }
    vmlinux
}

fn add_own_files(image: &mut Image, config: &Config, kernel: &Kernel) -> Result<()> {
    // Guests run the plain kernel, even on a checked host.
    let guest = Kernel::build(config.guest_linux)?;
    let in_run_folder = Path::new(RUN_FOLDER).join(GUEST_KERNEL);
    let vmlinux = guest.vmlinux(Lending::Without);
    if config.like_hardware.is_some() {
        image.add_bytes(&in_run_folder, with_mitigations(fs::read(vmlinux)?), 0o755);
    } else {
        image.add_tree_at(&vmlinux, &in_run_folder)?;
    }
    let hosts_own = format!("/boot/vmlinuz-{}", kernel.release()?);
    image.add_tree_at(&guest.bzimage(Lending::Without), hosts_own.as_ref())?;

    let modules = Path::new("/lab/modules");
    image.add_tree_at(&kernel.stock_modules(), modules)?;
    if !config.stock {
        image.add_tree_at(&build::shim_modules(kernel)?, modules)?;
        let for_guests = build::shim_modules(&guest)?.join(GUEST_MODULE);
        image.add_tree_at(&for_guests, &modules.join(GUEST_MODULE))?;
    }
    Ok(())
}
