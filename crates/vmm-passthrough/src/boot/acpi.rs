//! The ACPI tables of a hardware-reduced machine: CPUs, an I/O APIC, serial ports, virtio devices and
//! power control.

use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use acpi_tables::{Aml, aml};

use super::layout;
use crate::devices::virtio::Place;
use crate::devices::{Uart, power};
use crate::error::{Error, Result};

const OEM_ID: [u8; 6] = *b"VMMPT ";
const TABLE_ID: [u8; 8] = *b"VMMPTVM ";
const REVISION: u32 = 1;

/// For code that runs in a guest and uses this VMM's ports, which could be anything elsewhere.
pub fn check_that_this_is_our_guest(action: &str) -> Result<()> {
    const OEM_ID_OFFSET: usize = 10;
    let table = std::fs::read("/sys/firmware/acpi/tables/FACP").unwrap_or_default();
    if table.get(OEM_ID_OFFSET..).is_some_and(|rest| rest.starts_with(&OEM_ID)) {
        return Ok(());
    }
    Err(Error::new(format!("cannot {action}: no ACPI table of this VMM's can be read here"))
        .try_this("run it as root, inside a guest of vmm-passthrough"))
}

/// All the tables, for [`layout::ACPI_TABLES`], with the RSDP first.
pub fn tables(cpus: u32, uarts: &[Uart], virtio_devices: u32) -> Vec<u8> {
    let mut bytes = vec![0; Rsdp::len()];
    let mut append = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        let address = layout::ACPI_TABLES + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };
    let dsdt = append(&dsdt(uarts, virtio_devices));
    let mut xsdt = XSDT::new(OEM_ID, TABLE_ID, REVISION);
    xsdt.add_entry(append(&fadt(dsdt)));
    xsdt.add_entry(append(&madt(cpus)));
    let xsdt = append(&xsdt);

    let mut rsdp = Vec::new();
    Rsdp::new(OEM_ID, xsdt).to_aml_bytes(&mut rsdp);
    bytes[..rsdp.len()].copy_from_slice(&rsdp);
    bytes
}

fn dsdt(uarts: &[Uart], virtio_devices: u32) -> Sdt {
    const HEADER_SIZE: u32 = 36;
    const WITH_64_BIT_INTEGERS: u8 = 2;

    let mut code = Vec::new();
    // A hardware-reduced machine has no legacy interrupts, so the guest must be told of each.
    let mut add_device =
        |name: &str, model: &dyn Aml, instance: u32, window: &dyn Aml, irq: u32| {
            let (consumer, edge_triggered, active_low, shared) = (true, true, false, false);
            let interrupt = aml::Interrupt::new(consumer, edge_triggered, active_low, shared, irq);
            let model = aml::Name::new("_HID".into(), model);
            let instance = aml::Name::new("_UID".into(), &instance);
            let resources = aml::Name::new(
                "_CRS".into(),
                &aml::ResourceTemplate::new(vec![window, &interrupt]),
            );
            aml::Device::new(
                format!("_SB_.{name}").as_str().into(),
                vec![&model, &instance, &resources],
            )
            .to_aml_bytes(&mut code);
        };
    for uart in uarts {
        let ports = aml::IO::new(uart.port, uart.port, 1, Uart::PORTS);
        add_device(uart.name, &aml::EISAName::new("PNP0501"), uart.port.into(), &ports, uart.irq);
    }
    for place in (0..virtio_devices).map(Place) {
        let registers = aml::Memory32Fixed::new(true, place.address(), Place::SIZE);
        add_device(&format!("VI{:02}", place.0), &"LNRO0005", place.0, &registers, place.irq());
    }
    aml::Name::new("_S5_".into(), &aml::Package::new(vec![&power::SLEEP_TYPE_OFF]))
        .to_aml_bytes(&mut code);

    let mut table =
        Sdt::new(*b"DSDT", HEADER_SIZE, WITH_64_BIT_INTEGERS, OEM_ID, TABLE_ID, REVISION);
    table.append_slice(&code);
    table
}

fn fadt(dsdt: u64) -> impl Aml {
    // The 8042's flag stays clear, so the guest does not wait for a keyboard either.
    const NO_VGA_AND_NO_CMOS_CLOCK: u16 = 1 << 2 | 1 << 5;
    let port =
        |number: u16| GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, number.into());

    let mut fadt = FADTBuilder::new(OEM_ID, TABLE_ID, REVISION)
        .dsdt_64(dsdt)
        .flag(Flags::HwReducedAcpi)
        .flag(Flags::ResetRegSup);
    fadt.iapc_boot_arch = NO_VGA_AND_NO_CMOS_CLOCK.into();
    fadt.sleep_control_reg = port(power::ACPI_PORT);
    fadt.sleep_status_reg = port(power::ACPI_PORT);
    fadt.reset_reg = port(power::ACPI_PORT);
    fadt.reset_value = power::ACPI_RESET;
    fadt.finalize()
}

fn madt(cpus: u32) -> MADT {
    let mut madt = MADT::new(
        OEM_ID,
        TABLE_ID,
        REVISION,
        LocalInterruptController::Address(layout::LOCAL_APIC),
    );
    for id in (0..=u8::MAX).take(cpus as usize) {
        madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled));
    }
    madt.add_structure(IoApic::new(0, layout::IO_APIC, 0));
    madt
}
