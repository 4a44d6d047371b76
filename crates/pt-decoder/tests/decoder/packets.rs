use pt_decoder::{Counts, Kind, Packet, PacketDecoder};

use crate::support::cpu::{CLOCKS, PSB};
use crate::support::decode;

/// The kinds of the packets after the first, and the counts, on which both decoders must agree.
fn kinds(parts: &[&[u8]]) -> (Vec<Kind>, Counts) {
    let trace = [&parts.concat()[..], &[0; 32]].concat();
    let (mut decoder, mut kinds) = (PacketDecoder::new(), Vec::new());
    decoder.feed(&trace, |_, packet| kinds.push(packet.kind()));
    assert_eq!(decoder.counts(), &decode(CLOCKS, [&trace[..]]).1);
    kinds.retain(|&kind| kind != Kind::Pad);
    (kinds.split_off(1), decoder.counts().clone())
}

#[test]
fn a_tnt_opcode_is_an_item_only_inside_a_block() {
    use Kind::*;
    let (short, long) = (&[0x0c, 2, 2, 2, 2][..], &[0x14, 2, 2, 2, 2, 2, 2, 2, 2][..]);
    let (found, _) = kinds(&[
        PSB,
        &[0x02, 0x63, 0x81],
        short,
        &[0x59, 1],
        short,
        &[0x02, 0x63, 0x01],
        long,
        &[0x02, 0xb3, 0x0c],
    ]);
    assert_eq!(found, [Bbp, Bip, Mtc, Bip, Bbp, Bip, Bep, Tnt]);
}

#[test]
fn event_and_trigger_packets_are_stepped_over() {
    let evd = [0x02, 0x53, 0, 5, 5, 5, 5, 5, 5, 5, 5];
    let (found, _) =
        kinds(&[PSB, &evd, &[0x02, 0x13, 1, 5], &[0xd9, 0, 5], &[0xd9, 0x40, 5, 5, 5]]);
    assert_eq!(found, [Kind::Evd, Kind::Cfe, Kind::Trig, Kind::Trig]);
}

#[test]
fn an_invalid_packet_costs_the_bytes_up_to_the_next_psb() {
    let endless_cyc = [0xff; 12];
    let empty_tnt = [0x02, 0xa3, 1, 0, 0, 0, 0, 0];
    for invalid in [&[0x05][..], &[0xad], &[0x02, 0x04], &[0x99, 0x40], &endless_cyc, &empty_tnt] {
        let (found, counts) = kinds(&[PSB, invalid, &[0x59, 1], PSB, &[0x59, 2]]);
        assert_eq!(found, [Kind::Psb, Kind::Mtc]);
        assert_eq!((counts.errors(), counts.skipped_bytes()), (1, invalid.len() as u64 + 2));
    }
}

#[test]
fn garbage_that_ends_like_a_psb_does_not_hide_the_psb() {
    for length in 0..PSB.len() {
        let (found, counts) = kinds(&[&PSB[..length], PSB, &[0x59, 1]]);
        assert_eq!(found, [Kind::Mtc]);
        assert_eq!((counts.errors(), counts.skipped_bytes()), (0, length as u64));
    }
}

#[test]
fn a_packet_is_not_completed_across_a_gap() {
    let (mut decoder, mut packets) = (PacketDecoder::new(), Vec::new());
    decoder.feed(&[PSB, &[0x59]].concat(), |offset, packet| packets.push((offset, packet)));
    decoder.mark_gap();
    decoder.feed(&[&[7], PSB].concat(), |offset, packet| packets.push((offset, packet)));
    assert_eq!(packets, [(0, Packet::Other(Kind::Psb)), (18, Packet::Other(Kind::Psb))]);
    assert_eq!(decoder.counts().skipped_bytes(), 2);
}
