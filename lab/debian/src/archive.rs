//! A suite on a mirror, verified from its signature down to each package.

use std::io::Read;
use std::path::Path;
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Error, Result, anyhow, ensure};
use liblzma::read::XzDecoder;
use ring::digest::{SHA256, digest};

use crate::control::field;
use crate::index::{Index, ListedFile, Package};
use crate::mirror::{Mirror, advice};
use crate::signature::SignedText;
use crate::{deb, hex};

const INDEX: &str = "main/binary-amd64/Packages.xz";
const KEYRING_PACKAGE: &str = "debian-archive-keyring";
const KEYRING: &str = "usr/share/keyrings/debian-archive-keyring.pgp";
const PARALLEL_DOWNLOADS: usize = 4;

/// Bounds on what is read before the signature has been checked.
const MAX_RELEASE_SIZE: u64 = 1 << 20;
const MAX_UNVERIFIED_SIZE: u64 = 256 << 20;

/// A release of Debian.
pub struct Suite<'a> {
    /// Its name under `dists`.
    pub codename: &'a str,
    /// The fingerprint of the key or subkey that must have signed it.
    pub release_key: &'a str,
}

/// Debian 13, with its stable release key.
pub const TRIXIE: Suite =
    Suite { codename: "trixie", release_key: "41587F7DB8C774BCCF131416762F67A0B2C39DE4" };

/// Debian 13's backports, with the subkey by which its archive signs.
pub const TRIXIE_BACKPORTS: Suite =
    Suite { codename: "trixie-backports", release_key: "B8E5F13176D2A7A75220028078DBA3BC47EF2265" };

/// The amd64 packages of a suite's main component.
pub struct Archive {
    mirror: Mirror,
    index: Index,
    keyring: Vec<u8>,
}

impl Archive {
    /// Fetches the suite's index, and verifies it.
    pub fn open(mirror: Mirror, suite: &Suite) -> Result<Self> {
        Self::verified(mirror, suite, None)
    }

    /// Likewise for a suite that adds to this one, such as its backports, and so has no keyring.
    /// What it lacks comes from this one.
    pub fn open_addition(&self, suite: &Suite) -> Result<Self> {
        let mut addition = Self::verified(self.mirror.clone(), suite, Some(self.keyring.clone()))?;
        addition.index.fill_from(&self.index);
        Ok(addition)
    }

    /// The key may come from a package of the suite itself, so the signature is checked last. Until
    /// then nothing is written or run.
    fn verified(mirror: Mirror, suite: &Suite, keyring: Option<Vec<u8>>) -> Result<Self> {
        let verify = || {
            let (signed, index) = unverified_index(&mirror, suite)?;
            let keyring = keyring.map_or_else(|| unverified_keyring(&mirror, &index), Ok)?;
            signed.verify(&keyring, suite.release_key).map(|()| (index, keyring))
        };
        let (index, keyring) = verify().map_err(|error| blame(&mirror, &error))?;
        Ok(Self { mirror, index, keyring })
    }

    /// The newest version of a package.
    pub fn package(&self, name: &str) -> Result<Package> {
        self.index.newest(name)
    }

    /// These packages and all the libraries that they depend on, in order of name.
    pub fn with_libraries(&self, names: &[&str]) -> Result<Vec<Package>> {
        self.index.with_libraries(names)
    }

    /// Unpacks into an existing folder the files whose relative paths are `wanted`. Each package is
    /// verified before any of it is written, and none of its scripts is run.
    pub fn unpack(
        &self,
        packages: &[Package],
        folder: &Path,
        wanted: impl Fn(&Path) -> bool + Sync,
    ) -> Result<()> {
        let mut queue: Vec<_> = packages.iter().collect();
        // The largest goes first, so that the others overlap it.
        queue.sort_by_key(|package| package.file.size);
        let queue = Mutex::new(queue);
        let queue = || queue.lock().expect("workers do not panic");
        let work = || {
            while let Some(package) = { queue().pop() } {
                self.unpack_one(package, folder, &wanted).inspect_err(|_| queue().clear())?;
            }
            Ok(())
        };
        thread::scope(|scope| {
            let workers = [(); PARALLEL_DOWNLOADS].map(|()| scope.spawn(work));
            workers.into_iter().try_for_each(|worker| worker.join().expect("workers do not panic"))
        })
    }

    fn unpack_one(
        &self,
        package: &Package,
        folder: &Path,
        wanted: impl Fn(&Path) -> bool,
    ) -> Result<()> {
        let deb =
            fetch(&self.mirror, &package.file).map_err(|error| blame(&self.mirror, &error))?;
        deb::for_each_file(&deb, |path, file| {
            ensure!(!wanted(path) || file.unpack_in(folder)?, "{path:?} leads out of the folder");
            Ok(())
        })
        .with_context(|| format!("cannot unpack {} into {folder:?}", package.name))
    }
}

fn blame(mirror: &Mirror, error: &Error) -> Error {
    anyhow!("the mirror {} will not do: {error:#}{}", mirror.name(), advice())
}

fn fetch(mirror: &Mirror, file: &ListedFile) -> Result<Vec<u8>> {
    let bytes = mirror.get(&file.path, file.size)?;
    let is_intact = hex(digest(&SHA256, &bytes)) == file.sha256;
    ensure!(is_intact, "{} does not have the SHA-256 that Debian lists for it", file.path);
    Ok(bytes)
}

/// A suite's `InRelease`, whose signature the caller must check, and the index that it lists.
fn unverified_index(mirror: &Mirror, suite: &Suite) -> Result<(SignedText, Index)> {
    let folder = format!("dists/{}", suite.codename);
    let document = mirror.get(&format!("{folder}/InRelease"), MAX_RELEASE_SIZE)?;
    let signed = SignedText::parse(&String::from_utf8_lossy(&document))
        .context("InRelease is not a signed text")?;
    let release = signed.text();
    ensure!(
        field(&release, "Codename") == Some(suite.codename),
        "InRelease is not that of {}",
        suite.codename
    );
    let listed = listed_index(&release, &folder).context("InRelease lists no index for amd64")?;
    let mut text = String::new();
    XzDecoder::new(&fetch_unverified(mirror, &listed)?[..])
        .take(MAX_UNVERIFIED_SIZE)
        .read_to_string(&mut text)
        .context("cannot decompress the index")?;
    Ok((signed, Index::parse(&text)))
}

fn unverified_keyring(mirror: &Mirror, index: &Index) -> Result<Vec<u8>> {
    let mut keyring = Vec::new();
    let package = fetch_unverified(mirror, &index.newest(KEYRING_PACKAGE)?.file)?;
    deb::for_each_file(&package, |path, file| {
        if path == Path::new(KEYRING) && keyring.is_empty() {
            file.take(MAX_UNVERIFIED_SIZE).read_to_end(&mut keyring)?;
        }
        Ok(())
    })
    .with_context(|| format!("cannot read {KEYRING_PACKAGE}"))?;
    Ok(keyring)
}

fn fetch_unverified(mirror: &Mirror, file: &ListedFile) -> Result<Vec<u8>> {
    ensure!(file.size <= MAX_UNVERIFIED_SIZE, "{} is implausibly large", file.path);
    ensure!(!file.path.contains(".."), "{} leads out of the mirror", file.path);
    fetch(mirror, file)
}

fn listed_index(release: &str, folder: &str) -> Option<ListedFile> {
    field(release, "SHA256")?.lines().find_map(|line| {
        let [sha256, size, INDEX] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let path = format!("{folder}/{INDEX}");
        Some(ListedFile { path, size: size.parse().ok()?, sha256: sha256.into() })
    })
}
