//! Names by address. Where several would do, the choice is the one that `perf report` makes.

use std::cmp::Reverse;
use std::collections::BTreeMap;

const PAGE_SIZE: u64 = 4096;

/// From the least preferred.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Binding {
    Weak,
    Local,
    Global,
}

pub struct Symbol {
    pub start: u64,
    /// With zero, it reaches to the next symbol.
    pub size: u64,
    pub binding: Binding,
    pub name: Box<str>,
}

impl Symbol {
    /// Of the names for one address, the one with the most merit is shown.
    pub fn merit(&self) -> impl Ord + use<> {
        let underscores = self.name.len() - self.name.trim_start_matches('_').len();
        (self.size > 0, self.binding, Reverse(underscores), self.name.len())
    }
}

/// The size of a symbol that has none of its own, and no neighbour to end at.
pub fn size_of_last(start: u64) -> u64 {
    start.wrapping_neg() % PAGE_SIZE + PAGE_SIZE
}

#[derive(Default)]
pub struct SymbolTable(Vec<Symbol>);

impl SymbolTable {
    pub fn new(mut symbols: Vec<Symbol>) -> Self {
        symbols.sort_by_key(|symbol| symbol.start);
        let mut next = None;
        for symbol in symbols.iter_mut().rev() {
            if symbol.size == 0 {
                symbol.size = next.map_or(size_of_last(symbol.start), |next| next - symbol.start);
            }
            next = Some(symbol.start);
        }
        symbols.dedup_by(|alias, kept| {
            if alias.start == kept.start && alias.merit() > kept.merit() {
                std::mem::swap(alias, kept);
            }
            alias.start == kept.start
        });
        Self(symbols)
    }

    pub fn name_at(&self, address: u64) -> Option<&str> {
        let symbol = self.0[..self.0.partition_point(|symbol| symbol.start <= address)].last()?;
        (address - symbol.start < symbol.size).then_some(&symbol.name)
    }
}

/// The names of code that is made at run time. A later one replaces those that it covers.
#[derive(Default)]
pub struct GeneratedCode(BTreeMap<u64, (u64, Box<str>)>);

impl GeneratedCode {
    pub fn add(&mut self, start: u64, size: u64, name: &str) {
        while let Some((&covered, _)) = self.0.range(start..start.saturating_add(size)).next() {
            self.0.remove(&covered);
        }
        self.0.insert(start, (size, name.into()));
    }

    /// Adds the lines of a `perf-PID.map`, each with a start, a size and a name.
    pub fn add_map(&mut self, lines: &str) {
        let number = |digits: &str| u64::from_str_radix(digits.trim_start_matches("0x"), 16).ok();
        for line in lines.lines() {
            if let [start, size, name] = line.splitn(3, ' ').collect::<Vec<_>>()[..]
                && let Some((start, size)) = number(start).zip(number(size))
            {
                self.add(start, size, name);
            }
        }
    }

    pub fn name_at(&self, address: u64) -> Option<&str> {
        let (start, (size, name)) = self.0.range(..=address).next_back()?;
        (address - start < *size).then_some(name)
    }
}

/// Only a name that says it is mangled is taken to be, as `a` is also how C++ writes `signed char`.
pub fn demangle(name: &str) -> String {
    let (mangled, suffix) = name.split_at(name.find('@').unwrap_or(name.len()));
    // A name of C++ is one of Rust's older kind too, if it is that of a variable.
    let has_hash = || mangled.split("17h").skip(1).any(|rest| rest.get(16..17) == Some("E"));
    let plain = match mangled.get(..2) {
        Some("_R") => rustc_demangle::try_demangle(mangled).ok().map(|name| format!("{name:#}")),
        Some("_Z") if has_hash() => Some(format!("{:#}", rustc_demangle::demangle(mangled))),
        Some("_Z") => {
            let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
            cpp_demangle::Symbol::new(mangled)
                .ok()
                .and_then(|name| name.demangle_with_options(&options).ok())
        }
        _ => None,
    };
    plain.map_or_else(|| name.into(), |plain| plain + suffix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_mangled_names_are_demangled() {
        for (name, expected) in [
            ("a", "a"),
            ("Pf", "Pf"),
            ("_Zz", "_Zz"),
            ("_ZN2ns4spinIiEEvT_", "ns::spin<int>"),
            ("_Znwm@plt", "operator new@plt"),
            ("_ZN3app4spin17h0123456789abcdefE.llvm.7", "app::spin"),
            ("_RNvCs1234_3app4spin", "app::spin"),
        ] {
            assert_eq!(demangle(name), expected);
        }
    }

    #[test]
    fn generated_code_replaces_what_it_covers() {
        let mut code = GeneratedCode::default();
        code.add_map("1010 10 old\r\nnonsense\n0x1000 0x40 JS:*new file.js:1\n");
        assert_eq!(
            [0x1018, 0x1040].map(|address| code.name_at(address)),
            [Some("JS:*new file.js:1"), None]
        );
    }
}
