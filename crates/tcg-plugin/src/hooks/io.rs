//! Sends the guest's accesses to devices to the VMM. In QEMU nothing is at those addresses, so a
//! write may go on to its end, and a read is cut short.

use super::counting::end_block;
use super::site::Site;
use crate::decode::{Destination, Instruction};
use crate::protocol::{Access, MMIO, RTC_PORTS, Request};
use crate::vcpu::{Jump, Plugin, Register, Vcpu};

struct PortAccess {
    is_out: bool,
    size: u8,
    port: u16,
}

impl PortAccess {
    fn at(vcpu: &mut Vcpu, site: Site) -> Option<Self> {
        let Instruction::Port { is_out, size, port } = site.instruction() else { return None };
        let in_dx = |vcpu: &mut Vcpu| (vcpu.read(Register::Rdx) & 0xffff).try_into().ok();
        let port = port.map(u16::from).or_else(|| in_dx(vcpu))?;
        (!RTC_PORTS.contains(&port)).then_some(Self { is_out, size, port })
    }

    fn serve(self, vcpu: &mut Vcpu, site: Site) -> Jump {
        let access = Access { is_port: true, address: self.port.into(), size: self.size.into() };
        if self.is_out {
            let value = vcpu.read(Register::Rax);
            vcpu.ask(Request::Write(access, value));
            return None;
        }
        vcpu.deliver(Destination::accumulator(self.size), vcpu.ask(Request::Read(access)));
        Some(end_block(vcpu, site))
    }
}

pub fn before_port(vcpu: &mut Vcpu, site: Site) -> Jump {
    // The VMM answers only once every vCPU has started, and waiting for it here could hold one up.
    if !Plugin::get().has_all_vcpus() {
        return Some(site.next_address(vcpu) - site.length());
    }
    vcpu.state.tss_reads = 0;
    let io_privilege_level = vcpu.read(Register::Eflags) >> 12 & 3;
    (vcpu.privilege_level() <= io_privilege_level).then_some(())?;
    PortAccess::at(vcpu, site)?.serve(vcpu, site)
}

/// Code with less privilege needs the TSS's permission. QEMU does not show a plugin where the TSS is,
/// but it reads the bitmap's offset there, and then the 16 bits around the port's.
pub fn after_tss_read(vcpu: &mut Vcpu, site: Site, word: u64) -> Jump {
    vcpu.state.tss_reads += 1;
    (vcpu.state.tss_reads == 2).then_some(())?;
    let access = PortAccess::at(vcpu, site)?;
    let denied = word >> (access.port % 8) & ((1 << access.size) - 1);
    (denied == 0).then_some(())?;
    access.serve(vcpu, site)
}

/// The address may also be that of one of QEMU's own devices.
pub fn after_mmio(vcpu: &mut Vcpu, site: Site, address: u64, size: usize, value: u64) -> Jump {
    let next = end_block(vcpu, site);
    let access = MMIO.contains(&address).then_some(Access { is_port: false, address, size })?;
    let Instruction::Load(destination) = site.instruction() else {
        vcpu.ask(Request::Write(access, value));
        return None;
    };
    vcpu.deliver(destination, vcpu.ask(Request::Read(access)));
    Some(next)
}
