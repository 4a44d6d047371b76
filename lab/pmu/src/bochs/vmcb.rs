//! The fields of a VMCB that Bochs ignores or gets wrong, after appendix B of AMD's manual.

use std::marker::PhantomData;

use crate::model::BranchRecords;

pub struct Field<T>(usize, PhantomData<T>);

const fn at<T>(offset: usize) -> Field<T> {
    assert!(offset + size_of::<T>() <= 4096);
    Field(offset, PhantomData)
}

pub const INTERCEPTS: Field<u32> = at(0xc);
pub const INTERCEPT_NMI: u32 = 1 << 1;
pub const INTERCEPT_RDPMC: u32 = 1 << 15;

pub const INTERRUPT_CONTROL: Field<u32> = at(0x60);
pub const V_GIF: u32 = 1 << 9;
pub const V_NMI: u32 = 1 << 11;
pub const V_NMI_MASK: u32 = 1 << 12;
pub const V_INTR_MASKING: u32 = 1 << 24;
pub const V_GIF_ENABLE: u32 = 1 << 25;
pub const V_NMI_ENABLE: u32 = 1 << 26;

pub const EXIT_CODE: Field<i64> = at(0x70);
pub const EXIT_INFO_1: Field<u64> = at(0x78);
pub const EXIT_INT_INFO: Field<u32> = at(0x88);
pub const EVENT_INJECTION: Field<u32> = at(0xa8);
pub const NESTED_CR3: Field<u64> = at(0xb0);
pub const EXTENSIONS: Field<u64> = at(0xb8);
pub const LBR_VIRTUALIZATION: u64 = 1 << 0;
pub const NEXT_RIP: Field<u64> = at(0xc8);

const SAVE_AREA: usize = 0x400;
pub const DEBUG_CTL: Field<u64> = at(SAVE_AREA + 0x270);
pub const DEBUG_EXTN_CTL: Field<u64> = at(SAVE_AREA + 0x298);
pub const BRANCH_RECORDS: Field<BranchRecords> = at(SAVE_AREA + 0x670);

/// A pointer to a page of the machine's memory. Only Bochs makes these.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Vmcb(*mut u8);

impl Vmcb {
    pub fn get<T>(self, field: Field<T>) -> T {
        // SAFETY: the field is within the page and aligned, and any bytes are valid for its type.
        unsafe { self.0.add(field.0).cast::<T>().read() }
    }

    pub fn set<T>(self, field: Field<T>, value: T) {
        // SAFETY: as above.
        unsafe { self.0.add(field.0).cast::<T>().write(value) }
    }
}
