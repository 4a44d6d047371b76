//! Recognises the few x86 instructions that matter to the plugin. QEMU has found their lengths.

/// A general register, by its number in an instruction, and which of its bytes a result goes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination {
    pub register: u8,
    /// A result of four bytes or more replaces the whole register.
    pub size: u8,
    /// It is AH, CH, DH or BH.
    pub is_high_byte: bool,
}

impl Destination {
    pub fn accumulator(size: u8) -> Self {
        Self { register: 0, size, is_high_byte: false }
    }

    /// The register's value once it has taken a result.
    pub fn merge(self, old: u64, result: u64) -> u64 {
        let (mask, shift) = (u64::MAX >> (64 - 8 * self.size), 8 * u8::from(self.is_high_byte));
        let kept = if self.size >= 4 { 0 } else { old & !(mask << shift) };
        kept | (result & mask) << shift
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instruction {
    /// What Intel's event for retired branches counts: jumps, calls and returns, near or far.
    Branch,
    /// A branch that QEMU raises as an exception at its own address.
    SoftwareInterrupt,
    /// `IN` or `OUT`. Without a port of its own it takes DX.
    Port {
        is_out: bool,
        size: u8,
        port: Option<u8>,
    },
    /// A `MOV` or `MOVZX` from memory.
    Load(Destination),
    /// A `MOV` to memory.
    Store,
    Cpuid,
    Rdmsr,
    Wrmsr,
    Rdpmc,
    Other,
}

const OPERAND_SIZE: u8 = 0x66;
const REX_R: u8 = 1 << 2;
const REX_W: u8 = 1 << 3;

fn is_rex(byte: u8) -> bool {
    byte & 0xf0 == 0x40
}

fn is_prefix(byte: u8) -> bool {
    is_rex(byte) || matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3)
}

pub fn decode(bytes: &[u8]) -> Instruction {
    let (prefixes, rest) =
        bytes.split_at(bytes.iter().take_while(|&&byte| is_prefix(byte)).count());
    let rex = prefixes.last().copied().filter(|&byte| is_rex(byte)).unwrap_or(0);
    let narrow_size = if prefixes.contains(&OPERAND_SIZE) { 2 } else { 4 };
    let size = if rex & REX_W == 0 { narrow_size } else { 8 };

    let is_memory = |modrm: u8| modrm >> 6 != 3;
    let load = |modrm: u8, size| {
        let number = modrm >> 3 & 7 | (rex & REX_R) << 1;
        let is_high_byte = size == 1 && rex == 0 && number >= 4;
        let register = if is_high_byte { number - 4 } else { number };
        Instruction::Load(Destination { register, size, is_high_byte })
    };
    let port = |opcode: u8, port| Instruction::Port {
        is_out: opcode & 2 != 0,
        size: if opcode & 1 == 0 { 1 } else { narrow_size },
        port,
    };
    match *rest {
        [0x70..=0x7f | 0x9a | 0xc2 | 0xc3 | 0xca | 0xcb | 0xcf | 0xe0..=0xe3 | 0xe8..=0xeb, ..]
        | [0x0f, 0x05 | 0x07 | 0x34 | 0x35 | 0x80..=0x8f, ..] => Instruction::Branch,
        [0xff, modrm, ..] if (2..=5).contains(&(modrm >> 3 & 7)) => Instruction::Branch,
        [0xcc | 0xcd, ..] => Instruction::SoftwareInterrupt,
        [opcode @ 0xe4..=0xe7, number] => port(opcode, Some(number)),
        [opcode @ 0xec..=0xef] => port(opcode, None),
        [0x8a, modrm, ..] if is_memory(modrm) => load(modrm, 1),
        [0x8b, modrm, ..] | [0x0f, 0xb6 | 0xb7, modrm, ..] if is_memory(modrm) => load(modrm, size),
        [0xa0, ..] => load(0, 1),
        [0xa1, ..] => load(0, size),
        [0x88 | 0x89 | 0xc6 | 0xc7, modrm, ..] if is_memory(modrm) => Instruction::Store,
        [0xa2 | 0xa3, ..] => Instruction::Store,
        [0x0f, 0xa2] => Instruction::Cpuid,
        [0x0f, 0x30] => Instruction::Wrmsr,
        [0x0f, 0x32] => Instruction::Rdmsr,
        [0x0f, 0x33] => Instruction::Rdpmc,
        _ => Instruction::Other,
    }
}

#[cfg(test)]
mod tests {
    use super::Instruction::*;
    use super::*;

    #[test]
    fn branches_are_told_from_their_neighbours_behind_any_prefix() {
        for (name, bytes, expected) in [
            ("jne", &[0x75, 0xfe][..], Branch),
            ("bnd jmp", &[0xf2, 0xe9, 0, 0, 0, 0], Branch),
            ("notrack jmp *r11", &[0x3e, 0x41, 0xff, 0xe3], Branch),
            ("rep ret", &[0xf3, 0xc3], Branch),
            ("iretq", &[0x48, 0xcf], Branch),
            ("syscall", &[0x0f, 0x05], Branch),
            ("int 0x80", &[0xcd, 0x80], SoftwareInterrupt),
            ("inc eax", &[0xff, 0xc0], Other),
            ("push (rax)", &[0xff, 0x30], Other),
            ("rep movsb", &[0xf3, 0xa4], Other),
            ("vzeroupper", &[0xc5, 0xf8, 0x77], Other),
            ("inc eax, in 32-bit code", &[0x40], Other),
            ("mov eax, ecx", &[0x8b, 0xc1], Other),
            ("outw", &[0x66, 0xef], Port { is_out: true, size: 2, port: None }),
            ("inb 0x61", &[0xe4, 0x61], Port { is_out: false, size: 1, port: Some(0x61) }),
        ] {
            assert_eq!(decode(bytes), expected, "{name}");
        }
    }

    #[test]
    fn load_changes_only_the_bytes_that_the_cpu_would() {
        for (name, bytes, register, expected) in [
            ("mov ah", &[0x8a, 0x27][..], 0, 0xffff_ffff_ffff_12ff),
            ("mov spl", &[0x40, 0x8a, 0x27], 4, 0xffff_ffff_ffff_ff12),
            ("mov r9w", &[0x66, 0x44, 0x8b, 0x0f], 9, 0xffff_ffff_ffff_0012),
            ("mov edx", &[0x8b, 0x17], 2, 0x12),
            ("movzbl ecx", &[0x0f, 0xb6, 0x0f], 1, 0x12),
        ] {
            let Load(destination) = decode(bytes) else { panic!("{name}") };
            let merged = destination.merge(u64::MAX, 0x12);
            assert_eq!((destination.register, merged), (register, expected), "{name}");
        }
    }
}
