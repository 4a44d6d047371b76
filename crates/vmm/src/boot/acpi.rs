//! The ACPI tables of a hardware-reduced machine: CPUs, an I/O APIC, serial ports, virtio devices,
//! power control and a generation ID.

use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use acpi_tables::{Aml, AmlSink, aml};
use agent::protocol::ACPI_OEM_ID as OEM_ID;
use devices::legacy::acpi_events::AcpiEvents;
use devices::legacy::power;
use devices::legacy::uart::ComPort;
use vm_device::bus::MmioRange;

use super::layout;

const TABLE_ID: [u8; 8] = *b"VMMPTVM ";
const REVISION: u32 = 1;

/// The devices that the guest must be told of.
#[derive(Default)]
pub struct Resources {
    pub com_ports: Vec<ComPort>,
    /// The registers and the IRQ of each virtio device.
    pub virtio: Vec<(MmioRange, u32)>,
}

/// All the tables, for [`layout::ACPI_TABLES`], with the RSDP first.
pub fn tables(cpus: u32, resources: &Resources) -> Vec<u8> {
    let mut bytes = vec![0; Rsdp::len()];
    let mut append = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        let address = layout::ACPI_TABLES + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };
    let dsdt = append(&dsdt(resources));
    let mut xsdt = XSDT::new(OEM_ID, TABLE_ID, REVISION);
    xsdt.add_entry(append(&fadt(dsdt)));
    xsdt.add_entry(append(&madt(cpus)));
    let xsdt = append(&xsdt);

    let mut rsdp = Vec::new();
    Rsdp::new(OEM_ID, xsdt).to_aml_bytes(&mut rsdp);
    bytes[..rsdp.len()].copy_from_slice(&rsdp);
    bytes
}

struct Encoded(Vec<u8>);

impl Aml for Encoded {
    fn to_aml_bytes(&self, sink: &mut dyn AmlSink) {
        sink.vec(&self.0);
    }
}

/// Gives the port of [`AcpiEvents`] the name `EVTS`.
fn events_register() -> Vec<u8> {
    let mut code = Vec::new();
    aml::OpRegion::new("EVTR".into(), aml::OpRegionSpace::SystemIO, &AcpiEvents::PORT, &aml::ONE)
        .to_aml_bytes(&mut code);
    aml::Field::new(
        "EVTR".into(),
        aml::FieldAccessType::Byte,
        aml::FieldLockRule::NoLock,
        aml::FieldUpdateRule::WriteAsZeroes,
        vec![aml::FieldEntry::Named(*b"EVTS", 8)],
    )
    .to_aml_bytes(&mut code);
    code
}

fn dsdt(resources: &Resources) -> Sdt {
    const HEADER_SIZE: u32 = 36;
    const WITH_64_BIT_INTEGERS: u8 = 2;
    /// Each kind of device gives this its own meaning.
    const DEVICE_EVENT: u8 = 0x80;

    let mut code = events_register();
    let mut add_device = |name: &str,
                          model: &dyn Aml,
                          instance: u32,
                          resources: Vec<&dyn Aml>,
                          more: &[&dyn Aml]| {
        let (model, instance) =
            (aml::Name::new("_HID".into(), model), aml::Name::new("_UID".into(), &instance));
        let resources = aml::Name::new("_CRS".into(), &aml::ResourceTemplate::new(resources));
        let children = [&[&model as &dyn Aml, &instance, &resources], more].concat();
        aml::Device::new(format!("_SB_.{name}").as_str().into(), children).to_aml_bytes(&mut code);
    };
    // A hardware-reduced machine has no legacy interrupts, so the guest must be told of each.
    let (consumer, edge_triggered, active_low, shared) = (true, true, false, false);
    let interrupt = |irq| aml::Interrupt::new(consumer, edge_triggered, active_low, shared, irq);
    for port in &resources.com_ports {
        let registers = aml::IO::new(port.base, port.base, 1, ComPort::REGISTERS);
        add_device(
            port.name,
            &aml::EISAName::new("PNP0501"),
            port.base.into(),
            vec![&registers, &interrupt(port.irq)],
            &[],
        );
    }
    for (index, &(range, irq)) in (0..).zip(&resources.virtio) {
        let [base, size] = [range.base().0, range.size()]
            .map(|value| value.try_into().expect("it is below 4 GiB"));
        let registers = aml::Memory32Fixed::new(true, base, size);
        add_device(
            &format!("VI{index:02}"),
            &"LNRO0005",
            index,
            vec![&registers, &interrupt(irq)],
            &[],
        );
    }
    let register = aml::Path::new("\\EVTS");
    add_device("PWRB", &aml::EISAName::new("PNP0C0C"), 0, Vec::new(), &[]);
    // Microsoft's "Virtual Machine Generation ID" has the address in two halves.
    let address = aml::Package::new(vec![&layout::GENERATION_ID, &aml::ZERO]);
    let (tell_the_vmm, give_address) =
        (aml::Store::new(&register, &aml::ONE), aml::Return::new(&address));
    let method = aml::Method::new("ADDR".into(), 0, false, vec![&tell_the_vmm, &give_address]);
    let compatible = aml::Name::new("_CID".into(), &"VM_Gen_Counter");
    add_device("VGEN", &"VMGENCTR", 0, Vec::new(), &[&compatible, &method]);

    let (pending, mut handler) = (aml::Local(0), Vec::new());
    aml::Store::new(&pending, &register).to_aml_bytes(&mut handler);
    for (event, device) in
        [(AcpiEvents::NEW_GENERATION, "\\_SB_.VGEN"), (AcpiEvents::POWER_BUTTON, "\\_SB_.PWRB")]
    {
        let (is_pending, device) =
            (aml::And::new(&aml::ZERO, &pending, &event), aml::Path::new(device));
        aml::If::new(&is_pending, vec![&aml::Notify::new(&device, &DEVICE_EVENT)])
            .to_aml_bytes(&mut handler);
    }
    let handler = Encoded(handler);
    let handler = aml::Method::new("_EVT".into(), 1, true, vec![&handler]);
    add_device("GED_", &"ACPI0013", 0, vec![&interrupt(AcpiEvents::IRQ)], &[&handler]);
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
