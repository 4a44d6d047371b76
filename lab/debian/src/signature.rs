//! Checks the Ed25519 signature that Debian's release team puts on `InRelease`.
//!
//! This reads only the framing of RFC 9580 for that one kind of key, and `ring` does the
//! cryptography. A whole OpenPGP crate would bring some sixty others into the first demo's build.

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::digest::{self, SHA1_FOR_LEGACY_USE_ONLY, SHA256, SHA512};
use ring::signature::{ED25519, UnparsedPublicKey};

use crate::hex;

const SIGNATURE_PACKET: u8 = 2;
const PUBLIC_KEY_PACKET: u8 = 6;
const VERSION: u8 = 4;
const TEXT_SIGNATURE: u8 = 1;
const EDDSA: u8 = 22;
const HASH_SHA256: u8 = 8;
const HASH_SHA512: u8 = 10;

/// A text with signatures that have not been checked yet.
pub struct SignedText {
    lines: Vec<String>,
    signatures: Vec<u8>,
}

impl SignedText {
    /// Whatever stands before or after the signed part is dropped.
    pub fn parse(document: &str) -> Option<Self> {
        let mut lines = document.lines().map(|line| line.trim_end_matches([' ', '\t']));
        lines.find(|&line| line == "-----BEGIN PGP SIGNED MESSAGE-----")?;
        lines.find(|line| line.is_empty())?;
        let text = lines.by_ref().take_while(|&line| line != "-----BEGIN PGP SIGNATURE-----");
        let text = text.map(|line| line.strip_prefix("- ").unwrap_or(line).to_owned()).collect();
        lines.find(|line| line.is_empty())?;
        let armored: String = lines.take_while(|line| !line.starts_with(['=', '-'])).collect();
        Some(Self { lines: text, signatures: BASE64_STANDARD.decode(armored).ok()? })
    }

    pub fn text(&self) -> String {
        self.lines.join("\n")
    }

    /// Requires a signature by the key with this fingerprint, which must be in the keyring.
    pub fn verify(&self, keyring: &[u8], fingerprint: &str) -> Result<()> {
        let key = packets(keyring, PUBLIC_KEY_PACKET)
            .find(|key| fingerprint_of(key).eq_ignore_ascii_case(fingerprint))
            // An Ed25519 key's packet ends with its point.
            .and_then(<[u8]>::last_chunk::<32>)
            .with_context(|| format!("the keyring lacks the key {fingerprint}"))?;
        let (key, text) = (UnparsedPublicKey::new(&ED25519, key), self.lines.join("\r\n"));
        let is_signed = packets(&self.signatures, SIGNATURE_PACKET)
            .filter_map(|packet| digest_and_signature(packet, &text))
            .any(|(digest, signature)| key.verify(digest.as_ref(), &signature).is_ok());
        ensure!(is_signed, "InRelease has no good signature by the key {fingerprint}");
        Ok(())
    }
}

pub fn fingerprint_of(key: &[u8]) -> String {
    let len = u16::try_from(key.len()).unwrap_or(u16::MAX).to_be_bytes();
    hex(digest::digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&[0x99], &len[..], key].concat()))
}

/// The bodies of the packets with this tag, up to the first malformed packet.
fn packets(mut bytes: &[u8], wanted: u8) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || take_packet(&mut bytes))
        .filter_map(move |(tag, body)| (tag == wanted).then_some(body))
}

fn take_packet<'a>(bytes: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    let header = *bytes.split_off_first()?;
    let (tag, len) = match header >> 6 {
        // The legacy format gives the width of the length in the header.
        0b10 => ((header >> 2) & 0xf, take_number(bytes, 1 << (header & 3))?),
        0b11 => match take_number(bytes, 1)? {
            len @ ..192 => (header & 0x3f, len),
            high @ 192..224 => (header & 0x3f, ((high - 192) << 8) + take_number(bytes, 1)? + 192),
            255 => (header & 0x3f, take_number(bytes, 4)?),
            _ => return None,
        },
        _ => return None,
    };
    Some((tag, bytes.split_off(..len)?))
}

fn take_number(bytes: &mut &[u8], width: usize) -> Option<usize> {
    Some(bytes.split_off(..width)?.iter().fold(0, |sum, &byte| (sum << 8) | usize::from(byte)))
}

/// What an EdDSA signature of this text would sign, and the signature as R and S.
fn digest_and_signature(packet: &[u8], text: &str) -> Option<(digest::Digest, [u8; 64])> {
    let mut rest = packet;
    let algorithm = match *rest.split_off(..4)? {
        [VERSION, TEXT_SIGNATURE, EDDSA, HASH_SHA256] => &SHA256,
        [VERSION, TEXT_SIGNATURE, EDDSA, HASH_SHA512] => &SHA512,
        _ => return None,
    };
    let hashed_subpackets = take_number(&mut rest, 2)?;
    rest.split_off(..hashed_subpackets)?;
    let hashed = &packet[..packet.len() - rest.len()];
    let unhashed_subpackets = take_number(&mut rest, 2)?;
    // Two bytes of the digest follow them, as a hint.
    rest.split_off(..unhashed_subpackets + 2)?;

    let mut signature = [0; 64];
    for half in signature.chunks_mut(32) {
        // These integers are stored without their leading zeros.
        let len = take_number(&mut rest, 2)?.div_ceil(8);
        half[32usize.checked_sub(len)?..].copy_from_slice(rest.split_off(..len)?);
    }
    let hashed_len = u32::try_from(hashed.len()).ok()?.to_be_bytes();
    let signed = [text.as_bytes(), hashed, &[VERSION, 0xff], &hashed_len].concat();
    Some((digest::digest(algorithm, &signed), signature))
}
