//! The guest memory of one request, in one direction.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use smallvec::SmallVec;
use virtio_queue::DescriptorChain;
use vm_memory::{Bytes, GuestMemoryBackend, GuestMemoryMmap, VolatileSlice};

/// Linux's `UIO_MAXIOV`.
const MAX_SLICES: usize = 1024;
/// A request with no more than this needs no allocation.
const USUAL_SLICES: usize = 4;

/// Where a transfer is in a file. A tap has no positions.
pub enum At {
    Offset(u64),
    Stream,
}

/// A stream of bytes that is used up from the front.
#[derive(Clone, Default)]
pub struct Buffers<'a>(SmallVec<[VolatileSlice<'a>; USUAL_SLICES]>);

impl<'a> Buffers<'a> {
    /// What the device may read and what it may write, unless the chain leaves guest memory, loops,
    /// or is too long.
    pub fn of_chain(
        memory: &'a GuestMemoryMmap,
        chain: DescriptorChain<&GuestMemoryMmap>,
    ) -> Option<(Self, Self)> {
        let (mut readable, mut writable) = (Self::default(), Self::default());
        // The iterator just stops at a fault.
        let mut ended = false;
        for (index, descriptor) in chain.enumerate() {
            if index == MAX_SLICES {
                return None;
            }
            ended = !descriptor.has_next();
            let side = if descriptor.is_write_only() { &mut writable } else { &mut readable };
            if descriptor.len() > 0 {
                side.0.push(memory.get_slice(descriptor.addr(), descriptor.len() as usize).ok()?);
            }
        }
        ended.then_some((readable, writable))
    }

    pub(super) fn len(&self) -> usize {
        self.0.iter().map(VolatileSlice::len).sum()
    }

    /// Removes up to `count` bytes from the front, and passes on each piece with its offset in them.
    fn consume(&mut self, count: usize, mut piece: impl FnMut(usize, VolatileSlice<'a>)) -> usize {
        let (mut consumed, mut emptied) = (0, 0);
        for slice in &mut self.0 {
            if consumed == count {
                break;
            }
            let length = slice.len().min(count - consumed);
            let (taken, rest) = slice.split_at(length).expect("it is within the slice");
            piece(consumed, taken);
            (*slice, consumed, emptied) =
                (rest, consumed + length, emptied + usize::from(rest.is_empty()));
        }
        if emptied > 0 {
            self.0.drain(..emptied);
        }
        consumed
    }

    /// Splits off up to `count` bytes from the front.
    pub fn take_front(&mut self, count: usize) -> Self {
        let mut front = Self::default();
        self.consume(count, |_, slice| front.0.push(slice));
        front
    }

    /// Drops up to `count` bytes from the front.
    pub fn skip(&mut self, count: usize) {
        self.consume(count, |_, _| ());
    }

    /// Takes exactly `N` bytes from the front.
    pub fn read<const N: usize>(&mut self) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        let filled = self.consume(N, |offset, slice| _ = slice.copy_to(&mut bytes[offset..]));
        (filled == N).then_some(bytes)
    }

    /// Writes to the front as much as fits, and returns how much that was.
    pub fn write(&mut self, bytes: &[u8]) -> usize {
        self.consume(bytes.len(), |offset, slice| slice.copy_from(&bytes[offset..]))
    }

    /// A copy of all the bytes.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len()];
        self.0.iter().fold(0, |filled, slice| filled + slice.copy_to(&mut bytes[filled..]));
        bytes
    }

    /// Fills the buffers and then the spare bytes, and returns how much they took.
    pub fn write_and_spill(&self, bytes: &[u8], spare: &mut [u8]) -> usize {
        let written = self.clone().write(bytes);
        written + VolatileSlice::from(&mut *spare).write(&bytes[written..], 0).unwrap_or(0)
    }

    /// One system call that fills the buffers and then the spare bytes from a tap.
    pub fn fill_and_spill_from(&self, tap: BorrowedFd, spare: &mut [u8]) -> io::Result<usize> {
        transfer(libc::preadv2, self.0.iter().copied().chain([spare.into()]), tap, At::Stream)
    }

    /// One system call that fills the buffers from a file.
    pub fn fill_from(&self, file: BorrowedFd, at: At) -> io::Result<usize> {
        transfer(libc::preadv2, self.0.iter().copied(), file, at)
    }

    /// One system call that writes the buffers to a file.
    pub fn send_to(&self, file: BorrowedFd, at: At) -> io::Result<usize> {
        transfer(libc::pwritev2, self.0.iter().copied(), file, at)
    }
}

fn transfer<'a>(
    call: unsafe extern "C" fn(i32, *const libc::iovec, i32, i64, i32) -> isize,
    slices: impl Iterator<Item = VolatileSlice<'a>>,
    file: BorrowedFd,
    at: At,
) -> io::Result<usize> {
    let offset = match at {
        At::Offset(offset) => offset.try_into().map_err(io::Error::other)?,
        At::Stream => -1,
    };
    let vector = |slice: VolatileSlice| libc::iovec {
        iov_base: slice.ptr_guard_mut().as_ptr().cast(),
        iov_len: slice.len(),
    };
    let vectors: SmallVec<[_; USUAL_SLICES]> = slices.map(vector).collect();
    let count = vectors.len().try_into().map_err(io::Error::other)?;
    loop {
        // SAFETY: every vector is memory that stays mapped for `'a`, and to which no Rust
        // reference points meanwhile.
        let moved = unsafe { call(file.as_raw_fd(), vectors.as_ptr(), count, offset, 0) };
        match moved.try_into().map_err(|_| io::Error::last_os_error()) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_skipped_read_taken_and_written_in_order_wherever_the_slices_end() {
        for slice_size in 1..=13 {
            let mut memory: Vec<u8> = (0..12).collect();
            let slices = memory.chunks_mut(slice_size).map(VolatileSlice::from);
            let mut buffers = Buffers(slices.collect());
            buffers.skip(2);
            assert_eq!(buffers.read(), Some([2, 3, 4]));
            assert_eq!(buffers.take_front(4).to_vec(), [5, 6, 7, 8]);
            assert_eq!((buffers.write(&[]), buffers.write(&[20, 21, 22, 23])), (0, 3));
            assert!(buffers.0.is_empty() && buffers.read::<1>().is_none());
            drop(buffers);
            assert_eq!(memory[8..], [8, 20, 21, 22]);
        }
    }
}
