//! Branch coverage of a guest function that has no instrumentation.
//!
//! The guest has the real LBR stack, and a PMI empties that into shared memory before it wraps.
//!
//! `branch-coverage INPUT` prints the edges that the input takes. Without one, it lets the edges
//! guide a search for the input that reaches the function's bug.

mod guest;

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, Result};

use crate::guest::Guest;

/// Grows the input by whichever letter takes an edge that no earlier input did.
fn search(guest: &mut Guest) -> Result<Vec<u8>> {
    let mut seen: BTreeSet<String> = guest.cover(b"")?.into_keys().collect();
    let mut input = Vec::new();
    while !seen.contains("call_bug->bug") {
        let mut longer = None;
        for letter in b'A'..=b'Z' {
            let candidate = [&input[..], &[letter]].concat();
            let known = seen.len();
            seen.extend(guest.cover(&candidate)?.into_keys());
            if seen.len() > known {
                longer = Some(candidate);
            }
        }
        input = longer.context("no letter takes a new edge")?;
    }
    Ok(input)
}

fn main() -> Result<()> {
    let mut guest = Guest::new()?;
    let input = match std::env::args_os().nth(1) {
        Some(input) => input.into_vec(),
        None => search(&mut guest)?,
    };
    println!("input {}", input.escape_ascii());
    for (edge, times) in guest.cover(&input)? {
        println!("{edge} {times}");
    }
    Ok(())
}
