//! What is in memory when the first vCPU starts.

use agent::protocol::AGENT_PATH;
use devices::legacy::power;
use guest_image::Image;
use linux_loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::configurator::linux::LinuxBootConfigurator;
use linux_loader::configurator::{BootConfigurator, BootParams};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vmm_error::{Context, Error, Remedy, Result};

use super::acpi::{self, Resources};
use super::entry::{self, Entry};
use super::find_kernel::kernel_for;
use super::initramfs::Initramfs;
use super::kernel::{Format, Kernel};
use super::{layout, multiboot};
use crate::config::{LossyPath, Serial, VmConfig};

/// Linux would call the lack of PCI fatal, and that line would pass for the cause of a later failure.
const WITHOUT_PCI: &str = "pci=off initcall_blacklist=pci_arch_init";

/// Linux 6.12 can start init while a worker has yet to close the archive's last files, and then
/// panics as init is busy. With this, the rest of the boot lies between the two.
const UNPACK_EARLY: &str = "initramfs_async=0";

const MIB: u64 = 1 << 20;
/// Linux's `COMMAND_LINE_SIZE`, less the terminating NUL.
const MAX_CMDLINE: usize = 2047;
/// What Linux allocates for itself on the way to init: this much, and more for each CPU.
const WORKING_MEMORY: u64 = 24 * MIB;
const WORKING_MEMORY_PER_CPU: u64 = MIB;

pub struct Payload<'a> {
    kernel: Kernel,
    initramfs: Initramfs<'a>,
    cmdline: String,
    cpus: u32,
    memory_size: u64,
}

impl<'a> Payload<'a> {
    /// Does all that can be refused before a VM exists. It leaves the absolute paths of the kernel
    /// and the initramfs in `config`, so that a restored VM can boot from them in any folder.
    pub fn prepare(
        config: &mut VmConfig,
        files: Option<&'a Image>,
        hypervisors_arguments: Option<&str>,
        notify: &mut dyn FnMut(&str),
    ) -> Result<Self> {
        let (kernel, notice) = kernel_for(config)?;
        let initramfs = config.payload.initramfs.as_ref().map(|path| path.0.as_path());

        let mut arguments = vec![power::KERNEL_ARGUMENTS.to_owned(), WITHOUT_PCI.into()];
        arguments.extend(hypervisors_arguments.map(Into::into));
        arguments.extend((config.serial != Serial::Off).then(|| "console=ttyS0".into()));
        // Printing the boot log would cost a command an exit for every byte.
        arguments.extend(files.map(|_| format!("quiet {UNPACK_EARLY} rdinit={AGENT_PATH}")));
        // A Multiboot kernel takes the first word for its own name, and knows none of Linux's.
        if let Format::Multiboot = kernel.format {
            arguments = vec![kernel.path.to_string_lossy().replace(char::is_whitespace, "_")];
        }
        arguments.push(config.payload.cmdline.clone());

        let payload = Self {
            kernel,
            initramfs: Initramfs::new(initramfs, files).in_field("payload.initramfs")?,
            cmdline: arguments.join(" ").trim_end().to_owned(),
            cpus: config.cpus.boot_vcpus,
            memory_size: config.memory.size,
        };
        payload.check()?;
        notice.as_deref().map(notify);
        config.payload.initramfs = initramfs.map(LossyPath::absolute);
        config.payload.kernel = Some(LossyPath::absolute(&payload.kernel.path));
        Ok(payload)
    }

    /// Refuses what cannot boot. A kernel that runs out of memory early hangs without a word.
    fn check(&self) -> Result<()> {
        if self.cmdline.len() > MAX_CMDLINE || self.cmdline.contains('\0') {
            return Err(Error::new(format!(
                "the kernel's command line takes {} bytes with the VMM's own arguments, and holds {MAX_CMDLINE} and no NUL",
                self.cmdline.len()
            ))
            .try_this("a shorter --cmdline").in_field("payload.cmdline"));
        }

        let loaded = self.kernel.end.saturating_add(self.initramfs.size().next_multiple_of(MIB));
        if loaded > layout::DEVICE_GAP {
            return Err(Error::new(format!(
                "the kernel and the initramfs take {} MiB, and must fit in the first 3 GiB",
                loaded / MIB
            ))
            .try_this("copy less into the guest")
            .in_field("payload.initramfs"));
        }
        // The files are unpacked while the archive is still there, into a tmpfs that may have
        // half of the memory that is free at that time.
        let unpacked = self.initramfs.unpacked_size();
        let needed =
            loaded + 2 * unpacked + WORKING_MEMORY + u64::from(self.cpus) * WORKING_MEMORY_PER_CPU;
        if self.memory_size < needed {
            let needed = needed.div_ceil(MIB);
            return Err(Error::new(format!(
                "too little memory: the guest has {} MiB, and needs {needed} MiB to boot with this kernel and these files",
                self.memory_size / MIB
            ))
            .try_this(format!("--memory size={}M", (needed + 64).next_multiple_of(64))).in_field("memory.size"));
        }
        Ok(())
    }

    /// Fills memory, and returns the kernel's entry point.
    pub fn load(mut self, memory: &GuestMemoryMmap, resources: &Resources) -> Result<Entry> {
        self.kernel.load(memory).in_field("payload.kernel")?;
        let initramfs_start =
            (self.memory_size.min(layout::DEVICE_GAP) - self.initramfs.size()) / MIB * MIB;
        self.initramfs.load(memory, initramfs_start)?;

        // Guest memory starts out zeroed, which terminates the string.
        memory
            .write_slice(self.cmdline.as_bytes(), GuestAddress(layout::CMDLINE))
            .cannot("store the command line")?;
        let tables = acpi::tables(self.cpus, resources);
        memory
            .write_slice(&tables, GuestAddress(layout::ACPI_TABLES))
            .cannot("store the ACPI tables")?;
        if let Format::Multiboot = self.kernel.format {
            let module = initramfs_start..initramfs_start + self.initramfs.size();
            multiboot::write_information(memory, self.memory_size, module)
                .cannot("store the Multiboot information")?;
            return Ok(Entry::Multiboot(self.kernel.entry));
        }
        entry::write_tables(memory).cannot("store the boot page tables")?;
        let zero_page =
            BootParams::new(&self.zero_page(initramfs_start), GuestAddress(layout::ZERO_PAGE));
        LinuxBootConfigurator::write_bootparams(&zero_page, memory)
            .cannot("store the boot parameters")?;
        Ok(Entry::LongMode(self.kernel.entry))
    }

    fn zero_page(&self, initramfs_start: u64) -> boot_params {
        const UNREGISTERED_LOADER: u8 = 0xff;
        const E820_RAM: u32 = 1;
        let below_4_gib =
            |value: u64| u32::try_from(value).expect("`check` keeps it below the device gap");

        let mut params = boot_params {
            hdr: if let Format::BzImage(header) = self.kernel.format {
                header
            } else {
                Default::default()
            },
            acpi_rsdp_addr: layout::ACPI_TABLES,
            ..Default::default()
        };
        params.hdr.type_of_loader = UNREGISTERED_LOADER;
        params.hdr.cmd_line_ptr = below_4_gib(layout::CMDLINE);
        if self.initramfs.size() > 0 {
            params.hdr.ramdisk_image = below_4_gib(initramfs_start);
            params.hdr.ramdisk_size = below_4_gib(self.initramfs.size());
        }

        let above_firmware = layout::ram_ranges(self.memory_size)
            .into_iter()
            .map(|(start, len)| start.0.max(layout::KERNEL)..start.0 + len);
        for range in std::iter::once(0..layout::FIRMWARE).chain(above_firmware) {
            params.e820_table[usize::from(params.e820_entries)] = boot_e820_entry {
                addr: range.start,
                size: range.end - range.start,
                r#type: E820_RAM,
            };
            params.e820_entries += 1;
        }
        params
    }
}
