//! Reads the host kernel's console and tells when it reports trouble.

use std::fs::File;
use std::io::{self, Read};

/// How Linux begins or words its reports of a host gone wrong.
const SIGNS_OF_TROUBLE: [&str; 9] = [
    "WARNING:",
    "BUG:",
    "Oops",
    "Kernel panic",
    "kernel BUG",
    "unchecked MSR access",
    "NMI received for unknown reason",
    "detected stall",
    "blocked for more than",
];

/// A kernel says these of Bochs's CPUs as it boots, since they lack the microcode for a mitigation.
const HARMLESS: [&str; 2] = ["RETBleed: WARNING:", "Speculative Return Stack Overflow: WARNING:"];

const LINES_SHOWN: usize = 120;

pub struct Console {
    file: File,
    text: Vec<u8>,
}

impl Console {
    pub fn new(file: File) -> Self {
        Self { file, text: Vec::new() }
    }

    /// Takes in what was printed since the last call, and says whether there was any.
    pub fn refresh(&mut self) -> io::Result<bool> {
        Ok(self.file.read_to_end(&mut self.text)? > 0)
    }

    /// The first line that reports trouble. One that is still being printed may yet prove harmless.
    pub fn trouble(&self) -> Option<String> {
        let text = String::from_utf8_lossy(&self.text);
        text.split_inclusive('\n')
            .filter(|line| {
                line.ends_with('\n') && !HARMLESS.iter().any(|advice| line.contains(advice))
            })
            .find(|line| SIGNS_OF_TROUBLE.iter().any(|sign| line.contains(sign)))
            .map(printable)
    }

    pub fn tail(&self) -> String {
        last_lines(&self.text, LINES_SHOWN)
    }
}

/// The end of a log, indented, with nothing in it that a terminal would act on.
pub fn last_lines(log: &[u8], count: usize) -> String {
    let text = String::from_utf8_lossy(log);
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(count)..]
        .iter()
        .map(|line| format!("  {}\n", printable(line)))
        .collect()
}

fn printable(line: &str) -> String {
    line.trim_end().replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn harmless_warning_is_no_trouble_wherever_its_printing_has_got_to() {
        let trouble = |text: &str| {
            Console { file: tempfile::tempfile().unwrap(), text: text.into() }.trouble()
        };
        let harmless = format!("{} Spectre v2 mitigation leaves CPU vulnerable\r\n", HARMLESS[0]);
        assert!((0..=harmless.len()).all(|end| trouble(&harmless[..end]).is_none()));
        assert_eq!(trouble(&format!("{harmless}WARNING: CPU: 0\r\n")).unwrap(), "WARNING: CPU: 0");
    }
}
