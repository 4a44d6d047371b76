//! Reads KVM's binary statistics files, whose format `Documentation/virt/kvm/api.rst` gives.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;

use kvm_bindings::{kvm_stats_desc, kvm_stats_header};

/// Values by name. A histogram has several.
pub type Totals = BTreeMap<String, Vec<u64>>;

#[derive(Debug)]
struct Descriptor {
    name: String,
    offset: usize,
    count: usize,
}

/// A statistics file. It can be read from any thread while its vCPU runs.
#[derive(Debug)]
pub struct StatsFile {
    file: File,
    descriptors: Vec<Descriptor>,
    data_offset: usize,
}

fn read_at(file: &File, offset: usize, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    file.read_exact_at(&mut bytes, offset as u64)?;
    Ok(bytes)
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    bytes[offset..offset + N].try_into().expect("the range is N bytes long")
}

impl StatsFile {
    pub fn new(file: File) -> io::Result<Self> {
        let header = read_at(&file, 0, size_of::<kvm_stats_header>())?;
        let word = |bytes: &[u8], offset| u32::from_ne_bytes(field(bytes, offset)) as usize;
        let descriptor_size =
            size_of::<kvm_stats_desc>() + word(&header, offset_of!(kvm_stats_header, name_size));
        let table = read_at(
            &file,
            word(&header, offset_of!(kvm_stats_header, desc_offset)),
            word(&header, offset_of!(kvm_stats_header, num_desc)) * descriptor_size,
        )?;
        let descriptors = table.chunks_exact(descriptor_size).map(|bytes| {
            let name = bytes[size_of::<kvm_stats_desc>()..]
                .split(|&byte| byte == 0)
                .next()
                .unwrap_or_default();
            Descriptor {
                name: String::from_utf8_lossy(name).into_owned(),
                offset: word(bytes, offset_of!(kvm_stats_desc, offset)),
                count: u16::from_ne_bytes(field(bytes, offset_of!(kvm_stats_desc, size))).into(),
            }
        });
        Ok(Self {
            descriptors: descriptors.collect(),
            data_offset: word(&header, offset_of!(kvm_stats_header, data_offset)),
            file,
        })
    }

    /// Adds the file's current values to `totals`.
    pub fn add_to(&self, totals: &mut Totals) -> io::Result<()> {
        let end = |descriptor: &Descriptor| descriptor.offset + descriptor.count * size_of::<u64>();
        let data = read_at(
            &self.file,
            self.data_offset,
            self.descriptors.iter().map(end).max().unwrap_or(0),
        )?;
        for descriptor in &self.descriptors {
            let sums =
                totals.entry(descriptor.name.clone()).or_insert_with(|| vec![0; descriptor.count]);
            for (sum, value) in sums
                .iter_mut()
                .zip(data[descriptor.offset..end(descriptor)].chunks_exact(size_of::<u64>()))
            {
                *sum = sum.wrapping_add(u64::from_ne_bytes(field(value, 0)));
            }
        }
        Ok(())
    }
}
