//! A vCPU's XSAVE area, which outgrows `struct kvm_xsave` if the guest has AMX.

use kvm_bindings::{Xsave, kvm_xsave, kvm_xsave2};
use kvm_ioctls::{Cap, VcpuFd, VmFd};

/// The number of the XSAVE component that holds AMX's tiles.
pub const XTILEDATA: u32 = 18;

const ARCH_REQ_XCOMP_GUEST_PERM: libc::c_long = 0x1025;

/// Asks Linux to let this process's guests use AMX. It must come before the process's first vCPU,
/// and before KVM is asked for its CPUID or for the area's size.
pub fn request_amx() {
    // The request fails if the host has no AMX, and KVM's CPUID then shows no tiles.
    // SAFETY: the call takes two numbers, and changes only what KVM may give to a guest.
    unsafe {
        libc::syscall(
            libc::SYS_arch_prctl,
            ARCH_REQ_XCOMP_GUEST_PERM,
            libc::c_long::from(XTILEDATA),
        )
    };
}

/// The size of the area of a VM's vCPUs.
#[derive(Clone, Copy)]
pub struct XsaveSize {
    /// The words after `struct kvm_xsave`, or `None` before Linux 5.17, which has no `KVM_GET_XSAVE2`.
    extra_words: Option<usize>,
}

impl XsaveSize {
    pub fn of(vm: &VmFd) -> Self {
        let bytes = usize::try_from(vm.check_extension_int(Cap::Xsave2)).unwrap_or(0);
        let extra_bytes = bytes.checked_sub(size_of::<kvm_xsave>());
        Self { extra_words: extra_bytes.map(|bytes| bytes.div_ceil(size_of::<u32>())) }
    }

    /// Returns the struct, and the words after it without the zeroes at their end.
    pub fn get(self, vcpu: &VcpuFd) -> Result<(kvm_xsave, Vec<u32>), kvm_ioctls::Error> {
        if self.extra_words.is_none() {
            return Ok((vcpu.get_xsave()?, Vec::new()));
        }
        let mut area = self.join(&kvm_xsave::default(), &[])?;
        // SAFETY: `join` gives the area the size that KVM has named.
        unsafe { vcpu.get_xsave2(&mut area) }?;
        Ok(split(&area))
    }

    pub fn set(
        self,
        vcpu: &VcpuFd,
        start: &kvm_xsave,
        extra: &[u32],
    ) -> Result<(), kvm_ioctls::Error> {
        let area = self.join(start, extra)?;
        // SAFETY: `join` gives the area the size that KVM has named.
        unsafe { vcpu.set_xsave2(&area) }
    }

    fn join(self, start: &kvm_xsave, extra: &[u32]) -> Result<Xsave, kvm_ioctls::Error> {
        let too_big = kvm_ioctls::Error::new(libc::E2BIG);
        let start = kvm_xsave { region: start.region, ..Default::default() };
        let mut area = Xsave::from_header(kvm_xsave2::from(start)).map_err(|_| too_big)?;
        for _ in 0..self.extra_words.unwrap_or(0) {
            area.push(0).map_err(|_| too_big)?;
        }
        area.as_mut_slice().get_mut(..extra.len()).ok_or(too_big)?.copy_from_slice(extra);
        Ok(area)
    }
}

fn split(area: &Xsave) -> (kvm_xsave, Vec<u32>) {
    let start = kvm_xsave { region: area.as_fam_struct_ref().xsave.region, ..Default::default() };
    let extra = area.as_slice();
    let used = extra.iter().rposition(|&word| word != 0).map_or(0, |last| last + 1);
    (start, extra[..used].into())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The size on Sapphire Rapids, whose area has 11,008 bytes.
    const WITH_AMX: XsaveSize = XsaveSize { extra_words: Some(1728) };

    #[test]
    fn tiles_survive_a_snapshot_and_do_not_fit_a_host_without_them() {
        let start = kvm_xsave { region: [7; 1024], ..Default::default() };
        for extra in [&[][..], &[1, 0, 2], &[3; 1728]] {
            let area = WITH_AMX.join(&start, extra).unwrap();
            assert_eq!(area.as_slice().len(), 1728);
            let (saved_start, saved_extra) = split(&area);
            assert_eq!((saved_start.region, &saved_extra[..]), (start.region, extra));
            assert_eq!(
                XsaveSize { extra_words: None }.join(&start, extra).is_ok(),
                extra.is_empty()
            );
        }
    }

    #[test]
    fn guests_are_permitted_amx_exactly_if_the_host_has_it() {
        const ARCH_GET_XCOMP_SUPP: libc::c_long = 0x1021;
        const ARCH_GET_XCOMP_GUEST_PERM: libc::c_long = 0x1024;
        let has_tiles = |request: libc::c_long| {
            let mut components = 0_u64;
            // SAFETY: both requests write one word, or fail and write nothing.
            unsafe { libc::syscall(libc::SYS_arch_prctl, request, &raw mut components) };
            components >> XTILEDATA & 1 != 0
        };
        request_amx();
        assert_eq!(has_tiles(ARCH_GET_XCOMP_GUEST_PERM), has_tiles(ARCH_GET_XCOMP_SUPP));
    }
}
