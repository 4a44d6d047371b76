//! Checks the Ed25519 or RSA signature that Debian puts on `InRelease`.
//!
//! This reads only the framing of RFC 9580 for those kinds of key, and `ring` does the
//! cryptography. A whole OpenPGP crate would bring some sixty others into the first demo's build.

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::digest::{self, SHA1_FOR_LEGACY_USE_ONLY, SHA256, SHA512};
use ring::signature::{
    ED25519, RSA_PKCS1_2048_8192_SHA256, RSA_PKCS1_2048_8192_SHA512, RsaPublicKeyComponents,
    UnparsedPublicKey,
};

use crate::hex;

const SIGNATURE_PACKET: u8 = 2;
const PUBLIC_KEY_PACKET: u8 = 6;
const PUBLIC_SUBKEY_PACKET: u8 = 14;
const VERSION: u8 = 4;
const TEXT_SIGNATURE: u8 = 1;
const RSA: u8 = 1;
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
        let key = [PUBLIC_KEY_PACKET, PUBLIC_SUBKEY_PACKET]
            .into_iter()
            .flat_map(|tag| packets(keyring, tag))
            .find(|key| fingerprint_of(key).eq_ignore_ascii_case(fingerprint))
            .with_context(|| format!("the keyring lacks the key {fingerprint}"))?;
        let text = self.lines.join("\r\n");
        let is_signed = packets(&self.signatures, SIGNATURE_PACKET)
            .any(|packet| check(key, packet, &text).is_some());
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

/// An integer, which is stored without its leading zeros.
fn take_integer<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = take_number(bytes, 2)?.div_ceil(8);
    bytes.split_off(..len)
}

fn padded(integer: &[u8], len: usize) -> Option<Vec<u8>> {
    Some([&vec![0; len.checked_sub(integer.len())?], integer].concat())
}

/// Whether a signature's packet holds this key's signature of the text.
fn check(key: &[u8], packet: &[u8], text: &str) -> Option<()> {
    let mut rest = packet;
    let [VERSION, TEXT_SIGNATURE, algorithm, hash] = *rest.split_off(..4)? else { return None };
    let hashed_subpackets = take_number(&mut rest, 2)?;
    rest.split_off(..hashed_subpackets)?;
    let hashed = &packet[..packet.len() - rest.len()];
    let unhashed_subpackets = take_number(&mut rest, 2)?;
    // Two bytes of the digest follow them, as a hint.
    rest.split_off(..unhashed_subpackets + 2)?;
    let hashed_len = u32::try_from(hashed.len()).ok()?.to_be_bytes();
    let signed = [text.as_bytes(), hashed, &[VERSION, 0xff], &hashed_len].concat();

    let (hash, with_rsa) = match hash {
        HASH_SHA256 => (&SHA256, &RSA_PKCS1_2048_8192_SHA256),
        HASH_SHA512 => (&SHA512, &RSA_PKCS1_2048_8192_SHA512),
        _ => return None,
    };
    // The key's time of creation lies between its version and its algorithm.
    let (&[VERSION, .., keys_algorithm], mut key) = key.split_first_chunk::<6>()? else {
        return None;
    };
    match (keys_algorithm, algorithm) {
        (EDDSA, EDDSA) => {
            let mut half = || padded(take_integer(&mut rest)?, 32);
            let signature = [half()?, half()?].concat();
            // The key's packet ends with its point.
            let key = UnparsedPublicKey::new(&ED25519, key.last_chunk::<32>()?);
            key.verify(digest::digest(hash, &signed).as_ref(), &signature).ok()
        }
        (RSA, RSA) => {
            let (n, e) = (take_integer(&mut key)?, take_integer(&mut key)?);
            let signature = padded(take_integer(&mut rest)?, n.len())?;
            RsaPublicKeyComponents { n, e }.verify(with_rsa, &signed, &signature).ok()
        }
        _ => None,
    }
}
