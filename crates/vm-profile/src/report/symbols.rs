//! Turns addresses into frames.

use std::collections::HashMap;
use std::fs;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use blazesym::MaybeDefault;
use blazesym::helper::read_elf_build_id;
use blazesym::symbolize::source::{Elf, Kernel, Source};
use blazesym::symbolize::{Input, Symbolizer};
use guest_processes::{Mapping, Process};
use object::{Object, ObjectSymbol};

use super::SymbolSources;
use super::tally::{FrameId, Tally, plain};
use crate::Error;
use crate::format::{self, Layer, Setting};

/// What `IA32_LSTAR` points at in Linux.
const SYSCALL_ENTRY: &str = "entry_SYSCALL_64";
const MAX_CACHED: usize = 1 << 20;

struct KernelSymbols {
    source: Source<'static>,
    /// From the file's addresses to the running kernel's.
    slide: u64,
}

impl KernelSymbols {
    fn from_list(path: PathBuf) -> Self {
        let kernel = Kernel {
            kallsyms: MaybeDefault::Some(path),
            vmlinux: MaybeDefault::None,
            kaslr_offset: Some(0),
            ..Kernel::default()
        };
        Self { source: Source::Kernel(kernel), slide: 0 }
    }

    /// From an ELF file or a `System.map`, which knows nothing of KASLR.
    fn from_build(path: &Path, syscall_entry: Option<u64>) -> Option<Self> {
        let bytes = path.is_file().then(|| fs::read(path).ok())??;
        let (source, linked_at) = match object::File::parse(&*bytes) {
            Ok(elf) => (Source::Elf(Elf::new(path)), elf.symbol_by_name(SYSCALL_ENTRY)?.address()),
            Err(_) => {
                let mut lines = str::from_utf8(&bytes).ok()?.lines();
                let line = lines.find(|line| line.split(' ').nth(2) == Some(SYSCALL_ENTRY))?;
                (
                    Self::from_list(path.into()).source,
                    u64::from_str_radix(line.get(..16)?, 16).ok()?,
                )
            }
        };
        Some(Self { source, slide: syscall_entry.unwrap_or(linked_at).wrapping_sub(linked_at) })
    }
}

pub struct Symbols {
    symbolizer: Symbolizer,
    host_kernel: KernelSymbols,
    guest_kernel: Option<KernelSymbols>,
    vmm_mappings: Vec<Mapping>,
    guest_root: PathBuf,
    /// Whether a file under it may be taken for the guest's without a build ID to prove it.
    trusts_paths: bool,
    /// By path and build ID, the file that has the symbols.
    files: HashMap<(PathBuf, Vec<u8>), Option<PathBuf>>,
    /// By layer, version of the process, and address.
    frames: HashMap<(Layer, u64, u64), Option<FrameId>>,
    labels: HashMap<u64, Rc<str>>,
}

impl Symbols {
    /// `syscall_entry` is called only if the guest's agent sent no symbols.
    pub fn new(
        folder: &Path,
        setting: &Setting,
        sources: &SymbolSources,
        syscall_entry: impl FnOnce() -> Option<u64>,
    ) -> Result<Self, Error> {
        let from_agent = folder.join(format::GUEST_SYMBOLS);
        let guest_kernel = if fs::metadata(&from_agent).is_ok_and(|file| file.len() > 0) {
            Some(KernelSymbols::from_list(from_agent))
        } else if let Some(path) = &sources.guest_kernel {
            Some(KernelSymbols::from_build(path, syscall_entry()).ok_or_else(|| {
                let action = format!("use {path:?} as the guest's kernel");
                Error::new(
                    action,
                    "it is missing, or has no symbols of Linux's",
                    "its vmlinux or System.map",
                )
            })?)
        } else {
            let booted = setting.guest_kernel.as_ref();
            booted.and_then(|path| KernelSymbols::from_build(path.as_ref(), syscall_entry()))
        };
        Ok(Self {
            symbolizer: Symbolizer::builder()
                .enable_auto_reload(false)
                .enable_code_info(false)
                .build(),
            host_kernel: KernelSymbols::from_list(folder.join(format::HOST_SYMBOLS)),
            guest_kernel,
            vmm_mappings: setting.vmm_mappings.clone(),
            guest_root: sources.guest_root.clone().unwrap_or("/".into()),
            trusts_paths: sources.guest_root.is_some() || setting.has_hosts_files,
            files: HashMap::new(),
            frames: HashMap::new(),
            labels: HashMap::new(),
        })
    }

    /// Each recording numbers the versions of its processes afresh.
    pub fn forget_processes(&mut self) {
        self.frames.clear();
        self.labels.clear();
    }

    pub fn label(&mut self, process: &Process) -> Rc<str> {
        let label = || plain(&format!("{}-{}", process.name, process.pid));
        self.labels.entry(process.version).or_insert_with(label).clone()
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
        if self.frames.len() > MAX_CACHED {
            self.forget_processes();
        }
        let version =
            process.filter(|_| layer == Layer::GuestUser).map_or(0, |process| process.version);
        let start = frames.len();
        for (depth, &address) in addresses.iter().enumerate() {
            // A return address may be past the end of the function that made the call.
            let address = address.wrapping_sub((depth > 0).into());
            let frame = self.frames.get(&(layer, version, address)).copied().unwrap_or_else(|| {
                let frame =
                    self.name(tally, layer, process, address).map(|name| tally.frame(layer, &name));
                *self.frames.entry((layer, version, address)).or_insert(frame)
            });
            match frame {
                Some(frame) => frames.push(frame),
                None if depth == 0 => frames.push(tally.frame(layer, &format!("{address:#x}"))),
                None => break,
            }
        }
        frames[start..].reverse();
    }

    fn look_up(&self, source: &Source, input: Input<u64>) -> Option<String> {
        Some(self.symbolizer.symbolize_single(source, input).ok()?.into_sym()?.name.into_owned())
    }

    fn name(
        &mut self,
        tally: &mut Tally,
        layer: Layer,
        process: Option<&Process>,
        address: u64,
    ) -> Option<String> {
        let (kernel, hint) = match layer {
            Layer::GuestUser => {
                return self.name_in_file(tally, layer, process?.mapping_of(address)?, address);
            }
            Layer::Vmm => {
                let mapping =
                    self.vmm_mappings.iter().find(|mapping| mapping.holds(address))?.clone();
                return self.name_in_file(tally, layer, &mapping, address);
            }
            Layer::GuestKernel => (
                self.guest_kernel.as_ref(),
                "some of the guest's kernel has no symbols; run `vmm-passthrough agent` in it, or give --guest-kernel",
            ),
            Layer::HostKernel => (
                Some(&self.host_kernel),
                "the host's kernel has no symbols; record as root, or with sysctl kernel.kptr_restrict=0",
            ),
        };
        let name = kernel.and_then(|KernelSymbols { source, slide }| {
            let address = address.wrapping_sub(*slide);
            let is_elf = matches!(source, Source::Elf(_));
            self.look_up(
                source,
                if is_elf { Input::VirtOffset(address) } else { Input::AbsAddr(address) },
            )
        });
        if name.is_none() {
            tally.warn(hint);
        }
        name
    }

    fn name_in_file(
        &mut self,
        tally: &mut Tally,
        layer: Layer,
        mapping: &Mapping,
        address: u64,
    ) -> Option<String> {
        let offset = (address.wrapping_sub(mapping.start)).wrapping_add(mapping.file_offset);
        let (path, short) = (&mapping.path, mapping.path.rsplit('/').next().unwrap_or_default());
        // Such as `[vdso]` and `//anon`.
        let Some(relative) = path.strip_prefix('/').filter(|rest| !rest.starts_with('/')) else {
            return Some(format!("[{}]", short.trim_matches(['[', ']'])));
        };
        let name = match self.file(layer, relative.as_ref(), &mapping.build_id) {
            Some(file) => self
                .look_up(&Source::Elf(Elf::new(file)), Input::FileOffset(offset))
                .or_else(|| {
                    tally.warn(format!("{path:?} lacks some symbols; build it without stripping"));
                    None
                }),
            None => {
                let remedy = if layer == Layer::Vmm { "put it back" } else { "give --guest-root" };
                tally.warn(format!(
                    "{path:?} is missing or is another build, so it shows addresses; {remedy}"
                ));
                None
            }
        };
        Some(name.unwrap_or_else(|| format!("{short}+{offset:#x}")))
    }

    fn file(&mut self, layer: Layer, relative: &Path, build_id: &[u8]) -> Option<PathBuf> {
        let in_host = layer == Layer::Vmm;
        let path = if in_host { Path::new("/") } else { &self.guest_root }.join(relative);
        let trusted = in_host || self.trusts_paths;
        let check = |(path, build_id): &(PathBuf, Vec<u8>)| {
            let stays_inside =
                relative.components().all(|part| matches!(part, Component::Normal(_)));
            // Older kernels pad it with zeroes.
            let is_same =
                || matches!(read_elf_build_id(path), Ok(Some(id)) if build_id.starts_with(&id));
            (stays_inside
                && path.is_file()
                && if build_id.is_empty() { trusted } else { is_same() })
            .then(|| path.clone())
        };
        self.files.entry((path, build_id.into())).or_insert_with_key(check).clone()
    }
}
