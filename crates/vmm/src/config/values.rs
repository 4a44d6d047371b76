//! Values whose JSON differs from their Rust.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use vmm_error::{Error, Result};

/// A value that is spelt in JSON as on the command line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Text<T>(pub T);

impl<T: Display> Serialize for Text<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map(Self).map_err(D::Error::custom)
    }
}

/// A path that JSON shows as well as it can, even if it is not UTF-8.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct LossyPath(pub PathBuf);

impl Serialize for LossyPath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0.display())
    }
}

impl LossyPath {
    /// A restore finds an absolute path from any folder.
    pub fn absolute(path: &Path) -> Self {
        Self(std::path::absolute(path).unwrap_or_else(|_| path.into()))
    }
}

/// The address of one network card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MacAddress(pub [u8; 6]);

impl FromStr for MacAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const MULTICAST: u8 = 1;
        let byte = |digits: &str| u8::from_str_radix(digits, 16).ok().filter(|_| digits.len() == 2);
        let bytes = text.split([':', '-']).map(byte).collect::<Option<Vec<_>>>();
        (bytes.and_then(|bytes| bytes.try_into().ok()).map(Self))
            .filter(|address| address.0[0] & MULTICAST == 0)
            .ok_or_else(|| {
                format!("{text:?} is not the address of one card: write it as 02:00:00:00:00:01")
            })
    }
}

impl Display for MacAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

/// Where the guest's serial console goes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "SerialConfig", into = "SerialConfig")]
#[non_exhaustive]
pub enum Serial {
    /// Standard input and output. With a command, which has those, it is standard error alone.
    Tty,
    /// Nowhere.
    Null,
    /// The guest has no such port. With a command this is the same as `Null`.
    Off,
    /// A file.
    File(PathBuf),
    /// A socket, for one client at a time.
    Socket(PathBuf),
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SerialConfig {
    mode: String,
    file: Option<LossyPath>,
    socket: Option<LossyPath>,
}

impl From<Serial> for SerialConfig {
    fn from(serial: Serial) -> Self {
        let (mode, file, socket) = match serial {
            Serial::Tty => ("Tty", None, None),
            Serial::Null => ("Null", None, None),
            Serial::Off => ("Off", None, None),
            Serial::File(path) => ("File", Some(LossyPath(path)), None),
            Serial::Socket(path) => ("Socket", None, Some(LossyPath(path))),
        };
        Self { mode: mode.into(), file, socket }
    }
}

impl TryFrom<SerialConfig> for Serial {
    type Error = &'static str;

    fn try_from(SerialConfig { mode, file, socket }: SerialConfig) -> Result<Self, Self::Error> {
        match (mode.as_str(), file, socket) {
            ("Tty", None, None) => Ok(Self::Tty),
            ("Null", None, None) => Ok(Self::Null),
            ("Off", None, None) => Ok(Self::Off),
            ("File", Some(path), None) => Ok(Self::File(path.0)),
            ("Socket", None, Some(path)) => Ok(Self::Socket(path.0)),
            _ => Err(
                "`mode` must be Tty, Null or Off, or File with a `file`, or Socket with a `socket`",
            ),
        }
    }
}

pub fn folder_of_url(url: &str) -> Result<PathBuf> {
    let folder = url.strip_prefix("file://").filter(|folder| !folder.is_empty());
    folder.map(Into::into).ok_or_else(|| {
        Error::new(format!("{url:?} is not the URL of a folder")).try_this("file:///path/to/folder")
    })
}
