//! A small signed archive on a loopback server, whole and tampered with.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::thread;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::digest::{SHA256, digest};
use ring::signature::{Ed25519KeyPair, KeyPair};

use crate::signature::{SignedText, fingerprint_of};
use crate::{Archive, MIRROR_VARIABLE, Mirror, Suite, hex};

const RELEASE: &str = "dists/test/InRelease";
const INDEX: &str = "dists/test/main/binary-amd64/Packages.xz";
const TOOL: &str = "pool/tool_1+b1.deb";

type Files = BTreeMap<String, Vec<u8>>;

struct Key(Ed25519KeyPair);

impl Key {
    fn new(seed: u8) -> Self {
        Self(Ed25519KeyPair::from_seed_unchecked(&[seed; 32]).unwrap())
    }

    fn body(&self) -> Vec<u8> {
        let header = b"\x04\0\0\0\0\x16\x09\x2b\x06\x01\x04\x01\xda\x47\x0f\x01\x01\x07\x40";
        [header, self.0.public_key().as_ref()].concat()
    }

    fn sign(&self, text: &str) -> Vec<u8> {
        let hashed = b"\x04\x01\x16\x08\0\0";
        let signed =
            [text.replace('\n', "\r\n").as_bytes(), hashed, b"\x04\xff\0\0\0\x06"].concat();
        let signature = self.0.sign(digest(&SHA256, &signed).as_ref());
        let (r, s) = signature.as_ref().split_at(32);
        let body = [hashed, &[0; 4][..], &[1, 0], r, &[1, 0], s].concat();
        let armored = BASE64_STANDARD.encode(packet(2, &body));
        let start = "-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n";
        let end = "-----END PGP SIGNATURE-----";
        format!("{start}\n{text}\n-----BEGIN PGP SIGNATURE-----\n\n{armored}\n{end}\n").into()
    }
}

fn packet(tag: u8, body: &[u8]) -> Vec<u8> {
    [&[0xc0 | tag, body.len().try_into().unwrap()], body].concat()
}

fn xz(bytes: &[u8]) -> Vec<u8> {
    liblzma::encode_all(bytes, 0).unwrap()
}

fn deb(path: &str, contents: &[u8]) -> Vec<u8> {
    let mut header = tar::Header::new_old();
    header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
    header.set_size(contents.len() as u64);
    header.set_mode(0o644);
    header.set_cksum();
    let mut tar = tar::Builder::new(Vec::new());
    tar.append(&header, contents).unwrap();
    let data = xz(&tar.into_inner().unwrap());
    let mut deb = ar::Builder::new(Vec::new());
    deb.append(&ar::Header::new(b"data.tar.xz".into(), data.len() as u64), &data[..]).unwrap();
    deb.into_inner().unwrap()
}

/// An archive with one tool, signed by `key`. Its keyring has that key and the genuine one.
fn publish(key: &Key, codename: &str, tool: Vec<u8>) -> Files {
    let keys = [packet(6, &key.body()), packet(6, &Key::new(1).body())].concat();
    let keyring = deb("./usr/share/keyrings/debian-archive-keyring.pgp", &keys);
    let (mut files, mut index) = (Files::new(), String::new());
    for (name, path, deb) in
        [("tool", TOOL, tool), ("debian-archive-keyring", "pool/k.deb", keyring)]
    {
        let (size, hash) = (deb.len(), hex(digest(&SHA256, &deb)));
        index += &format!(
            "Package: {name}\nVersion: 1\nFilename: {path}\nSize: {size}\nSHA256: {hash}\n\n"
        );
        files.insert(path.into(), deb);
    }
    let index = xz(index.as_bytes());
    let (size, hash) = (index.len(), hex(digest(&SHA256, &index)));
    let release =
        format!("Codename: {codename}\nSHA256:\n {hash} {size} main/binary-amd64/Packages.xz");
    files.extend([(INDEX.into(), index), (RELEASE.into(), key.sign(&release))]);
    files
}

fn genuine() -> Files {
    publish(&Key::new(1), "test", deb("./usr/bin/tool", b"genuine"))
}

/// What someone without the genuine key can make.
fn forged() -> Files {
    publish(&Key::new(2), "test", deb("./usr/bin/tool", b"forgery"))
}

/// Returns the server's URL.
fn serve(files: Files) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut client in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let path = request[0].split(' ').nth(1).unwrap()[1..].replace("%2B", "+");
            let (status, body) = files.get(&path).map_or((404, &[][..]), |body| (200, body));
            let len = body.len();
            let head = format!(
                "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {len}\r\n\r\n"
            );
            client.write_all(&[head.as_bytes(), body].concat()).unwrap();
        }
    });
    url
}

fn unpack_tool(url: &str, folder: &Path) -> anyhow::Result<()> {
    let suite = Suite { codename: "test", release_key: &fingerprint_of(&Key::new(1).body()) };
    let archive = Archive::open(Mirror::at(url)?, &suite)?;
    archive.unpack(&archive.with_libraries(&["tool"])?, folder, |_| true)
}

#[track_caller]
fn assert_refused(files: Files, cause: &str) -> String {
    let outside = tempfile::tempdir().unwrap();
    let folder = outside.path().join("tree");
    fs::create_dir(&folder).unwrap();
    let error = format!("{:#}", unpack_tool(&serve(files), &folder).unwrap_err());
    assert!(error.contains(cause), "{error}");
    let entries = [outside.path(), &folder].map(|folder| fs::read_dir(folder).unwrap().count());
    assert_eq!(entries, [1, 0], "something was unpacked");
    error
}

/// The genuine archive with these files from the forged one.
fn with_forged(paths: &[&str]) -> Files {
    let mut files = genuine();
    files.extend(forged().into_iter().filter(|(path, _)| paths.contains(&path.as_str())));
    files
}

#[test]
fn genuine_package_is_unpacked_from_a_server_and_from_a_folder() {
    let copy = tempfile::tempdir().unwrap();
    for (path, bytes) in genuine() {
        let path = copy.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    for url in [serve(genuine()), format!("file://{}", copy.path().display())] {
        let folder = tempfile::tempdir().unwrap();
        unpack_tool(&url, folder.path()).unwrap();
        assert_eq!(fs::read(folder.path().join("usr/bin/tool")).unwrap(), b"genuine");
    }
}

#[test]
fn package_that_was_changed_cut_lengthened_or_removed_is_refused() {
    let changed = |change: fn(&mut Vec<u8>)| {
        let mut files = genuine();
        change(files.get_mut(TOOL).unwrap());
        files
    };
    assert_refused(changed(|deb| deb[30] ^= 1), "tool_1+b1.deb does not have the SHA-256");
    assert_refused(changed(|deb| deb.truncate(99)), "tool_1+b1.deb does not have the SHA-256");
    assert_refused(changed(|deb| deb.push(0)), "tool_1+b1.deb is longer");
    let mut files = genuine();
    files.remove(TOOL);
    assert!(assert_refused(files, "404").contains(MIRROR_VARIABLE));
}

#[test]
fn index_that_vouches_for_a_forged_package_is_refused() {
    assert_refused(with_forged(&[TOOL, INDEX, "pool/k.deb"]), "Packages.xz");
}

#[test]
fn release_that_another_key_signed_is_refused_though_the_keyring_has_that_key() {
    assert_refused(forged(), "no good signature");
}

#[test]
fn genuine_signature_does_not_carry_over_to_a_forged_release() {
    let [genuine, forgery] =
        [genuine(), forged()].map(|files| String::from_utf8(files[RELEASE].clone()).unwrap());
    let signature = |release: &str| release.find("-----BEGIN PGP SIGNATURE").unwrap();
    let (text, signature) = (&forgery[..signature(&forgery)], &genuine[signature(&genuine)..]);
    let with_release = |release: String| {
        let mut files = forged();
        files.insert(RELEASE.into(), release.into());
        files
    };
    assert_refused(with_release(format!("{text}{signature}")), "no good signature");
    assert_refused(with_release(text.into()), "not a signed text");
    // Text around the signed part is not read, so the forged index does not match what is.
    let unsigned = text.split_once("\n\n").unwrap().1;
    assert_refused(with_release(format!("{unsigned}{genuine}{unsigned}")), "Packages.xz");
}

#[test]
fn genuine_release_of_another_suite_is_refused() {
    assert_refused(publish(&Key::new(1), "older", deb("./tool", b"")), "is not that of test");
}

#[test]
fn package_cannot_write_outside_the_folder() {
    assert_refused(publish(&Key::new(1), "test", deb("../tool", b"")), "leads out of the folder");
}

#[test]
fn keyring_that_is_cut_or_damaged_anywhere_gives_an_error_and_no_panic() {
    let key = Key::new(1);
    let signed = SignedText::parse(&String::from_utf8(key.sign("text")).unwrap()).unwrap();
    let (keyring, fingerprint) = (packet(6, &key.body()), fingerprint_of(&key.body()));
    signed.verify(&keyring, &fingerprint).unwrap();
    for place in 0..keyring.len() {
        let mut damaged = keyring.clone();
        damaged[place] ^= 0x7f;
        assert!(signed.verify(&damaged, &fingerprint).is_err());
        assert!(signed.verify(&keyring[..place], &fingerprint).is_err());
    }
}

/// GnuPG made the two files, with a key that is used for nothing else.
#[test]
fn rsa_signature_of_a_subkey_holds_for_its_own_text_and_key_alone() {
    const PRIMARY: &str = "97530F2C520CB3A32A4BD4113FFFE72813D16EF8";
    const SUBKEY: &str = "F9BED7B9CA737573A8605171567B8D0E363BBDA0";
    let (document, keyring) =
        (include_str!("../tests/rsa-signed.asc"), include_bytes!("../tests/rsa-subkey.pgp"));
    let verify = |document: &str, key| SignedText::parse(document).unwrap().verify(keyring, key);
    verify(document, SUBKEY).unwrap();
    for refused in [verify(document, PRIMARY), verify(&document.replace("test", "best"), SUBKEY)] {
        assert!(refused.unwrap_err().to_string().contains("no good signature"));
    }
}

#[test]
fn addition_to_a_suite_needs_its_own_signature() {
    let fingerprint = fingerprint_of(&Key::new(1).body());
    let suite = |codename| Suite { codename, release_key: &fingerprint };
    for (seed, is_genuine) in [(1, true), (2, false)] {
        let mut files = genuine();
        let added = publish(&Key::new(seed), "more", deb("./usr/bin/tool", b"newer"));
        let lists = added.into_iter().filter(|(path, _)| path.starts_with("dists/"));
        files.extend(lists.map(|(path, bytes)| (path.replace("/test/", "/more/"), bytes)));
        let archive = Archive::open(Mirror::at(&serve(files)).unwrap(), &suite("test")).unwrap();
        assert_eq!(archive.open_addition(&suite("more")).is_ok(), is_genuine);
    }
}

#[test]
fn messages_name_the_variable_and_never_a_password() {
    let error = Mirror::at("ftp://mirror.example").err().unwrap().to_string();
    assert!(error.contains(&format!("\n  try: set {MIRROR_VARIABLE}")));
    let mirror = Mirror::at("https://user:secret@mirror.example/a@b/").unwrap();
    assert_eq!(mirror.name(), "https://mirror.example/a@b");
}
