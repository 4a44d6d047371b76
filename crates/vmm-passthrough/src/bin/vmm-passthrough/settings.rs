//! The `key=value,key=value` grammar of options. Values are bytes, as they may name files.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

pub type Result<T> = std::result::Result<T, String>;

/// Splits at the commas that are not inside brackets.
pub fn split_list(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut depth = 0_usize;
    let is_separator = move |letter: &u8| {
        match letter {
            b'[' => depth += 1,
            b']' => depth = depth.saturating_sub(1),
            _ => {}
        }
        *letter == b',' && depth == 0
    };
    text.split(is_separator).map(<[u8]>::trim_ascii)
}

/// Reads a switch as people spell one.
pub fn on_or_off(word: &str) -> Option<bool> {
    match word.to_ascii_lowercase().as_str() {
        "on" | "true" | "yes" | "y" | "1" => Some(true),
        "off" | "false" | "no" | "n" | "0" => Some(false),
        _ => None,
    }
}

pub struct Setting {
    key: &'static str,
    value: Option<Vec<u8>>,
}

impl Setting {
    pub fn text(&self) -> Option<String> {
        self.value.as_deref().map(|value| String::from_utf8_lossy(value).into())
    }

    /// The value as a keyword, whose case does not matter.
    pub fn word(&self) -> Option<String> {
        self.text().map(|text| text.to_ascii_lowercase())
    }

    pub fn switch(&self) -> Result<Option<bool>> {
        let refuse = |word| format!("{}= cannot be {word:?}: use on or off", self.key);
        self.text().map(|word| on_or_off(&word).ok_or_else(|| refuse(word))).transpose()
    }

    pub fn path(self) -> Option<PathBuf> {
        self.value.map(|value| OsString::from_vec(value).into())
    }

    pub fn required_path(self) -> Result<PathBuf> {
        let missing = format!("it needs {}=", self.key);
        self.path().filter(|path| !path.as_os_str().is_empty()).ok_or(missing)
    }
}

/// Judges a key that only another VMM has, and its value. It gives `None` for a key that nobody has.
pub type Foreign = fn(&str, &str) -> Option<Result<()>>;

/// The values of `keys`, in their order. Words with no key continue the list before them, or at the
/// start are the first key's value.
pub fn settings<const N: usize>(
    text: &OsStr,
    keys: [&'static str; N],
    foreign: Foreign,
) -> Result<[Setting; N]> {
    let (mut settings, mut current) = (keys.map(|key| Setting { key, value: None }), 0);
    let takes_a_path = matches!(keys[0], "path" | "src" | "source_url");
    for (position, word) in split_list(text.as_bytes()).enumerate() {
        if let Some(sign) = word.iter().position(|&letter| letter == b'=') {
            let key = String::from_utf8_lossy(word[..sign].trim_ascii()).to_ascii_lowercase();
            let value = word[sign + 1..].trim_ascii();
            if let Some(index) = keys.iter().position(|&known| known == key) {
                current = index;
                if settings[index].value.replace(value.into()).is_some() {
                    return Err(format!("{key}= is given twice: leave one out"));
                }
                continue;
            } else if foreign(&key, &String::from_utf8_lossy(value)).transpose()?.is_some() {
                continue;
            } else if !(takes_a_path && position == 0 || key.contains('/')) {
                let known = keys.join("= or ");
                return Err(format!("{key:?} is not a setting of this option: use {known}="));
            }
        }
        // A comma at the end separates nothing.
        match &mut settings[current].value {
            Some(_) if word.is_empty() => {}
            Some(list) => list.extend([b",", word].concat()),
            unset => *unset = Some(word.into()),
        }
    }
    Ok(settings)
}
