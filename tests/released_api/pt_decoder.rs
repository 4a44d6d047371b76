//! Users of `pt-decoder`.

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::io::{Read, Write};
use std::ops::AddAssign;
use std::panic::{RefUnwindSafe, UnwindSafe};

use pt_decoder::{
    Clocks, Counts, Decoder, Error, GuestClock, Kind, Packet, PacketDecoder, Run, Source, Summary,
};

fn counts_type(value: &Counts) {
    fn is(
        _: &(
             impl Clone
             + Default
             + Eq
             + Send
             + Sync
             + Debug
             + for<'a> AddAssign<&'a Counts>
             + RefUnwindSafe
             + UnwindSafe
         ),
    ) {
    }
    is(value);
}

fn counts_of(this: &Counts, kind: Kind) {
    let _: u64 = Counts::of(this, kind);
}

fn counts_iter(this: &Counts) {
    fn is(_: impl Iterator<Item = (&'static str, u64)>) {}
    is(Counts::iter(this));
}

fn counts_total(this: &Counts) {
    let _: u64 = Counts::total(this);
}

fn counts_overflows(this: &Counts) {
    let _: u64 = Counts::overflows(this);
}

fn counts_skipped_bytes(this: &Counts) {
    let _: u64 = Counts::skipped_bytes(this);
}

fn counts_errors(this: &Counts) {
    let _: u64 = Counts::errors(this);
}

fn decoder_type(value: &Decoder) {
    fn is(_: &(impl Clone + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn decoder_new(clocks: Clocks) {
    let _: Decoder = Decoder::new(clocks);
}

fn decoder_set_reference_tsc(this: &mut Decoder, tsc: u64) {
    Decoder::set_reference_tsc(this, tsc);
}

fn decoder_set_guest_clock(this: &mut Decoder, vmcs: Option<u64>, clock: GuestClock) {
    Decoder::set_guest_clock(this, vmcs, clock);
}

fn decoder_feed(this: &mut Decoder, bytes: &[u8], sink: impl FnMut(Run)) {
    Decoder::feed(this, bytes, sink);
}

fn decoder_finish(this: &mut Decoder, sink: impl FnMut(Run)) {
    Decoder::finish(this, sink);
}

fn decoder_mark_gap(this: &mut Decoder, sink: impl FnMut(Run)) {
    Decoder::mark_gap(this, sink);
}

fn decoder_counts(this: &Decoder) {
    let _: &Counts = Decoder::counts(this);
}

fn error_type(value: &Error) {
    match value {
        Error::Read(f0) => {
            let _: &std::io::Error = f0;
        }
        Error::Write(f0) => {
            let _: &std::io::Error = f0;
        }
        Error::Damaged { offset, reason } => {
            let _: (&u64, &&'static str) = (offset, reason);
        }
        Error::Empty | Error::NoPsb | Error::NoPtData | Error::ForeignFormat => {}
        _ => unreachable!(),
    }
    fn is(_: &(impl Send + Sync + std::error::Error)) {}
    is(value);
}

fn error_remedy(this: &Error) {
    let _: Option<&'static str> = Error::remedy(this);
}

fn source_type(value: &Source) {
    match value {
        Source::Cpu(f0) => {
            let _: &u32 = f0;
        }
        Source::Thread(f0) => {
            let _: &u32 = f0;
        }
        Source::Unknown => {}
        _ => unreachable!(),
    }
    fn is(
        _: &(impl Copy + Ord + Send + Sync + Debug + Display + Hash + RefUnwindSafe + UnwindSafe),
    ) {
    }
    is(value);
}

fn summary_type(value: &Summary) {
    fn is(_: &(impl Clone + Default + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn summary_counts(this: &Summary) {
    let _: &Counts = Summary::counts(this);
}

fn summary_runs(this: &Summary) {
    let _: u64 = Summary::runs(this);
}

fn summary_warnings(this: &Summary) {
    let _: Vec<String> = Summary::warnings(this);
}

fn print_counts(input: impl Read, out: impl Write) {
    let _: Result<Summary, Error> = pt_decoder::print_counts(input, out);
}

fn print_timeline(input: impl Read, out: impl Write) {
    let _: Result<Summary, Error> = pt_decoder::print_timeline(input, out);
}

fn read_runs(input: impl Read, sink: impl FnMut(Source, Run) -> std::io::Result<()>) {
    let _: Result<Summary, Error> = pt_decoder::read_runs(input, sink);
}

fn guest_clock_type(value: &GuestClock) {
    let GuestClock { offset, multiplier } = value;
    let _: &u64 = offset;
    let _: &u64 = multiplier;
    fn is(_: &(impl Copy + Eq + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn guest_clock_with_offset(offset: u64) {
    let _: GuestClock = GuestClock::with_offset(offset);
}

fn kind_type(value: &Kind) {
    match value {
        Kind::Psb
        | Kind::PsbEnd
        | Kind::Pip
        | Kind::Vmcs
        | Kind::Tsc
        | Kind::Tma
        | Kind::Mtc
        | Kind::Cbr
        | Kind::Cyc
        | Kind::Ovf
        | Kind::Pad
        | Kind::Tnt
        | Kind::Tip
        | Kind::TipPge
        | Kind::TipPgd
        | Kind::Fup
        | Kind::Mode
        | Kind::TraceStop
        | Kind::Mnt
        | Kind::Ptw
        | Kind::ExStop
        | Kind::Mwait
        | Kind::Pwre
        | Kind::Pwrx
        | Kind::Bbp
        | Kind::Bip
        | Kind::Bep
        | Kind::Cfe
        | Kind::Evd
        | Kind::Trig => {}
        _ => unreachable!(),
    }
    fn is(_: &(impl Copy + Eq + Send + Sync + Debug + Hash + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

const _: &[Kind] = Kind::ALL;

fn kind_name(this: Kind) {
    let _: &'static str = Kind::name(this);
}

fn packet_type(value: &Packet) {
    match value {
        Packet::Pip { cr3, non_root } => {
            let _: (&u64, &bool) = (cr3, non_root);
        }
        Packet::Vmcs(f0) => {
            let _: &u64 = f0;
        }
        Packet::Tsc(f0) => {
            let _: &u64 = f0;
        }
        Packet::Tma { ctc, fast_counter } => {
            let _: (&u16, &u16) = (ctc, fast_counter);
        }
        Packet::Mtc(f0) => {
            let _: &u8 = f0;
        }
        Packet::Cbr(f0) => {
            let _: &u8 = f0;
        }
        Packet::Cyc(f0) => {
            let _: &u64 = f0;
        }
        Packet::Other(f0) => {
            let _: &Kind = f0;
        }
        _ => unreachable!(),
    }
    fn is(_: &(impl Copy + Eq + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn packet_kind(this: Packet) {
    let _: Kind = Packet::kind(this);
}

fn clocks_type(value: &Clocks) {
    let Clocks { mtc_period, tsc_ctc_numerator, tsc_ctc_denominator, max_nonturbo_ratio } = value;
    let _: &u8 = mtc_period;
    let _: &u32 = tsc_ctc_numerator;
    let _: &u32 = tsc_ctc_denominator;
    let _: &u8 = max_nonturbo_ratio;
    fn is(_: &(impl Copy + Default + Eq + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn packet_decoder_type(value: &PacketDecoder) {
    fn is(_: &(impl Clone + Default + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn packet_decoder_new() {
    let _: PacketDecoder = PacketDecoder::new();
}

fn packet_decoder_feed(this: &mut PacketDecoder, bytes: &[u8], sink: impl FnMut(u64, Packet)) {
    PacketDecoder::feed(this, bytes, sink);
}

fn packet_decoder_mark_gap(this: &mut PacketDecoder) {
    PacketDecoder::mark_gap(this);
}

fn packet_decoder_counts(this: &PacketDecoder) {
    let _: &Counts = PacketDecoder::counts(this);
}

fn run_type(value: &Run) {
    let Run { cr3, non_root, vmcs, start, end, cycles, .. } = value;
    let _: &u64 = cr3;
    let _: &bool = non_root;
    let _: &Option<u64> = vmcs;
    let _: &u64 = start;
    let _: &u64 = end;
    let _: &Option<u64> = cycles;
    fn is(_: &(impl Copy + Eq + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}
