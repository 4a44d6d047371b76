//! Turns addresses into frames, and remembers them.

use std::path::Path;
use std::rc::Rc;

use foldhash::HashMap;
use guest_processes::{Mapping, Process};
use perf_data::UserStack;

use super::kernels::Kernels;
use super::programs::{Missing, Place, Programs};
use super::unwind::{StackWalker, Walk};
use crate::format::{Layer, Setting};
use crate::report::tally::{FrameId, Tally, plain};

const MAX_CACHED: usize = 1 << 20;
/// This is far more than perf's default of 127, but a stack of 64 KiB has no more frames.
const MAX_DEPTH: usize = 8192;

pub struct Symbols {
    pub kernels: Kernels,
    pub guest: Programs,
    host: Programs,
    vmm_mappings: Vec<Mapping>,
    walker: StackWalker,
    /// By layer, version of the process, and address: the frames there, from the innermost.
    frames: HashMap<(Layer, u64, u64), Box<[FrameId]>>,
    /// By version of the process, and address.
    places: HashMap<(u64, u64), Option<Place>>,
    labels: HashMap<u64, Rc<str>>,
}

impl Symbols {
    pub fn new(kernels: Kernels, setting: &Setting, guest_root: Option<&Path>) -> Self {
        let (root, trusts_paths) =
            (Path::new("/"), guest_root.is_some() || setting.has_hosts_files);
        Self {
            kernels,
            guest: Programs::new(guest_root.unwrap_or(root), trusts_paths),
            host: Programs::new(root, true),
            vmm_mappings: setting.vmm_mappings.clone(),
            walker: StackWalker::default(),
            frames: HashMap::default(),
            places: HashMap::default(),
            labels: HashMap::default(),
        }
    }

    /// Each recording numbers the versions of its processes afresh, and may have its own kernel.
    pub fn forget_recording(&mut self) {
        self.forget_addresses();
        self.kernels.forget_recording();
    }

    fn forget_addresses(&mut self) {
        self.frames.clear();
        self.places.clear();
        self.labels.clear();
    }

    pub fn label(&mut self, process: &Process) -> Rc<str> {
        let label = || plain(&format!("{}-{}", process.name, process.pid));
        self.labels.entry(process.version).or_insert_with(label).clone()
    }

    /// Appends the addresses of a process's stack, from the innermost.
    pub fn unwind(&mut self, addresses: &mut Vec<u64>, process: &Process, stack: UserStack) {
        let (mut walk, mut next) = (Walk::new(stack), Some(stack.ip));
        while let Some(address) = next.filter(|_| addresses.len() < MAX_DEPTH) {
            addresses.push(address);
            let locate = || self.guest.locate(process.mapping_of(address)?, address);
            next = match self.places.entry((process.version, address)).or_insert_with(locate) {
                Some((binary, address)) => {
                    self.walker.step(&mut walk, binary.call_frames(), *address)
                }
                None => self.walker.step(&mut walk, None, address),
            };
        }
    }

    /// Appends the frames of a part of a stack, which is given from the innermost. It ends at a
    /// caller that is no code, as one does where a program has no frame pointers.
    pub fn append(
        &mut self,
        frames: &mut Vec<FrameId>,
        tally: &mut Tally,
        (layer, process): (Layer, Option<&Process>),
        addresses: &[u64],
    ) {
        if self.frames.len() + self.places.len() > MAX_CACHED {
            self.forget_addresses();
        }
        let version =
            process.filter(|_| layer == Layer::GuestUser).map_or(0, |process| process.version);
        let start = frames.len();
        for (depth, &address) in addresses.iter().enumerate() {
            // A return address may be past the end of the function that made the call.
            let address = address.wrapping_sub((depth > 0).into());
            let key = (layer, version, address);
            let found = match self.frames.get(&key) {
                Some(found) => found,
                None => {
                    let found = self.frames_at(tally, layer, process, address);
                    self.frames.entry(key).or_insert(found.into())
                }
            };
            match found[..] {
                [] if depth == 0 => {
                    frames.push(tally.frame(layer, &format!("{address:#x}"), false))
                }
                [] => break,
                _ => frames.extend_from_slice(found),
            }
        }
        frames[start..].reverse();
    }

    fn frames_at(
        &mut self,
        tally: &mut Tally,
        layer: Layer,
        process: Option<&Process>,
        address: u64,
    ) -> Vec<FrameId> {
        let (name, hint) = match layer {
            Layer::GuestUser => {
                let place =
                    process.and_then(|process| Some((process.pid, process.mapping_of(address)?)));
                return place.map_or(Vec::new(), |place| {
                    in_program(&mut self.guest, tally, layer, place, address)
                });
            }
            Layer::Vmm | Layer::Translator => {
                let mapping = self.vmm_mappings.iter().find(|mapping| mapping.holds(address));
                return mapping.map_or(Vec::new(), |mapping| {
                    in_program(&mut self.host, tally, layer, (0, mapping), address)
                });
            }
            Layer::GuestKernel => (
                self.kernels.in_guest(address),
                "some of the guest's kernel has no symbols; run `vmm-passthrough agent` in it, or give --guest-kernel",
            ),
            Layer::HostKernel => (
                self.kernels.in_host(address),
                "the host's kernel has no symbols; record as root, or with sysctl kernel.kptr_restrict=0",
            ),
        };
        if name.is_none() {
            tally.warn(hint);
        }
        Vec::from_iter(name.map(|name| tally.frame(layer, &name, false)))
    }
}

fn in_program(
    programs: &mut Programs,
    tally: &mut Tally,
    layer: Layer,
    (pid, mapping): (u32, &Mapping),
    address: u64,
) -> Vec<FrameId> {
    let path = &mapping.path;
    let short = path.file_name().unwrap_or_default().to_string_lossy();
    let at_offset = || format!("{short}+{:#x}", mapping.offset_of(address));
    let name = programs.function_at(pid, mapping, address).unwrap_or_else(|missing| {
        match missing {
            Missing::JitMap => {
                tally.warn_of_file("generated code shows as [anon]; have the runtime write /tmp/perf-PID.map, as `node --perf-basic-prof` and `python -X perf` do");
                "[anon]".into()
            }
            // The kernel made it, as with `[vdso]`.
            _ if path.is_relative() => short.to_string(),
            Missing::File => {
                let remedy = if layer == Layer::GuestUser { "give --guest-root" } else { "put it back" };
                tally.warn_of_file(format!("{path:?} is missing or is another build, so it shows addresses; {remedy}"));
                at_offset()
            }
            Missing::Symbol => {
                let is_installed = ["/usr", "/lib", "/lib64", "/bin", "/sbin"].iter().any(|folder| path.starts_with(folder));
                let remedy = match is_installed {
                    true => "install its package of debug symbols",
                    false => "build it without stripping, or put its debug file beside it",
                };
                tally.warn_of_file(format!("{path:?} lacks some symbols; {remedy}"));
                at_offset()
            }
        }
    });
    let place = if layer == Layer::GuestUser { programs.locate(mapping, address) } else { None };
    let inlined = place.map(|(binary, address)| binary.inlined_at(address)).unwrap_or_default();
    let names = inlined.iter().map(|name| (name, true)).chain([(&name, false)]);
    names.map(|(name, is_inlined)| tally.frame(layer, name, is_inlined)).collect()
}
