//! Gathers what is to be booted.

use super::{Format, Initramfs, Kernel, Payload, find_kernel};
use crate::devices::{Uart, power};
use crate::error::Result;
use crate::hardware::Hardware;
use crate::{Config, command};

/// Linux would call the lack of PCI fatal, and that line would pass for the cause of a later failure.
const WITHOUT_PCI: &str = "pci=off initcall_blacklist=pci_arch_init";

impl Payload {
    /// Does all that can be refused before a VM exists.
    pub fn prepare(
        config: &Config,
        hardware: &Hardware,
        notify: &mut dyn FnMut(&str),
    ) -> Result<Self> {
        let (kernel, whose) = match &config.kernel {
            Some(path) => (Kernel::open(path)?, None),
            None => find_kernel().map(|(kernel, whose)| (kernel, Some(whose)))?,
        };
        let command = config.command.as_ref().zip(hardware.copy_out.as_ref());
        let packed =
            command.map(|(command, copy_out)| command::pack(command, copy_out)).transpose()?;

        let mut arguments = vec![power::KERNEL_ARGUMENTS.to_owned(), WITHOUT_PCI.into()];
        let mut uarts = Vec::new();
        if hardware.has_console {
            arguments.push("console=ttyS0".into());
            uarts.push(Uart::CONSOLE);
        }
        if packed.is_some() {
            arguments.push(command::kernel_arguments());
            uarts.push(Uart::DOORBELL);
        }
        // Such a kernel takes the first word for its own name, and knows none of Linux's.
        if let Format::Multiboot = kernel.format {
            arguments = vec![kernel.path.to_string_lossy().replace(char::is_whitespace, "_")];
        }
        arguments.push(config.cmdline.clone());

        let payload = Self {
            kernel,
            initramfs: Initramfs::new(config.initramfs.as_deref(), packed)?,
            cmdline: arguments.join(" ").trim_end().to_owned(),
            cpus: hardware.cpus,
            uarts,
            virtio_devices: hardware.virtio_count().try_into().expect("the count has been checked"),
            memory_size: hardware.memory,
        };
        payload.check()?;
        whose.inspect(|whose| {
            notify(&format!("using {whose} kernel, {}", payload.kernel.path.display()))
        });
        Ok(payload)
    }
}
