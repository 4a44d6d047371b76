//! What a helper process said before it ended.

use std::fs::File;
use std::os::unix::fs::FileExt;

use vmm_error::printable;

/// The last line in the first 64 KiB of its log, to end a message with. It is empty if there is none.
pub fn last_words(log: &File) -> String {
    let mut bytes = vec![0; 1 << 16];
    let length = log.read_at(&mut bytes, 0).unwrap_or(0);
    let text = String::from_utf8_lossy(&bytes[..length]);
    text.lines().next_back().map(|line| format!(": {}", printable(line))).unwrap_or_default()
}
