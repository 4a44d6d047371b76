//! The packets of the Intel SDM's chapter on Processor Trace.

macro_rules! kinds {
    ($($kind:ident $name:literal $meaning:literal,)*) => {
        /// What a packet is, without its payload.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Kind {
            $(#[doc = $meaning] $kind,)*
        }

        impl Kind {
            /// Every kind.
            pub const ALL: &[Self] = &[$(Self::$kind),*];

            /// The SDM's name for it, in capitals.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$kind => $name,)*
                }
            }
        }
    };
}

kinds! {
    Psb "PSB" "A point at which decoding can start. Status packets follow, up to PSBEND.",
    PsbEnd "PSBEND" "The end of the status packets, which with their PSB are called PSB+.",
    Pip "PIP" "CR3 and the VMX mode.",
    Vmcs "VMCS" "The loaded VMCS.",
    Tsc "TSC" "The time-stamp counter.",
    Tma "TMA" "Where the crystal clock stood at the preceding TSC packet.",
    Mtc "MTC" "A tick of the crystal clock.",
    Cbr "CBR" "The core's frequency.",
    Cyc "CYC" "Core cycles.",
    Ovf "OVF" "The CPU dropped packets.",
    Pad "PAD" "Padding.",
    Tnt "TNT" "Outcomes of conditional branches, in the short or the long form.",
    Tip "TIP" "A branch's target.",
    TipPge "TIP.PGE" "Tracing of branches was enabled.",
    TipPgd "TIP.PGD" "Tracing of branches was disabled.",
    Fup "FUP" "The address at which an event came.",
    Mode "MODE" "The execution mode or the state of a transaction.",
    TraceStop "TRACESTOP" "Execution reached an address that stops tracing.",
    Mnt "MNT" "Model-specific maintenance data.",
    Ptw "PTW" "The operand of PTWRITE.",
    ExStop "EXSTOP" "Execution stopped, as for sleep or a change of frequency.",
    Mwait "MWAIT" "The hints of an MWAIT.",
    Pwre "PWRE" "Entry to a C-state.",
    Pwrx "PWRX" "Exit from a C-state.",
    Bbp "BBP" "The start of a block, such as a PEBS record.",
    Bip "BIP" "An item of a block.",
    Bep "BEP" "The end of a block.",
    Cfe "CFE" "An event such as an interrupt or a VM exit.",
    Evd "EVD" "Data for the next CFE.",
    Trig "TRIG" "A trigger fired.",
}

/// A packet, with its payload if that tells of time or of the address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Packet {
    /// The address space from here on.
    Pip {
        /// CR3, of which the packet holds bits 51:5.
        cr3: u64,
        /// Whether the CPU is now in a guest.
        non_root: bool,
    },
    /// The physical address of the loaded VMCS.
    Vmcs(u64),
    /// Bits 55:0 of what RDTSC would give. In a guest, that is offset and scaled.
    Tsc(u64),
    /// The crystal clock at the preceding TSC packet.
    Tma {
        /// Bits 15:0 of the crystal clock.
        ctc: u16,
        /// TSC ticks since it last advanced.
        fast_counter: u16,
    },
    /// Eight bits of the crystal clock, from bit [`mtc_period`](crate::Clocks::mtc_period) up.
    Mtc(u8),
    /// The ratio of the core's clock to the bus clock.
    Cbr(u8),
    /// Core cycles from the previous CYC to the packet that follows this one.
    Cyc(u64),
    /// A packet of any other kind.
    Other(Kind),
}

impl Packet {
    /// What it is.
    pub fn kind(self) -> Kind {
        match self {
            Self::Pip { .. } => Kind::Pip,
            Self::Vmcs(_) => Kind::Vmcs,
            Self::Tsc(_) => Kind::Tsc,
            Self::Tma { .. } => Kind::Tma,
            Self::Mtc(_) => Kind::Mtc,
            Self::Cbr(_) => Kind::Cbr,
            Self::Cyc(_) => Kind::Cyc,
            Self::Other(kind) => kind,
        }
    }
}
