//! Gives a restored guest random numbers of its own, whether or not its kernel has `VMGENID`.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;

use crate::link::Link;
use crate::protocol::Request;

nix::ioctl_none!(reseed_generator, b'R', 0x07);

pub fn reseed(link: &mut Link, seed: [u8; 32]) -> io::Result<()> {
    let mix = || -> io::Result<()> {
        let mut pool = File::options().write(true).open("/dev/urandom")?;
        pool.write_all(&seed)?;
        // SAFETY: RNDRESEEDCRNG takes no argument.
        Ok(unsafe { reseed_generator(pool.as_raw_fd()) }.map(drop)?)
    };
    mix().or_else(|error| {
        let notice =
            format!("the guest's random numbers may repeat those of other restores: {error}");
        link.call(&Request::Notice(&notice)).map(drop)
    })
}
