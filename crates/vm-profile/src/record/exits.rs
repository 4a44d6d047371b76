//! KVM's tracepoint for VM exits. Its layout and its names for the reasons are read from tracefs.

use std::{fs, io};

use crate::format::ExitReason;

const TRACEFS: [&str; 2] = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"];
const VMX: u32 = 1;
const SVM: u32 = 2;

#[derive(Clone, Debug)]
pub struct ExitTracepoint {
    pub(super) id: u64,
    /// Those of the reason, the guest's RIP and the ISA.
    offsets: [usize; 3],
    pub names: Vec<(ExitReason, String)>,
}

impl ExitTracepoint {
    /// A prime, so as not to keep in step with a guest's loop. Recording every exit would cost a good
    /// part of what the exit does.
    pub const PERIOD: u64 = 61;

    pub fn find() -> io::Result<Self> {
        let read = |root| fs::read_to_string(format!("{root}/events/kvm/kvm_exit/format"));
        let format = read(TRACEFS[0]).or_else(|error| read(TRACEFS[1]).map_err(|_| error))?;
        Self::parse(&format).ok_or_else(|| io::Error::other("its format is not known"))
    }

    fn parse(format: &str) -> Option<Self> {
        let after = |marker: &str| {
            let (_, rest) = format.split_once(marker)?;
            rest.split(|letter: char| !letter.is_ascii_digit()).next()?.parse::<usize>().ok()
        };
        let offset = |field| after(&format!(" {field};\toffset:"));
        // The format prints a reason through one table for each ISA, of entries like `{ 0x40 + 1, "DB" }`.
        // In Linux 7 SVM's is a `__print_symbolic_u64`.
        let tables = [VMX, SVM].into_iter().zip(format.split("__print_symbolic").skip(1));
        let names = tables.flat_map(|(isa, table)| {
            let entries = table.split("})").next().unwrap_or_default().split('{').skip(1);
            entries.filter_map(move |entry| {
                let (sum, name) = entry.split_once(", \"")?;
                let term = |term: &str| match term.trim().strip_prefix("0x") {
                    Some(digits) => u32::from_str_radix(digits, 16).ok(),
                    None => term.trim().parse().ok(),
                };
                let code =
                    sum.split('+').map(term).try_fold(0_u32, |sum, term| sum.checked_add(term?))?;
                Some((ExitReason { isa, code }, name.split('"').next()?.to_lowercase()))
            })
        });
        Some(Self {
            id: after("\nID: ")? as u64,
            offsets: [offset("exit_reason")?, offset("guest_rip")?, offset("isa")?],
            names: names.collect(),
        })
    }

    /// The reason, and the guest's address.
    pub(super) fn decode(&self, raw: &[u8]) -> Option<(ExitReason, u64)> {
        let [code, address, isa] = self.offsets.map(|offset| raw.get(offset..));
        let [code, isa] = [code, isa].map(|bytes| Some(u32::from_le_bytes(*bytes?.first_chunk()?)));
        // VMX keeps flags above the basic reason.
        let code = if isa? == VMX { code? & 0xffff } else { code? };
        Some((ExitReason { isa: isa?, code }, u64::from_le_bytes(*address?.first_chunk()?)))
    }
}
