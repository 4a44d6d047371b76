//! Downloads from a copy of Debian's archive.

use std::env;
use std::fs::File;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

use crate::sources;

/// Names the mirror, in place of the machine's apt sources.
pub const MIRROR_VARIABLE: &str = "LAB_DEBIAN_MIRROR";

const SCHEMES: [&str; 3] = ["http://", "https://", "file:"];
const PATIENCE: Duration = Duration::from_secs(60);
/// A download that is slower than this many bytes a second counts as stalled.
const SLOWEST_RATE: u64 = 20_000;

/// The folder that holds `dists` and `pool`.
#[derive(Clone)]
pub struct Mirror {
    url: String,
    agent: Agent,
}

impl Mirror {
    /// The one in [`MIRROR_VARIABLE`], or else the first in this machine's apt sources.
    pub fn of_this_machine() -> Result<Self> {
        let named = env::var(MIRROR_VARIABLE).ok().filter(|url| !url.is_empty());
        let from_apt = || {
            sources::debian_mirrors("/etc/apt".as_ref()).into_iter().find(|url| is_supported(url))
        };
        let url = named.or_else(from_apt).with_context(|| {
            format!(
                "the lab's tools are Debian's packages, and this machine's apt sources name no mirror of Debian{}",
                advice()
            )
        })?;
        Self::at(&url)
    }

    /// The one at an `http:`, `https:` or `file:` URL.
    pub fn at(url: &str) -> Result<Self> {
        ensure!(is_supported(url), "{url:?} is not an http:, https: or file: URL{}", advice());
        #[allow(deprecated, reason = "aws-lc builds slowly, and trust rests on the signature")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(provider));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .timeout_resolve(Some(PATIENCE))
            .timeout_connect(Some(PATIENCE));
        Ok(Self { url: url.trim_end_matches('/').into(), agent: config.build().into() })
    }

    /// Its URL, with any user name and password.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The URL without any user name and password, for messages.
    pub(crate) fn name(&self) -> String {
        match self.url.split_once("://").and_then(|(scheme, rest)| {
            let host_end = rest.find('/').unwrap_or(rest.len());
            Some((scheme, &rest[rest[..host_end].rfind('@')? + 1..]))
        }) {
            Some((scheme, address)) => format!("{scheme}://{address}"),
            None => self.url.clone(),
        }
    }

    /// A whole file, which may not be longer than `limit` bytes.
    pub(crate) fn get(&self, path: &str, limit: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open(path, limit)
            .and_then(|file| Ok(file.take(limit.saturating_add(1)).read_to_end(&mut bytes)?))
            .with_context(|| format!("cannot fetch {path}"))?;
        ensure!(bytes.len() as u64 <= limit, "{path} is longer than the {limit} bytes expected");
        Ok(bytes)
    }

    fn open(&self, path: &str, limit: u64) -> Result<Box<dyn Read>> {
        if let Some(folder) = self.url.strip_prefix("file:") {
            return Ok(Box::new(File::open(format!("{folder}/{path}"))?));
        }
        // Some object stores read a plus sign as a space.
        let url = format!("{}/{}", self.url, path.replace('+', "%2B"));
        let timeout = PATIENCE + Duration::from_secs(limit.min(1 << 30) / SLOWEST_RATE);
        let request = self.agent.get(url).config().timeout_global(Some(timeout)).build();
        Ok(Box::new(request.call()?.into_body().into_reader()))
    }
}

fn is_supported(url: &str) -> bool {
    SCHEMES.iter().any(|scheme| url.starts_with(scheme))
}

/// The next step after any trouble with a mirror.
pub(crate) fn advice() -> String {
    format!(
        "\n  try: set {MIRROR_VARIABLE} to the URL of a Debian mirror, the folder that holds dists/ and pool/"
    )
}
