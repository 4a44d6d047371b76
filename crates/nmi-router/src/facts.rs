//! Sets of observations, which double as indices into the shim's tables.

use core::fmt::{self, Debug};
use core::marker::PhantomData;

/// Something that the shim can observe to be true or false.
pub trait Fact: Copy + Debug + PartialEq + 'static {
    /// Every fact of this kind, in the order of their bits.
    const ALL: &'static [Self];

    /// This fact's bit in a table index.
    fn bit(self) -> usize {
        Self::ALL.iter().position(|&fact| fact == self).map_or(0, |position| 1 << position)
    }
}

/// The facts that hold at one moment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Facts<F> {
    bits: usize,
    kind: PhantomData<F>,
}

impl<F: Fact> Facts<F> {
    fn from_bits(bits: usize) -> Self {
        Self { bits, kind: PhantomData }
    }

    /// No fact holds.
    pub fn none() -> Self {
        Self::from_bits(0)
    }

    /// These facts and one more.
    #[must_use]
    pub fn with(self, fact: F) -> Self {
        Self::from_bits(self.bits | fact.bit())
    }

    /// Whether a fact holds.
    pub fn has(self, fact: F) -> bool {
        self.bits & fact.bit() != 0
    }

    /// Every combination, in the order of a table's rows.
    pub fn combinations() -> impl Iterator<Item = Self> {
        (0..1 << F::ALL.len()).map(Self::from_bits)
    }
}

impl<F: Fact> Debug for Facts<F> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_set().entries(F::ALL.iter().filter(|&&fact| self.has(fact))).finish()
    }
}
